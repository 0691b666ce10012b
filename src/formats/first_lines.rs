//! What the first lines of a listener file say: which are titles or a header, and whether its columns are in order.

use super::cells::{MAX_TITLE_LINES, bare, header_name, lines, split};
use super::id_shape::is_uuid_or_hash;
use crate::model::{IdType, uuid_digits};

/// How many of a file's first rows are looked at to guess what its columns hold.
const SAMPLE_ROWS: usize = 50;

/// How many of the first lines are titles above a header. With no header there are none.
pub fn title_lines(id_type: &IdType, first_chunk: &[u8]) -> usize {
    for (index, line) in lines(first_chunk).enumerate().take(MAX_TITLE_LINES) {
        let line = String::from_utf8_lossy(line);
        let (first, rest) = split(&line).unwrap_or((&line, ""));
        if is_header(first, rest) {
            return index;
        }
        // Words can pass for a cookie and its segment, so without a tab only a real id's shape ends the titles.
        let id = bare(first).trim_start_matches(['+', '-']).as_bytes();
        let strict = id_type.is_mobile() || *id_type == IdType::Ip;
        let is_id = uuid_digits(id).is_some() || (strict && id_type.key(id).is_ok());
        if is_id || (line.contains('\t') && !bare(rest).is_empty()) {
            break;
        }
    }
    0
}

/// Refuses a file whose header has the segments, or a column of row numbers, before the id. Where ids may be any text,
/// as cookies may, its rows would otherwise load with the wrong cell as their id.
pub fn check_column_order(first_chunk: &[u8]) -> Result<(), &'static str> {
    let is_swapped = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        line.split_once('\t').is_some_and(|(first, rest)| {
            header_name(first).starts_with("segment")
                && !bare(rest).is_empty()
                && is_header(rest, first)
                && !first.contains(|c: char| c.is_ascii_digit())
        })
    };
    let has_index = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        line.strip_prefix('\t')
            .and_then(|rest| rest.split_once('\t'))
            .is_some_and(|(first, rest)| is_header(first, rest))
    };
    let mut first_lines = lines(first_chunk).take(MAX_TITLE_LINES);
    if first_lines.clone().any(is_swapped) {
        Err("the header has the segment ids before the listener id; swap the two columns")
    } else if first_lines.any(has_index) {
        Err("the first column has no name, and looks like row numbers; save without it, in pandas with index=False")
    } else {
        Ok(())
    }
}

/// The UUIDs and hashes among the first rows' ids, if they are at least half of those ids.
pub fn first_uuids_or_hashes(first_chunk: &[u8]) -> Vec<String> {
    let id = |line: &[u8]| split(&String::from_utf8_lossy(line)).map(|(first, _)| bare(first).to_owned());
    let mut ids = Vec::from_iter(lines(first_chunk).filter_map(id).take(SAMPLE_ROWS));
    let count = ids.len();
    ids.retain(|id| is_uuid_or_hash(id.as_bytes()));
    if ids.len() * 2 >= count { ids } else { vec![] }
}

/// Whether each of the first rows is numbers and then one UUID. Read as it stands, such a file would store raw ids as
/// segment ids.
pub fn looks_swapped(first_chunk: &[u8]) -> bool {
    let is_swapped = |line: &[u8]| {
        split(&String::from_utf8_lossy(line)).is_some_and(|(first, rest)| {
            let is_numbers = bare(first).chars().all(|c| c.is_ascii_digit() || "+-, ".contains(c));
            is_numbers && uuid_digits(bare(first).as_bytes()).is_none() && uuid_digits(bare(rest).as_bytes()).is_some()
        })
    };
    let mut rows = lines(first_chunk).filter(|line| !line.trim_ascii().is_empty()).take(SAMPLE_ROWS).peekable();
    rows.peek().is_some() && rows.all(is_swapped)
}

/// Whether a line's first cell and the rest name the two columns.
pub(super) fn is_header(first: &str, rest: &str) -> bool {
    const NAMES: [&str; 16] = [
        "",
        "listener",
        "user",
        "device",
        "cookie",
        "mobile",
        "advertising",
        "mobiledevice",
        "mobileadvertising",
        "u",
        "gaid",
        "aaid",
        "idfa",
        "maid",
        "ramp",
        "ip",
    ];
    let names_an_id = |name: &str| {
        let stem = ["identifier", "address", "id"].iter().find_map(|ending| name.strip_suffix(ending));
        !name.is_empty() && (NAMES.contains(&name) || stem.is_some_and(|stem| NAMES.contains(&stem)))
    };
    let (name, second) = (header_name(first), header_name(rest));
    // Programs make up these names for columns that have none.
    if matches!(
        (&*name, &*second),
        ("column0", "column1") | ("col0", "col1") | ("c0", "c1") | ("v1", "v2") | ("f0", "f1")
    ) {
        return true;
    }
    // A first cell that is long or has a digit is an id, unless the digit is part of a name such as `email_sha256`.
    let word = ["sha256", "sha1", "md5", "v4", "v6", "id5", "uid2"]
        .iter()
        .fold(name.clone(), |name, part| name.replace(part, ""));
    if first.len() > 32 || word.contains(|c: char| c.is_ascii_digit()) {
        return false;
    }
    let plainly = matches!(&*name, "id" | "listenerid");
    let names_segments = ["segment", "seg", "audience"]
        .iter()
        .filter_map(|stem| second.strip_prefix(stem))
        .any(|ending| matches!(ending, "" | "s" | "id" | "ids" | "list" | "name" | "names"));
    // A title such as "User export" also starts with a word for an id, so that word needs a fitting second cell.
    plainly
        || (names_an_id(&name) && second.starts_with("list"))
        || (second.contains("seg") && (names_an_id(&name) || word != name))
        || names_segments
}

//! Finds a part's header, and in it the columns that the rules read.

use super::split::Split;
use crate::formats::cells::{self, MAX_TITLE_LINES, header_name, past_line_ending};
use crate::model::Tally;

/// The columns that the rules read, but for `coppa`, which may be absent.
const NEEDED: [&str; 11] =
    ["recordtype", "exptimestamp", "uid", "uidtype", "lat", "lon", "ha", "speed", "gdpr", CONSENT, "lmt"];
/// The spec's other mandatory columns.
const UNUSED: [&str; 9] =
    ["id", "os", "va", "alt", "speedaccuracy", "direction", "directionaccuracy", "floor", "country"];
/// The spec's prose has the first spelling, and its table the second.
const CONSENT: &str = "gdpr_consent";
const CONSENT_IN_TABLE: &str = "gpdr_consent";
/// A line that names fewer mandatory columns than this is a title.
const NAMES_IN_A_HEADER: usize = 3;

pub struct Header {
    pub columns: Columns,
    /// How much of the text is used up, through the header's line ending.
    pub bytes: usize,
    pub lines: u64,
}

/// The positions of one part's columns.
#[derive(Clone, Debug)]
pub struct Columns {
    pub(super) recordtype: usize,
    pub(super) exptimestamp: usize,
    pub(super) uid: usize,
    pub(super) uidtype: usize,
    pub(super) lat: usize,
    pub(super) lon: usize,
    pub(super) ha: usize,
    pub(super) speed: usize,
    pub(super) gdpr: usize,
    /// The consent string's column under each spelling of its name. The two are the same unless the part has both.
    pub(super) consent: [usize; 2],
    pub(super) lmt: usize,
    pub(super) coppa: Option<usize>,
    /// The fewest cells that a row may have: a header may end in commas that its rows lack.
    pub(super) named: usize,
    pub(super) width: usize,
    names: Vec<String>,
}

impl Columns {
    /// Reads the header, below any titles. A text with only empty lines has none.
    pub fn find(first_chunk: &[u8], tally: &mut Tally) -> Result<Option<Header>, String> {
        let mut split = Split::default();
        let (mut rest, mut any_text) = (first_chunk, false);
        for (line, lines) in cells::lines(first_chunk).zip(1..) {
            rest = past_line_ending(&rest[line.len()..]);
            split.cut(line);
            let names: Vec<String> = split.cells(line).map(name).collect();
            if is_header(&names) {
                let bytes = first_chunk.len() - rest.len();
                return Ok(Some(Header { columns: Columns::of(names, tally)?, bytes, lines }));
            }
            any_text |= split.cells(line).any(|cell| !cell.is_empty());
        }
        if any_text { Err(why_no_header(first_chunk)) } else { Ok(None) }
    }

    /// Whether a text has as many cells as a row.
    pub(super) fn fit(&self, split: &mut Split, text: &[u8]) -> bool {
        split.cut(text);
        (self.named..=self.width).contains(&split.count())
    }

    /// Whether these cells are the header again, as where parts were joined.
    pub(super) fn is_repeated_by<'a>(&self, cells: impl Iterator<Item = &'a [u8]>) -> bool {
        cells.map(name).eq(self.names.iter().map(String::as_str))
    }

    fn of(names: Vec<String>, tally: &mut Tally) -> Result<Columns, String> {
        let positions = |column: &str| {
            let wanted = header_name(column);
            names.iter().enumerate().filter(move |(_, name)| **name == wanted).map(|(at, _)| at)
        };
        let mut used = NEEDED.into_iter().chain([CONSENT_IN_TABLE, "coppa"]);
        if let Some(column) = used.find(|column| positions(column).count() > 1) {
            return Err(format!("the header has the column {column} more than once; keep one"));
        }
        let in_table = positions(CONSENT_IN_TABLE).next();
        let find = |column: &str| positions(column).next().or(in_table.filter(|_| column == CONSENT));
        let found: Vec<usize> = NEEDED.into_iter().filter_map(find).collect();
        let [recordtype, exptimestamp, uid, uidtype, lat, lon, ha, speed, gdpr, consent, lmt] = found[..] else {
            let missing: Vec<&str> = NEEDED.into_iter().filter(|column| find(column).is_none()).collect();
            let plural = if missing.len() == 1 { "" } else { "s" };
            return Err(format!("the header lacks the mandatory column{plural} {}", missing.join(", ")));
        };
        for column in UNUSED.into_iter().filter(|column| find(column).is_none()) {
            let cause = format!("the header lacks the mandatory column {column}");
            tally.warn(&cause, "add the column, and leave it empty where there is no value");
        }
        Ok(Columns {
            recordtype,
            exptimestamp,
            uid,
            uidtype,
            lat,
            lon,
            ha,
            speed,
            gdpr,
            consent: [consent, in_table.unwrap_or(consent)],
            lmt,
            coppa: find("coppa"),
            named: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
            width: names.len(),
            names,
        })
    }
}

/// Whether one of a text's first lines names a column that only pings have, whatever separates it from the others.
pub fn names_pings(first_chunk: &[u8]) -> bool {
    let first_lines = cells::lines(first_chunk).take(MAX_TITLE_LINES);
    let mut names = first_lines.flat_map(|line| line.split(|byte| b",;|\t ".contains(byte))).map(name);
    names.any(|name| matches!(&*name, "exptimestamp" | "uidtype"))
}

fn name(cell: &[u8]) -> String {
    header_name(&String::from_utf8_lossy(cell))
}

fn is_header(names: &[String]) -> bool {
    let mandatory = |name: &&String| NEEDED.contains(&name.as_str()) || UNUSED.contains(&name.as_str());
    names.iter().filter(mandatory).count() >= NAMES_IN_A_HEADER
}

/// The message quotes nothing from the text, whose first line may be a ping.
fn why_no_header(text: &[u8]) -> String {
    for (separator, called) in [(b'\t', "tabs"), (b';', "semicolons"), (b'|', "pipes"), (b' ', "spaces")] {
        let names = |line: &[u8]| line.split(|&byte| byte == separator).map(name).collect::<Vec<_>>();
        if cells::lines(text).any(|line| line.contains(&separator) && is_header(&names(line))) {
            return format!("the columns are separated by {called}; separate them by commas");
        }
    }
    format!("there is no header; start each part with a line that names its columns, among them {}", NEEDED.join(", "))
}

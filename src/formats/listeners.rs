//! Listener rows, as Triton and LiveRamp write them: an id, a tab, and segment ids between commas.

use parking_lot::Mutex;

use super::cells::{ERASED, bare, id_cause, is_space, lines, offset, split};
use super::exported::{spoiled_number, unquoted};
use super::first_lines::is_header;
use super::id_shape::flaw;
use super::layout::Rows;
use super::segment_cache::SegmentCache;
use super::segment_list::{self, is_plainly_a_list};
use crate::model::{
    Cause, IdError, IdType, Key, Kind, Op, SegmentIds, SegmentNo, Tally, TooManySegments, sort_distinct,
};

pub const NOT_TEXT: Cause =
    Cause::new(Kind::Bad, "the row is not text", "send UTF-8 text, compressed with gzip or not at all");
const SEPARATE: &str = "put one tab between the id and its segment ids, and commas between those";
const COMMA: Cause = Cause::new(Kind::Bad, "the separator after the id is a comma, not a tab", SEPARATE);
const SEMICOLON: Cause = Cause::new(Kind::Bad, "the separator after the id is a semicolon, not a tab", SEPARATE);
const PIPE: Cause = Cause::new(Kind::Bad, "the separator after the id is a pipe, not a tab", SEPARATE);
const ID_ALONE: Cause = Cause::new(Kind::Bad, "nothing follows the id", SEPARATE);
const THIRD_COLUMN: Cause = Cause::new(Kind::Bad, "the row has a third column", SEPARATE);
const NO_SIGN: Cause = Cause::new(
    Kind::Bad,
    "the row does not start with + or -",
    "start each row of an incremental file with + or -; if this file is full, name it full.…",
);
const SIGNED: Cause =
    Cause::new(Kind::Bad, "the id starts with + or -", "if this is an incremental Triton file, name it inc.…");

/// Segments are numbered by popularity only if the first chunk is at least this long.
const SAMPLE_FROM_BYTES: usize = 256 << 10;

/// How to read one file.
pub struct ListenerFile<'a> {
    pub rows: Rows,
    /// What a row of a full file does.
    pub full: Op,
    pub id_type: &'a IdType,
    pub segment_ids: &'a Mutex<SegmentIds>,
    /// Whether the feed's taxonomy has a segment id.
    pub is_listed: &'a (dyn Fn(&str) -> bool + Sync),
    /// Whether an id has opted out under another key: that of the partner's own word for its type, or a former one.
    pub is_erased_otherwise: Option<&'a IdTest<'a>>,
}

pub type IdTest<'a> = dyn Fn(&[u8]) -> bool + Sync + 'a;

/// One thread's parser, for one file.
#[derive(Default)]
pub struct Parser {
    cache: SegmentCache,
    numbers: Vec<SegmentNo>,
    /// The warnings about the row in hand.
    warnings: Vec<Cause>,
}

/// What a chunk held, beside its records. Line numbers count from the chunk's start.
#[derive(Default)]
pub struct Counts {
    pub tally: Tally,
    pub lines: u64,
    /// Rows that start with `+` or `-`.
    pub signed: u64,
}

enum Row {
    Record(Key, Op),
    Amiss(Cause),
    /// An empty line or a header.
    None,
}

impl ListenerFile<'_> {
    /// Gives a new feed's most named segments the lowest numbers, which makes the gaps between a listener's numbers
    /// shorter. It takes a second reading of the first chunk, so a small file goes without.
    pub fn number_by_popularity(&self, first_chunk: &[u8], title_lines: usize) -> Result<(), TooManySegments> {
        if first_chunk.len() < SAMPLE_FROM_BYTES || self.segment_ids.lock().count() > 0 {
            return Ok(());
        }
        let (as_met, mut named) = (Mutex::default(), vec![]);
        let sample = ListenerFile { segment_ids: &as_met, ..*self };
        Parser::default().parse(&sample, first_chunk, title_lines, |_, _, numbers| named.extend_from_slice(numbers))?;
        self.segment_ids.lock().intern_by_popularity(&as_met.into_inner(), &named)
    }

    fn op(&self, sign: Option<u8>) -> Option<Op> {
        match (self.rows, sign) {
            (Rows::Full, _) => Some(self.full),
            (Rows::LiveRamp, _) => Some(Op::Stamp),
            (Rows::Incremental, Some(b'+')) => Some(Op::Add),
            (Rows::Incremental, Some(b'-')) => Some(Op::Remove),
            (Rows::Incremental, _) => None,
        }
    }
}

impl Parser {
    /// Gives each good row to `record`, with its segments in order and each once.
    #[inline(always)]
    pub fn parse(
        &mut self,
        file: &ListenerFile,
        text: &[u8],
        title_lines: usize,
        mut record: impl FnMut(Key, Op, &[SegmentNo]),
    ) -> Result<Counts, TooManySegments> {
        let mut counts = Counts { lines: title_lines as u64, ..Counts::default() };
        for line in lines(text).skip(title_lines) {
            counts.lines += 1;
            let start = offset(text, line);
            let row = match self.plain_row(file, &text[start..], line.len()) {
                Some(row) => row,
                None => self.any_row(file, line, &mut counts.signed)?,
            };
            match row {
                Row::Record(key, op) => {
                    sort_distinct(&mut self.numbers);
                    record(key, op, &self.numbers);
                    while let Some(warning) = self.warnings.pop() {
                        counts.tally.note(warning, counts.lines, line);
                    }
                }
                Row::Amiss(cause) => counts.tally.note(cause, counts.lines, line),
                Row::None => continue,
            }
            counts.tally.rows += 1;
        }
        Ok(counts)
    }

    /// The segments that the good rows so far have named.
    pub fn named(&self) -> impl Iterator<Item = SegmentNo> {
        self.cache.numbers()
    }

    /// Reads the line `text[..len]` if it is exactly as the specs have it, and all its segments are known. It is a
    /// short cut to what `any_row` would give.
    #[inline(always)]
    fn plain_row(&mut self, file: &ListenerFile, text: &[u8], len: usize) -> Option<Row> {
        let line = &text[..len];
        let op = file.op(line.first().copied())?;
        // Most ids are UUIDs, so the tab is looked for after one first. An earlier tab would then be part of the id,
        // which would have no key.
        let after_uuid = 36 + usize::from(file.rows == Rows::Incremental);
        let tab = if line.get(after_uuid) == Some(&b'\t') { after_uuid } else { memchr::memchr(b'\t', line)? };
        let id = line.get(usize::from(file.rows == Rows::Incremental)..tab)?;
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'=';
        // An id with a digit, or a mobile one, cannot be a header's first cell.
        let may_be_header = !file.id_type.is_mobile() && !id.iter().any(u8::is_ascii_digit);
        if !is_plain(id.first()?) || !is_plain(id.last()?) || may_be_header {
            return None;
        }
        let key = file.id_type.key(id).ok()?;
        self.cache.read_list(text, tab + 1, len, &mut self.numbers)?;
        match flaw(file.id_type, id) {
            _ if file.is_erased_otherwise.is_some_and(|is_erased| is_erased(id)) => return None,
            None => {}
            Some(warning) if warning.kind == Kind::Warning => self.warnings.push(warning),
            Some(_) => return None,
        }
        Some(Row::Record(key, op))
    }

    /// Reads a line of any form, and adds 1 to `signed` if it is a row that starts with `+` or `-`.
    #[inline(never)]
    fn any_row(&mut self, file: &ListenerFile, line: &[u8], signed: &mut u64) -> Result<Row, TooManySegments> {
        let is_binary = |line: &&str| line.contains(|c: char| c.is_control() && !c.is_whitespace());
        let Some(line) = str::from_utf8(line).ok().filter(|line| !is_binary(line)) else {
            return Ok(Row::Amiss(NOT_TEXT));
        };
        if line.chars().all(|c| is_space(c) || matches!(c, '"' | ',' | ';')) {
            return Ok(Row::None);
        }
        let (first, rest) = split(line).unwrap_or((line, ""));
        if is_header(first, rest) {
            return Ok(Row::None);
        }
        *signed += u64::from(bare(first).starts_with(['+', '-']) && spoiled_number(bare(first).as_bytes()).is_none());
        let (key, op, ids) = match read_cells(file, line, &mut self.warnings) {
            Ok(cells) => cells,
            Err(cause) => return Ok(Row::Amiss(cause)),
        };
        self.numbers.clear();
        for id in ids {
            self.numbers.push(self.cache.get_or_intern(id, file.segment_ids)?);
        }
        Ok(Row::Record(key, op))
    }
}

/// Checks a whole row, so that a bad one interns nothing.
fn read_cells<'a>(
    file: &ListenerFile,
    line: &'a str,
    warnings: &mut Vec<Cause>,
) -> Result<(Key, Op, Vec<&'a str>), Cause> {
    let cells = split(line);
    if !line.contains('\t') {
        match cells.map_or(line, |cells| cells.0).matches([',', ';', '|']).next() {
            Some(",") => return Err(COMMA),
            Some(";") => return Err(SEMICOLON),
            Some(_) => return Err(PIPE),
            None => {}
        }
    }
    let (id, rest) = cells.ok_or(ID_ALONE)?;
    let (list, third) = rest.split_once('\t').unwrap_or((rest, ""));
    if !bare(third).is_empty() {
        return Err(THIRD_COLUMN);
    }
    let id = bare(id);
    let op = file.op(id.bytes().next()).ok_or(NO_SIGN)?;
    let id = if file.rows == Rows::Incremental { bare(&id[1..]) } else { id };
    let id = if file.id_type.is_mobile() { unquoted(id) } else { id };
    let key = file.id_type.key(id.as_bytes()).map_err(|error| match error {
        IdError::NotMobile | IdError::NotIp if id.starts_with(['+', '-']) && file.rows != Rows::Incremental => SIGNED,
        _ => spoiled_number(id.as_bytes()).unwrap_or(id_cause(error)),
    })?;
    if file.is_erased_otherwise.is_some_and(|is_erased| is_erased(id.as_bytes())) {
        return Err(ERASED);
    }
    let id_flaw = flaw(file.id_type, id.as_bytes());
    if let Some(cause) = id_flaw.filter(|cause| cause.kind == Kind::Bad) {
        return Err(cause);
    }
    // LiveRamp's segments are served with no taxonomy. So a segment id of an odd form that the feed already has goes on
    // loading, unless it is plainly a list that was misread as one id.
    let was_served = |id: &str| {
        file.rows == Rows::LiveRamp && !is_plainly_a_list(id) && file.segment_ids.lock().number(id).is_some()
    };
    let is_known = |id: &str| (file.is_listed)(id) || was_served(id);
    let (ids, warning) = segment_list::read(list, is_known)?;
    warnings.extend(id_flaw.into_iter().chain(warning));
    Ok((key, op, ids))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::first_lines::title_lines;

    const ID: &str = "90468516-427e-453b-b8f7-fee93c539f76";

    /// Each row as `OP SEGMENTS`, then each cause with its lines.
    fn read(rows: Rows, id_type: IdType, text: &str) -> Vec<String> {
        let segment_ids = Mutex::default();
        let file = ListenerFile {
            rows,
            full: Op::Set,
            id_type: &id_type,
            segment_ids: &segment_ids,
            is_listed: &|_| false,
            is_erased_otherwise: None,
        };
        let (text, mut found) = (text.replace("@", ID), vec![]);
        let counts = Parser::default().parse(
            &file,
            text.as_bytes(),
            title_lines(&id_type, text.as_bytes()),
            |key, op, numbers| {
                assert_eq!(Ok(key), id_type.key(ID.as_bytes()));
                let ids: Vec<_> = numbers.iter().map(|&number| segment_ids.lock().id(number).to_owned()).collect();
                found.push(format!("{op:?} {}", ids.join(",")));
            },
        );
        for finding in counts.unwrap().tally.findings {
            found.push(format!(
                "{} {:?}",
                finding.cause,
                finding.places.iter().map(|place| place.line).collect::<Vec<_>>()
            ));
        }
        found
    }

    #[test]
    fn rows_as_people_save_them_read_the_same() {
        for id_type in [IdType::Gaid, IdType::Cookie] {
            for text in [
                "@\t007,7,a-long-segment-id",
                "listener-id\tsegment-ids\r\n\r\n@\t007,7,,7,a-long-segment-id,\t\r\n\t\n",
                "Audience export\n\t\nListener ID\tSegment IDs\n \"@\" \t \"007, 7, a-long-segment-id\"",
                "User export\nlistener id   segment ids\n@\u{a0} 007,7, a-long-segment-id",
            ] {
                assert_eq!(read(Rows::Full, id_type.clone(), text), ["Set 007,7,a-long-segment-id"], "{text}");
            }
        }
    }

    #[test]
    fn the_short_cut_agrees_with_the_long_way() {
        let row = "@\t1,1234567,12345678,123456789,1,\n";
        assert_eq!(read(Rows::LiveRamp, IdType::Idfa, &row.repeat(3)), ["Stamp 1,1234567,12345678,123456789"; 3]);
    }

    #[test]
    fn incremental_rows_need_a_sign() {
        let found = read(Rows::Incremental, IdType::Gaid, "+@\t1\n- @  1\n@\t1\n\"+@\"\t\n");
        assert_eq!(found, ["Add 1", "Remove 1", "Add ", "the row does not start with + or - [3]"]);
    }

    #[test]
    fn bad_rows_have_a_cause_and_a_line() {
        let found = read(Rows::Full, IdType::Gaid, "@\t\n@,1, 2\n@ \n@\t1\t2\n@\t1 2\n+@\t1\nnull\t1\n\0\n");
        let expected = [
            "Set ",
            "the separator after the id is a comma, not a tab [2]",
            "nothing follows the id [3]",
            "the row has a third column [4]",
            "a segment id has a space in it [5]",
            "the id starts with + or - [6]",
            "the id is a placeholder that many devices share [7]",
            "the row is not text [8]",
        ];
        assert_eq!(found, expected);
    }
}

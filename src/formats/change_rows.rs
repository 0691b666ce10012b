//! The rows that `segmentd write --file` takes: an id, its segments, and a ttl, between tabs, commas or semicolons.

use std::time::Duration;

use super::cells::{MAX_TITLE_LINES, bare, header_name, id_cause, lines};
use super::exported::unquoted;
use super::text::TextError;
use super::{id_shape, segment_list};
use crate::model::{Cause, Id, IdType, Kind, Tally, is_missing};
use crate::store::MAX_MEMBERSHIPS;

const NO_SEGMENT: Cause = Cause::new(Kind::Bad, "the row has no segment", "put the segment ids in the second column");
const BAD_TTL: Cause = Cause::new(
    Kind::Bad,
    "the ttl is not a length of time, or is too long",
    "write seconds, or a time such as 90m or 30d",
);
const GONE: Cause = Cause::new(Kind::Skipped, "the ttl is -2, Redis's word for a key that has expired", "nothing");
const NOT_TEXT: Cause = Cause::new(Kind::Bad, "the row is not text", "save the file as UTF-8");
const NO_TYPE: Cause = Cause::new(Kind::Bad, "the id does not start with a type", "write each id as TYPE:VALUE");
const SPACED: Cause = Cause::new(Kind::Bad, "the id has a space in it", "put a tab between the cells");
const PREFIXED: Cause =
    Cause::new(Kind::Bad, "the id has a prefix before its type, as in seg:gaid:VALUE", "take the prefix off");
const OWN_TYPE: Cause = Cause::new(
    Kind::Warning,
    "the id's type is not a well-known one",
    "nothing, if your ad servers ask by this same type",
);
const CROWDED: Cause =
    Cause::new(Kind::Bad, "the row has more segments than a listener may have", "spread them over several feeds");
const UNCLOSED: Cause = Cause::new(Kind::Bad, "a cell's double quote is not closed", "keep each row on one line");
const TTL_NAMES: [&str; 6] = ["ttl", "ttls", "ttlsec", "ttlsecs", "ttlseconds", "expiresin"];

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    pub line: u64,
    pub id: String,
    pub id_type: IdType,
    pub segments: Vec<String>,
    /// `None` if the row does not say.
    pub ttl_s: Option<u32>,
}

/// Reads one file, chunk by chunk.
pub struct Rows {
    pub tally: Tally,
    max_ttl_s: u32,
    /// The user has given a ttl for rows that have none, and so expects some.
    has_default_ttl: bool,
    /// `None` until the first chunk has been read.
    layout: Option<Layout>,
    lines_read: u64,
}

#[derive(Clone, Copy)]
struct Layout {
    separator: u8,
    /// The places of the id, the segments and the ttl.
    columns: [Option<usize>; 3],
    width: usize,
    /// The header's line, or 0.
    header_line: u64,
}

impl Rows {
    pub fn new(max_ttl_s: u32, has_default_ttl: bool) -> Rows {
        Rows { tally: Tally::default(), max_ttl_s, has_default_ttl, layout: None, lines_read: 0 }
    }

    /// Reads the next chunk of whole lines, and returns its good rows. A row with too many cells fails the whole chunk,
    /// since it shows that the other rows may be misread too.
    pub fn read(&mut self, chunk: &[u8]) -> Result<Vec<Row>, TextError> {
        let layout = match self.layout {
            Some(layout) => layout,
            None => *self.layout.insert(Layout::of(chunk, self.has_default_ttl)?),
        };
        let (mut rows, mut cells) = (vec![], vec![]);
        for line in lines(chunk) {
            self.lines_read += 1;
            let number = self.lines_read;
            let Ok(line) = str::from_utf8(line) else {
                self.tally.note(NOT_TEXT, number, b"");
                continue;
            };
            let is_closed = split(line, layout.separator, &mut cells);
            if cells.is_empty() || number <= layout.header_line {
                continue;
            }
            if cells.len() > layout.width {
                return Err(TextError::Faulty(format!(
                    "line {number} has {} cells, not {}; put quotes around a list of segments, or tabs between the cells",
                    cells.len(),
                    layout.width
                )));
            }
            self.tally.rows += 1;
            if !is_closed {
                self.tally.note(UNCLOSED, number, b"");
                continue;
            }
            let cell_at = |column: Option<usize>| column.and_then(|at| cells.get(at)).copied().unwrap_or_default();
            match self.row(layout.columns.map(cell_at)) {
                Ok((row, warning)) => {
                    if let Some(warning) = warning {
                        self.tally.note(warning, number, b"");
                    }
                    rows.push(row);
                }
                Err(cause) => self.tally.note(cause, number, b""),
            }
        }
        Ok(rows)
    }

    fn row(&self, [id, segments, ttl]: [&str; 3]) -> Result<(Row, Option<Cause>), Cause> {
        let id = unquoted(id);
        let (id_type, id_warning) = check_id(id)?;
        let (segments, warning) = segment_list::read(segments, |_| false)?;
        let ttl_s = match ttl.strip_suffix(".0").unwrap_or(ttl) {
            "-2" => return Err(GONE),
            // Redis gives -1 for a key that never expires.
            "-1" | "0" => None,
            missing if is_missing(missing.as_bytes()) => None,
            ttl => Some(parse_ttl(ttl).ok().filter(|ttl_s| *ttl_s <= self.max_ttl_s).ok_or(BAD_TTL)?),
        };
        if segments.is_empty() {
            return Err(NO_SEGMENT);
        }
        if segments.len() as u64 > MAX_MEMBERSHIPS {
            return Err(CROWDED);
        }
        let segments = segments.into_iter().map(str::to_owned).collect();
        Ok((Row { line: self.lines_read, id: id.to_owned(), id_type, segments, ttl_s }, warning.or(id_warning)))
    }
}

/// An id's type, with any warning.
fn check_id(id: &str) -> Result<(IdType, Option<Cause>), Cause> {
    let (id_type, value) = Id::split(id.as_bytes()).map_err(|_| NO_TYPE)?;
    let id = Id::new(id_type.clone(), value).map_err(id_cause)?;
    // An email address has become its hash, so the checks of a plain value do not apply.
    if id.id_type != id_type {
        return Ok((id.id_type, None));
    }
    match id_shape::flaw(&id_type, value) {
        Some(flaw) if flaw.kind == Kind::Bad => Err(flaw),
        _ if value.contains(&b' ') => Err(SPACED),
        flaw if id_type.is_well_known() => Ok((id_type, flaw)),
        _ if Id::parse(value).is_ok_and(|inner| inner.id_type.is_well_known()) => Err(PREFIXED),
        flaw => Ok((id_type, flaw.or(Some(OWN_TYPE)))),
    }
}

impl Layout {
    fn of(first_chunk: &[u8], has_default_ttl: bool) -> Result<Layout, TextError> {
        let first_lines = Vec::from_iter(lines(first_chunk).take(MAX_TITLE_LINES).map(String::from_utf8_lossy));
        let separator_of = |line: &str| line.bytes().find(|byte| b"\t,;".contains(byte));
        let mut unknown_header = None;
        for (line, header_line) in first_lines.iter().zip(1..) {
            let (separator, mut cells) = (separator_of(line).unwrap_or(b'\t'), vec![]);
            split(line, separator, &mut cells);
            // A line with an id is a row, so no header came. A title such as "Export: today" only looks like an id.
            if cells.iter().any(|cell| !cell.contains(' ') && check_id(unquoted(cell)).is_ok()) {
                return match unknown_header {
                    Some(line) => Err(TextError::Faulty(format!(
                        "line {line} seems to be a header of other names; name the columns id, segments and ttl"
                    ))),
                    None => Ok(Layout::headless(separator)),
                };
            }
            let names = Vec::from_iter(cells.iter().map(|cell| header_name(cell)));
            let column = |wanted: &[&str]| names.iter().position(|name| wanted.contains(&name.as_str()));
            let id = column(&["id", "listener", "listenerid", "key"]);
            let segments = column(&["segment", "segments", "segmentid", "segmentids"]);
            let ttl = column(&TTL_NAMES);
            if id.is_some() && segments.is_some() {
                if ttl.is_none() && names.len() > 2 && !has_default_ttl {
                    return Err(TextError::Faulty(format!(
                        "the header on line {header_line} has a third column, but none named ttl; name it so if it \
                         says how long a row lasts, and otherwise give --ttl"
                    )));
                }
                return Ok(Layout { separator, columns: [id, segments, ttl], width: cells.len(), header_line });
            }
            // Without a header the third cells would be read as ttls, whatever they are.
            let is_other = |name: &String| name.starts_with(char::is_alphabetic) && !TTL_NAMES.contains(&name.as_str());
            if names.get(2).is_some_and(|name| is_other(name) && !is_missing(name.as_bytes())) {
                unknown_header = Some(header_line);
            }
        }
        Ok(Layout::headless(first_lines.iter().find_map(|line| separator_of(line)).unwrap_or(b'\t')))
    }

    fn headless(separator: u8) -> Layout {
        Layout { separator, columns: [Some(0), Some(1), Some(2)], width: 3, header_line: 0 }
    }
}

/// Reads whole seconds, or a time such as `90m` or `30d`.
pub fn parse_ttl(text: &str) -> Result<u32, String> {
    let of_span = || {
        let whole_days = jiff::SpanRelativeTo::days_are_24_hours();
        Duration::try_from(text.parse::<jiff::Span>().ok()?.to_duration(whole_days).ok()?).ok()
    };
    let time = text.parse().map(Duration::from_secs).ok().or_else(of_span);
    let seconds = time.and_then(|time| u32::try_from(time.as_secs()).ok()).filter(|seconds| *seconds > 0);
    seconds.ok_or(format!("{text:?} is not a time of a second or more, such as 90s, 12h or 30d"))
}

/// A line's cells, without the empty ones at its end. In a cell that starts with a double quote, a separator between
/// quotes is part of the cell. It returns whether the last quote was closed.
fn split<'a>(line: &'a str, separator: u8, cells: &mut Vec<&'a str>) -> bool {
    cells.clear();
    let (mut start, mut first_letter, mut is_quoted) = (0, None, false);
    for (at, letter) in line.char_indices() {
        if first_letter.is_none() && letter != ' ' {
            first_letter = Some(letter);
        }
        if letter == '"' && first_letter == Some('"') {
            is_quoted = !is_quoted;
        } else if letter == char::from(separator) && !is_quoted {
            cells.push(bare(&line[start..at]));
            start = at + 1;
            first_letter = None;
        }
    }
    cells.push(bare(&line[start..]));
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    !is_quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Vec<String> {
        let mut rows = Rows::new(1_000_000, false);
        let shown = |row: Row| format!("{} {} {:?}", row.id, row.segments.join("+"), row.ttl_s);
        let mut found = match rows.read(text.as_bytes()) {
            Ok(read) => Vec::from_iter(read.into_iter().map(shown)),
            Err(error) => vec![error.to_string()],
        };
        found
            .extend(rows.tally.findings.iter().map(|finding| format!("{}: {}", finding.places[0].line, finding.cause)));
        found
    }

    #[test]
    fn rows_as_people_save_them_read_the_same() {
        for text in [
            "cookie:a\t1,2\t3600\ncookie:b\t3\n",
            "cookie:a,\"1,2\",1h\r\n\r\ncookie:b,3,\r\n,,\r\n",
            "Export: today, by us\n\nID;Segments;TTL\n\"cookie:a\"; 1, 2 ;3600.0\ncookie:b;3;-1",
            "ttl,note,segments,id\n60m,x,\"['1', '2']\",cookie:a\nnan,y,3,cookie:b",
            "id\tsegments\texpires in\ncookie:a\t1,2\t3600\ncookie:b\t3\t0",
        ] {
            assert_eq!(read(text), ["cookie:a 1+2 Some(3600)", "cookie:b 3 None"], "{text}");
        }
    }

    #[test]
    fn nothing_is_taken_for_a_ttl_or_a_header_by_guess() {
        let scored = "id,segments,score\ncookie:a,1,87";
        assert!(read(scored)[0].contains("none named ttl"));
        assert_eq!(Rows::new(1000, true).read(scored.as_bytes()).unwrap()[0].ttl_s, None);
        assert!(read("user_id,segments,score\ncookie:a,1,87")[0].contains("a header of other names"));
        assert_eq!(read("crm:1\ta\nid\tsegments\ncrm:2\tb")[..2], ["crm:1 a None", "crm:2 b None"]);
        assert_eq!(read("id\tsegments\tname\tttl\ncookie:a\ttv\t27\" screen\t60"), ["cookie:a tv Some(60)"]);
        assert!(read("id,segments,name,ttl\ncookie:a,tv,\"27 screen,60")[0].contains("not closed"));
        assert_eq!(read("cookie:a\t1\nid\tsegments\ncookie:b\t2")[..2], ["cookie:a 1 None", "cookie:b 2 None"]);
    }

    #[test]
    fn an_id_that_no_request_would_find_is_named() {
        let crowded = format!("cookie:a\t{}", Vec::from_iter((0..10_001).map(|at| format!("s{at}"))).join(","));
        for (row, words) in [
            ("seg:cookie:a\t1", "a prefix"),
            ("cookie:a 1\t2", "a space"),
            ("cookie:b'a'\t1", "quotes or brackets"),
            ("fe80::1\t1", "does not start with a type"),
            ("user:7\t1", "not a well-known one"),
            (&crowded, "more segments than"),
        ] {
            assert!(read(row).last().unwrap().contains(words), "{words}");
        }
    }

    #[test]
    fn a_row_that_is_amiss_is_named() {
        let expected = [
            "cookie:e 1 Some(172800)",
            "1: the id does not start with a type",
            "2: the row has no segment",
            "3: the ttl is not a length of time, or is too long",
            "4: the ttl is -2, Redis's word for a key that has expired",
        ];
        assert_eq!(read("a\t1\ncookie:b\ncookie:c\t1\t1798891200\ncookie:d\t1\t-2\ncookie:e\t1\t2d"), expected);
        assert!(read("cookie:a,1,2\ncookie:b,1,2,3")[0].starts_with("line 2 has 4 cells"));
    }
}

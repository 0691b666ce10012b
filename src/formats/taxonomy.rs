//! Taxonomy files: Triton's tab-separated ones, and LiveRamp's CSV.

use std::collections::BTreeMap;
use std::io::Read;

use super::cells::{MAX_TITLE_LINES, header_name, is_space, lines};
use super::exported::{DECIMAL, SCIENTIFIC, spoiled_number};
use super::price::parse_micros;
use super::text::{Chunk, Text, TextError};
use crate::model::{Cause, Kind, MAX_SEGMENTS, Segment, Tally, TooManySegments, is_null, is_segment_id};

const TRITON_COLUMNS: &str = "put one tab between id, name, price, company, category and status";
const LIVERAMP_COLUMNS: &str = "put one comma between Segment ID, Field Label and Value Label";
const BAD_ID: Cause = Cause::new(
    Kind::Bad,
    "the segment id is empty, has a space, is not text or is longer than 128 bytes",
    "write the id as the listener files have it",
);
const NO_NAME: Cause = Cause::new(Kind::Bad, "the segment has no name", "give every segment a name");
const BAD_STATUS: Cause =
    Cause::new(Kind::Bad, "the status is neither Active nor Inactive", "end each row with its status");
const FLAWED_INACTIVE: Cause = Cause::new(
    Kind::Warning,
    "an Inactive row has no readable name or price, and takes effect all the same",
    "give every segment a name and a price",
);
const NULL_NAME: Cause =
    Cause::new(Kind::Warning, "the name is a null, such as \\N, and stands as written", NO_NAME.remedy);
const DECIMAL_ID: Cause = Cause { kind: Kind::Warning, ..DECIMAL };
pub(super) const REPEATED: Cause =
    Cause::new(Kind::Warning, "a segment id is repeated, and its last row counts", "list each segment once");
/// Names are held in memory, so a taxonomy's size is bounded apart from its number of segments.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Triton,
    LiveRamp,
}

/// A taxonomy's segments, each id once, and what reading them found.
pub fn read(dialect: Dialect, text: &mut Text) -> Result<(Vec<Segment>, Tally), TextError> {
    let mut reader = TaxonomyReader { dialect, columns: None, segments: BTreeMap::new(), tally: Tally::default() };
    let whole = whole_text(text)?;
    match dialect {
        Dialect::Triton => {
            for (line, number) in lines(&whole).zip(1..) {
                reader.take(String::from_utf8_lossy(line).split('\t').map(tsv_cell).collect(), number)?;
            }
        }
        Dialect::LiveRamp => read_csv(&whole, &mut reader)?,
    }
    Ok((reader.segments.into_values().collect(), reader.tally))
}

pub(super) fn whole_text(text: &mut Text) -> Result<Vec<u8>, TextError> {
    let (mut chunk, mut whole) = (Chunk::default(), vec![]);
    while text.next_chunk(&mut chunk)? {
        // One line ending keeps the CSV reader's line numbers true.
        for line in lines(chunk.text()) {
            whole.extend_from_slice(line);
            whole.push(b'\n');
        }
        if whole.len() as u64 > MAX_BYTES {
            return Err(TextError::Faulty("a taxonomy file may hold at most 256 MiB; split it into volumes".into()));
        }
    }
    Ok(whole)
}

/// A header's cell in its plainest form, so that `Segment ID` is `id` and `CPM (USD)` is `price`.
pub(super) fn column_name(cell: &str) -> String {
    let name = header_name(cell);
    let name = name.strip_prefix("segment").filter(|rest| !rest.is_empty()).unwrap_or(&name).trim_end_matches("usd");
    if name == "cpm" { "price".to_owned() } else { name.to_owned() }
}

/// What the rows so far have given.
struct TaxonomyReader {
    dialect: Dialect,
    /// The header's names, once one has been seen.
    columns: Option<Vec<String>>,
    segments: BTreeMap<String, Segment>,
    tally: Tally,
}

impl TaxonomyReader {
    fn take(&mut self, mut cells: Vec<String>, line: u64) -> Result<(), TextError> {
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        if cells.is_empty() || self.take_header(&cells)? {
            return Ok(());
        }
        self.tally.rows += 1;
        let segment = match self.dialect {
            Dialect::Triton => self.triton(&cells),
            Dialect::LiveRamp => self.liveramp(&cells).map(|segment| (segment, None)),
        };
        let amiss = match segment {
            Ok((segment, flaw)) => {
                let flaw = flaw.or(spoiled_number(segment.id.as_bytes()).map(|_| DECIMAL_ID));
                let is_repeated = self.segments.insert(segment.id.clone(), segment).is_some();
                if is_repeated { Some(REPEATED) } else { flaw }
            }
            Err(cause) => Some(cause),
        };
        if let Some(cause) = amiss {
            self.tally.note(cause, line, cells.join(self.separator()).as_bytes());
        }
        if self.segments.len() > MAX_SEGMENTS {
            return Err(TextError::Faulty(TooManySegments.to_string()));
        }
        Ok(())
    }

    /// Returns whether these cells are a header. If so, later rows are read by its names.
    fn take_header(&mut self, cells: &[String]) -> Result<bool, TextError> {
        let names: Vec<_> = cells.iter().map(|cell| column_name(cell)).collect();
        let has = |name: &str| names.iter().any(|found| found == name);
        let needed: &[&str] = match self.dialect {
            Dialect::Triton => &["id", "name", "price", "status"],
            Dialect::LiveRamp => &["id", "fieldlabel", "valuelabel"],
        };
        if !has("id") || needed.iter().filter(|name| has(name)).count() < 2 {
            return Ok(false);
        }
        if let Some(missing) = needed.iter().find(|name| !has(name)) {
            return Err(TextError::Faulty(format!("the header has no {missing} column; {}", self.remedy())));
        }
        // The lines above the first header were titles, and not bad rows.
        if self.columns.is_none() && self.segments.is_empty() && self.tally.rows as usize <= MAX_TITLE_LINES {
            self.tally = Tally::default();
        }
        self.columns = Some(names);
        Ok(true)
    }

    /// The cell under a header's name or, with no header, at `place`.
    fn cell<'a>(&self, cells: &'a [String], name: &str, place: Option<usize>) -> &'a str {
        let place = self.columns.as_ref().map_or(place, |names| names.iter().position(|found| found == name));
        place.and_then(|place| cells.get(place)).map_or("", String::as_str)
    }

    fn triton(&self, cells: &[String]) -> Result<(Segment, Option<Cause>), Cause> {
        let last = cells.len() - 1;
        // Uploaders leave out the optional cells even under a full header, so the status is then the last cell.
        let status_is_last = self
            .columns
            .as_ref()
            .is_none_or(|names| names.len() > last && names.last().is_some_and(|name| name == "status"));
        let status = if status_is_last { &cells[last] } else { self.cell(cells, "status", None) };
        let others = if status_is_last { &cells[..last] } else { cells };
        let inactive = status.eq_ignore_ascii_case("inactive") && last > 0;
        if !inactive && (cells.len() < 4 || cells.len() > self.columns.as_ref().map_or(6, Vec::len)) {
            return Err(self.wrong_shape(cells));
        }
        let cell = |name, place| self.cell(others, name, Some(place)).to_owned();
        let (id, name, price) = (valid_id(&cell("id", 0))?, cell("name", 1), parse_micros(&cell("price", 2)));
        if !inactive && !status.eq_ignore_ascii_case("active") {
            return Err(BAD_STATUS);
        }
        let fault = if name.is_empty() { Some(NO_NAME) } else { price.err() };
        let flaw = match fault {
            Some(_) if inactive => Some(FLAWED_INACTIVE),
            Some(cause) => return Err(cause),
            None => is_null(name.as_bytes()).then_some(NULL_NAME),
        };
        let [company, category] = [cell("company", 3), cell("category", 4)].map(|cell| unless_null(&cell).to_owned());
        let cpm_micros = price.unwrap_or(0);
        Ok((Segment { id, name, cpm_micros, active: !inactive, company, category, ..Segment::default() }, flaw))
    }

    fn liveramp(&self, cells: &[String]) -> Result<Segment, Cause> {
        if cells.len() < 2 || cells.len() > self.columns.as_ref().map_or(4, Vec::len) {
            return Err(self.wrong_shape(cells));
        }
        let cell = |name, place| unless_null(self.cell(cells, name, Some(place)));
        let id = valid_id(cell("id", 0)).map_err(|cause| self.wrong_separator(cells).unwrap_or(cause))?;
        let name = match (cell("fieldlabel", 1), cell("valuelabel", 2)) {
            ("", "") => return Err(NO_NAME),
            (label, "") | ("", label) => label.to_owned(),
            (field, value) => format!("{field}: {value}"),
        };
        Ok(Segment { id, name, active: true, ..Segment::default() })
    }

    fn wrong_shape(&self, cells: &[String]) -> Cause {
        let count = Cause::new(Kind::Bad, "the row has too few or too many columns", self.remedy());
        self.wrong_separator(cells).unwrap_or(count)
    }

    fn wrong_separator(&self, cells: &[String]) -> Option<Cause> {
        let separators = [
            ("\t", "the separator is a tab"),
            (";", "the separator is a semicolon"),
            ("|", "the separator is a pipe"),
            (",", "the separator is a comma"),
            ("  ", "the separator is spaces"),
        ];
        let found = separators.into_iter().find(|(separator, _)| cells[0].contains(separator));
        found.map(|(_, cause)| Cause::new(Kind::Bad, cause, self.remedy()))
    }

    fn separator(&self) -> &'static str {
        if self.dialect == Dialect::Triton { "\t" } else { "," }
    }

    fn remedy(&self) -> &'static str {
        if self.dialect == Dialect::Triton { TRITON_COLUMNS } else { LIVERAMP_COLUMNS }
    }
}

fn read_csv(text: &[u8], taxonomy: &mut TaxonomyReader) -> Result<(), TextError> {
    let spaced = without_spaces_before_quotes(text);
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(spaced.chain(&b"\n"[..]));
    let mut record = csv::ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(|error| TextError::Faulty(error.to_string()))? {
        // The reader stands after the record's newline, and its own start position would count skipped empty lines.
        let inner_lines = memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
        let line = reader.position().line().saturating_sub(1 + inner_lines);
        if record.iter().any(|cell| lines(cell).skip(1).any(|line| line.split(|&byte| byte == b',').count() > 2)) {
            return Err(TextError::Faulty(format!(
                "near line {line}, a quote is not closed, so rows run together; close it"
            )));
        }
        let cells = record.iter().map(|cell| String::from_utf8_lossy(cell).trim_matches(is_space).to_owned());
        taxonomy.take(cells.collect(), line)?;
    }
    Ok(())
}

/// Drops the spaces before each cell's opening quote. The CSV reader would otherwise take that quote for plain text.
fn without_spaces_before_quotes(text: &[u8]) -> std::io::Cursor<Vec<u8>> {
    let mut out: Vec<u8> = Vec::with_capacity(text.len());
    let mut quoted = false;
    for &byte in text {
        if byte == b'"' {
            let kept = out.iter().rposition(|&before| before != b' ').map_or(0, |at| at + 1);
            let opens = !quoted && matches!(out[..kept].last(), None | Some(b',' | b'\n'));
            if opens {
                out.truncate(kept);
            }
            quoted = opens || (!quoted && out.last() == Some(&b'"'));
        }
        out.push(byte);
    }
    std::io::Cursor::new(out)
}

/// A tab-separated cell's text, without its quotes. Each cell is read alone, so a stray quote never joins two rows.
fn tsv_cell(cell: &str) -> String {
    let cell = cell.trim_matches(is_space);
    match cell.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')) {
        Some(inner) if !inner.replace("\"\"", "").contains('"') => {
            inner.replace("\"\"", "\"").trim_matches(is_space).to_owned()
        }
        _ => cell.to_owned(),
    }
}

pub(super) fn unless_null(cell: &str) -> &str {
    if is_null(cell.as_bytes()) { "" } else { cell }
}

pub(super) fn valid_id(id: &str) -> Result<String, Cause> {
    let id = unless_null(id.trim_matches('"'));
    if spoiled_number(id.as_bytes()) == Some(SCIENTIFIC) {
        return Err(SCIENTIFIC);
    }
    let valid = is_segment_id(id) && !id.contains([',', char::REPLACEMENT_CHARACTER]);
    valid.then(|| id.to_owned()).ok_or(BAD_ID)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(dialect: Dialect, text: &str) -> Vec<String> {
        let (segments, tally) = read(dialect, &mut Text::open("", text.as_bytes(), u64::MAX).unwrap()).unwrap();
        let segments = segments.iter().map(|s| format!("{} {} {} {}", s.id, s.name, s.cpm_micros, s.active));
        segments
            .chain(tally.findings.iter().map(|found| format!("{}: {}", found.places[0].line, found.cause)))
            .collect()
    }

    #[test]
    fn triton_rows_have_four_to_six_columns_or_a_header() {
        for text in [
            "111\tAge > 25\t1.40\tActive",
            "111\tAge > 25\t$1.40\tAcme\tactive\t\t",
            "\"111\"\t\"Age > 25\"\t\"1,40\"\tAcme\tAge\t ACTIVE ",
            "Our segments\n\nSegment ID\tSegment Name\tPrice\tCompany\tSegment Category\tStatus\n111\tAge > 25\t1.4\tActive",
            "status\tprice\tsegment_name\tsegment-id\nActive\t1.4\tAge > 25\t111",
        ] {
            assert_eq!(show(Dialect::Triton, text), ["111 Age > 25 1400000 true"], "{text}");
        }
    }

    #[test]
    fn an_inactive_row_always_takes_effect() {
        let found = show(Dialect::Triton, "1\t\t-1\tInactive\n2\t\"Odd\t1\tActive\n3\tC\t1\tPaused\n4,D,1,Active");
        let flawed = format!("1: {}", FLAWED_INACTIVE.cause);
        let status = format!("3: {}", BAD_STATUS.cause);
        assert_eq!(found, ["1  0 false", "2 \"Odd 1000000 true", &flawed, &status, "4: the separator is a comma"]);
    }

    #[test]
    fn a_null_is_no_id_and_no_label_but_a_segment_of_that_name_is_served() {
        let found = show(Dialect::Triton, "1\tNaN\t1\tActive\n\\N\tB\t1\tActive");
        assert_eq!(
            found,
            ["1 NaN 1000000 true".into(), format!("1: {}", NULL_NAME.cause), format!("2: {}", BAD_ID.cause)]
        );
        assert_eq!(
            show(Dialect::LiveRamp, "9,Shoes,\\N\n8,Children,None"),
            ["8 Children: None 0 true", "9 Shoes 0 true"]
        );
    }

    #[test]
    fn liveramp_names_join_both_labels() {
        for text in [
            "9,Shoes,\"Red, \"\"big\"\"\"",
            "Title\rSegment ID,Field Label,Value Label,Delta\r\r 9 , Shoes , \"Red, \"\"big\"\"\" ,Y",
        ] {
            assert_eq!(show(Dialect::LiveRamp, text), ["9 Shoes: Red, \"big\" 0 true"], "{text}");
        }
        assert_eq!(show(Dialect::LiveRamp, "\n\n9;Shoes;Red"), ["3: the separator is a semicolon"]);
    }
}

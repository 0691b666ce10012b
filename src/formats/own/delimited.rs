//! A team's own CSV and TSV files: finding the header, and reading the rows under it.

use super::plan::{Naming, Plan, Role, Source, no_id_column};
use super::records::{Records, whole_records};
use super::rows::{Context, Record, RowReader};
use crate::formats::cells::{MAX_TITLE_LINES, without_bom};
use crate::formats::text::TextError;
use crate::model::{Cause, Kind};

const SEPARATORS: [u8; 4] = *b"|;\t,";

const MANY_CELLS: Cause = Cause::new(
    Kind::Bad,
    "the row has more cells than the file has columns",
    "put double quotes around a cell that has the separator in it, such as a list of segments",
);
const FEW_CELLS: Cause = Cause::new(
    Kind::Bad,
    "the row has fewer cells than the file has columns",
    "give every row each column, with the header's separator between them",
);
const STRAY_QUOTE: Cause =
    Cause::new(Kind::Bad, "a cell has text after its closing quote", "double each quote inside a quoted cell");

/// One file's layout.
#[derive(Debug)]
pub struct Delimited {
    pub plan: Plan,
    separator: u8,
    width: usize,
    /// A row with fewer cells than this lacks a column that it cannot do without.
    needed: usize,
    /// The header's text. Files that were joined have it again.
    header: Vec<u8>,
    /// Where the rows start in the first chunk, and after how many lines.
    pub start: usize,
    pub title_lines: u64,
}

/// One of a file's first records, as one separator cuts it.
pub(super) struct FirstRecord {
    pub cells: Vec<String>,
    pub separator: u8,
    /// How many cells it has, counting the empty ones at its end that `cells` leaves out.
    width: usize,
    text: std::ops::Range<usize>,
    /// Where the next record starts, and after how many lines.
    pub next: usize,
    pub lines: u64,
}

impl Delimited {
    /// `usual` is the separator that the file's name suggests. A text with no cell in it has no layout.
    pub fn find(naming: Naming, first_chunk: &[u8], usual: u8, part: &str) -> Result<Option<Delimited>, TextError> {
        let (records, listed) = (first_records(first_chunk, usual), naming.columns.in_order());
        if let Some(header) = records.iter().find(|record| record.is_header(naming, &records)) {
            let plan = Plan::new(naming, &header.cells, part).map_err(TextError::Faulty)?;
            let text = first_chunk[header.text.clone()].to_vec();
            let layout = Delimited::new(plan, header.separator, header.width);
            return Ok(Some(Delimited { header: text, start: header.next, title_lines: header.lines, ..layout }));
        }
        let Some(widest) = records.iter().rev().max_by_key(|record| record.cells.len()) else { return Ok(None) };
        if listed.is_empty() {
            let header =
                records.iter().find(|record| record.separator == widest.separator && record.width == widest.width);
            return Err(TextError::Faulty(no_id_column(&header.unwrap_or(widest).cells)));
        }
        let fitting = records.iter().find(|record| record.width == listed.len());
        let plan =
            Plan::new(naming, listed, part).map_err(|why| TextError::Faulty(format!("as `columns` has it, {why}")))?;
        let is_usual_enough = records.iter().any(|record| record.separator == usual && record.width >= listed.len());
        let separator = fitting.filter(|_| !is_usual_enough).map_or(usual, |record| record.separator);
        Ok(Some(Delimited::new(plan, separator, listed.len())))
    }

    /// How much of a chunk, which starts with a row, is whole rows.
    pub fn whole_rows(&self, text: &[u8]) -> usize {
        whole_records(text, self.separator)
    }

    /// Reads whole rows, and returns how many lines they had. Line numbers count from the text's start.
    #[inline(always)]
    pub fn read(
        &self,
        text: &[u8],
        context: &Context,
        rows: &mut RowReader,
        mut record: impl Record,
    ) -> Result<u64, (u64, TextError)> {
        let mut records = Records::new(text, self.separator);
        while let Some(count) = records.advance() {
            let whole = &text[records.whole.clone()];
            if records.cells.is_empty() || without_bom(whole) == self.header {
                continue;
            }
            if count > self.width {
                records.join_escaped();
            }
            let fault = match records.cells.len() {
                _ if records.has_stray_quote => Some(STRAY_QUOTE),
                cells if cells > self.width => Some(MANY_CELLS),
                _ => (count < self.needed).then_some(FEW_CELLS),
            };
            match fault {
                Some(_) if records.spans_lines() => return Err((records.line, Delimited::unclosed_quote())),
                Some(cause) => rows.spoil_line(cause, whole, self.plan.may_have_addresses()),
                None => self.read_cells(text, &records, context, rows).map_err(|error| (records.line, error))?,
            }
            rows.end_row(context, records.line, &mut record);
        }
        Ok(records.lines)
    }

    pub fn unclosed_quote() -> TextError {
        TextError::Faulty("a quote is not closed, so rows run together; close it".into())
    }

    fn new(plan: Plan, separator: u8, width: usize) -> Delimited {
        // Programs leave out a row's last cells if they are empty, but a row that is cut short also lacks them.
        let place = |(role, source): &(Role, Source)| match source {
            Source::Column(at) if !matches!(role, Role::Id(_)) => at + 1,
            _ => 0,
        };
        let needed = plan.steps.iter().map(place).max().unwrap_or(0);
        Delimited { plan, separator, width, needed, header: vec![], start: 0, title_lines: 0 }
    }

    #[inline(always)]
    fn read_cells(
        &self,
        text: &[u8],
        records: &Records,
        context: &Context,
        rows: &mut RowReader,
    ) -> Result<(), TextError> {
        for (role, source) in &self.plan.steps {
            match source {
                Source::Column(at) => {
                    rows.cell(context, role, text, records.cells.get(*at).cloned().unwrap_or_default())?
                }
                Source::Constant(value) => rows.constant(context, role, value)?,
            }
        }
        Ok(())
    }
}

impl FirstRecord {
    /// Whether this is the header among `all` the first records. A title or a row may have a cell such as `Email` or
    /// `cookie` too, so the lines around it count.
    fn is_header(&self, naming: Naming, all: &[FirstRecord]) -> bool {
        if !naming.is_header(&self.cells) {
            return false;
        }
        let roles = Vec::from_iter(self.cells.iter().map(|name| naming.role(name)));
        let names_several = self.names_several(naming);
        let is_type = |role: &Option<Role>| matches!(role, Some(Role::Id(_)));
        // Under a real header there are ids, and no more names of types.
        let casts_doubt = |other: &FirstRecord| {
            let is_other = other.separator == self.separator && other.cells != self.cells && other.cells.len() > 1;
            let has_type =
                roles.iter().zip(&other.cells).any(|(role, cell)| is_type(role) && is_type(&naming.role(cell)));
            let is_plainer = self.cells.len() == 1 && other.names_several(naming) && naming.is_header(&other.cells);
            is_plainer || (is_other && has_type && (other.lines > self.lines || !names_several))
        };
        // A list in `columns` says that files have no header. A line is then taken for one only if it agrees with that
        // list, or is the first line and either names several known columns or is too short for a row.
        let listed = naming.columns.in_order();
        let agrees =
            (0..).zip(listed).all(|(at, name)| naming.role(name).is_none_or(|role| roles.get(at) == Some(&Some(role))));
        let is_first = self.text.start == all[0].text.start;
        (agrees || (is_first && (names_several || self.width < listed.len()))) && !all.iter().any(casts_doubt)
    }

    fn names_several(&self, naming: Naming) -> bool {
        self.cells.iter().filter_map(|name| naming.role(name)).count() > 1
    }
}

/// The first records that have any cell, by line. Each line comes once for each separator, most cells first, and of
/// those that give as many, `usual` first.
pub(super) fn first_records(first_chunk: &[u8], usual: u8) -> Vec<FirstRecord> {
    let mut found = vec![];
    for separator in SEPARATORS {
        let (mut records, mut count) = (Records::new(first_chunk, separator), 0);
        while count < MAX_TITLE_LINES
            && let Some(width) = records.advance()
        {
            let parted = records.cells.len();
            records.join_escaped();
            let (cells, text) = (records.texts(), records.whole.clone());
            let width = width - (parted - cells.len());
            if first_chunk[text.clone()].iter().any(|byte| !b"|;,\" \t".contains(byte)) {
                found.push(FirstRecord { cells, separator, width, text, next: records.at, lines: records.lines });
                count += 1;
            }
        }
    }
    found.sort_by_key(|record| (record.text.start, std::cmp::Reverse(record.width), record.separator != usual));
    found
}

//! Finds where each row of pings ends. A row is one line, unless a quoted value has line breaks in it.
//!
//! A line that is a whole row by itself never continues another, so a stray quote cannot swallow the rows after it.

use super::columns::Columns;
use super::split::{Split, has_open_quote};
use crate::formats::cells::{self, offset, past_line_ending};

/// A row spans at most this many lines.
const MOST_LINES: usize = 32;

pub struct Records<'a> {
    rest: &'a [u8],
    columns: &'a Columns,
    /// Most chunks have no quote, and then no line needs a second look.
    has_quotes: bool,
}

impl<'a> Records<'a> {
    pub fn new(chunk: &'a [u8], columns: &'a Columns) -> Records<'a> {
        Records { rest: chunk, columns, has_quotes: memchr::memchr(b'"', chunk).is_some() }
    }

    /// Cuts the next row into cells, and returns it with how many lines it has beyond its first.
    #[inline]
    pub fn next(&mut self, split: &mut Split) -> Option<(&'a [u8], u64)> {
        let line = cells::lines(self.rest).next()?;
        let joined = if self.has_quotes && has_open_quote(line) { self.joined(split) } else { None };
        let (row, further_lines) = joined.unwrap_or((line, 0));
        split.cut(row);
        self.rest = past_line_ending(&self.rest[row.len()..]);
        Some((row, further_lines))
    }

    /// The next lines up to where their quotes close, if that makes one row.
    fn joined(&self, split: &mut Split) -> Option<(&'a [u8], u64)> {
        for (line, further_lines) in cells::lines(self.rest).zip(0..).take(MOST_LINES).skip(1) {
            if self.columns.fit(split, line) {
                return None;
            }
            let row = &self.rest[..offset(self.rest, line) + line.len()];
            if !has_open_quote(row) {
                return self.columns.fit(split, row).then_some((row, further_lines));
            }
        }
        None
    }
}

/// Where a chunk can end without cutting a row: before the last of its rows that is certainly whole.
pub fn last_record_start(chunk: &[u8], columns: &Columns) -> Option<usize> {
    let mut split = Split::default();
    let last_lines = chunk.rsplit(|byte| matches!(byte, b'\n' | b'\r')).filter(|line| !line.is_empty());
    if let Some(line) = last_lines.take(4 * MOST_LINES).find(|line| columns.fit(&mut split, line)) {
        return Some(offset(chunk, line));
    }
    // Rows of several lines can be told apart only from the chunk's start.
    let (mut records, mut last) = (Records::new(chunk, columns), None);
    while let Some((row, further_lines)) = records.next(&mut split) {
        if further_lines > 0 {
            last = Some(offset(chunk, row));
        }
    }
    last.filter(|start| chunk.len() - start < chunk.len() / 2)
}

//! Cuts delimited text into records and cells. A cell in double quotes may hold separators and line breaks.
//!
//! The csv crate reads a byte at a time, which would be most of a load, and knows neither Snowflake's backslash before
//! a separator nor Spark's before a quote beside the usual doubled quote.

use std::ops::Range;

use crate::formats::cells::bare;

/// A cursor over a text's records. After each `advance`, its fields describe the record that was just read.
pub struct Records<'a> {
    text: &'a [u8],
    separator: u8,
    /// Where the next record starts.
    pub at: usize,
    /// How many lines have been passed.
    pub lines: u64,
    /// Of the last record: its first line counted from 1, its text, and its cells without their quotes.
    pub line: u64,
    pub whole: Range<usize>,
    pub cells: Vec<Range<usize>>,
    /// One of its quotes is not closed, or has more text after it.
    pub has_stray_quote: bool,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a [u8], separator: u8) -> Records<'a> {
        Records { text, separator, at: 0, lines: 0, line: 0, whole: 0..0, cells: vec![], has_stray_quote: false }
    }

    /// Moves to the next record, leaving out empty cells at its end. It returns how many cells there were before that,
    /// and `None` at the text's end.
    #[inline(always)]
    pub fn advance(&mut self) -> Option<usize> {
        let (text, start) = (self.text, self.at);
        text.get(start)?;
        self.cells.clear();
        self.has_stray_quote = false;
        self.lines += 1;
        self.line = self.lines;
        let mut end = self.cell(start);
        while text.get(end) == Some(&self.separator) {
            end = self.cell(end + 1);
        }
        self.whole = start..end;
        self.at = text.len().min(end + if text[end..].starts_with(b"\r\n") { 2 } else { 1 });
        let count = self.cells.len();
        while self.cells.pop_if(|cell| text[cell.clone()].trim_ascii().is_empty()).is_some() {}
        Some(count)
    }

    /// Joins the cells that a backslash before the separator has parted.
    pub fn join_escaped(&mut self) {
        let text = self.text;
        self.cells.dedup_by(|next, last| {
            let backslashes = text[last.clone()].iter().rev().take_while(|byte| **byte == b'\\').count();
            let is_escaped = backslashes % 2 == 1 && text[last.end] != b'"';
            if is_escaped {
                last.end = next.end;
            }
            is_escaped
        });
    }

    pub fn spans_lines(&self) -> bool {
        self.lines > self.line
    }

    /// The last record's cells as text.
    pub fn texts(&self) -> Vec<String> {
        let text = |cell: &Range<usize>| {
            bare(&String::from_utf8_lossy(&self.text[cell.clone()]).replace("\"\"", "\"")).to_owned()
        };
        self.cells.iter().map(text).collect()
    }

    /// Takes the cell at `start`, and returns where it ends.
    #[inline(always)]
    fn cell(&mut self, start: usize) -> usize {
        let (text, separator) = (self.text, self.separator);
        let end_from =
            |at: usize| memchr::memchr3(separator, b'\n', b'\r', &text[at..]).map_or(text.len(), |end| at + end);
        let first = start + text[start..].iter().take_while(|byte| **byte == b' ').count();
        if text.get(first) != Some(&b'"') || is_in_escaped_list(&text[..first]) {
            let end = end_from(start);
            self.cells.push(start..end);
            return end;
        }
        let (close, further_lines) = closing_quote(text, first, separator);
        self.lines += further_lines;
        self.has_stray_quote |= close.is_none();
        self.cells.push(first + 1..close.unwrap_or(text.len()));
        let after = close.map_or(text.len(), |close| close + 1);
        if ends_cell(text.get(after), separator) {
            return after;
        }
        let end = end_from(after);
        self.has_stray_quote |= !text[after..end].trim_ascii().is_empty();
        end
    }
}

/// How much of a text, which starts with a record and ends with a line, is whole records.
pub fn whole_records(text: &[u8], separator: u8) -> usize {
    let (mut at, mut record_start) = (0, 0);
    while let Some(found) = memchr::memchr(b'"', &text[at..]) {
        let quote = at + found;
        if let Some(line_end) = memchr::memrchr2(b'\n', b'\r', &text[at..quote]) {
            record_start = at + line_end + 1;
        }
        at = quote + 1;
        if ends_cell(text[..quote].iter().rfind(|byte| **byte != b' '), separator)
            && !is_in_escaped_list(&text[..quote])
        {
            match closing_quote(text, quote, separator) {
                (Some(close), _) => at = close + 1,
                (None, _) => return record_start,
            }
        }
    }
    text.len()
}

/// Where the quote at `open` closes, and how many line breaks come before that.
#[inline(always)]
fn closing_quote(text: &[u8], open: usize, separator: u8) -> (Option<usize>, u64) {
    let (mut at, mut lines, mut is_in_escaped_pair) = (open + 1, 0, false);
    while let Some(found) = memchr::memchr3(b'"', b'\n', b'\r', &text[at..]) {
        let (place, next) = (at + found, text.get(at + found + 1));
        at = place + 1;
        if text[place] != b'"' {
            lines += u64::from(text[place] == b'\n' || next != Some(&b'\n'));
        } else if text[place - 1] == b'\\'
            && (is_in_escaped_pair || !(ends_cell(next, separator) || next == Some(&b'"')))
        {
            // Escaped quotes come in pairs, which tells `"[\"a\",\"b\"]"` from `"C:\","b"`.
            is_in_escaped_pair = !is_in_escaped_pair;
        } else if next == Some(&b'"') {
            at += 1;
        } else {
            return (Some(place), lines);
        }
    }
    (None, lines)
}

/// Whether a quote after this text opens an item, and no cell, as the third does in Snowflake's `["a"\,"b"]`.
#[inline(always)]
fn is_in_escaped_list(before: &[u8]) -> bool {
    matches!(before, [.., b'"', b'\\', b','])
}

#[inline(always)]
fn ends_cell(byte: Option<&u8>, separator: u8) -> bool {
    byte.is_none_or(|byte| [separator, b'\n', b'\r'].contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(text: &str) -> Vec<(u64, Vec<&str>)> {
        let (mut records, mut found) = (Records::new(text.as_bytes(), b','), vec![]);
        while records.advance().is_some() {
            found.push((records.line, records.cells.iter().map(|cell| &text[cell.clone()]).collect()));
        }
        found
    }

    #[test]
    fn quotes_are_read_as_each_program_writes_them() {
        assert_eq!(
            cut("a, \"b,\r\nc\" ,\r\n5\" tv,\"\"\"\""),
            [(1, vec!["a", "b,\r\nc"]), (3, vec!["5\" tv", "\"\""])]
        );
        assert_eq!(cut(r#""[\"a\",\"b\"]","C:\",d"#), [(1, vec![r#"[\"a\",\"b\"]"#, r"C:\", "d"])]);
    }

    #[test]
    fn it_reads_what_the_csv_crate_writes_wherever_the_text_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut cell =
                |_| String::from_iter((0..6).map(|_| random.choice(['a', 'a', ',', '"', '\n']).unwrap())) + "z";
            let rows: [[String; 3]; 4] = [(); 4].map(|()| [0; 3].map(&mut cell));
            let mut writer = csv::Writer::from_writer(vec![]);
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
            for (line_end, _) in text.match_indices('\n') {
                let (first, rest) = text.split_at(whole_records(&text.as_bytes()[..=line_end], b','));
                let cells = cut(first).into_iter().chain(cut(rest)).flat_map(|(_, cells)| cells);
                assert_eq!(Vec::from_iter(cells.map(|cell| cell.replace("\"\"", "\""))), rows.concat(), "{text:?}");
            }
        }
    }
}

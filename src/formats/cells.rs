//! Lines, cells and header names, as every partner's files have them.

use crate::model::{Cause, IdError, Kind};

pub const ERASED: Cause = Cause::new(Kind::Skipped, "the listener has opted out", "nothing: such rows are never used");
/// A header is looked for only this many lines into a file. The lines above it are titles.
pub const MAX_TITLE_LINES: usize = 50;
/// The byte order mark. Where files have been joined, one may start any line.
pub const BOM: char = '\u{feff}';

/// The lines of a text, each ended by LF, CRLF, CR or the text's end. Empty ones are given too, so they can be counted.
pub fn lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (line, rest) = text.split_at(memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len()));
        text = past_line_ending(rest);
        Some(line)
    })
}

/// What follows the LF, CRLF or CR that a text starts with. The text must start with one, or be empty.
#[inline(always)]
pub fn past_line_ending(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\r\n").or(text.get(1..)).unwrap_or_default()
}

/// UTF-8 without a [`BOM`] at its start.
#[inline(always)]
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

/// Spaces of any kind, and a [`BOM`].
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || c == BOM
}

/// A cell without the spaces and double quotes around it.
pub fn bare(cell: &str) -> &str {
    cell.trim_matches(|c| is_space(c) || c == '"')
}

/// A header cell in lower case with only its letters and digits, so that `Segment ID` is `segment_id`.
pub fn header_name(cell: &str) -> String {
    cell.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// What to report of a row whose id has no key.
pub fn id_cause(error: IdError) -> Cause {
    match error {
        IdError::Placeholder => Cause::new(Kind::Skipped, error.cause(), "leave out devices that have no id"),
        _ => Cause::new(Kind::Bad, error.cause(), "send each id in plain text, in the form that its type has"),
    }
}

/// Where a part of a text starts in it.
#[inline(always)]
pub fn offset(text: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// A line's first cell and the rest. In a line with no tab, the first run of spaces after the id serves as one.
pub fn split(line: &str) -> Option<(&str, &str)> {
    line.split_once('\t').or_else(|| {
        let line = bare(line);
        let id_start = line.len() - line.trim_start_matches(['+', '-']).trim_start_matches(is_space).len();
        let (id, rest) = line.split_at(id_start + line[id_start..].find(is_space)?);
        Some((id, rest.trim_start_matches(is_space)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_ending_ends_one_line() {
        let found: Vec<_> = lines(b"a\nb\r\nc\r\rd").collect();
        assert_eq!(found, [&b"a"[..], b"b", b"c", b"", b"d"]);
    }
}

//! Reads the cell of a listener row that has its segment ids.

use super::cells::{bare, is_space};
use super::exported::{self, has_stray_quote, list_items, spoiled_number, unquoted};
use crate::model::{Cause, Kind, MAX_SEGMENT_ID_BYTES, is_missing, is_segment_id};

const COMMAS: &str = "put commas between segment ids; if this is one id, list it in the taxonomy";
const PLAIN: &str = "write segment ids between commas and nothing else; if this is one id, list it in the taxonomy";
const AS_TEXT: &str = "export segment ids as text, not as numbers; if this is the id, list it in the taxonomy";
const SEMICOLON: Cause = Cause::new(Kind::Bad, "the separator between segment ids is a semicolon, not a comma", COMMAS);
const PIPE: Cause = Cause::new(Kind::Bad, "the separator between segment ids is a pipe, not a comma", COMMAS);
const BRACKET: Cause =
    Cause::new(Kind::Bad, "a segment id has stray braces or brackets, as from a nested or cut list", PLAIN);
const QUOTE: Cause =
    Cause::new(Kind::Bad, "a segment id has stray quotes or backslashes, or a program's name for its type", PLAIN);
const DECIMAL: Cause = Cause::new(Kind::Bad, "a segment id was saved as a decimal number, such as 1.0", AS_TEXT);
const SCIENTIFIC: Cause = Cause::new(Kind::Bad, "a segment id is in scientific notation, such as 1.2E+18", AS_TEXT);
const SPACED: Cause = Cause::new(Kind::Bad, "a segment id has a space in it", "put commas between segment ids");
const LONG: Cause = Cause::new(Kind::Bad, "a segment id is longer than 128 bytes", "use shorter segment ids");
pub const NULL: Cause = Cause::new(
    Kind::Warning,
    "a null, such as \\N or nan, stands for a segment id and is left out",
    "write nothing for a null; if this is an id, list it in the taxonomy",
);

/// Returns the cell's ids, and any warning. An id of an odd form stands as written if `is_known` says that the feed has it.
pub fn read(cell: &str, is_known: impl Fn(&str) -> bool) -> Result<(Vec<&str>, Option<Cause>), Cause> {
    let is_sound = |id: &str| (fault(id).is_none() && !is_missing(id.as_bytes())) || is_known(id);
    let mut ids = Vec::from_iter(cell.split(',').map(bare).filter(|id| !id.is_empty()));
    if ids.iter().all(|id| is_sound(id)) {
        return Ok((ids, None));
    }
    ids = list_items(cell).unwrap_or_else(|| ids.into_iter().map(unquoted).collect());
    ids.retain(|id| !id.is_empty() && *id != "set()");
    let count = ids.len();
    ids.retain(|id| !is_missing(id.as_bytes()) || is_known(id));
    match ids.iter().filter(|id| !is_known(id)).find_map(|id| fault(id)) {
        Some(cause) => Err(cause),
        None => {
            let warning = (ids.len() < count).then_some(NULL);
            Ok((ids, warning))
        }
    }
}

/// Whether an id is a list of numbers, or a piece of any list.
pub fn is_plainly_a_list(id: &str) -> bool {
    is_unbalanced(id) || id.chars().all(|c| c.is_ascii_digit() || ";|()[]{}'".contains(c))
}

/// Whether brackets open and do not close, or the other way round.
fn is_unbalanced(id: &str) -> bool {
    [('(', ')'), ('[', ']'), ('{', '}')]
        .iter()
        .any(|(open, close)| id.matches(*open).count() != id.matches(*close).count())
}

/// Why this is not one plain segment id.
fn fault(id: &str) -> Option<Cause> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    Some(match spoiled_number(id.as_bytes()) {
        _ if id.len() <= MAX_SEGMENT_ID_BYTES && id.bytes().all(is_plain) => return None,
        _ if id.contains(';') => SEMICOLON,
        _ if id.contains('|') => PIPE,
        _ if is_unbalanced(id) || list_items(id).is_some() => BRACKET,
        _ if id.len() > MAX_SEGMENT_ID_BYTES && !id.contains(is_space) => LONG,
        _ if !is_segment_id(id) => SPACED,
        _ if has_stray_quote(id) || id.contains('"') || id.contains("('") || id.starts_with("np.") => QUOTE,
        _ if id.ends_with('\\') || id.starts_with("ARRAY[") => QUOTE,
        _ if id == "set()" => BRACKET,
        Some(exported::DECIMAL) => DECIMAL,
        Some(_) => SCIENTIFIC,
        None => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_with_one_reading_is_read() {
        for cell in ["1,b", "{1,b}", "['1', 'b']", "'1','b'", "\"[1, b]\""] {
            assert_eq!(read(cell, |_| false), Ok((vec!["1", "b"], None)), "{cell}");
        }
        for cell in ["size(9)", "men's", "1.5", "a:b/c"] {
            assert_eq!(read(cell, |_| false), Ok((vec![cell], None)));
        }
        assert_eq!(read("[1, NULL]", |_| false), Ok((vec!["1"], Some(NULL))));
        assert_eq!(["\\N", "[]", "set()"].map(|cell| read(cell, |_| false).unwrap().0.len()), [0; 3]);
    }

    #[test]
    fn a_cell_with_two_is_named_unless_the_feed_has_that_id() {
        let cases = [
            ("1;2", SEMICOLON),
            ("1|2", PIPE),
            ("1.0", DECIMAL),
            ("[1.0, 2.0]", DECIMAL),
            ("1.2E+18", SCIENTIFIC),
            ("{1,2", BRACKET),
            ("[[1],[2]]", BRACKET),
            ("[np.int64(1), np.int64(2)]", QUOTE),
            ("b'1'", QUOTE),
            ("ARRAY[1]", QUOTE),
            ("1\\,2", QUOTE),
            ("[1 2 ... 9]", SPACED),
        ];
        for (cell, cause) in cases {
            assert_eq!(read(cell, |_| false), Err(cause), "{cell}");
        }
        for id in ["1|2", "1.0", "NA", "(x)"] {
            assert_eq!(read(id, |known| known == id), Ok((vec![id], None)));
        }
    }
}

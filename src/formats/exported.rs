//! What databases, data frames and spreadsheets write for a flag, a number or a list. Their nulls are in `model`,
//! since requests have them too.
//!
//! A value that can mean only one thing is read. One that could mean two, or has lost digits, gets a cause, so that its
//! row is counted as bad.

use super::cells::bare;
use crate::model::{Cause, Kind};

const AS_TEXT: &str = "export the column as text, not as a number";
pub const SCIENTIFIC: Cause =
    Cause::new(Kind::Bad, "the id is in scientific notation, such as 1.23457E+18, and has lost digits", AS_TEXT);
pub const DECIMAL: Cause = Cause::new(Kind::Bad, "the id was saved as a decimal number, such as 1.0", AS_TEXT);
const GROUPED: Cause = Cause::new(Kind::Bad, "the id was saved with commas between its thousands", AS_TEXT);

/// Reads a flag. Data frames write a column of flags as `0.0` and `1.0` once it has a gap.
pub fn flag(cell: &[u8]) -> Option<bool> {
    let is = |words: [&str; 4]| words.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()));
    match str::from_utf8(cell).ok()?.parse::<f64>() {
        Ok(0.0) => Some(false),
        Ok(1.0) => Some(true),
        _ if is(["false", "f", "no", "n"]) => Some(false),
        _ => is(["true", "t", "yes", "y"]).then_some(true),
    }
}

/// How an id has been changed by a program that took it for a number, if it has.
#[inline]
pub fn spoiled_number(id: &[u8]) -> Option<Cause> {
    let is_digits = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    let id = id.strip_prefix(b"-").unwrap_or(id);
    let (whole, rest) = id.split_at(id.iter().take_while(|byte| byte.is_ascii_digit()).count());
    if rest.strip_prefix(b".").is_some_and(|zeros| !zeros.is_empty() && zeros.iter().all(|byte| *byte == b'0')) {
        return (!whole.is_empty()).then_some(DECIMAL);
    }
    let is_group = |group: &[u8]| matches!(group, [b',', digits @ ..] if digits.len() == 3 && is_digits(digits));
    if (1..=3).contains(&whole.len()) && !rest.is_empty() && rest.chunks(4).all(is_group) {
        return Some(GROUPED);
    }
    // `12e45` is also hex, so a power counts only after a point or before a sign.
    let [b'1'..=b'9', rest @ ..] = id else { return None };
    let ([b'.' | b',', ..] | [b'e' | b'E', b'+', ..]) = rest else { return None };
    let (fraction, power) = rest.split_at(memchr::memchr2(b'e', b'E', rest)?);
    let power = power[1..].strip_prefix(b"+").unwrap_or(&power[1..]);
    ((fraction.is_empty() || is_digits(&fraction[1..])) && is_digits(power)).then_some(SCIENTIFIC)
}

/// The items of a cell that is a list in brackets, as PostgreSQL, JSON, Python and NumPy write one.
pub fn list_items(cell: &str) -> Option<Vec<&str>> {
    let inside = |(open, close)| bare(cell).strip_prefix(open)?.strip_suffix(close);
    let inner: &str = [('[', ']'), ('{', '}'), ('(', ')')].into_iter().find_map(inside)?;
    // NumPy puts spaces between numbers or quoted texts. In `[Sports Fans]` the space may be part of one id.
    let is_delimited = |item: &str| item.parse::<f64>().is_ok() || unquoted(item) != item;
    let items = match !inner.contains(',') && inner.split_whitespace().all(is_delimited) {
        true => Vec::from_iter(inner.split_whitespace()),
        false => Vec::from_iter(inner.split(',')),
    };
    Some(items.into_iter().map(unquoted).collect())
}

/// A value without the spaces around it, and without double quotes or a pair of single ones.
pub fn unquoted(value: &str) -> &str {
    let value = bare(value);
    value
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''))
        .filter(|inner| !inner.contains('\''))
        .unwrap_or(value)
}

/// Whether a value has what is left of a program's quoting, as in `b'abc'`, `'007` and `="007`.
pub fn has_stray_quote(value: &str) -> bool {
    value.starts_with('\'') || value.starts_with("=\"") || (value.ends_with('\'') && value.matches('\'').count() > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_each_program_writes_them() {
        for list in ["{1,b}", "[1, 'b']", r#""[""1"", ""b""]""#, "('1', 'b')", "['1' 'b']", r#"{"1","b"}"#] {
            assert_eq!(list_items(list), Some(vec!["1", "b"]), "{list}");
        }
        assert_eq!(list_items("[ 1  20]"), Some(vec!["1", "20"]));
        assert_eq!(list_items("[Sports Fans]"), Some(vec!["Sports Fans"]));
        assert_eq!([list_items("[]"), list_items("size(9)"), list_items("{1,2")], [Some(vec![]), None, None]);
    }

    #[test]
    fn only_what_a_program_makes_of_a_number_is_spoiled() {
        for id in ["1.23457E+18", "1,23457E+18", "1.2345678901234568e+18", "-1e+05", "1.0E7"] {
            assert_eq!(spoiled_number(id.as_bytes()), Some(SCIENTIFIC), "{id}");
        }
        assert_eq!(["7.0", "-1234.000000"].map(|id| spoiled_number(id.as_bytes())), [Some(DECIMAL); 2]);
        assert_eq!(spoiled_number(b"1,234,567"), Some(GROUPED));
        for id in ["12e45", "1e5", "1.5", "1.10", "v1.0", "10.1.2.0", "1.2e", "123456789.1234567890", ".0"] {
            assert_eq!(spoiled_number(id.as_bytes()), None, "{id}");
        }
    }

    #[test]
    fn flags_are_numbers_or_words() {
        assert_eq!(["0", "0.0", "FALSE", "f", "No"].map(|cell| flag(cell.as_bytes())), [Some(false); 5]);
        assert_eq!(["1", "1.0", "True", "t", "yes"].map(|cell| flag(cell.as_bytes())), [Some(true); 5]);
        assert_eq!(["", "2", "nan", "\\N", "maybe"].map(|cell| flag(cell.as_bytes())), [None; 5]);
    }
}

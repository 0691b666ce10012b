//! Bytes to text, text that is safe to show, and text that stands for no value.

use std::borrow::Cow;
use std::io::Read;

/// Drops a BOM, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub fn decoded<R: Read>(bytes: R) -> impl Read + use<R> {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Whether these bytes are UTF-8 with no control character.
#[inline]
pub fn is_text(bytes: &[u8]) -> bool {
    let printable_ascii = bytes.iter().fold(true, |all, byte| all & (b' '..=b'~').contains(byte));
    printable_ascii || str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
}

/// Escapes control characters, so that a partner's text cannot drive a terminal or forge a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Quotes a partner's path or feed for a command that an operator will paste into a shell.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:".contains(&byte)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// Whether a cell is a null as databases and data frames write one. `None` and `N/A` are not: they may be labels.
pub fn is_null(cell: &[u8]) -> bool {
    matches!(cell, b"\\N" | b"NULL" | b"null" | b"NaN" | b"nan" | b"NaT" | b"<NA>" | b"#N/A" | b"(null)" | b"<null>")
}

/// Whether a cell says that it has no value, where only an id, a number or a flag can be meant.
pub fn is_missing(cell: &[u8]) -> bool {
    const WORDS: [&[u8]; 8] = [b"null", b"nan", b"none", b"NA", b"N/A", b"nil", b"undefined", b"-"];
    cell.is_empty() || is_null(cell) || WORDS.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

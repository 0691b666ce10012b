//! Bytes to text, and text that is safe to show.

use std::borrow::Cow;
use std::io::Read;

/// Drops a BOM, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub fn decoded<R: Read>(bytes: R) -> impl Read + use<R> {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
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
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

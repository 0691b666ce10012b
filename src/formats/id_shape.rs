//! What an id's shape says about it beyond whether it has a key: that a program has spoiled it, or that it is not what
//! its type stands for.

use std::net::IpAddr;

use super::exported::{has_stray_quote, list_items, spoiled_number};
use crate::model::{Cause, IdType, Kind, uuid_digits};

const RAW: &str = "send the device's id as it gives it, unless your ad server asks by this same form";
const HASHED: Cause = Cause::new(Kind::Warning, "the id is a SHA-1 or SHA-256 hash, not an advertising id", RAW);
const MISCOUNTED: Cause = Cause::new(Kind::Warning, "the id has too few or too many digits for a UUID", RAW);
const OWN_FILE: &str = "send each type of id in a file of its own, and never a plain email address";
const EMAIL: Cause = Cause::new(Kind::Warning, "the id is a plain email address", OWN_FILE);
const IP: Cause = Cause::new(Kind::Warning, "the id is an IP address, in a file of cookies", OWN_FILE);
const WRAPPED: Cause = Cause::new(
    Kind::Bad,
    "the id has a program's quotes or brackets around it, as in b'abc' or ['abc']",
    "write one id in each row, as plain text",
);

/// For an id that has a key: a warning, or why its row is bad. Most ids are cleared here by their length, or by having
/// none of the bytes that a flaw needs.
#[inline(always)]
pub fn flaw(id_type: &IdType, id: &[u8]) -> Option<Cause> {
    match id_type {
        IdType::Ip => None,
        _ if id_type.is_mobile() => (id.len() != 36).then(|| mobile_flaw(id))?,
        _ => id
            .iter()
            .fold(false, |any, byte| {
                any | matches!(byte, b'.' | b':' | b'+' | b'\'' | b'"' | b'[' | b'(' | b'{' | b',')
            })
            .then(|| opaque_flaw(id_type, id))?,
    }
}

/// Whether a value is a UUID, or a hash in hex. Such a value is the same in either case, and its shape does not tell
/// its id type.
pub fn is_uuid_or_hash(value: &[u8]) -> bool {
    uuid_digits(value).is_some() || (matches!(value.len(), 32 | 40 | 64) && value.iter().all(u8::is_ascii_hexdigit))
}

/// Whether a text has a name, an `@`, and a host with a dot in it.
pub fn looks_like_email(text: &str) -> bool {
    text.split_once('@').is_some_and(|(name, host)| !name.is_empty() && host.contains('.'))
}

#[inline(never)]
fn mobile_flaw(id: &[u8]) -> Option<Cause> {
    match id.iter().filter(|byte| **byte != b'-').count() {
        32 => None,
        40 | 64 => Some(HASHED),
        _ => Some(MISCOUNTED),
    }
}

#[inline(never)]
fn opaque_flaw(id_type: &IdType, id: &[u8]) -> Option<Cause> {
    let text = str::from_utf8(id).ok()?;
    // Microsoft writes every UUID in braces, so requests may have them too.
    let is_braced_uuid =
        |items: &[&str]| text.starts_with('{') && matches!(items, [only] if uuid_digits(only.as_bytes()).is_some());
    spoiled_number(id).or_else(|| match text {
        _ if has_stray_quote(text) || list_items(text).is_some_and(|items| !is_braced_uuid(&items)) => Some(WRAPPED),
        _ if looks_like_email(text) => Some(EMAIL),
        _ => (*id_type == IdType::Cookie && text.parse::<IpAddr>().is_ok()).then_some(IP),
    })
}

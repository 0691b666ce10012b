//! Protobuf to JSON. A field that the bytes lack has its default value, and is left out of the JSON too.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::schema::{Field, Kind, Message, SCHEMA};
use crate::grpc::wire::{NUMBER, fields, numbers};

pub fn message(message: &Message, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'{');
    let mut unread = fields(bytes);
    // A bit for each field number.
    let mut written = 0_u16;
    loop {
        let from_here = unread.clone();
        let Some((key, value)) = unread.next() else { break };
        let number = key & !NUMBER;
        let Some(field) = message.fields.iter().find(|field| u32::from(field.number) == number) else { continue };
        if written >> number & 1 == 1 {
            continue;
        }
        written |= 1 << number;
        write_string(field.json_name.as_bytes(), out);
        out.push(b':');
        if field.is_repeated {
            // A repeated field's values need not lie together.
            let [open, close] = *if matches!(field.kind, Kind::Map(_)) { b"{}" } else { b"[]" };
            out.push(open);
            from_here.filter(|(key, _)| key & !NUMBER == number).for_each(|(_, value)| values(field, value, out));
            end(close, out);
            out.push(b',');
        } else {
            values(field, value, out);
        }
    }
    end(b'}', out);
}

/// Writes text that is UTF-8.
#[inline]
pub fn write_string(text: &[u8], out: &mut Vec<u8>) {
    if text.iter().fold(false, |any, byte| any | (*byte < b' ') | (*byte == b'"') | (*byte == b'\\')) {
        return serde_json::to_writer(out, &String::from_utf8_lossy(text)).expect("a vector takes any write");
    }
    out.reserve(text.len() + 2);
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
}

#[inline]
pub fn write_number(number: u64, out: &mut Vec<u8>) {
    serde_json::to_writer(out, &number).expect("a vector takes any write");
}

/// Closes an object or a list, each of whose members has been written with a comma after it.
#[inline]
pub fn end(close: u8, out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(close);
}

/// Writes one value, or each of several packed numbers, with a comma after it.
#[inline]
fn values(field: &Field, bytes: &[u8], out: &mut Vec<u8>) {
    match &field.kind {
        Kind::Text => write_string(bytes, out),
        Kind::Bytes => write_string(BASE64_STANDARD.encode(bytes).as_bytes(), out),
        Kind::Message(place) => message(&SCHEMA.messages[*place], bytes, out),
        Kind::Map(place) => {
            let part = |number| fields(bytes).find(|(key, _)| key & !NUMBER == number).map(|(_, value)| value);
            write_string(part(1).unwrap_or_default(), out);
            out.push(b':');
            return values(&SCHEMA.messages[*place].fields[1], part(2).unwrap_or(&[0]), out);
        }
        kind => return numbers(bytes).for_each(|number| one_number(kind, number, out)),
    }
    out.push(b',');
}

fn one_number(kind: &Kind, number: u64, out: &mut Vec<u8>) {
    match kind {
        Kind::Bool => out.extend_from_slice(if number == 0 { b"false" } else { b"true" }),
        // It is written as text, since it may have more digits than a JavaScript number keeps.
        Kind::U64 => {
            out.push(b'"');
            write_number(number, out);
            out.push(b'"');
        }
        Kind::Enum(names) if let Some((_, name)) = names.iter().find(|(known, _)| *known == number) => {
            write_string(name.as_bytes(), out);
        }
        _ => write_number(number, out),
    }
    out.push(b',');
}

//! Protobuf for the hot calls: requests are read in place, and answers are written field by field.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;

use crate::model::{Id, write_varint};

/// The fields that every lookup request numbers alike.
const ACCOUNT: u32 = 1;
const IDS: u32 = 2;
const SEGMENTS: u32 = 3;
const MAX_SEGMENTS: usize = 10_000;

/// A request of any lookup call, but for its ids.
#[derive(Default)]
pub struct Question<'a> {
    pub account: &'a str,
    pub segments: Vec<&'a str>,
    pub ignored_ids: u32,
}

/// Reads a request, giving each id to `id`: `None` for one that cannot be read.
#[inline(always)]
pub fn read_question(mut bytes: &[u8], max_ids: usize, mut id: impl FnMut(Option<Id>)) -> Result<Question<'_>, Status> {
    let malformed = || Status::invalid_argument("the request is not valid protobuf");
    let (mut question, mut ids) = (Question::default(), 0);
    while !bytes.is_empty() {
        let (field, wire_type) = decode_key(&mut bytes).map_err(|_| malformed())?;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, field, &mut bytes, DecodeContext::default()).map_err(|_| malformed())?;
            continue;
        }
        let len = decode_varint(&mut bytes).map_err(|_| malformed())?;
        let value = bytes.split_off(..len as usize).ok_or_else(malformed)?;
        match field {
            ACCOUNT => question.account = str::from_utf8(value).map_err(|_| malformed())?,
            IDS if ids == max_ids => {
                return Err(Status::invalid_argument(format!("this call takes at most {max_ids} ids")));
            }
            IDS => {
                let parsed = Id::parse(value).ok();
                (ids, question.ignored_ids) = (ids + 1, question.ignored_ids + u32::from(parsed.is_none()));
                id(parsed);
            }
            SEGMENTS if question.segments.len() == MAX_SEGMENTS => {
                return Err(Status::invalid_argument(format!("this call takes at most {MAX_SEGMENTS} segments")));
            }
            SEGMENTS => question.segments.push(str::from_utf8(value).map_err(|_| malformed())?),
            _ => {}
        }
    }
    Ok(question)
}

/// Writes a number, unless it is the default.
#[inline]
pub fn write_number(out: &mut Vec<u8>, field: u8, value: u64) {
    if value != 0 {
        out.push(field << 3);
        write_varint(out, value as usize);
    }
}

#[inline(always)]
pub fn write_text(out: &mut Vec<u8>, field: u8, text: &str) {
    out.push(field << 3 | 2);
    write_varint(out, text.len());
    out.extend_from_slice(text.as_bytes());
}

/// Writes a message behind gRPC's prefix: a byte that says that it is not compressed, and its length.
#[inline(always)]
pub fn write_framed(out: &mut Vec<u8>, message: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0; 5]);
    let start = out.len();
    message(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
}

/// Writes a nested message or packed field, whose length is known only once `body` has written it.
#[inline(always)]
pub fn write_nested<T>(out: &mut Vec<u8>, field: u8, body: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    // A varint may be longer than it need be, so two bytes serve every length up to 16,383 with no move.
    out.extend_from_slice(&[field << 3 | 2, 0, 0]);
    let start = out.len();
    let result = body(out);
    let len = out.len() - start;
    out[start - 2] = len as u8 | 0x80;
    out[start - 1] = (len >> 7) as u8;
    if len >> 14 != 0 {
        let mut rest = vec![];
        write_varint(&mut rest, len >> 7);
        out.splice(start - 1..start, rest);
    }
    result
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::grpc::proto::{IsMemberRequest, LookupResponse};

    #[test]
    fn nested_messages_of_any_length_decode() {
        for len in [0, 100, 16_379, 16_380, 16_381, 3 << 20] {
            let (mut out, name) = (vec![], "x".repeat(len));
            write_nested(&mut out, 1, |out| write_text(out, 1, &name));
            assert_eq!(LookupResponse::decode(&out[..]).unwrap().feeds[0].feed, name);
        }
    }

    #[test]
    fn a_cut_request_is_refused_or_read_but_never_panics() {
        let ids = vec!["cookie:a".into(), "nonsense".into()];
        let bytes = IsMemberRequest { account: "1".into(), ids, segments: vec!["f:1".into()] }.encode_to_vec();
        let whole = read_question(&bytes, 2, drop).unwrap();
        assert_eq!((whole.account, whole.ignored_ids, &whole.segments[..]), ("1", 1, &["f:1"][..]));
        let readable = (0..bytes.len()).filter(|&len| read_question(&bytes[..len], 2, drop).is_ok()).count();
        assert_eq!(readable, 4);
    }
}

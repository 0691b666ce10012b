//! Protobuf for the hot calls: requests are read in place, and answers are written field by field.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;

use crate::answer::{Limit, Signals};
use crate::model::{SegmentNo, write_varint};

/// The fields that every lookup request numbers alike.
pub const ACCOUNT: u32 = 1;
pub const IDS: u32 = 2;
const SEGMENTS: u32 = 3;
const DICTIONARY: u32 = 4;
pub const PRIVACY: u32 = 5;
pub const INCLUDE_SEGMENTS: u32 = 6;
/// The fields of `Privacy`.
pub const LMT: u32 = 1;
pub const COPPA: u32 = 2;
pub const GDPR: u32 = 3;
pub const TCF: u32 = 4;
pub const GPP: u32 = 5;
pub const GPP_SID: u32 = 6;
pub const US_PRIVACY: u32 = 7;
pub const GPC: u32 = 8;
/// A flag that [`take_field`] sets in the number of a field whose value is a varint. No field's number is so high.
pub const NUMBER: u32 = 1 << 30;

/// The numbers that `proto/segmentd.proto` gives to the fields of the lookup calls' answers.
pub mod field {
    // Every answer that has one of these gives it the same number.
    pub const VERSION: u8 = 2;
    pub const IGNORED_IDS: u8 = 3;
    /// `unavailable_feeds`, or IsMember's `unavailable_segments`.
    pub const UNAVAILABLE: u8 = 4;
    pub const DICTIONARY: u8 = 7;
    pub const DICTIONARY_OUTDATED: u8 = 8;
    pub const RESTRICTED: u8 = 9;

    // Both `LookupResponse` and a batch's `Listener` have these.
    pub const LISTENER_FEEDS: u8 = 1;
    pub const LISTENER_NUMBERS: u8 = 6;

    pub const LOOKUP_ERROR: u8 = 5;
    pub const BATCH_LISTENERS: u8 = 1;
    pub const MEMBERS: u8 = 1;
    pub const MATCH_CAMPAIGNS: u8 = 1;
    pub const MATCH_FEEDS: u8 = 5;
    pub const DICTIONARY_NAME: u8 = 1;
    pub const DICTIONARY_FEEDS: u8 = 2;

    // `FeedSegments`.
    pub const FEED_NAME: u8 = 1;
    pub const FEED_SEGMENT_IDS: u8 = 2;

    // `CampaignMatch`.
    pub const CAMPAIGN_ID: u8 = 1;
    pub const CAMPAIGN_CPM_MICROS: u8 = 2;
    pub const CAMPAIGN_SEGMENTS_USED: u8 = 3;
    pub const CAMPAIGN_FEES: u8 = 4;

    // `FeedFee`.
    pub const FEE_FEED: u8 = 1;
    pub const FEE_CPM_MICROS: u8 = 2;
}

/// A request of any lookup call. One value is reused from request to request, so that its vectors are.
#[derive(Default)]
pub struct Question<'a> {
    pub account: &'a str,
    pub ids: Vec<&'a [u8]>,
    pub segments: Vec<&'a str>,
    pub dictionary: &'a [u8],
    /// A bid whose two sets of signals differ has a `Privacy` for each, and both are heeded.
    pub privacy: Vec<&'a [u8]>,
    pub includes_segments: bool,
}

/// The fields of a message that is known to be whole.
#[derive(Clone)]
pub struct Fields<'a>(&'a [u8]);

impl<'a> Question<'a> {
    #[inline(always)]
    pub fn read(&mut self, mut bytes: &'a [u8], max_ids: Limit) -> Result<(), Status> {
        let last_account = std::mem::take(&mut self.account);
        self.ids.clear();
        self.segments.clear();
        self.dictionary = &[];
        self.privacy.clear();
        self.includes_segments = false;
        while !bytes.is_empty() {
            match take_field(&mut bytes).ok_or_else(malformed)? {
                (IDS, value) => {
                    self.ids.push(value);
                    max_ids.check(self.ids.len())?;
                }
                // The account is most often the last request's, which has been checked as UTF-8.
                (ACCOUNT, value) if value == last_account.as_bytes() => self.account = last_account,
                (ACCOUNT, value) => self.account = str::from_utf8(value).map_err(|_| malformed())?,
                (SEGMENTS, value) => {
                    self.segments.push(str::from_utf8(value).map_err(|_| malformed())?);
                    Limit::SEGMENTS.check(self.segments.len())?;
                }
                (DICTIONARY, value) => self.dictionary = value,
                (PRIVACY, _) if self.privacy.len() == 2 => return Err(malformed()),
                (PRIVACY, value) => self.privacy.push(value),
                (key, value) if key == INCLUDE_SEGMENTS | NUMBER => self.includes_segments = is_true(value),
                _ => {}
            }
        }
        Ok(())
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (u32, &'a [u8]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() { None } else { take_field(&mut self.0) }
    }
}

#[inline(always)]
pub fn fields(message: &[u8]) -> Fields<'_> {
    Fields(message)
}

/// The varints that a field has: one, or several that are packed.
#[inline(always)]
pub fn numbers(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || if bytes.is_empty() { None } else { decode_varint(&mut bytes).ok() })
}

/// Reads a `Privacy`.
pub fn signals(mut bytes: &[u8]) -> Result<Signals<'_>, Status> {
    let mut signals = Signals::default();
    while !bytes.is_empty() {
        let (key, value) = take_field(&mut bytes).ok_or_else(malformed)?;
        match (key & !NUMBER, key & NUMBER != 0) {
            (LMT, true) => signals.lmt = is_true(value),
            (COPPA, true) => signals.coppa = is_true(value),
            (GDPR, true) => signals.gdpr = Some(is_true(value)),
            (GPC, true) => signals.gpc = is_true(value),
            (TCF, false) => signals.tcf = value,
            (GPP, false) => signals.gpp = value,
            (US_PRIVACY, false) => signals.us_privacy = value,
            (GPP_SID, _) => numbers(value).for_each(|id| signals.gpp_sid.insert(id)),
            // A signal that was sent must not be passed over.
            (LMT..=GPC, _) => return Err(malformed()),
            _ => {}
        }
    }
    Ok(signals)
}

fn is_true(varint: &[u8]) -> bool {
    numbers(varint).any(|number| number != 0)
}

#[cold]
pub fn malformed() -> Status {
    Status::invalid_argument("the request is not valid protobuf")
}

/// The next field's number and bytes. A varint's number comes with [`NUMBER`] added, and any other field that has no
/// length comes as number 0.
#[inline(always)]
pub fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    // Nearly every field has one byte of key and one of length.
    if let [key @ 8..0x80, len @ ..0x80, rest @ ..] = *bytes
        && key & 7 == 2
    {
        let (value, after) = rest.split_at_checked(usize::from(*len))?;
        *bytes = after;
        return Some((u32::from(key >> 3), value));
    }
    let (field, wire_type) = decode_key(bytes).ok()?;
    if wire_type == WireType::Varint {
        let start = *bytes;
        decode_varint(bytes).ok()?;
        return Some((field | NUMBER, &start[..start.len() - bytes.len()]));
    }
    if wire_type != WireType::LengthDelimited {
        return skip_field(wire_type, field, bytes, DecodeContext::default()).ok().map(|()| (0, &[][..]));
    }
    let len = usize::try_from(decode_varint(bytes).ok()?).ok()?;
    Some((field, bytes.split_off(..len)?))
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
    write_bytes(out, field, text.as_bytes());
}

#[inline(always)]
pub fn write_bytes(out: &mut Vec<u8>, field: u8, bytes: &[u8]) {
    out.push(field << 3 | 2);
    write_varint(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// Writes `first` plus each of `numbers` as a packed field. All the sums are below `below`. It may leave padding at the
/// end of `numbers`.
#[inline(always)]
pub fn write_packed(out: &mut Vec<u8>, field: u8, first: u32, below: u64, numbers: &mut Vec<SegmentNo>) {
    /// A varint may be longer than it need be. Giving each the same length lets many be written at once.
    #[inline(always)]
    fn padded<const BYTES: usize>(
        out: &mut Vec<u8>,
        numbers: &mut Vec<SegmentNo>,
        varint: impl Fn(u32) -> [u8; BYTES],
    ) {
        let end = out.len() + BYTES * numbers.len();
        numbers.extend_from_slice(&[SegmentNo(0); 31]);
        for block in numbers.as_chunks::<32>().0 {
            let mut varints = [[0; BYTES]; 32];
            for (written, number) in varints.iter_mut().zip(block) {
                *written = varint(number.0);
            }
            out.extend_from_slice(varints.as_flattened());
        }
        out.truncate(end);
    }
    write_nested(
        out,
        field,
        #[inline(always)]
        |out| match below {
            ..=0x4000 => padded(out, numbers, |number| {
                let number = (first + number) as u16;
                (number & 0x7f | 0x80 | (number >> 7) << 8).to_le_bytes()
            }),
            0x4001..=0x20_0000 => padded(out, numbers, |number| {
                let number = first + number;
                [number as u8 | 0x80, (number >> 7) as u8 | 0x80, (number >> 14) as u8]
            }),
            _ => numbers.iter().for_each(|number| write_varint(out, (first + number.0) as usize)),
        },
    );
}

/// Writes a message behind gRPC's prefix: a byte that says that it is not compressed, and its length.
#[inline(always)]
pub fn write_framed<T>(out: &mut Vec<u8>, message: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&[0; 5]);
    let start = out.len();
    let result = message(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    result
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
        let bytes =
            IsMemberRequest { account: "1".into(), ids, segments: vec!["f:1".into()], privacy: None }.encode_to_vec();
        let mut whole = Question::default();
        whole.read(&bytes, Limit::LISTENER_IDS).unwrap();
        assert_eq!((whole.account, whole.ids[1], &whole.segments[..]), ("1", &b"nonsense"[..], &["f:1"][..]));
        let readable = (0..bytes.len()).filter(|&len| whole.read(&bytes[..len], Limit::LISTENER_IDS).is_ok());
        assert_eq!(readable.count(), 4);
    }

    #[test]
    fn numbers_of_every_width_decode() {
        for below in [70, 0x4000, 0x4001, 0x20_0000, 0x20_0001, u32::MAX] {
            for count in [1, 31, 32, 33, 70] {
                let (mut out, first) = (vec![], below - count);
                write_packed(&mut out, 6, first, below.into(), &mut (0..count).map(SegmentNo).collect());
                assert_eq!(LookupResponse::decode(&out[..]).unwrap().numbers, Vec::from_iter(first..below));
            }
        }
    }
}

//! The log's records that change events feeds.
//!
//! ```text
//! write:   the head, as JSON │ a line feed │ changes
//! change:  key: 10 bytes │ id type: u8 │ expiry: u32 │ varint: adds │ varint: removals │ a varint for each segment
//! ```
//! The loader numbers the segments, and a head gives the ids of those that are new. Every server therefore has the same
//! numbers, and can apply a change before it has fetched the earlier ids.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::memberships::{Timed, TypeTag};
use crate::model::{IdType, Key, Second, SegmentNo, read_varint, write_varint};
use crate::store::envelope;
use crate::store::error::{Result, StoreError};
use crate::store::lifts::Lift;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    Write(Box<Head>, Bytes),
    /// The feed of this name is deleted.
    Drop(String),
    /// These opt-outs are lifted. Their listeners' events went with the erase, and must not come back.
    Unerase(Vec<Lift>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub feed: String,
    /// Random. It tells a feed from an earlier one of its name, which was dropped.
    pub life: u64,
    pub written: Second,
    /// All that the feed has had.
    pub id_types: Vec<IdType>,
    /// How many segments the feed had before, and the ids of those that follow.
    pub earlier_segments: u32,
    pub new_segments: Vec<Arc<str>>,
}

/// One listener's change. Its removals come after its adds.
pub(super) struct Change<'a> {
    pub key: Key,
    pub tag: TypeTag,
    pub expiry: Second,
    pub adds: &'a [SegmentNo],
    pub removals: &'a [SegmentNo],
}

impl Record {
    pub const WRITE: u8 = 2;
    pub const DROP: u8 = 3;
    pub const UNERASE: u8 = 4;

    /// Reads the content of a record of one of those kinds, which came from `source`.
    pub fn read(kind: u8, content: Bytes, source: &Path) -> Result<Record> {
        if kind == Record::DROP {
            return Ok(Record::Drop(String::from_utf8_lossy(&content).into_owned()));
        }
        if kind == Record::UNERASE {
            return Ok(Record::Unerase(Lift::decode(&content).collect()));
        }
        let end = memchr::memchr(b'\n', &content).ok_or_else(|| StoreError::damaged(source, "a write has no head"))?;
        Ok(Record::Write(envelope::from_json(&content[..end], source)?, content.slice(end + 1..)))
    }

    /// Appends its content, and returns its kind.
    pub fn write(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Record::Write(head, changes) => {
                out.extend(envelope::to_json(head));
                out.push(b'\n');
                out.extend_from_slice(changes);
                Record::WRITE
            }
            Record::Drop(feed) => {
                out.extend_from_slice(feed.as_bytes());
                Record::DROP
            }
            Record::Unerase(lifts) => {
                out.extend(Lift::encode(lifts));
                Record::UNERASE
            }
        }
    }

    pub fn lifts(&self) -> &[Lift] {
        if let Record::Unerase(lifts) = self { lifts } else { &[] }
    }
}

impl Change<'_> {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.key.to_bytes());
        out.push(self.tag.0);
        out.extend_from_slice(&self.expiry.0.to_le_bytes());
        write_varint(out, self.adds.len());
        write_varint(out, self.removals.len());
        self.adds.iter().chain(self.removals).for_each(|segment| write_varint(out, segment.index()));
    }

    /// Visits each of the changes in `bytes`, in order.
    #[inline]
    pub fn for_each(mut bytes: &[u8], mut visit: impl FnMut(Change)) {
        let mut segments = vec![];
        while let Some(&[key @ .., tag, a, b, c, d]) = bytes.first_chunk::<{ Key::BYTES + 5 }>() {
            let (adds, at) = read_varint(bytes, Key::BYTES + 5);
            let (removals, mut at) = read_varint(bytes, at);
            segments.clear();
            for _ in 0..adds + removals {
                let number;
                (number, at) = read_varint(bytes, at);
                segments.push(SegmentNo(number as u32));
            }
            let (expiry, (adds, removals)) = (Second(u32::from_le_bytes([a, b, c, d])), segments.split_at(adds));
            visit(Change { key: Key::from_bytes(key), tag: TypeTag(tag), expiry, adds, removals });
            bytes = &bytes[at..];
        }
    }

    #[inline]
    pub fn timed(&self) -> impl Iterator<Item = Timed> {
        let adds = self.adds.iter().map(|&segment| Timed { segment, expiry: self.expiry });
        adds.chain(self.removals.iter().map(|&segment| Timed { segment, expiry: Second(0) }))
    }
}

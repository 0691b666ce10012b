//! Reads a packed file: a map from key to coded groups, in key order. Tables, runs and spills are all packs.

use bytes::Bytes;

use super::disk::Folder;
use super::envelope::{CHECKSUM_BYTES, Stored};
use super::error::Result;
use crate::model::{Coded, Key, read_varint};
use crate::system::prefetch;

pub(super) const OFFSET_BYTES: usize = 5;
pub(super) const WHOLE_KEY_BYTES: usize = 10;
/// With this many bucket bits, an entry leaves out the key's top 16.
pub(super) const IMPLIED_BITS: u32 = 16;

/// ```text
/// body:   entries │ index │ bucket bits: u8 │ key bytes: u8
/// entry:  the key's low 8 or 10 bytes │ varint: length │ groups
/// index:  for each bucket, and once more for the end: its offset in the file, in 5 bytes
/// ```
/// A key's bucket is its top bits. Numbers are little-endian.
#[derive(Clone, Debug)]
pub struct Pack {
    bytes: Bytes,
    index_at: usize,
    bits: u32,
    key_bytes: usize,
}

/// The keys whose top `bits` bits are `index`. Keys are uniform, so any range is a fair sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub bits: u32,
    pub index: u64,
}

impl KeyRange {
    pub const ALL: KeyRange = KeyRange { bits: 0, index: 0 };

    /// All keys, in `2^bits` ranges.
    pub fn split(bits: u32) -> impl Iterator<Item = KeyRange> + Send {
        (0..1 << bits).map(move |index| KeyRange { bits, index })
    }

    #[inline]
    pub fn contains(self, key: Key) -> bool {
        key.top(self.bits) == self.index
    }

    /// Its part of some sorted keys.
    pub(super) fn within(self, keys: &[Key]) -> &[Key] {
        let before = |index| keys.partition_point(|key| key.top(self.bits) < index);
        &keys[before(self.index)..before(self.index + 1)]
    }

    /// Which of the `2^bits` equal parts of all keys it touches.
    pub fn parts(self, bits: u32) -> std::ops::Range<usize> {
        match bits.checked_sub(self.bits) {
            Some(finer) => (self.index << finer) as usize..((self.index + 1) << finer) as usize,
            None => {
                let part = (self.index >> (self.bits - bits)) as usize;
                part..part + 1
            }
        }
    }
}

impl Pack {
    pub fn open(folder: &Folder, stored: &Stored) -> Result<Pack> {
        folder.read(stored).map(Pack::new)
    }

    /// Takes a whole file whose envelope has been checked.
    pub(super) fn new(bytes: Bytes) -> Pack {
        let trailer = bytes.len() - CHECKSUM_BYTES - 2;
        let (bits, key_bytes) = (u32::from(bytes[trailer]), usize::from(bytes[trailer + 1]));
        Pack { index_at: trailer - ((1 << bits) + 1) * OFFSET_BYTES, bytes, bits, key_bytes }
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The first of a lookup's two cache misses.
    #[inline(always)]
    pub fn prefetch_bucket(&self, key: Key) {
        let at = self.index_at + key.top(self.bits) as usize * OFFSET_BYTES;
        prefetch(&self.bytes, at);
        prefetch(&self.bytes, at + OFFSET_BYTES + 7);
    }

    /// The second: the bucket's entries, or the first few lines of them.
    #[inline(always)]
    pub fn prefetch_entries(&self, key: Key) {
        let bucket = key.top(self.bits) as usize;
        let (start, end) = (self.offset(bucket), self.offset(bucket + 1));
        for line in 0..5 {
            prefetch(&self.bytes, end.min(start + line * 64));
        }
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<Coded<'_>> {
        let bucket = key.top(self.bits) as usize;
        let (mut at, end) = (self.offset(bucket), self.offset(bucket + 1));
        let wanted = key.0 & key_mask(self.key_bytes);
        while at < end {
            let (stored, coded, next) = read_entry(&self.bytes, at, self.key_bytes);
            if stored >= wanted {
                return (stored == wanted).then_some(coded);
            }
            at = next;
        }
        None
    }

    /// Visits a range's entries in key order.
    #[inline(always)]
    pub fn for_each<'a>(&'a self, range: KeyRange, mut visit: impl FnMut(Key, Coded<'a>)) {
        // Buckets that imply the same top 16 bits are read as one, which saves a mispredicted branch for each.
        let buckets = range.parts(self.bits);
        let stride = if self.key_bytes == WHOLE_KEY_BYTES {
            buckets.len()
        } else {
            buckets.len().min(1 << (self.bits - IMPLIED_BITS))
        };
        for first in buckets.step_by(stride) {
            let implied = (first as u128) << (Key::BITS - self.bits) & !key_mask(self.key_bytes);
            let (mut at, end) = (self.offset(first), self.offset(first + stride));
            while at < end {
                prefetch(&self.bytes, at + 1024);
                let (stored, coded, next) = read_entry(&self.bytes, at, self.key_bytes);
                let key = Key(implied | stored);
                if range.bits <= self.bits || range.contains(key) {
                    visit(key, coded);
                }
                at = next;
            }
        }
    }

    #[inline(always)]
    fn offset(&self, bucket: usize) -> usize {
        let word =
            self.bytes[self.index_at + bucket * OFFSET_BYTES..].first_chunk().expect("the checksum follows the index");
        (u64::from_le_bytes(*word) & ((1 << (8 * OFFSET_BYTES)) - 1)) as usize
    }
}

/// The entry at `at`: the stored part of its key, its groups, and where it ends. At least 16 bytes must follow `at`.
#[inline(always)]
pub(super) fn read_entry(bytes: &[u8], at: usize, key_bytes: usize) -> (u128, Coded<'_>, usize) {
    let word = u128::from_le_bytes(*bytes[at..].first_chunk().expect("entries are followed by padding"));
    let (len, start) = read_varint(bytes, at + key_bytes);
    (word & key_mask(key_bytes), Coded::prefix(&bytes[start..], len), start + len)
}

#[inline]
fn key_mask(key_bytes: usize) -> u128 {
    if key_bytes == WHOLE_KEY_BYTES { (1 << Key::BITS) - 1 } else { u64::MAX.into() }
}

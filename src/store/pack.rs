//! Reads a packed file: a map from key to coded groups, in key order. Tables, runs and spills are all packs.

use std::sync::OnceLock;

use bytes::Bytes;

use super::disk::{Folder, MAP_FROM_BYTES};
use super::envelope::{CHECKSUM_BYTES, Stored};
use super::error::Result;
use super::pack_entry::EntryFormat;
use crate::model::{Coded, Day, Key, Op};
use crate::system::{self, prefetch};

/// How many buckets share a base offset.
pub(super) const BUCKETS_A_BASE: usize = 64;
pub(super) const BASE_BYTES: usize = 5;
/// Where the kernel does not read ahead by itself, a scan asks for this much at a time.
const READ_AHEAD_BYTES: usize = 128 << 10;

/// ```text
/// body:     entries │ index │ bases │ trailer
/// index:    for each bucket, and once more for the end: its offset in the file, less its base
/// bases:    for each 64 of those: the first one's whole offset, in 5 bytes
/// trailer:  usual day: u16 │ usual operation: u8 │ header bytes: u8 │ index width: u8 │ bucket bits: u8 │ 0
/// ```
/// A key's bucket is its top bits. A pack of format 1 has an index of whole offsets in 5 bytes, no bases, and for a
/// trailer only its bucket bits and the size of its keys, which is never 0.
#[derive(Clone, Debug)]
pub struct Pack {
    bytes: Bytes,
    bits: u32,
    format: EntryFormat,
    index: Numbers,
    bases: Numbers,
    /// Set once the mapping is locked in memory.
    locked: OnceLock<()>,
    /// Set once the kernel has been told not to read ahead in the mapping. A scan then asks for that itself.
    read_singly: OnceLock<()>,
}

/// How much of some tables is in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Residence {
    pub bytes: u64,
    /// What is in memory now. A lookup in the rest waits for the disk.
    pub resident_bytes: u64,
    /// What is locked in memory, so that the kernel cannot drop it.
    pub locked_bytes: u64,
}

/// Where a pack has an array of little-endian numbers.
#[derive(Clone, Copy, Debug)]
struct Numbers {
    start: usize,
    width: usize,
    mask: u64,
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

    /// Those of some sorted keys that are in this range.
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
        let end = bytes.len() - CHECKSUM_BYTES;
        // In format 1 only the last two of these bytes are the trailer's.
        let [day @ .., op, header_bytes, width, bits, old_key_bytes] =
            *bytes[..end].last_chunk::<7>().expect("the envelope's header comes first");
        let (format, end, width, base_width) = match old_key_bytes {
            0 => {
                let usual = (Day(u16::from_le_bytes(day)), Op::ALL[usize::from(op)]);
                (EntryFormat::new(header_bytes.into(), usual), end - 7, width.into(), BASE_BYTES)
            }
            _ => (EntryFormat::of_format_1(old_key_bytes.into()), end - 2, BASE_BYTES, 0),
        };
        let bases = Numbers::ending_at(end, (1 << bits) / BUCKETS_A_BASE + 1, base_width);
        let index = Numbers::ending_at(bases.start, (1 << bits) + 1, width);
        Pack { bytes, bits: bits.into(), format, index, bases, locked: OnceLock::new(), read_singly: OnceLock::new() }
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Readies a mapped pack for lookups, and locks it in memory if that is wanted and allowed. A later call tries again.
    pub(super) fn keep_resident(&self, lock: bool) {
        if self.size() < MAP_FROM_BYTES || self.locked.get().is_some() {
            return;
        }
        if lock && system::lock_in_memory(&self.bytes) {
            self.locked.get_or_init(|| ());
        } else {
            self.read_singly.get_or_init(|| system::read_singly(&self.bytes));
        }
    }

    /// A pack that is too small to be mapped is the process's own memory, and counts as locked.
    pub(super) fn add_residence(&self, sum: &mut Residence) {
        let is_locked = self.size() < MAP_FROM_BYTES || self.locked.get().is_some();
        sum.bytes += self.size();
        sum.resident_bytes += if is_locked { self.size() } else { system::resident_bytes(&self.bytes) };
        sum.locked_bytes += if is_locked { self.size() } else { 0 };
    }

    pub(super) fn usual(&self) -> (Day, Op) {
        self.format.usual()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The part of the index that a lookup of `key` reads. It is the first of two cache misses, for a caller to
    /// prefetch.
    #[inline(always)]
    pub fn bucket_lines(&self, key: Key) -> &[u8] {
        &self.bytes[self.index.place(key.top(self.bits) as usize)..][..self.index.width + 8]
    }

    /// The entries of `key`'s bucket, which are the second cache miss. Finding them reads [`Pack::bucket_lines`].
    #[inline(always)]
    pub fn entry_lines(&self, key: Key) -> &[u8] {
        let bucket = key.top(self.bits) as usize;
        &self.bytes[self.offset(bucket)..self.offset(bucket + 1) + 8]
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<Coded<'_>> {
        let bucket = key.top(self.bits) as usize;
        let (mut at, end) = (self.offset(bucket), self.offset(bucket + 1));
        let wanted = key.0 & self.format.key_mask();
        while at < end {
            let (stored, coded, next) = self.format.read(&self.bytes, at);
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
        // Buckets that imply the same top bits are read as one, which saves a mispredicted branch for each.
        let buckets = range.parts(self.bits);
        let stride = buckets.len().min(1 << (self.bits - self.format.implied_bits()));
        let mut read_ahead_to = if self.read_singly.get().is_some() { 0 } else { usize::MAX };
        let range_end = self.offset(buckets.end);
        for first in buckets.step_by(stride) {
            let implied = (first as u128) << (Key::BITS - self.bits) & !self.format.key_mask();
            let (mut at, end) = (self.offset(first), self.offset(first + stride));
            while at < end {
                if at >= read_ahead_to {
                    read_ahead_to = range_end.min(at + READ_AHEAD_BYTES);
                    system::read_ahead(&self.bytes[at..read_ahead_to]);
                }
                prefetch(&self.bytes, at + 1024);
                let (stored, coded, next) = self.format.read(&self.bytes, at);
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
        self.bases.get(&self.bytes, bucket / BUCKETS_A_BASE) + self.index.get(&self.bytes, bucket)
    }
}

impl Numbers {
    fn ending_at(end: usize, count: usize, width: usize) -> Numbers {
        Numbers { start: end - count * width, width, mask: (1 << (8 * width)) - 1 }
    }

    #[inline(always)]
    fn place(self, index: usize) -> usize {
        self.start + index * self.width
    }

    #[inline(always)]
    fn get(self, bytes: &[u8], index: usize) -> usize {
        let word = bytes[self.place(index)..].first_chunk().expect("the checksum follows");
        (u64::from_le_bytes(*word) & self.mask) as usize
    }
}

//! One parser thread's memory of the segment ids that it has met, so that most rows take no lock.

use ahash::AHashMap;
use hashbrown::HashTable;

use crate::model::SegmentNo;

const ONES: u64 = u64::from_le_bytes([1; 8]);

#[derive(Default)]
pub struct SegmentCache {
    /// Ids of up to 7 bytes, each as the word that its bytes make.
    short: HashTable<(u64, SegmentNo)>,
    long: AHashMap<Box<[u8]>, SegmentNo>,
}

impl SegmentCache {
    pub fn get(&self, id: &[u8]) -> Option<SegmentNo> {
        match word(id) {
            Some(word) => self.get_short(word),
            None => self.long.get(id).copied(),
        }
    }

    /// `id` must be a valid segment id that is not here yet.
    pub fn insert(&mut self, id: &[u8], number: SegmentNo) {
        match word(id) {
            Some(word) => drop(self.short.insert_unique(hash(word), (word, number), |entry| hash(entry.0))),
            None => drop(self.long.insert(id.into(), number)),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = SegmentNo> {
        self.short.iter().map(|entry| entry.1).chain(self.long.values().copied())
    }

    /// Appends the numbers of the comma-separated ids in `text[at..end]`. It gives up at anything but an id that it
    /// knows, so what it accepts needs no other check.
    #[inline]
    pub fn read_list(&self, text: &[u8], mut at: usize, end: usize, out: &mut Vec<SegmentNo>) -> Option<()> {
        while at < end {
            let bytes = u64::from_le_bytes(*text.get(at..)?.first_chunk()?);
            let commas = bytes ^ (ONES * u64::from(b','));
            let first_comma = (commas.wrapping_sub(ONES) & !commas & (ONES << 7)).trailing_zeros() as usize / 8;
            let mut len = first_comma.min(end - at);
            out.push(if len < 8 {
                self.get_short(bytes & ((1 << (len * 8)) - 1) | (len as u64) << 56)?
            } else {
                len = memchr::memchr(b',', &text[at..end]).unwrap_or(end - at);
                *self.long.get(&text[at..at + len])?
            });
            at += len + 1;
        }
        Some(())
    }

    #[inline]
    fn get_short(&self, word: u64) -> Option<SegmentNo> {
        self.short.find(hash(word), |entry| entry.0 == word).map(|entry| entry.1)
    }
}

fn word(id: &[u8]) -> Option<u64> {
    let mut bytes = [0; 8];
    bytes[..7].get_mut(..id.len())?.copy_from_slice(id);
    bytes[7] = id.len() as u8;
    Some(u64::from_le_bytes(bytes))
}

#[inline]
fn hash(word: u64) -> u64 {
    let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

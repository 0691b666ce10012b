//! One parser thread's memory of the segment ids that it has met, so that most rows take no lock.

use ahash::AHashMap;
use parking_lot::Mutex;

use crate::model::{SegmentIds, SegmentNo, TooManySegments};

/// An id of up to this many bytes is short. With a comma after it, it fits in one `u64`, which is called its word.
const SHORT_BYTES: usize = 7;

pub struct SegmentCache {
    /// Short ids, in the order in which they came. That puts the popular ones first.
    short: Vec<(u64, SegmentNo)>,
    /// A hash table of the same ids, with linear probing. It is at most a quarter full, so that a popular id is found
    /// at the first try. An empty slot has the word 0.
    slots: Vec<(u64, SegmentNo)>,
    /// Random, so that no file can be made to collide.
    multiplier: u64,
    long: AHashMap<Box<[u8]>, SegmentNo>,
}

impl Default for SegmentCache {
    fn default() -> SegmentCache {
        let multiplier = ahash::RandomState::new().hash_one(0) | 1;
        SegmentCache { short: vec![], slots: vec![Default::default(); 16], multiplier, long: AHashMap::new() }
    }
}

impl SegmentCache {
    #[inline]
    pub fn get(&self, id: &[u8]) -> Option<SegmentNo> {
        match word(id) {
            Some(word) => self.get_short(word),
            None => self.long.get(id).copied(),
        }
    }

    /// `id` must be a valid segment id.
    pub fn get_or_intern(&mut self, id: &str, all: &Mutex<SegmentIds>) -> Result<SegmentNo, TooManySegments> {
        if let Some(number) = self.get(id.as_bytes()) {
            return Ok(number);
        }
        let number = all.lock().intern(id)?;
        self.insert(id.as_bytes(), number);
        Ok(number)
    }

    /// `id` must not be here yet.
    fn insert(&mut self, id: &[u8], number: SegmentNo) {
        let Some(word) = word(id) else {
            self.long.insert(id.into(), number);
            return;
        };
        self.short.push((word, number));
        let mut first_unplaced = self.short.len() - 1;
        if self.short.len() * 4 > self.slots.len() {
            self.slots = vec![Default::default(); 2 * self.slots.len()];
            first_unplaced = 0;
        }
        for &entry in &self.short[first_unplaced..] {
            let slot = self.slot(entry.0);
            self.slots[slot] = entry;
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = SegmentNo> {
        self.short.iter().map(|entry| entry.1).chain(self.long.values().copied())
    }

    /// Sets `out` to the numbers of the comma-separated ids in `text[at..end]`. It gives up at anything but an id that
    /// it knows, so what it accepts needs no other check.
    #[inline(always)]
    pub fn read_list(&self, text: &[u8], mut at: usize, end: usize, out: &mut Vec<SegmentNo>) -> Option<()> {
        const ONES: u64 = u64::from_le_bytes([1; 8]);
        // The vector is moved into a local, so that its length stays in a register.
        let mut numbers = std::mem::take(out);
        numbers.clear();
        let is_read = loop {
            if at >= end {
                break Some(());
            }
            let Some(bytes) = word_at(text, at) else { break None };
            let commas = bytes ^ (ONES * u64::from(b','));
            let first_comma = (commas.wrapping_sub(ONES) & !commas & (ONES << 7)).trailing_zeros() as usize / 8;
            let mut len = first_comma.min(end - at);
            let number = if len > SHORT_BYTES {
                len = memchr::memchr(b',', &text[at..end]).unwrap_or(end - at);
                self.long.get(&text[at..at + len]).copied()
            } else {
                self.get_short(bytes & ((1 << (len * 8)) - 1) | u64::from(b',') << (len * 8))
            };
            let Some(number) = number else { break None };
            numbers.push(number);
            at += len + 1;
            if len <= SHORT_BYTES && at < end {
                let rest = &text[at..text.len().min(end + SHORT_BYTES - len)];
                at += self.read_alike(rest, len, &mut numbers) * (len + 1);
            }
        };
        *out = numbers;
        is_read
    }

    /// Ids tend to be of one length. This takes known ids of `len` bytes, each with its comma, for as long as they come,
    /// and returns how many. It is quick because each id's place is known without a search for the comma before it.
    #[inline(always)]
    fn read_alike(&self, text: &[u8], len: usize, numbers: &mut Vec<SegmentNo>) -> usize {
        let (mask, before, slots) = (u64::MAX >> (8 * (SHORT_BYTES - len)), numbers.len(), &self.slots[..]);
        for bytes in text.windows(8).step_by(len + 1).take_while(|bytes| bytes[len] == b',') {
            let word = u64::from_le_bytes(bytes.as_chunks().0[0]) & mask;
            let (found, number) = slots[self.first_slot(word) & (slots.len() - 1)];
            let Some(number) = (if found == word { Some(number) } else { self.get_short(word) }) else { break };
            numbers.push(number);
        }
        numbers.len() - before
    }

    #[inline(always)]
    fn first_slot(&self, word: u64) -> usize {
        let product = u128::from(word) * u128::from(self.multiplier);
        ((product >> 64) as u64 ^ (product as u64) >> 32) as usize
    }

    #[inline(always)]
    fn get_short(&self, word: u64) -> Option<SegmentNo> {
        let (found, number) = self.slots[self.slot(word)];
        (found != 0).then_some(number)
    }

    /// Where a word is, or would go.
    #[inline(always)]
    fn slot(&self, word: u64) -> usize {
        let mut slot = self.first_slot(word);
        loop {
            slot &= self.slots.len() - 1;
            if self.slots[slot].0 == word || self.slots[slot].0 == 0 {
                return slot;
            }
            slot += 1;
        }
    }
}

#[inline(always)]
fn word_at(text: &[u8], at: usize) -> Option<u64> {
    text.get(at..at + 8).map(|bytes| u64::from_le_bytes(bytes.as_chunks().0[0]))
}

/// An id's word, if it is short and has no comma of its own.
#[inline]
fn word(id: &[u8]) -> Option<u64> {
    if id.len() > SHORT_BYTES {
        return None;
    }
    id.iter().try_rfold(u64::from(b','), |word, &byte| (byte != b',').then_some(word << 8 | u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_splitting_at_its_commas_would_or_not_at_all() {
        let (mut random, mut cache, mut read) = (fastrand::Rng::with_seed(1), SegmentCache::default(), 0);
        let ids = ["1", "2", "12", "21", "1,2", "121", "1212121", "12121212"];
        (0..).zip(ids).for_each(|(number, id)| cache.insert(id.as_bytes(), SegmentNo(number)));
        for _ in 0..5000 {
            let piece = |_| {
                if random.u8(..20) == 0 { ["", "\0", "1,\0", "3"][random.usize(..4)] } else { ids[random.usize(..8)] }
            };
            let list = Vec::from_iter((0..6).map(piece)).join(",");
            let (text, mut numbers) = (format!("{list}\n1,2,1,2,1,2,"), vec![]);
            let split = list.strip_suffix(',').unwrap_or(&list).split(',').map(|id| cache.get(id.as_bytes()));
            let found = cache.read_list(text.as_bytes(), 0, list.len(), &mut numbers).map(|()| numbers);
            read += usize::from(found.is_some());
            assert_eq!(found, split.collect(), "{list:?}");
        }
        assert!(read > 2500);
    }
}

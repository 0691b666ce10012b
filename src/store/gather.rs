//! Brings together what several inputs hold for each key of one range. Its cost does not grow with their number.

use super::pack::{KeyRange, Pack};
use crate::model::{Coded, Key};

#[derive(Clone, Copy, Default)]
pub struct Item<'a> {
    pub key: Key,
    /// Which input it came from.
    pub source: usize,
    pub coded: Coded<'a>,
}

#[derive(Default)]
pub struct Gather<'a> {
    items: Vec<Item<'a>>,
    sorted: Vec<Item<'a>>,
    starts: Vec<u32>,
}

impl<'a> Gather<'a> {
    #[inline]
    pub fn push(&mut self, key: Key, source: usize, coded: Coded<'a>) {
        self.items.push(Item { key, source, coded });
    }

    pub fn push_packs(&mut self, packs: &'a [Pack], range: KeyRange) {
        for (source, pack) in packs.iter().enumerate() {
            pack.for_each(range, |key, coded| self.push(key, source, coded));
        }
    }

    /// Visits each key in order, with its items in the order they were pushed, and then forgets them all.
    pub fn drain(&mut self, range: KeyRange, mut visit: impl FnMut(Key, &[Item<'a>])) {
        // Keys are uniform, so a counting sort on their next bits leaves few out of place.
        let bits = (2 * self.items.len()).next_power_of_two().ilog2().min(20);
        let slot = |key: Key| key.top(range.bits + bits) as usize & ((1 << bits) - 1);
        self.starts.clear();
        self.starts.resize(1 << bits, 0);
        self.items.iter().for_each(|item| self.starts[slot(item.key)] += 1);
        sizes_to_starts(&mut self.starts);
        self.sorted.resize(self.items.len(), Item::default());
        for item in self.items.drain(..) {
            let start = &mut self.starts[slot(item.key)];
            self.sorted[*start as usize] = item;
            *start += 1;
        }
        // `starts` now has where each slot ends. Only keys that share a slot can still be out of order.
        for at in 1..self.sorted.len() {
            if self.sorted[at].key < self.sorted[at - 1].key {
                let slot = slot(self.sorted[at].key);
                let start = slot.checked_sub(1).map_or(0, |before| self.starts[before]);
                match &mut self.sorted[start as usize..self.starts[slot] as usize] {
                    [one, other] => std::mem::swap(one, other),
                    more => more.sort_by_key(|item| item.key),
                }
            }
        }
        self.sorted.chunk_by(|a, b| a.key == b.key).for_each(|items| visit(items[0].key, items));
    }
}

/// The middle step of a counting sort: replaces each size with the sum of those before it.
#[inline(always)]
pub(super) fn sizes_to_starts(sizes: &mut [u32]) {
    let mut start = 0;
    for place in sizes {
        let size = *place;
        *place = start;
        start += size;
    }
}

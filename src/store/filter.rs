//! A Bloom filter of a dataset's keys. Each key sets a few bits of one word, so a test is one load.

use std::sync::atomic::Ordering::Relaxed;

use crate::model::Key;
use crate::system::Words;

/// About one in a hundred of the keys that it lacks then pass.
const KEYS_A_WORD: u64 = 5;

#[derive(Clone)]
pub struct Filter(Words);

/// A key as every filter tests it.
#[derive(Clone, Copy)]
pub struct FilterKey {
    place: u64,
    bits: u64,
}

impl Filter {
    /// `for_each_key` is given a function that adds a key. There should be about `keys` of them. Without the memory
    /// for it, there is no filter.
    pub(super) fn new(keys: u64, for_each_key: impl FnOnce(&mut dyn FnMut(Key))) -> Option<Filter> {
        let words = Words::zeroed((keys / KEYS_A_WORD + 1) as usize).ok()?;
        for_each_key(&mut |key| {
            let key = FilterKey::of(key);
            let word = &words[key.word_among(words.len())];
            word.store(word.load(Relaxed) | key.bits, Relaxed);
        });
        Some(Filter(words))
    }

    #[inline(always)]
    pub fn may_have(&self, key: FilterKey) -> bool {
        self.0[key.word_among(self.0.len())].load(Relaxed) & key.bits == key.bits
    }
}

impl FilterKey {
    /// The top bits choose the word, so that keys in order fill a filter from its start to its end.
    #[inline(always)]
    pub fn of(key: Key) -> FilterKey {
        let bits = [0, 6, 12, 18, 24].into_iter().fold(0, |bits, shift| bits | 1 << (key.0 as u64 >> shift & 63));
        FilterKey { place: key.top(64), bits }
    }

    #[inline(always)]
    fn word_among(self, words: usize) -> usize {
        ((u128::from(self.place) * words as u128) >> 64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_passes_and_few_others_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let keys = Vec::from_iter((0..20_000).map(|_| Key(random.u128(..1 << Key::BITS))));
        let filter = Filter::new(10_000, |add| keys[..10_000].iter().copied().for_each(add)).unwrap();
        let passing = |keys: &[Key]| keys.iter().filter(|key| filter.may_have(FilterKey::of(**key))).count();
        assert_eq!(passing(&keys[..10_000]), 10_000);
        assert!(passing(&keys[10_000..]) < 200);
    }
}

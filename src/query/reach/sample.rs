//! Which part of the key range a count reads, and the reading of it.

use crate::model::{Day, Key, SegmentNo};
use crate::store::{Dataset, KeyRange, OptOuts};
use crate::system::vectorized;

/// A count reads about this many entries unless it is to be exact.
const SAMPLE_ENTRIES: u64 = 400_000;
/// Small enough that a range's working space stays in the cache.
const RANGE_ENTRIES: u64 = 2_048;
const BATCH_SEGMENTS: usize = 2_048;

/// How much a count may read.
#[derive(Clone, Copy)]
pub struct Budget<'a> {
    pub entries: u64,
    /// Asked before each range. The count is given up once it says no.
    pub go_on: &'a dyn Fn() -> bool,
}

/// The first `ranges` of the `2^bits` equal parts of all keys.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    bits: u32,
    ranges: u64,
}

/// Reads the listeners of one range that a lookup would find.
#[derive(Default)]
pub struct RangeScanner {
    opted_out: Vec<Key>,
    batch: Batch,
}

#[derive(Default)]
pub struct Batch {
    /// Each listener's key, and where its segments end in `numbers`.
    pub listeners: Vec<(Key, usize)>,
    pub numbers: Vec<SegmentNo>,
}

impl Budget<'_> {
    pub fn new(exact: bool) -> Budget<'static> {
        Budget { entries: if exact { u64::MAX } else { SAMPLE_ENTRIES }, go_on: &|| true }
    }
}

impl Sample {
    pub fn entries<'a>(datasets: impl IntoIterator<Item = &'a Dataset>) -> u64 {
        datasets.into_iter().map(Dataset::entries).sum()
    }

    /// A sample that holds about `max_entries` of `entries`, or all if there are no more.
    pub fn of(entries: u64, max_entries: u64) -> Sample {
        let bits = entries.div_ceil(RANGE_ENTRIES).next_power_of_two().ilog2();
        let ranges = if entries <= max_entries { 1 << bits } else { (max_entries << bits).div_ceil(entries) };
        Sample { bits, ranges: ranges.max(1) }
    }

    pub fn share(self) -> f64 {
        self.ranges as f64 / (1_u64 << self.bits) as f64
    }

    pub fn ranges(self) -> impl Iterator<Item = KeyRange> {
        KeyRange::split(self.bits).take(self.ranges as usize)
    }
}

impl RangeScanner {
    /// Visits the listeners that have not opted out and have a segment dated `cutoff` or later. They come in batches,
    /// so that the work on their segments is one long loop, and not a short one of unpredictable length for each.
    /// Their segments above `highest` may be left out.
    #[inline]
    pub fn scan(
        &mut self,
        dataset: &Dataset,
        range: KeyRange,
        opt_outs: &OptOuts,
        (cutoff, highest): (Day, SegmentNo),
        mut visit: impl FnMut(&Batch),
    ) {
        let RangeScanner { opted_out, batch } = self;
        opted_out.clear();
        opt_outs.for_each(range, |key| opted_out.push(key));
        opted_out.sort_unstable();
        let mut opted_out = opted_out.iter().peekable();
        let mut hand_over = |batch: &mut Batch| {
            visit(batch);
            batch.listeners.clear();
            batch.numbers.clear();
        };
        vectorized(
            #[inline(always)]
            || {
                dataset.scan(
                    range,
                    #[inline(always)]
                    |key, found| {
                        while opted_out.next_if(|next| **next < key).is_some() {}
                        let start = batch.numbers.len();
                        if opted_out.peek() != Some(&&key) {
                            found.read_some_since(cutoff, highest, &mut batch.numbers);
                        }
                        if batch.numbers.len() > start {
                            batch.listeners.push((key, batch.numbers.len()));
                        }
                        if batch.numbers.len() >= BATCH_SEGMENTS {
                            hand_over(batch);
                        }
                    },
                )
            },
        );
        hand_over(batch);
    }
}

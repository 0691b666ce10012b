//! Counters that serving threads add to without meeting one another. Their labels are fixed here, or come from the
//! store, so no caller can make more of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::{IdType, Restriction};

/// The upper bounds of the latency histogram's buckets, in microseconds. One more has no bound.
pub const LATENCY_BOUNDS_US: [u64; 12] =
    [25, 50, 100, 250, 500, 1_000, 2_500, 10_000, 50_000, 250_000, 2_500_000, 30_000_000];
pub const ID_TYPES: [&str; 6] = ["gaid", "idfa", "maid", "ip", "cookie", "other"];
/// gRPC's status codes, by number.
pub const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];
const SHARDS: usize = 8;

#[derive(Default)]
pub struct Metrics {
    calls: Mutex<BTreeMap<&'static str, Arc<Calls>>>,
    hits: Mutex<BTreeMap<String, Arc<Hits>>>,
    changes: AtomicU64,
    restrictions: Counters<{ Restriction::NAMES.len() }>,
}

/// One method's calls.
#[derive(Default)]
pub struct Calls {
    /// For each code: the count in each bucket of the histogram, and then the sum of the times in nanoseconds.
    by_code: [Counters<{ LATENCY_BOUNDS_US.len() + 2 }>; CODES.len()],
}

/// One method's calls that ended with one code.
#[derive(Debug)]
pub struct Latency {
    /// How many fell in each bucket, not counting those below it.
    pub buckets: [u64; LATENCY_BOUNDS_US.len() + 1],
    pub sum: Duration,
}

/// One account's lookups: misses and hits for each of [`ID_TYPES`].
#[derive(Default)]
pub struct Hits(Counters<{ 2 * ID_TYPES.len() }>);

/// Hits and misses that one call gathers, to be added at once.
#[derive(Default)]
pub struct HitTally([u32; 2 * ID_TYPES.len()]);

/// `N` counters, each split into shards. A thread adds to one shard, and a reader sums them all.
struct Counters<const N: usize>([Shard<N>; SHARDS]);

/// It starts on a cache line of its own, so that threads with different shards share no line.
#[repr(align(64))]
struct Shard<const N: usize>([AtomicU64; N]);

impl Metrics {
    pub fn calls(&self, method: &'static str) -> Arc<Calls> {
        self.calls.lock().entry(method).or_default().clone()
    }

    /// An account's counters, which are never removed. So `account` must be one that sees a feed, never a
    /// caller's text.
    pub fn hits(&self, account: &str) -> Arc<Hits> {
        let mut hits = self.hits.lock();
        if let Some(known) = hits.get(account) {
            return known.clone();
        }
        hits.entry(account.to_owned()).or_default().clone()
    }

    /// Counts the changes of a write that has been acknowledged.
    pub fn count_changes(&self, count: usize) {
        self.changes.fetch_add(count as u64, Relaxed);
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn count_restriction(&self, cause: Restriction) {
        self.restrictions.mine()[cause as usize].fetch_add(1, Relaxed);
    }

    /// Each cause by name, with how many answers have had it.
    pub fn restrictions(&self) -> Vec<(&'static str, u64)> {
        Restriction::NAMES.into_iter().zip(self.restrictions.sums()).collect()
    }

    pub fn all_calls(&self) -> BTreeMap<&'static str, Arc<Calls>> {
        self.calls.lock().clone()
    }

    pub fn all_hits(&self) -> BTreeMap<String, Arc<Hits>> {
        self.hits.lock().clone()
    }
}

impl Calls {
    /// Counts `count` calls that each took this long and ended with this gRPC code.
    #[inline]
    pub fn record(&self, code: usize, took: Duration, count: u64) {
        let (shard, took_ns) = (self.by_code[code].mine(), took.as_nanos() as u64);
        let bucket = LATENCY_BOUNDS_US.iter().take_while(|bound| took_ns > *bound * 1000).count();
        shard[bucket].fetch_add(count, Relaxed);
        shard[LATENCY_BOUNDS_US.len() + 1].fetch_add(took_ns * count, Relaxed);
    }

    pub fn latency(&self, code: usize) -> Latency {
        let [buckets @ .., sum_ns] = self.by_code[code].sums();
        Latency { buckets, sum: Duration::from_nanos(sum_ns) }
    }
}

impl Latency {
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

impl Hits {
    /// Counts an id by whether its listener had a segment.
    #[inline]
    pub fn count(&self, id_type: &IdType, hit: bool) {
        self.0.mine()[hit_slot(id_type, hit)].fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn add(&self, tally: &HitTally) {
        for (counter, &count) in self.0.mine().iter().zip(&tally.0).filter(|(_, count)| **count > 0) {
            counter.fetch_add(count.into(), Relaxed);
        }
    }

    /// Each of [`ID_TYPES`], with its misses and hits.
    pub fn by_id_type(&self) -> impl Iterator<Item = (&'static str, u64, u64)> {
        let sums = self.0.sums();
        ID_TYPES.into_iter().enumerate().map(move |(index, name)| (name, sums[2 * index], sums[2 * index + 1]))
    }
}

impl HitTally {
    #[inline]
    pub fn count(&mut self, id_type: &IdType, hit: bool) {
        self.0[hit_slot(id_type, hit)] += 1;
    }
}

#[inline]
fn hit_slot(id_type: &IdType, hit: bool) -> usize {
    let index = match id_type {
        IdType::Gaid => 0,
        IdType::Idfa => 1,
        IdType::Maid => 2,
        IdType::Ip => 3,
        IdType::Cookie => 4,
        IdType::Other(_) => 5,
    };
    2 * index + usize::from(hit)
}

impl<const N: usize> Counters<N> {
    /// This thread's shard.
    #[inline]
    fn mine(&self) -> &[AtomicU64; N] {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        &self.0[SHARD.with(|shard| *shard)].0
    }

    fn sums(&self) -> [u64; N] {
        std::array::from_fn(|index| {
            self.0.iter().fold(0, |sum: u64, shard| sum.wrapping_add(shard.0[index].load(Relaxed)))
        })
    }
}

impl<const N: usize> Default for Counters<N> {
    fn default() -> Counters<N> {
        Counters(std::array::from_fn(|_| Shard(std::array::from_fn(|_| AtomicU64::new(0)))))
    }
}

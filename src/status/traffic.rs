//! Calls a second, their latency and the hit rates, over about the last minute.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::metrics::{CODES, ID_TYPES, LATENCY_BOUNDS_US, Metrics};

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const SAMPLES_KEPT: usize = 7;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// The length of the period that the counts are for, which ends now.
    pub seconds: f64,
    /// Only the methods that were called in that period.
    pub methods: Vec<MethodTraffic>,
    pub id_types: Vec<IdTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MethodTraffic {
    pub method: String,
    pub calls: u64,
    pub failures: u64,
    /// Each percentile is the upper bound of its bucket in the histogram, or `None` if it is above the last bound.
    pub p50_us: Option<u64>,
    pub p99_us: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct IdTraffic {
    pub id_type: String,
    pub ids: u64,
    pub hits: u64,
}

/// The counters as they were at some recent times, the oldest first.
pub(super) struct Samples(Mutex<VecDeque<Sample>>);

struct Sample {
    taken: Instant,
    /// By method: the failures, and all calls by bucket.
    calls: BTreeMap<&'static str, (u64, [u64; LATENCY_BOUNDS_US.len() + 1])>,
    /// By id type: the misses and the hits.
    ids: [[u64; 2]; ID_TYPES.len()],
}

impl Samples {
    pub fn new(metrics: &Metrics) -> Samples {
        Samples(Mutex::new([Sample::of(metrics)].into()))
    }

    pub fn take(&self, metrics: &Metrics) {
        let sample = Sample::of(metrics);
        let mut samples = self.0.lock();
        samples.push_back(sample);
        if samples.len() > SAMPLES_KEPT {
            samples.pop_front();
        }
    }

    pub fn traffic(&self, metrics: &Metrics) -> Traffic {
        let samples = self.0.lock();
        let (then, now) = (&samples[0], Sample::of(metrics));
        let methods = now.calls.iter().map(|(method, (failures, buckets))| {
            let (earlier_failures, earlier_buckets) = then.calls.get(method).copied().unwrap_or_default();
            let buckets = Vec::from_iter(buckets.iter().zip(earlier_buckets).map(|(count, earlier)| count - earlier));
            let (p50_us, p99_us) = (bound(&buckets, 50), bound(&buckets, 99));
            let (calls, failures) = (buckets.iter().sum(), failures - earlier_failures);
            MethodTraffic { method: method.to_string(), calls, failures, p50_us, p99_us }
        });
        let id_types = ID_TYPES.iter().enumerate().map(|(at, id_type)| {
            let [misses, hits] = [0, 1].map(|result| now.ids[at][result] - then.ids[at][result]);
            IdTraffic { id_type: id_type.to_string(), ids: misses + hits, hits }
        });
        Traffic {
            seconds: (now.taken - then.taken).as_secs_f64(),
            methods: methods.filter(|method| method.calls > 0).collect(),
            id_types: id_types.filter(|of_type| of_type.ids > 0).collect(),
        }
    }
}

impl Sample {
    fn of(metrics: &Metrics) -> Sample {
        let mut sample = Sample { taken: Instant::now(), calls: BTreeMap::new(), ids: Default::default() };
        for (method, calls) in metrics.all_calls() {
            let (failures, buckets) = sample.calls.entry(method).or_default();
            for code in 0..CODES.len() {
                let latency = calls.latency(code);
                // gRPC's code 0 is OK.
                if code != 0 {
                    *failures += latency.count();
                }
                buckets.iter_mut().zip(latency.buckets).for_each(|(sum, count)| *sum += count);
            }
        }
        for hits in metrics.all_hits().values() {
            for (sums, (_, misses, hits)) in sample.ids.iter_mut().zip(hits.by_id_type()) {
                *sums = [sums[0] + misses, sums[1] + hits];
            }
        }
        sample
    }
}

/// The least bound within which this many in a hundred calls fell.
fn bound(buckets: &[u64], percent: u64) -> Option<u64> {
    let (wanted, mut within) = ((buckets.iter().sum::<u64>() * percent).div_ceil(100), 0);
    for (count, bound) in buckets.iter().zip(LATENCY_BOUNDS_US) {
        within += count;
        if within >= wanted {
            return Some(bound);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_only_what_has_come_since_the_oldest_sample() {
        let metrics = Metrics::default();
        let (samples, lookups) = (Samples::new(&metrics), metrics.calls("Lookup"));
        lookups.record(0, Duration::from_secs(60), 500);
        assert_eq!(samples.traffic(&metrics).methods[0].p50_us, None);
        (0..SAMPLES_KEPT).for_each(|_| samples.take(&metrics));
        lookups.record(0, Duration::from_micros(30), 98);
        lookups.record(5, Duration::from_micros(900), 2);
        let [MethodTraffic { calls, failures, p50_us, p99_us, .. }] = &samples.traffic(&metrics).methods[..] else {
            panic!()
        };
        assert_eq!((*calls, *failures, *p50_us, *p99_us), (100, 2, Some(50), Some(1_000)));
    }
}

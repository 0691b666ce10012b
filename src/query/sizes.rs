//! How many ids each segment of a feed has.

use super::reach::{Budget, Estimate, Reader, Sample};
use crate::model::{Day, SegmentNo};
use crate::store::{Feed, OptOuts};

pub struct Sizes {
    /// By segment number, how many were met.
    hits: Vec<u64>,
    share: f64,
}

/// Counts the unexpired ids of every segment, served or not. Unless `exact`, a large feed is sampled.
pub fn segment_sizes(feed: &Feed, opt_outs: &OptOuts, today: Day, exact: bool) -> Sizes {
    sizes_within(feed, opt_outs, today, Budget::new(exact)).expect("this budget never gives up")
}

/// The same, or `None` if the count is given up.
pub fn sizes_within(feed: &Feed, opt_outs: &OptOuts, today: Day, budget: Budget) -> Option<Sizes> {
    let sample = Sample::of(Sample::entries(&feed.datasets), budget.entries);
    let (mut hits, mut reader) = (vec![0; feed.catalog.ids.count()], Reader::default());
    for dataset in &feed.datasets {
        for range in sample.ranges() {
            (budget.go_on)().then_some(())?;
            reader.scan(dataset, range, opt_outs, (feed.cutoff(today), SegmentNo::MAX), |batch| {
                batch.numbers.iter().for_each(|number| hits[number.index()] += 1);
            });
        }
    }
    Some(Sizes { hits, share: sample.share() })
}

impl Sizes {
    pub fn of(&self, number: SegmentNo) -> Estimate {
        Estimate::from_sample(self.hits[number.index()], self.share)
    }

    pub fn is_sampled(&self) -> bool {
        self.share < 1.0
    }
}

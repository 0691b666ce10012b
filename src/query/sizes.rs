//! How many ids each segment of a feed has.

use super::reach::{Budget, Estimate, RangeScanner, Sample};
use crate::model::{Day, SegmentNo};
use crate::store::{Feed, OptOuts};

pub struct Sizes {
    /// By segment number, how many ids the sample has.
    hits: Vec<u64>,
    /// The share of the key range that was read, which is 1 for an exact count.
    share: f64,
}

/// Counts the unexpired ids of every segment, served or not. Unless `exact`, a large feed is sampled.
pub fn segment_sizes(feed: &Feed, opt_outs: &OptOuts, today: Day, exact: bool) -> Sizes {
    sizes_within(feed, opt_outs, today, Budget::new(exact)).expect("this budget never gives up")
}

/// Like [`segment_sizes`], within a budget. It is `None` if the budget's `go_on` stops the count.
pub fn sizes_within(feed: &Feed, opt_outs: &OptOuts, today: Day, budget: Budget) -> Option<Sizes> {
    let sample = Sample::of(Sample::entries(&feed.datasets), budget.entries);
    let (mut hits, mut scanner) = (vec![0; feed.catalog.ids.count()], RangeScanner::default());
    for dataset in &feed.datasets {
        for range in sample.ranges() {
            if !(budget.go_on)() {
                return None;
            }
            scanner.scan(dataset, range, opt_outs, (feed.cutoff(today), SegmentNo::MAX), |batch| {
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

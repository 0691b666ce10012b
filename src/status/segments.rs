//! The largest segments. This is the one part of the status that reads tables, so its counts are kept.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::memo::Memo;
use super::search::Search;
use crate::model::{Day, Second, SegmentNo};
use crate::query::sizes::{Sizes, segment_sizes};
use crate::query::{Directory, serves_id};
use crate::settings::Settings;
use crate::store::{Feed, Revision};

const MAX_SEGMENTS_LISTED: usize = 100;
/// After this long, feeds that are still to be counted are left to the next request.
const COUNTING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub struct SegmentStatus {
    pub feed: String,
    pub id: String,
    /// `None` if the taxonomy lacks it.
    pub name: Option<String>,
    pub cpm_micros: u64,
    /// Whether lookups return it.
    pub served: bool,
    /// `None` until its feed has been counted.
    pub listeners: Option<u64>,
    pub sampled: bool,
}

/// The sizes of each feed's segments. They are counted again when the feed, the day or the opt-outs change.
#[derive(Default)]
pub(super) struct SegmentSizes(Memo<(Day, Revision), Sizes>);

pub(super) struct Largest {
    pub segments: Vec<SegmentStatus>,
    pub omitted: usize,
    pub uncounted_feeds: usize,
}

impl SegmentSizes {
    pub fn largest(&self, directory: &Directory, settings: &Settings, now: Second, search: &Search) -> Largest {
        let today = now.day();
        let (view, opt_outs, started) = (&*directory.view, &directory.log.opt_outs, Instant::now());
        let has_time = || started.elapsed() < COUNTING_TIME;
        let count = |feed: &Feed| segment_sizes(feed, opt_outs, today, false);
        let mut feeds = self.0.of(view, (today, opt_outs.revision()), |feed| has_time().then(|| count(feed)));
        feeds.retain(|(feed, _)| feed.state.exists);
        // An events feed changes all the time, so its counts are not kept.
        for feed in directory.events.values().filter(|feed| feed.damage.is_none()) {
            let sizes = has_time().then(|| Arc::new(count(&feed.for_counting(now))));
            feeds.push((feed, sizes));
        }

        // The top of the heap is the smallest segment kept so far, which a larger one replaces.
        let (mut largest, mut found) = (BinaryHeap::new(), 0);
        for (place, (feed, sizes)) in feeds.iter().enumerate() {
            let name = |id| feed.catalog.taxonomy.get(id).map_or("", |segment| segment.name.as_str());
            let search = search.within(feed.name());
            for (id, number) in ids(feed).filter(|(id, _)| search.finds(id, || name(id))) {
                let listeners = sizes.as_ref().map(|sizes| number.map_or(0, |number| sizes.of(number).count));
                let row = (Reverse(listeners), place, id);
                found += 1;
                if largest.len() < MAX_SEGMENTS_LISTED {
                    largest.push(row);
                } else if let Some(mut smallest) = largest.peek_mut().filter(|smallest| row < **smallest) {
                    *smallest = row;
                }
            }
        }
        let describe = |(Reverse(listeners), place, id): (_, usize, &str)| {
            let (feed, sizes) = &feeds[place];
            let record = feed.catalog.taxonomy.get(id);
            SegmentStatus {
                feed: feed.name().to_owned(),
                id: id.to_owned(),
                name: record.map(|record| record.name.clone()),
                cpm_micros: settings.feed(feed.name()).pricing.cpm_micros(record),
                served: serves_id(feed, id),
                listeners,
                sampled: sizes.as_ref().is_some_and(|sizes| sizes.is_sampled()),
            }
        };
        Largest {
            omitted: found - largest.len(),
            segments: largest.into_sorted_vec().into_iter().map(describe).collect(),
            uncounted_feeds: feeds.iter().filter(|(_, sizes)| sizes.is_none()).count(),
        }
    }
}

/// The segments that listeners have been in, and then those that only the taxonomy has.
fn ids(feed: &Feed) -> impl Iterator<Item = (&str, Option<SegmentNo>)> {
    let (ids, taxonomy) = (&feed.catalog.ids, &feed.catalog.taxonomy);
    let unused = taxonomy.iter().filter(|segment| ids.number(&segment.id).is_none());
    let used = ids.iter().map(|(number, id)| (id, Some(number)));
    used.chain(unused.map(|segment| (segment.id.as_str(), None)))
}

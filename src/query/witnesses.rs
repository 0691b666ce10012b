//! Finds out whether a segment, or one of a feed's id types, has any listener who is served. One such listener is a
//! witness to that. A search stops once it has one for each question, so only an empty segment costs a whole scan.

use ahash::AHashMap;
use parking_lot::{Mutex, MutexGuard};

use crate::model::{Day, IdType, Key, SegmentNo};
use crate::store::{Dataset, Feed, KeyRange, OptOuts, range_bits};

#[derive(Clone, Copy, Debug)]
pub struct Witness {
    pub key: Key,
    /// The first day that it does not vouch for. A search looks only as far as tomorrow, since it is repeated each day.
    pub expires: Day,
}

/// What has been found in one commit of one feed. Every account that sees the feed shares it.
#[derive(Default)]
pub struct Witnesses(Mutex<Found>);

#[derive(Default)]
struct Found {
    day: Day,
    /// The fingerprint of the lifts. An unerase may give an empty segment a listener again.
    lifts: u64,
    of_segments: AHashMap<SegmentNo, Option<Witness>>,
    of_types: AHashMap<IdType, Option<Witness>>,
}

impl Witnesses {
    /// A witness for each of `segments`, or `None` for one that is empty. The segments must all differ.
    pub fn of_segments(
        &self,
        feed: &Feed,
        segments: &[SegmentNo],
        opt_outs: &OptOuts,
        today: Day,
    ) -> Vec<Option<Witness>> {
        let found = &mut self.found_on(today, opt_outs).of_segments;
        let wanted = Vec::from_iter(segments.iter().copied().filter(|number| !holds(found.get(number), opt_outs)));
        let mut places = vec![None; wanted.iter().max().map_or(0, |last| last.index() + 1)];
        for (place, number) in wanted.iter().enumerate() {
            places[number.index()] = Some(place);
        }
        let place_of = |number: SegmentNo| places.get(number.index()).copied().flatten();
        let witnesses = search(feed, &feed.datasets, wanted.len(), place_of, opt_outs, today);
        found.extend(wanted.into_iter().zip(witnesses));
        segments.iter().map(|number| found[number]).collect()
    }

    pub fn of_type(&self, feed: &Feed, id_type: &IdType, opt_outs: &OptOuts, today: Day) -> Option<Witness> {
        let found = &mut self.found_on(today, opt_outs).of_types;
        if !holds(found.get(id_type), opt_outs) {
            found.insert(id_type.clone(), search(feed, feed.dataset(id_type), 1, |_| Some(0), opt_outs, today)[0]);
        }
        found[id_type]
    }

    /// Locks what has been found, and forgets it if it is from another day or from before an unerase.
    fn found_on(&self, today: Day, opt_outs: &OptOuts) -> MutexGuard<'_, Found> {
        let mut found = self.0.lock();
        let lifts = opt_outs.lifts.fingerprint();
        if (found.day, found.lifts) != (today, lifts) {
            *found = Found { day: today, lifts, ..Found::default() };
        }
        found
    }
}

/// Whether there has been a search, and its result still stands: it found nobody, or a witness who has not opted out.
fn holds(result: Option<&Option<Witness>>, opt_outs: &OptOuts) -> bool {
    result.is_some_and(|result| result.is_none_or(|witness| !opt_outs.contains(witness.key)))
}

/// Answers `count` questions. `place_of` says which of them a listener in a segment is a witness to.
fn search<'a>(
    feed: &Feed,
    datasets: impl IntoIterator<Item = &'a Dataset>,
    count: usize,
    place_of: impl Fn(SegmentNo) -> Option<usize>,
    opt_outs: &OptOuts,
    today: Day,
) -> Vec<Option<Witness>> {
    let mut witnesses = vec![None::<Witness>; count];
    // A question is open until it has a witness who is still served tomorrow. One who expires tonight is kept
    // meanwhile.
    let mut open = count;
    let mut numbers = vec![];
    for dataset in datasets.into_iter().filter(|dataset| feed.last_day_of(dataset) >= Some(today)) {
        for range in KeyRange::split(range_bits(dataset.table_bytes())) {
            if open == 0 {
                return witnesses;
            }
            dataset.scan(range, |key, listener| {
                for day in [today, today.plus(1)] {
                    numbers.clear();
                    listener.read_since(feed.cutoff(day), &mut numbers);
                    // Whether the listener answers a question that is still open. If not, there is no need to read
                    // their segments again for tomorrow, when they can only be fewer.
                    let mut is_of_use = false;
                    for place in numbers.iter().filter_map(|number| place_of(*number)) {
                        let known = witnesses[place].map(|witness| witness.expires);
                        is_of_use |= known < Some(today.plus(2));
                        if known <= Some(day) && !opt_outs.contains(key) {
                            witnesses[place] = Some(Witness { key, expires: day.plus(1) });
                            open -= usize::from(day > today);
                        }
                    }
                    if !is_of_use {
                        return;
                    }
                }
            });
        }
    }
    witnesses
}

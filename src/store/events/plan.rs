//! Turns the calls that have waited together into records of the log, leaving out each call that would pass a limit.

use std::collections::BTreeMap;

use ahash::AHashMap;
use roaring::RoaringBitmap;

use super::feed::EventsFeed;
use super::memberships::{Memberships, TypeTag};
use super::record::{Change, Head, Record};
use super::state::Events;
use super::write::{MAX_FEEDS, MAX_ID_TYPES, MAX_MEMBERSHIPS, Refused, Write};
use crate::model::{Key, MAX_SEGMENTS, Second, SegmentNo};
use crate::store::opt_outs::OptOuts;

/// Adds are counted in groups of listeners, by this many of a key's top bits. A group's count bounds that of each
/// listener in it, so no map of listeners is needed.
const COUNTER_BITS: u32 = 10;

/// One feed's record, as it grows.
struct Planned<'a> {
    feed: Option<&'a EventsFeed>,
    head: Head,
    changes: Vec<u8>,
    new_numbers: AHashMap<&'a str, SegmentNo>,
    /// How many adds each group of listeners has had. Those of refused calls stay counted, which only loosens the
    /// bound.
    adds: Vec<u64>,
    /// No listener had more memberships than this before the record.
    most: u64,
    has_calls: bool,
}

/// The records, and each call's outcome. A change for a listener who has opted out is in no record.
pub fn plan(
    calls: &[Write],
    events: &Events,
    opt_outs: &OptOuts,
    now: Second,
) -> (Vec<Record>, Vec<Result<(), Refused>>) {
    let (mut by_feed, mut feed_count) = (BTreeMap::<&str, Planned>::new(), events.feeds.size());
    let mut outcomes = Vec::with_capacity(calls.len());
    for call in calls {
        let planned = by_feed.entry(&call.feed).or_insert_with(|| Planned::new(&call.feed, events, now));
        let is_new_feed = planned.feed.is_none() && !planned.has_calls;
        let outcome = if is_new_feed && feed_count >= MAX_FEEDS {
            Err(Refused::TooManyFeeds)
        } else {
            planned.take(call, opt_outs)
        };
        feed_count += usize::from(is_new_feed && planned.has_calls);
        outcomes.push(outcome);
    }
    let written = by_feed.into_values().filter(|planned| planned.has_calls);
    (written.map(|planned| Record::Write(Box::new(planned.head), planned.changes.into())).collect(), outcomes)
}

impl<'a> Planned<'a> {
    fn new(name: &str, events: &'a Events, now: Second) -> Planned<'a> {
        let feed = events.feeds.get(name).map(|feed| &**feed);
        let head = Head {
            feed: name.to_owned(),
            // It stays below 2^53, so that any reader of JSON keeps it exact.
            life: feed.map_or_else(|| fastrand::u64(1..1 << 53), |feed| feed.life),
            written: now,
            id_types: feed.map(|feed| feed.id_types.clone()).unwrap_or_default(),
            earlier_segments: feed.map_or(0, |feed| feed.catalog.ids.count() as u32),
            new_segments: vec![],
        };
        let (adds, most) = (vec![0; 1 << COUNTER_BITS], feed.map_or(0, EventsFeed::most));
        Planned { feed, head, changes: vec![], new_numbers: AHashMap::new(), adds, most, has_calls: false }
    }

    /// Adds all of a call, or none of it.
    fn take(&mut self, call: &'a Write, opt_outs: &OptOuts) -> Result<(), Refused> {
        if let Some(feed) = self.feed.filter(|feed| !feed.has_ids()) {
            return Err(Refused::Damaged(feed.fault().unwrap_or_default().to_owned()));
        }
        let (bytes, id_types, segments) = (self.changes.len(), self.head.id_types.len(), self.head.new_segments.len());
        let outcome = self.add(call, opt_outs).and_then(|crowded| self.check(&crowded, bytes));
        if outcome.is_err() {
            self.changes.truncate(bytes);
            self.head.id_types.truncate(id_types);
            for id in self.head.new_segments.drain(segments..) {
                self.new_numbers.remove(&*id);
            }
        }
        self.has_calls |= outcome.is_ok() && !(call.has_ignored && call.changes.is_empty());
        outcome
    }

    /// Appends a call's changes, and returns the listeners who may now have too many memberships.
    fn add(&mut self, call: &'a Write, opt_outs: &OptOuts) -> Result<Vec<Key>, Refused> {
        let (mut tags, id_types) = ([TypeTag::default(); MAX_ID_TYPES], &mut self.head.id_types);
        for (tag, id_type) in tags.iter_mut().zip(&call.id_types) {
            let place = id_types.iter().position(|known| known == id_type).unwrap_or(id_types.len());
            if place == id_types.len() {
                if place >= MAX_ID_TYPES && !id_type.is_well_known() {
                    return Err(Refused::TooManyIdTypes);
                }
                id_types.push(id_type.clone());
            }
            *tag = TypeTag::new(place, id_type);
        }
        let (mut ids, mut numbers, mut crowded) = (call.segments.split(' '), vec![], vec![]);
        for asked in &call.changes {
            numbers.clear();
            for id in ids.by_ref().take((asked.adds + asked.removals) as usize) {
                numbers.push(self.number(id)?);
            }
            if numbers.is_empty() || opt_outs.contains(asked.key) {
                continue;
            }
            let (key, (adds, removals)) = (asked.key, numbers.split_at(asked.adds as usize));
            let (tag, expiry) = (tags[usize::from(asked.id_type)], self.head.written.plus(asked.ttl_s));
            Change { key, tag, expiry, adds, removals }.write(&mut self.changes);
            let counter = &mut self.adds[key.top(COUNTER_BITS) as usize];
            *counter += u64::from(asked.adds);
            if asked.adds > 0 && self.most + *counter > MAX_MEMBERSHIPS {
                crowded.push(key);
            }
        }
        crowded.sort_unstable();
        crowded.dedup();
        Ok(crowded)
    }

    /// The number of a segment id. An id that the feed lacks is given the next one.
    #[inline]
    fn number(&mut self, id: &'a str) -> Result<SegmentNo, Refused> {
        let known = self.feed.and_then(|feed| feed.catalog.ids.number(id));
        if let Some(number) = known.or_else(|| self.new_numbers.get(id).copied()) {
            return Ok(number);
        }
        let number = SegmentNo(self.head.earlier_segments + self.head.new_segments.len() as u32);
        if number.index() >= MAX_SEGMENTS {
            return Err(Refused::TooManySegments);
        }
        self.head.new_segments.push(id.into());
        self.new_numbers.insert(id, number);
        Ok(number)
    }

    /// Refuses the call whose changes begin at `start`, if it takes one of the `crowded` listeners past the limit.
    fn check(&self, crowded: &[Key], start: usize) -> Result<(), Refused> {
        let (mut held, mut listener) = (AHashMap::new(), Memberships::default());
        for &key in crowded {
            if let Some(feed) = self.feed {
                feed.read(key, &mut listener);
            }
            let served = || listener.served(self.head.written).map(|segment| segment.0);
            if served().count() as u64 + self.adds[key.top(COUNTER_BITS) as usize] > MAX_MEMBERSHIPS {
                held.insert(key, RoaringBitmap::from_iter(served()));
            }
        }
        if held.is_empty() {
            return Ok(());
        }
        let mut play = |changes: &[u8]| {
            let mut is_over = false;
            Change::for_each(changes, |change| {
                if let Some(segments) = held.get_mut(&change.key) {
                    segments.extend(change.adds.iter().map(|segment| segment.0));
                    for segment in change.removals {
                        segments.remove(segment.0);
                    }
                    is_over |= segments.len() > MAX_MEMBERSHIPS;
                }
            });
            is_over
        };
        // The earlier calls have been accepted. They are played only to bring the listeners up to date.
        play(&self.changes[..start]);
        if play(&self.changes[start..]) { Err(Refused::TooManyMemberships) } else { Ok(()) }
    }
}

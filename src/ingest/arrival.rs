//! Lists the inboxes, and sorts their files into deliveries.

use std::collections::{BTreeMap, BTreeSet};

use super::row::Row;
use crate::bucket::{Bucket, Object};
use crate::formats::layout::{Content, Layout, Named, is_success, may_have, recognize};
use crate::model::{Day, Delivery, DeliveryState, Environment, Order};

/// A delivery as an inbox has it now.
#[derive(Clone)]
pub struct Arrival {
    pub named: Named,
    /// Its files, in order of path. Only a day's folder has more than one.
    pub files: Vec<(Bucket, Object)>,
    /// Each file's path below the day's folder.
    pub parts: Vec<String>,
    /// The first inbox that has a file of it, counted from 0.
    pub inbox: usize,
}

#[derive(Default)]
pub struct Arrivals {
    /// Each feed's deliveries, in their partner's order.
    pub feeds: BTreeMap<String, Vec<Arrival>>,
    pub unrecognized: Vec<Delivery>,
    pub gaps: Vec<Gap>,
}

/// An inbox, or a folder in one, that could not be listed.
pub struct Gap {
    pub error: String,
    /// None of the inbox could be listed.
    pub is_away: bool,
    /// Where in the layout the inbox lies.
    at: String,
}

impl Arrivals {
    pub fn list(inboxes: &[Bucket], environment: Environment) -> Arrivals {
        let (mut arrivals, mut files) = (Arrivals::default(), BTreeMap::new());
        for (inbox, bucket) in inboxes.iter().enumerate() {
            let gap = |error, is_away| Gap { error, is_away, at: bucket.at().to_owned() };
            match bucket.list() {
                Ok(listing) => {
                    arrivals.gaps.extend(listing.unreadable.into_iter().map(|error| gap(error, false)));
                    for object in listing.objects {
                        // Where inboxes have the same path, the first one's file counts.
                        files.entry(object.path.clone()).or_insert((inbox, object));
                    }
                }
                Err(error) => arrivals.gaps.push(gap(error.to_string(), true)),
            }
        }
        for (path, (inbox, object)) in files {
            arrivals.add(recognize(&path, environment), inbox, path, (inboxes[inbox].clone(), object));
        }
        arrivals.sort();
        arrivals
    }

    /// Puts each feed's deliveries in order, once all have been added.
    pub fn sort(&mut self) {
        for feed in self.feeds.values_mut() {
            feed.sort_by(|a, b| a.order().cmp(b.order()));
            // A team's own day that has two folders is refused, since either would pass for the whole day.
            let is_twin = |one: &Arrival, other: &Arrival| {
                one.named.content == Content::Own
                    && other.named.content == Content::Own
                    && one.order().day == other.order().day
            };
            let twins = feed.chunk_by(is_twin).filter(|day| day.len() > 1).flatten();
            let paths = BTreeSet::from_iter(twins.map(|arrival| arrival.path().to_owned()));
            for twin in feed.extract_if(.., |arrival| paths.contains(arrival.path())) {
                let reason = format!("the day {} has more than one folder; put all its files in one", twin.order().day);
                self.unrecognized.push(twin.report().with(DeliveryState::Unrecognized, reason));
            }
        }
        self.feeds.retain(|_, feed| !feed.is_empty());
    }

    pub fn of(&self, feed: &str) -> &[Arrival] {
        self.feeds.get(feed).map_or(&[], Vec::as_slice)
    }

    /// The gaps that may hide deliveries of a feed. An inbox with `?at=` can have only the feeds under that folder.
    pub fn gaps_of(&self, feed: &str, environment: Environment) -> Vec<&Gap> {
        self.gaps.iter().filter(|gap| may_have(&gap.at, feed, environment)).collect()
    }

    /// Adds a file as what `layout` says it is. Files must be added in order of path, so that those of one day's folder
    /// come together.
    pub fn add(&mut self, layout: Layout, inbox: usize, path: String, file: (Bucket, Object)) {
        match layout {
            Layout::Delivery(named) => self.add_to_delivery(named, inbox, &path, file),
            Layout::PassedOver => {}
            Layout::Unrecognized(reason) => {
                let delivery = Delivery { path, ..Delivery::default() };
                self.unrecognized.push(delivery.with(DeliveryState::Unrecognized, reason));
            }
        }
    }

    fn add_to_delivery(&mut self, named: Named, inbox: usize, path: &str, file: (Bucket, Object)) {
        let part = path.strip_prefix(&format!("{}/", named.order.path)).unwrap_or(path).to_owned();
        let feed = self.feeds.entry(named.feed.clone()).or_default();
        match feed.last_mut().filter(|last| last.named == named) {
            Some(day) => {
                day.files.push(file);
                day.parts.push(part);
                day.inbox = day.inbox.min(inbox);
            }
            None => feed.push(Arrival { named, files: vec![file], parts: vec![part], inbox }),
        }
    }
}

impl Arrival {
    pub fn order(&self) -> &Order {
        &self.named.order
    }

    pub fn path(&self) -> &str {
        &self.named.order.path
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, object)| object.size).sum()
    }

    /// A report with nothing counted yet.
    pub fn report(&self) -> Delivery {
        Delivery { path: self.path().to_owned(), feed: self.named.feed.clone(), ..Delivery::default() }
    }

    /// The `_SUCCESS` of a day's folder. One further down speaks only for its own folder.
    pub fn success(&self) -> Option<&Object> {
        let place = self.parts.iter().position(|part| is_success(part) && !part.contains('/'))?;
        Some(&self.files[place].1)
    }

    /// Why a day's folder cannot be read yet.
    pub fn lacks(&self) -> Option<&'static str> {
        match self.named.content {
            Content::Pings if self.success().is_none() => {
                Some("the day has no _SUCCESS file yet; upload it last, holding the number of rows")
            }
            Content::Own if self.parts.iter().all(|part| is_success(part)) => Some("the day has only a _SUCCESS file"),
            _ => None,
        }
    }

    /// Why it cannot be applied yet, if it is dated more than a day after `today`.
    pub fn too_early(&self, today: Day) -> Option<String> {
        let day = self.order().day;
        let reason = || format!("it is dated {day}, more than a day ahead; it is applied from {}", day.minus(1));
        (day > today.plus(1)).then(reason)
    }

    /// What tells each of its files from another version.
    pub(super) fn identity(&self) -> Vec<String> {
        let name = |object: &'_ Object| object.path[self.path().len()..].to_owned();
        self.files.iter().map(|(_, object)| format!("{} {}{}", object.size, object.stamp, name(object))).collect()
    }

    /// Whether it has a file that its ledger's row has not seen. A folder that has only lost a file is new if it was
    /// refused, since that may mend it, and not if it was applied.
    pub(super) fn is_new(&self, row: Option<&Row>) -> bool {
        let (Some(row), identity) = (row, self.identity()) else { return true };
        identity != row.seen
            && ((row.state.is_refused() && self.lacks().is_none())
                || identity.iter().any(|file| !row.seen.contains(file)))
    }
}

/// The first gap in a day's volume numbers, which count from 0 or 1.
pub fn first_skipped(volumes: &BTreeSet<u64>) -> Option<u64> {
    (1..).zip(volumes.range(1..)).find(|(expected, found)| expected != *found).map(|(skipped, _)| skipped)
}

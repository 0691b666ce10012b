//! Finds listeners' segments. Nearly all of a lookup's time is two cache misses, so lookups are queued first and read
//! afterwards, and the misses of many overlap.

use std::ops::Range;

use super::directory::Account;
use super::served::ServedFeed;
use crate::model::{Day, Id, Key, SegmentNo};
use crate::store::Dataset;

/// With more probes queued, the first ones' cache lines would be gone before they are read.
const FULL_PROBES: usize = 256;
/// How many probes ahead of the one being read have their entries on the way.
const PROBES_AHEAD: usize = 10;

/// A queue of lookups, in any accounts of one view.
#[derive(Default)]
pub struct Lookups<'a> {
    ids: Vec<Id>,
    probes: Vec<Probe<'a>>,
    /// How many probes have had their entries prefetched.
    prefetched: usize,
    numbers: Vec<SegmentNo>,
}

/// One listener in a queue. It is good until the queue is cleared.
pub struct Listener<'a> {
    pub account: Account<'a>,
    ids: Range<usize>,
    probes: Range<usize>,
}

/// One key to be looked for in one dataset.
struct Probe<'a> {
    key: Key,
    dataset: &'a Dataset,
    /// The feed's place among the account's.
    feed: usize,
}

impl<'a> Lookups<'a> {
    pub fn with_capacity(listeners: usize) -> Lookups<'a> {
        let room = listeners.min(FULL_PROBES);
        let (ids, probes, numbers) = (Vec::with_capacity(room), Vec::with_capacity(room), Vec::with_capacity(256));
        Lookups { ids, probes, prefetched: 0, numbers }
    }

    /// Queues the listener who has these ids, and starts the first of its cache misses.
    #[inline(always)]
    pub fn push(&mut self, account: Account<'a>, ids: impl Iterator<Item = Id>) -> Listener<'a> {
        let (first_id, first_probe) = (self.ids.len(), self.probes.len());
        for id in ids {
            account.opt_outs.prefetch_bucket(id.key);
            account.holdings.for_each_candidate(
                &id,
                #[inline(always)]
                |feed, dataset| {
                    dataset.prefetch_bucket(id.key);
                    self.probes.push(Probe { key: id.key, dataset, feed });
                },
            );
            self.ids.push(id);
        }
        if self.probes.len() > first_probe + 1 {
            self.probes[first_probe..].sort_unstable_by_key(|probe| probe.feed);
        }
        Listener { account, ids: first_id..self.ids.len(), probes: first_probe..self.probes.len() }
    }

    /// Whether it is time to read what is queued.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.probes.len().max(self.ids.len()) >= FULL_PROBES
    }

    #[inline]
    pub fn clear(&mut self) {
        self.ids.clear();
        self.probes.clear();
        self.prefetched = 0;
    }

    #[inline(always)]
    pub fn ids(&self, listener: &Listener) -> &[Id] {
        &self.ids[listener.ids.clone()]
    }

    /// Whether any of a listener's ids has opted out.
    #[inline(always)]
    pub fn is_erased(&self, listener: &Listener) -> bool {
        self.ids(listener).iter().any(|id| listener.account.opt_outs.contains(id.key))
    }

    /// Gives `sink` each feed that has unexpired segments for a listener, with its place among the account's feeds.
    /// Each segment comes once, whether or not the feed serves it. A listener who has opted out has none.
    #[inline(always)]
    pub fn read(
        &mut self,
        listener: &Listener<'a>,
        today: Day,
        mut sink: impl FnMut(usize, &'a ServedFeed, &mut Vec<SegmentNo>),
    ) {
        let Account { holdings, opt_outs } = listener.account;
        let (mut at, end, mut is_checked) = (listener.probes.start, listener.probes.end, false);
        while at < end {
            let (place, mut entries) = (self.probes[at].feed, 0);
            let feed = &holdings.feeds[place];
            self.numbers.clear();
            while let Some(probe) = self.probes[..end].get(at).filter(|probe| probe.feed == place) {
                while self.prefetched < self.probes.len().min(at + PROBES_AHEAD) {
                    let Probe { key, dataset, .. } = self.probes[self.prefetched];
                    dataset.prefetch_entries(key);
                    opt_outs.prefetch_entries(key);
                    self.prefetched += 1;
                }
                if let Some(found) = probe.dataset.find(probe.key) {
                    found.read_since(feed.cutoff(today), &mut self.numbers);
                    entries += 1;
                }
                at += 1;
            }
            if self.numbers.is_empty() {
                continue;
            }
            if !is_checked && self.is_erased(listener) {
                return;
            }
            is_checked = true;
            if entries > 1 {
                self.numbers.sort_unstable();
                self.numbers.dedup();
            }
            sink(place, feed, &mut self.numbers);
        }
    }

    /// Visits every segment that is stored for a listener, expired and opted-out ones too, with its day. A segment that
    /// several of its ids have comes once for each.
    pub fn for_each_stored(&self, listener: &Listener<'a>, mut visit: impl FnMut(usize, SegmentNo, Day)) {
        for probe in &self.probes[listener.probes.clone()] {
            if let Some(found) = probe.dataset.find(probe.key) {
                found.for_each(|number, day| visit(probe.feed, number, day));
            }
        }
    }
}

impl Account<'_> {
    /// Looks one listener up by itself, as [`Lookups::read`] does.
    pub fn lookup(self, ids: &[Id], today: Day, mut sink: impl FnMut(&ServedFeed, &[SegmentNo])) {
        let mut lookups = Lookups::default();
        let listener = lookups.push(self, ids.iter().cloned());
        lookups.read(&listener, today, |_, feed, numbers| sink(feed, numbers));
    }
}

//! Finds listeners' segments. Nearly all of a lookup's time is two cache misses, so lookups are queued first and read
//! afterwards, and the misses of many overlap.
//!
//! A prefetch holds the processor up until its address is translated, which in a large table is a miss of its own. So
//! addresses are worked out first, and then prefetched in a loop that does nothing else.

use std::ops::Range;

use super::directory::{Account, Holdings};
use super::served::ServedFeed;
use crate::model::email::HASH_TYPE;
use crate::model::{Day, Id, Key, Partner, Second, SegmentNo};
use crate::store::{Dataset, EventsFeed, Memberships, OptOuts, Pack};
use crate::system::Lines;

/// With more probes queued, the first ones' cache lines would be gone before they are read.
const FULL_PROBES: usize = 256;
/// How many probes have their entries prefetched at once.
const BURST_PROBES: usize = 32;

/// A queue of lookups, in any accounts of one view.
#[derive(Default)]
pub struct Lookups<'a> {
    ids: Vec<Id>,
    /// The keys that release 0.1.0 may have given some of those ids, each with its id's place.
    former_keys: Vec<(usize, Key)>,
    probes: Vec<Probe<'a>>,
    /// How many probes have had their buckets prefetched.
    buckets_prefetched: usize,
    /// How many have had their entries prefetched too.
    entries_prefetched: usize,
    lines: Lines<'a>,
    opt_outs: Option<&'a OptOuts>,
    numbers: Vec<SegmentNo>,
    /// The probes of events feeds that have yet to be prefetched.
    of_events: Vec<(Key, &'a EventsFeed)>,
    memberships: Memberships,
    is_overtaken: bool,
}

/// One listener in a queue. It is good until the queue is cleared.
pub struct Listener<'a> {
    pub account: Account<'a>,
    ids: Range<usize>,
    probes: Range<usize>,
}

/// One key to be looked for in one dataset, or in one events feed.
struct Probe<'a> {
    key: Key,
    /// `None` for an events feed.
    dataset: Option<&'a Dataset>,
    /// The feed's place among the account's.
    feed: usize,
}

impl<'a> Lookups<'a> {
    pub fn with_capacity(listeners: usize) -> Lookups<'a> {
        let room = listeners.min(FULL_PROBES);
        let (ids, probes, numbers) = (Vec::with_capacity(room), Vec::with_capacity(room), Vec::with_capacity(256));
        Lookups { ids, probes, numbers, lines: Lines::default(), ..Lookups::default() }
    }

    /// Queues the listener who has these ids, leaving out those for which `read` gives `None`.
    ///
    /// With each id, `read` gives its `type:value` as the caller wrote it, or no bytes if that is not known. The keys
    /// that release 0.1.0 gave an email id can be made only from that text.
    #[inline(always)]
    pub fn push<T>(
        &mut self,
        account: Account<'a>,
        ids: &[T],
        read: impl Fn(&T) -> Option<(Id, &[u8])>,
    ) -> Listener<'a> {
        let (first_id, first_probe) = (self.ids.len(), self.probes.len());
        self.opt_outs = Some(account.opt_outs);
        for id in ids {
            let Some((id, text)) = read(id) else { continue };
            if id.id_type.is_named(HASH_TYPE) {
                self.push_former(account.holdings, text);
            }
            account.holdings.for_each_candidate(
                &id,
                #[inline(always)]
                |feed, dataset| {
                    self.probes.push(Probe { key: id.key, dataset: Some(dataset), feed });
                },
            );
            if !account.holdings.events.is_empty() {
                self.push_events(account.holdings, &id);
            }
            self.ids.push(id);
        }
        if self.probes.len() > first_probe + 1 {
            self.probes[first_probe..].sort_unstable_by_key(|probe| probe.feed);
        }
        Listener { account, ids: first_id..self.ids.len(), probes: first_probe..self.probes.len() }
    }

    /// Whether a write has given a listener a segment that is newer than the view. The answer then lacks a part of that
    /// write, and must be made again from the newer view, which is already there.
    #[inline(always)]
    pub fn is_overtaken(&self) -> bool {
        self.is_overtaken
    }

    pub fn forget_overtaken(&mut self) {
        self.is_overtaken = false;
    }

    /// Whether it is time to read what is queued.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.probes.len().max(self.ids.len()) >= FULL_PROBES
    }

    #[inline]
    pub fn clear(&mut self) {
        self.ids.clear();
        self.former_keys.clear();
        self.probes.clear();
        self.of_events.clear();
        self.buckets_prefetched = 0;
        self.entries_prefetched = 0;
    }

    #[inline(always)]
    pub fn ids(&self, listener: &Listener) -> &[Id] {
        &self.ids[listener.ids.clone()]
    }

    /// Whether any of a listener's ids has opted out.
    #[inline(always)]
    pub fn is_erased(&self, listener: &Listener) -> bool {
        let opt_outs = listener.account.opt_outs;
        // The compiler would not inline `any` here.
        for id in self.ids(listener) {
            if opt_outs.contains(id.key) {
                return true;
            }
        }
        !self.former_keys.is_empty() && self.has_erased_former_key(listener)
    }

    #[inline(never)]
    fn has_erased_former_key(&self, listener: &Listener) -> bool {
        let opt_outs = listener.account.opt_outs;
        let former = &self.former_keys[self.former_keys.partition_point(|(id, _)| *id < listener.ids.start)..];
        former.iter().take_while(|(id, _)| *id < listener.ids.end).any(|(_, key)| opt_outs.contains(*key))
    }

    /// Gives `sink` each feed that has unexpired segments for a listener, with its place among the account's feeds.
    /// Each segment comes once, whether or not the feed serves it. A listener who has opted out has none.
    #[inline(always)]
    pub fn read(
        &mut self,
        listener: &Listener<'a>,
        (today, now): (Day, Second),
        mut sink: impl FnMut(usize, &'a ServedFeed, &mut Vec<SegmentNo>),
    ) {
        let holdings = listener.account.holdings;
        let (mut at, end, mut is_checked) = (listener.probes.start, listener.probes.end, false);
        while at < end {
            let (place, mut entries) = (self.probes[at].feed, 0);
            let feed = &holdings.feeds[place];
            self.numbers.clear();
            while at < end && self.probes[at].feed == place {
                if self.entries_prefetched < self.probes.len().min(at + BURST_PROBES / 4) {
                    self.prefetch();
                }
                let Probe { key, dataset, .. } = self.probes[at];
                if let Some(dataset) = dataset {
                    if let Some(found) = dataset.find(key) {
                        found.read_since(feed.cutoff(today), &mut self.numbers);
                        entries += 1;
                    }
                } else {
                    self.read_events(feed, key, now);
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

    /// Queues the keys that release 0.1.0 may have given an email id. They are looked for among the opt-outs and in
    /// LiveRamp's feeds, since no other feed could have such ids then.
    #[inline(never)]
    fn push_former(&mut self, holdings: &'a Holdings, text: &[u8]) {
        for id in Id::split(text).iter().flat_map(|(id_type, value)| id_type.former_ids(value)) {
            self.former_keys.push((self.ids.len(), id.key));
            holdings.for_each_candidate(&id, |feed, dataset| {
                if Partner::of(holdings.feeds[feed].name()) == Some(Partner::LiveRamp) {
                    self.probes.push(Probe { key: id.key, dataset: Some(dataset), feed });
                }
            });
        }
    }

    #[inline(never)]
    fn push_events(&mut self, holdings: &'a Holdings, id: &Id) {
        for feed in holdings.events.clone() {
            if let Some(events) = holdings.feeds[feed].events.as_deref().filter(|events| events.has_type(&id.id_type)) {
                self.probes.push(Probe { key: id.key, dataset: None, feed });
                self.of_events.push((id.key, events));
            }
        }
    }

    #[inline(never)]
    fn read_events(&mut self, feed: &ServedFeed, key: Key, now: Second) {
        self.find_events(feed, key);
        self.numbers.extend(self.memberships.served(now));
    }

    /// Reads a key's memberships into `self.memberships`, without those whose segments are newer than the view.
    fn find_events(&mut self, feed: &ServedFeed, key: Key) {
        if let Some(events) = &feed.events {
            events.read(key, &mut self.memberships);
        }
        self.is_overtaken |= self.memberships.keep_below(feed.catalog.ids.count());
    }

    /// Prefetches the buckets of all probes that are new since the last call, and the entries of the next few.
    #[inline(never)]
    fn prefetch(&mut self) {
        let Lookups { probes, buckets_prefetched, entries_prefetched, lines, opt_outs, of_events, .. } = self;
        if !of_events.is_empty() {
            for part in [Pack::bucket_lines, Pack::entry_lines] {
                of_events.iter().for_each(|(key, events)| events.packs().for_each(|pack| lines.push(part(pack, *key))));
                lines.prefetch();
            }
            of_events.clear();
        }
        let end = probes.len().min(*entries_prefetched + BURST_PROBES);
        for_each_table(
            &probes[*buckets_prefetched..],
            *opt_outs,
            #[inline(always)]
            |table, key| lines.push(table.bucket_lines(key)),
        );
        lines.prefetch();
        for_each_table(
            &probes[*entries_prefetched..end],
            *opt_outs,
            #[inline(always)]
            |table, key| lines.push(table.entry_lines(key)),
        );
        lines.prefetch();
        *buckets_prefetched = probes.len();
        *entries_prefetched = end;
    }

    /// Each dataset in which a listener is looked for, with its feed's place and the key.
    pub fn probed(&self, listener: &Listener) -> impl Iterator<Item = (usize, &'a Dataset, Key)> {
        let probes = self.probes[listener.probes.clone()].iter();
        probes.filter_map(|probe| Some((probe.feed, probe.dataset?, probe.key)))
    }

    /// Visits every segment that is stored for a listener, expired and opted-out ones too, with when it expires. A
    /// segment that several of its ids have comes once for each.
    pub fn for_each_stored(&mut self, listener: &Listener<'a>, mut visit: impl FnMut(usize, SegmentNo, Second)) {
        for at in listener.probes.clone() {
            let Probe { key, dataset, feed: place } = self.probes[at];
            let feed = &listener.account.holdings.feeds[place];
            if let Some(dataset) = dataset {
                if let Some(found) = dataset.find(key) {
                    found.for_each(|number, day| visit(place, number, feed.expiry(day)));
                }
            } else {
                self.find_events(feed, key);
                let added = self.memberships.all().iter().filter(|timed| !timed.is_removal());
                added.for_each(|timed| visit(place, timed.segment, timed.expiry));
            }
        }
    }
}

/// Visits each table that these probes will read, with the key.
#[inline(always)]
fn for_each_table<'a>(probes: &[Probe<'a>], opt_outs: Option<&'a OptOuts>, mut visit: impl FnMut(&'a Pack, Key)) {
    for probe in probes {
        if let Some(table) = probe.dataset.and_then(Dataset::table) {
            visit(table, probe.key);
        }
    }
    for table in opt_outs.into_iter().flat_map(OptOuts::packs) {
        probes.iter().for_each(|probe| visit(table, probe.key));
    }
}

impl Account<'_> {
    /// Looks one listener up by itself, as [`Lookups::read`] does.
    pub fn lookup(self, ids: &[Id], now: Second, mut sink: impl FnMut(&ServedFeed, &[SegmentNo])) {
        let mut lookups = Lookups::default();
        let listener = lookups.push(self, ids, |id| Some((id.clone(), &[])));
        lookups.read(&listener, (now.day(), now), |_, feed, numbers| sink(feed, numbers));
    }
}

//! Which feeds each account sees. A commit changes only the accounts that see its feed, and an erase changes none.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};
use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeMapSync};

use super::served::{Served, ServedFeed};
use super::sieve::{SIEVED_FROM_FEEDS, Sieve};
use crate::metrics::{Hits, Metrics};
use crate::model::{EVENTS_PREFIX, Id, Second, is_events_feed};
use crate::settings::Settings;
use crate::store::{Dataset, Feed, LogState, OptOuts, Residence, View};

#[derive(Clone, Default)]
pub struct Directory {
    pub view: Arc<View>,
    /// The log as it was when the view was taken, or later.
    pub log: Arc<LogState>,
    /// The log's events feeds, by name.
    pub events: RedBlackTreeMapSync<String, Arc<Feed>>,
    accounts: HashTrieMapSync<String, Holdings, ahash::RandomState>,
    /// By feed, for the feeds that some account sees.
    served: RedBlackTreeMapSync<String, Arc<Served>>,
}

/// One account's part of a view. It has at least one feed.
#[derive(Clone)]
pub struct Holdings {
    pub name: String,
    /// The feeds that can be served, sorted by name. A feed's place is its index here.
    pub feeds: Vec<ServedFeed>,
    /// The names of its feeds that are damaged, in order.
    pub unavailable: Vec<String>,
    pub hits: Arc<Hits>,
    sieve: Arc<Sieve>,
    /// The places of its events feeds, whose names sort together.
    pub(super) events: Range<usize>,
}

/// All that an account's answers are made from.
#[derive(Clone, Copy)]
pub struct Account<'a> {
    pub holdings: &'a Holdings,
    pub opt_outs: &'a OptOuts,
}

impl Directory {
    pub fn new(view: Arc<View>, log: Arc<LogState>, settings: &Settings, metrics: &Metrics) -> Directory {
        let mut directory = Directory { view, ..Directory::default() }.with_contracts(settings, metrics);
        directory.take_log(log, settings, metrics);
        directory
    }

    /// The same view under other settings.
    pub fn with_contracts(&self, settings: &Settings, metrics: &Metrics) -> Directory {
        let mut new = Directory { accounts: HashTrieMapSync::default(), ..self.clone() };
        new.update(self.feeds().map(|feed| &feed.state.name), settings, metrics);
        new
    }

    /// Takes a newer log. It returns the events feeds that are new, gone, or have new segments or tables.
    pub fn take_log(&mut self, log: Arc<LogState>, settings: &Settings, metrics: &Metrics) -> Vec<String> {
        let changed = log.events.changes_since(&self.log.events);
        for name in &changed {
            if let Some(events) = log.events.feeds.get(name) {
                self.events.insert_mut(name.clone(), Arc::new(Feed::of_events(events)));
            } else {
                self.events.remove_mut(name);
            }
        }
        self.log = log;
        self.update(&changed, settings, metrics);
        changed
    }

    /// The view's feeds, and then the events feeds.
    pub fn feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.view.feeds.values().chain(self.events.values())
    }

    fn feed(&self, name: &str) -> Option<&Arc<Feed>> {
        if is_events_feed(name) { self.events.get(name) } else { self.view.feeds.get(name) }
    }

    /// Takes the present state of these feeds from its view or its log. It returns the accounts that see any of them.
    pub fn update<'a>(
        &mut self,
        feeds: impl IntoIterator<Item = &'a String>,
        settings: &'a Settings,
        metrics: &Metrics,
    ) -> BTreeSet<&'a str> {
        let mut changed = BTreeSet::new();
        for name in feeds {
            let feed = self.feed(name).filter(|feed| feed.state.exists).cloned();
            let accounts = settings.viewers(name);
            let is_damaged = feed.as_ref().is_some_and(|feed| feed.damage.is_some());
            let served = if let Some(feed) = &feed
                && !is_damaged
                && !accounts.is_empty()
            {
                let served = ServedFeed::new(feed, settings.feed(name).pricing, self.served.get(name));
                self.served.insert_mut(name.clone(), served.served.clone());
                Some(served)
            } else {
                self.served.remove_mut(name);
                None
            };
            for &account in &accounts {
                if !self.accounts.contains_key(account) && feed.is_some() {
                    self.accounts.insert_mut(account.to_owned(), Holdings::empty(account, metrics));
                }
                let Some(holdings) = self.accounts.get_mut(account) else { continue };
                holdings.set(name, served.clone(), is_damaged);
                if holdings.feeds.is_empty() && holdings.unavailable.is_empty() {
                    self.accounts.remove_mut(account);
                }
            }
            changed.extend(accounts);
        }
        changed
    }

    #[inline]
    pub fn account(&self, name: &str) -> Option<Account<'_>> {
        Some(Account { holdings: self.accounts.get(name)?, opt_outs: &self.log.opt_outs })
    }

    /// Readies the tables of those of these feeds that are served. See [`Dataset::keep_resident`].
    pub fn keep_resident<'a>(&self, feeds: impl IntoIterator<Item = &'a String>, lock: bool) {
        let served = feeds.into_iter().filter(|name| self.served.contains_key(*name));
        for feed in served.filter_map(|name| self.feed(name)) {
            feed.datasets.iter().for_each(|dataset| dataset.keep_resident(lock));
            if let Some(events) = &feed.events {
                events.keep_resident(lock);
            }
        }
    }

    /// Where the tables that answers are made from are.
    pub fn residence(&self) -> Residence {
        let mut sum = Residence::default();
        for feed in self.served.keys().filter_map(|name| self.feed(name)) {
            feed.datasets.iter().for_each(|dataset| dataset.add_residence(&mut sum));
            if let Some(events) = &feed.events {
                events.add_residence(&mut sum);
            }
        }
        self.log.opt_outs.add_residence(&mut sum);
        sum
    }

    pub fn version(&self) -> u64 {
        self.log.shown_version_with(self.view.manifest.version)
    }
}

impl Holdings {
    /// One of its feeds that can be served, with its place among them.
    pub fn feed(&self, name: &str) -> Option<(usize, &ServedFeed)> {
        let index = self.feeds.binary_search_by(|feed| feed.name().cmp(name)).ok()?;
        Some((index, &self.feeds[index]))
    }

    /// The same feeds as counts scan them. See [`Feed::for_counting`].
    pub fn for_counting(&self, now: Second) -> Holdings {
        Holdings { feeds: self.feeds.iter().map(|feed| feed.for_counting(now)).collect(), ..self.clone() }
    }

    /// Visits each dataset that may have an id, with its feed's place.
    #[inline(always)]
    pub(super) fn for_each_candidate<'a>(&'a self, id: &Id, mut visit: impl FnMut(usize, &'a Dataset)) {
        let sifted = |place: usize, dataset: usize| visit(place, &self.feeds[place].datasets[dataset]);
        if self.feeds.len() >= SIEVED_FROM_FEEDS && self.sieve.sift(&self.feeds, id, sifted) {
            return;
        }
        for (place, feed) in self.feeds.iter().enumerate() {
            for dataset in feed.datasets.iter().filter(|dataset| id.id_type.finds(&dataset.id_type)) {
                visit(place, dataset);
            }
        }
    }

    fn empty(account: &str, metrics: &Metrics) -> Holdings {
        Holdings {
            name: account.to_owned(),
            feeds: vec![],
            unavailable: vec![],
            hits: metrics.hits(account),
            sieve: Arc::default(),
            events: 0..0,
        }
    }

    /// Adds or replaces the feed of this name, or removes it if `feed` is `None`.
    fn set(&mut self, name: &str, feed: Option<ServedFeed>, is_damaged: bool) {
        self.sieve = Arc::default();
        let at = self.feeds.partition_point(|own| own.name() < name);
        let known = usize::from(self.feeds.get(at).is_some_and(|own| own.name() == name));
        self.feeds.splice(at..at + known, feed);
        let first = self.feeds.partition_point(|own| own.name() < EVENTS_PREFIX);
        self.events = first..first + self.feeds[first..].partition_point(|own| own.events.is_some());
        self.unavailable.retain(|own| own != name);
        if is_damaged {
            self.unavailable.insert(self.unavailable.partition_point(|own| own.as_str() < name), name.to_owned());
        }
    }
}

impl Deref for Account<'_> {
    type Target = Holdings;

    #[inline(always)]
    fn deref(&self) -> &Holdings {
        self.holdings
    }
}

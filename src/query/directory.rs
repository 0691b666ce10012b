//! Which feeds each account sees. A commit changes only the accounts that see its feed, and an erase changes none.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeMapSync};

use super::served::{Served, ServedFeed};
use super::sieve::{SIEVED_FROM_FEEDS, Sieve};
use crate::metrics::{Hits, Metrics};
use crate::model::Id;
use crate::settings::Settings;
use crate::store::{Dataset, LogState, OptOuts, Residence, View};

#[derive(Clone, Default)]
pub struct Directory {
    pub view: Arc<View>,
    /// It is never older than the view.
    pub log: Arc<LogState>,
    accounts: HashTrieMapSync<String, Holdings, ahash::RandomState>,
    /// By feed, for the feeds that some account sees.
    served: RedBlackTreeMapSync<String, Arc<Served>>,
}

/// One account's part of a view. It has at least one feed.
#[derive(Clone)]
pub struct Holdings {
    pub name: String,
    /// By name.
    pub feeds: Vec<ServedFeed>,
    /// The names of its feeds that are damaged, in order.
    pub unavailable: Vec<String>,
    pub hits: Arc<Hits>,
    sieve: Arc<Sieve>,
}

/// All that an account's answers are made from.
#[derive(Clone, Copy)]
pub struct Account<'a> {
    pub holdings: &'a Holdings,
    pub opt_outs: &'a OptOuts,
}

impl Directory {
    pub fn new(view: Arc<View>, log: Arc<LogState>, settings: &Settings, metrics: &Metrics) -> Directory {
        Directory { view, log, ..Directory::default() }.with_contracts(settings, metrics)
    }

    /// The same view under other settings.
    pub fn with_contracts(&self, settings: &Settings, metrics: &Metrics) -> Directory {
        let mut new = Directory { accounts: HashTrieMapSync::default(), ..self.clone() };
        new.update(self.view.feeds.keys(), settings, metrics);
        new
    }

    /// Takes the present state of these feeds from its view. It returns the accounts that see any of them.
    pub fn update<'a>(
        &mut self,
        feeds: impl IntoIterator<Item = &'a String>,
        settings: &'a Settings,
        metrics: &Metrics,
    ) -> BTreeSet<&'a str> {
        let (view, mut changed) = (self.view.clone(), BTreeSet::new());
        for name in feeds {
            let (feed, accounts) = (view.feeds.get(name).filter(|feed| feed.state.exists), settings.viewers(name));
            let is_damaged = feed.is_some_and(|feed| feed.damage.is_some());
            let served = feed.filter(|_| !is_damaged && !accounts.is_empty());
            let served = served.map(|feed| ServedFeed::new(feed, self.served.get(name)));
            match &served {
                Some(feed) => self.served.insert_mut(name.clone(), feed.served.clone()),
                None => _ = self.served.remove_mut(name),
            }
            for &account in &accounts {
                if !self.accounts.contains_key(account) && feed.is_some() {
                    let (name, hits) = (account.to_owned(), metrics.hits(account));
                    let holdings = Holdings { name, feeds: vec![], unavailable: vec![], hits, sieve: Arc::default() };
                    self.accounts.insert_mut(account.to_owned(), holdings);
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
        let datasets = served.filter_map(|name| self.view.feeds.get(name)).flat_map(|feed| &feed.datasets);
        datasets.for_each(|dataset| dataset.keep_resident(lock));
    }

    /// Where the tables that answers are made from are.
    pub fn residence(&self) -> Residence {
        let (mut sum, feeds) = (Residence::default(), self.served.keys().filter_map(|name| self.view.feeds.get(name)));
        feeds.flat_map(|feed| &feed.datasets).for_each(|dataset| dataset.add_residence(&mut sum));
        self.log.opt_outs.add_residence(&mut sum);
        sum
    }

    pub fn version(&self) -> u64 {
        self.log.version_with(self.view.manifest.version)
    }
}

impl Holdings {
    /// One of its feeds that can be served, with its place among them.
    pub fn feed(&self, name: &str) -> Option<(usize, &ServedFeed)> {
        let index = self.feeds.binary_search_by(|feed| feed.name().cmp(name)).ok()?;
        Some((index, &self.feeds[index]))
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

    fn set(&mut self, name: &str, feed: Option<ServedFeed>, is_damaged: bool) {
        self.sieve = Arc::default();
        let at = self.feeds.partition_point(|own| own.name() < name);
        let known = usize::from(self.feeds.get(at).is_some_and(|own| own.name() == name));
        self.feeds.splice(at..at + known, feed);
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

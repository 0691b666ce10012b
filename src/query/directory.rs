//! Which feeds each account sees, worked out once for each view and each change of contracts.

use std::sync::Arc;

use ahash::AHashMap;

use crate::model::owner;
use crate::settings::Settings;
use crate::store::{Feed, OptOuts, View};

#[derive(Default)]
pub struct Directory {
    pub view: Arc<View>,
    accounts: AHashMap<String, Account>,
}

/// One account's part of a view. It sees at least one feed.
#[derive(Clone, Default)]
pub struct Account {
    pub name: String,
    /// Its place among the directory's accounts, for tables kept beside them.
    pub index: usize,
    /// By name.
    pub feeds: Vec<Arc<Feed>>,
    /// The names of its feeds that are damaged.
    pub unavailable: Vec<String>,
    pub opt_outs: OptOuts,
}

impl Directory {
    pub fn new(view: Arc<View>, settings: &Settings) -> Directory {
        let mut accounts = AHashMap::<String, Account>::new();
        for feed in view.feeds.values().filter(|feed| feed.state.exists) {
            let unlisted_owner = Some(owner(feed.name())).filter(|name| !settings.accounts.contains_key(*name));
            for name in settings
                .accounts
                .keys()
                .map(String::as_str)
                .chain(unlisted_owner)
                .filter(|name| settings.sees(name, feed.name()))
            {
                let index = accounts.len();
                let new =
                    || Account { name: name.to_owned(), index, opt_outs: view.opt_outs.clone(), ..Account::default() };
                let account = accounts.entry(name.to_owned()).or_insert_with(new);
                match feed.damage {
                    None => account.feeds.push(feed.clone()),
                    Some(_) => account.unavailable.push(feed.name().to_owned()),
                }
            }
        }
        Directory { view, accounts }
    }

    #[inline]
    pub fn account(&self, name: &str) -> Option<&Account> {
        self.accounts.get(name)
    }

    /// Every account, by its index.
    pub fn accounts(&self) -> Vec<&Account> {
        let mut accounts: Vec<_> = self.accounts.values().collect();
        accounts.sort_by_key(|account| account.index);
        accounts
    }
}

impl Account {
    /// One of its feeds that can be served, with its place among them.
    pub fn feed(&self, name: &str) -> Option<(usize, &Feed)> {
        let index = self.feeds.binary_search_by(|feed| feed.name().cmp(name)).ok()?;
        Some((index, &self.feeds[index]))
    }
}

//! Every account's campaigns: how they are stored, and their matchers for one view.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use rpds::RedBlackTreeMapSync;

use super::matcher::Matcher;
use super::set::{Campaign, CampaignSet, read_campaigns};
use crate::model::{Day, is_events_feed};
use crate::query::Directory;
use crate::query::binding::{Binding, Supply};
use crate::settings::Settings;
use crate::store::{OptOuts, Store, StoreError};

/// An account's campaigns are one layer of the store, named this and then the account.
const LAYER_PREFIX: &str = "campaigns/";

/// Clones share their pages.
#[derive(Clone, Default)]
pub struct Book {
    pages: RedBlackTreeMapSync<String, Result<Page, String>>,
    /// The day on which all of it was last made.
    day: Day,
}

/// A matcher, with what it was made from.
struct Page {
    body: Bytes,
    supplies: Vec<Supply>,
    matcher: Arc<Matcher>,
}

impl Book {
    /// The book for a directory in which anything may have changed.
    pub fn with_all(self, directory: &Directory, settings: &Settings, today: Day) -> Book {
        Book { day: today, ..self.with_changes(directory, settings, today, [], directory.view.layers.keys()) }
    }

    /// It must be made again on each new day.
    pub fn day(&self) -> Day {
        self.day
    }

    /// Whether it must be made again because a segment or an id type may have lost its last listener to an opt-out.
    pub fn is_undermined(&self, opt_outs: &OptOuts) -> bool {
        self.pages.values().flatten().flat_map(|page| &page.supplies).any(|supply| supply.is_undermined(opt_outs))
    }

    /// The book for a directory in which these accounts' feeds, and these layers, have changed. It compiles and binds
    /// only what differs.
    pub fn with_changes<'a>(
        mut self,
        directory: &Directory,
        settings: &Settings,
        today: Day,
        accounts: impl IntoIterator<Item = &'a str>,
        layers: impl IntoIterator<Item = &'a String>,
    ) -> Book {
        for account in accounts.into_iter().chain(layers.into_iter().filter_map(|name| name.strip_prefix(LAYER_PREFIX)))
        {
            let Some(layer) = directory.view.layers.get(&format!("{LAYER_PREFIX}{account}")) else {
                self.pages.remove_mut(account);
                continue;
            };
            let earlier = self.pages.get(account).and_then(|page| page.as_ref().ok());
            let supplies =
                |set: &CampaignSet| Supply::of(set.terms(), &set.excluded, directory.account(account), settings, today);
            let page = layer.body.clone().and_then(|body| Page::new(body, earlier, supplies));
            let damaged = |why| format!("the account's campaigns are damaged, so set them again: {why}");
            self.pages.insert_mut(account.to_owned(), page.map_err(damaged));
        }
        self
    }

    /// Binds again the campaigns that name any of these events feeds. It scans no table, so writes can wait for it.
    pub fn take_events(&mut self, directory: &Directory, settings: &Settings, feeds: &[String]) {
        for account in BTreeSet::from_iter(feeds.iter().flat_map(|feed| settings.viewers(feed))) {
            let Some(Ok(earlier)) = self.pages.get(account) else { continue };
            let terms = earlier.matcher.set().terms();
            if feeds.iter().all(|feed| terms.feed_place(feed).is_none()) {
                continue;
            }
            let kept = |place: usize| (!is_events_feed(&terms.feeds()[place])).then(|| earlier.supplies[place].clone());
            let supplies = |set: &CampaignSet| {
                Supply::of_some(terms, &set.excluded, directory.account(account), settings, self.day, kept)
            };
            let page = Page::new(earlier.body.clone(), Some(earlier), supplies);
            self.pages.insert_mut(account.to_owned(), page);
        }
    }

    /// Replaces an account's campaigns durably.
    pub fn save(store: &Store, account: &str, campaigns: &[Campaign]) -> Result<(), StoreError> {
        let body = serde_json::to_vec(campaigns).expect("campaigns are plain text");
        store.set_layer(&format!("{LAYER_PREFIX}{account}"), (!campaigns.is_empty()).then_some(&body))
    }

    /// `None` if the account has no campaigns, and an error if they are damaged.
    #[inline]
    pub fn matcher(&self, account: &str) -> Result<Option<&Matcher>, &str> {
        self.pages.get(account).map(matcher).transpose()
    }

    /// Each account that has campaigns, by name, with their matcher or why they are damaged.
    pub fn accounts(&self) -> impl Iterator<Item = (&str, Result<&Matcher, &str>)> {
        self.pages.iter().map(|(account, page)| (account.as_str(), matcher(page)))
    }
}

impl Page {
    fn new(
        body: Bytes,
        earlier: Option<&Page>,
        supplies: impl Fn(&CampaignSet) -> Vec<Supply>,
    ) -> Result<Page, String> {
        let earlier = earlier.filter(|earlier| std::ptr::eq(&*earlier.body, &*body));
        // A contract that has ended since pauses campaigns; it does not spoil the set.
        let compile = || CampaignSet::compile(read_campaigns(&*body)?, |_| true).map(Arc::new);
        let set = earlier.map_or_else(compile, |earlier| Ok(earlier.matcher.set().clone()));
        let set = set.map_err(|error| error.to_string())?;
        let supplies = supplies(&set);
        let matcher = match earlier.filter(|earlier| earlier.supplies == supplies) {
            Some(earlier) => earlier.matcher.clone(),
            None => Arc::new(Matcher::new(set.clone(), Binding::to(set.terms(), &supplies))),
        };
        Ok(Page { body, supplies, matcher })
    }
}

#[inline]
fn matcher(page: &Result<Page, String>) -> Result<&Matcher, &str> {
    page.as_ref().map(|page| &*page.matcher).map_err(String::as_str)
}

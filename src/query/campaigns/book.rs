//! Every account's campaigns: how they are stored, and their rosters for one view.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;

use super::changes::{Changes, Stored};
use super::page::Page;
use super::roster::{Overlay, Roster};
use super::set::{Campaign, CampaignError, CampaignSet, read_campaigns};
use crate::model::{Day, is_events_feed};
use crate::query::Directory;
use crate::query::binding::Supply;
use crate::settings::Settings;
use crate::store::{OptOuts, Store, StoreError};

/// An account's main list and the changes to it are two layers of the store. A layer's name is one of these prefixes,
/// followed by the account.
const MAIN_PREFIX: &str = "campaigns/";
const CHANGES_PREFIX: &str = "campaign-changes/";

/// Clones share their rosters.
#[derive(Clone, Default)]
pub struct Book {
    /// An error says why an account's campaigns are damaged.
    rosters: RedBlackTreeMapSync<String, Result<Roster, String>>,
    /// The day on which every roster was last bound.
    day: Day,
}

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(transparent)]
    Refused(#[from] CampaignError),
    #[error("{0}")]
    Damaged(String),
    #[error(transparent)]
    Unsaved(#[from] StoreError),
}

impl Book {
    /// The book for a directory in which anything may have changed.
    pub fn with_all(self, directory: &Directory, settings: &Settings, today: Day) -> Book {
        let accounts = directory.view.layers.keys().filter_map(|name| name.strip_prefix(MAIN_PREFIX));
        Book { day: today, ..self.with_changes(directory, settings, today, accounts, []) }
    }

    /// The account whose campaigns a layer of the store holds.
    pub fn account_of(layer: &str) -> Option<&str> {
        layer.strip_prefix(MAIN_PREFIX).or(layer.strip_prefix(CHANGES_PREFIX))
    }

    /// The day that the book was made for. On any other, it must be made again with [`Book::with_all`].
    pub fn day(&self) -> Day {
        self.day
    }

    /// Whether it must be made again because a segment or an id type may have lost its last listener to an opt-out.
    pub fn is_undermined(&self, opt_outs: &OptOuts) -> bool {
        let pages = self.rosters.values().flatten().flat_map(Roster::pages);
        pages.flat_map(|page| &page.supplies).any(|supply| supply.is_undermined(opt_outs))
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
        let resupplied = BTreeSet::from_iter(accounts);
        let edited = BTreeSet::from_iter(layers.into_iter().filter_map(|layer| Book::account_of(layer)));
        for &account in resupplied.union(&edited) {
            let supplies =
                |set: &CampaignSet| Supply::of(set.terms(), &set.excluded, directory.account(account), settings, today);
            let kept = |page: &Arc<Page>| match resupplied.contains(account) {
                true => page.with_supplies(supplies(page.set())),
                false => page.clone(),
            };
            let damaged = |why| format!("the account's campaigns are damaged, so set them again: {why}");
            if let Some(roster) = self.read(directory, account, kept, supplies).map_err(damaged).transpose() {
                self.rosters.insert_mut(account.to_owned(), roster);
            } else {
                self.rosters.remove_mut(account);
            }
        }
        self
    }

    /// Binds again the campaigns that name any of these events feeds. It scans no table, so writes can wait for it.
    pub fn take_events(&mut self, directory: &Directory, settings: &Settings, feeds: &[String]) {
        for account in BTreeSet::from_iter(feeds.iter().flat_map(|feed| settings.viewers(feed))) {
            let Some(Ok(earlier)) = self.rosters.get(account) else { continue };
            let roster = earlier.map(|page| {
                let (terms, excluded) = (page.set().terms(), &page.set().excluded);
                if feeds.iter().all(|feed| terms.feed_place(feed).is_none()) {
                    return page.clone();
                }
                let kept =
                    |place: usize| (!is_events_feed(&terms.feeds()[place])).then(|| page.supplies[place].clone());
                let supplies = Supply::of_some(terms, excluded, directory.account(account), settings, self.day, kept);
                page.with_supplies(supplies)
            });
            self.rosters.insert_mut(account.to_owned(), Ok(roster));
        }
    }

    /// Replaces an account's campaigns durably.
    pub fn save(store: &Store, account: &str, campaigns: &[Campaign]) -> Result<(), StoreError> {
        let body = serde_json::to_vec(campaigns).expect("campaigns are plain text");
        let main = (format!("{MAIN_PREFIX}{account}"), (!campaigns.is_empty()).then_some(&body[..]));
        store.set_layers(&[main, (format!("{CHANGES_PREFIX}{account}"), None)])
    }

    /// Durably puts some campaigns that have been checked, and deletes others. The book must be of the store's newest
    /// view, and nobody else may change the account's campaigns meanwhile.
    pub fn edit(
        &self,
        store: &Store,
        account: &str,
        put: Vec<Campaign>,
        delete: &BTreeSet<String>,
    ) -> Result<(), EditError> {
        let Some(Roster { main, changed }) = self.roster(account).map_err(|why| EditError::Damaged(why.into()))? else {
            return Ok(Book::save(store, account, &put)?);
        };
        let changes = changed.as_ref().map(|(_, overlay)| overlay.changes.clone()).unwrap_or_default();
        match changes.edited(main.set(), main.body.len(), put, delete)? {
            Stored::Changes(body) => store.set_layers(&[(format!("{CHANGES_PREFIX}{account}"), Some(&body))])?,
            Stored::Whole(campaigns) => Book::save(store, account, &campaigns)?,
        }
        Ok(())
    }

    /// `None` if the account has no campaigns, and an error if they are damaged.
    #[inline]
    pub fn roster(&self, account: &str) -> Result<Option<&Roster>, &str> {
        self.rosters.get(account).map(|roster| roster.as_ref().map_err(String::as_str)).transpose()
    }

    /// Each account that has campaigns, by name, with their roster or why they are damaged.
    pub fn accounts(&self) -> impl Iterator<Item = (&str, Result<&Roster, &str>)> {
        self.rosters.iter().map(|(account, roster)| (account.as_str(), roster.as_ref().map_err(String::as_str)))
    }

    /// Reads an account's layers. A page whose layer has not changed goes through `kept`, and is not compiled again.
    fn read(
        &self,
        directory: &Directory,
        account: &str,
        kept: impl Fn(&Arc<Page>) -> Arc<Page>,
        supplies: impl Fn(&CampaignSet) -> Vec<Supply>,
    ) -> Result<Option<Roster>, Box<dyn Error>> {
        let body = |prefix| {
            directory.view.layers.get(&format!("{prefix}{account}")).map(|layer| layer.body.clone()).transpose()
        };
        let Some(main_body) = body(MAIN_PREFIX)? else { return Ok(None) };
        let earlier = self.roster(account).ok().flatten().filter(|earlier| earlier.main.is_of(&main_body));
        let main = match earlier {
            Some(earlier) => kept(&earlier.main),
            None => Page::new(&main_body, read_campaigns(&*main_body)?, &supplies)?,
        };
        let changed = match (body(CHANGES_PREFIX)?, earlier.and_then(|earlier| earlier.changed.as_ref())) {
            (None, _) => None,
            (Some(body), Some((page, overlay))) if page.is_of(&body) => Some((kept(page), overlay.clone())),
            (Some(body), _) => {
                let changes: Changes = serde_json::from_slice(&body)?;
                Some((Page::new(&body, changes.put.clone(), &supplies)?, Overlay::new(changes, &main)))
            }
        };
        Ok(Some(Roster { main, changed }))
    }
}

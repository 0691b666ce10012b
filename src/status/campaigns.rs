//! How many campaigns each account has, and which of them are paused.

use serde::{Deserialize, Serialize};

use super::search::Search;
use crate::model::Day;
use crate::query::campaigns::{Book, Campaign};

#[derive(Debug, Serialize, Deserialize)]
pub struct AccountCampaigns {
    pub account: String,
    pub campaigns: u64,
    pub paused: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PausedCampaign {
    pub account: String,
    pub id: String,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunningCampaign {
    pub account: String,
    pub id: String,
    pub target: String,
}

/// The accounts whose campaigns can be read, those with the most paused first.
pub(super) fn by_account(book: &Book, today: Day) -> Vec<AccountCampaigns> {
    let counts = book.accounts().filter_map(|(account, roster)| {
        let roster = roster.ok()?;
        let (campaigns, paused) = (roster.count() as u64, roster.all_paused(today).count() as u64);
        Some(AccountCampaigns { account: account.to_owned(), campaigns, paused })
    });
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by_key(|account| std::cmp::Reverse(account.paused));
    counts
}

pub(super) fn paused(book: &Book, today: Day, search: &Search) -> impl Iterator<Item = PausedCampaign> {
    let all = book.accounts().flat_map(move |(account, roster)| {
        let paused = roster.into_iter().flat_map(move |roster| roster.all_paused(today));
        paused.map(|(campaign, reason)| PausedCampaign { account: account.to_owned(), id: campaign.id.clone(), reason })
    });
    all.filter(|paused| search.finds(&[&paused.account, &paused.id, &paused.reason, "paused"]))
}

/// The campaigns that are not paused and that the search finds. At least one word must be found in a campaign's id and
/// not in its account's name, so neither an empty search nor an account's name lists them all.
pub(super) fn running(book: &Book, today: Day, search: &Search) -> impl Iterator<Item = RunningCampaign> {
    book.accounts().filter(|(account, _)| !search.finds(&[account])).flat_map(move |(account, roster)| {
        let all = roster.into_iter().flat_map(|roster| roster.all());
        let found =
            all.filter(move |one| search.finds(&[account, &one.campaign().id]) && one.why_paused(today).is_none());
        found.map(|one| {
            let Campaign { id, target, .. } = one.campaign().clone();
            RunningCampaign { account: account.to_owned(), id, target }
        })
    })
}

pub(super) fn errors(book: &Book) -> impl Iterator<Item = String> {
    book.accounts().filter_map(|(account, roster)| Some(format!("{account}: {}", roster.err()?)))
}

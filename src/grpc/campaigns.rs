//! The operators' calls that replace, change and list an account's campaigns. All of them block.

use std::collections::BTreeSet;

use tonic::Status;

use super::proto::{self, *};
use crate::answer::Unanswered;
use crate::ingest::Config;
use crate::model::Day;
use crate::node::Node;
use crate::query::campaigns::{Book, Campaign, CampaignSet, EditError, Listed, MAX_CAMPAIGNS, Roster};
use crate::store::Store;

/// With more, the answer to a set that was saved could be too large for its caller to take.
const HINDERED_SHOWN: usize = 20;
/// The audit names this many of a call's campaigns.
const NAMED_IN_AUDIT: usize = 10;

/// An account's campaigns after a change.
struct Changed {
    roster: Option<Roster>,
    count: u32,
    version: u64,
}

pub fn set(
    node: &Node,
    SetCampaignsRequest { account, campaigns, .. }: SetCampaignsRequest,
) -> Result<SetCampaignsResponse, Status> {
    let save =
        |store: &Store, config: &Config| Ok(Book::save(store, &account, &checked(campaigns, &account, config)?)?);
    let Changed { roster, count, version } = change(node, &account, save)?;
    Ok(SetCampaignsResponse { count, version, ..hindered(roster.iter().flat_map(Roster::all), node.clock.today()) })
}

pub fn put(
    node: &Node,
    PutCampaignsRequest { account, campaigns, .. }: PutCampaignsRequest,
) -> Result<PutCampaignsResponse, Status> {
    let ids = Vec::from_iter(campaigns.iter().map(|campaign| campaign.id.clone()));
    let Changed { roster, count, version } = change(node, &account, |store, config| {
        let book = node.serving().campaigns.clone();
        book.edit(store, &account, checked(campaigns, &account, config)?, &BTreeSet::new())
    })?;
    let SetCampaignsResponse { paused, hindered, first_hindered, .. } =
        hindered(ids.iter().filter_map(|id| roster.as_ref()?.get(id)), node.clock.today());
    Ok(PutCampaignsResponse { count, version, paused, hindered, first_hindered })
}

pub fn delete(
    node: &Node,
    DeleteCampaignsRequest { account, ids, .. }: DeleteCampaignsRequest,
) -> Result<DeleteCampaignsResponse, Status> {
    if ids.len() > MAX_CAMPAIGNS {
        return Err(Status::invalid_argument(format!("this call takes at most {MAX_CAMPAIGNS} ids")));
    }
    let (ids, mut unknown_ids) = (BTreeSet::from_iter(ids), vec![]);
    let Changed { count, version, .. } = change(node, &account, |store, _| {
        let book = node.serving().campaigns.clone();
        let roster = book.roster(&account).ok().flatten();
        unknown_ids.extend(ids.iter().filter(|id| roster.is_none_or(|roster| roster.get(id).is_none())).cloned());
        if roster.is_some() && unknown_ids.len() == ids.len() {
            Ok(())
        } else {
            book.edit(store, &account, vec![], &ids)
        }
    })?;
    let deleted = (ids.len() - unknown_ids.len()) as u32;
    Ok(DeleteCampaignsResponse { count, version, deleted, unknown_ids })
}

pub fn list(node: &Node, account: &str) -> Result<ListCampaignsResponse, Status> {
    let (serving, today) = (node.serving().clone(), node.clock.today());
    if !serving.accounts.has(account) {
        return Err(Unanswered::OtherReplicas.into());
    }
    let roster = serving.campaigns.roster(account).map_err(Status::data_loss)?;
    let campaigns = roster.into_iter().flat_map(Roster::all).map(|listed| state(listed, today)).collect();
    Ok(ListCampaignsResponse { campaigns, version: serving.version })
}

/// What the audit says that a call has changed.
pub fn named<'a>(account: &str, ids: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = ids.len().saturating_sub(NAMED_IN_AUDIT);
    let named = Vec::from_iter(ids.take(NAMED_IN_AUDIT).map(String::as_str)).join(", ");
    match more {
        0 if named.is_empty() => format!("account {account}: none"),
        0 => format!("account {account}: {named}"),
        _ => format!("account {account}: {named} and {more} more"),
    }
}

/// Makes a change to campaigns, while no other is made, and returns once it is published.
fn change(
    node: &Node,
    account: &str,
    work: impl FnOnce(&Store, &Config) -> Result<(), EditError>,
) -> Result<Changed, Status> {
    if account.is_empty() {
        return Err(Status::invalid_argument("the account is missing"));
    }
    node.change(|loader, config| {
        let _editing = node.editing_campaigns.lock();
        work(loader.store(), config).map_err(|error| match error {
            EditError::Refused(why) => Status::invalid_argument(why.to_string()),
            EditError::Damaged(why) => Status::data_loss(why),
            EditError::Unsaved(why) => Status::unavailable(why.to_string()),
        })
    })?;
    let serving = node.serving().clone();
    let roster = serving.campaigns.roster(account).map_err(Status::data_loss)?;
    Ok(Changed { roster: roster.cloned(), count: roster.map_or(0, Roster::count) as u32, version: serving.version })
}

fn checked(campaigns: Vec<proto::Campaign>, account: &str, config: &Config) -> Result<Vec<Campaign>, EditError> {
    let campaigns = campaigns.into_iter().map(Campaign::from).collect();
    Ok(CampaignSet::compile(campaigns, |feed| config.settings.sees(account, feed))?.into_campaigns())
}

/// The part of an answer that tells which of these campaigns are paused, or name an unavailable segment.
fn hindered<'a>(campaigns: impl Iterator<Item = Listed<'a>>, today: Day) -> SetCampaignsResponse {
    let mut answer = SetCampaignsResponse::default();
    let states = campaigns.map(|listed| state(listed, today));
    for state in states.filter(|state| !state.unavailable_segments.is_empty() || !state.paused.is_empty()) {
        answer.hindered += 1;
        answer.paused += u32::from(!state.paused.is_empty());
        if answer.first_hindered.len() < HINDERED_SHOWN {
            answer.first_hindered.push(state);
        }
    }
    answer
}

fn state(listed: Listed, today: Day) -> CampaignState {
    let Campaign { id, target, match_anonymous } = listed.campaign().clone();
    let (paused, unavailable_segments) = (listed.why_paused(today).unwrap_or_default(), listed.unavailable(today));
    CampaignState { id, target, match_anonymous, paused, unavailable_segments }
}

impl From<proto::Campaign> for Campaign {
    fn from(proto::Campaign { id, target, match_anonymous }: proto::Campaign) -> Campaign {
        Campaign { id, target, match_anonymous }
    }
}

impl From<Campaign> for proto::Campaign {
    fn from(Campaign { id, target, match_anonymous }: Campaign) -> proto::Campaign {
        proto::Campaign { id, target, match_anonymous }
    }
}

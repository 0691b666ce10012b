//! Campaigns as users write them, and the checked and indexed set that they become.

use std::collections::BTreeSet;
use std::io::{self, Read};

use ahash::AHashSet;
use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::model::{decoded, is_text};
use crate::query::expression::{Expression, SyntaxError, TermNo, Terms};

pub const MAX_CAMPAIGNS: usize = 100_000;
const MAX_ID_BYTES: usize = 256;

/// A campaign as a user writes it.
///
/// Other fields are refused: one such as `"exclude"` or `"paused"` must not be ignored in silence.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a campaign with an id and a target")]
pub struct Campaign {
    pub id: String,
    pub target: String,
    /// It may also match a listener who is restricted or has no usable id, if its target holds with no segments.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub match_anonymous: bool,
}

/// One account's campaigns, compiled. It knows nothing of the store.
#[derive(Debug)]
pub struct CampaignSet {
    campaigns: Vec<Campaign>,
    /// The places in `campaigns`, sorted by id.
    by_id: Vec<u32>,
    pub(super) targets: Vec<Expression>,
    pub(super) index: Index,
    /// The terms that are under a NOT in some target.
    pub(super) excluded: BTreeSet<TermNo>,
    terms: Terms,
}

#[derive(Debug, thiserror::Error)]
pub enum CampaignError {
    #[error(r#"{}; expected JSON like [{{"id": "c1", "target": "FEED:SEGMENT_ID"}}]"#, .0.to_string().escape_debug())]
    Json(serde_json::Error),
    #[error(transparent)]
    Read(io::Error),
    #[error("there are {0} campaigns, and an account may have {MAX_CAMPAIGNS}")]
    TooMany(usize),
    #[error("an account's campaigns may take at most 64 MiB")]
    TooLarge,
    #[error(
        "campaign number {0}: an id is text of 1 to {MAX_ID_BYTES} bytes, with no tab, line break or other control"
    )]
    BadId(usize),
    #[error("campaign {0:?}: the id is used more than once")]
    RepeatedId(String),
    #[error("campaign {0:?}: {1}")]
    Syntax(String, SyntaxError),
    #[error("campaign {id:?}: {feed:?} is not a feed that the account sees")]
    Feed { id: String, feed: String },
}

/// Reads a campaigns file: UTF-8, or UTF-16 with a byte order mark.
pub fn read_campaigns(file: impl Read) -> Result<Vec<Campaign>, CampaignError> {
    let mut json = vec![];
    decoded(file).read_to_end(&mut json).map_err(CampaignError::Read)?;
    if !json.trim_ascii_start().starts_with(b"{") {
        return serde_json::from_slice(&json).map_err(CampaignError::Json);
    }
    let ListOutput { campaigns } = serde_json::from_slice(&json).map_err(CampaignError::Json)?;
    let plain = |Shown { id, target, match_anonymous, .. }| Campaign { id, target, match_anonymous };
    Ok(campaigns.into_iter().map(plain).collect())
}

/// What `campaigns list --json` prints, which may be edited and set again.
#[derive(Deserialize)]
struct ListOutput {
    campaigns: Vec<Shown>,
}

/// One campaign in a [`ListOutput`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shown {
    id: String,
    target: String,
    #[serde(default)]
    match_anonymous: bool,
    /// This field and the next only report the campaign's state, and are ignored. They are typed all the same, so that
    /// `"paused": true` is refused and nobody takes it for a way to pause a campaign.
    #[serde(default, rename = "paused")]
    _paused: String,
    #[serde(default, rename = "unavailable_segments")]
    _unavailable_segments: Vec<String>,
}

impl CampaignSet {
    /// Refuses the whole set for its first faulty campaign. `may_see` is asked once about each feed.
    pub fn compile(campaigns: Vec<Campaign>, may_see: impl Fn(&str) -> bool) -> Result<CampaignSet, CampaignError> {
        if campaigns.len() > MAX_CAMPAIGNS {
            return Err(CampaignError::TooMany(campaigns.len()));
        }
        let mut ids = AHashSet::with_capacity(campaigns.len());
        let mut targets = Vec::with_capacity(campaigns.len());
        let mut terms = Terms::default();
        for (number, Campaign { id, target, .. }) in (1..).zip(&campaigns) {
            if !(1..=MAX_ID_BYTES).contains(&id.len()) || !is_text(id.as_bytes()) {
                return Err(CampaignError::BadId(number));
            }
            if !ids.insert(id) {
                return Err(CampaignError::RepeatedId(id.clone()));
            }
            let checked = terms.feeds().len();
            let target = Expression::parse(target, &mut terms);
            targets.push(target.map_err(|error| CampaignError::Syntax(id.clone(), error))?);
            if let Some(feed) = terms.feeds()[checked..].iter().find(|feed| !may_see(feed)) {
                return Err(CampaignError::Feed { id: id.clone(), feed: feed.to_string() });
            }
        }
        let index = Index::new(&targets, &terms);
        let excluded = targets.iter().flat_map(|target| target.tree().negated()).collect();
        let mut by_id = Vec::from_iter(0..campaigns.len() as u32);
        by_id.sort_unstable_by_key(|place| &campaigns[*place as usize].id);
        Ok(CampaignSet { campaigns, by_id, targets, index, excluded, terms })
    }

    /// In the order that they were given.
    #[inline]
    pub fn campaigns(&self) -> &[Campaign] {
        &self.campaigns
    }

    pub fn into_campaigns(self) -> Vec<Campaign> {
        self.campaigns
    }

    /// The index in [`CampaignSet::campaigns`] of the campaign with this id.
    pub fn place(&self, id: &str) -> Option<usize> {
        let found = self.by_id.binary_search_by_key(&id, |place| &self.campaigns[*place as usize].id);
        Some(self.by_id[found.ok()?] as usize)
    }

    #[inline]
    pub fn terms(&self) -> &Terms {
        &self.terms
    }
}

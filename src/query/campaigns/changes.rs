//! Changes to some of an account's campaigns. They are stored and compiled apart from its main list, so that one costs
//! little however long that is. Once they have grown, the main list is rewritten with them.

use std::collections::{BTreeMap, BTreeSet};

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::set::{Campaign, CampaignError, CampaignSet, MAX_CAMPAIGNS};

/// The most that an account's ids and targets may take.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// Sets when the main list is rewritten. Every edit writes all the changes, so long changes make edits dear, and short
/// ones make rewrites frequent. The total is least when the changes grow to about the square root of the main list's
/// size, with both measured in units of this many bytes.
const REWRITE_UNIT_BYTES: usize = 512;

/// What has been put and deleted since the main list was written. It is stored as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Changes {
    /// In the order of their places. Each replaces the main list's campaign of the same id. If there is none, or it has
    /// been deleted, the campaign comes after the main list.
    pub put: Vec<Campaign>,
    /// The ids of the main list's campaigns that have been deleted.
    pub deleted: BTreeSet<String>,
}

/// What is to be stored for an account.
pub(super) enum Stored {
    /// The changes as JSON. The main list stays as it is.
    Changes(Vec<u8>),
    /// A new main list, which takes the place of the old one and its changes.
    Whole(Vec<Campaign>),
}

impl Changes {
    /// Where each of `put` stands among all the campaigns. New ones come after the main list.
    pub fn places(&self, main: &CampaignSet) -> Vec<usize> {
        let mut next_new = main.campaigns().len();
        let mut places = Vec::with_capacity(self.put.len());
        for campaign in &self.put {
            match main.place(&campaign.id) {
                Some(place) if !self.deleted.contains(&campaign.id) => places.push(place),
                _ => {
                    places.push(next_new);
                    next_new += 1;
                }
            }
        }
        places
    }

    /// Deletes these ids, puts these campaigns, and says what to store. `main_bytes` is the main list's stored size.
    pub fn edited(
        mut self,
        main: &CampaignSet,
        main_bytes: usize,
        put: Vec<Campaign>,
        delete: &BTreeSet<String>,
    ) -> Result<Stored, CampaignError> {
        self.put.retain(|campaign| !delete.contains(&campaign.id));
        self.deleted.extend(delete.iter().filter(|id| main.place(id).is_some()).cloned());
        let known: AHashMap<String, usize> = self.put.iter().map(|campaign| campaign.id.clone()).zip(0..).collect();
        for campaign in put {
            match known.get(&campaign.id) {
                Some(&at) => self.put[at] = campaign,
                None => self.put.push(campaign),
            }
        }
        let mut by_place: BTreeMap<usize, Campaign> = self.places(main).into_iter().zip(self.put).collect();
        let count = main.campaigns().len() - self.deleted.len() + by_place.range(main.campaigns().len()..).count();
        if count > MAX_CAMPAIGNS {
            return Err(CampaignError::TooMany(count));
        }
        self.put = by_place.values().cloned().collect();
        let body = serde_json::to_vec(&self).expect("campaigns are plain text");
        if body.len().pow(2) <= REWRITE_UNIT_BYTES * main_bytes && count > 0 {
            return Ok(Stored::Changes(body));
        }
        let mut all = Vec::with_capacity(count);
        for (place, campaign) in main.campaigns().iter().enumerate() {
            if !self.deleted.contains(&campaign.id) {
                all.push(by_place.remove(&place).unwrap_or_else(|| campaign.clone()));
            }
        }
        all.extend(by_place.into_values());
        let text_bytes: usize = all.iter().map(|campaign| campaign.id.len() + campaign.target.len()).sum();
        if text_bytes > MAX_TEXT_BYTES {
            return Err(CampaignError::TooLarge);
        }
        Ok(Stored::Whole(all))
    }
}

//! Changes to some of an account's campaigns. They are stored and compiled apart from its main list, so that one costs
//! little however long that is. Once they have grown, they are folded into it.

use std::collections::{BTreeMap, BTreeSet};

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::set::{Campaign, CampaignError, CampaignSet, MAX_CAMPAIGNS};

/// The most that an account's ids and targets may take.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// Each change rewrites all the changes, and each fold the whole list. Their sum is least when changes are folded at
/// about the square root of the list's size, counted in campaigns of this many bytes.
const FOLD_UNIT_BYTES: usize = 512;

/// As they are stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Changes {
    /// In the order of their places. One takes the place of the main list's campaign of its id, unless that is deleted.
    pub put: Vec<Campaign>,
    /// Ids in the main list.
    pub deleted: BTreeSet<String>,
}

/// What is to be stored for an account.
pub(super) enum Stored {
    Changes(Vec<u8>),
    Whole(Vec<Campaign>),
}

impl Changes {
    /// Where each of `put` stands among all the campaigns. New ones come after the main list.
    pub fn places(&self, main: &CampaignSet) -> Vec<usize> {
        let mut ends = main.campaigns().len()..;
        let place = |campaign: &Campaign| main.place(&campaign.id).filter(|_| !self.deleted.contains(&campaign.id));
        self.put.iter().filter_map(|campaign| place(campaign).or_else(|| ends.next())).collect()
    }

    /// With these campaigns put, and these ids deleted. `main_bytes` is the size of the main list as it is stored.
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
        if body.len().pow(2) <= FOLD_UNIT_BYTES * main_bytes && count > 0 {
            return Ok(Stored::Changes(body));
        }
        let kept = (0..).zip(main.campaigns()).filter(|(_, campaign)| !self.deleted.contains(&campaign.id));
        let mut all =
            Vec::from_iter(kept.map(|(place, campaign)| by_place.remove(&place).unwrap_or_else(|| campaign.clone())));
        all.extend(by_place.into_values());
        match all.iter().map(|campaign| campaign.id.len() + campaign.target.len()).sum() {
            ..=MAX_TEXT_BYTES => Ok(Stored::Whole(all)),
            _ => Err(CampaignError::TooLarge),
        }
    }
}

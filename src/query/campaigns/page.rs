//! One stored list of campaigns, compiled and bound to a view.

use std::sync::Arc;

use bytes::Bytes;

use super::matcher::Matcher;
use super::set::{Campaign, CampaignError, CampaignSet};
use crate::query::binding::{Binding, Supply};

/// A matcher, with what it was made from.
pub(super) struct Page {
    /// The bytes of the layer that the campaigns were read from.
    pub body: Bytes,
    pub supplies: Vec<Supply>,
    pub matcher: Arc<Matcher>,
}

impl Page {
    pub fn new(
        body: &Bytes,
        campaigns: Vec<Campaign>,
        supplies: impl Fn(&CampaignSet) -> Vec<Supply>,
    ) -> Result<Arc<Page>, CampaignError> {
        // Every feed is allowed here. If a contract has ended since the campaigns were set, its feed's segments become
        // unavailable, and the rest of the set must go on matching.
        let set = Arc::new(CampaignSet::compile(campaigns, |_| true)?);
        Ok(Page::bound(body, &set, supplies(&set)))
    }

    /// Whether it was made from this very buffer. Comparing addresses is enough, since it keeps its own buffer alive.
    pub fn is_of(&self, body: &Bytes) -> bool {
        std::ptr::eq(&*self.body, &**body)
    }

    pub fn set(&self) -> &CampaignSet {
        self.matcher.set()
    }

    /// The same campaigns with new supplies. The matcher is made again only if they differ from the old ones.
    pub fn with_supplies(&self, supplies: Vec<Supply>) -> Arc<Page> {
        match supplies == self.supplies {
            true => Arc::new(Page { body: self.body.clone(), supplies, matcher: self.matcher.clone() }),
            false => Page::bound(&self.body, self.matcher.set(), supplies),
        }
    }

    fn bound(body: &Bytes, set: &Arc<CampaignSet>, supplies: Vec<Supply>) -> Arc<Page> {
        let matcher = Arc::new(Matcher::new(set.clone(), Binding::to(set.terms(), &supplies)));
        Arc::new(Page { body: body.clone(), supplies, matcher })
    }
}

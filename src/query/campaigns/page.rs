//! One stored list of campaigns, compiled and bound to a view.

use std::sync::Arc;

use bytes::Bytes;

use super::matcher::Matcher;
use super::set::{Campaign, CampaignError, CampaignSet};
use crate::query::binding::{Binding, Supply};

/// A matcher, with what it was made from.
pub(super) struct Page {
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
        // A contract that has ended since pauses campaigns; it does not spoil the set.
        let set = Arc::new(CampaignSet::compile(campaigns, |_| true)?);
        Ok(Page::bound(body, &set, supplies(&set)))
    }

    pub fn is_of(&self, body: &Bytes) -> bool {
        std::ptr::eq(&*self.body, &**body)
    }

    pub fn set(&self) -> &CampaignSet {
        self.matcher.set()
    }

    /// It is bound again only if the supplies differ.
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

//! All that the store has on a listener, for a person who asks why an answer is what it is.

use std::collections::BTreeMap;

use super::directory::Account;
use crate::model::{Day, Id, Segment};

pub struct Explained<'a> {
    pub feed: &'a str,
    pub segment_id: &'a str,
    pub record: Option<&'a Segment>,
    pub served_through: Day,
    pub hidden: Option<Hidden>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Hidden {
    #[error("expired")]
    Expired,
    #[error("inactive in the taxonomy")]
    Inactive,
    #[error("missing from the taxonomy")]
    Unknown,
}

impl Account<'_> {
    /// Each stored segment of a listener, by feed and id. One who has opted out has none.
    pub fn explain(&self, ids: &[Id], today: Day) -> Vec<Explained<'_>> {
        let mut explained = vec![];
        for feed in self.feeds.iter().filter(|_| !self.is_erased(ids)) {
            let mut newest = BTreeMap::new();
            for dataset in &feed.datasets {
                for found in
                    ids.iter().filter(|id| id.id_type.finds(&dataset.id_type)).filter_map(|id| dataset.find(id.key))
                {
                    found.for_each(|number, day| {
                        let known = newest.entry(feed.catalog.ids.id(number)).or_insert(day);
                        *known = day.max(*known);
                    });
                }
            }
            explained.extend(newest.into_iter().map(|(segment_id, day)| {
                let record = feed.catalog.taxonomy.get(segment_id);
                let hidden = match record {
                    _ if day < feed.cutoff(today) => Some(Hidden::Expired),
                    _ if feed.served.serves_id(segment_id) => None,
                    Some(_) => Some(Hidden::Inactive),
                    None => Some(Hidden::Unknown),
                };
                Explained {
                    feed: feed.name(),
                    segment_id,
                    record,
                    served_through: day.plus(feed.state.ttl_days),
                    hidden,
                }
            }));
        }
        explained
    }
}

//! All that the store has on a listener, for a person who asks why an answer is what it is.

use std::collections::BTreeMap;

use super::round::{Asked, Round};
use super::unanswered::Unanswered;
use crate::model::{Second, Segment};
use crate::settings::TokenHash;

pub struct Explanation<'a> {
    /// By feed and id. A listener who has opted out has none.
    pub segments: Vec<Explained<'a>>,
    pub is_erased: bool,
}

pub struct Explained<'a> {
    pub feed: &'a str,
    pub segment_id: &'a str,
    pub record: Option<&'a Segment>,
    pub cpm_micros: u64,
    /// It is served before this.
    pub expiry: Second,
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

impl<'a> Round<'a> {
    /// Names and prices are more than an anonymous lookup is given, so it checks the token again.
    pub fn explain(&mut self, token: Option<TokenHash>, asked: &Asked<'a>) -> Result<Explanation<'a>, Unanswered> {
        self.account_in_full(token, &asked.account().name)?;
        let (feeds, is_erased) = (&asked.account().holdings.feeds, self.lookups.is_erased(&asked.listener));
        let mut newest = BTreeMap::new();
        if !is_erased {
            self.lookups.for_each_stored(&asked.listener, |place, number, expiry| {
                let known = newest.entry((place, feeds[place].catalog.ids.id(number))).or_insert(expiry);
                *known = expiry.max(*known);
            });
        }
        let segments = newest.into_iter().map(|((place, segment_id), expiry)| {
            let feed = &feeds[place];
            let record = feed.catalog.taxonomy.get(segment_id);
            let hidden = match record {
                _ if expiry <= self.now => Some(Hidden::Expired),
                _ if feed.served.serves_id(segment_id) => None,
                Some(_) => Some(Hidden::Inactive),
                None => Some(Hidden::Unknown),
            };
            Explained {
                feed: feed.name(),
                segment_id,
                record,
                cpm_micros: feed.pricing.cpm_micros(record),
                expiry,
                hidden,
            }
        });
        Ok(Explanation { segments: segments.collect(), is_erased })
    }
}

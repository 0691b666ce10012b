//! One stored segment of a listener, as a person is shown it.

use crate::model::Second;
use crate::query::serves_id;
use crate::settings::Pricing;
use crate::store::Feed;

pub struct Explained {
    pub feed: String,
    pub segment_id: String,
    /// Empty if the taxonomy lacks it.
    pub name: String,
    pub cpm_micros: u64,
    /// The first second at which the segment is no longer served.
    pub expiry: Second,
    pub hidden: Option<Hidden>,
    /// The path of the last delivery that gave it, or empty if this server's history does not have that.
    pub delivery: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Hidden {
    #[error("expired")]
    Expired,
    #[error("inactive in the taxonomy")]
    Inactive,
    #[error("missing from the taxonomy")]
    Unknown,
    #[error("the listener has opted out")]
    Erased,
    #[error("no longer the listener's, and kept only as history")]
    Replaced,
    #[error("only its removal is kept")]
    Removed,
    #[error("its delivery is withdrawn")]
    Withdrawn,
}

impl Explained {
    /// The caller fills in `delivery`, which is left empty.
    pub(super) fn new(feed: &Feed, pricing: Pricing, segment_id: &str, expiry: Second, now: Second) -> Explained {
        let record = feed.catalog.taxonomy.get(segment_id);
        let hidden = match record {
            _ if expiry <= now => Some(Hidden::Expired),
            _ if serves_id(feed, segment_id) => None,
            Some(_) => Some(Hidden::Inactive),
            None => Some(Hidden::Unknown),
        };
        Explained {
            feed: feed.name().into(),
            segment_id: segment_id.into(),
            name: record.map(|record| record.name.clone()).unwrap_or_default(),
            cpm_micros: pricing.cpm_micros(record),
            expiry,
            hidden,
            delivery: String::new(),
        }
    }
}

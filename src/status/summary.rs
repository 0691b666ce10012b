//! The status's value, and what it says needs attention.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::campaigns::{AccountCampaigns, PausedCampaign};
use super::feeds::{Expiry, FeedStatus, Freshness};
use super::segments::SegmentStatus;
use crate::model::{Day, Delivery, DeliveryState, Environment};

/// `docs/monitoring.md` describes each field.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub summary: Summary,
    /// What the lists were narrowed to, if anything.
    pub search: String,
    pub feeds: Vec<FeedStatus>,
    pub deliveries: Vec<Delivery>,
    pub segments: Vec<SegmentStatus>,
    pub uncounted_feeds: usize,
    pub campaigns: Vec<AccountCampaigns>,
    pub paused_campaigns: Vec<PausedCampaign>,
    /// How many rows each list would have had beyond those that it has.
    pub omitted: Omitted,
}

/// What holds for the whole server, whatever is searched for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    /// The store's version.
    pub version: u64,
    pub release: String,
    pub environment: Environment,
    pub ready: bool,
    pub phase: String,
    pub now: Timestamp,
    pub today: Day,
    pub errors: Vec<String>,
    pub scanning: bool,
    pub last_scan: Option<Timestamp>,
    pub fleet: Option<Fleet>,
    pub listeners: u64,
    pub bytes: u64,
    pub opt_outs: u64,
    pub feed_counts: BTreeMap<Freshness, u64>,
    pub delivery_counts: BTreeMap<DeliveryState, u64>,
    pub campaign_count: u64,
    pub paused_campaign_count: u64,
    pub expiry: Vec<Expiry>,
}

/// A [`crate::replica::FleetStatus`] that can be read back. Its errors are among the summary's.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fleet {
    pub role: String,
    pub location: String,
    pub published_version: Option<u64>,
    pub lag_s: f64,
    #[serde(default)]
    pub opt_outs_confirmed: Option<Timestamp>,
    #[serde(default)]
    pub max_lag_s: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Omitted {
    pub errors: usize,
    pub feeds: usize,
    pub deliveries: usize,
    pub segments: usize,
    pub campaigns: usize,
    pub paused_campaigns: usize,
}

impl Status {
    /// The deliveries that are neither applied nor expired, up to `most` that are, and how many of either are then left out.
    pub fn split_deliveries(&self, most: usize) -> (&[Delivery], &[Delivery], usize) {
        let first_applied = self
            .deliveries
            .partition_point(|delivery| !matches!(delivery.state, DeliveryState::Applied | DeliveryState::Expired));
        let (unapplied, applied) = self.deliveries.split_at(first_applied);
        let (shown, rest) = applied.split_at(most.min(applied.len()));
        (unapplied, shown, rest.len() + self.omitted.deliveries)
    }
}

impl Summary {
    /// What someone should look at, each in a few words. It is empty if all is well.
    pub fn concerns(&self) -> Vec<String> {
        let phrase = |count: u64, kind: &str, one, many| {
            let words = format!("{} {kind} {}", indicatif::HumanCount(count), if count == 1 { one } else { many });
            (count > 0).then(|| words.to_lowercase())
        };
        let mut all = vec![phrase(self.errors.len() as u64, "current", "error", "errors")];
        let feeds = self.feed_counts.iter().filter(|(state, _)| **state != Freshness::Fresh);
        all.extend(feeds.map(|(state, count)| phrase(*count, state.name(), "feed", "feeds")));
        let deliveries = self.delivery_counts.iter().filter(|(state, _)| state.is_problem());
        all.extend(deliveries.map(|(state, count)| phrase(*count, state.name(), "delivery", "deliveries")));
        all.push(phrase(self.paused_campaign_count, "paused", "campaign", "campaigns"));
        all.into_iter().flatten().collect()
    }
}

impl std::fmt::Display for Fleet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let published = self.published_version.map_or("nothing".into(), |version| format!("version {version}"));
        write!(f, "A {} of {}, where {published} is published; lag {:.0} s", self.role, self.location, self.lag_s)
    }
}

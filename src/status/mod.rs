//! One value that describes the server. The status page, `segmentd status` and the metrics all show parts of it.

mod campaigns;
mod deliveries;
mod feeds;
mod memo;
mod monitor;
mod segments;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Day, Delivery, DeliveryState, Environment};
pub use campaigns::{AccountCampaigns, PausedCampaign};
pub use feeds::{Expiry, FeedStatus, Freshness};
pub use monitor::Monitor;
pub use segments::SegmentStatus;

/// The most that any list holds. Deliveries have this many for each state, so that no state crowds out another.
pub const MAX_LISTED: usize = 1_000;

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

/// A [`crate::replica::FleetStatus`] that can be read back. Its error is among the summary's.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fleet {
    pub role: String,
    pub location: String,
    pub published_version: Option<u64>,
    pub lag_s: f64,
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

/// Words that must all be found in a row, in any case.
struct Search(Vec<String>);

impl Status {
    /// The deliveries that are not applied, up to `most` that are, and how many of either are then left out.
    pub fn split_deliveries(&self, most: usize) -> (&[Delivery], &[Delivery], usize) {
        let first_applied = self.deliveries.partition_point(|delivery| delivery.state != DeliveryState::Applied);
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

impl Search {
    const MAX_WORDS: usize = 8;

    fn new(text: &str) -> Search {
        Search(text.split_whitespace().take(Search::MAX_WORDS).map(str::to_lowercase).collect())
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn finds(&self, fields: &[&str]) -> bool {
        self.is_empty() || {
            let row = fields.join("\n").to_lowercase();
            self.0.iter().all(|word| row.contains(word))
        }
    }
}

/// Shortens a list, and returns how many rows it lost.
fn cap<T>(list: &mut Vec<T>, most: usize) -> usize {
    list.drain(most.min(list.len())..).count()
}

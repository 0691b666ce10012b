//! The status's value, and what it says needs attention.

use std::collections::BTreeMap;

use indicatif::HumanBytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::campaigns::{AccountCampaigns, PausedCampaign, RunningCampaign};
use super::concern::{Concern, KINDS, phrase};
use super::feeds::{Expiry, FeedStatus, Freshness};
use super::segments::SegmentStatus;
use super::traffic::Traffic;
use crate::model::{Day, Delivery, DeliveryState, Environment, shell_word};
use crate::store::Residence;

/// How messages offer a command.
const FOR_ANY: &str = "run: segmentd ";
const FOR_LOADER: &str = "run on the loader: segmentd ";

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
    /// Only those that a search has found.
    #[serde(default)]
    pub running_campaigns: Vec<RunningCampaign>,
    #[serde(default)]
    pub traffic: Traffic,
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
    /// All that needs attention, with the count of each kind.
    #[serde(default)]
    pub concerns: Vec<Concern>,
    #[serde(default)]
    pub concern_counts: BTreeMap<String, u64>,
    pub errors: Vec<String>,
    pub scanning: bool,
    pub last_scan: Option<Timestamp>,
    pub fleet: Option<Fleet>,
    pub listeners: u64,
    pub bytes: u64,
    #[serde(default)]
    pub tables: Residence,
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
    #[serde(default)]
    pub loader_seen: Option<Timestamp>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Omitted {
    pub errors: usize,
    pub feeds: usize,
    pub deliveries: usize,
    pub segments: usize,
    pub campaigns: usize,
    pub paused_campaigns: usize,
    #[serde(default)]
    pub running_campaigns: usize,
}

impl Status {
    /// Makes each command that it offers ask `server`, unless only a loader would take it and this is a replica.
    pub fn aim_commands(&mut self, server: &str) {
        if !self.summary.is_of_replica() {
            let aimed = format!("run: SEGMENTD_SERVER={} segmentd ", shell_word(server));
            self.reword(|text| text.replace(FOR_LOADER, FOR_ANY).replace(FOR_ANY, &aimed));
        }
    }

    /// A replica refuses the commands that change anything, so it says where they go.
    pub(super) fn send_commands_to_loader(&mut self) {
        if self.summary.is_of_replica() {
            self.reword(|text| text.replace(FOR_ANY, FOR_LOADER));
        }
    }

    fn reword(&mut self, change: impl Fn(&str) -> String) {
        let of_concerns = self.summary.concerns.iter_mut().flat_map(|one| [&mut one.problem, &mut one.remedy]);
        let reasons = self.deliveries.iter_mut().map(|delivery| &mut delivery.reason);
        let paused = self.paused_campaigns.iter_mut().map(|paused| &mut paused.reason);
        of_concerns.chain(reasons).chain(paused).chain(&mut self.summary.errors).for_each(|text| *text = change(text));
    }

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
    fn is_of_replica(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.role == "replica")
    }

    /// How much of the tables is in memory, in words. It is `None` if there are none.
    pub fn residence(&self) -> Option<String> {
        let Residence { bytes, resident_bytes, locked_bytes } = self.tables;
        let [resident, locked] = [resident_bytes, locked_bytes].map(|part| (100 * part).checked_div(bytes));
        Some(format!(
            "Of {} of tables, {}% is in memory and {}% is locked there",
            HumanBytes(bytes),
            resident?,
            locked?
        ))
    }

    /// The concerns of each kind, in a few words. It is `None` if all is well.
    pub fn headline(&self) -> Option<String> {
        let mut counts = Vec::from_iter(self.concern_counts.iter().filter(|(_, count)| **count > 0));
        counts.sort_by_key(|(kind, _)| KINDS.iter().position(|known| known == kind));
        // An account's paused campaigns are one concern.
        let told = |(kind, count): (&String, &u64)| {
            phrase(kind, if kind == "campaign_paused" { self.paused_campaign_count } else { *count })
        };
        (!counts.is_empty()).then(|| Vec::from_iter(counts.into_iter().map(told)).join(", "))
    }

    /// Up to `most` of the concerns that no other list has, and how many more there are.
    pub fn further_concerns(&self, most: usize) -> (Vec<&Concern>, usize) {
        let mut further = self.concerns.iter().filter(|concern| !concern.is_told_elsewhere());
        (further.by_ref().take(most).collect(), further.count())
    }
}

impl std::fmt::Display for Fleet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let published = self.published_version.map_or("nothing".into(), |version| format!("version {version}"));
        write!(f, "A {} of {}, where {published} is published; lag {:.0} s", self.role, self.location, self.lag_s)
    }
}

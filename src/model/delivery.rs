//! A delivery's place in its partner's order, and the report on it that operators see.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::day::Day;
use super::tally::{Finding, Kind, Tally};

/// Deliveries take effect in this order, whatever order they arrive in.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Order {
    pub day: Day,
    /// A day's incremental files come after its full ones.
    pub incremental: bool,
    pub volume: u64,
    pub path: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum DeliveryState {
    Applied,
    #[default]
    Waiting,
    Held,
    Rejected,
    Withdrawn,
    Unrecognized,
    Expired,
}

/// What became of a delivery. `proto/segmentd.proto` describes each field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Delivery {
    pub path: String,
    pub feed: String,
    pub state: DeliveryState,
    pub reason: String,
    pub rows: u64,
    pub bad_rows: u64,
    pub listeners_added: u64,
    pub listeners_changed: u64,
    pub unknown_segments: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unknown_segment_ids: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub visits: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// The result of a scan, or of an operator's command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub deliveries: Vec<Delivery>,
    pub version: u64,
    /// What went wrong outside any one delivery.
    pub errors: Vec<String>,
}

impl DeliveryState {
    pub const ALL: [DeliveryState; 7] =
        [Self::Applied, Self::Waiting, Self::Held, Self::Rejected, Self::Withdrawn, Self::Unrecognized, Self::Expired];

    pub fn name(self) -> &'static str {
        ["APPLIED", "WAITING", "HELD", "REJECTED", "WITHDRAWN", "UNRECOGNIZED", "EXPIRED"][self as usize]
    }

    /// Whether someone has to act.
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Held | Self::Rejected | Self::Unrecognized)
    }
}

impl Delivery {
    /// The same report, with the rows and findings of `tally`.
    pub fn counted(self, tally: Tally) -> Delivery {
        Delivery { rows: tally.rows, bad_rows: tally.count(Kind::Bad), findings: tally.findings, ..self }
    }

    pub fn with(self, state: DeliveryState, reason: impl Into<String>) -> Delivery {
        Delivery { state, reason: reason.into(), ..self }
    }
}

impl Report {
    pub fn has_problem(&self) -> bool {
        !self.errors.is_empty() || self.deliveries.iter().any(|delivery| delivery.state.is_problem())
    }
}

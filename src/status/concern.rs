//! One thing that needs an operator's attention, and the kinds of such things.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Concern {
    /// One of [`KINDS`]. It is text, so that a command can show a kind that a later server adds.
    pub kind: String,
    /// The feed, delivery, account or location that it is about.
    pub subject: String,
    pub problem: String,
    pub remedy: String,
}

/// Every kind of concern, the most urgent first.
pub const KINDS: [&str; 15] = [
    "not_ready",
    "error",
    "loader_silent",
    "feed_damaged",
    "no_taxonomy",
    "campaign_paused",
    "feed_stale",
    "writers_quiet",
    "id_type_stale",
    "feed_empty",
    "delivery_held",
    "delivery_rejected",
    "delivery_unrecognized",
    "delivery_waiting",
    "place_abroad",
];

impl Concern {
    /// Whether the status's list of errors or of deliveries shows the same problem.
    pub fn is_told_elsewhere(&self) -> bool {
        self.kind == "error" || self.kind.starts_with("delivery_")
    }
}

/// A count of one kind, in a few words.
pub(super) fn phrase(kind: &str, count: u64) -> String {
    let (one, many) = match kind {
        "not_ready" => return "not ready".into(),
        "loader_silent" => return "a silent loader".into(),
        "place_abroad" => return "places outside the countries".into(),
        "error" => ("current error", "current errors"),
        "feed_damaged" => ("damaged feed", "damaged feeds"),
        "no_taxonomy" => ("feed with no taxonomy", "feeds with no taxonomy"),
        "campaign_paused" => ("paused campaign", "paused campaigns"),
        "feed_stale" => ("stale feed", "stale feeds"),
        "writers_quiet" => ("feed whose writers are quiet", "feeds whose writers are quiet"),
        "id_type_stale" => ("stale id type", "stale id types"),
        "feed_empty" => ("empty feed", "empty feeds"),
        "delivery_held" => ("held delivery", "held deliveries"),
        "delivery_rejected" => ("rejected delivery", "rejected deliveries"),
        "delivery_unrecognized" => ("unrecognized delivery", "unrecognized deliveries"),
        "delivery_waiting" => ("waiting delivery", "waiting deliveries"),
        other => (other, other),
    };
    format!("{} {}", indicatif::HumanCount(count), if count == 1 { one } else { many })
}

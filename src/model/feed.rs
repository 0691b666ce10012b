//! What a feed's name says: whose data it is, and who owns it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partner {
    Triton,
    LiveRamp,
    GroundTruth,
    /// The team itself.
    Own,
}

/// Which of Triton's two trees is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Environment {
    #[default]
    Prod,
    Preprod,
}

impl Partner {
    pub fn of(feed: &str) -> Option<Partner> {
        match feed.split_once('/')?.0 {
            "triton" => Some(Partner::Triton),
            "liveramp" => Some(Partner::LiveRamp),
            "groundtruth" => Some(Partner::GroundTruth),
            "own" => Some(Partner::Own),
            _ => None,
        }
    }
}

impl Environment {
    pub fn name(self) -> &'static str {
        match self {
            Environment::Prod => "prod",
            Environment::Preprod => "preprod",
        }
    }
}

/// What the name of every events feed starts with.
pub const EVENTS_PREFIX: &str = "events/";

/// Whether a feed is one that writers change, and no file does.
#[inline]
pub fn is_events_feed(feed: &str) -> bool {
    feed.starts_with(EVENTS_PREFIX)
}

/// The account that sees a feed unless its contracts say otherwise.
pub fn owner(feed: &str) -> &str {
    match (Partner::of(feed), feed.rsplit_once('/')) {
        (Some(Partner::Triton), Some((_, publisher))) => publisher,
        _ => feed,
    }
}

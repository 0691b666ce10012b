//! A feed's state file: what names its tables, runs, segment ids and taxonomy, and holds its ledger.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::disk::Stored;
use super::history::History;
use crate::model::{Delivery, DeliveryState, IdType};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedState {
    pub name: String,
    /// It has had a delivery applied, and has not been dropped since.
    pub exists: bool,
    /// What its tables were folded with.
    pub ttl_days: u16,
    pub segment_ids: Option<Stored>,
    pub taxonomy: History,
    pub datasets: BTreeMap<IdType, History>,
    /// By delivery path.
    pub ledger: BTreeMap<String, LedgerRow>,
    /// How many of the store's erasures its files are known to be free of. For the opt-outs: how many there have been.
    pub erasures: u64,
    /// For GroundTruth: the fingerprint of the places and rules that it is read with.
    pub rules: Option<String>,
    /// Something that an operator should do about the feed.
    pub notice: Option<String>,
}

/// What is known of one delivery path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LedgerRow {
    /// Which inbox it was last read from, counted from 0.
    pub inbox: usize,
    /// The identity of each of its files when they were last read.
    pub seen: Vec<String>,
    /// The content that is, or was until it was withdrawn, in the store.
    pub applied: Option<Reading>,
    /// Newer content that was not let in.
    pub refused: Option<Reading>,
    /// It is in a checkpoint, so it is final.
    pub folded: bool,
    /// An operator let the applied content in though it was suspect.
    pub released: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// The hash of its text. It is empty if that could not be read to the end.
    pub content: String,
    pub report: Delivery,
}

impl FeedState {
    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.datasets.values().chain([&self.taxonomy])
    }

    /// Every file that it names. One may come twice.
    pub fn files(&self) -> impl Iterator<Item = &Stored> {
        self.histories().flat_map(History::files).chain(&self.segment_ids)
    }

    /// The files that answers are made from. The others are history.
    pub fn served_files(&self) -> impl Iterator<Item = &Stored> {
        let tables =
            self.histories().flat_map(|history| history.table.iter().chain(history.pending().map(|run| &run.file)));
        tables.chain(&self.segment_ids)
    }
}

impl LedgerRow {
    /// The report on its newest content.
    pub fn report(&self) -> Option<&Delivery> {
        self.refused.as_ref().or(self.applied.as_ref()).map(|reading| &reading.report)
    }

    /// Whether an operator took it back, whatever has been refused since.
    pub fn is_withdrawn(&self) -> bool {
        self.applied.iter().chain(&self.refused).any(|reading| reading.report.state == DeliveryState::Withdrawn)
    }

    /// The content that lookups show now, if any.
    pub fn in_effect(&self) -> Option<&Reading> {
        self.applied.as_ref().filter(|reading| reading.report.state == DeliveryState::Applied)
    }
}

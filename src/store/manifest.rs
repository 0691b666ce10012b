//! The one small file that names the feeds and layers of the store. Replacing it commits a change to them.

use serde::{Deserialize, Serialize};

use super::envelope::Stored;
use super::index::Index;
use crate::model::{Day, Environment};

/// How many writers the manifest and the log each remember. A store that has been through more since it last published
/// no longer knows that it has grown from what is published, and adopts that.
pub(super) const WRITERS_KEPT: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Random, so that two stores are never mixed.
    pub store_id: String,
    pub environment: Environment,
    /// The version of the last change to a feed or a layer. The log's chunks take theirs from the same counter.
    pub version: u64,
    /// The version that the log had reached by then. Whoever serves this manifest must have that much of the log.
    pub log_version: u64,
    /// Every inbox has been listed and scanned once, so an empty answer is a true one.
    pub scanned: bool,
    /// How many daily folds have begun, and the date of the last.
    pub folds: u32,
    pub fold_day: Day,
    /// The last daily fold has yet to reach some feed.
    pub is_folding: bool,
    /// The last processes that have committed, the newest last, each with how many commits it made.
    pub writers: Vec<(String, u64)>,
    /// Each feed's state.
    pub feeds: Index,
    /// Each layer's file, which the store keeps without reading it.
    pub layers: Index,
}

impl Manifest {
    /// The same store before it had anything.
    pub fn blank(&self) -> Manifest {
        let Manifest { environment, fold_day, .. } = *self;
        Manifest { store_id: self.store_id.clone(), environment, fold_day, ..Manifest::default() }
    }

    /// Whether this is `earlier`, or has grown from it. Versions cannot tell, since a restored backup counts on from
    /// its own.
    pub fn descends_from(&self, earlier: &Manifest) -> bool {
        let has =
            |(writer, commits): &(String, u64)| self.writers.iter().any(|own| own.0 == *writer && own.1 >= *commits);
        self.store_id == earlier.store_id && earlier.writers.last().is_none_or(has)
    }

    pub(super) fn pages(&self) -> impl Iterator<Item = &Stored> {
        self.feeds.pages().chain(self.layers.pages())
    }

    /// Records one more commit by the process `writer`, for [`Manifest::descends_from`].
    pub(super) fn count_commit(&mut self, writer: &str) {
        match self.writers.last_mut() {
            Some((last, commits)) if last == writer => *commits += 1,
            _ => self.writers.push((writer.to_owned(), 1)),
        }
        self.writers.drain(..self.writers.len().saturating_sub(WRITERS_KEPT));
    }
}

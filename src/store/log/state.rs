//! The log at one moment, as readers hold it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::chunk::{Chunk, Place};
use crate::model::Key;
use crate::store::events::{Events, Record};
use crate::store::manifest::WRITERS_KEPT;
use crate::store::opt_outs::OptOuts;

/// How many commits a server may be behind and still count each chunk in its version. Past that it counts too few.
const PAIRS_KEPT: usize = 64;

#[derive(Clone, Default)]
pub struct LogState {
    pub opt_outs: OptOuts,
    pub events: Events,
    pub place: Place,
    pub(super) versions: Versions,
    pub(super) ancestry: Ancestry,
    pub(super) withheld: Option<Arc<Withheld>>,
}

/// A chunk of writes or an unerase that is in the log, and is not shown until it is published. Later chunks have only
/// opt-outs and entries of the audit.
pub(super) struct Withheld {
    pub chunk: Chunk,
    /// How the log stood before it.
    pub place: Place,
    pub versions: Versions,
}

/// Commits and chunks share one counter. For each commit that chunks have followed, this has a pair: the commit's
/// version, and that of the last such chunk. Both rise from one pair to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Versions(Vec<(u64, u64)>);

/// The earlier writers whose chunks a log has applied since its last jump, the newest last, each with the number that
/// it had reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Ancestry(Vec<(String, u64)>);

impl LogState {
    /// Whether the log has all that there was at a place, and another writer has gone on since.
    pub fn descends_from(&self, earlier: &Place) -> bool {
        self.ancestry.0.iter().any(|(writer, number)| *writer == earlier.writer && *number >= earlier.number)
    }

    /// The highest version up to which a server has everything, if it has this log and the commit of that version.
    pub fn version_with(&self, commit: u64) -> u64 {
        let pair = self.versions.0.iter().rfind(|(needed, _)| *needed <= commit);
        pair.map_or(commit, |(_, version)| commit.max(*version))
    }

    /// The same for answers, which lack any write that is not yet published.
    pub fn shown_version_with(&self, commit: u64) -> u64 {
        let version = self.version_with(commit);
        self.withheld.as_ref().map_or(version, |withheld| version.min(withheld.chunk.place.version - 1))
    }

    /// Whether a write waits to be published. The log takes no other until it is.
    pub fn withholds(&self) -> bool {
        self.withheld.is_some()
    }

    /// The highest version that it has had. It does not go back when the log moves to another chain.
    pub fn version(&self) -> u64 {
        self.versions.0.last().map_or(0, |(_, version)| *version)
    }

    /// Takes the chunks' opt-outs, and moves past them. Their other records go through [`LogState::apply_record`].
    pub(super) fn apply(&mut self, chunks: &[Chunk]) {
        self.opt_outs.add(chunks.iter().flat_map(Chunk::erased));
        for chunk in chunks {
            self.pass_to(&chunk.place.writer);
            self.move_to(chunk.place.clone());
        }
    }

    /// Notes that `writer` goes on from the present place, with all that the log has.
    pub(super) fn pass_to(&mut self, writer: &str) {
        if self.place.writer != writer && !self.place.writer.is_empty() {
            let writers = &mut self.ancestry.0;
            writers.push((self.place.writer.clone(), self.place.number));
            writers.drain(..writers.len().saturating_sub(WRITERS_KEPT));
        }
    }

    /// Applies a record for which the events feeds have been prepared.
    pub(super) fn apply_record(&mut self, record: &Record) {
        self.events.apply(record);
        for lift in record.lifts() {
            self.opt_outs.lifts.add(*lift);
        }
    }

    /// The marks that would opt these keys out, in order, without those that the log has.
    pub(super) fn new_marks(&self, keys: impl Iterator<Item = Key>) -> Vec<Key> {
        // An erase that comes after an unerase must outlast it, though that is not shown yet.
        let mut opt_outs = self.opt_outs.clone();
        for lift in self.withheld.iter().flat_map(|withheld| &withheld.chunk.events).flat_map(Record::lifts) {
            opt_outs.lifts.add(*lift);
        }
        let mut marks = Vec::from_iter(keys.filter_map(|key| opt_outs.mark_for(key)));
        marks.sort_unstable();
        marks.dedup();
        marks
    }

    pub(super) fn move_to(&mut self, place: Place) {
        let version = self.version().max(place.version);
        let pairs = &mut self.versions.0;
        pairs.retain(|(commit, _)| *commit < place.commit);
        pairs.push((place.commit, version));
        if pairs.len() > PAIRS_KEPT {
            // The oldest pair stays, so that the version of a server that is far behind does not go back.
            pairs.remove(PAIRS_KEPT / 2);
        }
        self.place = place;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_stops_at_the_first_commit_that_is_missing() {
        let mut log = LogState::default();
        for (version, commit) in [(4, 3), (5, 3), (8, 7)] {
            log.move_to(Place { version, commit, ..Place::default() });
        }
        assert_eq!([2, 3, 6, 7, 9].map(|commit| log.version_with(commit)), [2, 5, 6, 8, 9]);
    }
}

//! Snapshots of the log: when one is due, and how the chunks become tables while changes go on.

use std::time::{Duration, Instant};

use super::chunk::Base;
use super::file::{LogFile, Start};
use super::state::LogState;
use super::tail::Tail;
use super::writer::Log;
use crate::store::disk::Folder;
use crate::store::error::Result;
use crate::store::feed::Extent;
use crate::store::paths::{EVENTS, OPT_OUTS};
use crate::system;

/// A snapshot is due after this many chunks, since a new replica fetches each, or this many keys, since each chunk
/// copies the keys that are in no table.
const SNAPSHOT_CHUNKS: u64 = 256;
const SNAPSHOT_KEYS: u64 = 16 << 10;
/// A snapshot is due once a write has been in no table for this long. Writes come in very many chunks, so they go by
/// time and by memory, and not by `SNAPSHOT_CHUNKS`.
const WRITES_WAIT: Duration = Duration::from_secs(60);
/// Expiry alone calls for a snapshot at most this often.
const CLEANING_REST: Duration = Duration::from_secs(10);

impl Log {
    /// Takes a snapshot if much has come or expired since the last, or if the disk lacks some of the log.
    pub fn tidy(&self) -> Result<()> {
        let tail = self.tail.lock();
        let state = self.state();
        let has_waited = match tail.unwritten_since {
            Some(since) => since.elapsed() >= WRITES_WAIT,
            None => state.place.number >= tail.start.base.place.number + SNAPSHOT_CHUNKS && !state.withholds(),
        };
        let is_due = has_waited
            || !tail.is_saved()
            || tail.has_dropped
            || state.opt_outs.recent_count() >= SNAPSHOT_KEYS
            || (tail.unwritten_since.is_some() && self.unwritten_bytes(&tail) >= self.events_bytes / 4)
            || (tail.last_snapshot.elapsed() >= CLEANING_REST && state.events.needs_cleaning(&self.clock));
        drop((tail, state));
        if is_due { self.snapshot() } else { Ok(()) }
    }

    /// Merges the chunks into the tables, and trims the file. Changes go on while the tables are written.
    pub fn snapshot(&self) -> Result<()> {
        let _snapshotting = self.snapshotting.lock();
        self.snapshot_held()
    }

    /// If the writes that are in no table take this much memory, waits for a snapshot.
    pub(super) fn make_room(&self, most_bytes: u64) -> Result<()> {
        let is_full = || self.unwritten_bytes(&self.tail.lock()) >= most_bytes;
        if !is_full() {
            return Ok(());
        }
        let _snapshotting = self.snapshotting.lock();
        if is_full() { self.snapshot_held() } else { Ok(()) }
    }

    fn unwritten_bytes(&self, tail: &Tail) -> u64 {
        tail.write_bytes + self.state().events.map_bytes()
    }

    /// Takes a snapshot, unless it would change nothing. The caller holds `snapshotting`.
    fn snapshot_held(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        let mut earlier = LogState::clone(&self.state());
        // A withheld chunk is not in the maps yet, so the base must end before it.
        let (place, versions) = match &earlier.withheld {
            Some(withheld) => (withheld.place.clone(), withheld.versions.clone()),
            None => (earlier.place.clone(), earlier.versions.clone()),
        };
        let has_news = !tail.start.base.place.is(&place) || earlier.opt_outs.recent_count() > 0 || tail.has_dropped;
        if tail.is_saved() && !has_news && !earlier.events.needs_cleaning(&self.clock) {
            return Ok(());
        }
        earlier.events.freeze();
        self.show(&earlier, &tail);
        let unwritten_since = tail.unwritten_since.take();
        let has_dropped = std::mem::take(&mut tail.has_dropped);
        let may_use_reserve = tail.needs_snapshot || has_dropped;
        drop(tail);

        let start = Start { base: Base { place, ..Base::default() }, versions, ancestry: earlier.ancestry.clone() };
        let outcome = self.write_base(&earlier, start, may_use_reserve);
        let mut tail = self.tail.lock();
        tail.last_snapshot = Instant::now();
        if outcome.is_err() {
            tail.unwritten_since = unwritten_since.or(tail.unwritten_since);
            tail.has_dropped |= has_dropped;
        }
        drop(tail);
        // A failure's files would take the room that the next try needs.
        self.sweep_events();
        outcome
    }

    /// Writes the tables of `earlier`, and starts the log anew from them at `start`'s place.
    fn write_base(&self, earlier: &LogState, mut start: Start, may_use_reserve: bool) -> Result<()> {
        if Extent::of(&self.data) == Extent::Served && self.tail.lock().sent.is_none() {
            self.audit().forget_unfiled();
        }
        let (folder, events_folder) = (Folder::new(self.data.join(OPT_OUTS)), Folder::new(self.data.join(EVENTS)));
        let write = || {
            let write_events = || earlier.events.write(&events_folder, &earlier.opt_outs, &self.clock);
            let events =
                if earlier.events.feeds.is_empty() { write_events() } else { system::in_background(write_events) };
            let events = events?;
            let opt_outs = earlier.opt_outs.write(&folder)?;
            self.audit().file()?;
            Ok((events, opt_outs))
        };
        let (events, opt_outs) = if may_use_reserve { self.reserve.backing(write) } else { write() }?;
        start.base.tables = opt_outs.table_files().cloned().collect();
        start.base.lifts = opt_outs.lifts.file.clone();
        start.base.events = events.base.clone();
        folder.sync(start.base.opt_out_files())?;

        let mut tail = self.tail.lock();
        let reached = start.base.place.number;
        let later = || tail.chunks.iter().filter(|chunk| chunk.place.number > reached);
        let file = self.reserve.backing(|| LogFile::write(&self.data, &start, later()));
        // A write that failed may have replaced the file all the same. The file is then in doubt, and the new tables must
        // stay as well as the old.
        tail.file = None;
        tail.doubtful_files.extend(start.base.events.files().cloned());
        tail.file = Some(file?);
        tail.doubtful_files.clear();
        let kept_after = tail.sent.map_or(reached, |sent| sent.min(reached));
        let old_chunks = tail.let_go_through(kept_after);
        tail.start = start.clone();
        tail.needs_snapshot = false;
        let mut state = LogState::clone(&self.state());
        state.opt_outs.take_written(&earlier.opt_outs, opt_outs);
        state.events.take_written(events);
        self.show(&state, &tail);
        drop((tail, old_chunks));
        folder.sweep(start.base.opt_out_files());
        Ok(())
    }

    /// Removes the events feeds' files that no base names. It does nothing while some are being fetched.
    fn sweep_events(&self) {
        let Some(_fetching) = self.fetching.try_lock() else { return };
        let tail = self.tail.lock();
        // After a jump that could not be saved, the disk's base and the one in memory both count.
        let in_memory = self.state().events.files();
        let keep = Vec::from_iter(tail.start.base.events.files().chain(&tail.doubtful_files).cloned().chain(in_memory));
        drop(tail);
        Folder::new(self.data.join(EVENTS)).sweep(&keep);
    }
}

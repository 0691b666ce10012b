//! What the log does for events feeds: appends writes, shows them once that is safe, and fetches tables that it lacks.

use std::sync::Arc;
use std::time::Instant;

use super::chunk::{Chunk, Content};
use super::state::{LogState, Withheld};
use super::tail::Tail;
use super::writer::Log;
use crate::store::audit::{Act, AuditEntry};
use crate::store::disk::{self, Folder};
use crate::store::error::{Result, StoreError};
use crate::store::events::{Record, Refused, Table, Write, plan};
use crate::store::part::Part;
use crate::store::paths::EVENTS;
use crate::store::scope::Scope;

/// What became of some calls that were written together.
pub struct Wrote {
    /// Every answer with this version or a later one has those that were not refused.
    pub version: u64,
    pub outcomes: Vec<Result<(), Refused>>,
}

impl Log {
    /// Makes calls durable, in order and with one sync. A log that is published shows them at [`Log::show_published`],
    /// and until then takes no others. Any other log shows them at once. It waits while writes outrun snapshots.
    pub fn write(&self, calls: &[Write]) -> Result<Wrote> {
        let _writing = self.writing.lock();
        self.make_room(self.events_bytes)?;
        let state = self.state();
        let (records, outcomes) = plan(calls, &state.events, &state.opt_outs, self.clock.now());
        let version = if records.is_empty() { state.version() } else { self.append_events(&records, None, false)? };
        Ok(Wrote { version, outcomes })
    }

    /// Deletes an events feed in the way that a write changes one, but on a full disk too. It returns the version.
    pub fn drop_feed(&self, name: &str) -> Result<u64> {
        let _writing = self.writing.lock();
        self.append_events(&[Record::Drop(name.to_owned())], None, true)
    }

    /// The chunks up to this number are published, so their writes may be shown.
    pub fn show_published(&self, number: u64) {
        let published =
            |state: &LogState| state.withheld.clone().filter(|withheld| withheld.chunk.place.number <= number);
        // With nothing to show there is no need to wait for the tail.
        if published(&self.state()).is_none() {
            return;
        }
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        if let Some(withheld) = published(&state) {
            self.apply_events(&mut state, &mut tail, std::slice::from_ref(&withheld.chunk));
            state.withheld = None;
            self.show(&state, &tail);
        }
    }

    /// Records that the log has been read to its published end since the last jump. The events feeds are then no older
    /// than they were before it, and may be served again.
    pub fn mark_caught_up(&self) {
        if self.state().events.is_behind() {
            let tail = self.tail.lock();
            let mut state = LogState::clone(&self.state());
            state.events.set_behind(false);
            self.show(&state, &tail);
        }
    }

    /// See [`crate::store::Store::set_scope`].
    pub(in crate::store) fn set_scope(&self, scope: Scope) {
        let _snapshotting = self.snapshotting.lock();
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        // The next snapshot takes the tables of a feed that is out of scope off the disk.
        tail.has_dropped |= state.events.feeds.values().any(|feed| !scope.has(&feed.name) && feed.table_bytes() > 0);
        state.events.set_scope(scope);
        self.show(&state, &tail);
    }

    pub fn is_fetching_events(&self) -> bool {
        self.fetching.is_locked()
    }

    /// Has `fetch` bring the files that events feeds lack: their segment ids, which writers need, and if asked their
    /// tables. One that fails does not hold up the others.
    pub fn fetch_events<E: From<StoreError>>(
        &self,
        with_tables: bool,
        fetch: &dyn Fn(Vec<Part>) -> Result<(), E>,
    ) -> Result<(), E> {
        let _fetching = self.fetching.lock();
        let folder = Folder::new(self.data.join(EVENTS));
        let fetch_table = |(name, table): (String, Table)| {
            let parts = Vec::from_iter(table.lacking_files(with_tables).map(Part::of_events));
            if parts.is_empty() {
                return Ok(());
            }
            fetch(parts.clone())?;
            disk::sync_files(&Vec::from_iter(parts.iter().map(|part| self.data.join(part.path()))))?;
            let opened = table.opened(&folder, with_tables)?;
            let tail = self.tail.lock();
            let mut state = LogState::clone(&self.state());
            state.events.take_opened(&name, opened);
            self.show(&state, &tail);
            Ok(())
        };
        let lacking = self.state().events.lacking_tables();
        // Every table is tried before the first error is returned.
        let outcomes = Vec::from_iter(lacking.into_iter().map(fetch_table));
        outcomes.into_iter().collect()
    }

    /// Applies the chunks' records to `state`, which is still to be shown.
    pub(super) fn apply_events(&self, state: &mut LogState, tail: &mut Tail, chunks: &[Chunk]) {
        for record in chunks.iter().flat_map(|chunk| &chunk.events) {
            if state.events.prepare(record, &self.clock) {
                self.show(state, tail);
            }
            state.apply_record(record);
            tail.unwritten_since.get_or_insert_with(Instant::now);
            tail.has_dropped |= matches!(record, Record::Drop(_));
        }
    }

    /// Appends records as one chunk, durably, and returns its version. A loader that publishes withholds the chunk from
    /// answers, and any other log shows it at once.
    pub(super) fn append_events(&self, records: &[Record], act: Option<Act>, may_use_reserve: bool) -> Result<u64> {
        if self.tail.lock().needs_snapshot {
            self.snapshot()?;
        }
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        if state.withholds() {
            return Err(StoreError::Unpublished);
        }
        let version = self.version(&tail) + 1;
        let entry = act.map(|act| AuditEntry { id: self.audit().next_id(state.place.number), act: Some(act) });
        let content = Content { events: records, audit: entry.as_slice(), erased: &[] };
        let chunks = vec![Chunk::new(&state.place, self.writer(), version, tail.last_commit(), content)];
        let mut append = || tail.append(&self.data, &chunks).and_then(|()| tail.sync());
        if may_use_reserve { self.reserve.backing(append) } else { append() }?;
        if tail.sent.is_some() {
            let (chunk, place, versions) = (chunks[0].clone(), state.place.clone(), state.versions.clone());
            state.withheld = Some(Arc::new(Withheld { chunk, place, versions }));
        } else {
            self.apply_events(&mut state, &mut tail, &chunks);
        }
        self.add_to_audit(&chunks);
        state.apply(&chunks);
        tail.keep(chunks);
        self.show(&state, &tail);
        Ok(version)
    }
}

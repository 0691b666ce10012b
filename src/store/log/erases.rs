//! What the log does for admins: it takes erases, unerases and entries of the audit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chunk::{Chunk, Content};
use super::state::LogState;
use super::writer::{Erase, Log};
use crate::model::Key;
use crate::store::audit::AuditEntry;
use crate::store::error::Result;
use crate::store::events::Record;

const CHUNK_KEYS: usize = 100_000;
/// With this many keys in no table, an erase first waits for a snapshot.
const MOST_RECENT_KEYS: u64 = 512 << 10;

impl Log {
    /// Opts listeners out durably, in the same write as the audit's `entry`. From its return no answer has segments
    /// for them.
    pub fn erase(&self, keys: &[Key], entry: Option<AuditEntry>) -> Result<()> {
        if self.state().opt_outs.recent_count() > MOST_RECENT_KEYS || self.tail.lock().needs_snapshot {
            self.snapshot().or_else(|error| if self.tail.lock().needs_snapshot { Err(error) } else { Ok(()) })?;
        }
        let own = Arc::new(Erase { keys: keys.to_vec(), entry, is_done: AtomicBool::new(false) });
        self.waiting.lock().push(own.clone());
        let mut tail = self.tail.lock();
        if own.is_done.load(Ordering::Relaxed) {
            return Ok(());
        }
        let mut erases = std::mem::take(&mut *self.waiting.lock());
        // Another caller may have taken this one's erase, and then failed to write it.
        if !erases.iter().any(|erase| Arc::ptr_eq(erase, &own)) {
            erases.push(own);
        }

        let mut state = LogState::clone(&self.state());
        let marks = state.new_marks(erases.iter().flat_map(|erase| &erase.keys).copied());
        let mut audit = Vec::from_iter(erases.iter().filter_map(|erase| erase.entry.clone()));
        let (mut chunks, mut version, mut pieces) =
            (Vec::<Chunk>::new(), self.version(&tail), marks.chunks(CHUNK_KEYS));
        while pieces.len() > 0 || !audit.is_empty() {
            let content = Content { erased: pieces.next().unwrap_or_default(), audit: &audit, events: &[] };
            // The audit changes no answer, so a chunk with nothing else takes no new version.
            version += u64::from(!content.erased.is_empty());
            let last = chunks.last().map_or(&state.place, |chunk| &chunk.place);
            chunks.push(Chunk::new(last, self.writer(), version, tail.last_commit(), content));
            audit.clear();
        }
        if !chunks.is_empty() || tail.file.is_none() {
            self.reserve.backing(|| tail.append(&self.data, &chunks).and_then(|()| tail.sync()))?;
        }
        self.add_to_audit(&chunks);
        state.apply(&chunks);
        tail.keep(chunks);
        self.show(&state, &tail);
        for erase in erases {
            erase.is_done.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Adds an entry to the audit durably, on a full disk too.
    pub fn record(&self, entry: AuditEntry) -> Result<()> {
        self.erase(&[], Some(entry))
    }

    /// Lifts the opt-outs among these keys, and deletes their events. It is shown when a write would be. It returns
    /// the keys that were opted out, and the version from which they are not.
    pub fn unerase(&self, keys: &[Key]) -> Result<(Vec<Key>, u64)> {
        let _writing = self.writing.lock();
        self.make_room(self.events_bytes)?;
        let state = self.state();
        let lifts = Vec::from_iter(keys.iter().filter_map(|key| state.opt_outs.lift_for(*key)));
        let lifted = Vec::from_iter(lifts.iter().map(|lift| lift.key));
        let version =
            if lifts.is_empty() { state.version() } else { self.append_events(&[Record::Unerase(lifts)], false)? };
        Ok((lifted, version))
    }
}

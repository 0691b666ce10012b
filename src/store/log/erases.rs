//! What the log does for admins: it takes erases, unerases and entries of the audit.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::chunk::{Chunk, Content};
use super::state::LogState;
use super::tail::Tail;
use super::writer::{Erase, Log};
use crate::model::Key;
use crate::store::audit::{Act, AuditEntry, AuditId};
use crate::store::disk::{self, Folder};
use crate::store::envelope::{self, FileKind};
use crate::store::error::Result;
use crate::store::events::Record;
use crate::store::lifts::Lifts;
use crate::store::paths::ERASED_ALONE;

const CHUNK_KEYS: usize = 100_000;
/// With this many keys in no table, an erase first waits for a snapshot.
const MOST_RECENT_KEYS: u64 = 512 << 10;

impl Log {
    /// Opts listeners out durably, in the same write as any entry for the audit. From its return no answer has segments
    /// for them.
    pub fn erase(&self, keys: &[Key], act: Option<Act>) -> Result<()> {
        self.append_erase(Erase { keys: keys.to_vec(), act, ..Erase::default() })
    }

    /// Adds an entry to the audit durably, on a full disk too.
    pub fn record(&self, act: Act) -> Result<AuditId> {
        let id = self.audit().next_id(self.state().place.number);
        self.append_erase(Erase { id: Some(id.clone()), act: Some(act), ..Erase::default() })?;
        Ok(id)
    }

    /// Takes an entry of the audit back.
    pub fn retract(&self, id: AuditId) -> Result<()> {
        self.append_erase(Erase { id: Some(id), ..Erase::default() })
    }

    /// Lifts the opt-outs among these keys, and deletes their events. It is shown when a write would be. It returns
    /// the keys that were opted out, and the version from which they are not.
    pub fn unerase(&self, keys: &[Key], act: Option<Act>) -> Result<(Vec<Key>, u64)> {
        let _writing = self.writing.lock();
        self.make_room(self.events_bytes)?;
        self.forget_erased_alone();
        let state = self.state();
        let lifts = Vec::from_iter(keys.iter().filter_map(|key| state.opt_outs.lift_for(*key)));
        if lifts.is_empty() {
            return self.erase(&[], act).map(|()| (vec![], state.version()));
        }
        let lifted = Vec::from_iter(lifts.iter().map(|lift| lift.key));
        Ok((lifted, self.append_events(&[Record::Unerase(lifts)], act, false)?))
    }

    /// Notes an erase that is made while a store that has published runs alone. Its fleet may have unerased these keys
    /// meanwhile, and the erase must outlast that.
    pub fn note_erased_alone(&self, keys: &[Key]) -> Result<()> {
        let folder = Folder::new(self.data.join(ERASED_ALONE));
        let body = Vec::from_iter(keys.iter().flat_map(|key| key.to_bytes()));
        self.reserve.backing(|| folder.sync([&folder.write(FileKind::Note, &body)?]))
    }

    /// The keys that have been noted so.
    pub fn erased_alone(&self) -> Result<Vec<Key>> {
        let (folder, mut keys) = (Folder::new(self.data.join(ERASED_ALONE)), vec![]);
        for name in folder.names() {
            match disk::read_sealed(&folder.path().join(name)) {
                Ok(bytes) => keys.extend(envelope::body(&bytes).as_chunks().0.iter().copied().map(Key::from_bytes)),
                // A note that a crash has cut short is of an erase that was never acknowledged.
                Err(error) if error.is_loss() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(keys)
    }

    /// Opts those keys out again if the log that has been taken in since has lifted them. It appends no chunk, so it
    /// may come before the log is claimed.
    pub fn repeat_erased_alone(&self) -> Result<()> {
        let marks = self.state().new_marks(self.erased_alone()?.into_iter());
        if !marks.is_empty() {
            self.change_out_of_order(|state, _| {
                state.opt_outs.add(marks);
                state.place.clone()
            });
        }
        Ok(())
    }

    pub fn forget_erased_alone(&self) {
        Folder::new(self.data.join(ERASED_ALONE)).sweep([]);
    }

    /// Opts out again all who have been unerased.
    pub fn forget_lifts(&self) {
        self.change_out_of_order(|state, _| {
            state.opt_outs.lifts = Lifts::default();
            state.place.clone()
        });
    }

    /// Whoever gets the tail first writes all the erases that wait, with one sync.
    fn append_erase(&self, own: Erase) -> Result<()> {
        if self.state().opt_outs.recent_count() > MOST_RECENT_KEYS || self.tail.lock().needs_snapshot {
            // A chunk can be appended without the snapshot, unless the file no longer leads to the log's place.
            if let Err(error) = self.snapshot()
                && self.tail.lock().needs_snapshot
            {
                return Err(error);
            }
        }
        let own = Arc::new(own);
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
        let chunks = self.chunks_for(&erases, &state, &tail);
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

    /// Entries get their ids here, while the tail is held, so that the audit has erases and unerases in the log's order.
    fn chunks_for(&self, erases: &[Arc<Erase>], state: &LogState, tail: &Tail) -> Vec<Chunk> {
        let mut audit = vec![];
        for erase in erases.iter().filter(|erase| erase.id.is_some() || erase.act.is_some()) {
            let id = erase.id.clone().unwrap_or_else(|| self.audit().next_id(state.place.number));
            audit.push(AuditEntry { id, act: erase.act.clone() });
        }
        let marks = state.new_marks(erases.iter().flat_map(|erase| &erase.keys).copied());
        let mut pieces = marks.chunks(CHUNK_KEYS);
        let (mut chunks, mut version) = (Vec::<Chunk>::new(), self.version(tail));
        while pieces.len() > 0 || !audit.is_empty() {
            let content = Content { erased: pieces.next().unwrap_or_default(), audit: &audit, events: &[] };
            // The audit changes no answer, so a chunk with nothing else takes no new version.
            version += u64::from(!content.erased.is_empty());
            let last = chunks.last().map_or(&state.place, |chunk| &chunk.place);
            chunks.push(Chunk::new(last, self.writer(), version, tail.last_commit(), content));
            audit.clear();
        }
        chunks
    }
}

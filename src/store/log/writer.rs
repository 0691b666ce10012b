//! Changes the log: a loader appends to it, and a follower takes what is published.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};

use super::chunk::{Base, Chunk, Content, Place};
use super::file::{Contents, LogFile, Start};
use super::state::{Ancestry, LogState};
use super::tail::Tail;
use crate::model::{Clock, Key};
use crate::store::audit::{Act, Audit, AuditId};
use crate::store::disk::{self, Folder};
use crate::store::error::{At, Result, StoreError};
use crate::store::events::EventsBase;
use crate::store::lifts::Lifts;
use crate::store::manifest::Manifest;
use crate::store::notes::{self, CONFIRMED};
use crate::store::opt_outs::OptOutTable;
use crate::store::paths::{EVENTS, OPT_OUTS};
use crate::store::reserve::Reserve;
use crate::store::watchers::Watchers;
use crate::system;

pub struct Log {
    pub(super) data: PathBuf,
    pub(super) clock: Clock,
    /// See [`crate::store::Tuning::events_bytes`].
    pub(super) events_bytes: u64,
    /// A random name for this process.
    writer: String,
    state: ArcSwap<LogState>,
    /// Held through each change, and through each commit, which takes its version from the same counter.
    pub(super) tail: Mutex<Tail>,
    /// The erases of callers who wait for `tail`. Whoever gets it first writes them all with one sync.
    pub(super) waiting: Mutex<Vec<Arc<Erase>>>,
    audit: Audit,
    /// Held while the tables change. It is taken before `tail`.
    pub(super) snapshotting: Mutex<()>,
    /// Held while writes are checked and appended. It is taken before `snapshotting`.
    pub(super) writing: Mutex<()>,
    /// Held while events' files are fetched, so that no snapshot removes them half-written.
    pub(super) fetching: Mutex<()>,
    pub(super) reserve: Arc<Reserve>,
    watchers: Watchers,
}

/// One caller's erase, while it waits for the log.
#[derive(Default)]
pub(super) struct Erase {
    pub keys: Vec<Key>,
    /// The parts of its entry in the audit, if it has one. With no id, it is given the next.
    pub id: Option<AuditId>,
    pub act: Option<Act>,
    pub is_done: AtomicBool,
}

impl Log {
    pub fn state(&self) -> Arc<LogState> {
        self.state.load_full()
    }

    pub fn writer(&self) -> &str {
        &self.writer
    }

    pub fn audit(&self) -> &Audit {
        &self.audit
    }

    /// Has `watcher` called after each change, before the call that made it returns. It must not call the log, but for
    /// [`Log::state`].
    pub fn watch(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.watchers.add(watcher);
    }

    /// Applies published chunks, each of which follows the one before. If the disk fails, they are applied in memory.
    pub fn take(&self, chunks: Vec<Chunk>) {
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        let is_appended = !tail.needs_snapshot && self.reserve.backing(|| tail.append(&self.data, &chunks)).is_ok();
        if !is_appended {
            tail.file = None;
            self.forget_confirmation();
        }
        self.apply_events(&mut state, &mut tail, &chunks);
        self.add_to_audit(&chunks);
        state.apply(&chunks);
        tail.keep(chunks);
        // They are shown before the sync, which may be slow on a disk that is busy with a table.
        self.show(&state, &tail);
        if tail.sync().is_err() {
            self.forget_confirmation();
        }
        let is_loader = tail.sent.is_some();
        if is_loader && tail.write_bytes >= self.events_bytes / 4 {
            // A loader that is far behind cannot hold all the chunks. The bucket has them, so a snapshot may let go.
            tail.sent = Some(state.place.number);
        }
        drop((tail, state));
        // A follower that waits for a snapshot reads no opt-outs meanwhile, so it has twice the room that writers have.
        let made_room = self.make_room(2 * self.events_bytes);
        // A replica that can write no table gives up its maps. A loader publishes its events feeds, and must keep them.
        if made_room.is_err() && !is_loader {
            self.change_out_of_order(|state, tail| {
                state.events.abandon_maps();
                tail.unwritten_since = None;
                state.place.clone()
            });
        }
    }

    /// Moves to another server's base, whose tables of opt-outs and lifts are given. It keeps all the opt-outs that it
    /// had, but its lifts and events feeds become those of the base. If the disk fails, this is done in memory.
    pub fn jump(&self, tables: Vec<OptOutTable>, lifts: Lifts, base: &Base) {
        self.change_out_of_order(|state, _| {
            state.opt_outs.add_tables(tables);
            state.opt_outs.lifts = lifts;
            state.events = state.events.behind_at(&base.events, &self.clock);
            state.ancestry = Ancestry::default();
            base.place.clone()
        });
    }

    /// Adds opt-outs and entries of the audit that did not come in order, and stays where it is.
    pub fn absorb(&self, tables: Vec<OptOutTable>, chunks: &[Chunk]) {
        self.change_out_of_order(|state, _| {
            state.opt_outs.add_tables(tables);
            state.opt_outs.add(chunks.iter().flat_map(Chunk::erased));
            self.add_to_audit(chunks);
            state.place.clone()
        });
    }

    /// Starts a new chain at `number` with all that it has. Followers reach it only through its base. Its versions
    /// follow `published_version` too, which earlier callers may have been given.
    ///
    /// First its events feeds and lifts become those of `from`, if given, and take the writes and unerases of `strays`.
    pub fn start_chain(
        &self,
        number: u64,
        published_version: u64,
        from: Option<(&EventsBase, Lifts)>,
        strays: &[Chunk],
    ) {
        self.change_out_of_order(|state, tail| {
            state.pass_to(&self.writer);
            if let Some((events, lifts)) = from {
                state.ancestry = Ancestry::default();
                state.opt_outs.lifts = lifts;
                state.events = state.events.behind_at(events, &self.clock);
            }
            self.apply_events(state, tail, strays);
            Place {
                number,
                writer: self.writer.clone(),
                version: self.version(tail).max(published_version) + 1,
                commit: tail.last_commit(),
                opt_outs: state.opt_outs.mark_count(),
                ..Place::start(&format!("{} {number}", self.writer))
            }
        });
    }

    /// The chunk that claims the log for this process. It is not yet applied.
    pub fn claim(&self) -> Chunk {
        let tail = self.tail.lock();
        Chunk::new(&self.state().place, &self.writer, self.version(&tail), tail.last_commit(), Content::default())
    }

    /// Makes later chunks follow a published commit, which this store is about to adopt.
    pub fn count_from(&self, adopting: Option<u64>) {
        self.tail.lock().adopting = adopting;
    }

    /// The chunks that it still holds after this number.
    pub fn chunks_after(&self, number: u64) -> Vec<Chunk> {
        let tail = self.tail.lock();
        tail.chunks[tail.chunks.partition_point(|chunk| chunk.place.number <= number)..].to_vec()
    }

    /// Records that the chunks up to this number are in the bucket. From the first call on, a snapshot keeps later
    /// chunks in memory to be sent, and writes are withheld until they are published.
    pub fn mark_sent(&self, number: u64) {
        self.tail.lock().sent = Some(number);
    }

    /// The last snapshot, if the log still leads on from it.
    pub fn base(&self) -> Option<Base> {
        let tail = self.tail.lock();
        (!tail.needs_snapshot).then(|| tail.start.base.clone())
    }

    /// When the log on the disk was last known to have all that was published, in Unix seconds.
    pub fn confirmed_unix_s(&self) -> Option<i64> {
        notes::read(&self.data.join(CONFIRMED))
    }

    /// Records that time for the next start, unless the disk lacks some of the log.
    pub fn note_confirmed(&self, unix_s: i64) -> Result<()> {
        let tail = self.tail.lock();
        if tail.is_saved() { notes::write(&self.data, CONFIRMED, &unix_s) } else { Ok(()) }
    }

    pub fn is_saved(&self) -> bool {
        self.tail.lock().is_saved()
    }

    /// Writes a log that is only a base, whose tables are in the folder.
    pub(in crate::store) fn create(data: &Path, base: Base) -> Result<()> {
        let mut state = LogState::default();
        state.move_to(base.place.clone());
        LogFile::write(data, &Start { base, versions: state.versions, ancestry: state.ancestry }, []).map(drop)
    }

    pub(in crate::store) fn open(
        data: &Path,
        writer: String,
        manifest: &Manifest,
        reserve: Arc<Reserve>,
        clock: Clock,
        events_bytes: u64,
    ) -> Result<Log> {
        let contents = Contents::read(data).map_err(StoreError::of_opt_outs)?;
        let state = contents.state(data, manifest.log_version, &clock).map_err(StoreError::of_opt_outs)?;
        let file = LogFile::open(data, &contents)?;
        let Contents { start, chunks, .. } = contents;
        Folder::new(data.join(OPT_OUTS)).sweep(start.base.opt_out_files());
        Folder::new(data.join(EVENTS)).sweep(start.base.events.files());
        let audit = Audit::open(data, writer.clone(), clock.clone());
        audit.add(chunks.iter().flat_map(|chunk| &chunk.audit));
        Ok(Log {
            audit,
            data: data.to_owned(),
            clock,
            events_bytes,
            writer,
            state: ArcSwap::from_pointee(state),
            tail: Mutex::new(Tail::new(manifest.version, start, chunks, file)),
            waiting: Mutex::default(),
            snapshotting: Mutex::default(),
            writing: Mutex::default(),
            fetching: Mutex::default(),
            reserve,
            watchers: Watchers::default(),
        })
    }

    /// Holds the counter for a commit, and returns the highest version so far. The disk then has all of the log, so
    /// that no manifest comes to need more of it than the next start would find.
    pub(in crate::store) fn hold_counter(&self) -> Result<(MutexGuard<'_, Tail>, u64)> {
        loop {
            let mut tail = self.tail.lock();
            if tail.is_saved() {
                tail.sync()?;
                let version = self.version(&tail);
                return Ok((tail, version));
            }
            drop(tail);
            self.snapshot()?;
        }
    }

    /// The highest version that any chunk or commit has had.
    pub(super) fn version(&self, tail: &Tail) -> u64 {
        self.state.load().version().max(tail.commit).max(tail.last_commit())
    }

    /// The entries are durable only once a snapshot, or [`Audit::file`], has filed them.
    pub fn add_to_audit(&self, chunks: &[Chunk]) {
        self.audit.add(chunks.iter().flat_map(|chunk| &chunk.audit));
    }

    /// Makes a change that no chunk records, and moves the log to the place that `change` returns. The base and chunks
    /// then no longer add up to the log, so a snapshot follows. If that fails, the change holds in memory alone.
    pub(super) fn change_out_of_order(&self, change: impl FnOnce(&mut LogState, &mut Tail) -> Place) {
        let snapshotting = self.snapshotting.lock();
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        let place = change(&mut state, &mut tail);
        state.move_to(place);
        self.forget_confirmation();
        tail.let_go_through(u64::MAX);
        tail.needs_snapshot = true;
        self.show(&state, &tail);
        drop((tail, snapshotting));
        if let Err(error) = self.snapshot() {
            tracing::warn!(%error, "opt-outs are applied, but only in memory");
        }
    }

    /// Gives readers a new state. The tail must be held, so that they have it before another caller changes the maps.
    pub(super) fn show(&self, state: &LogState, _held: &Tail) {
        self.state.store(Arc::new(state.clone()));
        self.watchers.tell();
    }

    /// The disk is about to lack opt-outs that this server knows of, so the next start must not answer from it alone.
    /// Removing a file needs no space.
    fn forget_confirmation(&self) {
        let path = self.data.join(CONFIRMED);
        if path.exists()
            && let Err(error) = disk::remove(&path).and_then(|()| system::sync(&self.data).at("sync", &self.data))
        {
            tracing::error!(%error, "the disk lacks opt-outs, and cannot be marked so");
        }
    }
}

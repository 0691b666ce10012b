//! Changes the log: a loader appends to it, a follower takes what is published, and both take snapshots.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};

use super::chunk::{Base, Chunk, Place};
use super::file::{Contents, LogFile, Start};
use super::state::LogState;
use crate::model::Key;
use crate::store::disk::{self, Folder};
use crate::store::error::{At, Result, StoreError};
use crate::store::manifest::Manifest;
use crate::store::notes::{self, CONFIRMED};
use crate::store::opt_outs::OptOutTable;
use crate::store::paths::OPT_OUTS;
use crate::store::reserve::Reserve;
use crate::store::watchers::Watchers;
use crate::system;

const CHUNK_KEYS: usize = 100_000;
/// A snapshot is due after this many chunks, since a new replica fetches each, or this many keys, since each chunk
/// copies the keys that are in no table.
const SNAPSHOT_CHUNKS: u64 = 256;
const SNAPSHOT_KEYS: u64 = 16 << 10;
/// With this many keys in no table, an erase first waits for a snapshot.
const MOST_RECENT_KEYS: u64 = 512 << 10;

pub struct Log {
    data: PathBuf,
    /// A random name for this process.
    writer: String,
    state: ArcSwap<LogState>,
    /// Held through each change, and through each commit, which takes its version from the same counter.
    tail: Mutex<Tail>,
    /// The keys of callers who wait for `tail`. Whoever gets it first writes them all with one sync.
    waiting: Mutex<Vec<Key>>,
    /// Held while the tables change. It is taken before `tail`.
    snapshotting: Mutex<()>,
    reserve: Arc<Reserve>,
    watchers: Watchers,
}

pub(in crate::store) struct Tail {
    /// The version of the last commit.
    pub commit: u64,
    /// A published commit that this store is about to adopt in place of that one.
    pub adopting: Option<u64>,
    start: Start,
    /// The chunks after the base, and before them any that are still to be sent.
    chunks: Vec<Chunk>,
    /// On a loader that publishes: the number of the last chunk that was sent.
    sent: Option<u64>,
    /// `None` when the file may differ from `start` and `chunks`, and has to be written again.
    file: Option<LogFile>,
    /// The log has moved to another place, so `start` and `chunks` no longer add up to it.
    needs_snapshot: bool,
}

impl Log {
    pub fn state(&self) -> Arc<LogState> {
        self.state.load_full()
    }

    pub fn writer(&self) -> &str {
        &self.writer
    }

    /// Has `watcher` called after each change, before the call that made it returns. It must not change the log.
    pub fn watch(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.watchers.add(watcher);
    }

    /// Opts listeners out durably. From its return no answer has segments for them.
    pub fn erase(&self, keys: &[Key]) -> Result<()> {
        if self.state().opt_outs.recent_count() > MOST_RECENT_KEYS || self.tail.lock().needs_snapshot {
            self.snapshot().or_else(|error| if self.tail.lock().needs_snapshot { Err(error) } else { Ok(()) })?;
        }
        self.waiting.lock().extend_from_slice(keys);
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        // This caller's keys count even if another has taken them, since that caller's write may have failed.
        let mut new = std::mem::take(&mut *self.waiting.lock());
        new.extend_from_slice(keys);
        new.sort_unstable();
        new.dedup();
        new.retain(|&key| !state.opt_outs.contains(key));

        let mut chunks = Vec::<Chunk>::new();
        for (keys, version) in new.chunks(CHUNK_KEYS).zip(self.version(&tail) + 1..) {
            let last = chunks.last().map_or(&state.place, |chunk| &chunk.place);
            chunks.push(Chunk::new(last, &self.writer, version, tail.last_commit(), keys));
        }
        if !chunks.is_empty() || tail.file.is_none() {
            self.reserve.backing(|| tail.append(&self.data, &chunks).and_then(|()| tail.sync()))?;
        }
        state.apply(&chunks);
        tail.chunks.append(&mut chunks);
        self.show(state, tail);
        Ok(())
    }

    /// Applies published chunks, each of which follows the one before. If the disk fails, they are applied in memory.
    pub fn take(&self, chunks: Vec<Chunk>) {
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        if tail.needs_snapshot || self.reserve.backing(|| tail.append(&self.data, &chunks)).is_err() {
            self.forget_confirmation();
        }
        state.apply(&chunks);
        tail.chunks.extend(chunks);
        // They are shown before the sync, which may be slow on a disk that is busy with a table.
        self.show(state, tail);
        if self.tail.lock().sync().is_err() {
            self.forget_confirmation();
        }
    }

    /// Adds opt-outs that did not come in order, and then stands at `place`. It keeps all that it had. If the disk
    /// fails, they are applied in memory.
    pub fn absorb(&self, tables: Vec<OptOutTable>, chunks: &[Chunk], place: Place) {
        self.move_to(|state, _| {
            state.opt_outs.add_tables(tables);
            state.opt_outs.add(chunks.iter().flat_map(Chunk::erased));
            place
        });
    }

    /// Starts a new chain at `number` with all the opt-outs that it has. Followers reach it only through its base.
    /// Its versions follow `published_version` too, which earlier callers may have been given.
    pub fn start_chain(&self, number: u64, published_version: u64) {
        self.move_to(|state, tail| Place {
            number,
            writer: self.writer.clone(),
            version: self.version(tail).max(published_version) + 1,
            commit: tail.last_commit(),
            opt_outs: state.opt_outs.count(),
            ..Place::start(&format!("{} {number}", self.writer))
        });
    }

    /// The chunk that claims the log for this process. It is not yet applied.
    pub fn claim(&self) -> Chunk {
        let tail = self.tail.lock();
        Chunk::new(&self.state().place, &self.writer, self.version(&tail), tail.last_commit(), &[])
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

    /// From now on a snapshot lets go only of the chunks up to this number.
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

    /// Takes a snapshot if much has come since the last, or if the disk lacks some of the log.
    pub fn tidy(&self) -> Result<()> {
        let tail = self.tail.lock();
        let state = self.state();
        let is_due = !tail.is_saved()
            || state.place.number - tail.start.base.place.number >= SNAPSHOT_CHUNKS
            || state.opt_outs.recent_count() >= SNAPSHOT_KEYS;
        drop(tail);
        if is_due { self.snapshot() } else { Ok(()) }
    }

    /// Folds the chunks into the tables, and trims the file. Changes go on while the tables are written.
    pub fn snapshot(&self) -> Result<()> {
        let _snapshotting = self.snapshotting.lock();
        let (earlier, folder) = (self.state(), Folder::new(self.data.join(OPT_OUTS)));
        if self.base().is_some_and(|base| base.place.is(&earlier.place)) && self.is_saved() {
            return Ok(());
        }
        let write = || earlier.opt_outs.write(&folder);
        let written = if self.base().is_none() { self.reserve.backing(write) } else { write() }?;
        folder.sync(written.files())?;
        let base = Base { place: earlier.place.clone(), tables: written.files().cloned().collect() };
        let (start, reached) = (Start { base, versions: earlier.versions.clone() }, earlier.place.number);

        let mut tail = self.tail.lock();
        let later = || tail.chunks.iter().filter(|chunk| chunk.place.number > reached);
        let file = self.reserve.backing(|| LogFile::write(&self.data, &start, later()));
        tail.file = None;
        tail.file = Some(file?);
        let kept_after = tail.sent.map_or(reached, |sent| sent.min(reached));
        tail.chunks.retain(|chunk| chunk.place.number > kept_after);
        tail.start = start.clone();
        tail.needs_snapshot = false;
        let mut state = LogState::clone(&self.state());
        state.opt_outs.take_written(&earlier.opt_outs, written);
        self.show(state, tail);
        folder.sweep(&start.base.tables);
        Ok(())
    }

    /// Writes a log that is only a base, whose tables are in the folder.
    pub(in crate::store) fn create(data: &Path, base: Base) -> Result<()> {
        let mut state = LogState::default();
        state.move_to(base.place.clone());
        LogFile::write(data, &Start { base, versions: state.versions }, []).map(drop)
    }

    pub(in crate::store) fn open(
        data: &Path,
        writer: String,
        manifest: &Manifest,
        reserve: Arc<Reserve>,
    ) -> Result<Log> {
        let contents = Contents::read(data).map_err(StoreError::of_opt_outs)?;
        let state = contents.state(data, manifest.log_version).map_err(StoreError::of_opt_outs)?;
        let file = Some(LogFile::open(data, &contents)?);
        let Contents { start, chunks, .. } = contents;
        Folder::new(data.join(OPT_OUTS)).sweep(&start.base.tables);
        Ok(Log {
            data: data.to_owned(),
            writer,
            state: ArcSwap::from_pointee(state),
            tail: Mutex::new(Tail {
                commit: manifest.version,
                adopting: None,
                start,
                chunks,
                sent: None,
                file,
                needs_snapshot: false,
            }),
            waiting: Mutex::default(),
            snapshotting: Mutex::default(),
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

    fn version(&self, tail: &Tail) -> u64 {
        self.state.load().version().max(tail.commit).max(tail.last_commit())
    }

    fn move_to(&self, change: impl FnOnce(&mut LogState, &Tail) -> Place) {
        let snapshotting = self.snapshotting.lock();
        let mut tail = self.tail.lock();
        let mut state = LogState::clone(&self.state());
        let place = change(&mut state, &tail);
        state.move_to(place);
        self.forget_confirmation();
        tail.chunks.clear();
        tail.needs_snapshot = true;
        self.show(state, tail);
        drop(snapshotting);
        if let Err(error) = self.snapshot() {
            tracing::warn!(%error, "opt-outs are applied, but only in memory");
        }
    }

    fn show(&self, state: LogState, tail: MutexGuard<Tail>) {
        self.state.store(Arc::new(state));
        drop(tail);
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

impl Tail {
    fn last_commit(&self) -> u64 {
        self.adopting.unwrap_or(self.commit)
    }

    fn is_saved(&self) -> bool {
        self.file.is_some() && !self.needs_snapshot
    }

    fn append(&mut self, data: &Path, new: &[Chunk]) -> Result<()> {
        let file = match self.file.take() {
            Some(mut file) => file.append(new).map(|()| file)?,
            None => {
                let later = self.chunks.iter().filter(|chunk| chunk.place.number > self.start.base.place.number);
                LogFile::write(data, &self.start, later.chain(new))?
            }
        };
        self.file = Some(file);
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        let synced = self.file.as_mut().map_or(Ok(()), LogFile::sync);
        if synced.is_err() {
            self.file = None;
        }
        synced
    }
}

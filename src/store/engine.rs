//! An open data folder: its current view and its log, and the commit that changes the view.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};

use super::disk::{Folder, TEMPORARY_PREFIX};
use super::envelope::{FileKind, Stored};
use super::error::{At, Result};
use super::feed::Extent;
use super::format1::NOTE_FOLDERS;
use super::log::Log;
use super::opening::{self, replace_manifest};
use super::paths::{FEEDS, LAYERS, PAGES, feed_folder};
use super::reserve::Reserve;
use super::scope::Scope;
use super::view::{Layer, View};
use super::watchers::Watchers;
use crate::model::{Clock, Environment};
use crate::system;

pub struct Store {
    data: PathBuf,
    clock: Clock,
    tuning: Tuning,
    view: ArcSwap<View>,
    log: Log,
    pub(super) reserve: Arc<Reserve>,
    /// Held through each commit.
    committing: Mutex<()>,
    watchers: Watchers,
    /// The feeds that have a writer now.
    writing: Mutex<BTreeSet<String>>,
    turn_ended: Condvar,
    /// Set while the manifest has been replaced but not synced. A power cut could then bring the manifest before it
    /// back, so no file may be removed.
    unsynced: AtomicBool,
    _lock: opening::FolderLock,
}

/// How much memory and disk the store may take. None of it changes an answer.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// What a delivery's records may take in memory before they spill to disk.
    pub sort_bytes: u64,
    /// What all live maps together may take.
    pub live_bytes: u64,
    /// What the writes that are in no table may take. A snapshot is due at a quarter of it.
    pub events_bytes: u64,
    /// Runs go into the live map only while together they have at most this share of their table's keys.
    pub live_share: f64,
    /// A live map is merged into its table once it is this old. This has nothing to do with snapshots of the log.
    pub snapshot_after_s: u64,
    /// The most disk space that is kept back.
    pub reserve_bytes: u64,
    /// A dataset whose files take less than this keeps all of a backlog as history.
    pub backlog_bytes: u64,
}

/// The right to write one feed, or the layers. It ends when this is dropped.
pub(super) struct Turn<'a> {
    store: &'a Store,
    name: String,
}

/// Where the manifest of a commit comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Commit {
    /// This store changes a feed or a layer, which takes the next version.
    Change,
    /// This store records something that changes no answer.
    Record,
    /// Another store wrote the manifest, and it is kept as it is.
    Copy,
}

impl Store {
    /// Opens a data folder, or starts one, and removes what a crash left behind.
    pub fn open(data: &Path, environment: Environment, clock: Clock, tuning: Tuning) -> Result<Store> {
        Store::open_within(data, environment, clock, tuning, &Scope::default())
    }

    /// The same, but a replica's folder is rid of the feeds and layers that are out of `scope`. Any other folder is
    /// opened whole. The scope holds for what is fetched only after [`Store::set_scope`].
    pub fn open_within(
        data: &Path,
        environment: Environment,
        clock: Clock,
        tuning: Tuning,
        scope: &Scope,
    ) -> Result<Store> {
        let lock = opening::lock(data)?;
        let manifest = opening::prepare(data, environment, clock.today())?;
        let writer = opening::random_name::<8>(data)?;
        let reserve = Arc::new(Reserve::new(data, tuning.reserve_bytes));
        let scope = if Extent::of(data) == Extent::Served { scope.clone() } else { Scope::default() };
        let store = Store {
            log: Log::open(data, writer, &manifest, reserve.clone(), clock.clone(), tuning.events_bytes)?,
            view: ArcSwap::from_pointee(View::open(data, manifest, scope)?),
            data: data.to_owned(),
            clock,
            tuning,
            reserve,
            committing: Mutex::default(),
            watchers: Watchers::default(),
            writing: Mutex::default(),
            turn_ended: Condvar::new(),
            unsynced: AtomicBool::new(false),
            _lock: lock,
        };
        store.sweep();
        store.fill_reserve();
        Ok(store)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The highest version up to which it has every commit and every chunk of the log.
    pub fn version(&self) -> u64 {
        let commit = self.view.load().manifest.version;
        self.log.state().version_with(commit)
    }

    /// Whether it has never had a feed, a layer, an opt-out or a write.
    pub fn is_blank(&self) -> bool {
        let log = self.log.state();
        self.view.load().manifest.version == 0 && log.opt_outs.mark_count() == 0 && log.events.feeds.is_empty()
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// Has `watcher` called after each new view, before its commit returns. It must not commit.
    pub fn watch(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.watchers.add(watcher);
    }

    /// Keeps back disk space again, after some was used.
    pub fn fill_reserve(&self) {
        self.reserve.fill();
    }

    /// Begins a daily fold if the date differs from the last one's.
    pub fn turn_day(&self) -> Result<()> {
        let today = self.clock.today();
        if self.view().manifest.fold_day == today {
            return Ok(());
        }
        self.commit(Commit::Record, |view| {
            view.manifest.folds += 1;
            view.manifest.fold_day = today;
            view.manifest.is_folding = true;
            Ok(())
        })
    }

    /// Records that the daily fold has reached every feed, and gives the log its daily snapshot.
    pub fn end_fold(&self) -> Result<()> {
        self.log.snapshot()?;
        self.commit(Commit::Record, |view| {
            view.manifest.is_folding = false;
            Ok(())
        })
    }

    /// Records that every inbox has been listed and scanned.
    pub fn mark_scanned(&self) -> Result<()> {
        if self.view().manifest.scanned {
            return Ok(());
        }
        self.commit(Commit::Record, |view| {
            view.manifest.scanned = true;
            Ok(())
        })
    }

    /// Replaces each layer's body, or removes the layer, in one commit.
    pub fn set_layers(&self, layers: &[(String, Option<&[u8]>)]) -> Result<()> {
        let _turn = self.turn(LAYERS);
        let folder = self.folder(LAYERS);
        let old =
            Vec::from_iter(layers.iter().filter_map(|(name, _)| Some(self.view().layers.get(name)?.file.clone())));
        let mut files = vec![];
        for (_, body) in layers {
            files.push(body.map(|body| folder.write(FileKind::Layer, body)).transpose()?);
        }
        let committed = folder.sync(files.iter().flatten()).and_then(|()| {
            self.commit(Commit::Change, |view| {
                for ((name, _), file) in layers.iter().zip(&files) {
                    view.set_layer(name, file.clone().map(|file| Layer::open(&self.data, file)).transpose()?);
                    view.write_layer_page(&self.folder(PAGES), name)?;
                }
                Ok(())
            })
        });
        // Two accounts may have the same body, and so share its file.
        let view = self.view();
        let is_unused = |file: &&Stored| view.layers.values().all(|layer| layer.file != **file);
        if self.is_synced() {
            old.iter().chain(files.iter().flatten()).filter(is_unused).for_each(|file| folder.discard(&file.name));
        }
        committed
    }

    pub(super) fn folder(&self, path: impl AsRef<Path>) -> Folder {
        Folder::new(self.data.join(path))
    }

    /// Makes a change to the view durable, and then visible.
    pub(super) fn commit(&self, kind: Commit, change: impl FnOnce(&mut View) -> Result<()>) -> Result<()> {
        let committing = self.committing.lock();
        let old = self.view();
        let mut view = old.next();
        change(&mut view)?;

        let (mut counter, highest_version) = self.log.hold_counter()?;
        if kind == Commit::Change {
            view.manifest.version = highest_version + 1;
            view.manifest.log_version = self.log.state().version();
        }
        if kind != Commit::Copy {
            view.manifest.count_commit(self.log.writer());
        }
        view.manifest = replace_manifest(&self.data, view.manifest)?;
        // The manifest is replaced, so memory must follow it even if the sync fails.
        self.unsynced.store(true, Ordering::SeqCst);
        let synced = self.sync_manifest();
        let view = Arc::new(view);
        counter.commit = view.manifest.version;
        counter.adopting = None;
        self.view.store(view.clone());
        drop(counter);

        if synced.is_ok() {
            let kept: BTreeSet<_> = view.manifest.pages().map(|page| &page.name).collect();
            let replaced = old.manifest.pages().filter(|page| !kept.contains(&page.name));
            replaced.for_each(|page| self.folder(PAGES).discard(&page.name));
        }
        drop((committing, old));
        self.watchers.tell();
        synced
    }

    /// Changes the view without changing what is stored.
    pub(super) fn reopen(&self, change: impl FnOnce(&mut View) -> Result<()>) -> Result<()> {
        let committing = self.committing.lock();
        let mut view = self.view().next();
        change(&mut view)?;
        self.view.store(Arc::new(view));
        drop(committing);
        self.watchers.tell();
        Ok(())
    }

    /// Makes the last commit durable, if its own sync failed. A caller who repeats that change finds it made already,
    /// and must not be told that it succeeded until the sync has.
    pub fn finish_last_commit(&self) -> Result<()> {
        let _committing = self.committing.lock();
        self.sync_manifest()
    }

    /// Waits until nobody else is writing the feed `name`, and takes the right to.
    pub(super) fn turn(&self, name: &str) -> Turn<'_> {
        let mut writing = self.writing.lock();
        self.turn_ended.wait_while(&mut writing, |writing| writing.contains(name));
        writing.insert(name.to_owned());
        Turn { store: self, name: name.to_owned() }
    }

    /// Removes every file that the manifest does not lead to. No writer may be at work.
    pub(super) fn sweep(&self) {
        let (view, top) = (self.view(), self.folder(""));
        top.names().filter(|name| name.starts_with(TEMPORARY_PREFIX)).for_each(|name| top.discard(&name));
        let known: BTreeSet<_> = view.feeds.keys().map(|name| feed_folder(name)).collect();
        let feeds = self.folder(FEEDS).names().map(|name| Path::new(FEEDS).join(name));
        for unused in feeds.filter(|folder| !known.contains(folder)).chain(NOTE_FOLDERS.map(PathBuf::from)) {
            self.folder(&unused).sweep([]);
            let _ = fs::remove_dir(self.data.join(unused));
        }
        view.feeds.keys().for_each(|name| self.sweep_feed(name, []));
        self.sweep_outside_feeds();
    }

    /// Removes a feed's files, but for those that the view needs and `also`. The caller has the feed's turn.
    pub(super) fn sweep_feed<'a>(&self, name: &str, also: impl IntoIterator<Item = &'a Stored>) {
        let view = self.view();
        let feed = view.feeds.get(name);
        if self.is_synced() && !feed.is_some_and(|feed| feed.state_lost) {
            let mut keep = feed.map(|feed| feed.files(Extent::of(&self.data))).unwrap_or_default();
            for file in also {
                keep.push(file);
            }
            self.folder(feed_folder(name)).sweep(keep);
        }
    }

    /// Removes the layers and pages that the manifest does not name. No commit may be under way.
    pub(super) fn sweep_outside_feeds(&self) {
        let view = self.view();
        if self.is_synced() {
            self.folder(LAYERS).sweep(view.layers.values().map(|layer| &layer.file));
            self.folder(PAGES).sweep(view.manifest.pages());
        }
    }

    /// Whether the manifest is durable, so that the files which it no longer names may be removed.
    fn is_synced(&self) -> bool {
        // A commit of another feed may be between its rename and its sync. Its outcome is what counts.
        let _committing = self.committing.lock();
        !self.unsynced.load(Ordering::SeqCst)
    }

    fn sync_manifest(&self) -> Result<()> {
        if self.unsynced.load(Ordering::SeqCst) {
            system::sync(&self.data).at("sync", &self.data)?;
            self.unsynced.store(false, Ordering::SeqCst);
        }
        Ok(())
    }
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            sort_bytes: 512 << 20,
            live_bytes: 512 << 20,
            events_bytes: 256 << 20,
            live_share: 0.125,
            snapshot_after_s: 3600,
            reserve_bytes: 16 << 20,
            backlog_bytes: 256 << 10,
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.store.writing.lock().remove(&self.name);
        self.store.turn_ended.notify_all();
    }
}

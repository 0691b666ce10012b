//! The data folder: write-once files under one manifest, and the view of them that readers hold.

mod catalog;
mod copy;
mod dataset;
mod disk;
mod draft;
mod error;
mod gather;
mod history;
mod live;
mod manifest;
mod merge;
mod pack;
mod pack_writer;
mod sorter;
mod state;
mod taxonomy;
mod upkeep;
mod verify;
mod view;

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};

use crate::model::{Clock, Day, Environment, IdType, Key, Op, Order, SegmentNo};
pub use catalog::Catalog;
pub use copy::{Extent, Part};
pub use dataset::{Dataset, Found};
pub use disk::{FORMAT, FileKind, Folder, Stored};
pub use draft::{Draft, Payload};
pub use error::StoreError;
use error::{At, Result};
pub use gather::{Gather, Item};
pub use history::{History, Run};
use manifest::{FEEDS, LAYERS};
pub use manifest::{FILE_NAME as MANIFEST, Manifest, OPT_OUTS, feed_folder};
pub use pack::{KeyRange, Pack};
pub use pack_writer::range_bits;
pub use sorter::{Batch, BatchBuilder, Sorter};
pub use state::{FeedState, LedgerRow, Reading};
pub use taxonomy::Taxonomy;
pub use verify::{Verified, verify};
pub use view::{Feed, OptOuts, View};

/// Told of each new view before the commit returns. It must be quick, and must not commit.
pub type Watcher = Box<dyn Fn(&Arc<View>) + Send>;

pub struct Store {
    data: PathBuf,
    clock: Clock,
    tuning: Tuning,
    view: ArcSwap<View>,
    /// Held through each commit.
    watchers: Mutex<Vec<Watcher>>,
    /// The feeds that have a writer now.
    writing: Mutex<BTreeSet<String>>,
    turn_ended: Condvar,
    /// A power cut could bring the manifest before this one back, so the files that it names must stay.
    unsynced: AtomicBool,
    _lock: File,
}

/// When changes go into the live map, and how much memory sorting may take. None of it changes an answer.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub sort_bytes: u64,
    pub live_bytes: u64,
    /// Runs are small while together they have at most this share of their table's keys.
    pub live_share: f64,
    pub snapshot_after_s: u64,
}

/// The right to write one feed.
struct Turn<'a> {
    store: &'a Store,
    name: String,
}

impl Store {
    /// Opens a data folder, or starts one, and removes what a crash left behind.
    pub fn open(data: &Path, environment: Environment, clock: Clock, tuning: Tuning) -> Result<Store> {
        let lock = lock(data)?;
        let manifest = match Manifest::read(data)? {
            Some(manifest) => manifest,
            None => {
                let manifest = Manifest::new(data, environment, clock.today())?;
                manifest.replace(data)?;
                disk::sync_path(&data.join(".."))?;
                manifest
            }
        };
        if manifest.environment != environment {
            return Err(StoreError::Environment {
                path: data.to_owned(),
                stored: manifest.environment,
                wanted: environment,
            });
        }
        disk::sync_path(data)?;
        let store = Store {
            view: ArcSwap::from_pointee(View::open(data, manifest, &View::default())?),
            data: data.to_owned(),
            clock,
            tuning,
            watchers: Mutex::default(),
            writing: Mutex::default(),
            turn_ended: Condvar::new(),
            unsynced: AtomicBool::new(false),
            _lock: lock,
        };
        store.sweep();
        Ok(store)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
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

    /// Tells `watcher` of the current view, and of each later one.
    pub fn watch(&self, watcher: Watcher) {
        let mut watchers = self.watchers.lock();
        watcher(&self.view());
        watchers.push(watcher);
    }

    /// Begins changes to a feed, once its last writer is done.
    pub fn edit(&self, feed: &str) -> Draft<'_> {
        Draft::new(self, feed, self.turn(feed))
    }

    /// Counts a daily fold if the date differs from the last one's, and returns whether it did.
    pub fn turn_day(&self) -> Result<bool> {
        let today = self.clock.today();
        if self.view().manifest.fold_day == today {
            return Ok(false);
        }
        self.commit(|view| {
            (view.manifest.folds, view.manifest.fold_day) = (view.manifest.folds + 1, today);
            Ok(())
        })?;
        Ok(true)
    }

    /// Records that every inbox has been listed and scanned.
    pub fn mark_scanned(&self) -> Result<()> {
        if self.view().manifest.scanned {
            return Ok(());
        }
        self.commit(|view| {
            view.manifest.scanned = true;
            Ok(())
        })
    }

    /// Opts listeners out. From its return no view has segments for them.
    pub fn erase(&self, keys: &[Key]) -> Result<()> {
        let mut draft = self.edit(OPT_OUTS);
        let mut batch = BatchBuilder::default();
        keys.iter().for_each(|&key| batch.push(key, Op::Stamp, Day::default(), &[SegmentNo(0)]));
        let mut sorter = Sorter::new(draft.folder(), draft.opt_outs(), u64::MAX, None);
        sorter.push(batch.take())?;
        let run = sorter.finish()?;
        if run.keys() > 0 {
            draft.state_mut().erasures += 1;
            let order = Order { volume: draft.state().erasures, ..Order::default() };
            draft.put(&order, Payload { runs: vec![(IdType::Other("any".into()), run)], ..Payload::default() });
        }
        draft.commit()?;
        // An erasure that is repeated because its sync failed must not be acknowledged before one succeeds.
        disk::sync_path(&self.data)
    }

    /// Replaces a layer's body, or removes the layer.
    pub fn set_layer(&self, name: &str, body: Option<&[u8]>) -> Result<()> {
        let (_turn, folder) = (self.turn(LAYERS), Folder::new(self.data.join(LAYERS)));
        let write = |body| {
            let mut writer = folder.create(FileKind::Layer)?;
            writer.write(body)?;
            let file = writer.finish()?;
            folder.sync([&file]).map(|()| file)
        };
        let committed = body.map(write).transpose().and_then(|file| {
            self.commit(|view| {
                let mut manifest = Manifest { version: view.version() + 1, ..view.manifest.clone() };
                manifest.layers.remove(name);
                manifest.layers.extend(file.map(|file| (name.to_owned(), file)));
                view.open_layers(&self.data, manifest);
                Ok(())
            })
        });
        self.sweep_layers();
        committed
    }

    /// Makes a change to the view durable, and then visible.
    fn commit(&self, change: impl FnOnce(&mut View) -> Result<()>) -> Result<()> {
        let watchers = self.watchers.lock();
        let mut view = View::clone(&self.view.load());
        change(&mut view)?;
        view.manifest.replace(&self.data)?;
        // The manifest is replaced, so memory must follow it even if the sync fails.
        let synced = disk::sync_path(&self.data);
        self.unsynced.store(synced.is_err(), Ordering::SeqCst);
        let view = Arc::new(view);
        self.view.store(view.clone());
        watchers.iter().for_each(|watcher| watcher(&view));
        synced
    }

    fn turn(&self, name: &str) -> Turn<'_> {
        let mut writing = self.writing.lock();
        self.turn_ended.wait_while(&mut writing, |writing| writing.contains(name));
        writing.insert(name.to_owned());
        Turn { store: self, name: name.to_owned() }
    }

    /// Removes every file that the manifest does not name. No writer may be at work.
    fn sweep(&self) {
        let view = self.view();
        let known: BTreeSet<_> = view.manifest.feeds.keys().map(|name| self.data.join(feed_folder(name))).collect();
        for entry in [self.data.clone(), self.data.join(FEEDS)].iter().flat_map(fs::read_dir).flatten().flatten() {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if name.starts_with(disk::TEMPORARY_PREFIX) {
                let _ = fs::remove_file(path);
            } else if path.starts_with(self.data.join(FEEDS).join(&name)) && !known.contains(&path) {
                let _ = fs::remove_dir_all(path);
            }
        }
        view.feeds.keys().map(String::as_str).chain([OPT_OUTS]).for_each(|name| self.sweep_feed(name));
        self.sweep_layers();
    }

    /// The caller has the feed's turn.
    fn sweep_feed(&self, name: &str) {
        let view = self.view();
        let feed = view.stored_feed(name);
        if !self.unsynced.load(Ordering::SeqCst) && !feed.is_some_and(|feed| feed.state_lost) {
            let extent = Extent::of(&self.data);
            let named =
                feed.into_iter().flat_map(|feed| extent.files(&feed.state)).chain(view.manifest.feeds.get(name));
            Folder::new(self.data.join(feed_folder(name))).sweep(named);
        }
    }

    fn sweep_layers(&self) {
        if !self.unsynced.load(Ordering::SeqCst) {
            Folder::new(self.data.join(LAYERS)).sweep(self.view().manifest.layers.values());
        }
    }
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning { sort_bytes: 512 << 20, live_bytes: 512 << 20, live_share: 0.125, snapshot_after_s: 3600 }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.store.writing.lock().remove(&self.name);
        self.store.turn_ended.notify_all();
    }
}

fn lock(data: &Path) -> Result<File> {
    let path = data.join("lock");
    let file = fs::create_dir_all(data)
        .and_then(|()| File::options().append(true).create(true).open(&path))
        .at("open", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StoreError::Locked { path: data.to_owned() }),
        Err(TryLockError::Error(error)) => Err(error).at("lock", &path),
    }
}

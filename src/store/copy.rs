//! Makes a data folder a copy of a published store, file by file, and hands out its own files to be published.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use super::disk;
use super::engine::{Commit, Store};
use super::envelope::{self, FileKind, Stored};
use super::error::{At, Result, StoreError};
use super::feed::{Extent, Feed};
use super::manifest::Manifest;
use super::notes::{self, PARTIAL, PUBLISHES_TO};
use super::part::Part;
use super::paths::{LAYERS, PAGES, REPLICA_MARK, feed_folder};
use super::scope::{self, Scope};
use super::view::Layer;
use crate::system::{self, Step, step};

/// Asks for parts, and remembers them so that they can all be synced at the end.
struct Gathering<'a, E> {
    store: &'a Store,
    fetch: &'a dyn Fn(Vec<Part>) -> Result<(), E>,
    /// The paths that need no fetching: those being served, which were checked when opened, and those fetched so far.
    here: RefCell<BTreeSet<String>>,
    unsynced: RefCell<Vec<String>>,
}

impl Store {
    /// The handle outlasts the commit that removes the file.
    pub fn open_part(&self, part: &Part) -> Result<File> {
        let path = self.data().join(part.path());
        File::open(&path).at("read", &path)
    }

    /// Checks what [`Store::open_part`] gave, so that damage is not spread.
    pub fn check_part(&self, part: &Part, file: &File) -> Result<()> {
        let path = self.data().join(part.path());
        envelope::check(&system::map(file).at("read", &path)?, &path).map(drop)
    }

    /// Whether a part is here and whole. It fails if there is not the memory to tell.
    pub fn holds(&self, part: &Part) -> Result<bool> {
        if FileKind::of(&part.file.name).is_none() {
            return Ok(false);
        }
        match self.folder(&part.folder).read(&part.file) {
            Ok(_) => Ok(true),
            Err(error) => error.blame_file().map(|_| false),
        }
    }

    /// Stores a copy of a part, which is read from `source`.
    pub fn take_part(&self, part: &Part, from: impl Read, source: &Path) -> Result<()> {
        // The name comes from a bucket and becomes a path, so it must be one that a store gives.
        let kind =
            FileKind::of(&part.file.name).ok_or_else(|| StoreError::damaged(source, "no file has such a name"))?;
        let folder = self.folder(&part.folder);
        let copy = folder.copy(kind, from, part.bytes(), source)?;
        if copy.name != part.file.name {
            folder.discard(&copy.name);
            return Err(StoreError::damaged(source, "its checksum does not match"));
        }
        Ok(())
    }

    /// Gives a blank store the id of the one that it is about to copy.
    pub fn take_id(&self, store_id: &str) -> Result<()> {
        self.commit(Commit::Copy, |view| {
            view.manifest = Manifest { store_id: store_id.to_owned(), ..view.manifest.blank() };
            Ok(())
        })
    }

    /// Marks the folder as one with no history. A crash may leave the mark on a whole store, but never the other way.
    pub fn become_replica(&self) -> Result<()> {
        let mark = self.data().join(REPLICA_MARK);
        if !mark.exists() {
            step(Step::Change, &mark).and_then(|()| File::create(&mark)).at("create", &mark)?;
            system::sync(self.data()).at("sync", self.data())?;
        }
        Ok(())
    }

    /// Makes a replica hold only what is in `scope`. What it lacks of that is unavailable until it has been fetched.
    pub fn set_scope(&self, scope: Scope) -> Result<()> {
        let before = self.view();
        if scope.is_whole() && before.scope.is_whole() {
            return Ok(());
        }
        if !scope::is_partial(self.data()) {
            self.reserve.backing(|| notes::write(self.data(), PARTIAL, &true))?;
        }
        self.reopen(|view| {
            view.scope = scope.clone();
            view.fit_scope(self.data())
        })?;
        for name in before.feeds.keys().filter(|name| !scope.has(name)) {
            self.sweep_feed(name, []);
        }
        self.log().set_scope(scope);
        Ok(())
    }

    /// Swaps to another store's manifest. `fetch` must bring each part that it is given into this folder. If anything
    /// fails, the store serves what it did. No other writer of feeds may be at work.
    pub fn copy_in<E: From<StoreError>>(
        &self,
        manifest: &Manifest,
        extent: Extent,
        fetch: &dyn Fn(Vec<Part>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (own, gathering) = (self.view(), Gathering::new(self, fetch));
        let is_held = |part: &Part| self.holds(part).unwrap_or(false);
        gathering.trust(own.manifest.pages().map(|page| Part::new(PAGES, page)).filter(is_held));
        gathering.get(manifest.pages().map(|page| Part::new(PAGES, page)))?;
        let mut roots = manifest.feeds.read(&self.folder(PAGES))?;
        let mut layers = manifest.layers.read(&self.folder(PAGES))?;
        let scope = own.scope.clone();
        roots.retain(|name, _| scope.has(name));
        layers.retain(|name, _| scope.has(name));
        let (gone_feeds, gone_layers) = (lacking(own.feeds.keys(), &roots), lacking(own.layers.keys(), &layers));

        let whole = |name: &str| own.feeds.get(name).filter(|feed| feed.damage.is_none());
        roots
            .retain(|name, root| extent == Extent::Whole || whole(name).is_none_or(|feed| feed.document.root != *root));
        layers.retain(|name, file| own.layers.get(name).is_none_or(|own| own.body.is_err() || own.file != *file));
        for feed in roots.keys().filter_map(|name| whole(name)) {
            // Tables and runs stay open. The smaller files may be read from the disk again, so they are checked again.
            let is_open = |part: &Part| {
                FileKind::of(&part.file.name).is_some_and(|kind| matches!(kind, FileKind::Table | FileKind::Run))
            };
            gathering.trust(feed.parts(Extent::Served).filter(|part| is_open(part) || is_held(part)));
        }
        let feeds = gathering.get_feeds(&roots, extent)?;
        gathering.get(layers.values().map(|file| Part::new(LAYERS, file)))?;
        gathering.sync()?;

        let open =
            |feed: &Feed| feed.opened(&self.folder(feed_folder(feed.name())), whole(feed.name()).map(|own| &**own));
        let feeds = feeds.iter().map(open).collect::<Result<Vec<_>>>()?;
        // The old tables must be free to go as soon as the new ones are in.
        drop(own);
        self.commit(Commit::Copy, |view| {
            view.manifest = manifest.clone();
            gone_feeds.iter().for_each(|name| view.set_feed(name, None));
            gone_layers.iter().for_each(|name| view.set_layer(name, None));
            roots.keys().zip(feeds).for_each(|(name, feed)| view.set_feed(name, Some(Arc::new(feed))));
            for (name, file) in layers {
                view.set_layer(&name, Some(Layer::open(self.data(), file)?));
            }
            // The scope may have changed while the files were fetched.
            if scope.is_whole() { Ok(()) } else { view.fit_scope(self.data()) }
        })?;
        if scope.is_whole() && scope::is_partial(self.data()) {
            disk::remove(&self.data().join(PARTIAL))?;
        }
        if extent == Extent::Whole {
            disk::remove(&self.data().join(REPLICA_MARK))?;
        }
        roots.keys().chain(&gone_feeds).for_each(|name| self.sweep_feed(name, []));
        self.sweep_outside_feeds();
        Ok(())
    }

    /// Fetches again whichever of a feed's files are missing or damaged, and serves the feed if it was not.
    pub fn mend_feed<E: From<StoreError>>(
        &self,
        name: &str,
        fetch: &dyn Fn(Vec<Part>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (_turn, gathering) = (self.turn(name), Gathering::new(self, fetch));
        let Some(own) = self.view().feeds.get(name).cloned() else { return Ok(()) };
        let read = gathering.get_feeds(&[(name.to_owned(), own.document.root.clone())].into(), Extent::Whole)?;
        gathering.sync()?;
        if own.damage.is_some() {
            let feed = read[0].opened(&self.folder(feed_folder(name)), None)?;
            self.reopen(|view| {
                view.set_feed(name, Some(Arc::new(feed)));
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Records where this store's files may be found published.
    pub fn note_location(&self, location: &str) -> Result<()> {
        if self.location().as_deref() == Some(location) {
            return Ok(());
        }
        self.reserve.backing(|| notes::write(self.data(), PUBLISHES_TO, &location))
    }

    pub fn location(&self) -> Option<String> {
        notes::read(&self.data().join(PUBLISHES_TO))
    }
}

impl<'a, E: From<StoreError>> Gathering<'a, E> {
    fn new(store: &'a Store, fetch: &'a dyn Fn(Vec<Part>) -> Result<(), E>) -> Gathering<'a, E> {
        Gathering { store, fetch, here: RefCell::default(), unsynced: RefCell::default() }
    }

    fn trust(&self, parts: impl Iterator<Item = Part>) {
        self.here.borrow_mut().extend(parts.map(|part| part.path()));
    }

    fn get(&self, parts: impl Iterator<Item = Part>) -> Result<(), E> {
        let mut wanted = vec![];
        for part in parts {
            if self.here.borrow_mut().insert(part.path()) {
                self.unsynced.borrow_mut().push(part.path());
                wanted.push(part);
            }
        }
        (self.fetch)(wanted)
    }

    /// Gets the states of these feeds, and then the files that they name.
    fn get_feeds(&self, roots: &BTreeMap<String, Stored>, extent: Extent) -> Result<Vec<Feed>, E> {
        self.get(roots.iter().map(|(name, root)| Part::new(feed_folder(name), root)))?;
        let mut feeds = vec![];
        for (name, root) in roots {
            let folder = feed_folder(name);
            let provide = |files: &[Stored]| self.get(files.iter().map(|file| Part::new(&folder, file)));
            let feed = Feed::read(&self.store.folder(&folder), root, provide)?;
            // What was fetched for a version that never became whole would take the room that this one needs.
            self.store.sweep_feed(name, feed.files(extent));
            feeds.push(feed);
        }
        self.get(feeds.iter().flat_map(|feed| feed.parts(extent)))?;
        Ok(feeds)
    }

    fn sync(&self) -> Result<()> {
        disk::sync_files(&Vec::from_iter(self.unsynced.take().iter().map(|path| self.store.data().join(path))))
    }
}

fn lacking<'a>(names: impl Iterator<Item = &'a String>, entries: &BTreeMap<String, Stored>) -> Vec<String> {
    names.filter(|name| !entries.contains_key(*name)).cloned().collect()
}

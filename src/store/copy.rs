//! What it takes to copy a store file by file: naming its parts, taking them in, and swapping to the copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use super::disk::{self, CHECKSUM_BYTES, FileKind, Folder, HEADER_BYTES, Stored};
use super::error::{At, Result, StoreError};
use super::manifest::{FEEDS, LAYERS, Manifest, OPT_OUTS, feed_folder};
use super::pack::KeyRange;
use super::state::FeedState;
use super::view::View;
use crate::system;

/// An empty file in a data folder that has no history.
const REPLICA_MARK: &str = "replica";
/// A folder with the last manifests that this store has tried to publish.
const PUBLISHED: &str = "published";
/// A folder with the name of the place that this store last published to, or tried to.
const LOCATION: &str = "location";
const COPY_BYTES: usize = 256 << 10;

/// How much of a store a data folder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// Only what answers are made from.
    Served,
}

/// One write-once file of a store.
#[derive(Clone, Debug)]
pub struct Part {
    folder: PathBuf,
    file: Stored,
}

impl Extent {
    pub fn of(data: &Path) -> Extent {
        if data.join(REPLICA_MARK).exists() { Extent::Served } else { Extent::Whole }
    }

    /// One may come twice.
    pub(super) fn files(self, state: &FeedState) -> Vec<&Stored> {
        match self {
            Extent::Whole => state.files().collect(),
            Extent::Served => state.served_files().collect(),
        }
    }
}

impl Part {
    pub fn of_feed(feed: &str, file: &Stored) -> Part {
        Part { folder: feed_folder(feed), file: file.clone() }
    }

    pub fn of_layer(file: &Stored) -> Part {
        Part { folder: LAYERS.into(), file: file.clone() }
    }

    /// The files that a feed's state names.
    pub fn named_by(state: &FeedState, extent: Extent) -> impl Iterator<Item = Part> {
        extent.files(state).into_iter().map(|file| Part::of_feed(&state.name, file))
    }

    /// Whether a path from a data folder is in one of the folders that hold parts.
    pub fn could_be_at(path: &str) -> bool {
        matches!(path.split('/').collect::<Vec<_>>()[..], [FEEDS, _, _] | [OPT_OUTS | LAYERS, _])
    }

    /// From the data folder.
    pub fn path(&self) -> String {
        format!("{}/{}", self.folder.display(), self.file.name)
    }

    pub fn bytes(&self) -> u64 {
        self.file.bytes
    }

    /// The name comes from a bucket, and becomes a path, so it must be one that a store gives.
    pub fn kind(&self) -> Option<FileKind> {
        use FileKind::*;
        let checksum = u128::from_str_radix(self.file.name.get(..32)?, 16).ok()?;
        [State, SegmentIds, Taxonomy, Run, Table, Layer].into_iter().find(|kind| kind.name(checksum) == self.file.name)
    }
}

impl View {
    /// Each of its parts, by path.
    pub fn parts(&self, extent: Extent) -> BTreeMap<String, Part> {
        let states = self.manifest.feeds.iter().map(|(name, file)| Part::of_feed(name, file));
        let feeds = self.manifest.feeds.keys().filter_map(|name| self.stored_feed(name));
        let named = feeds.flat_map(|feed| Part::named_by(&feed.state, extent));
        let layers = self.manifest.layers.values().map(Part::of_layer);
        states.chain(named).chain(layers).map(|part| (part.path(), part)).collect()
    }

    /// Why a feed or a layer could not be opened.
    pub fn damage(&self) -> Option<&String> {
        let layers = self.layers.values().filter_map(|body| body.as_ref().err());
        self.feeds.values().filter_map(|feed| feed.damage.as_ref()).chain(layers).next()
    }
}

impl Store {
    /// The handle outlasts the commit that removes the file.
    pub fn open_part(&self, part: &Part) -> Result<File> {
        let path = self.data.join(part.path());
        File::open(&path).at("read", &path)
    }

    /// Checks what [`Store::open_part`] gave, so that damage is not spread.
    pub fn check_part(&self, part: &Part, file: &File) -> Result<()> {
        let path = self.data.join(part.path());
        disk::check(&system::map(file).at("read", &path)?, &path).map(drop)
    }

    /// Whether a part is here, whole and durable.
    pub fn holds(&self, part: &Part) -> bool {
        let folder = self.folder_of(part);
        folder.read(&part.file).is_ok() && folder.path().join(&part.file.name).ancestors().take(3).all(is_synced)
    }

    /// Stores a copy of a part durably. It returns `false` if what it read is not that part; since files are named
    /// by checksum, those bytes then cannot pass for it.
    pub fn take_part(&self, part: &Part, kind: FileKind, mut from: impl Read, source: &Path) -> Result<bool> {
        let folder = self.folder_of(part);
        let (mut writer, mut buffer) = (folder.create(kind)?, vec![0; COPY_BYTES]);
        let mut left = part.bytes().saturating_sub((HEADER_BYTES + CHECKSUM_BYTES) as u64);
        from.read_exact(&mut buffer[..HEADER_BYTES]).at("fetch", source)?;
        while left > 0 {
            let piece = &mut buffer[..left.min(COPY_BYTES as u64) as usize];
            from.read_exact(piece).at("fetch", source)?;
            writer.write(piece)?;
            left -= piece.len() as u64;
        }
        io::copy(&mut from, &mut io::sink()).at("fetch", source)?;
        let is_right = writer.finish()?.name == part.file.name;
        folder.sync([&part.file]).map(|()| is_right)
    }

    pub fn read_state(&self, part: &Part) -> Result<FeedState> {
        self.folder_of(part).read_json(&part.file)
    }

    /// Swaps to another manifest, whose parts are here. If any cannot be opened, nothing changes. No writer may be at
    /// work.
    pub fn install(&self, manifest: Manifest, extent: Extent) -> Result<()> {
        // A crash may leave the mark on a whole store, but never a store with no history unmarked.
        let mark = self.data.join(REPLICA_MARK);
        if extent == Extent::Served {
            File::create(&mark).at("create", &mark)?;
        }
        self.commit(|view| {
            *view = View::open(&self.data, manifest, view)?;
            view.damage().map_or(Ok(()), |why| Err(StoreError::Damaged { path: self.data.clone(), why: why.clone() }))
        })?;
        if extent == Extent::Whole && mark.exists() {
            fs::remove_file(&mark).at("remove", &mark)?;
        }
        self.sweep();
        Ok(())
    }

    /// Records, in place of earlier ones, manifests that this store has had and that may be found published.
    pub fn note_published<'a>(&self, manifests: impl IntoIterator<Item = &'a Manifest>) -> Result<()> {
        self.note(PUBLISHED, manifests)
    }

    /// Whether this store has grown from `manifest`. Versions cannot tell: a restored backup counts on from its own.
    pub fn has_published(&self, manifest: &Manifest) -> bool {
        self.view().version() >= manifest.version
            && Extent::of(&self.data) == Extent::Whole
            && self.has_noted(PUBLISHED, manifest)
    }

    /// Records, in place of an earlier one, where this store's files may be found published.
    pub fn note_location(&self, location: &str) -> Result<()> {
        self.note(LOCATION, [location])
    }

    pub fn publishes_to(&self, location: &str) -> bool {
        self.has_noted(LOCATION, &location.to_owned())
    }

    /// How many of this store's opt-outs another manifest lacks. The served parts of its opt-outs must be here.
    pub fn opt_outs_lost_by(&self, manifest: &Manifest) -> Result<u64> {
        let (own, file) = (self.view(), manifest.feeds.get(OPT_OUTS));
        let Some(file) = file else { return Ok(own.opt_outs.count()) };
        // An erasure mostly adds one run, and then no key need be read.
        let state = self.read_state(&Part::of_feed(OPT_OUTS, file))?;
        let names: BTreeSet<_> = state.served_files().map(|file| &file.name).collect();
        if own.opt_outs.0.state.served_files().all(|file| names.contains(&file.name)) {
            return Ok(0);
        }
        let alone = Manifest { feeds: [(OPT_OUTS.to_owned(), file.clone())].into(), ..Manifest::default() };
        let (theirs, mut lost) = (View::open(&self.data, alone, &own)?.opt_outs, 0);
        own.opt_outs.scan(KeyRange::ALL, |key| lost += u64::from(!theirs.contains(key)));
        Ok(lost)
    }

    fn note(&self, folder: &str, values: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let folder = Folder::new(self.data.join(folder));
        let files = values.into_iter().map(|value| folder.write_json(FileKind::Layer, &value));
        let files: Vec<Stored> = files.collect::<Result<_>>()?;
        folder.sync(&files).map(|()| folder.sweep(&files))
    }

    fn has_noted<T: DeserializeOwned + PartialEq>(&self, folder: &str, value: &T) -> bool {
        let read = |path: PathBuf| {
            let bytes = disk::read_file(&path)?;
            disk::check(&bytes, &path).and_then(|_| disk::parse_json::<T>(&bytes, &path))
        };
        let mut noted = fs::read_dir(self.data.join(folder)).into_iter().flatten().flatten();
        noted.any(|entry| read(entry.path()).is_ok_and(|noted| noted == *value))
    }

    fn folder_of(&self, part: &Part) -> Folder {
        Folder::new(self.data.join(&part.folder))
    }
}

fn is_synced(path: &Path) -> bool {
    disk::sync_path(path).is_ok()
}

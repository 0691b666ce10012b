//! The feeds and layers at one commit. None of it changes, and the next view shares all that its commit left alone.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rpds::RedBlackTreeMapSync as Map;

use super::differing::differing;
use super::disk::Folder;
use super::envelope::{self, Stored};
use super::error::Result;
use super::feed::Feed;
use super::manifest::Manifest;
use super::part::Part;
use super::paths::{LAYERS, PAGES, feed_folder};
use super::scope::{self, Scope};

#[derive(Clone, Default)]
pub struct View {
    pub manifest: Manifest,
    pub feeds: Map<String, Arc<Feed>>,
    pub layers: Map<String, Arc<Layer>>,
    /// Which of the manifest's feeds and layers it has.
    pub(super) scope: Scope,
    live_bytes: u64,
    /// How many views came before it in this process.
    serial: u64,
    /// How it differs from the one before.
    changes: Changes,
}

pub struct Layer {
    /// Its body, or why that cannot be read.
    pub body: Result<Bytes, String>,
    pub(super) file: Stored,
}

/// The names of the feeds and layers that have been added, changed or removed.
#[derive(Clone, Default)]
pub struct Changes {
    pub feeds: Vec<String>,
    pub layers: Vec<String>,
}

impl View {
    pub fn changes_since(&self, earlier: &View) -> Changes {
        if self.serial == earlier.serial + 1 {
            return self.changes.clone();
        }
        Changes { feeds: differing(&self.feeds, &earlier.feeds), layers: differing(&self.layers, &earlier.layers) }
    }

    /// The pages and layers that the manifest names.
    pub fn parts_outside_feeds(&self) -> impl Iterator<Item = Part> {
        let layers = self.layers.values().map(|layer| Part::new(LAYERS, &layer.file));
        self.manifest.pages().map(|page| Part::new(PAGES, page)).chain(layers)
    }

    pub fn has_damage(&self) -> bool {
        self.feeds.values().any(|feed| feed.damage.is_some()) || self.layers.values().any(|layer| layer.body.is_err())
    }

    /// What all live maps hold.
    pub(super) fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// Opens what a manifest names. A damaged feed or layer is marked, and the others go on.
    pub(super) fn open(data: &Path, manifest: Manifest, scope: Scope) -> Result<View> {
        let mut view = View { manifest, scope, ..View::default().next() };
        view.fit_scope(data)?;
        Ok(view)
    }

    /// Lets go of the feeds and layers that are out of its scope, and opens those in it that it lacks.
    pub(super) fn fit_scope(&mut self, data: &Path) -> Result<()> {
        let (pages, is_partial) = (Folder::new(data.join(PAGES)), scope::is_partial(data));
        for (name, root) in self.manifest.feeds.read(&pages)? {
            match (self.scope.has(&name), self.feeds.contains_key(&name)) {
                (true, false) if is_partial && !data.join(feed_folder(&name)).join(&root.name).exists() => {
                    self.set_feed(&name, Some(Arc::new(Feed::unfetched(&name, &root))));
                }
                (true, false) => self.set_feed(&name, Some(Arc::new(Feed::open(data, &name, &root)?))),
                (false, true) => self.set_feed(&name, None),
                _ => {}
            }
        }
        for (name, file) in self.manifest.layers.read(&pages)? {
            match (self.scope.has(&name), self.layers.contains_key(&name)) {
                (true, false) => self.set_layer(&name, Some(Layer::open(data, file)?)),
                (false, true) => self.set_layer(&name, None),
                _ => {}
            }
        }
        Ok(())
    }

    /// A copy to be changed into the next view.
    pub(super) fn next(&self) -> View {
        let (manifest, feeds, layers) = (self.manifest.clone(), self.feeds.clone(), self.layers.clone());
        View {
            manifest,
            feeds,
            layers,
            scope: self.scope.clone(),
            live_bytes: self.live_bytes,
            serial: self.serial + 1,
            changes: Changes::default(),
        }
    }

    pub(super) fn set_feed(&mut self, name: &str, feed: Option<Arc<Feed>>) {
        self.live_bytes -= self.feeds.get(name).map_or(0, |old| old.live_bytes());
        self.live_bytes += feed.as_ref().map_or(0, |new| new.live_bytes());
        set(&mut self.feeds, name, feed);
        self.changes.feeds.push(name.to_owned());
    }

    pub(super) fn set_layer(&mut self, name: &str, layer: Option<Layer>) {
        set(&mut self.layers, name, layer.map(Arc::new));
        self.changes.layers.push(name.to_owned());
    }

    /// Brings the manifest up to date with a feed that has been set, and makes any new page durable.
    pub(super) fn write_feed_page(&mut self, pages: &Folder, name: &str) -> Result<()> {
        self.manifest.feeds.update(pages, name, &self.feeds, |feed| &feed.document.root)
    }

    /// The same for a layer.
    pub(super) fn write_layer_page(&mut self, pages: &Folder, name: &str) -> Result<()> {
        self.manifest.layers.update(pages, name, &self.layers, |layer| &layer.file)
    }
}

impl Layer {
    pub(super) fn open(data: &Path, file: Stored) -> Result<Layer> {
        let body = match Folder::new(data.join(LAYERS)).read(&file) {
            Ok(bytes) => Ok(bytes.slice_ref(envelope::body(&bytes))),
            Err(error) => Err(error.blame_file()?.to_string()),
        };
        Ok(Layer { body, file })
    }
}

fn set<T>(map: &mut Map<String, T>, name: &str, value: Option<T>) {
    match value {
        Some(value) => map.insert_mut(name.to_owned(), value),
        None => {
            map.remove_mut(name);
        }
    }
}

//! The store at one commit: all that a reader needs, and none of it changes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::catalog::Catalog;
use super::dataset::Dataset;
use super::disk::{CHECKSUM_BYTES, Folder, HEADER_BYTES, Stored};
use super::error::{Result, StoreError};
use super::manifest::{LAYERS, Manifest, OPT_OUTS, feed_folder};
use super::pack::KeyRange;
use super::state::FeedState;
use crate::model::{Day, IdType, Key};

#[derive(Clone, Default)]
pub struct View {
    pub manifest: Manifest,
    pub feeds: BTreeMap<String, Arc<Feed>>,
    pub opt_outs: OptOuts,
    /// Each layer's body, or why it cannot be read.
    pub layers: BTreeMap<String, Result<Bytes, String>>,
}

#[derive(Default)]
pub struct Feed {
    pub state: Arc<FeedState>,
    pub catalog: Arc<Catalog>,
    pub datasets: Vec<Dataset>,
    /// Why it is not served. It then has no dataset, and if the state file is at fault, an empty state.
    pub damage: Option<String>,
    /// Whether the state file could not be read, so that the ledger is unknown.
    pub state_lost: bool,
}

/// The keys of listeners who have opted out: one dataset, whose entries never expire.
#[derive(Clone, Default)]
pub struct OptOuts(pub(super) Arc<Feed>);

impl View {
    /// Opens what a manifest names, reusing what `earlier` already has. A damaged feed is marked, and the others go on.
    pub fn open(data: &Path, manifest: Manifest, earlier: &View) -> Result<View> {
        let mut view = View::default();
        for (name, file) in &manifest.feeds {
            let unchanged = earlier.manifest.feeds.get(name) == Some(file);
            let feed = match earlier.stored_feed(name).filter(|feed| feed.damage.is_none()) {
                Some(feed) if unchanged => feed.clone(),
                earlier => Arc::new(Feed::open(
                    &Folder::new(data.join(feed_folder(name))),
                    name,
                    file,
                    earlier.map(|feed| &**feed),
                )?),
            };
            view.set_feed(feed);
        }
        (view.manifest, view.layers) = (earlier.manifest.clone(), earlier.layers.clone());
        view.open_layers(data, manifest);
        Ok(view)
    }

    /// Takes a manifest, and reads those of its layers that are new.
    pub(super) fn open_layers(&mut self, data: &Path, manifest: Manifest) {
        let folder = Folder::new(data.join(LAYERS));
        self.layers.retain(|name, body| body.is_ok() && self.manifest.layers.get(name) == manifest.layers.get(name));
        for (name, file) in &manifest.layers {
            let read = || folder.read(file).map(|bytes| bytes.slice(HEADER_BYTES..bytes.len() - CHECKSUM_BYTES));
            self.layers.entry(name.clone()).or_insert_with(|| read().map_err(|error| error.to_string()));
        }
        self.manifest = manifest;
    }

    pub fn version(&self) -> u64 {
        self.manifest.version
    }

    pub fn live_bytes(&self) -> u64 {
        self.feeds.values().chain([&self.opt_outs.0]).flat_map(|feed| &feed.datasets).map(Dataset::live_bytes).sum()
    }

    /// A feed, or the opt-outs, by its name in the manifest.
    pub fn stored_feed(&self, name: &str) -> Option<&Arc<Feed>> {
        if name == OPT_OUTS {
            self.manifest.feeds.contains_key(name).then_some(&self.opt_outs.0)
        } else {
            self.feeds.get(name)
        }
    }

    pub(super) fn set_feed(&mut self, feed: Arc<Feed>) {
        match feed.name() {
            OPT_OUTS => self.opt_outs = OptOuts(feed),
            name => drop(self.feeds.insert(name.to_owned(), feed)),
        }
    }
}

impl Feed {
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// What is dated before this is expired today.
    #[inline]
    pub fn cutoff(&self, today: Day) -> Day {
        today.minus(self.state.ttl_days)
    }

    pub fn dataset(&self, id_type: &IdType) -> Option<&Dataset> {
        self.datasets.iter().find(|dataset| dataset.id_type == *id_type)
    }

    /// The last day on which any of its listeners is served.
    pub fn served_through(&self) -> Option<Day> {
        self.datasets.iter().filter_map(|dataset| self.last_day_of(dataset)).max()
    }

    /// The last day on which any listener of one of its datasets is served.
    pub fn last_day_of(&self, dataset: &Dataset) -> Option<Day> {
        dataset.days().into_keys().next_back().map(|day| day.plus(self.state.ttl_days))
    }

    pub(super) fn empty(name: &str) -> Feed {
        Feed { state: Arc::new(FeedState { name: name.to_owned(), ..FeedState::default() }), ..Feed::default() }
    }

    /// It fails only for the opt-outs, without which nothing may be served.
    fn open(folder: &Folder, name: &str, file: &Stored, earlier: Option<&Feed>) -> Result<Feed> {
        let state = folder.read_json::<FeedState>(file).map(Arc::new);
        let known = state.as_ref().ok().cloned();
        match state.and_then(|state| Feed::open_state(folder, state, earlier.unwrap_or(&Feed::default()))) {
            Ok(feed) => Ok(feed),
            Err(error) if name == OPT_OUTS => Err(StoreError::OptOuts(error.into())),
            Err(error) => {
                tracing::error!(feed = name, %error, "the feed is not served");
                let lost = || Arc::new(FeedState { name: name.to_owned(), exists: true, ..FeedState::default() });
                let damage = Some(format!("{error}; restore the file and restart, or rebuild the feed"));
                Ok(Feed { state_lost: known.is_none(), state: known.unwrap_or_else(lost), damage, ..Feed::default() })
            }
        }
    }

    fn open_state(folder: &Folder, state: Arc<FeedState>, earlier: &Feed) -> Result<Feed> {
        let mut datasets = vec![];
        for (id_type, history) in &state.datasets {
            let opened = Dataset::open(folder, id_type, history, state.ttl_days, earlier.dataset(id_type), u64::MAX)?;
            datasets.extend(opened.map(|(dataset, _)| dataset));
        }
        Ok(Feed { catalog: Catalog::open(folder, &state, &earlier.catalog)?, state, datasets, ..Feed::default() })
    }
}

impl OptOuts {
    #[inline]
    pub fn dataset(&self) -> Option<&Dataset> {
        self.0.datasets.first()
    }

    #[inline]
    pub fn contains(&self, key: Key) -> bool {
        self.dataset().is_some_and(|dataset| dataset.find(key).is_some())
    }

    /// Visits a range's keys in order.
    pub fn scan(&self, range: KeyRange, mut visit: impl FnMut(Key)) {
        self.dataset().into_iter().for_each(|dataset| dataset.scan(range, |key, _| visit(key)));
    }

    pub fn count(&self) -> u64 {
        self.dataset().map_or(0, |dataset| dataset.days().values().sum())
    }
}

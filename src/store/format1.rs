//! Reads store format 1, in a data folder or published. It kept the opt-outs as a feed, and had no log.
//!
//! Its tables, runs, taxonomies, segment ids and layers are those of format 2. A feed's state is converted each time it
//! is read, until the feed's next commit writes it anew.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::disk::{self, Folder};
use super::envelope::{self, Stored};
use super::error::{Result, StoreError};
use super::history::History;
use super::index::Index;
use super::log::{Base, Log, Place};
use super::manifest::Manifest;
use super::notes::{self, CONFIRMED, PUBLISHES_TO};
use super::part::Part;
use super::paths::OPT_OUTS;
use super::state::FeedState;
use crate::model::{Day, Environment, IdType};

/// Folders of notes: the last manifests that a loader tried to publish, and where to.
pub(super) const NOTE_FOLDERS: [&str; 2] = ["published", "location"];

/// A manifest of format 1.
#[derive(Debug, Serialize, Deserialize)]
pub struct Format1 {
    store_id: String,
    environment: Environment,
    version: u64,
    scanned: bool,
    folds: u32,
    fold_day: Day,
    feeds: BTreeMap<String, Stored>,
    layers: BTreeMap<String, Stored>,
}

#[derive(Deserialize)]
struct State {
    name: String,
    exists: bool,
    ttl_days: u16,
    segment_ids: Option<Stored>,
    taxonomy: History,
    datasets: BTreeMap<IdType, History>,
}

impl Format1 {
    pub fn manifest(&self) -> Manifest {
        let Format1 { environment, version, scanned, folds, fold_day, .. } = *self;
        let mut feeds = self.feeds.clone();
        feeds.remove(OPT_OUTS);
        Manifest {
            store_id: self.store_id.clone(),
            environment,
            version,
            scanned,
            folds,
            fold_day,
            writers: vec![self.writer()],
            feeds: Index::Inline(feeds),
            layers: Index::Inline(self.layers.clone()),
            ..Manifest::default()
        }
    }

    /// The opt-outs as the base of a log. `read` gives the bytes of the file that names their tables.
    pub fn base<E: From<StoreError>>(&self, read: impl FnOnce(&Part) -> Result<Vec<u8>, E>) -> Result<Base, E> {
        let (file, mut tables) = (self.feeds.get(OPT_OUTS), vec![]);
        if let Some(file) = file {
            let part = Part::of_opt_outs(file);
            let (bytes, path) = (read(&part)?, part.path());
            file.check(&bytes, Path::new(&path))?;
            tables.extend(state(envelope::body(&bytes), Path::new(&path))?.served_files().cloned());
        }
        let seed = format!("{} {}", self.store_id, file.map_or("", |file| &file.name));
        let opt_outs = tables.iter().map(Stored::keys).sum();
        Ok(Base {
            place: Place { version: self.version, commit: self.version, opt_outs, ..Place::start(&seed) },
            tables,
            ..Base::default()
        })
    }

    pub(super) fn stored_base(&self, data: &Path) -> Result<Base> {
        self.base(|part| Ok(disk::read_file(&data.join(part.path()))?.into()))
    }

    /// Writes the files that format 2 adds, and returns the manifest whose commit ends the migration. Until then the
    /// folder is one of format 1, and the migration starts over at each opening.
    pub(super) fn migrate(&self, data: &Path) -> Result<Manifest> {
        let base = self.stored_base(data).map_err(StoreError::of_opt_outs)?;
        let [published, location] = NOTE_FOLDERS.map(|name| Folder::new(data.join(name)));
        if let Some(location) = location.names().find_map(|name| notes::read::<String>(&location.path().join(name))) {
            notes::write(data, PUBLISHES_TO, &location)?;
        }
        // This server had all that was published at some time on the day of its last fold, or later.
        notes::write(data, CONFIRMED, &self.fold_day.start_unix_s())?;
        Log::create(data, base)?;

        let mut manifest = self.manifest();
        let tried = published.names().filter_map(|name| notes::read::<Format1>(&published.path().join(name)));
        manifest.writers.splice(..0, tried.filter(|tried| tried.version <= self.version).map(|tried| tried.writer()));
        Ok(manifest)
    }

    /// Format 1 did not record its writers, so each of its manifests counts as one.
    fn writer(&self) -> (String, u64) {
        (format!("{:032x}", xxh3_128(&envelope::to_json(self))), 0)
    }
}

/// Converts a feed's state. Its annex is `{"format_1": …}` around the whole of the old state.
pub(super) fn state(json: &[u8], path: &Path) -> Result<FeedState> {
    let State { name, exists, ttl_days, segment_ids, taxonomy, datasets } = envelope::from_json(json, path)?;
    let annex = Some(envelope::from_json(&[br#"{"format_1":"#, json, b"}"].concat(), path)?);
    let segment_ids = Vec::from_iter(segment_ids);
    Ok(FeedState { name, exists, ttl_days, segment_ids, taxonomy, datasets, annex, ..FeedState::default() })
}

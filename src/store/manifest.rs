//! The one small file that names what makes up the store. Replacing it is the only commit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::disk::{self, FileKind, Folder, Stored};
use super::error::{At, Result, StoreError};
use crate::model::{Day, Environment};

pub const FILE_NAME: &str = "manifest";
pub(super) const FEEDS: &str = "feeds";
pub(super) const LAYERS: &str = "layers";
/// The opt-outs are stored as a feed is. No partner's feed can have this name.
pub const OPT_OUTS: &str = "opt-outs";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Random, so that two stores are never mixed.
    pub store_id: String,
    pub environment: Environment,
    /// Grows with each change to a feed, the opt-outs or a layer.
    pub version: u64,
    /// Every inbox has been listed and scanned once, so an empty answer is a true one.
    pub scanned: bool,
    /// How many daily folds there have been, and the date of the last.
    pub folds: u32,
    pub fold_day: Day,
    /// Each feed's state file.
    pub feeds: BTreeMap<String, Stored>,
    /// Files of other layers, which the store keeps without reading them.
    pub layers: BTreeMap<String, Stored>,
}

impl Manifest {
    pub(super) fn new(data: &Path, environment: Environment, today: Day) -> Result<Manifest> {
        let mut id = [0; 16];
        getrandom::fill(&mut id)
            .map_err(|error| std::io::Error::other(error.to_string()))
            .at("make an id for", data)?;
        Ok(Manifest { store_id: hex::encode(id), environment, fold_day: today, ..Manifest::default() })
    }

    /// Reads a data folder's manifest. A folder that holds no store yet has none.
    pub fn read(data: &Path) -> Result<Option<Manifest>> {
        let path = data.join(FILE_NAME);
        if !path.try_exists().at("read", &path)? {
            // Starting afresh would sweep away the data, and forget the opt-outs.
            if [FEEDS, OPT_OUTS].iter().any(|folder| data.join(folder).exists()) {
                return Err(StoreError::Damaged {
                    path,
                    why: "it is missing, though the folder has data; restore it".into(),
                });
            }
            return Ok(None);
        }
        let bytes = disk::read_file(&path)?;
        disk::check(&bytes, &path)?;
        disk::parse_json(&bytes, &path).map(Some)
    }

    /// Replaces the manifest. If it fails, the old one stands.
    pub(super) fn replace(&self, data: &Path) -> Result<()> {
        Folder::new(data.to_owned()).write_json(FileKind::Manifest, self).map(drop)
    }
}

/// Where a feed's files are, from the data folder. A hash keeps partners' text out of paths.
pub fn feed_folder(feed: &str) -> PathBuf {
    match feed {
        OPT_OUTS => OPT_OUTS.into(),
        _ => Path::new(FEEDS).join(format!("{:032x}", xxh3_128(feed.as_bytes()))),
    }
}

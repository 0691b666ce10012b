//! Checks every file that a data folder's manifest names. It changes nothing, and needs no lock.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::copy::Extent;
use super::disk::{Folder, Stored};
use super::error::{Result, StoreError};
use super::manifest::{FILE_NAME, LAYERS, Manifest, feed_folder};
use super::state::FeedState;

#[derive(Debug, Default, Serialize)]
pub struct Verified {
    pub version: u64,
    pub files: u64,
    pub bytes: u64,
    pub faults: Vec<Fault>,
}

#[derive(Debug, Serialize)]
pub struct Fault {
    /// The feed or layer that the file belongs to.
    pub owner: String,
    pub error: String,
}

pub fn verify(data: &Path) -> Result<Verified> {
    let missing =
        || StoreError::Damaged { path: data.join(FILE_NAME), why: "it is missing; is this a data folder?".into() };
    let current = || Manifest::read(data)?.ok_or_else(missing);
    let manifest = current()?;
    let mut verified = Verified { version: manifest.version, ..Verified::default() };
    for (name, file) in &manifest.feeds {
        let folder = Folder::new(data.join(feed_folder(name)));
        let state = folder.read_json::<FeedState>(file).unwrap_or_default();
        let files: BTreeMap<_, _> =
            Extent::of(data).files(&state).into_iter().chain([file]).map(|file| (&file.name, file)).collect();
        let faults = verified.check(&folder, name, files.into_values());
        // A server that has committed meanwhile has removed the files that it no longer needs.
        if !faults.is_empty() && current()?.feeds.get(name) == Some(file) {
            verified.faults.extend(faults);
        }
    }
    for (name, file) in &manifest.layers {
        let faults = verified.check(&Folder::new(data.join(LAYERS)), name, [file].into_iter());
        if !faults.is_empty() && current()?.layers.get(name) == Some(file) {
            verified.faults.extend(faults);
        }
    }
    Ok(verified)
}

impl Verified {
    fn check<'a>(&mut self, folder: &Folder, owner: &str, files: impl Iterator<Item = &'a Stored>) -> Vec<Fault> {
        let counted = files.inspect(|file| (self.files, self.bytes) = (self.files + 1, self.bytes + file.bytes));
        let errors = counted.filter_map(|file| folder.read(file).err());
        errors.map(|error| Fault { owner: owner.to_owned(), error: error.to_string() }).collect()
    }
}

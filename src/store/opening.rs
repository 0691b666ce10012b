//! What comes before a data folder is used: taking its lock, and reading, starting or migrating its manifest.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use super::disk::{self, Folder};
use super::envelope::{self, FileKind};
use super::error::{At, Result, StoreError};
use super::format1::Format1;
use super::log::{Base, Contents, Log, Place};
use super::manifest::Manifest;
use super::paths::{EVENTS, FEEDS, LOG, MANIFEST, OPT_OUTS};
use crate::model::{Day, Environment};
use crate::system;

/// A manifest as it is on the disk.
pub(super) enum OnDisk {
    Current(Manifest),
    Format1(Format1),
}

impl OnDisk {
    /// Reads a data folder's manifest. It is `None` if the folder holds no store yet.
    pub fn read(data: &Path) -> Result<Option<OnDisk>> {
        let path = data.join(MANIFEST);
        if !path.try_exists().at("read", &path)? {
            // Starting afresh would sweep away the data, and forget the opt-outs.
            let has_files = |folder: &&str| Folder::new(data.join(folder)).names().next().is_some();
            let has_chunks = data.join(LOG).exists() && !Contents::read(data).is_ok_and(|log| log.is_empty());
            if [FEEDS, OPT_OUTS, EVENTS].iter().any(has_files) || has_chunks {
                return Err(StoreError::damaged(&path, "it is missing, though the folder has data; restore it"));
            }
            return Ok(None);
        }
        let bytes = disk::read_sealed(&path)?;
        Ok(Some(match envelope::format_of(&bytes) {
            1 => OnDisk::Format1(envelope::from_json(envelope::body(&bytes), &path)?),
            _ => OnDisk::Current(envelope::from_json(envelope::body(&bytes), &path)?),
        }))
    }

    pub fn manifest(&self) -> Manifest {
        match self {
            OnDisk::Current(manifest) => manifest.clone(),
            OnDisk::Format1(old) => old.manifest(),
        }
    }
}

/// Returns the folder's manifest, durable and in the present format.
pub(super) fn prepare(data: &Path, environment: Environment, today: Day) -> Result<Manifest> {
    let found = OnDisk::read(data)?;
    let stored = found.as_ref().map_or(environment, |found| found.manifest().environment);
    if stored != environment {
        return Err(StoreError::Environment { path: data.to_owned(), stored, wanted: environment });
    }
    fs::create_dir_all(data.join(FEEDS)).at("write in", data)?;
    let manifest = match found {
        Some(OnDisk::Current(manifest)) => manifest,
        Some(OnDisk::Format1(old)) => replace_manifest(data, old.migrate(data)?)?,
        None => {
            let store_id = random_name::<16>(data)?;
            system::sync(&data.join("..")).at("sync", data)?;
            Log::create(data, Base { place: Place::start(&store_id), ..Base::default() })?;
            replace_manifest(data, Manifest { store_id, environment, fold_day: today, ..Manifest::default() })?
        }
    };
    // The last process may have been killed before it could sync its commit, and what that replaced is about to go.
    system::sync(data).at("sync", data)?;
    Ok(manifest)
}

/// Replaces the manifest on the disk, and hands it back. If that fails, the old manifest stands. The new one is durable
/// once the data folder is synced.
pub(super) fn replace_manifest(data: &Path, manifest: Manifest) -> Result<Manifest> {
    disk::replace(data, MANIFEST, &FileKind::Manifest.seal_json(&manifest)).map(|_| manifest)
}

/// Keeps other processes out of a data folder until it is dropped.
pub(super) struct FolderLock(File);

impl Drop for FolderLock {
    /// Closing the file is not enough: a child process that is just starting may hold a copy of it.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub(super) fn lock(data: &Path) -> Result<FolderLock> {
    let path = data.join("lock");
    let file = fs::create_dir_all(data)
        .and_then(|()| File::options().append(true).create(true).open(&path))
        .at("open", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(FolderLock(file)),
        Err(TryLockError::WouldBlock) => Err(StoreError::Locked { path: data.to_owned() }),
        Err(TryLockError::Error(error)) => Err(error).at("lock", &path),
    }
}

pub(super) fn random_name<const BYTES: usize>(data: &Path) -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string())).at("make an id for", data)?;
    Ok(hex::encode(bytes))
}

//! Measures and copies data folders and published stores.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

/// Space that a server keeps back for a full disk. Its size is fixed, so it would only hide how the rest grows.
const RESERVE: &str = "reserve";

/// A folder's files at one moment, without the reserve.
pub struct Listing(BTreeMap<PathBuf, Metadata>);

impl Listing {
    /// A server may be at work there, so whatever vanishes meanwhile is left out.
    pub fn of(folder: &Path) -> Result<Listing> {
        let mut files = BTreeMap::new();
        for entry in WalkDir::new(folder) {
            let path = entry.map(|entry| entry.into_path()).map_err(io::Error::from);
            match path.and_then(|path| Ok((path.symlink_metadata()?, path))) {
                Ok((file, path)) if file.is_file() && !path.ends_with(RESERVE) => _ = files.insert(path, file),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("cannot list {}", folder.display())),
            }
        }
        Ok(Listing(files))
    }

    /// Counts blocks, as `du` does. Like `du`, it misses files that are open but have no name.
    pub fn disk_bytes(&self) -> f64 {
        self.0.values().map(|file| file.blocks() * 512).sum::<u64>() as f64
    }

    /// The size of the largest table.
    pub fn table_bytes(&self) -> Result<f64> {
        let tables = self.0.iter().filter(|(path, _)| path.extension().is_some_and(|ending| ending == "table"));
        Ok(tables.map(|(_, file)| file.len()).max().context("the data folder has no table")? as f64)
    }

    /// The whole size of each file that is new or has changed.
    pub fn bytes_since(&self, earlier: &Listing) -> f64 {
        let stamp = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        let changed = self.0.iter().filter(|(path, file)| earlier.0.get(*path).map(stamp) != Some(stamp(file)));
        changed.map(|(_, file)| file.len()).sum::<u64>() as f64
    }
}

/// Links would not do for a data folder, since a server appends to its log.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let path = to.join(entry.path().strip_prefix(from)?);
        if entry.file_type().is_dir() {
            fs::create_dir_all(path)?;
        } else {
            fs::copy(entry.path(), path)?;
        }
    }
    Ok(())
}

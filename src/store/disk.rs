//! Write-once files: their envelope, and the steps that make them durable.
//!
//! ```text
//! "segmentd" │ format: u32 │ kind: u32 │ body │ xxh3-128 of all before it
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::error::{At, Result, StoreError};
use crate::model::Day;
use crate::system::{self, HUGE_PAGE_BYTES};

pub const FORMAT: u32 = 1;
const MAGIC: &[u8; 8] = b"segmentd";
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const CHECKSUM_BYTES: usize = 16;
/// A table is written in whole, aligned huge pages, which lets the kernel cache and map it in them. Other files are
/// written in small pieces, since a lookup cannot interrupt a write.
const PIECE_BYTES: usize = 128 << 10;
/// A smaller file is read, not mapped: a process may have only so many mappings.
const MAP_FROM_BYTES: u64 = 256 << 10;
#[cfg(target_os = "linux")]
const MANY_FILES: usize = 256;
pub(super) const TEMPORARY_PREFIX: &str = ".segmentd-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Manifest = 1,
    State,
    SegmentIds,
    Taxonomy,
    Run,
    Table,
    Layer,
    Spill,
}

/// A reference to a write-once file, which is named by its checksum.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    pub bytes: u64,
    /// For a run or a table: how many listeners it has, by their newest day.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub days: BTreeMap<Day, u64>,
}

/// One folder of write-once files, with one writer at a time.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The files written through this value. It is `None` until one is begun.
    written: Mutex<Option<BTreeSet<String>>>,
}

pub struct FileWriter<'a> {
    folder: &'a Folder,
    kind: FileKind,
    file: NamedTempFile,
    buffer: Vec<u8>,
    written: u64,
    hash: Xxh3Default,
}

impl FileKind {
    pub(super) fn name(self, checksum: u128) -> String {
        match self {
            FileKind::Manifest => super::manifest::FILE_NAME.to_owned(),
            FileKind::SegmentIds => format!("{checksum:032x}.ids"),
            kind => format!("{checksum:032x}.{kind:?}").to_lowercase(),
        }
    }
}

impl Stored {
    pub fn keys(&self) -> u64 {
        self.days.values().sum()
    }
}

impl Folder {
    /// The folder is made when its first file is.
    pub fn new(path: PathBuf) -> Folder {
        Folder { path, written: Mutex::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn create(&self, kind: FileKind) -> Result<FileWriter<'_>> {
        self.written.lock().get_or_insert_default();
        step().and_then(|()| fs::create_dir_all(&self.path)).at("create", &self.path)?;
        let file =
            tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(&self.path).at("write in", &self.path)?;
        let buffer = [&MAGIC[..], &FORMAT.to_le_bytes(), &(kind as u32).to_le_bytes()].concat();
        Ok(FileWriter { folder: self, kind, file, buffer, written: 0, hash: Xxh3Default::new() })
    }

    /// A file with no name, which is gone once it is closed.
    pub fn scratch(&self) -> Result<File> {
        fs::create_dir_all(&self.path).and_then(|()| tempfile::tempfile_in(&self.path)).at("write in", &self.path)
    }

    pub fn write_json(&self, kind: FileKind, value: &impl Serialize) -> Result<Stored> {
        let mut writer = self.create(kind)?;
        writer.write(&serde_json::to_vec(value).at("write in", &self.path)?)?;
        writer.finish()
    }

    /// A file's bytes, envelope included. Checking them also makes them resident.
    pub fn read(&self, stored: &Stored) -> Result<Bytes> {
        let path = self.path.join(&stored.name);
        let bytes = read_file(&path)?;
        if bytes.len() as u64 != stored.bytes {
            return Err(StoreError::Damaged {
                path,
                why: format!("it has {} bytes, not {}", bytes.len(), stored.bytes),
            });
        }
        if !stored.name.starts_with(&format!("{:032x}", check(&bytes, &path)?)) {
            return Err(StoreError::Damaged { path, why: "it holds another file's content".into() });
        }
        Ok(bytes)
    }

    pub fn read_json<T: DeserializeOwned>(&self, stored: &Stored) -> Result<T> {
        parse_json(&self.read(stored)?, &self.path.join(&stored.name))
    }

    pub(super) fn was_written(&self) -> bool {
        self.written.lock().is_some()
    }

    /// Makes the new files among `wanted` durable, with the folder and its own entry.
    pub(super) fn sync<'a>(&self, wanted: impl IntoIterator<Item = &'a Stored>) -> Result<()> {
        let mut unsynced = self.written.lock().replace(BTreeSet::new()).unwrap_or_default();
        let files: Vec<_> = wanted.into_iter().filter(|stored| unsynced.remove(&stored.name)).collect();
        // Each sync waits for the disk, so for a backlog of files one of the whole file system is far quicker.
        #[cfg(target_os = "linux")]
        if files.len() > MANY_FILES {
            return step().and_then(|()| Ok(rustix::fs::syncfs(File::open(&self.path)?)?)).at("sync", &self.path);
        }
        files.iter().try_for_each(|stored| sync_path(&self.path.join(&stored.name)))?;
        self.path.ancestors().take(2).try_for_each(sync_path)
    }

    /// Removes every file but `keep`. What cannot be removed now is tried again after the next commit.
    pub(super) fn sweep<'a>(&self, keep: impl IntoIterator<Item = &'a Stored>) {
        let keep: BTreeSet<_> = keep.into_iter().map(|stored| &*stored.name).collect();
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let is_kept = entry.file_name().to_str().is_some_and(|name| keep.contains(name));
            if !is_kept && let Err(error) = step().and_then(|()| fs::remove_file(entry.path())) {
                tracing::warn!(path = ?entry.path(), %error, "cannot remove an old file");
            }
        }
    }
}

impl FileWriter<'_> {
    /// Where the next byte goes.
    pub fn position(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        let piece_bytes = if self.kind == FileKind::Table { HUGE_PAGE_BYTES } else { PIECE_BYTES };
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(piece_bytes - self.buffer.len()));
            self.buffer.extend_from_slice(now);
            if self.buffer.len() == piece_bytes {
                self.hash.update(&self.buffer);
                self.flush()?;
            }
            bytes = later;
        }
        Ok(())
    }

    /// Gives the file its name. It is not durable until its folder is synced.
    pub fn finish(mut self) -> Result<Stored> {
        self.hash.update(&self.buffer);
        let checksum = self.hash.digest128();
        self.buffer.extend_from_slice(&checksum.to_le_bytes());
        self.flush()?;
        let name = self.kind.name(checksum);
        let path = self.folder.path.join(&name);
        // A name that is in use may be committed, and must never stand for bytes that a power cut could lose.
        if self.kind == FileKind::Manifest || path.exists() {
            step().and_then(|()| self.file.as_file().sync_all()).at("write", &path)?;
        }
        step().at("write", &path)?;
        self.file.persist(&path).at("write", &path)?;
        self.folder.written.lock().get_or_insert_default().insert(name.clone());
        Ok(Stored { name, bytes: self.written, days: BTreeMap::new() })
    }

    fn flush(&mut self) -> Result<()> {
        if self.buffer.len() == HUGE_PAGE_BYTES {
            system::warm_huge_page();
        }
        step().and_then(|()| self.file.as_file().write_all(&self.buffer)).at("write in", &self.folder.path)?;
        self.written += self.buffer.len() as u64;
        if self.kind != FileKind::Spill && self.written.is_multiple_of(HUGE_PAGE_BYTES as u64) {
            system::start_writeback(self.file.as_file(), self.written - HUGE_PAGE_BYTES as u64, HUGE_PAGE_BYTES);
        }
        self.buffer.clear();
        Ok(())
    }
}

pub(super) fn read_file(path: &Path) -> Result<Bytes> {
    let read = || -> io::Result<Bytes> {
        let (mut file, mut bytes) = (File::open(path)?, vec![]);
        if file.metadata()?.len() >= MAP_FROM_BYTES {
            return Ok(Bytes::from_owner(system::map(&file)?));
        }
        file.read_to_end(&mut bytes)?;
        Ok(bytes.into())
    };
    read().at("read", path)
}

/// Checks a file's envelope, and returns its checksum.
pub(super) fn check(bytes: &[u8], path: &Path) -> Result<u128> {
    let damaged = |why: &str| StoreError::Damaged { path: path.to_owned(), why: why.into() };
    let Some((content, checksum)) = bytes.split_last_chunk().filter(|(content, _)| content.len() >= HEADER_BYTES)
    else {
        return Err(damaged("it is cut short"));
    };
    if !content.starts_with(MAGIC) {
        return Err(damaged("it does not start as a segmentd file does"));
    }
    let found = u32::from_le_bytes([content[8], content[9], content[10], content[11]]);
    match (xxh3_128(content) == u128::from_le_bytes(*checksum), found) {
        (true, FORMAT) => Ok(u128::from_le_bytes(*checksum)),
        (true, _) => Err(StoreError::Newer { path: path.to_owned(), found }),
        (false, FORMAT) => Err(damaged("its checksum does not match")),
        (false, _) => {
            Err(damaged(&format!("its checksum does not match, and it claims store format {found}, not {FORMAT}")))
        }
    }
}

/// Reads the body of a file whose envelope has been checked.
pub(super) fn parse_json<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T> {
    serde_json::from_slice(&bytes[HEADER_BYTES..bytes.len() - CHECKSUM_BYTES])
        .map_err(|error| StoreError::Damaged { path: path.to_owned(), why: error.to_string() })
}

pub(super) fn sync_path(path: &Path) -> Result<()> {
    step().and_then(|()| File::open(path)?.sync_all()).at("sync", path)
}

/// Comes before each change to the disk, so that tests can fail or crash at every one. Other builds have nothing here.
fn step() -> io::Result<()> {
    fail::fail_point!("disk", |how| match how.as_deref() {
        Some("crash") => std::process::exit(86),
        _ => Err(io::ErrorKind::StorageFull.into()),
    });
    Ok(())
}

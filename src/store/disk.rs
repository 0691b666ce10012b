//! Folders of write-once files, the few files that are replaced, and the steps that make either durable.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3Default;

use super::envelope::{self, CHECKSUM_BYTES, FileKind, Stored};
use super::error::{At, Result};
use crate::system::{self, HUGE_PAGE_BYTES, Step, WarmPage, step};

/// A table is written in whole, aligned huge pages, which lets the kernel cache and map it in them. Other files are
/// written in small pieces, since a lookup cannot interrupt a write.
const WRITE_BYTES: usize = 128 << 10;
const COPY_BYTES: u64 = 256 << 10;
/// A smaller file is read, not mapped: a process may have only so many mappings.
pub(super) const MAP_FROM_BYTES: u64 = 256 << 10;
/// With more files than this to sync, the whole file system is synced instead.
#[cfg(target_os = "linux")]
const MANY_FILES: usize = 256;
pub(super) const TEMPORARY_PREFIX: &str = ".segmentd-";

/// One folder of write-once files, with one writer at a time.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The files written through this value and not yet synced. It is `None` until one is begun.
    unsynced: Mutex<Option<BTreeSet<String>>>,
}

pub(super) struct FileWriter<'a> {
    folder: &'a Folder,
    kind: FileKind,
    file: NamedTempFile,
    buffer: Vec<u8>,
    written: u64,
    hash: Xxh3Default,
    /// For a table: pages that other threads have made ready for its next writes.
    pub warm_pages: Vec<WarmPage>,
}

impl Folder {
    /// The folder is made when its first file is.
    pub fn new(path: PathBuf) -> Folder {
        Folder { path, unsynced: Mutex::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A file with no name, which is gone once it is closed.
    pub fn scratch(&self) -> Result<File> {
        fs::create_dir_all(&self.path).and_then(|()| tempfile::tempfile_in(&self.path)).at("write in", &self.path)
    }

    pub fn read_json<T: DeserializeOwned>(&self, stored: &Stored) -> Result<T> {
        envelope::from_json(envelope::body(&self.read(stored)?), &self.path.join(&stored.name))
    }

    /// A file's bytes, envelope included. Checking them also makes them resident.
    pub(super) fn read(&self, stored: &Stored) -> Result<Bytes> {
        let path = self.path.join(&stored.name);
        let bytes = read_file(&path)?;
        stored.check(&bytes, &path).map(|()| bytes)
    }

    pub(super) fn create(&self, kind: FileKind) -> Result<FileWriter<'_>> {
        self.unsynced.lock().get_or_insert_default();
        let file = temporary_in(&self.path)?;
        Ok(FileWriter {
            folder: self,
            kind,
            file,
            buffer: kind.header(),
            written: 0,
            hash: Xxh3Default::new(),
            warm_pages: vec![],
        })
    }

    pub(super) fn write(&self, kind: FileKind, body: &[u8]) -> Result<Stored> {
        let mut writer = self.create(kind)?;
        writer.write(body)?;
        writer.finish()
    }

    pub(super) fn write_json(&self, kind: FileKind, value: &impl Serialize) -> Result<Stored> {
        self.write(kind, &envelope::to_json(value))
    }

    /// Copies a whole file of this size from `source`. The copy is named by what was read, so a spoiled one cannot pass
    /// for the original.
    pub(super) fn copy(&self, kind: FileKind, mut from: impl Read, bytes: u64, source: &Path) -> Result<Stored> {
        let mut writer = self.create(kind)?;
        let mut buffer = vec![0; bytes.min(COPY_BYTES) as usize];
        // The copy keeps the header of the format that it was written in.
        writer.buffer.clear();
        let mut left = bytes.saturating_sub(CHECKSUM_BYTES as u64);
        while left > 0 {
            let piece = &mut buffer[..left.min(COPY_BYTES) as usize];
            from.read_exact(piece).at("fetch", source)?;
            writer.write(piece)?;
            left -= piece.len() as u64;
        }
        // What is left is the original's checksum. The writer adds its own.
        io::copy(&mut from, &mut io::sink()).at("fetch", source)?;
        writer.finish()
    }

    /// Whether any file has been begun through this value, even one that was never finished.
    pub(super) fn was_written(&self) -> bool {
        self.unsynced.lock().is_some()
    }

    /// Makes the new files among `wanted` durable, with their names and the folder's own.
    pub(super) fn sync<'a>(&self, wanted: impl IntoIterator<Item = &'a Stored>) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        let is_new = |name: &&String| unsynced.as_ref().is_some_and(|names| names.contains(*name));
        let names: BTreeSet<_> = wanted.into_iter().map(|stored| &stored.name).filter(is_new).collect();
        sync_files(&Vec::from_iter(names.iter().map(|name| self.path.join(name))))?;
        if let Some(unsynced) = &mut *unsynced {
            unsynced.retain(|name| !names.contains(name));
        }
        Ok(())
    }

    /// The names of all its files.
    pub(super) fn names(&self) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    }

    /// Removes every file but `keep`.
    pub(super) fn sweep<'a>(&self, keep: impl IntoIterator<Item = &'a Stored>) {
        let keep: BTreeSet<_> = keep.into_iter().map(|stored| &stored.name).collect();
        self.names().filter(|name| !keep.contains(name)).for_each(|name| self.discard(&name));
    }

    /// Removes a file that is of no more use. If that fails, a later sweep tries again.
    pub(super) fn discard(&self, name: &str) {
        if let Err(error) = remove(&self.path.join(name)) {
            tracing::warn!(%error, "an old file stays");
        }
    }
}

impl FileWriter<'_> {
    /// Where the next byte goes.
    pub fn position(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        let write_bytes = if self.kind == FileKind::Table { HUGE_PAGE_BYTES } else { WRITE_BYTES };
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(write_bytes - self.buffer.len()));
            self.buffer.extend_from_slice(now);
            if self.buffer.len() == write_bytes {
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
        if path.exists() {
            system::sync(self.file.path()).at("write", &path)?;
        }
        rename(self.file, &path)?;
        self.folder.unsynced.lock().get_or_insert_default().insert(name.clone());
        Ok(Stored { name, bytes: self.written, days: BTreeMap::new() })
    }

    fn flush(&mut self) -> Result<()> {
        if self.buffer.len() == HUGE_PAGE_BYTES {
            // The write below is given the huge page that is freed here. See `WarmPage`.
            drop(self.warm_pages.pop().unwrap_or_else(WarmPage::touch));
        }
        append(self.file.as_file(), &self.buffer, &self.folder.path).at("write in", &self.folder.path)?;
        self.written += self.buffer.len() as u64;
        if self.kind != FileKind::Spill && self.written.is_multiple_of(HUGE_PAGE_BYTES as u64) {
            system::start_writeback(self.file.as_file(), self.written - HUGE_PAGE_BYTES as u64, HUGE_PAGE_BYTES);
        }
        self.buffer.clear();
        Ok(())
    }
}

/// Makes files durable, with their names and those of their folders.
pub(super) fn sync_files(paths: &[PathBuf]) -> Result<()> {
    // Each sync waits for the disk, so for a backlog of files one of the whole file system is far quicker.
    #[cfg(target_os = "linux")]
    if paths.len() > MANY_FILES {
        return system::sync_all(&paths[0]).at("sync", &paths[0]);
    }
    for path in paths {
        system::sync(path).at("sync", path)?;
    }
    let folders: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
    for folder in &folders {
        system::sync(folder).at("sync", folder)?;
    }
    for parent in BTreeSet::from_iter(folders.iter().filter_map(|folder| folder.parent())) {
        system::sync(parent).at("sync", parent)?;
    }
    Ok(())
}

/// Puts new content under a name in one step, and returns the open file. After a power cut the name has the old
/// content or the new, until the folder is synced.
pub(super) fn replace(folder: &Path, name: &str, bytes: &[u8]) -> Result<File> {
    let file = temporary_in(folder)?;
    let path = folder.join(name);
    append(file.as_file(), bytes, &path).at("write", &path)?;
    system::sync(file.path()).at("write", &path)?;
    rename(file, &path)
}

/// Like [`replace`], but a power cut after it returns leaves the new content.
pub(super) fn replace_durably(folder: &Path, name: &str, bytes: &[u8]) -> Result<File> {
    let file = replace(folder, name, bytes)?;
    system::sync(folder).at("sync", folder).map(|()| file)
}

/// Removes a file. One that is not there is no error.
pub(super) fn remove(path: &Path) -> Result<()> {
    match step(Step::Change, path).and_then(|()| fs::remove_file(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.at("remove", path),
    }
}

pub(super) fn append(mut file: &File, bytes: &[u8], path: &Path) -> io::Result<()> {
    step(Step::Grow(bytes.len() as u64), path)?;
    file.write_all(bytes)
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

/// Reads a file that no [`Stored`] refers to, such as the manifest, and checks its envelope.
pub(super) fn read_sealed(path: &Path) -> Result<Bytes> {
    let bytes = read_file(path)?;
    envelope::check(&bytes, path).map(|_| bytes)
}

fn temporary_in(folder: &Path) -> Result<NamedTempFile> {
    step(Step::Change, folder).and_then(|()| fs::create_dir_all(folder)).at("create", folder)?;
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(folder).at("write in", folder)
}

fn rename(file: NamedTempFile, path: &Path) -> Result<File> {
    step(Step::Change, path).at("write", path)?;
    file.persist(path).at("write", path)
}

//! A bucket that is a local folder.

use std::fmt;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::OFlags;
use walkdir::WalkDir;
use xxhash_rust::xxh3::xxh3_128;

use super::object::{BucketError, Listing, Object, Pointer, check_pointer_size, replaced};
use crate::system;

#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
}

/// Reads a file, and fails if the file is not the listed version from start to end.
pub struct FileReader {
    file: File,
    object: Object,
    left_bytes: u64,
}

impl Folder {
    pub fn new(root: &str) -> Folder {
        // Going through the components drops a trailing slash, so that one folder has one name.
        Folder { root: Path::new(root).components().collect() }
    }

    pub fn inner(&self, name: &str) -> Folder {
        Folder { root: self.root.join(name) }
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.root.try_exists(), Ok(false))
    }

    pub fn list(&self) -> io::Result<Listing> {
        // The walk would take a root that is a file for an entry, and one that is missing for a vanished file.
        fs::read_dir(&self.root)?;
        let mut listing = Listing::default();
        let walk = WalkDir::new(&self.root).follow_links(true).into_iter().filter_entry(|entry| {
            // A volume's `lost+found` can be read only by root, and must not make the listing incomplete.
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "lost+found";
            !(entry.depth() > 0 && is_hidden && entry.file_type().is_dir())
        });
        for entry in walk {
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    let path = entry.path().strip_prefix(&self.root).map_err(io::Error::other)?;
                    match if_there(fs::metadata(entry.path())) {
                        Ok(Some(file)) => listing.objects.push(object(&path.to_string_lossy(), &file)),
                        Ok(None) => {}
                        Err(error) => listing.unreadable.push(unreadable(entry.path(), error)),
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    let path = error.path().unwrap_or(&self.root);
                    match error.io_error() {
                        // A link to nothing is reported, since it may stand for a whole volume that is not mounted.
                        Some(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => {}
                        Some(cause) => listing.unreadable.push(unreadable(path, cause)),
                        None => listing.unreadable.push(unreadable(path, "it links to a folder that holds it")),
                    }
                }
            }
        }
        Ok(listing)
    }

    pub fn find(&self, path: &str) -> io::Result<Option<Object>> {
        let found = if_there(fs::metadata(self.root.join(path)))?;
        Ok(found.filter(Metadata::is_file).map(|file| object(path, &file)))
    }

    pub fn read(&self, object: &Object, range: &Range<u64>) -> io::Result<FileReader> {
        let mut file = if_there(open(&self.root.join(&object.path)))?.ok_or_else(replaced)?;
        file.seek(SeekFrom::Start(range.start))?;
        let reader = FileReader { file, object: object.clone(), left_bytes: range.end - range.start };
        reader.check()?;
        Ok(reader)
    }

    pub fn upload(&self, path: &str, mut file: &File) -> io::Result<()> {
        file.rewind()?;
        self.write(path, file)
    }

    pub fn delete(&self, path: &str) -> io::Result<()> {
        if_there(fs::remove_file(self.root.join(path))).map(drop)
    }

    pub fn pointer(&self, path: &str) -> io::Result<Option<Pointer>> {
        let Some(mut file) = if_there(open(&self.root.join(path)))? else { return Ok(None) };
        check_pointer_size(file.metadata()?.len())?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Some(Pointer { version: version_of(&bytes), bytes }))
    }

    /// Gives the new version, or `None` if the pointer is not as expected.
    pub fn swap(&self, path: &str, expected: Option<&Pointer>, bytes: &[u8]) -> io::Result<Option<String>> {
        // The lock cannot be on the pointer, which each write replaces. It is in a dot-folder to stay out of listings.
        let locks = self.root.join(".locks");
        fs::create_dir_all(&locks)?;
        let lock = File::create(locks.join("pointers"))?;
        lock.lock()?;
        if self.pointer(path)?.as_ref() != expected {
            return Ok(None);
        }
        self.write(path, bytes)?;
        Ok(Some(version_of(bytes)))
    }

    /// Writes under a temporary name and renames, so that no reader and no crash sees part of a file.
    fn write(&self, path: &str, mut content: impl Read) -> io::Result<()> {
        let target = self.root.join(path);
        let parent = target.parent().unwrap_or(&self.root);
        fs::create_dir_all(parent)?;
        // The umask decides who may read, as for any file: replicas can run as another user.
        let mut temporary = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(parent)?;
        io::copy(&mut content, temporary.as_file_mut())?;
        system::sync(temporary.path())?;
        temporary.persist(&target)?;
        let mut folders = parent.ancestors().take_while(|folder| folder.starts_with(&self.root));
        folders.try_for_each(|folder| system::sync(folder))
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}

impl FileReader {
    fn check(&self) -> io::Result<()> {
        let now = self.file.metadata()?;
        if now.len() == self.object.size && stamp(&now) == self.object.stamp { Ok(()) } else { Err(replaced()) }
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&self.file).take(self.left_bytes).read(buffer)?;
        self.left_bytes -= count as u64;
        // A decoder may stop at the last byte and never ask for the end of the file.
        if count == 0 || self.left_bytes == 0 {
            self.check()?;
        }
        Ok(count)
    }
}

/// Opens a regular file. A FIFO that has taken its place is refused without waiting for a writer.
fn open(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn object(path: &str, file: &Metadata) -> Object {
    let (seconds, nanoseconds) = (file.mtime(), file.mtime_nsec()).max((file.ctime(), file.ctime_nsec()));
    let changed = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    Object { path: path.to_owned(), size: file.len(), stamp: stamp(file), changed, is_dated_by_start: false }
}

fn stamp(file: &Metadata) -> String {
    format!("{}.{:09}-{}.{:09}", file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec())
}

/// A pointer's version is its content, since two quick writes can get the same times.
fn version_of(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn unreadable(path: &Path, cause: impl fmt::Display) -> String {
    BucketError::new(path.display(), cause).to_string()
}

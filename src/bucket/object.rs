//! What either kind of bucket gives back: listings, objects, pointers and errors.

use std::time::SystemTime;
use std::{fmt, io};

/// What a bucket held when it was listed. A listing is not one snapshot.
#[derive(Debug, Default)]
pub struct Listing {
    /// In order of path. Nothing under a folder whose name starts with a dot is here.
    pub objects: Vec<Object>,
    /// A message for each sub-folder or link that could not be read.
    pub unreadable: Vec<String>,
}

/// One version of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// Relative to the bucket's root, with `/` between folders.
    pub path: String,
    pub size: u64,
    /// With the size, tells this version from any other: the ETag, or a file's times of modification and change.
    pub stamp: String,
    /// When this version arrived. Copying tools set a file's modification time back, so its change time counts too.
    pub changed: SystemTime,
    /// It is a multipart upload, which S3 dates by its start, so it may have arrived well after `changed`.
    pub is_dated_by_start: bool,
}

/// A small object that is only ever replaced on condition, as it stood when it was read or written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub bytes: Vec<u8>,
    pub(super) version: String,
}

/// Why a bucket could not be used, in one line.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub struct BucketError {
    location: String,
    cause: String,
}

impl BucketError {
    pub(super) fn new(location: impl fmt::Display, cause: impl fmt::Display) -> BucketError {
        BucketError { location: one_line(location), cause: one_line(cause) }
    }
}

/// A pointer is read into memory, so a wrong file in its place must not be read whole.
const POINTER_LIMIT_BYTES: u64 = 64 << 20;

pub(super) fn check_pointer_size(size: u64) -> io::Result<()> {
    if size > POINTER_LIMIT_BYTES {
        return Err(io::Error::other(format!("it has {size} bytes, and a pointer has at most {POINTER_LIMIT_BYTES}")));
    }
    Ok(())
}

pub(super) fn replaced() -> io::Error {
    io::Error::other("it was replaced or removed while it was read")
}

/// File names and a server's messages are other people's text, and errors end up in logs and terminals.
pub(super) fn one_line(text: impl fmt::Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

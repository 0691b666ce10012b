//! What every stored file has around its body, and how one file refers to another.
//!
//! ```text
//! "segmentd" │ format: u32 │ kind: u32 │ body │ xxh3-128 of all before it
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::error::{Result, StoreError};
use crate::model::Day;

/// The format that is written. A file keeps the format that it was written in, and every earlier one is read.
pub const FORMAT: u32 = 2;
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const CHECKSUM_BYTES: usize = 16;
const MAGIC: &[u8; 8] = b"segmentd";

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
    Page,
    Piece,
    Pieces,
    Log,
    Base,
    Chunk,
    Note,
    Lifts,
    Audit,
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

impl FileKind {
    pub(super) fn name(self, checksum: u128) -> String {
        match self {
            FileKind::SegmentIds => format!("{checksum:032x}.ids"),
            kind => format!("{checksum:032x}.{kind:?}").to_lowercase(),
        }
    }

    /// The kind of write-once file that has this name, if a store could have given it.
    pub(super) fn of(name: &str) -> Option<FileKind> {
        use FileKind::*;
        let checksum = u128::from_str_radix(name.get(..32)?, 16).ok()?;
        let kinds = [State, SegmentIds, Taxonomy, Run, Table, Layer, Page, Piece, Pieces, Lifts];
        kinds.into_iter().find(|kind| kind.name(checksum) == name)
    }

    pub(super) fn header(self) -> Vec<u8> {
        [&MAGIC[..], &FORMAT.to_le_bytes(), &(self as u32).to_le_bytes()].concat()
    }

    /// The whole of a file that has this body.
    pub(super) fn seal(self, body: &[u8]) -> Vec<u8> {
        let mut bytes = self.header();
        bytes.extend_from_slice(body);
        bytes.extend_from_slice(&xxh3_128(&bytes).to_le_bytes());
        bytes
    }

    pub(super) fn seal_json(self, value: &impl Serialize) -> Vec<u8> {
        self.seal(&to_json(value))
    }
}

impl Stored {
    pub fn keys(&self) -> u64 {
        self.days.values().sum()
    }

    /// Checks that `bytes`, which came from `path`, are this file.
    pub(super) fn check(&self, bytes: &[u8], path: &Path) -> Result<()> {
        if bytes.len() as u64 != self.bytes {
            return Err(StoreError::damaged(path, format!("it has {} bytes, not {}", bytes.len(), self.bytes)));
        }
        if !self.name.starts_with(&format!("{:032x}", check(bytes, path)?)) {
            return Err(StoreError::damaged(path, "it holds another file's content"));
        }
        Ok(())
    }
}

/// Checks a file's envelope, and returns its checksum.
pub(super) fn check(bytes: &[u8], path: &Path) -> Result<u128> {
    let damaged = |why: &str| StoreError::damaged(path, why);
    let Some((content, checksum)) = bytes.split_last_chunk().filter(|(content, _)| content.len() >= HEADER_BYTES)
    else {
        return Err(damaged("it is cut short"));
    };
    if !content.starts_with(MAGIC) {
        return Err(damaged("it does not start as a segmentd file does"));
    }
    let checksum = u128::from_le_bytes(*checksum);
    match (xxh3_128(content) == checksum, format_of(bytes)) {
        (true, ..=FORMAT) => Ok(checksum),
        (true, found) => Err(StoreError::Newer { path: path.to_owned(), found, known: FORMAT }),
        (false, ..=FORMAT) => Err(damaged("its checksum does not match")),
        (false, found) => Err(damaged(&format!("its checksum does not match, and it claims store format {found}"))),
    }
}

/// The format of a file whose envelope has been checked.
pub(super) fn format_of(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[8], bytes[9], bytes[10], bytes[11]])
}

/// The body of a file whose envelope has been checked.
pub(super) fn body(bytes: &[u8]) -> &[u8] {
    &bytes[HEADER_BYTES..bytes.len() - CHECKSUM_BYTES]
}

/// The checksum that a whole file ends with.
pub(super) fn checksum(bytes: &[u8]) -> u128 {
    bytes.last_chunk().map_or(0, |last| u128::from_le_bytes(*last))
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("stored maps have text for keys")
}

/// Reads JSON that came from the file at `path`.
pub(super) fn from_json<T: DeserializeOwned>(json: &[u8], path: &Path) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| StoreError::damaged(path, error))
}

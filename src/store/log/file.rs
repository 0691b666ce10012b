//! The log's file in a data folder. It is appended to, and replaced at each snapshot.
//!
//! ```text
//! file:    header │ frames: the base, and then each chunk
//! header:  an envelope around synced bytes: u64
//! frame:   length: u32 │ an envelope
//! ```
//! The header says how much of the file is known to have been synced. A fault within that much is damage. One after it
//! is a torn write, which nobody was told had succeeded.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::chunk::{Base, Chunk};
use super::state::{Ancestry, LogState, Versions};
use crate::model::Clock;
use crate::store::disk::{self, Folder};
use crate::store::envelope::{self, CHECKSUM_BYTES, FileKind, HEADER_BYTES};
use crate::store::error::{At, Result, StoreError};
use crate::store::events::Events;
use crate::store::opt_outs::OptOuts;
use crate::store::paths::{EVENTS, LOG, OPT_OUTS};
use crate::system::{self, Step, step};

const FILE_HEADER_BYTES: usize = HEADER_BYTES + 8 + CHECKSUM_BYTES;

/// What the file holds.
pub(in crate::store) struct Contents {
    pub(super) start: Start,
    pub(super) chunks: Vec<Chunk>,
    /// Where the last whole frame ends.
    whole_bytes: u64,
    synced_bytes: u64,
}

/// The first frame.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Start {
    pub base: Base,
    pub versions: Versions,
    #[serde(default)]
    pub ancestry: Ancestry,
}

pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    bytes: u64,
    synced_bytes: u64,
}

impl Contents {
    pub fn read(data: &Path) -> Result<Contents> {
        let path = data.join(LOG);
        let bytes = Bytes::from(fs::read(&path).at("read", &path)?);
        let header = &bytes[..bytes.len().min(FILE_HEADER_BYTES)];
        envelope::check(header, &path)?;
        let synced_bytes = envelope::body(header).first_chunk().map_or(u64::MAX, |count| u64::from_le_bytes(*count));

        let (first, mut at) = frame(&bytes, FILE_HEADER_BYTES, &path)?;
        envelope::check(&first, &path)?;
        let start: Start = envelope::from_json(envelope::body(&first), &path)?;
        let mut chunks: Vec<Chunk> = vec![];
        loop {
            let last = chunks.last().map_or(&start.base.place, |chunk| &chunk.place);
            let next = frame(&bytes, at, &path).and_then(|(frame, end)| match Chunk::read(frame, &path)? {
                chunk if chunk.follows(last) => Ok((chunk, end)),
                _ => Err(StoreError::damaged(&path, "a chunk does not follow the one before it")),
            });
            match next {
                Ok((chunk, end)) => {
                    chunks.push(chunk);
                    at = end;
                }
                Err(error) if (at as u64) < synced_bytes => return Err(error),
                Err(_) => return Ok(Contents { start, chunks, whole_bytes: at as u64, synced_bytes }),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.base().tables.is_empty() && self.base().events.is_empty()
    }

    pub fn base(&self) -> &Base {
        &self.start.base
    }

    /// Opens the base's tables, and applies the chunks. It fails if the log ends before `log_version`.
    pub fn state(&self, data: &Path, log_version: u64, clock: &Clock) -> Result<LogState> {
        let Start { base, versions, ancestry } = self.start.clone();
        let opt_outs = OptOuts::open(&Folder::new(data.join(OPT_OUTS)), &base.tables, base.lifts.as_ref())?;
        let events = Events::open(&Folder::new(data.join(EVENTS)), &base.events, clock)?;
        let mut state = LogState { opt_outs, events, place: base.place, versions, ancestry, withheld: None };
        for record in self.chunks.iter().flat_map(|chunk| &chunk.events) {
            state.events.prepare(record, clock);
            state.apply_record(record);
        }
        state.apply(&self.chunks);
        if state.version() < log_version {
            let why = format!("it ends at version {}, and the manifest needs {log_version}", state.version());
            return Err(StoreError::damaged(&data.join(LOG), why));
        }
        Ok(state)
    }
}

impl LogFile {
    /// Opens the file that `contents` were read from, and drops any torn write from its end.
    pub fn open(data: &Path, contents: &Contents) -> Result<LogFile> {
        let (path, bytes) = (data.join(LOG), contents.whole_bytes);
        let mut file = File::options().write(true).open(&path).at("open", &path)?;
        if file.seek(SeekFrom::End(0)).at("open", &path)? > bytes {
            step(Step::Change, &path).and_then(|()| file.set_len(bytes)).at("write", &path)?;
            file.seek(SeekFrom::End(0)).at("open", &path)?;
        }
        let mut log = LogFile { path, file, bytes, synced_bytes: contents.synced_bytes };
        // A process may have been killed between a write and its sync. A repeated erase will rely on that chunk.
        log.sync()?;
        Ok(log)
    }

    /// Replaces the file durably.
    pub fn write<'a>(data: &Path, start: &Start, chunks: impl IntoIterator<Item = &'a Chunk>) -> Result<LogFile> {
        let first = FileKind::Base.seal_json(start);
        let frames = frames([&first[..]].into_iter().chain(chunks.into_iter().map(|chunk| &chunk.bytes[..])));
        let bytes = (FILE_HEADER_BYTES + frames.len()) as u64;
        let file = disk::replace_durably(data, LOG, &[header(bytes), frames].concat())?;
        Ok(LogFile { path: data.join(LOG), file, bytes, synced_bytes: bytes })
    }

    /// Appends chunks, without a sync. If that fails, the file's end is unknown until [`LogFile::take_back`] succeeds.
    pub fn append(&mut self, chunks: &[Chunk]) -> Result<()> {
        let frames = frames(chunks.iter().map(|chunk| &chunk.bytes[..]));
        disk::append(&self.file, &frames, &self.path).at("write", &self.path)?;
        self.bytes += frames.len() as u64;
        Ok(())
    }

    /// Drops what an append that failed has left.
    pub fn take_back(&mut self) -> io::Result<()> {
        step(Step::Change, &self.path)?;
        self.file.set_len(self.bytes)?;
        self.file.seek(SeekFrom::End(0)).map(drop)
    }

    /// Makes what has been appended durable. If that fails, the file's end is unknown, and this value must not be used
    /// again.
    pub fn sync(&mut self) -> Result<()> {
        if self.synced_bytes == self.bytes {
            return Ok(());
        }
        system::sync(&self.path).at("sync", &self.path)?;
        self.synced_bytes = self.bytes;
        // The header needs no sync of its own: an older one only vouches for less.
        let _ = step(Step::Change, &self.path).and_then(|()| self.file.write_all_at(&header(self.bytes), 0));
        Ok(())
    }
}

fn header(synced_bytes: u64) -> Vec<u8> {
    FileKind::Log.seal(&synced_bytes.to_le_bytes())
}

fn frames<'a>(envelopes: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = vec![];
    for envelope in envelopes {
        bytes.extend_from_slice(&(envelope.len() as u32).to_le_bytes());
        bytes.extend_from_slice(envelope);
    }
    bytes
}

/// The envelope in the frame at `at`, and where the frame ends.
fn frame(bytes: &Bytes, at: usize, path: &Path) -> Result<(Bytes, usize)> {
    let length = bytes.get(at..).and_then(<[u8]>::first_chunk).map(|length| u32::from_le_bytes(*length) as usize);
    match length.map(|length| at + 4 + length) {
        Some(end) if end <= bytes.len() => Ok((bytes.slice(at + 4..end), end)),
        _ => Err(StoreError::damaged(path, "it is cut short")),
    }
}

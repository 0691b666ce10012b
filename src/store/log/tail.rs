//! The end of the log, as whoever changes it holds it: the last base, the chunks since, and the file that has both.

use std::path::Path;
use std::time::Instant;

use super::chunk::Chunk;
use super::file::{LogFile, Start};
use crate::store::envelope::Stored;
use crate::store::error::Result;

/// What a chunk takes in memory beside its bytes.
const CHUNK_OVERHEAD_BYTES: u64 = 800;

pub(in crate::store) struct Tail {
    /// The version of the last commit.
    pub commit: u64,
    /// A published commit that this store is about to adopt in place of that one.
    pub adopting: Option<u64>,
    pub(super) start: Start,
    /// The chunks after the base, and before them any that are still to be sent.
    pub(super) chunks: Vec<Chunk>,
    /// What those of them with writes take in memory.
    pub(super) write_bytes: u64,
    /// On a loader that publishes: the number of the last chunk that was sent.
    pub(super) sent: Option<u64>,
    /// `None` when the file may differ from `start` and `chunks`, and has to be written again.
    pub(super) file: Option<LogFile>,
    /// The log has moved to another place, so `start` and `chunks` no longer add up to it.
    pub(super) needs_snapshot: bool,
    /// Since when some write has been in no table.
    pub(super) unwritten_since: Option<Instant>,
    /// An events feed has been dropped, or has left the scope, since the last snapshot. The next one frees its files.
    pub(super) has_dropped: bool,
    pub(super) last_snapshot: Instant,
    /// Events' files that the file on the disk may name, though `start` does not.
    pub(super) doubtful_files: Vec<Stored>,
}

impl Tail {
    pub(super) fn new(commit: u64, start: Start, chunks: Vec<Chunk>, file: LogFile) -> Tail {
        let write_bytes = chunks.iter().map(write_bytes).sum();
        Tail {
            commit,
            adopting: None,
            start,
            chunks,
            write_bytes,
            sent: None,
            file: Some(file),
            needs_snapshot: false,
            unwritten_since: (write_bytes > 0).then(Instant::now),
            has_dropped: false,
            last_snapshot: Instant::now(),
            doubtful_files: vec![],
        }
    }

    /// The version of the commit that a new chunk follows.
    pub(super) fn last_commit(&self) -> u64 {
        self.adopting.unwrap_or(self.commit)
    }

    /// Whether the file on the disk has all of the log.
    pub(super) fn is_saved(&self) -> bool {
        self.file.is_some() && !self.needs_snapshot
    }

    pub(super) fn keep(&mut self, chunks: Vec<Chunk>) {
        self.write_bytes += chunks.iter().map(write_bytes).sum::<u64>();
        self.chunks.extend(chunks);
    }

    /// Gives up the chunks up to this number. They are returned, so that the caller can free them outside the lock.
    pub(super) fn let_go_through(&mut self, number: u64) -> Vec<Chunk> {
        let later = self.chunks.split_off(self.chunks.partition_point(|chunk| chunk.place.number <= number));
        self.write_bytes = later.iter().map(write_bytes).sum();
        std::mem::replace(&mut self.chunks, later)
    }

    /// Adds chunks to the file, or writes the whole file again if it is in doubt. If that fails, the file lacks them.
    pub(super) fn append(&mut self, data: &Path, new: &[Chunk]) -> Result<()> {
        let Some(file) = &mut self.file else {
            let later = self.chunks.iter().filter(|chunk| chunk.place.number > self.start.base.place.number);
            self.file = Some(LogFile::write(data, &self.start, later.chain(new))?);
            return Ok(());
        };
        let appended = file.append(new);
        // On a full disk there may be no room to write the whole file again, and opt-outs must still go in.
        if appended.is_err() && file.take_back().is_err() {
            self.file = None;
        }
        appended
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        let synced = self.file.as_mut().map_or(Ok(()), LogFile::sync);
        if synced.is_err() {
            self.file = None;
        }
        synced
    }
}

fn write_bytes(chunk: &Chunk) -> u64 {
    if chunk.has_writes() { chunk.bytes.len() as u64 + CHUNK_OVERHEAD_BYTES } else { 0 }
}

//! Writes a pack's index. How wide its offsets are is known only at the end, so whole ones are kept until then.

use std::io::{Read, Seek, Write};

use tempfile::SpooledTempFile;

use super::disk::{FileWriter, Folder};
use super::error::{At, Result};
use super::pack::{BASE_BYTES, BUCKETS_A_BASE};

/// More offsets than fit in this wait on disk.
const IN_MEMORY_BYTES: usize = 64 << 20;
const READ_OFFSETS: usize = 1 << 14;

pub(super) struct IndexWriter<'a> {
    folder: &'a Folder,
    /// Where each bucket starts, and the last one ends.
    offsets: SpooledTempFile,
    count: usize,
    last: u64,
    /// The first of each [`BUCKETS_A_BASE`] offsets.
    bases: Vec<u64>,
}

impl IndexWriter<'_> {
    pub fn new(folder: &Folder, start: u64) -> Result<IndexWriter<'_>> {
        let offsets = tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, folder.path());
        let mut writer = IndexWriter { folder, offsets, count: 0, last: 0, bases: vec![] };
        writer.extend(start, &[0])?;
        Ok(writer)
    }

    /// Adds buckets by where they end, counting from `start`. An empty one may give 0.
    pub fn extend(&mut self, start: u64, ends: &[usize]) -> Result<()> {
        let mut bytes = vec![[0; BASE_BYTES]; ends.len()];
        for (bytes, end) in bytes.iter_mut().zip(ends) {
            self.last = self.last.max(start + *end as u64);
            bytes.copy_from_slice(&self.last.to_le_bytes()[..BASE_BYTES]);
            if self.count.is_multiple_of(BUCKETS_A_BASE) {
                self.bases.push(self.last);
            }
            self.count += 1;
        }
        if self.last >= 1 << (8 * BASE_BYTES) {
            return Err(std::io::Error::other("one table or run cannot pass 1 TiB")).at("write in", self.folder.path());
        }
        self.offsets.write_all(bytes.as_flattened()).at("write in", self.folder.path())
    }

    /// Writes the index and its bases, joining each `stride` buckets into one. It returns the index's width.
    pub fn write(mut self, file: &mut FileWriter, stride: usize) -> Result<usize> {
        let bases = Vec::from_iter(self.bases.iter().copied().step_by(stride));
        let spans = bases.iter().zip(bases[1..].iter().chain([&self.last])).map(|(base, next)| next - base);
        let width = spans.max().unwrap_or(0).max(1).ilog2() as usize / 8 + 1;

        self.offsets.rewind().at("read in", self.folder.path())?;
        let (mut block, mut out) = (vec![[0; BASE_BYTES]; self.count.min(stride.max(READ_OFFSETS))], vec![]);
        for first in (0..self.count).step_by(block.len()) {
            block.truncate(self.count - first);
            self.offsets.read_exact(block.as_flattened_mut()).at("read in", self.folder.path())?;
            for (bucket, &[a, b, c, d, e]) in (first / stride..).zip(block.iter().step_by(stride)) {
                let offset = u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]) - bases[bucket / BUCKETS_A_BASE];
                out.extend_from_slice(&offset.to_le_bytes());
                out.truncate(out.len() - 8 + width);
            }
            file.write(&out)?;
            out.clear();
        }
        for base in bases {
            file.write(&base.to_le_bytes()[..BASE_BYTES])?;
        }
        Ok(width)
    }
}

//! Sorts a delivery's records into a run, spilling to disk past a memory budget.

use super::disk::{self, Folder};
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::gather::Gather;
use super::opt_outs::OptOuts;
use super::pack::{Pack, WHOLE_KEY_BYTES, read_entry};
use super::pack_writer::{Outline, range_bits, write_entry, write_pack};
use crate::model::{Coded, Day, Key, Op, SegmentNo, coalesce, write_group};

const PART_BITS: u32 = 9;
const PARTS: usize = 1 << PART_BITS;
/// Past this, one part of a batch and of the spills beside it would be too much to sort at once.
const SPLIT_FINER_FROM_BYTES: u64 = 2 << 30;
/// A part may always hold this much before it counts as crowded.
const CROWDED_FROM_BYTES: u64 = 4 << 20;

/// Collects one thread's records from one chunk of text.
#[derive(Default)]
pub struct BatchBuilder {
    entries: Vec<u8>,
    /// Each entry's part of the key range, and its length.
    places: Vec<(u16, u32)>,
    group: Vec<u8>,
}

/// Records, split by their keys' top bits but otherwise in line order.
pub struct Batch {
    entries: Vec<u8>,
    starts: Box<[u32; PARTS + 1]>,
    records: u64,
}

/// Turns all of one listener's bytes into its groups in the run.
pub type Reduce<'a> = &'a (dyn Fn(&[u8], &mut Vec<u8>) + Sync);

pub struct Sorter<'a> {
    folder: &'a Folder,
    opt_outs: &'a OptOuts,
    budget_bytes: u64,
    /// With none, the records are groups already, and those of one listener are coalesced.
    reduce: Option<Reduce<'a>>,
    batches: Vec<Batch>,
    batch_bytes: u64,
    /// What the batches hold of each part.
    part_bytes: Vec<u64>,
    spills: Vec<Pack>,
    spill_bytes: u64,
    records: u64,
}

impl BatchBuilder {
    #[inline(always)]
    pub fn push(&mut self, key: Key, op: Op, day: Day, numbers: &[SegmentNo]) {
        let mut group = std::mem::take(&mut self.group);
        group.clear();
        write_group(&mut group, op, day, numbers);
        self.push_bytes(key, &group);
        self.group = group;
    }

    /// Adds bytes for a sorter with a [`Reduce`] of its own.
    #[inline(always)]
    pub fn push_bytes(&mut self, key: Key, bytes: &[u8]) {
        let start = self.entries.len();
        write_entry(&mut self.entries, key, WHOLE_KEY_BYTES, bytes);
        self.places.push((key.top(PART_BITS) as u16, (self.entries.len() - start) as u32));
    }

    pub fn take(&mut self) -> Batch {
        let mut starts = Box::new([0; PARTS + 1]);
        self.places.iter().for_each(|&(part, len)| starts[usize::from(part)] += len);
        starts.iter_mut().fold(0, |start, len| start + std::mem::replace(len, start));
        let (mut next, mut rest) = (*starts, &self.entries[..]);
        let mut entries = vec![0; rest.len() + 16];
        for &(part, len) in &self.places {
            let (entry, at) = (rest.split_off(..len as usize).unwrap_or_default(), &mut next[usize::from(part)]);
            entries[*at as usize..][..entry.len()].copy_from_slice(entry);
            *at += len;
        }
        let records = self.places.len() as u64;
        self.entries.clear();
        self.places.clear();
        Batch { entries, starts, records }
    }
}

impl<'a> Sorter<'a> {
    pub fn new(folder: &'a Folder, opt_outs: &'a OptOuts, budget_bytes: u64, reduce: Option<Reduce<'a>>) -> Sorter<'a> {
        Sorter {
            folder,
            opt_outs,
            budget_bytes,
            reduce,
            batches: vec![],
            batch_bytes: 0,
            part_bytes: vec![0; PARTS],
            spills: vec![],
            spill_bytes: 0,
            records: 0,
        }
    }

    /// Batches must come in line order.
    pub fn push(&mut self, batch: Batch) -> Result<()> {
        if batch.records == 0 {
            return Ok(());
        }
        self.records += batch.records;
        self.batch_bytes += (batch.entries.len() + size_of_val(&*batch.starts)) as u64;
        let parts = self.part_bytes.iter_mut().zip(batch.starts.windows(2));
        parts.for_each(|(bytes, ends)| *bytes += u64::from(ends[1] - ends[0]));
        self.batches.push(batch);
        // Sorting a part takes several times its size, and one id on millions of rows would put all in one part.
        let crowded_bytes = (self.budget_bytes / PARTS as u64 * 4).max(CROWDED_FROM_BYTES);
        let is_crowded = self.part_bytes.iter().any(|&bytes| bytes > crowded_bytes);
        if is_crowded || self.batch_bytes > self.budget_bytes { self.spill() } else { Ok(()) }
    }

    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    /// Writes the run, without listeners who have opted out.
    pub fn finish(mut self) -> Result<Stored> {
        if self.spill_bytes > SPLIT_FINER_FROM_BYTES && !self.batches.is_empty() {
            self.spill()?;
        }
        let bits = range_bits(self.batch_bytes + self.spill_bytes);
        let range_bits = if self.batches.is_empty() { bits } else { bits.min(PART_BITS) };
        self.write(Outline { kind: FileKind::Run, max_keys: self.records, range_bits }, &self.spills)
    }

    fn spill(&mut self) -> Result<()> {
        let max_keys = self.batches.iter().map(|batch| batch.records).sum();
        let range_bits = range_bits(self.batch_bytes).min(PART_BITS);
        let stored = self.write(Outline { kind: FileKind::Spill, max_keys, range_bits }, &[])?;
        (self.batches, self.batch_bytes) = (vec![], 0);
        self.part_bytes.fill(0);
        self.spill_bytes += stored.bytes;
        self.spills.push(Pack::open(self.folder, &stored)?);
        // The mapping keeps the bytes for as long as they are needed.
        disk::remove(&self.folder.path().join(&stored.name))
    }

    fn write(&self, outline: Outline, spills: &[Pack]) -> Result<Stored> {
        let (stored, _) =
            write_pack(self.folder, outline, |state: &mut (Gather, Vec<u8>, Vec<u8>), range, section| {
                let (gather, joined, reduced) = state;
                gather.push_packs(spills, range);
                let parts = range.parts(PART_BITS);
                for batch in &self.batches {
                    let mut at = batch.starts[parts.start] as usize;
                    while at < batch.starts[parts.end] as usize {
                        let (key, coded, next) = read_entry(&batch.entries, at, WHOLE_KEY_BYTES);
                        gather.push(Key(key), spills.len(), coded);
                        at = next;
                    }
                }
                gather.drain(range, |key, items| {
                    if self.opt_outs.contains(key) {
                        return;
                    }
                    if let ([only], None) = (items, self.reduce) {
                        return section.push(key, only.coded);
                    }
                    joined.clear();
                    items.iter().for_each(|item| joined.extend_from_slice(item.coded.bytes()));
                    reduced.clear();
                    match self.reduce {
                        None => coalesce(Coded::new(joined), reduced),
                        Some(reduce) if outline.kind == FileKind::Run => reduce(joined, reduced),
                        Some(_) => return section.push_bytes(key, joined),
                    }
                    section.push(key, Coded::new(reduced));
                });
            })?;
        Ok(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_listener_on_very_many_rows_is_coalesced_long_before_the_budget() {
        let (scratch, opt_outs) = (tempfile::tempdir().unwrap(), OptOuts::default());
        let (folder, mut batch) = (Folder::new(scratch.path().into()), BatchBuilder::default());
        let mut sorter = Sorter::new(&folder, &opt_outs, 512 << 20, None);
        for _ in 0..40 {
            (0..10_000).for_each(|_| batch.push(Key(7), Op::Set, Day::default(), &[SegmentNo(1)]));
            sorter.push(batch.take()).unwrap();
        }
        assert!(sorter.batch_bytes < CROWDED_FROM_BYTES && sorter.spills.len() == 1);
        assert_eq!(sorter.finish().unwrap().keys(), 1);
    }
}

//! Sorts a delivery's records into a run, spilling to disk past a memory budget.

use super::disk::{self, Folder};
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::gather::{Gather, Item, sizes_to_starts};
use super::opt_outs::OptOuts;
use super::pack::Pack;
use super::pack_entry::EntryFormat;
use super::pack_writer::{Outline, range_bits, write_pack};
use crate::model::{Coded, Day, IdType, Key, Op, SegmentNo, coalesce, join_alike, write_group};
use crate::system::prefetch;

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
    /// It is chosen at the first record, whose day and operation are taken as the usual ones.
    format: Option<EntryFormat>,
}

/// Records, split by their keys' top bits but otherwise in line order.
pub struct Batch {
    entries: Vec<u8>,
    starts: Box<[u32; PARTS + 1]>,
    records: u64,
    format: EntryFormat,
}

/// Turns all of one listener's bytes into its groups in the run.
pub type Reduce<'a> = &'a (dyn Fn(&[u8], &mut Vec<u8>) + Sync);

/// See [`super::Draft::may_hold`].
pub type MayHold<'a> = &'a (dyn Fn(&IdType, Key) -> bool + Sync);

pub struct Sorter<'a> {
    folder: &'a Folder,
    opt_outs: &'a OptOuts,
    /// The id type that the run is for, and what tells whether its dataset has a listener.
    onto: Option<(IdType, MayHold<'a>)>,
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
    spilled_records: u64,
    usual: (Day, Op),
}

impl BatchBuilder {
    #[inline(always)]
    pub fn push(&mut self, key: Key, op: Op, day: Day, numbers: &[SegmentNo]) {
        let format = self.format.get_or_insert_with(|| EntryFormat::for_buckets(0, (day, op)));
        let start = self.entries.len();
        if format.usual() != (day, op) || !format.write_bare(&mut self.entries, key, numbers) {
            self.group.clear();
            write_group(&mut self.group, op, day, numbers);
            format.write_whole(&mut self.entries, key, Coded::new(&self.group));
        }
        self.places.push((key.top(PART_BITS) as u16, (self.entries.len() - start) as u32));
    }

    /// Adds bytes for a sorter with a [`Reduce`] of its own. `day` is the one that most of its groups will have.
    #[inline(always)]
    pub fn push_bytes(&mut self, key: Key, day: Day, bytes: &[u8]) {
        let format = self.format.get_or_insert_with(|| EntryFormat::for_buckets(0, (day, Op::Stamp)));
        let start = self.entries.len();
        format.write_whole(&mut self.entries, key, Coded::new(bytes));
        self.places.push((key.top(PART_BITS) as u16, (self.entries.len() - start) as u32));
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Makes a batch of the records so far, and leaves the builder empty.
    pub fn take(&mut self) -> Batch {
        let mut starts = Box::new([0; PARTS + 1]);
        self.places.iter().for_each(|&(part, len)| starts[usize::from(part)] += len);
        sizes_to_starts(&mut starts[..]);
        // Entries are put in order first, and then copied in that order. Each copy may then run past its entry's end.
        let (mut firsts, mut from) = ([0_u32; PARTS], 0);
        self.places.iter().for_each(|&(part, _)| firsts[usize::from(part)] += 1);
        sizes_to_starts(&mut firsts);
        let mut ordered = vec![(0, 0); self.places.len()];
        for (part, len) in self.places.drain(..) {
            let place = &mut firsts[usize::from(part)];
            ordered[*place as usize] = (from, len);
            *place += 1;
            from += len;
        }
        let mut entries = Vec::with_capacity(self.entries.len() + 64 + 16);
        for &(from, len) in &ordered {
            Coded::prefix(&self.entries[from as usize..], len as usize, Default::default()).write_to(&mut entries);
        }
        entries.extend_from_slice(&[0; 16]);
        self.entries.clear();
        let format = self.format.take().unwrap_or_else(|| EntryFormat::for_buckets(0, Default::default()));
        Batch { entries, starts, records: ordered.len() as u64, format }
    }
}

impl<'a> Sorter<'a> {
    pub fn onto(self, id_type: &IdType, may_hold: MayHold<'a>) -> Sorter<'a> {
        Sorter { onto: Some((id_type.clone(), may_hold)), ..self }
    }

    pub fn new(folder: &'a Folder, opt_outs: &'a OptOuts, budget_bytes: u64, reduce: Option<Reduce<'a>>) -> Sorter<'a> {
        Sorter {
            folder,
            opt_outs,
            onto: None,
            budget_bytes,
            reduce,
            batches: vec![],
            batch_bytes: 0,
            part_bytes: vec![0; PARTS],
            spills: vec![],
            spill_bytes: 0,
            records: 0,
            spilled_records: 0,
            usual: Default::default(),
        }
    }

    /// Adds a batch, and spills if too much is then held. Batches must come in line order.
    pub fn push(&mut self, batch: Batch) -> Result<()> {
        if batch.records == 0 {
            return Ok(());
        }
        self.records += batch.records;
        self.usual = batch.format.usual();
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

    /// The memory that a spill would free.
    pub fn held_bytes(&self) -> u64 {
        self.batch_bytes
    }

    pub fn held_records(&self) -> u64 {
        self.records - self.spilled_records
    }

    /// Writes the run, without listeners who have opted out.
    pub fn finish(mut self) -> Result<Stored> {
        if self.spill_bytes > SPLIT_FINER_FROM_BYTES && !self.batches.is_empty() {
            self.spill()?;
        }
        let bits = range_bits(self.batch_bytes + self.spill_bytes);
        let range_bits = if self.batches.is_empty() { bits } else { bits.min(PART_BITS) };
        self.write(Outline { kind: FileKind::Run, max_keys: self.records, range_bits, usual: self.usual }, &self.spills)
    }

    /// Sorts the batches that it holds into a file, and frees them.
    pub fn spill(&mut self) -> Result<()> {
        let max_keys = self.held_records();
        self.spilled_records = self.records;
        let range_bits = range_bits(self.batch_bytes).min(PART_BITS);
        let stored = self.write(Outline { kind: FileKind::Spill, max_keys, range_bits, usual: self.usual }, &[])?;
        self.batches = vec![];
        self.batch_bytes = 0;
        self.part_bytes.fill(0);
        self.spill_bytes += stored.bytes;
        self.spills.push(Pack::open(self.folder, &stored)?);
        // The open pack keeps the bytes for as long as they are needed.
        disk::remove(&self.folder.path().join(&stored.name))
    }

    /// The rows of a listener who has opted out are left out. But if the dataset still has an entry for them, and those
    /// rows would take segments away, the run must empty it. Otherwise an unerase would serve those segments again.
    #[cold]
    fn day_to_empty(&self, key: Key, items: &[Item]) -> Option<Day> {
        let (id_type, may_hold) = self.onto.as_ref()?;
        let mut day = None;
        for item in items {
            item.coded.for_each_group(&mut vec![], |head, _| {
                if matches!(head.op, Op::Set | Op::Remove) {
                    day = Some(head.day);
                }
            });
        }
        day.filter(|_| may_hold(id_type, key))
    }

    fn write(&self, outline: Outline, spills: &[Pack]) -> Result<Stored> {
        let (stored, _) = write_pack(
            self.folder,
            outline,
            |state: &mut (Gather, Vec<u8>, Vec<u8>, Vec<SegmentNo>), range, section| {
                let (gather, joined, reduced, numbers) = state;
                gather.push_packs(spills, range);
                let parts = range.parts(PART_BITS);
                for (index, batch) in self.batches.iter().enumerate() {
                    // Each batch has only a few lines of this range, and none is in the cache.
                    if let Some([soon, .., later]) = self.batches[index..].get(4..=8) {
                        prefetch(&later.starts[..], parts.start);
                        (0..5).for_each(|line| prefetch(&soon.entries, soon.starts[parts.start] as usize + 64 * line));
                    }
                    let mut at = batch.starts[parts.start] as usize;
                    while at < batch.starts[parts.end] as usize {
                        let (key, coded, next) = batch.format.read(&batch.entries, at);
                        gather.push(Key(key), spills.len(), coded);
                        at = next;
                    }
                }
                gather.drain(range, |key, items| {
                    if self.opt_outs.contains(key) {
                        reduced.clear();
                        if let Some(day) = self.day_to_empty(key, items) {
                            write_group(reduced, Op::Set, day, &[]);
                            section.push(key, Coded::new(reduced));
                        }
                        return;
                    }
                    if let ([only], None) = (items, self.reduce) {
                        return section.push(key, only.coded);
                    }
                    reduced.clear();
                    if self.reduce.is_none() && join_alike(items.iter().map(|item| item.coded), numbers, reduced) {
                        return section.push(key, Coded::new(reduced));
                    }
                    joined.clear();
                    items.iter().for_each(|item| item.coded.write_to(joined));
                    match self.reduce {
                        None => coalesce(Coded::new(joined), reduced),
                        Some(reduce) if outline.kind == FileKind::Run => reduce(joined, reduced),
                        Some(_) => return section.push_bytes(key, joined),
                    }
                    section.push(key, Coded::new(reduced));
                });
            },
        )?;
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

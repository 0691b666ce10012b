//! The keys of listeners who have opted out: a few tables, and the keys that came since those were written.
//!
//! The set only grows, and no key is in it twice. Each table is many times the size of the next, so a snapshot mostly
//! rewrites only the smallest, and what an erase costs does not depend on how many came before it. [`Lifts`] says how an
//! opt-out is undone all the same, and what a mark is.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use ahash::AHashSet;
use bytes::Bytes;

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::gather::Gather;
use super::lifts::{Lift, Lifts};
use super::pack::{KeyRange, Pack, Residence};
use super::pack_writer::{Outline, range_bits, write_pack};
use crate::model::{Coded, Id, IdType, Key};

/// A table stays apart while it has more than this many times the keys of all that is smaller.
const TABLE_RATIO: u64 = 8;
/// Smaller tables are always merged, since each costs a lookup one more probe.
const SMALLEST_TABLE_KEYS: u64 = 1 << 14;
const ENTRY_BYTES: u64 = 12;

#[derive(Clone, Default)]
pub struct OptOuts {
    /// The largest first.
    tables: Vec<OptOutTable>,
    recent: Arc<Recent>,
    pub lifts: Lifts,
}

/// It changes whenever the keys that are opted out do: `marks` with an erase, and `lifts` with an unerase.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Revision {
    pub marks: u64,
    pub lifts: u64,
}

/// A pack whose keys have opted out. What its entries hold is not read.
#[derive(Clone)]
pub struct OptOutTable {
    pub(super) file: Stored,
    pack: Arc<Pack>,
    /// It was fetched, and has yet to be written to this disk.
    is_in_memory: bool,
}

#[derive(Default)]
struct Recent {
    keys: AHashSet<Key>,
    sorted: OnceLock<Vec<Key>>,
}

impl OptOuts {
    #[inline(always)]
    pub fn contains(&self, key: Key) -> bool {
        self.has_mark(key) && !self.is_lifted(key)
    }

    /// One of [`IdType::former_ids`] that has opted out.
    #[inline(always)]
    pub fn former_id(&self, id_type: &IdType, value: &[u8]) -> Option<Id> {
        let may_have = matches!(id_type, IdType::Other(_)) && self.mark_count() > 0;
        if !may_have {
            return None;
        }
        id_type.former_ids(value).into_iter().find(|id| self.contains(id.key))
    }

    /// The tables that [`OptOuts::contains`] reads.
    #[inline(always)]
    pub fn packs(&self) -> impl Iterator<Item = &Pack> {
        self.tables.iter().map(|table| &*table.pack)
    }

    /// Visits a range's keys, in no order. Among them are the marks of later erases, which are no listener's key.
    pub fn for_each(&self, range: KeyRange, mut visit: impl FnMut(Key)) {
        self.for_each_mark(range, |key| {
            if !self.is_lifted(key) {
                visit(key);
            }
        });
    }

    /// Readies its tables for lookups. See [`Pack::keep_resident`].
    pub fn keep_resident(&self, lock: bool) {
        self.mapped().for_each(|pack| pack.keep_resident(lock));
    }

    pub fn add_residence(&self, sum: &mut Residence) {
        self.mapped().for_each(|pack| pack.add_residence(sum));
    }

    /// How many keys are opted out.
    pub fn count(&self) -> u64 {
        self.mark_count().saturating_sub(self.lifts.total_marks())
    }

    pub fn revision(&self) -> Revision {
        Revision { marks: self.mark_count(), lifts: self.lifts.fingerprint() }
    }

    /// How many marks are stored, lifted ones too. It never falls.
    pub fn mark_count(&self) -> u64 {
        self.tables.iter().map(|table| table.file.keys()).sum::<u64>() + self.recent_count()
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.table_files().any(|own| own.name == name)
    }

    /// Whether a run or a table has a listener who has opted out. The smaller of the two is walked.
    pub(super) fn overlaps(&self, pack: &Pack, pack_keys: u64) -> bool {
        let mut found = false;
        if self.mark_count() < pack_keys {
            self.for_each(KeyRange::ALL, |key| found |= pack.get(key).is_some());
        } else {
            pack.for_each(KeyRange::ALL, |key, _| found |= self.contains(key));
        }
        found
    }

    /// Opens tables that have no key in common.
    pub(super) fn open(folder: &Folder, files: &[Stored], lifts: Option<&Stored>) -> Result<OptOuts> {
        let lifts = lifts.map(|file| Lifts::open(folder, file)).transpose()?.unwrap_or_default();
        let tables = files.iter().map(|file| OptOutTable::open(folder, file.clone())).collect::<Result<_>>()?;
        Ok(OptOuts { tables, lifts, ..OptOuts::default() })
    }

    pub(super) fn table_files(&self) -> impl Iterator<Item = &Stored> {
        self.tables.iter().map(|table| &table.file)
    }

    /// How many of its keys are in no table.
    pub(super) fn recent_count(&self) -> u64 {
        self.recent.keys.len() as u64
    }

    /// The mark that would opt a key out, unless it is stored already.
    pub(super) fn mark_for(&self, key: Key) -> Option<Key> {
        Some(Lift { key, marks: self.lifts.marks_of(key) }.next_mark()).filter(|mark| !self.has_mark(*mark))
    }

    /// The lift that would undo every erase of a key, if it is opted out.
    pub(super) fn lift_for(&self, key: Key) -> Option<Lift> {
        let mut later = (self.lifts.marks_of(key) + 1..).map(|marks| Lift { key, marks });
        if self.contains(key) { later.find(|lift| !self.has_mark(lift.next_mark())) } else { None }
    }

    pub(super) fn add(&mut self, marks: impl IntoIterator<Item = Key>) {
        let mut new = marks.into_iter().filter(|&mark| !self.has_mark(mark)).peekable();
        if new.peek().is_some() {
            let mut keys = self.recent.keys.clone();
            keys.extend(new);
            self.recent = Arc::new(Recent { keys, ..Recent::default() });
        }
    }

    /// Adds the keys of other tables, which may overlap its own and each other.
    pub(super) fn add_tables(&mut self, mut tables: Vec<OptOutTable>) {
        if tables.is_empty() {
            return;
        }
        // While the lifts are set aside, `contains` and `overlaps` go by the marks alone.
        let OptOuts { tables: own, recent, lifts } = std::mem::take(self);
        tables.splice(..0, own);
        tables.sort_by_key(|table| std::cmp::Reverse(table.file.keys()));
        for table in tables {
            if self.overlaps(&table.pack, table.file.keys()) {
                let mut missing = vec![];
                table.pack.for_each(KeyRange::ALL, |mark, _| {
                    if !self.has_mark(mark) {
                        missing.push(mark);
                    }
                });
                self.add(missing);
            } else {
                self.tables.push(table);
            }
        }
        self.add(recent.keys.iter().copied());
        self.lifts = lifts;
    }

    /// The same keys, all in tables that are in `folder`. The new files are not yet synced.
    pub(super) fn write(&self, folder: &Folder) -> Result<OptOuts> {
        // The first `kept` tables stay as they are. The others and the recent keys become one table.
        let (mut kept, mut merged_keys) = (self.tables.len(), self.recent_count());
        let mut smaller_keys = merged_keys;
        for (at, table) in self.tables.iter().enumerate().rev() {
            let keys = table.file.keys();
            if smaller_keys > 0 && keys <= (smaller_keys * TABLE_RATIO).max(SMALLEST_TABLE_KEYS) {
                kept = at;
                merged_keys = smaller_keys + keys;
            }
            smaller_keys += keys;
        }
        let mut tables = self.tables[..kept].iter().map(|table| table.saved(folder)).collect::<Result<Vec<_>>>()?;
        if merged_keys > 0 {
            let merged =
                OptOuts { tables: self.tables[kept..].to_vec(), recent: self.recent.clone(), lifts: Lifts::default() };
            tables.push(OptOutTable::open(folder, merged.write_table(folder)?)?);
        }
        Ok(OptOuts { tables, lifts: self.lifts.written(folder)?, ..OptOuts::default() })
    }

    /// Takes the tables that [`OptOuts::write`] made of `earlier`, and keeps the keys that have come since.
    pub(super) fn take_written(&mut self, earlier: &OptOuts, written: OptOuts) {
        let keys = self.recent.keys.difference(&earlier.recent.keys).copied().collect();
        self.recent = Arc::new(Recent { keys, ..Recent::default() });
        self.tables = written.tables;
        if self.lifts.fingerprint() == written.lifts.fingerprint() {
            self.lifts = written.lifts;
        }
    }

    #[inline(always)]
    fn has_mark(&self, mark: Key) -> bool {
        let is_recent = !self.recent.keys.is_empty() && self.recent.keys.contains(&mark);
        is_recent || (!self.tables.is_empty() && self.packs().any(|pack| pack.get(mark).is_some()))
    }

    /// Whether a key has been unerased, and not erased since.
    fn is_lifted(&self, key: Key) -> bool {
        let marks = self.lifts.marks_of(key);
        marks > 0 && !self.has_mark(Lift { key, marks }.next_mark())
    }

    fn for_each_mark(&self, range: KeyRange, mut visit: impl FnMut(Key)) {
        self.tables.iter().for_each(|table| table.pack.for_each(range, |mark, _| visit(mark)));
        self.recent.within(range).iter().copied().for_each(visit);
    }

    fn mapped(&self) -> impl Iterator<Item = &Pack> {
        self.tables.iter().filter(|table| !table.is_in_memory).map(|table| &*table.pack)
    }

    fn write_table(&self, folder: &Folder) -> Result<Stored> {
        let max_keys = self.mark_count();
        let outline = Outline {
            kind: FileKind::Table,
            max_keys,
            range_bits: range_bits(max_keys * ENTRY_BYTES * 4),
            usual: Default::default(),
        };
        let (file, _) = write_pack(folder, outline, |gather: &mut Gather, range, section| {
            self.for_each_mark(range, |key| gather.push(key, 0, Coded::default()));
            gather.drain(range, |key, _| section.push_bytes(key, &[]));
        })?;
        Ok(file)
    }
}

impl OptOutTable {
    /// Checks the bytes of the published table `name`, which came from `source`.
    pub fn fetched(name: &str, bytes: Bytes, source: &Path) -> Result<OptOutTable> {
        let mut file = Stored { name: name.to_owned(), bytes: bytes.len() as u64, ..Stored::default() };
        file.check(&bytes, source)?;
        let (pack, mut keys) = (Pack::new(bytes), 0);
        pack.for_each(KeyRange::ALL, |_, _| keys += 1);
        file.days.insert(Default::default(), keys);
        Ok(OptOutTable { file, pack: Arc::new(pack), is_in_memory: true })
    }

    fn open(folder: &Folder, file: Stored) -> Result<OptOutTable> {
        Ok(OptOutTable { pack: Arc::new(Pack::open(folder, &file)?), file, is_in_memory: false })
    }

    /// The same table as a file in `folder`. One that is only in memory is written there first.
    fn saved(&self, folder: &Folder) -> Result<OptOutTable> {
        if !self.is_in_memory {
            return Ok(self.clone());
        }
        let kind = FileKind::of(&self.file.name).unwrap_or(FileKind::Table);
        folder.copy(kind, self.pack.bytes(), self.file.bytes, folder.path())?;
        OptOutTable::open(folder, self.file.clone())
    }
}

impl Recent {
    fn within(&self, range: KeyRange) -> &[Key] {
        range.within(self.sorted.get_or_init(|| {
            let mut keys = Vec::from_iter(self.keys.iter().copied());
            keys.sort_unstable();
            keys
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn unions_and_snapshots_keep_each_key_once_and_leave_a_large_table_alone() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, mut random) = (Folder::new(scratch.path().into()), fastrand::Rng::with_seed(1));
        let keys: Vec<Key> = (0..21_000).map(|_| Key(random.u128(..1 << Key::BITS))).collect();
        let written = |keys: &[Key]| {
            let mut set = OptOuts::default();
            set.add(keys.iter().copied());
            set.write(&folder).unwrap()
        };
        let mut set = written(&keys[..20_000]);
        let large = set.tables[0].file.clone();
        for few in keys[19_900..20_500].chunks(100) {
            set.add(few.iter().copied());
            set = set.write(&folder).unwrap();
        }
        set.add_tables([written(&keys[20_400..20_900]).tables, written(&keys[20_900..]).tables].concat());
        set = set.write(&folder).unwrap();

        assert!(set.has_table(&large.name) && set.tables.len() == 2 && set.count() == 21_000);
        let mut listed = BTreeSet::new();
        set.for_each(KeyRange::ALL, |key| assert!(listed.insert(key) && set.contains(key)));
        assert_eq!(listed, BTreeSet::from_iter(keys));
    }
}

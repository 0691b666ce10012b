//! Writes a pack, key range by key range on all cores.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::pack::KeyRange;
use super::pack_entry::EntryFormat;
use super::pack_index::IndexWriter;
use crate::model::{Coded, Day, Key, Op};
use crate::system::{HUGE_PAGE_BYTES, WarmPage, in_order};

/// A bucket holds from half this many entries to this many, on average.
const BUCKET_ENTRIES: u64 = 5;
/// A range's input is about this large, so that it is sorted within the core's cache.
const RANGE_BYTES: u64 = 256 << 10;

/// What is known of a pack before it is written.
#[derive(Clone, Copy)]
pub(super) struct Outline {
    pub kind: FileKind,
    /// About how many keys it has. Too many does less harm than too few.
    pub max_keys: u64,
    pub range_bits: u32,
    /// The day and operation that most of its entries are likely to have. Such entries are stored without them.
    pub usual: (Day, Op),
}

/// One key range of a pack.
pub(super) struct Section {
    bits: u32,
    format: EntryFormat,
    is_table: bool,
    first_bucket: usize,
    bytes: Vec<u8>,
    /// Where each bucket's entries end. An empty bucket has 0.
    ends: Vec<usize>,
    days: Vec<(Day, u64)>,
    last: Option<Key>,
}

/// How finely to split the keys of inputs of this size.
pub fn range_bits(input_bytes: u64) -> u32 {
    input_bytes.div_ceil(RANGE_BYTES).next_power_of_two().ilog2()
}

/// Writes the pack whose ranges `fill` makes. It also returns each thread's state.
pub(super) fn write_pack<S: Default + Send>(
    folder: &Folder,
    outline: Outline,
    fill: impl Fn(&mut S, KeyRange, &mut Section) + Sync,
) -> Result<(Stored, Vec<S>)> {
    let bits = bucket_bits(outline.max_keys);
    let (format, is_table) = (EntryFormat::for_buckets(bits, outline.usual), outline.kind == FileKind::Table);
    let mut file = folder.create(outline.kind)?;
    let mut index = IndexWriter::new(folder, file.position())?;
    let mut days = BTreeMap::new();
    let (mut ranges, filled_bytes) = (KeyRange::split(outline.range_bits.min(bits)), AtomicUsize::new(0));
    let states = in_order(
        |_| Ok(ranges.next()),
        |state, range| {
            let buckets = range.parts(bits);
            let bytes = Vec::with_capacity(((outline.max_keys * 64) >> range.bits).min(4 * RANGE_BYTES) as usize);
            let ends = vec![0; buckets.len()];
            let mut section =
                Section { bits, format, is_table, first_bucket: buckets.start, bytes, ends, days: vec![], last: None };
            fill(state, range, &mut section);
            // Whichever thread takes a table past a multiple of the huge page readies a page for that write.
            let before = filled_bytes.fetch_add(section.bytes.len(), Ordering::Relaxed);
            let pages = before / HUGE_PAGE_BYTES..(before + section.bytes.len()) / HUGE_PAGE_BYTES;
            let warm_pages = if is_table { Vec::from_iter(pages.map(|_| WarmPage::touch())) } else { vec![] };
            Ok((section, warm_pages))
        },
        |(section, warm_pages)| {
            file.warm_pages.extend(warm_pages);
            index.extend(file.position(), &section.ends)?;
            section.days.into_iter().for_each(|(day, count)| *days.entry(day).or_default() += count);
            file.write(&section.bytes)
        },
    )?;

    // Inputs that share keys leave fewer than were allowed for, and a coarser index is then enough.
    let final_bits = bucket_bits(days.values().sum()).clamp(format.implied_bits(), bits);
    let width = index.write(&mut file, 1 << (bits - final_bits))?;
    let (Day(usual_day), usual_op) = outline.usual;
    file.write(&usual_day.to_le_bytes())?;
    file.write(&[usual_op as u8, format.header_bytes() as u8, width as u8, final_bits as u8, 0])?;
    Ok((Stored { days, ..file.finish()? }, states))
}

impl Section {
    /// Adds an entry, unless it has no group.
    #[inline(always)]
    pub fn push(&mut self, key: Key, coded: Coded) {
        if let Some(head) = coded.head() {
            self.format.write_groups(&mut self.bytes, key, coded, head, self.is_table);
            self.note(key, head.day);
        }
    }

    /// Adds bytes that are not groups: to a spill, a table of opt-outs or a table of an events feed.
    pub fn push_bytes(&mut self, key: Key, bytes: &[u8]) {
        self.format.write_whole(&mut self.bytes, key, Coded::new(bytes));
        self.note(key, Day::default());
    }

    #[inline(always)]
    fn note(&mut self, key: Key, newest: Day) {
        assert!(self.last < Some(key), "a pack's keys must rise");
        self.last = Some(key);
        self.ends[key.top(self.bits) as usize - self.first_bucket] = self.bytes.len();
        match self.days.iter_mut().find(|(day, _)| *day == newest) {
            Some((_, count)) => *count += 1,
            None => self.days.push((newest, 1)),
        }
    }
}

fn bucket_bits(keys: u64) -> u32 {
    keys.div_ceil(BUCKET_ENTRIES).next_power_of_two().ilog2()
}

//! Writes a pack, key range by key range on all cores.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek, Write};

use super::disk::{FileWriter, Folder};
use super::envelope::{FileKind, Stored};
use super::error::{At, Result};
use super::pack::{IMPLIED_BITS, KeyRange, OFFSET_BYTES, WHOLE_KEY_BYTES};
use crate::model::{Coded, Day, Key, write_varint};
use crate::system::in_order;

/// A bucket holds from half this many entries to this many, on average.
const BUCKET_ENTRIES: u64 = 5;
/// A range's input is about this large, so that it is sorted within the core's cache.
const RANGE_BYTES: u64 = 256 << 10;
/// A larger index waits on disk for its turn to be written.
const INDEX_IN_MEMORY_BYTES: usize = 64 << 20;

/// What is known of a pack before it is written.
#[derive(Clone, Copy)]
pub(super) struct Outline {
    pub kind: FileKind,
    pub max_keys: u64,
    pub range_bits: u32,
}

/// One key range of a pack.
pub(super) struct Section {
    bits: u32,
    key_bytes: usize,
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
    let key_bytes = if bits >= IMPLIED_BITS { 8 } else { WHOLE_KEY_BYTES };
    let mut file = folder.create(outline.kind)?;
    let mut index = tempfile::spooled_tempfile_in(INDEX_IN_MEMORY_BYTES, folder.path());
    let (mut days, mut offsets) = (BTreeMap::new(), offset_bytes(file.position(), folder)?.to_vec());
    let mut ranges = KeyRange::split(outline.range_bits.min(bits));
    let states = in_order(
        |_| Ok(ranges.next()),
        |state, range| {
            let buckets = range.parts(bits);
            let (bytes, ends) =
                (Vec::with_capacity(RANGE_BYTES.min(outline.max_keys * 64) as usize), vec![0; buckets.len()]);
            let mut section =
                Section { bits, key_bytes, first_bucket: buckets.start, bytes, ends, days: vec![], last: None };
            fill(state, range, &mut section);
            Ok(section)
        },
        |section| {
            let mut end = 0;
            for bucket_end in section.ends {
                end = end.max(bucket_end);
                offsets.extend_from_slice(&offset_bytes(file.position() + end as u64, folder)?);
            }
            index.write_all(&offsets).at("write in", folder.path())?;
            offsets.clear();
            section.days.into_iter().for_each(|(day, count)| *days.entry(day).or_default() += count);
            file.write(&section.bytes)
        },
    )?;

    // Inputs that share keys leave fewer than were allowed for, and a coarser index then does.
    let final_bits = bucket_bits(days.values().sum()).clamp(if key_bytes == 8 { IMPLIED_BITS } else { 0 }, bits);
    index.rewind().at("read in", folder.path())?;
    copy_index(BufReader::new(index), &mut file, folder, 1 << bits, 1 << (bits - final_bits))?;
    file.write(&[final_bits as u8, key_bytes as u8])?;
    Ok((Stored { days, ..file.finish()? }, states))
}

impl Section {
    /// Adds an entry, unless it has no group.
    #[inline]
    pub fn push(&mut self, key: Key, coded: Coded) {
        if let Some(head) = coded.head() {
            self.push_dated(key, coded.bytes(), head.day);
        }
    }

    /// Adds bytes that are not groups, to a spill or a table of opt-outs.
    pub fn push_bytes(&mut self, key: Key, bytes: &[u8]) {
        self.push_dated(key, bytes, Day::default());
    }

    #[inline]
    fn push_dated(&mut self, key: Key, bytes: &[u8], newest: Day) {
        assert!(self.last.replace(key) < Some(key), "a pack's keys must rise");
        write_entry(&mut self.bytes, key, self.key_bytes, bytes);
        self.ends[key.top(self.bits) as usize - self.first_bucket] = self.bytes.len();
        match self.days.iter_mut().find(|(day, _)| *day == newest) {
            Some((_, count)) => *count += 1,
            None => self.days.push((newest, 1)),
        }
    }
}

#[inline]
pub(super) fn write_entry(out: &mut Vec<u8>, key: Key, key_bytes: usize, groups: &[u8]) {
    out.extend_from_slice(&key.0.to_le_bytes());
    out.truncate(out.len() - 16 + key_bytes);
    write_varint(out, groups.len());
    out.extend_from_slice(groups);
}

fn bucket_bits(keys: u64) -> u32 {
    keys.div_ceil(BUCKET_ENTRIES).next_power_of_two().ilog2()
}

#[inline]
fn offset_bytes(offset: u64, folder: &Folder) -> Result<[u8; OFFSET_BYTES]> {
    match offset.to_le_bytes() {
        [a, b, c, d, e, 0, 0, 0] => Ok([a, b, c, d, e]),
        _ => Err(std::io::Error::other("one table or run cannot pass 1 TiB")).at("write in", folder.path()),
    }
}

fn copy_index(
    mut index: impl Read,
    file: &mut FileWriter,
    folder: &Folder,
    buckets: usize,
    stride: usize,
) -> Result<()> {
    let mut block = vec![[0; OFFSET_BYTES]; buckets.min(stride.max(1 << 14))];
    for _ in 0..buckets / block.len() {
        index.read_exact(block.as_flattened_mut()).at("read in", folder.path())?;
        file.write(block.iter().step_by(stride).copied().collect::<Vec<_>>().as_flattened())?;
    }
    index.read_exact(&mut block[0]).at("read in", folder.path())?;
    file.write(&block[0])
}

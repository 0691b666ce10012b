//! Writes an events feed's frozen map to a table. The newest tables are merged into it, so that each is several times
//! the size of the next, a lookup probes few, and a change is rewritten only a few times however large the feed is.

use std::sync::Arc;

use super::feed::EventsFeed;
use super::reading::Reading;
use super::table::{Table, TableFiles};
use crate::model::Second;
use crate::store::disk::Folder;
use crate::store::envelope::FileKind;
use crate::store::error::Result;
use crate::store::gather::Gather;
use crate::store::opt_outs::OptOuts;
use crate::store::pack::{KeyRange, Pack};
use crate::store::pack_writer::{Outline, range_bits, write_pack};

/// A table stays apart while it has more than this many times the listeners of all that is newer.
const TABLE_RATIO: u64 = 3;
/// Smaller tables are always merged, since each costs a lookup one more probe.
const SMALLEST_TABLE_BYTES: u64 = 1 << 20;
/// What sorting takes for an entry, which is much beside the few bytes that one has here.
const SORTING_BYTES: u64 = 100;
/// The expiries of about this many listeners tell when a quarter of a table's have passed.
const SAMPLE_LISTENERS: u64 = 1024;

/// What a snapshot may leave out.
#[derive(Clone, Copy)]
pub(super) struct Cleaning<'a> {
    /// Memberships that had expired by this time may be left out.
    pub horizon: Second,
    pub opt_outs: &'a OptOuts,
    /// Whether to rewrite the tables for any membership that has expired or opted out, however few there are.
    pub is_daily: bool,
    /// False when the disk has no room for a second copy of a large table. Only small tables are then merged.
    pub has_room: bool,
}

/// What one thread has seen of a new table.
#[derive(Default)]
struct Seen {
    memberships: u64,
    most: usize,
    first_expiry: Option<Second>,
    sample: Vec<Second>,
}

impl EventsFeed {
    /// Whether so much has expired that all of its tables are worth rewriting.
    pub(super) fn has_much_expired(&self, horizon: Second) -> bool {
        let files = || self.tables.iter().map(|table| &table.files);
        let aged: u64 = files().filter(|files| files.quarter_expiry <= horizon).map(|files| files.memberships).sum();
        aged > 0 && 2 * aged >= files().map(|files| files.memberships).sum() && self.lacking().next().is_none()
    }

    /// Writes a table, if one is called for. It returns how many of the old tables stay before it.
    pub(super) fn write_table(&self, folder: &Folder, cleaning: Cleaning) -> Result<Option<(usize, Table)>> {
        let Some(kept) = self.tables_kept(cleaning) else { return Ok(None) };
        let reading = Reading::new(self.frozen.as_deref().into_iter(), &self.tables[kept..], KeyRange::ALL);
        let (max_keys, range_bits) = (reading.entries, range_bits(reading.bytes + SORTING_BYTES * reading.entries));
        let outline = Outline { kind: FileKind::Table, max_keys, range_bits, usual: Default::default() };
        let sample_mask = u128::from((max_keys / SAMPLE_LISTENERS).next_power_of_two() - 1);
        let (file, states) = write_pack(folder, outline, |state: &mut (Gather, Vec<u8>, Seen), range, section| {
            let (gather, entry, seen) = state;
            reading.for_each(range, gather, |key, listener| {
                // Above the oldest table, a membership that has expired must go on hiding any older one.
                if kept == 0 {
                    listener.timed.retain(|timed| cleaning.horizon < timed.expiry);
                    listener.hides_older = false;
                }
                if (listener.timed.is_empty() && !listener.hides_older) || cleaning.opt_outs.contains(key) {
                    return;
                }
                entry.clear();
                listener.write_entry(entry);
                section.push_bytes(key, entry);
                seen.add(listener.timed.iter().map(|timed| timed.expiry), key.0 & sample_mask == 0);
            });
        })?;

        let seen = Vec::from_iter(states.into_iter().map(|(_, _, seen)| seen));
        let mut sample = Vec::from_iter(seen.iter().flat_map(|seen| &seen.sample).copied());
        sample.sort_unstable();
        let first_expiry = seen.iter().filter_map(|seen| seen.first_expiry).min().unwrap_or(Second(u32::MAX));
        let first_segment = self.tables[..kept].last().map_or(0, |table| table.files.segments.end);
        let ids = Vec::from_iter(self.catalog.ids.by_number().skip(first_segment as usize));
        let pack = Ok(Arc::new(Pack::open(folder, &file)?));
        let files = TableFiles {
            pack: Some(file),
            segments: first_segment..first_segment + ids.len() as u32,
            segment_ids: (!ids.is_empty()).then(|| folder.write_json(FileKind::SegmentIds, &ids)).transpose()?,
            memberships: seen.iter().map(|seen| seen.memberships).sum(),
            most: seen.iter().map(|seen| seen.most as u32).max().unwrap_or(0),
            first_expiry,
            quarter_expiry: sample.get(sample.len() / 4).copied().unwrap_or(first_expiry),
        };
        Ok(Some((kept, Table { files, pack, has_ids: true })))
    }

    /// Takes a table that was written from its frozen map.
    pub(super) fn take_table(&mut self, kept: usize, table: Table) {
        self.tables.truncate(kept);
        self.tables.push(table);
        self.written = self.frozen.take().and_then(|map| map.written()).unwrap_or(self.written);
    }

    /// How many of the oldest tables stay as they are, while the others are merged with the frozen map. It is `None` if
    /// no table is to be written.
    fn tables_kept(&self, Cleaning { horizon, opt_outs, is_daily, has_room }: Cleaning) -> Option<usize> {
        let keys = |table: &Table| table.files.keys();
        let is_unclean = |table: &Table| {
            table.files.first_expiry <= horizon
                || table.pack.as_ref().is_ok_and(|pack| opt_outs.overlaps(pack, keys(table)))
        };
        // Nothing can be merged across a table that is not here.
        let first_mergeable = self.tables.iter().rposition(|table| !table.is_whole()).map_or(0, |last| last + 1);
        let is_due =
            || self.has_much_expired(horizon) || (is_daily && self.tables[first_mergeable..].iter().any(is_unclean));
        if has_room && is_due() {
            return Some(first_mergeable);
        }
        let (mut kept, mut newer_keys) = (self.tables.len(), self.frozen.as_ref()?.len());
        for (at, table) in self.tables.iter().enumerate().skip(first_mergeable).rev() {
            let is_small = table.pack.as_ref().is_ok_and(|pack| pack.size() < SMALLEST_TABLE_BYTES);
            if !has_room && !is_small {
                break;
            }
            if is_small || keys(table) <= TABLE_RATIO * newer_keys {
                kept = at;
            }
            newer_keys += keys(table);
        }
        Some(kept)
    }
}

impl Seen {
    #[inline]
    fn add(&mut self, expiries: impl ExactSizeIterator<Item = Second> + Clone, is_sampled: bool) {
        self.memberships += expiries.len() as u64;
        self.most = self.most.max(expiries.len());
        self.first_expiry = expiries.clone().chain(self.first_expiry).min();
        if is_sampled {
            self.sample.extend(expiries);
        }
    }
}

//! The live map: the whole state of each listener who has changed since the table was written.
//!
//! A map is filled on all cores and never changed once readers have it. The next commit starts from a copy, which
//! shares the entries. So a reader takes no lock, and a commit that fails has changed nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};

use dashmap::{DashMap, ReadOnlyView};
use roaring::RoaringBitmap;

use super::disk::Folder;
use super::error::Result;
use super::history::Run;
use super::merge::Effects;
use super::pack::{KeyRange, Pack};
use super::pack_writer::range_bits;
use crate::model::{Day, Entry, Key, SegmentNo};
use crate::system::{Lines, in_order};

/// What an entry, and each of its bitmaps, costs beyond the numbers: map slots and allocations.
const ENTRY_BYTES: i64 = 100;
const BITMAP_BYTES: i64 = 170;

/// A listener's groups, newest first. It is empty for one who has lost all segments.
pub type LiveEntry = [(Day, RoaringBitmap)];

type Map = DashMap<Key, Arc<LiveEntry>, ahash::RandomState>;

pub(super) struct Live {
    map: ReadOnlyView<Key, Arc<LiveEntry>, ahash::RandomState>,
    /// The files of the runs that it holds, in order.
    pub runs: Vec<String>,
    pub bytes: u64,
    /// How it changes the table's count of listeners by newest day.
    pub days: BTreeMap<Day, i64>,
    sorted_keys: OnceLock<Vec<Key>>,
}

/// One thread's working space while it applies a run, and its share of the counts.
#[derive(Default)]
struct Replayer {
    by_day: Vec<(SegmentNo, Day)>,
    groups: Vec<(Day, RoaringBitmap)>,
    effects: Effects,
    days: BTreeMap<Day, i64>,
}

impl Live {
    /// Applies `runs` after those of `earlier`, and returns what each did. It gives up past `budget_bytes`.
    pub fn replay(
        folder: &Folder,
        table: Option<&Pack>,
        earlier: Option<&Live>,
        runs: &[&Run],
        ttl_days: u16,
        budget_bytes: u64,
    ) -> Result<Option<(Live, Vec<Effects>)>> {
        let keys: u64 = runs.iter().map(|run| run.file.keys()).sum();
        if keys.saturating_mul(ENTRY_BYTES as u64) > budget_bytes {
            return Ok(None);
        }
        let fresh = || Map::with_capacity_and_hasher(keys as usize, Default::default());
        let map = earlier.map_or_else(fresh, |live| live.map.clone().into_inner());
        let (mut names, mut days) = earlier.map(|live| (live.runs.clone(), live.days.clone())).unwrap_or_default();
        let bytes = AtomicI64::new(earlier.map_or(0, |live| live.bytes as i64));
        let over_budget = || bytes.load(Ordering::Relaxed) as u64 > budget_bytes;
        let mut all_effects = vec![];
        for run in runs {
            let (pack, cutoff) = (Pack::open(folder, &run.file)?, run.order.day.minus(ttl_days));
            let mut ranges = KeyRange::split(range_bits(run.file.bytes * 8));
            let replayers = in_order(
                |_| Result::<_>::Ok(if over_budget() { None } else { ranges.next() }),
                |replayer: &mut Replayer, range| {
                    bytes.fetch_add(replayer.replay(&map, table, &pack, range, cutoff), Ordering::Relaxed);
                    Ok(())
                },
                Ok,
            )?;
            if over_budget() {
                return Ok(None);
            }
            let mut effects = Effects::default();
            for replayer in replayers {
                effects += replayer.effects;
                replayer.days.into_iter().for_each(|(day, change)| *days.entry(day).or_default() += change);
            }
            all_effects.push(effects);
            names.push(run.file.name.clone());
        }
        let bytes = bytes.into_inner() as u64;
        Ok(Some((
            Live { map: map.into_read_only(), runs: names, bytes, days, sorted_keys: OnceLock::new() },
            all_effects,
        )))
    }

    #[inline]
    pub fn get(&self, key: Key) -> Option<&LiveEntry> {
        self.map.get(&key).map(|entry| &**entry)
    }

    /// Its keys in a range, in order.
    pub fn keys(&self, range: KeyRange) -> &[Key] {
        range.within(self.sorted_keys.get_or_init(|| {
            let mut keys: Vec<_> = self.map.keys().copied().collect();
            keys.sort_unstable();
            keys
        }))
    }
}

impl Replayer {
    /// Applies one range of a run, and returns how many bytes the map grew by.
    fn replay(&mut self, map: &Map, table: Option<&Pack>, run: &Pack, range: KeyRange, cutoff: Day) -> i64 {
        let Replayer { by_day, groups, effects, days } = self;
        let entry = &mut Entry::default();
        let mut records = vec![];
        run.for_each(range, |key, coded| records.push((key, coded)));
        let mut count = |entry: &Entry, change| {
            if let Some(day) = entry.newest() {
                *days.entry(day).or_default() += change;
            }
        };
        let (mut grown, mut lines) = (0, Lines::default());
        for window in records.chunks(32) {
            if let Some(table) = table {
                for part in [Pack::bucket_lines, Pack::entry_lines] {
                    window.iter().for_each(|(key, _)| lines.push(part(table, *key)));
                    lines.prefetch();
                }
            }
            for &(key, record) in window {
                if let Some(old) = map.get(&key) {
                    entry.reset_dated(
                        old.iter().flat_map(|(day, bitmap)| bitmap.iter().map(|number| (SegmentNo(number), *day))),
                    );
                    grown -= cost(&old);
                } else {
                    entry.reset(table.and_then(|table| table.get(key)).unwrap_or_default());
                }
                count(entry, -1);
                *effects += entry.apply(record, cutoff);
                count(entry, 1);
                entry.dated().clone_into(by_day);
                by_day.sort_by_key(|(_, day)| std::cmp::Reverse(*day));
                for group in by_day.chunk_by(|one, next| one.1 == next.1) {
                    let bitmap = RoaringBitmap::from_sorted_iter(group.iter().map(|(number, _)| number.0));
                    groups.push((group[0].1, bitmap.expect("a group's numbers rise")));
                }
                grown += cost(groups);
                map.insert(key, groups.drain(..).collect());
            }
        }
        grown
    }
}

fn cost(entry: &LiveEntry) -> i64 {
    ENTRY_BYTES + entry.iter().map(|(_, bitmap)| BITMAP_BYTES + 3 * bitmap.len() as i64).sum::<i64>()
}

//! Reads an events feed in key order, for snapshots and for counts. A map has no order, so it is copied and sorted first.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::feed::EventsFeed;
use super::map::Map;
use super::memberships::Memberships;
use super::table::Table;
use crate::model::{Coded, Day, IdType, Key, Second, SegmentNo};
use crate::store::gather::Gather;
use crate::store::pack::{KeyRange, Pack};

/// Some maps and tables, each newest first, as they were at one moment.
pub(super) struct Reading {
    maps: Vec<Sorted>,
    packs: Vec<Arc<Pack>>,
    /// How many entries it has. A listener counts once for each map and table that has it.
    pub entries: u64,
    pub bytes: u64,
}

/// A map's listeners as a table would have them.
#[derive(Default)]
struct Sorted {
    /// Each key, with where its entry starts and ends.
    places: Vec<(Key, usize, usize)>,
    entries: Vec<u8>,
}

/// The listeners of one id type, for counts to scan.
#[derive(Clone)]
pub struct Counted {
    reading: Arc<Reading>,
    type_place: usize,
    now: Second,
    /// A number from here on is newer than the feed's catalog, and is left out.
    segment_count: usize,
}

/// About how many listeners have an unexpired membership.
#[derive(Debug, Default)]
pub struct Census {
    pub by_id_type: BTreeMap<IdType, u64>,
    /// By the last day on which they have one.
    pub by_last_day: BTreeMap<Day, u64>,
}

impl Reading {
    /// Copies what the maps have `within` a range, and may then be asked only about keys in it. The maps come newest
    /// first, and the tables oldest first, as a feed has them.
    pub fn new<'a>(maps: impl Iterator<Item = &'a Map>, tables: &[Table], within: KeyRange) -> Reading {
        let maps = Vec::from_iter(maps.map(|map| Sorted::new(map, within)));
        let entries =
            tables.iter().map(|table| table.files.keys()).chain(maps.iter().map(|map| map.places.len() as u64)).sum();
        let map_bytes = maps.iter().map(|map| (map.entries.len() + Key::BYTES * map.places.len()) as u64);
        let bytes = tables.iter().flat_map(|table| &table.files.pack).map(|file| file.bytes).chain(map_bytes).sum();
        Reading { maps, packs: tables.iter().rev().flat_map(|table| table.pack.clone()).collect(), entries, bytes }
    }

    /// Visits a range's listeners in key order.
    #[inline]
    pub fn for_each<'a>(
        &'a self,
        range: KeyRange,
        gather: &mut Gather<'a>,
        mut visit: impl FnMut(Key, &mut Memberships),
    ) {
        for map in &self.maps {
            let before = |index| map.places.partition_point(|(key, ..)| key.top(range.bits) < index);
            for &(key, start, end) in &map.places[before(range.index)..before(range.index + 1)] {
                gather.push(key, 0, Coded::new(&map.entries[start..end]));
            }
        }
        self.packs.iter().for_each(|pack| pack.for_each(range, |key, coded| gather.push(key, 0, coded)));
        let mut listener = Memberships::default();
        gather.drain(range, |key, items| {
            listener.clear();
            items.iter().for_each(|item| listener.add_older_entry(item.coded.bytes()));
            listener.settle();
            visit(key, &mut listener);
        });
    }
}

impl Sorted {
    fn new(map: &Map, within: KeyRange) -> Sorted {
        let mut sorted = Sorted::default();
        sorted.places.reserve((map.len() >> within.bits) as usize);
        map.for_each(
            |key| within.contains(key),
            |key, listener| {
                let start = sorted.entries.len();
                listener.write_entry(&mut sorted.entries);
                sorted.places.push((key, start, sorted.entries.len()));
            },
        );
        sorted.places.sort_unstable_by_key(|(key, ..)| *key);
        sorted
    }
}

impl Counted {
    pub fn entries(&self) -> u64 {
        self.reading.entries
    }

    /// Visits a range's listeners in key order, with their unexpired segments.
    pub fn scan(&self, range: KeyRange, visit: &mut dyn FnMut(Key, &[SegmentNo])) {
        let mut segments = vec![];
        self.reading.for_each(range, &mut Gather::default(), |key, listener| {
            if listener.tag.is_some_and(|tag| tag.place() == self.type_place) {
                segments.clear();
                segments.extend(listener.served(self.now).filter(|segment| segment.index() < self.segment_count));
                visit(key, &segments);
            }
        });
    }
}

impl EventsFeed {
    /// Each of its id types, as of now.
    pub(in crate::store) fn counted(&self, now: Second) -> impl Iterator<Item = (&IdType, Counted)> {
        let reading = Arc::new(Reading::new(self.maps(), &self.tables, KeyRange::ALL));
        let segment_count = self.catalog.ids.count();
        let counted = move |type_place| Counted { reading: reading.clone(), type_place, now, segment_count };
        self.id_types.iter().zip((0..).map(counted))
    }

    /// Counts its listeners. The count is exact if the feed has at most `most_entries`, and otherwise comes from a
    /// sample of about that many.
    pub fn census(&self, now: Second, most_entries: u64) -> Census {
        let in_tables = self.tables.iter().map(|table| table.files.keys());
        let entries: u64 = in_tables.chain(self.maps().map(Map::len)).sum();
        let range = KeyRange { bits: entries.div_ceil(most_entries).next_power_of_two().ilog2(), index: 0 };
        let (mut by_place, mut census) = (vec![0; self.id_types.len()], Census::default());
        Reading::new(self.maps(), &self.tables, range).for_each(range, &mut Gather::default(), |_, listener| {
            let last = listener.all().iter().map(|timed| timed.expiry).max().filter(|expiry| now < *expiry);
            if let (Some(last), Some(count)) = (last, listener.tag.and_then(|tag| by_place.get_mut(tag.place()))) {
                *count += 1 << range.bits;
                *census.by_last_day.entry(last.day_before()).or_default() += 1 << range.bits;
            }
        });
        census.by_id_type = self.id_types.iter().cloned().zip(by_place).collect();
        census
    }
}

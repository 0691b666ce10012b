//! One feed's listeners of one id type, as readers see them: the live map, else the table.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::disk::Folder;
use super::envelope::Stored;
use super::error::Result;
use super::events::Counted;
use super::filter::Filter;
use super::history::{History, Run};
use super::live::{Live, LiveEntry};
use super::merge::Effects;
use super::pack::{KeyRange, Pack, Residence};
use crate::model::{Coded, Day, IdType, Key, SegmentNo};

#[derive(Clone)]
pub struct Dataset {
    pub id_type: IdType,
    table: Option<Arc<Pack>>,
    live: Option<Arc<Live>>,
    table_file: Option<Stored>,
    ttl_days: u16,
    filter: Arc<OnceLock<Option<Filter>>>,
    /// Set if this dataset stands for one id type of an events feed. It then has no table or live map, and can only be
    /// scanned.
    events: Option<Counted>,
}

/// One listener's state.
#[derive(Clone, Copy)]
pub enum Found<'a> {
    Live(&'a LiveEntry),
    Table(Coded<'a>),
    /// The unexpired segments of a listener of an events feed. They have no days.
    Events(&'a [SegmentNo]),
}

/// Each run that was applied, by its delivery's path, with what it did.
pub(super) type Applied = Vec<(String, Effects)>;

impl Dataset {
    /// Maps the table and replays the runs that it lacks, reusing what `earlier` has of either. It returns `None` if
    /// the live map would outgrow `budget_bytes`.
    pub(super) fn open(
        folder: &Folder,
        id_type: &IdType,
        history: &History,
        ttl_days: u16,
        earlier: Option<&Dataset>,
        budget_bytes: u64,
    ) -> Result<Option<(Dataset, Applied)>> {
        let earlier = earlier.filter(|earlier| earlier.table_file == history.table);
        let table = match (earlier, &history.table) {
            (Some(earlier), _) => earlier.table.clone(),
            (None, file) => file.as_ref().map(|file| Pack::open(folder, file)).transpose()?.map(Arc::new),
        };
        let pending: Vec<&Run> = history.pending().collect();
        // The earlier live map can be built on only if its runs are still the first that the table lacks.
        let leads =
            |live: &Arc<Live>| live.runs.iter().eq(pending.iter().take(live.runs.len()).map(|run| &run.file.name));
        let mut live = earlier
            .filter(|earlier| earlier.ttl_days == ttl_days)
            .and_then(|earlier| earlier.live.clone())
            .filter(leads);
        let rest = &pending[live.as_ref().map_or(0, |live| live.runs.len())..];
        let mut applied = vec![];
        if !rest.is_empty() {
            let replayed = Live::replay(folder, table.as_deref(), live.as_deref(), rest, ttl_days, budget_bytes)?;
            let Some((replayed, effects)) = replayed else { return Ok(None) };
            live = Some(Arc::new(replayed));
            applied = rest.iter().map(|run| run.order.path.clone()).zip(effects).collect();
        }
        let has_same_keys =
            |earlier: &&Dataset| earlier.live.as_ref().map(Arc::as_ptr) == live.as_ref().map(Arc::as_ptr);
        let filter = earlier.filter(has_same_keys).map(|earlier| earlier.filter.clone()).unwrap_or_default();
        let table_file = history.table.clone();
        Ok(Some((
            Dataset { id_type: id_type.clone(), table, live, table_file, ttl_days, filter, events: None },
            applied,
        )))
    }

    pub(super) fn of_events(id_type: &IdType, counted: Counted) -> Dataset {
        Dataset {
            id_type: id_type.clone(),
            table: None,
            live: None,
            table_file: None,
            ttl_days: 0,
            filter: Arc::default(),
            events: Some(counted),
        }
    }

    /// About how many entries a scan reads.
    pub fn entries(&self) -> u64 {
        self.events.as_ref().map_or_else(|| self.days().into_values().sum(), Counted::entries)
    }

    /// Readies its table for lookups. See [`Pack::keep_resident`].
    pub fn keep_resident(&self, lock: bool) {
        if let Some(table) = &self.table {
            table.keep_resident(lock);
        }
    }

    pub fn add_residence(&self, sum: &mut Residence) {
        if let Some(table) = &self.table {
            table.add_residence(sum);
        }
    }

    /// A filter of its keys. The first call scans them.
    pub fn filter(&self) -> Option<Filter> {
        let make = || Filter::new(self.entries(), |add| self.scan(KeyRange::ALL, |key, _| add(key)));
        self.filter.get_or_init(make).clone()
    }

    #[inline(always)]
    pub fn table(&self) -> Option<&Pack> {
        self.table.as_deref()
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Found<'_>> {
        match self.live.as_ref().and_then(|live| live.get(key)) {
            Some(entry) => Some(Found::Live(entry)),
            None => self.table.as_ref()?.get(key).map(Found::Table),
        }
    }

    /// Visits a range's listeners in key order, expired and opted-out ones too.
    #[inline(always)]
    pub fn scan(&self, range: KeyRange, mut visit: impl FnMut(Key, Found)) {
        if let Some(events) = &self.events {
            return events.scan(range, &mut |key, segments| visit(key, Found::Events(segments)));
        }
        let mut live_keys = self.live.as_ref().map_or(&[][..], |live| live.keys(range));
        let live = |key| Found::Live(self.live.as_ref().and_then(|live| live.get(key)).unwrap_or_default());
        if let Some(table) = &self.table {
            table.for_each(
                range,
                #[inline(always)]
                |key, coded| {
                    let mut overlaid = false;
                    while let Some(&next) = live_keys.first().filter(|&&next| next <= key) {
                        visit(next, live(next));
                        overlaid = next == key;
                        live_keys = &live_keys[1..];
                    }
                    if !overlaid {
                        visit(key, Found::Table(coded));
                    }
                },
            );
        }
        live_keys.iter().for_each(|&key| visit(key, live(key)));
    }

    /// How many listeners it has by their newest day, expired ones too.
    pub fn days(&self) -> BTreeMap<Day, u64> {
        let mut days = self.table_file.as_ref().map(|file| file.days.clone()).unwrap_or_default();
        for (&day, &change) in self.live.iter().flat_map(|live| &live.days) {
            let count = days.entry(day).or_default();
            *count = count.saturating_add_signed(change);
        }
        days.retain(|_, count| *count > 0);
        days
    }

    pub fn table_bytes(&self) -> u64 {
        self.table_file.as_ref().map_or(0, |file| file.bytes)
    }

    /// An estimate of the live map's memory.
    pub fn live_bytes(&self) -> u64 {
        self.live.as_ref().map_or(0, |live| live.bytes)
    }
}

impl Found<'_> {
    /// Appends the segments that are dated `cutoff` or later, each once.
    #[inline(always)]
    pub fn read_since(self, cutoff: Day, out: &mut Vec<SegmentNo>) {
        self.read_some_since(cutoff, SegmentNo::MAX, out);
    }

    /// The same, but it may leave out those above `highest`. If any segment is unexpired, it appends at least one.
    #[inline(always)]
    pub fn read_some_since(self, cutoff: Day, highest: SegmentNo, out: &mut Vec<SegmentNo>) {
        match self {
            Found::Table(coded) => coded.read_since(cutoff, highest, out),
            Found::Events(segments) => out.extend_from_slice(segments),
            Found::Live(entry) => {
                let unexpired = entry.iter().take_while(|(day, _)| *day >= cutoff);
                unexpired.for_each(|(_, bitmap)| bitmap.iter().for_each(|number| out.push(SegmentNo(number))));
            }
        }
    }

    /// Visits every segment with its day, expired ones too.
    pub fn for_each(self, mut visit: impl FnMut(SegmentNo, Day)) {
        match self {
            Found::Table(coded) => coded.for_each_dated(&mut vec![], visit),
            Found::Events(_) => {}
            Found::Live(entry) => {
                entry.iter().for_each(|(day, bitmap)| bitmap.iter().for_each(|number| visit(SegmentNo(number), *day)));
            }
        }
    }
}

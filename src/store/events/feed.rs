//! One events feed, as readers hold it. Its map changes in place. Any other change makes a new value.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::map::Map;
use super::memberships::Memberships;
use super::record::{Change, Head};
use super::table::{Opened, Table, TableFiles};
use crate::model::{IdType, Key, Second, SegmentIds};
use crate::store::catalog::Catalog;
use crate::store::envelope::Stored;
use crate::store::pack::{Pack, Residence};

#[derive(Clone, Default)]
pub struct EventsFeed {
    pub name: String,
    /// Its segment ids. The map changes in place, so it may gain a segment number that this lacks. A reader who meets
    /// one must read again from the feed's newer value.
    pub catalog: Arc<Catalog>,
    pub id_types: Vec<IdType>,
    /// Tells this feed from an earlier one of its name, which was dropped.
    pub(super) life: u64,
    pub(super) map: Arc<Map>,
    /// The map before, while it is being written to a table.
    pub(super) frozen: Option<Arc<Map>>,
    /// The oldest first.
    pub(super) tables: Vec<Table>,
    /// The last write that the tables have.
    pub(super) written: Second,
    /// The log has jumped to another base, and has yet to be read to its end. The feed may lack writes that it has
    /// served, so it is not served.
    pub(super) is_behind: bool,
}

/// What a base says of a feed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedFiles {
    pub life: u64,
    pub id_types: Vec<IdType>,
    pub written: Second,
    pub tables: Vec<TableFiles>,
}

impl EventsFeed {
    /// Puts a listener together in `out`.
    #[inline]
    pub fn read(&self, key: Key, out: &mut Memberships) {
        out.clear();
        self.maps().for_each(|map| map.read(key, out));
        for coded in self.packs().filter_map(|pack| pack.get(key)) {
            out.add_older_entry(coded.bytes());
        }
        out.settle();
    }

    /// Whether an id of this type can be in it. All mobile types share their keys.
    #[inline]
    pub fn has_type(&self, asked: &IdType) -> bool {
        self.id_types.iter().any(|own| own == asked || (own.is_mobile() && asked.is_mobile()))
    }

    /// The open tables, newest first.
    #[inline]
    pub fn packs(&self) -> impl Iterator<Item = &Pack> {
        self.tables.iter().rev().filter_map(|table| table.pack.as_deref().ok())
    }

    /// Why it cannot be served.
    pub fn fault(&self) -> Option<&str> {
        let of_tables = self.tables.iter().find_map(|table| table.pack.as_ref().err());
        of_tables.map(String::as_str).or(self.is_behind.then_some("its writes are being read again from the log"))
    }

    pub fn last_written(&self) -> Second {
        self.maps().find_map(Map::written).unwrap_or(self.written)
    }

    pub fn table_bytes(&self) -> u64 {
        self.tables.iter().flat_map(|table| &table.files.pack).map(|file| file.bytes).sum()
    }

    /// An estimate of its maps' memory.
    pub fn map_bytes(&self) -> u64 {
        self.maps().map(Map::bytes).sum()
    }

    /// Readies its tables for lookups. See [`Pack::keep_resident`].
    pub fn keep_resident(&self, lock: bool) {
        self.packs().for_each(|pack| pack.keep_resident(lock));
    }

    pub fn add_residence(&self, sum: &mut Residence) {
        self.packs().for_each(|pack| pack.add_residence(sum));
    }

    /// The map that takes writes, and then the frozen one if there is one.
    #[inline]
    pub(super) fn maps(&self) -> impl Iterator<Item = &Map> {
        [&*self.map].into_iter().chain(self.frozen.as_deref())
    }

    pub(super) fn has_ids(&self) -> bool {
        self.tables.iter().all(|table| table.has_ids)
    }

    /// No listener has more memberships than this.
    pub(super) fn most(&self) -> u64 {
        self.maps().map(Map::most).chain(self.tables.iter().map(|table| table.files.most)).map(u64::from).sum()
    }

    /// The files of the tables that are not whole.
    pub(super) fn lacking(&self) -> impl Iterator<Item = &TableFiles> {
        self.tables.iter().filter(|table| !table.is_whole()).map(|table| &table.files)
    }

    /// A feed with none of its files open. Its segments have empty ids until they are.
    pub(super) fn unopened(name: &str, FeedFiles { life, id_types, written, tables }: FeedFiles) -> EventsFeed {
        let count = tables.last().map_or(0, |table| table.segments.end as usize);
        let catalog = Catalog::of_ids(SegmentIds::from(vec![Arc::default(); count]));
        let tables = tables.into_iter().map(Table::unopened).collect();
        EventsFeed { name: name.into(), catalog, id_types, life, tables, written, ..EventsFeed::default() }
    }

    /// Takes a table in place of the same one unopened.
    pub(super) fn take_opened(&mut self, Opened(table, ids): Opened) {
        let Some(own) = self.tables.iter_mut().find(|own| own.files == table.files && !own.is_whole()) else { return };
        if let Some(ids) = ids {
            let mut all = self.catalog.ids.to_vec();
            all.splice(table.files.segments.start as usize..table.files.segments.end as usize, ids);
            self.catalog = Catalog::of_ids(all.into());
            own.has_ids = true;
        }
        if own.has_ids || table.pack.is_err() {
            own.pack = table.pack;
        }
    }

    /// What a base says of this feed. The tables must have all of its changes.
    pub(super) fn files(&self) -> FeedFiles {
        let tables = self.tables.iter().map(|table| table.files.clone()).collect();
        FeedFiles { life: self.life, id_types: self.id_types.clone(), written: self.written, tables }
    }

    /// Whether a record brings a segment or an id type that this value lacks.
    pub(super) fn lacks(&self, head: &Head) -> bool {
        let count = head.earlier_segments as usize + head.new_segments.len();
        count > self.catalog.ids.count() || head.id_types.len() > self.id_types.len()
    }

    /// Takes a record's new segments and id types. Segments that only a lost chunk named get empty ids.
    pub(super) fn learn(&mut self, head: &Head) {
        let (known, earlier) = (self.catalog.ids.count(), head.earlier_segments as usize);
        let lost = std::iter::repeat_n(Arc::default(), earlier.saturating_sub(known));
        let new = Vec::from_iter(lost.chain(head.new_segments.iter().skip(known.saturating_sub(earlier)).cloned()));
        if !new.is_empty() {
            self.catalog = self.catalog.with_more_ids(new);
        }
        if head.id_types.len() > self.id_types.len() {
            self.id_types.clone_from(&head.id_types);
        }
    }

    pub(super) fn apply(&self, head: &Head, changes: &[u8]) {
        self.map.note_write(head.written);
        Change::for_each(changes, |change| self.map.change(change.key, change.tag, change.timed()));
    }

    /// Hides all that the feed has of these listeners, even in tables that it has yet to fetch.
    pub(super) fn wipe(&self, keys: impl Iterator<Item = Key>) {
        let (lacks_tables, mut listener) = (self.lacking().next().is_some(), Memberships::default());
        for key in keys {
            self.read(key, &mut listener);
            if lacks_tables || listener.tag.is_some() {
                // Only a map that has been written goes into a snapshot.
                self.map.note_write(self.last_written());
                self.map.wipe(key);
            }
        }
    }
}

impl FeedFiles {
    /// A feed of which this server has kept nothing.
    pub(super) fn left_out(life: u64) -> FeedFiles {
        FeedFiles { life, id_types: vec![], written: Second(0), tables: vec![TableFiles::default()] }
    }

    pub fn all(&self) -> impl Iterator<Item = &Stored> {
        self.tables.iter().flat_map(TableFiles::all)
    }
}

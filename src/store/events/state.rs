//! All events feeds at one place in the log, and what a base says of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::feed::{EventsFeed, FeedFiles};
use super::record::Record;
use super::snapshot::Cleaning;
use super::table::{Opened, Table, TableFiles};
use crate::model::{Clock, Day, Second};
use crate::store::differing::differing;
use crate::store::disk::Folder;
use crate::store::envelope::Stored;
use crate::store::error::Result;
use crate::store::opt_outs::OptOuts;
use crate::store::scope::Scope;

/// The steady time is stored at least this often, since a restart loses what has passed since.
const STORE_TIME_EVERY_S: i64 = 3600;
/// The steady time moves towards the clock by one second in this many.
const DRIFT_S: i64 = 16;
/// The life of an empty feed that only keeps a name. No record has it.
const AWAITED: u64 = 0;

#[derive(Clone, Default)]
pub struct Events {
    pub feeds: RedBlackTreeMapSync<String, Arc<EventsFeed>>,
    scope: Scope,
    /// The life of each feed that is out of scope. A base lists such a feed with a table that is nowhere, so that whoever
    /// wants it later knows to fetch it.
    left_out: RedBlackTreeMapSync<String, u64>,
    /// The steady time of the last snapshot, and [`Clock::steady_s`] at that moment.
    steady: (i64, i64),
    cleaned_day: Day,
    is_behind: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventsBase {
    pub feeds: BTreeMap<String, FeedFiles>,
    /// A time that passes as time does, and follows the clock only slowly. Nothing that expires after it is dropped, so
    /// a jump of the clock loses no membership.
    pub steady_unix_s: i64,
    /// The last day on which all that had expired or opted out was taken off the disk.
    pub cleaned_day: Day,
}

/// What a snapshot has written.
pub(in crate::store) struct Written {
    pub base: EventsBase,
    steady_s: i64,
    /// Each feed that has a new table, with its life, and how many old tables stay.
    tables: Vec<(String, u64, usize, Table)>,
}

impl Events {
    /// The feeds that are new, gone, or new values. A change in a map alone makes no new value.
    pub fn changes_since(&self, earlier: &Events) -> Vec<String> {
        differing(&self.feeds, &earlier.feeds)
    }

    /// An estimate of all maps' memory.
    pub fn map_bytes(&self) -> u64 {
        self.feeds.values().map(|feed| feed.map_bytes()).sum()
    }

    /// Whether some feed has a table that is not open.
    pub fn lacks_tables(&self) -> bool {
        self.feeds.values().any(|feed| feed.lacking().next().is_some())
    }

    /// Whether it lacks a table that a published base does not have either.
    pub fn lacks_more_than(&self, published: &EventsBase) -> bool {
        self.feeds.values().any(|feed| {
            let theirs = published.feeds.get(&feed.name).map_or(&[][..], |files| &files.tables);
            feed.lacking().any(|files| !theirs.contains(files))
        })
    }

    /// Whether a file is of a table that is not whole, and so cannot be published from here.
    pub fn lacks_file(&self, feed: &str, file: &Stored) -> bool {
        self.feeds.get(feed).is_some_and(|feed| feed.lacking().flat_map(TableFiles::all).any(|own| own == file))
    }

    /// Reads a base's files. A feed whose files are missing or damaged is not served.
    pub(in crate::store) fn open(folder: &Folder, base: &EventsBase, clock: &Clock) -> Result<Events> {
        let mut events = Events::unopened(base, clock);
        for (name, table) in events.lacking_tables() {
            events.take_opened(&name, table.opened(folder, true)?);
        }
        Ok(events)
    }

    /// The feeds of another server's base. None is served until the log has been read on, and their files fetched.
    pub(in crate::store) fn behind_at(&self, base: &EventsBase, clock: &Clock) -> Events {
        let mut events = Events::unopened(base, clock);
        // A later chunk may begin one that the base lacks, so until then it must count as unavailable, not as gone.
        for name in self.feeds.keys().filter(|name| !base.feeds.contains_key(*name)) {
            events.feeds.insert_mut(
                name.clone(),
                Arc::new(EventsFeed { name: name.clone(), life: AWAITED, ..EventsFeed::default() }),
            );
        }
        events.set_scope(self.scope.clone());
        events.set_behind(true);
        events
    }

    /// Lets go of the feeds that are out of `scope`. Those that come into it are not served until they are fetched.
    pub(in crate::store) fn set_scope(&mut self, scope: Scope) {
        for feed in self.feeds.clone().values().filter(|feed| !scope.has(&feed.name)) {
            self.feeds.remove_mut(&feed.name);
            if feed.life != AWAITED {
                self.left_out.insert_mut(feed.name.clone(), feed.life);
            }
        }
        for (name, life) in self.left_out.clone().iter().filter(|(name, _)| scope.has(name)) {
            self.left_out.remove_mut(name);
            self.feeds.insert_mut(name.clone(), Arc::new(EventsFeed::unopened(name, FeedFiles::left_out(*life))));
        }
        self.scope = scope;
    }

    pub(in crate::store) fn files(&self) -> Vec<Stored> {
        self.feeds.values().flat_map(|feed| &feed.tables).flat_map(|table| table.files.all()).cloned().collect()
    }

    pub(in crate::store) fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub(in crate::store) fn set_behind(&mut self, is_behind: bool) {
        self.is_behind = is_behind;
        for feed in self.feeds.clone().values().filter(|feed| feed.life == AWAITED && !is_behind) {
            self.feeds.remove_mut(&feed.name);
        }
        self.change_each(|_| true, |feed| feed.is_behind = is_behind);
    }

    /// Each table that is not whole, with its feed's name. A feed's newest come first, since those are merged soonest.
    pub(in crate::store) fn lacking_tables(&self) -> Vec<(String, Table)> {
        let tables =
            self.feeds.values().flat_map(|feed| feed.tables.iter().rev().map(move |table| (&feed.name, table)));
        tables.filter(|(_, table)| !table.is_whole()).map(|(name, table)| (name.clone(), table.clone())).collect()
    }

    pub(in crate::store) fn take_opened(&mut self, name: &str, opened: Opened) {
        if let Some(feed) = self.feeds.get_mut(name) {
            Arc::make_mut(feed).take_opened(opened);
        }
    }

    /// Makes ready for a record, and returns whether that changed this value. Readers must have the new value before
    /// the record is applied.
    pub(in crate::store) fn prepare(&mut self, record: &Record, clock: &Clock) -> bool {
        let head = match record {
            Record::Drop(name) => {
                self.left_out.remove_mut(name);
                return self.feeds.remove_mut(name);
            }
            Record::Unerase(_) => return false,
            Record::Write(head, _) => head,
        };
        if !self.feeds.contains_key(&head.feed) && !self.scope.has(&head.feed) {
            self.left_out.insert_mut(head.feed.clone(), head.life);
            return false;
        }
        let known = self.feeds.get(&head.feed).filter(|feed| feed.life == head.life);
        if known.is_some_and(|feed| !feed.lacks(head)) {
            return false;
        }
        let (name, life, is_behind) = (head.feed.clone(), head.life, self.is_behind);
        let new = || EventsFeed { name, life, is_behind, written: head.written, ..EventsFeed::default() };
        let mut feed = known.map_or_else(new, |feed| EventsFeed::clone(feed));
        feed.learn(head);
        if self.feeds.values().all(|feed| feed.life == AWAITED) {
            self.steady = (head.written.unix_s(), clock.steady_s());
            self.cleaned_day = Day::of_unix_s(head.written.unix_s());
        }
        self.feeds.insert_mut(head.feed.clone(), Arc::new(feed));
        true
    }

    /// Makes a record's changes, which readers see at once. It must just have been prepared.
    pub(in crate::store) fn apply(&self, record: &Record) {
        match record {
            Record::Write(head, changes) if let Some(feed) = self.feeds.get(&head.feed) => feed.apply(head, changes),
            Record::Unerase(lifts) => self.feeds.values().for_each(|feed| feed.wipe(lifts.iter().map(|lift| lift.key))),
            Record::Write(..) | Record::Drop(_) => {}
        }
    }

    /// Whether time alone has made a snapshot worth taking.
    pub(in crate::store) fn needs_cleaning(&self, clock: &Clock) -> bool {
        let is_time_old = clock.steady_s() - self.steady.1 >= STORE_TIME_EVERY_S;
        let horizon = Second::of_unix_s(self.steady_unix_s(clock).min(clock.unix_s()));
        !self.feeds.is_empty()
            && (is_time_old
                || self.cleaned_day != clock.today()
                || self.feeds.values().any(|feed| feed.has_much_expired(horizon)))
    }

    /// Gives each feed that has been written a new map, so that the old one can be read while writes go on.
    pub(in crate::store) fn freeze(&mut self) {
        self.change_each(
            |feed| feed.map.written().is_some(),
            |feed| {
                let map = std::mem::take(&mut feed.map);
                // A snapshot that failed has left one.
                match &feed.frozen {
                    Some(frozen) => frozen.take_in(&map),
                    None => feed.frozen = Some(map),
                }
            },
        );
    }

    /// Writes the frozen maps to tables, durably.
    pub(in crate::store) fn write(&self, folder: &Folder, opt_outs: &OptOuts, clock: &Clock) -> Result<Written> {
        let (steady_unix_s, steady_s, today) = (self.steady_unix_s(clock), clock.steady_s(), clock.today());
        let horizon = Second::of_unix_s(steady_unix_s.min(clock.unix_s()));
        let cleaning = Cleaning { horizon, opt_outs, is_daily: self.cleaned_day != today, has_room: true };
        let mut cleaned_day = today;
        let (mut feeds, mut tables) = (BTreeMap::new(), vec![]);
        for feed in self.feeds.values().filter(|feed| feed.life != AWAITED) {
            let mut feed = EventsFeed::clone(feed);
            let written = match feed.write_table(folder, cleaning) {
                Err(error) if error.is_disk_full() => {
                    tracing::warn!(feed = feed.name, %error, "its tables cannot be merged, so what has expired stays");
                    cleaned_day = self.cleaned_day;
                    feed.write_table(folder, Cleaning { has_room: false, ..cleaning })
                }
                written => written,
            };
            if let Some((kept, table)) = written? {
                tables.push((feed.name.clone(), feed.life, kept, table.clone()));
                feed.take_table(kept, table);
            }
            feeds.insert(feed.name.clone(), feed.files());
        }
        feeds.extend(self.left_out.iter().map(|(name, life)| (name.clone(), FeedFiles::left_out(*life))));
        let base =
            if feeds.is_empty() { EventsBase::default() } else { EventsBase { feeds, steady_unix_s, cleaned_day } };
        folder.sync(base.files())?;
        Ok(Written { base, steady_s, tables })
    }

    /// Takes the tables that were written from an earlier self, in place of its frozen maps.
    pub(in crate::store) fn take_written(&mut self, Written { base, steady_s, tables }: Written) {
        if !base.is_empty() {
            self.steady = (base.steady_unix_s, steady_s);
            self.cleaned_day = base.cleaned_day;
        }
        for (name, life, kept, table) in tables {
            if let Some(feed) = self.feeds.get_mut(&name).filter(|feed| feed.life == life) {
                Arc::make_mut(feed).take_table(kept, table);
            }
        }
    }

    /// Frees the maps of a replica that can write no table. Their feeds are not served until they are fetched again.
    pub(in crate::store) fn abandon_maps(&mut self) {
        self.change_each(
            |feed| feed.maps().any(|map| map.written().is_some()),
            |feed| {
                let segments = 0..feed.catalog.ids.count() as u32;
                feed.written = feed.last_written();
                feed.tables = vec![Table::unopened(TableFiles { segments, ..TableFiles::default() })];
                feed.map = Arc::default();
                feed.frozen = None;
            },
        );
    }

    fn unopened(base: &EventsBase, clock: &Clock) -> Events {
        let unopened =
            |(name, files): (&String, &FeedFiles)| (name.clone(), Arc::new(EventsFeed::unopened(name, files.clone())));
        let (steady, cleaned_day) = ((base.steady_unix_s, clock.steady_s()), base.cleaned_day);
        Events { feeds: base.feeds.iter().map(unopened).collect(), steady, cleaned_day, ..Events::default() }
    }

    fn steady_unix_s(&self, clock: &Clock) -> i64 {
        let ((stored_unix_s, then_s), now_s) = (self.steady, clock.steady_s().max(self.steady.1));
        let (unix_s, drift_s) = (stored_unix_s + now_s - then_s, now_s / DRIFT_S - then_s / DRIFT_S);
        clock.unix_s().clamp(unix_s - drift_s, unix_s + drift_s)
    }

    fn change_each(&mut self, wanted: impl Fn(&EventsFeed) -> bool, change: impl Fn(&mut EventsFeed)) {
        for feed in self.feeds.clone().values().filter(|feed| wanted(feed)) {
            let mut feed = EventsFeed::clone(feed);
            change(&mut feed);
            self.feeds.insert_mut(feed.name.clone(), Arc::new(feed));
        }
    }
}

impl EventsBase {
    pub fn is_empty(&self) -> bool {
        self.feeds.is_empty()
    }

    pub fn files(&self) -> impl Iterator<Item = &Stored> {
        self.feeds.values().flat_map(FeedFiles::all)
    }
}

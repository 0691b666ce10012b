//! Changes to one feed, which its one writer makes and then commits together.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::catalog::Catalog;
use super::dataset::{Applied, Dataset};
use super::disk::{FileKind, Folder, Stored};
use super::error::Result;
use super::history::{History, Run};
use super::manifest::{OPT_OUTS, feed_folder};
use super::merge::Merge;
use super::pack::Pack;
use super::state::FeedState;
use super::taxonomy::Taxonomy;
use super::view::{Feed, OptOuts, View};
use super::{Store, Turn};
use crate::model::{Day, IdType, Order, Partner, SAMPLES, SegmentIds, SegmentNo};

/// More runs than this are merged however small they are, since a restart reads each.
const MAX_LIVE_RUNS: usize = 256;

/// A draft that is dropped leaves the store as it was, and no file behind.
pub struct Draft<'a> {
    pub(super) store: &'a Store,
    /// The store when the draft began. This feed cannot have changed since.
    pub(super) view: Arc<View>,
    pub(super) folder: Folder,
    pub(super) today: Day,
    base: Arc<Feed>,
    state: Arc<FeedState>,
    segment_ids: OnceLock<Mutex<SegmentIds>>,
    /// The deliveries put since the draft began, each with the segments that it names.
    fresh: BTreeMap<String, RoaringBitmap>,
    /// Whether it starts from nothing, and may reuse nothing that is open.
    cleared: bool,
    _turn: Turn<'a>,
}

/// What one delivery brings, written but not yet part of the feed.
#[derive(Default)]
pub struct Payload {
    pub runs: Vec<(IdType, Stored)>,
    pub taxonomy: Option<Stored>,
    /// Its runs replace all.
    pub floor: bool,
    /// The segments that its rows name.
    pub named: RoaringBitmap,
}

impl<'a> Draft<'a> {
    pub(super) fn new(store: &'a Store, name: &str, turn: Turn<'a>) -> Draft<'a> {
        let view = store.view();
        let base = view.stored_feed(name).cloned().unwrap_or_else(|| Arc::new(Feed::empty(name)));
        let (folder, state, today) =
            (Folder::new(store.data.join(feed_folder(name))), base.state.clone(), store.clock.today());
        Draft {
            store,
            view,
            folder,
            today,
            base,
            state,
            segment_ids: OnceLock::new(),
            fresh: BTreeMap::new(),
            cleared: false,
            _turn: turn,
        }
    }

    /// The feed as it was when the draft began.
    pub fn base(&self) -> &Arc<Feed> {
        &self.base
    }

    pub fn state(&self) -> &FeedState {
        &self.state
    }

    pub fn state_mut(&mut self) -> &mut FeedState {
        Arc::make_mut(&mut self.state)
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn opt_outs(&self) -> &OptOuts {
        &self.view.opt_outs
    }

    pub fn today(&self) -> Day {
        self.today
    }

    pub fn segment_ids(&self) -> &Mutex<SegmentIds> {
        self.segment_ids.get_or_init(|| Mutex::new(self.base.catalog.ids.clone()))
    }

    /// Empties the feed of all but its ledger.
    pub fn clear(&mut self) {
        let state = self.state_mut();
        (state.segment_ids, state.taxonomy, state.datasets, state.rules, state.notice) = Default::default();
        (self.segment_ids, self.cleared) = (Mutex::default().into(), true);
    }

    /// Puts a delivery in its place, and in place of its earlier self.
    pub fn put(&mut self, order: &Order, payload: Payload) {
        let (applied_fold, floor, order_matters) = (self.view.manifest.folds, payload.floor, self.order_matters());
        let run = |file| Run { order: order.clone(), file, floor, applied_fold, ..Run::default() };
        let state = self.state_mut();
        state.exists = true;
        state.datasets.values_mut().chain([&mut state.taxonomy]).for_each(|history| drop(history.remove(order)));
        for (id_type, file) in payload.runs {
            state.datasets.entry(id_type).or_default().insert(run(file), order_matters);
        }
        payload.taxonomy.into_iter().for_each(|file| state.taxonomy.insert(run(file), false));
        self.fresh.insert(order.path.clone(), payload.named);
    }

    /// Takes a delivery's runs out of the feed, or puts them back. It returns whether the store still has any.
    pub fn set_withdrawn(&mut self, order: &Order, withdrawn: bool) -> bool {
        let (folds, order_matters, state, mut found) =
            (self.view.manifest.folds, self.order_matters(), self.state_mut(), false);
        for history in state.datasets.values_mut().chain([&mut state.taxonomy]) {
            if let Some(run) = history.remove(order) {
                history.insert(Run { withdrawn, applied_fold: folds, ..run }, order_matters);
                found = true;
            }
        }
        found
    }

    /// Whether a listener file sorts before one that is folded, where that matters.
    pub fn is_too_late(&self, id_type: &IdType, order: &Order) -> bool {
        let folded_through = self.state.datasets.get(id_type).and_then(|history| history.folded_through.as_ref());
        self.order_matters() && folded_through.is_some_and(|last| order <= last)
    }

    /// How many listeners a day's full files would drop, and of how many unexpired on that day. `new` are those being
    /// read now, which stand in for their earlier selves.
    pub fn would_drop(&self, id_type: &IdType, day: Day, new: &[(&Order, &Stored)]) -> Result<(u64, u64)> {
        let Some(history) = self.state.datasets.get(id_type) else { return Ok((0, 0)) };
        let earlier = || history.active().filter(|run| run.order.day < day);
        // A floor that is not merged yet hides all before it, which keeps a backlog from being read once for each day.
        let is_folded = |day| history.folded_through.as_ref().is_some_and(|last| last.day >= day);
        let floor = earlier().filter(|run| run.floor && !run.in_table && !is_folded(run.order.day)).last();
        let (base, before): (_, Vec<_>) = match floor {
            Some(floor) => (&None, earlier().filter(|run| run.order.day >= floor.order.day).collect()),
            None if history.active().any(|run| run.in_table && run.order.day >= day) => {
                (&history.checkpoint, earlier().collect())
            }
            None => (&history.table, earlier().filter(|run| !run.in_table).collect()),
        };
        let is_kept =
            |run: &&Run| run.order.day == day && !run.order.incremental && new.iter().all(|new| *new.0 != run.order);
        let named = history.active().filter(is_kept).map(|run| &run.file).chain(new.iter().map(|new| new.1));
        let named = named.map(|file| Pack::open(&self.folder, file)).collect::<Result<Vec<_>>>()?;
        Ok(Merge::open(&self.folder, base.as_ref(), &before, self.state.ttl_days)?
            .count_unnamed(&named, day.min(self.today)))
    }

    /// Makes the changes durable and visible. With none, it writes nothing. It returns the feed as it now is.
    pub fn commit(mut self) -> Result<Arc<Feed>> {
        let is_due = self.state.datasets.values().any(|history| self.snapshot_is_due(history));
        // A feed whose first delivery is still waiting has nothing to keep.
        let is_blank =
            self.view.stored_feed(self.base.name()).is_none() && !self.state.exists && self.state.ledger.is_empty();
        if is_blank || (!is_due && !self.cleared && self.state == self.base.state) {
            return Ok(self.base.clone());
        }
        let mut state = Arc::unwrap_or_clone(std::mem::take(&mut self.state));
        let earlier = if self.cleared { Arc::default() } else { self.base.clone() };
        let mut datasets = vec![];
        for (id_type, history) in &mut state.datasets {
            let others: u64 = datasets.iter().map(Dataset::live_bytes).sum();
            let (dataset, applied) =
                self.refresh(id_type, history, state.ttl_days, earlier.dataset(id_type), others)?;
            datasets.push(dataset);
            for (path, effects) in applied.into_iter().filter(|(path, _)| self.fresh.contains_key(path)) {
                if let Some(reading) = state.ledger.get_mut(&path).and_then(|row| row.applied.as_mut()) {
                    reading.report.listeners_added += effects.added;
                    reading.report.listeners_changed += effects.changed;
                }
            }
        }
        let catalog = self.refresh_catalog(&mut state, &earlier.catalog)?;
        let file = self.folder.write_json(FileKind::State, &state)?;
        self.folder.sync(state.files().chain([&file]))?;
        let feed = Arc::new(Feed { state: Arc::new(state), catalog, datasets, ..Feed::default() });
        self.store.commit(|view| {
            view.manifest.version += 1;
            view.manifest.feeds.insert(feed.name().to_owned(), file);
            view.set_feed(feed.clone());
            Ok(())
        })?;
        Ok(feed)
    }

    fn order_matters(&self) -> bool {
        Partner::of(self.base.name()) == Some(Partner::Triton)
    }

    fn snapshot_is_due(&self, history: &History) -> bool {
        // A clock that has gone back must not put the snapshot off.
        let age_s = history.live_since_unix_s.map(|since| self.store.clock.unix_s().abs_diff(since));
        age_s.is_some_and(|age_s| age_s >= self.store.tuning.snapshot_after_s)
    }

    /// Brings in the runs that the table lacks: through the live map if they are small beside it, else by a merge.
    fn refresh(
        &self,
        id_type: &IdType,
        history: &mut History,
        ttl_days: u16,
        earlier: Option<&Dataset>,
        sibling_live_bytes: u64,
    ) -> Result<(Dataset, Applied)> {
        let tuning = &self.store.tuning;
        let pending: Vec<&Run> = history.pending().collect();
        let keys: u64 = pending.iter().map(|run| run.file.keys()).sum();
        let small = keys as f64 <= history.table.as_ref().map_or(0, Stored::keys) as f64 * tuning.live_share;
        let fits = small && pending.len() <= MAX_LIVE_RUNS && !pending.iter().any(|run| run.floor);
        if pending.is_empty() || (fits && !self.snapshot_is_due(history)) {
            let own: u64 = self.base.datasets.iter().map(Dataset::live_bytes).sum();
            let others = self.store.view().live_bytes().saturating_sub(own) + sibling_live_bytes;
            let budget_bytes = tuning.live_bytes.saturating_sub(others);
            if let Some(opened) = Dataset::open(&self.folder, id_type, history, ttl_days, earlier, budget_bytes)? {
                let since = history.live_since_unix_s.unwrap_or(self.store.clock.unix_s());
                history.live_since_unix_s = (!pending.is_empty()).then_some(since);
                return Ok(opened);
            }
        }
        let horizon = History::horizon_of(history.active(), self.today);
        // The opt-outs' own table must keep them.
        let opt_outs = if self.base.name() == OPT_OUTS { &OptOuts::default() } else { self.opt_outs() };
        let merge = Merge::open(&self.folder, history.table.as_ref(), &pending, ttl_days)?;
        let (table, effects) = merge.write(&self.folder, horizon, opt_outs)?;
        drop(merge);
        let applied = pending.iter().map(|run| run.order.path.clone()).zip(effects).collect();
        history.set_table(table, horizon);
        if self.base.name() == OPT_OUTS {
            // An erasure cannot be withdrawn, so it needs no history.
            (history.checkpoint, history.runs) = (history.table.clone(), vec![]);
        }
        let opened = Dataset::open(&self.folder, id_type, history, ttl_days, earlier, 0)?;
        Ok((opened.expect("a table with every run needs no live map").0, applied))
    }

    /// Stores new segment ids and taxonomy records, and reports the ids that the taxonomy lacks.
    fn refresh_catalog(&self, state: &mut FeedState, earlier: &Arc<Catalog>) -> Result<Arc<Catalog>> {
        if let Some(ids) = self.segment_ids.get().map(Mutex::lock).filter(|ids| ids.count() != earlier.ids.count()) {
            state.segment_ids = Some(self.folder.write_json(FileKind::SegmentIds, &*ids)?);
        }
        let pending: Vec<&Run> = state.taxonomy.pending().collect();
        if !pending.is_empty() {
            let table = Taxonomy::merge(&self.folder, state.taxonomy.table.as_ref(), &pending)?;
            state.taxonomy.set_table(table, History::horizon_of(state.taxonomy.active(), self.today));
        }
        let catalog = Catalog::open(&self.folder, state, earlier)?;
        let named = self.fresh.values().fold(RoaringBitmap::new(), |all, named| all | named);
        let unknown: RoaringBitmap =
            named.iter().filter(|&number| catalog.taxonomy.get(catalog.ids.id(SegmentNo(number))).is_none()).collect();
        for (path, named) in &self.fresh {
            if let Some(reading) = state.ledger.get_mut(path).and_then(|row| row.applied.as_mut()) {
                let unknown = named & &unknown;
                reading.report.unknown_segments = unknown.len();
                let first = unknown.iter().take(SAMPLES).map(|number| catalog.ids.id(SegmentNo(number)).to_owned());
                reading.report.unknown_segment_ids = first.collect();
            }
        }
        Ok(catalog)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.folder.was_written() {
            self.store.sweep_feed(self.base.name());
        }
    }
}

//! Changes to one feed, which its one writer makes and then commits together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::catalog::Catalog;
use super::dataset::{Applied, Dataset};
use super::disk::Folder;
use super::document::Document;
use super::engine::{Commit, Store, Turn};
use super::envelope::{self, FileKind, Stored};
use super::error::Result;
use super::feed::Feed;
use super::history::{History, Run};
use super::log::LogState;
use super::merge::{Effects, Merge};
use super::opt_outs::OptOuts;
use super::pack::Pack;
use super::paths::{PAGES, feed_folder};
use super::state::{Annex, FeedState};
use super::taxonomy::Taxonomy;
use crate::model::{Day, IdType, Order, Segment, SegmentIds};

/// More runs than this are merged however small they are, since a restart reads each.
const MAX_LIVE_RUNS: usize = 256;
/// A feed with more segment numbers than this is numbered afresh when it is emptied, which frees the unused ones.
const KEPT_NUMBERS: usize = 100_000;

/// How the store treats one feed's runs.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub ttl_days: u16,
    /// How long a run stays apart from the checkpoint, so that it can be withdrawn, replaced or overtaken.
    pub history_days: u16,
    /// Whether runs give another result when they are applied in another order.
    pub order_matters: bool,
}

/// A draft that is dropped leaves the store as it was, and no file behind.
pub struct Draft<'a> {
    pub(super) store: &'a Store,
    pub(super) policy: Policy,
    pub(super) folder: Folder,
    pub(super) today: Day,
    /// The store's count of daily folds, and its log, when the draft began.
    pub(super) folds: u32,
    pub(super) log: Arc<LogState>,
    /// What each run that was put in this draft has done so far, by its delivery's path.
    pub(super) effects: BTreeMap<String, Effects>,
    /// The files of each dataset's history that [`Draft::may_hold`] has opened, if all could be read.
    pub(super) past_packs: Mutex<BTreeMap<IdType, Option<Arc<[Pack]>>>>,
    base: Arc<Feed>,
    state: Arc<FeedState>,
    segment_ids: OnceLock<Mutex<SegmentIds>>,
    /// `Some` if this draft has emptied the feed, with the segments that have been put since. Such a draft reuses none
    /// of the tables or the catalog that `base` has open.
    named_since_clear: Option<RoaringBitmap>,
    /// What readers will get. There is none until the runs are applied, nor after any later change.
    opened: Option<(Vec<Dataset>, Arc<Catalog>)>,
    _turn: Turn<'a>,
}

/// What one delivery brings, written but not yet part of the feed.
#[derive(Default)]
pub struct Payload {
    pub runs: Vec<(IdType, Stored)>,
    pub taxonomy: Option<Stored>,
    /// Its runs replace all.
    pub floor: bool,
    /// The segments that its runs name.
    pub named: RoaringBitmap,
}

impl Store {
    /// Begins changes to a feed, once its last writer is done.
    pub fn edit(&self, feed: &str, policy: Policy) -> Draft<'_> {
        let turn = self.turn(feed);
        // The view is taken after the wait, so that it has the last writer's commit.
        let view = self.view();
        let base = view.feeds.get(feed).cloned().unwrap_or_else(|| Arc::new(Feed::empty(feed)));
        let mut draft = Draft {
            store: self,
            policy,
            folder: self.folder(feed_folder(feed)),
            today: self.clock().today(),
            folds: view.manifest.folds,
            log: self.log().state(),
            effects: BTreeMap::new(),
            past_packs: Mutex::default(),
            state: base.state.clone(),
            base,
            segment_ids: OnceLock::new(),
            named_since_clear: None,
            opened: None,
            _turn: turn,
        };
        draft.reset_stale_tables();
        draft
    }
}

impl Draft<'_> {
    /// The feed as it was when the draft began.
    pub fn base(&self) -> &Arc<Feed> {
        &self.base
    }

    pub fn state(&self) -> &FeedState {
        &self.state
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn opt_outs(&self) -> &OptOuts {
        &self.log.opt_outs
    }

    pub fn today(&self) -> Day {
        self.today
    }

    pub fn segment_ids(&self) -> &Mutex<SegmentIds> {
        self.segment_ids.get_or_init(|| Mutex::new(self.base.catalog.ids.clone()))
    }

    /// Whether its state differs from the committed one.
    pub fn is_changed(&self) -> bool {
        self.is_cleared() || self.state != self.base.state
    }

    pub(super) fn is_cleared(&self) -> bool {
        self.named_since_clear.is_some()
    }

    /// Empties the feed of all but its annex. Segments that come again keep their numbers, so a run that is read again
    /// is the same file as before, and takes no more disk.
    pub fn clear(&mut self) {
        let FeedState { name, exists, ttl_days, annex, .. } = std::mem::take(self.state_mut());
        *self.state_mut() = FeedState { name, exists, ttl_days, annex, ..FeedState::default() };
        if self.segment_ids().lock().count() > KEPT_NUMBERS {
            self.segment_ids = Mutex::default().into();
        }
        self.named_since_clear = Some(RoaringBitmap::new());
    }

    /// Empties the feed, and takes it out of answers until something is put in it. This commits on a full disk too.
    pub fn remove(&mut self) {
        self.clear();
        self.state_mut().exists = false;
    }

    /// Counts an id type among those that the feed has had, whatever becomes of its runs.
    pub fn remember_id_type(&mut self, id_type: &IdType) {
        if !self.state.former_id_types.contains(id_type) {
            self.state_mut().former_id_types.insert(id_type.clone());
        }
    }

    /// Deletes an id type's data, and forgets that the feed has had it.
    pub fn remove_id_type(&mut self, id_type: &IdType) {
        self.state_mut().datasets.remove(id_type);
        self.state_mut().former_id_types.remove(id_type);
    }

    /// The segment ids that its taxonomy will have once it is applied.
    pub fn taxonomy_ids(&self) -> Result<BTreeSet<String>> {
        let ids = |taxonomy: &Taxonomy| Vec::from_iter(taxonomy.iter().map(|segment| segment.id.clone()));
        let (history, mut all) = (&self.state.taxonomy, BTreeSet::new());
        if *history == self.base.state.taxonomy && self.base.damage.is_none() {
            return Ok(BTreeSet::from_iter(ids(&self.base.catalog.taxonomy)));
        }
        for file in history.table.iter().chain(history.pending().map(|run| &run.file)) {
            all.extend(ids(&self.folder.read_json(file)?));
        }
        Ok(all)
    }

    /// Adds a delivery's runs and taxonomy at their place in the order. They replace any that an earlier reading of the
    /// same delivery left.
    pub fn put(&mut self, order: &Order, payload: Payload) {
        let (applied_fold, floor, order_matters) = (self.folds, payload.floor, self.policy.order_matters);
        let run = |file| Run { order: order.clone(), file, floor, applied_fold, ..Run::default() };
        let state = self.state_mut();
        state.exists = true;
        for history in state.datasets.values_mut().chain([&mut state.taxonomy]) {
            history.remove(order);
        }
        for (id_type, file) in payload.runs {
            state.datasets.entry(id_type).or_default().insert(run(file), order_matters);
        }
        if let Some(file) = payload.taxonomy {
            state.taxonomy.insert(run(file), false);
        }
        if let Some(named) = &mut self.named_since_clear {
            *named |= payload.named;
        }
        self.effects.insert(order.path.clone(), Effects::default());
    }

    /// Replaces the taxonomy with one that came from no delivery, and so has no history.
    pub fn set_taxonomy(&mut self, segments: Vec<Segment>) -> Result<()> {
        let file = Some(Taxonomy::write(&self.folder, &Order::default(), segments)?);
        self.state_mut().taxonomy = History { checkpoint: file.clone(), table: file, ..History::default() };
        Ok(())
    }

    pub fn set_annex(&mut self, annex: Annex) {
        Arc::make_mut(&mut self.state).annex = Some(Arc::new(annex));
    }

    /// Takes a delivery's runs out of the feed, or puts them back. It returns whether the store still has any.
    pub fn set_withdrawn(&mut self, order: &Order, withdrawn: bool) -> bool {
        let (folds, order_matters) = (self.folds, self.policy.order_matters);
        let state = self.state_mut();
        let mut found = false;
        for history in state.datasets.values_mut().chain([&mut state.taxonomy]) {
            if let Some(run) = history.remove(order) {
                history.insert(Run { withdrawn, applied_fold: folds, ..run }, order_matters);
                found = true;
            }
        }
        found
    }

    /// The last run up to `order` that is not incremental, or else the checkpoint. It is `None` if that cannot be read.
    pub fn last_full(&self, id_type: &IdType, order: &Order) -> Option<Pack> {
        let history = self.state.datasets.get(id_type)?;
        let run = history.active().filter(|run| !run.order.incremental && run.order <= *order).last();
        Pack::open(&self.folder, run.map(|run| &run.file).or(history.checkpoint.as_ref())?).ok()
    }

    /// Whether a run would sort before one that is in the checkpoint, where that matters.
    pub fn is_too_late(&self, id_type: &IdType, order: &Order) -> bool {
        let folded_through = self.state.datasets.get(id_type).and_then(|history| history.folded_through.as_ref());
        self.policy.order_matters && folded_through.is_some_and(|last| order <= last)
    }

    /// How many listeners the runs of `day` that replace all would drop, and how many were unexpired before them. `new`
    /// are the deliveries being read now, each with its run of this id type if it has one. They count in place of any
    /// runs that the same deliveries have in the history.
    pub fn would_drop(&self, id_type: &IdType, day: Day, new: &[(&Order, Option<&Stored>)]) -> Result<(u64, u64)> {
        let Some(history) = self.state.datasets.get(id_type) else { return Ok((0, 0)) };
        let (table, runs) = history.before(day);
        let is_read_again = |run: &Run| new.iter().any(|(order, _)| **order == run.order);
        let is_kept = |run: &&Run| run.order.day == day && !run.order.incremental && !is_read_again(run);
        let new_files = new.iter().filter_map(|(_, file)| *file);
        let named = history.active().filter(is_kept).map(|run| &run.file).chain(new_files);
        let named = named.map(|file| Pack::open(&self.folder, file)).collect::<Result<Vec<_>>>()?;
        Ok(Merge::open(&self.folder, table, &runs, self.state.ttl_days)?.count_unnamed(&named, day.min(self.today)))
    }

    /// Whether a commit has anything to write.
    pub fn needs_commit(&self) -> bool {
        // A feed whose first delivery is still waiting has nothing to keep.
        let is_blank = self.base.document.root.name.is_empty() && !self.state.exists && self.state.annex.is_none();
        !is_blank && (self.is_changed() || self.state.datasets.values().any(|history| self.live_merge_is_due(history)))
    }

    /// Brings the tables, live maps and catalog up to date, and returns the catalog.
    pub fn apply(&mut self) -> Result<Arc<Catalog>> {
        if let Some((_, catalog)) = &self.opened {
            return Ok(catalog.clone());
        }
        let mut state = FeedState::clone(&self.state);
        let earlier = if self.is_cleared() { Arc::default() } else { self.base.clone() };
        let mut datasets = vec![];
        for (id_type, history) in &mut state.datasets {
            let others: u64 = datasets.iter().map(Dataset::live_bytes).sum();
            let (dataset, applied) = self.refresh(id_type, history, earlier.dataset(id_type), others)?;
            datasets.push(dataset);
            self.add_effects(applied);
        }
        let catalog = self.refresh_catalog(&mut state, &earlier.catalog)?;
        self.state = Arc::new(state);
        self.opened = Some((datasets, catalog.clone()));
        Ok(catalog)
    }

    /// What a delivery that was put in this draft did, once the draft is applied.
    pub fn effects(&self, path: &str) -> Effects {
        self.effects.get(path).copied().unwrap_or_default()
    }

    /// Makes the changes durable and visible. With none, it writes nothing.
    pub fn commit(mut self) -> Result<()> {
        if !self.needs_commit() {
            return self.store.finish_last_commit();
        }
        self.apply()?;
        let (datasets, catalog) = self.opened.take().unwrap_or_default();
        let (store, name, text) = (self.store, self.base.name(), envelope::to_json(&self.state));
        let write = || {
            let document = Document::write(&self.folder, FileKind::State, &text, &self.base.document.pieces)?;
            self.folder.sync(self.state.files().chain(document.files()))?;
            let (state, catalog) = (self.state.clone(), catalog.clone());
            let feed = Feed { state, catalog, datasets: datasets.clone(), document, ..Feed::default() };
            store.commit(Commit::Change, |view| {
                view.set_feed(name, Some(Arc::new(feed)));
                view.write_feed_page(&store.folder(PAGES), name)
            })
        };
        let is_removal = self.base.state.exists && !self.state.exists;
        if is_removal { store.reserve.backing(write) } else { write() }
    }

    /// The state, to be changed. The draft then has to be applied again.
    pub(super) fn state_mut(&mut self) -> &mut FeedState {
        self.opened = None;
        Arc::make_mut(&mut self.state)
    }

    /// Adds what some runs did to the effects of their deliveries. Runs that this draft did not put are not counted.
    pub(super) fn add_effects(&mut self, applied: Applied) {
        for (path, effects) in applied {
            self.effects.entry(path).and_modify(|sum| *sum += effects);
        }
    }

    /// Sets back to its checkpoint each table that a new `ttl_days`, or a date that has gone back, has made wrong.
    fn reset_stale_tables(&mut self) {
        let (today, folds, ttl_days) = (self.today, self.folds, self.policy.ttl_days);
        let is_ahead = |history: &History| history.horizon > today;
        let ttl_changed = self.state.ttl_days != ttl_days;
        if !ttl_changed && !self.state.datasets.values().any(is_ahead) {
            return;
        }
        let state = self.state_mut();
        state.ttl_days = ttl_days;
        for history in state.datasets.values_mut().filter(|history| ttl_changed || is_ahead(history)) {
            history.fold_again();
            if ttl_changed {
                history.expired_folds = 0;
                history.runs.iter_mut().for_each(|run| run.applied_fold = folds);
            }
        }
    }

    /// Whether a dataset's live map is old enough to be merged into its table.
    fn live_merge_is_due(&self, history: &History) -> bool {
        // A clock that has gone back must not put the merge off.
        let age_s = history.live_since_unix_s.map(|since| self.store.clock().unix_s().abs_diff(since));
        age_s.is_some_and(|age_s| age_s >= self.store.tuning().snapshot_after_s)
    }

    /// Brings in the runs that the table lacks: through the live map if they are small beside it, else by a merge.
    fn refresh(
        &self,
        id_type: &IdType,
        history: &mut History,
        earlier: Option<&Dataset>,
        sibling_live_bytes: u64,
    ) -> Result<(Dataset, Applied)> {
        let (tuning, ttl_days) = (self.store.tuning(), self.state.ttl_days);
        let pending: Vec<&Run> = history.pending().collect();
        let keys: u64 = pending.iter().map(|run| run.file.keys()).sum();
        let small = keys as f64 <= history.table.as_ref().map_or(0, Stored::keys) as f64 * tuning.live_share;
        let fits = small && pending.len() <= MAX_LIVE_RUNS && !pending.iter().any(|run| run.floor);
        if pending.is_empty() || (fits && !self.live_merge_is_due(history)) {
            let others = self.store.view().live_bytes().saturating_sub(self.base.live_bytes()) + sibling_live_bytes;
            let budget_bytes = tuning.live_bytes.saturating_sub(others);
            if let Some(opened) = Dataset::open(&self.folder, id_type, history, ttl_days, earlier, budget_bytes)? {
                let since = history.live_since_unix_s.unwrap_or(self.store.clock().unix_s());
                history.live_since_unix_s = (!pending.is_empty()).then_some(since);
                return Ok(opened);
            }
        }
        let horizon = History::horizon_of(history.active(), self.today);
        let (table, applied) = self.merge(history.table.as_ref(), &pending, horizon)?;
        history.set_table(table, horizon);
        let opened = Dataset::open(&self.folder, id_type, history, ttl_days, earlier, 0)?;
        Ok((opened.expect("a table with every run needs no live map").0, applied))
    }

    /// Writes the table that these runs make of `table`, without opt-outs and what had expired by `horizon`.
    pub(super) fn merge(&self, table: Option<&Stored>, runs: &[&Run], horizon: Day) -> Result<(Stored, Applied)> {
        let merge = Merge::open(&self.folder, table, runs, self.state.ttl_days)?;
        let (table, effects) = merge.write(&self.folder, horizon, self.opt_outs())?;
        Ok((table, runs.iter().map(|run| run.order.path.clone()).zip(effects).collect()))
    }

    /// Stores new segment ids and taxonomy records.
    fn refresh_catalog(&self, state: &mut FeedState, earlier: &Arc<Catalog>) -> Result<Arc<Catalog>> {
        if let Some(mut ids) = self.segment_ids.get().map(Mutex::lock) {
            if let Some(named) = &self.named_since_clear {
                ids.retain(|number| named.contains(number.0));
            }
            state.segment_ids = earlier.write_ids(&self.folder, &ids)?;
        }
        let pending: Vec<&Run> = state.taxonomy.pending().collect();
        if !pending.is_empty() {
            let table = Taxonomy::merge(&self.folder, state.taxonomy.table.as_ref(), &pending)?;
            state.taxonomy.set_table(table, History::horizon_of(state.taxonomy.active(), self.today));
        }
        Catalog::open(&self.folder, state, earlier)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.folder.was_written() {
            self.store.sweep_feed(self.base.name(), []);
        }
    }
}

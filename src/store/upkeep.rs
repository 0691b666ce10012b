//! What time does to a feed: old runs are folded into checkpoints, and opt-outs are taken off the disk.
//!
//! These rules keep a backlog, an outage, a wrong clock or a mistyped setting from destroying data.

use std::collections::BTreeMap;

use super::disk;
use super::draft::Draft;
use super::envelope::{FileKind, Stored};
use super::error::{Result, StoreError};
use super::feed::Feed;
use super::history::{History, Run};
use super::merge::scrub;
use super::pack::Pack;
use super::state::FeedState;
use super::taxonomy::Taxonomy;
use crate::model::{Day, IdType, Order};

/// In steady use a dataset's files take the room of `history_days` tables, and of this many more.
const TABLES_BESIDE_HISTORY: u64 = 3;

/// What a fold did. A part of it that fails leaves the other parts done.
#[derive(Default)]
pub struct Folded {
    /// The deliveries that are now in a checkpoint, and so are final.
    pub orders: Vec<Order>,
    pub errors: Vec<StoreError>,
}

impl Draft<'_> {
    /// Does this feed's part of a daily fold. It is safe to repeat.
    pub fn fold_daily(&mut self) -> Folded {
        let (today, folds, history_days) = (self.today, self.folds, self.policy.history_days);
        // Counting folds as well as dates is what makes a jump of the clock harmless.
        let old =
            |run: &Run| run.order.day.plus(history_days) < today && folds - run.applied_fold > history_days.into();
        let (mut folded, mut taxonomy) = (Folded::default(), self.state().taxonomy.clone());
        // A taxonomy with no date is edited in place, so it must stay replaceable.
        let is_dated_and_old = |run: &Run| run.order.day != Day::default() && old(run);
        let runs =
            taxonomy.fold_leading(is_dated_and_old, today, |base, runs, _| Taxonomy::merge(&self.folder, base, runs));
        folded.add(runs);
        self.state_mut().taxonomy = taxonomy;
        for id_type in Vec::from_iter(self.state().datasets.keys().cloned()) {
            folded.add(self.fold_dataset(&id_type, old));
        }
        self.scrub(&mut folded.errors);

        let cutoff = today.minus(self.policy.ttl_days);
        let FeedState { datasets, former_id_types, .. } = self.state_mut();
        datasets.values_mut().for_each(|history| history.count_expiry(cutoff, folds));
        for (id_type, history) in datasets.extract_if(.., |_, history| history.expired_folds >= history_days) {
            if history.checkpoint.is_some() {
                former_id_types.insert(id_type);
            }
        }
        folded
    }

    /// While a backlog is being put: folds the runs dated before `day`, in each dataset that would otherwise take more
    /// disk than it does in steady use, and removes their files.
    pub fn fold_backlog(&mut self, day: Day) -> Folded {
        let (mut folded, old) = (Folded::default(), |run: &Run| run.order.day < day);
        for id_type in Vec::from_iter(self.state().datasets.keys().cloned()) {
            if self.has_new_run_before(&id_type, day) && self.is_crowded(&id_type) {
                folded.add(self.fold_dataset(&id_type, old));
                self.store.sweep_feed(self.base().name(), self.state().files());
            }
        }
        folded
    }

    /// Removes each run and table of a damaged feed that has a listener who has opted out, or that cannot be read. They
    /// cannot be rewritten, since such a feed takes no commit but a rebuild, which needs none of them.
    pub fn scrub_damaged(&self) -> Result<()> {
        if !self.needs_scrub() {
            return Ok(());
        }
        // A feed that opens now has been restored since the server started, and must keep its files.
        let open = Feed::read(&self.folder, &self.base().document.root, |_| Ok(()));
        match open.and_then(|feed| feed.opened(&self.folder, None)) {
            Err(error) if error.is_loss() => {}
            Err(error) => return Err(error),
            Ok(_) => return Err(StoreError::damaged(self.folder.path(), "it has been restored since; restart")),
        }
        let is_pack = |name: &String| matches!(FileKind::of(name), Some(FileKind::Run | FileKind::Table));
        for path in self.folder.names().filter(is_pack).map(|name| self.folder.path().join(name)) {
            match disk::read_sealed(&path).map(Pack::new) {
                Ok(pack) if !self.opt_outs().overlaps(&pack, 0) => {}
                Err(error) if !error.is_loss() => return Err(error),
                _ => disk::remove(&path)?,
            }
        }
        Ok(())
    }

    fn fold_dataset(&mut self, id_type: &IdType, old: impl Fn(&Run) -> bool) -> Result<Vec<Run>> {
        let (mut history, mut applied) = (self.state().datasets[id_type].clone(), vec![]);
        let runs = history.fold_leading(old, self.today, |checkpoint, runs, horizon| {
            let (table, effects) = self.merge(checkpoint, runs, horizon)?;
            applied = effects;
            Ok(table)
        })?;
        self.add_effects(applied);
        self.state_mut().datasets.insert(id_type.clone(), history);
        Ok(runs)
    }

    /// Whether this draft has put a run of this id type that is dated before `day`.
    fn has_new_run_before(&self, id_type: &IdType, day: Day) -> bool {
        let mut earlier = self.state().datasets[id_type].active().take_while(|run| run.order.day < day);
        earlier.any(|run| self.effects.contains_key(&run.order.path))
    }

    /// Whether a dataset's files take more disk than they do in steady use. The committed files count too, since they
    /// stay until the commit.
    fn is_crowded(&self, id_type: &IdType) -> bool {
        let histories =
            || [self.state(), &self.base().state].into_iter().filter_map(|state| state.datasets.get(id_type));
        let files: BTreeMap<_, _> = histories().flat_map(History::files).map(|file| (&file.name, file.bytes)).collect();
        let table_bytes = histories().map(History::table_bytes_at_least).max().unwrap_or(0);
        let steady_bytes = table_bytes * (u64::from(self.policy.history_days) + TABLES_BESIDE_HISTORY);
        files.values().sum::<u64>() > steady_bytes.max(self.store.tuning().backlog_bytes)
    }

    pub(super) fn needs_scrub(&self) -> bool {
        self.state().scrubbed_version != self.log.version() && self.opt_outs().count() > 0
    }

    /// Rewrites each table and run that has a listener who has opted out. One that is damaged is removed.
    fn scrub(&mut self, errors: &mut Vec<StoreError>) {
        if !self.needs_scrub() || self.state().datasets.is_empty() {
            return;
        }
        let (mut datasets, errors_before) = (self.state().datasets.clone(), errors.len());
        let mut clean = BTreeMap::<String, Stored>::new();
        for History { checkpoint, table, runs, .. } in datasets.values_mut() {
            let tables = checkpoint.iter_mut().chain(table).map(|file| (file, FileKind::Table));
            for (file, kind) in tables.chain(runs.iter_mut().map(|run| (&mut run.file, FileKind::Run))) {
                if !clean.contains_key(&file.name) {
                    let scrubbed = scrub(&self.folder, file, kind, self.opt_outs()).unwrap_or_else(|error| {
                        if error.is_loss() {
                            self.folder.discard(&file.name);
                        }
                        errors.push(error);
                        file.clone()
                    });
                    clean.insert(file.name.clone(), scrubbed);
                }
                *file = clean[&file.name].clone();
            }
        }
        self.state_mut().datasets = datasets;
        if errors.len() == errors_before {
            self.state_mut().scrubbed_version = self.log.version();
        }
    }
}

impl Folded {
    fn add(&mut self, runs: Result<Vec<Run>>) {
        match runs {
            Ok(runs) => self.orders.extend(runs.into_iter().map(|run| run.order)),
            Err(error) => self.errors.push(error),
        }
    }
}

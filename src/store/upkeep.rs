//! What time and settings do to a feed: folding again, the daily fold, and taking opt-outs off the disk.
//!
//! These rules keep a backlog, an outage, a wrong clock or a mistyped setting from destroying data.

use std::collections::BTreeMap;

use super::disk::{FileKind, Stored};
use super::draft::Draft;
use super::error::Result;
use super::history::{History, Run};
use super::merge::{Merge, scrub};
use super::state::FeedState;
use super::taxonomy::Taxonomy;

impl Draft<'_> {
    /// Folds again whatever a new `ttl_days`, or a date that has gone back, has made wrong.
    pub fn keep_up(&mut self, ttl_days: u16) {
        let (today, folds) = (self.today, self.view.manifest.folds);
        let is_ahead = |history: &History| history.horizon > today;
        let ttl_changed = self.state().ttl_days != ttl_days;
        if !ttl_changed && !self.state().datasets.values().any(is_ahead) {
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

    /// Does this feed's part of a daily fold. If it fails, the draft is as it was.
    pub fn fold_daily(&mut self, history_days: u16) -> Result<()> {
        let mut state = self.state().clone();
        self.fold_old_runs(&mut state, history_days)?;
        self.scrub(&mut state)?;
        let cutoff = self.today.minus(state.ttl_days);
        state.datasets.retain(|_, history| {
            let unexpired = history.table.iter().any(|table| table.days.range(cutoff..).next().is_some());
            history.expired_folds = if unexpired || !history.runs.is_empty() { 0 } else { history.expired_folds + 1 };
            history.expired_folds < history_days
        });
        *self.state_mut() = state;
        Ok(())
    }

    fn fold_old_runs(&self, state: &mut FeedState, history_days: u16) -> Result<()> {
        let (today, folds, folder, ttl_days) = (self.today, self.view.manifest.folds, &self.folder, state.ttl_days);
        // Counting folds as well as dates is what makes a jump of the clock harmless.
        let old =
            |run: &Run| run.order.day.plus(history_days) < today && folds - run.applied_fold > history_days.into();
        let mut folded =
            state.taxonomy.fold_leading(old, today, |base, runs, _| Taxonomy::merge(folder, base, runs))?;
        for history in state.datasets.values_mut() {
            folded.extend(history.fold_leading(old, today, |base, runs, horizon| {
                Ok(Merge::open(folder, base, runs, ttl_days)?.write(folder, horizon, self.opt_outs())?.0)
            })?);
        }
        for run in folded {
            state.ledger.entry(run.order.path).and_modify(|row| row.folded = true);
        }
        Ok(())
    }

    /// Rewrites each table and run that has a listener who has opted out since the last time.
    fn scrub(&self, state: &mut FeedState) -> Result<()> {
        let erasures = self.opt_outs().0.state.erasures;
        if state.erasures == erasures || state.datasets.is_empty() {
            return Ok(());
        }
        let mut clean = BTreeMap::<String, Stored>::new();
        for History { checkpoint, table, runs, .. } in state.datasets.values_mut() {
            let tables = checkpoint.iter_mut().chain(table).map(|file| (file, FileKind::Table));
            for (file, kind) in tables.chain(runs.iter_mut().map(|run| (&mut run.file, FileKind::Run))) {
                if !clean.contains_key(&file.name) {
                    clean.insert(file.name.clone(), scrub(&self.folder, file, kind, self.opt_outs())?);
                }
                *file = clean[&file.name].clone();
            }
        }
        state.erasures = erasures;
        Ok(())
    }
}

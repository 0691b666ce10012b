//! A dataset's or a taxonomy's past. What it holds is always its checkpoint with its runs applied in order. The table
//! only caches that.

use serde::{Deserialize, Serialize};

use super::envelope::Stored;
use super::error::Result;
use crate::model::{Day, Order};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub checkpoint: Option<Stored>,
    /// The last delivery in the checkpoint.
    pub folded_through: Option<Order>,
    /// In their partner's order.
    pub runs: Vec<Run>,
    /// The checkpoint and the runs marked `in_table`. The other runs are in the live map.
    pub table: Option<Stored>,
    /// The table lacks what had expired by this day, and nothing else.
    pub horizon: Day,
    /// When the live map was first changed.
    pub live_since_unix_s: Option<i64>,
    /// How many daily folds in a row have found it wholly expired.
    pub expired_folds: u16,
    /// The last daily fold that counted towards that, so that one which is resumed does not count twice.
    #[serde(default)]
    pub expired_in_fold: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub order: Order,
    pub file: Stored,
    /// It replaces all: what is dated before its day counts as expired.
    pub floor: bool,
    /// It is empty, and stands for a delivery that replaces all but has no id of this type.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_filler: bool,
    /// The store's count of daily folds when it was applied.
    pub applied_fold: u32,
    /// It is kept only so that it can be released.
    pub withdrawn: bool,
    /// The history's table has it. Any other run that is not withdrawn is in the live map, or is still to be applied.
    pub in_table: bool,
}

impl History {
    /// The runs that are not withdrawn.
    pub fn active(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| !run.withdrawn)
    }

    /// The active runs that the table lacks.
    pub fn pending(&self) -> impl Iterator<Item = &Run> {
        self.active().filter(|run| !run.in_table)
    }

    pub fn files(&self) -> impl Iterator<Item = &Stored> {
        self.checkpoint.iter().chain(&self.table).chain(self.runs.iter().map(|run| &run.file))
    }

    /// A table, and the runs to apply to it, that give the listeners as they were before `day`.
    pub(super) fn before(&self, day: Day) -> (Option<&Stored>, Vec<&Run>) {
        let earlier = || self.active().filter(|run| run.order.day < day);
        // A run that replaces all leaves nothing of earlier days, so those need not be read. Without this, a backlog
        // would be read again for each of its days.
        let is_folded = |day| self.folded_through.as_ref().is_some_and(|last| last.day >= day);
        match earlier().filter(|run| run.floor && !run.in_table && !is_folded(run.order.day)).last() {
            Some(floor) => (None, earlier().filter(|run| run.order.day >= floor.order.day).collect()),
            None if self.active().any(|run| run.in_table && run.order.day >= day) => {
                (self.checkpoint.as_ref(), earlier().collect())
            }
            None => (self.table.as_ref(), earlier().filter(|run| !run.in_table).collect()),
        }
    }

    /// About how large its table is or will be: the largest of its tables, and of its days' runs.
    pub(super) fn table_bytes_at_least(&self) -> u64 {
        let days = self.runs.chunk_by(|one, next| one.order.day == next.order.day);
        let day_bytes = days.map(|runs| runs.iter().map(|run| run.file.bytes).sum());
        day_bytes.chain(self.checkpoint.iter().chain(&self.table).map(|table| table.bytes)).max().unwrap_or(0)
    }

    /// Updates `expired_folds` at daily fold number `fold`. The dataset is wholly expired if it has no run, and nothing
    /// dated `cutoff` or later.
    pub(super) fn count_expiry(&mut self, cutoff: Day, fold: u32) {
        if !self.runs.is_empty() || self.table.iter().any(|table| table.days.range(cutoff..).next().is_some()) {
            self.expired_folds = 0;
        } else if self.expired_in_fold != fold {
            self.expired_folds += 1;
            self.expired_in_fold = fold;
        }
    }

    /// Puts a run in its place. Where order matters and the table has a later run, the table is of no more use.
    pub(super) fn insert(&mut self, run: Run, order_matters: bool) {
        let at = self.runs.partition_point(|other| other.order < run.order);
        if order_matters && !run.withdrawn && self.runs[at..].iter().any(|later| later.in_table) {
            self.fold_again();
        }
        self.runs.insert(at, Run { in_table: false, ..run });
    }

    pub(super) fn remove(&mut self, order: &Order) -> Option<Run> {
        let run = self.runs.remove(self.runs.binary_search_by(|run| run.order.cmp(order)).ok()?);
        if run.in_table {
            self.fold_again();
        }
        Some(run)
    }

    /// Sets the table back to the checkpoint, so that the next commit applies every run anew.
    pub(super) fn fold_again(&mut self) {
        self.table.clone_from(&self.checkpoint);
        self.horizon = Day::default();
        self.runs.iter_mut().for_each(|run| run.in_table = false);
    }

    /// Takes a table that has every run.
    pub(super) fn set_table(&mut self, table: Stored, horizon: Day) {
        self.table = Some(table);
        self.horizon = self.horizon.max(horizon);
        self.live_since_unix_s = None;
        for run in &mut self.runs {
            run.in_table = !run.withdrawn;
        }
    }

    /// The day by which a merge may drop what has expired: that of the last run, or today if that is earlier.
    pub(super) fn horizon_of<'a>(runs: impl Iterator<Item = &'a Run>, today: Day) -> Day {
        runs.map(|run| run.order.day).max().unwrap_or_default().min(today)
    }

    /// Folds the leading runs that are `old` into the checkpoint, and returns them. Old runs that are withdrawn are
    /// dropped. `merge` writes the table that some runs make of another, as of a horizon.
    pub(super) fn fold_leading(
        &mut self,
        old: impl Fn(&Run) -> bool,
        today: Day,
        merge: impl FnOnce(Option<&Stored>, &[&Run], Day) -> Result<Stored>,
    ) -> Result<Vec<Run>> {
        let count = self.active().take_while(|run| old(run)).count();
        let leading: Vec<&Run> = self.active().take(count).collect();
        let Some(&last) = leading.last() else {
            self.runs.retain(|run| !(run.withdrawn && old(run)));
            return Ok(vec![]);
        };
        let horizon = History::horizon_of(leading.iter().copied(), today);
        let table_has_them = leading.iter().all(|run| run.in_table);
        let table_has_more = self.active().skip(count).any(|run| run.in_table);
        // A table that has just these runs is the new checkpoint already.
        let checkpoint = match &self.table {
            Some(table) if table_has_them && !table_has_more && self.horizon == horizon => table.clone(),
            _ => merge(self.checkpoint.as_ref(), &leading, horizon)?,
        };
        let last = last.order.clone();
        let folded = self.runs.extract_if(.., |run| if run.withdrawn { old(run) } else { run.order <= last });
        let folded = folded.filter(|run| !run.withdrawn).collect();
        self.folded_through = self.folded_through.take().max(Some(last));
        self.checkpoint = Some(checkpoint);
        // Only a table that is ahead of the new checkpoint is worth keeping.
        if !(table_has_them && table_has_more) {
            self.fold_again();
        }
        Ok(folded)
    }
}

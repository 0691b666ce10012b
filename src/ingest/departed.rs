//! Tidies the ledger's rows of files that have left the inbox.

use std::collections::BTreeSet;

use super::arrival::Arrival;
use super::load::Load;
use super::relevance::Relevance;
use super::row::Row;
use crate::model::Day;
use crate::store::{History, Taxonomy};

/// Tells which deliveries the checkpoints may still hold content of. Lookups are no guide to that: a wrong clock, a
/// mistyped `ttl_days` or a delivery that is later withdrawn can hide content for a while, and `rebuild` must still
/// know of it afterwards.
struct Checkpoints {
    listeners: Relevance,
    taxonomy: Taxonomy,
}

impl Load<'_> {
    /// Forgets refused content that has left, and on a daily fold the rows that nothing depends on. It returns the days
    /// on which a refused file has left.
    pub fn forget_departed(&mut self, arrivals: &[Arrival], is_daily: bool) -> BTreeSet<Day> {
        let present: BTreeSet<&str> = arrivals.iter().map(Arrival::path).collect();
        let (ledger, checkpoints) = (self.ledger.clone(), is_daily.then(|| self.checkpoints()).flatten());
        if !ledger.first_listed.is_empty() {
            self.ledger_mut().first_listed.retain(|path, _| present.contains(path.as_str()));
        }
        let mut days = BTreeSet::new();
        for row in ledger.rows().filter(|row| !present.contains(row.path())) {
            let is_refused = row.state.is_refused();
            let is_unneeded = checkpoints.as_ref().is_some_and(|checkpoints| !self.needs(row, checkpoints));
            if is_refused {
                days.insert(row.named.order.day);
            }
            if is_unneeded || (is_refused && row.state.once_applied().is_none()) {
                self.ledger_mut().rows.remove(row.path());
            } else if is_refused {
                self.ledger_mut().rows.insert(row.path().to_owned(), row.without_refusal());
            }
        }
        days
    }

    /// Whether a departed file's row has to stay, since the store has its run or a checkpoint may hold its content.
    fn needs(&self, row: &Row, checkpoints: &Checkpoints) -> bool {
        let (feed, order) = (self.draft.base(), &row.named.order);
        let has_run = |history: &History| history.runs.binary_search_by(|run| run.order.cmp(order)).is_ok();
        // A withdrawn taxonomy would come back for good, so its row is kept for good.
        let taxonomy_matters = || {
            row.state.is_withdrawn() || feed.catalog.taxonomy.draws_on(order) || checkpoints.taxonomy.draws_on(order)
        };
        feed.state.histories().any(has_run)
            || checkpoints.listeners.matters(&row.named).unwrap_or_else(taxonomy_matters)
    }

    /// It is `None` if the taxonomy's checkpoint cannot be read.
    fn checkpoints(&self) -> Option<Checkpoints> {
        let feed = self.draft.base();
        let oldest = |history: &History| {
            let listed = history.checkpoint.iter().filter_map(|table| table.days.keys().next().copied());
            listed.chain(history.folded_through.iter().map(|last| feed.cutoff(last.day))).min()
        };
        let cutoff = feed.state.datasets.values().filter_map(oldest).fold(feed.cutoff(self.draft.today()), Day::min);
        let taxonomy = feed.state.taxonomy.checkpoint.as_ref().map(|file| self.draft.folder().read_json(file));
        let taxonomy = taxonomy.transpose().ok()?.unwrap_or_default();
        Some(Checkpoints { listeners: Relevance::new(self.in_effect(), feed.state.ttl_days, cutoff), taxonomy })
    }
}

//! Loads a feed again from the inbox, when an operator asks or when GroundTruth's places have changed.

use std::collections::BTreeSet;

use super::arrival::Arrival;
use super::decide::Occasion;
use super::load::Load;
use super::relevance::Relevance;
use super::row::Row;
use crate::model::{Partner, shell_word};
use crate::store::StoreError;

/// How many paths a refusal lists.
const LISTED: usize = 30;

/// Why an operator's command was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Unknown(String),
    /// It cannot be done as things stand.
    #[error("{0}")]
    NotNow(String),
    /// The inbox, the disk or the place that is published to failed.
    #[error("{0}")]
    Failed(String),
}

impl Load<'_> {
    /// Empties the draft and fills it from the inbox. On a refusal the load must be dropped.
    pub fn rebuild(&mut self, arrivals: &[Arrival], force: bool) -> Result<(), Refusal> {
        let forced = format!("segmentd rebuild {} --force", shell_word(self.feed()));
        if self.ledger.is_lost && !force {
            let why = "the feed's ledger is damaged, so withdrawn files would come back and missing ones go unnoticed";
            return Err(Refusal::NotNow(format!("{why}. Check the inbox, and run: {forced}")));
        }
        let needed = if force { vec![] } else { self.needed_paths() };
        let present: BTreeSet<&str> = arrivals.iter().map(Arrival::path).collect();
        refuse_if_any(needed.iter().filter(|path| !present.contains(path.as_str())), "have left the inbox", &forced)?;

        // A day that was applied with an id type that has since been retired might be held without it, so it counts as
        // released.
        let retired_through = self.ledger.retired.values().max().copied();
        let released = |row: &Row| {
            let passed = row.state.in_effect().filter(|_| Some(row.named.order.day) <= retired_through);
            Some((row.path().to_owned(), row.state.released().or(passed)?.content.clone()))
        };
        self.released = self.ledger.rows().filter_map(released).collect();
        self.clear();
        let withdrawn = self.ledger.rows().filter(|row| row.state.is_withdrawn() && row.state.released().is_none());
        // What was refused since a withdrawal may have been too late, and is not now.
        let withdrawn = withdrawn.map(|row| (row.path().to_owned(), row.without_refusal())).collect();
        self.ledger_mut().rows = withdrawn;
        self.take_places().map_err(|error| Refusal::Failed(error.to_string()))?;
        self.load_all(arrivals, |_, _| Some(Occasion::Scan));
        if !self.errors.is_empty() {
            return Err(Refusal::Failed(self.errors.join("; ")));
        }
        self.keep_id_types();
        let lost = needed.iter().filter(|path| !self.row(path).is_some_and(has_rows));
        refuse_if_any(lost, "can no longer be applied as they are", &forced)
    }

    /// Empties the feed's data, and clears its ledger's notice and fingerprint of the places. The ledger's rows stay.
    pub fn clear(&mut self) {
        self.draft.clear();
        self.ledger_mut().rules = None;
        self.ledger_mut().notice = None;
    }

    pub fn has_new_places(&self) -> bool {
        self.places_fingerprint().is_some_and(|new| self.ledger.rules.as_ref() != Some(&new))
    }

    /// Gives a GroundTruth feed its taxonomy, which is its places' segments, and notes those places in the ledger.
    pub fn take_places(&mut self) -> Result<(), StoreError> {
        if let (Some(fingerprint), Some(rules)) = (self.places_fingerprint(), &self.config.rules) {
            self.draft.set_taxonomy(rules.segments().to_vec())?;
            self.ledger_mut().rules = Some(fingerprint);
        }
        Ok(())
    }

    /// Exclusions go by the id types that a feed has had, so a rebuild loses none, unless `id_types` has renamed it.
    fn keep_id_types(&mut self) {
        let before = self.draft.base().state.clone();
        let mut kept: BTreeSet<_> = before.final_id_types().collect();
        // Under other places, a type may rightly have had no visit.
        if self.places_fingerprint().is_none() {
            let now = self.draft.state().id_types();
            kept.extend(before.id_types().into_iter().filter(|had| !now.contains(had)));
        }
        for id_type in kept.into_iter().filter(|had| self.settings.id_type(had) == *had) {
            self.draft.remember_id_type(id_type);
        }
    }

    fn places_fingerprint(&self) -> Option<String> {
        let rules = self.config.rules.as_ref().filter(|_| Partner::of(self.feed()) == Some(Partner::GroundTruth));
        rules.map(|rules| format!("{:016x}", rules.fingerprint()))
    }

    /// The deliveries that answers still depend on.
    fn needed_paths(&self) -> Vec<String> {
        let feed = self.draft.base();
        let relevance = Relevance::new(self.in_effect(), feed.state.ttl_days, feed.cutoff(self.draft.today()));
        let matters = |row: &&Row| {
            let is_drawn_on = || feed.damage.is_some() || feed.catalog.taxonomy.draws_on(&row.named.order);
            relevance.matters(&row.named).unwrap_or_else(is_drawn_on)
        };
        self.ledger.rows().filter(|row| has_rows(row)).filter(matters).map(|row| row.path().to_owned()).collect()
    }
}

fn has_rows(row: &Row) -> bool {
    row.state.in_effect().is_some_and(|reading| reading.rows > 0)
}

/// Refuses the rebuild if there is any `lost` path. `what` says what is wrong with them.
fn refuse_if_any<'a>(lost: impl Iterator<Item = &'a String>, what: &str, forced: &str) -> Result<(), Refusal> {
    let lost: Vec<&str> = lost.map(String::as_str).collect();
    if lost.is_empty() {
        return Ok(());
    }
    let (listed, others) = lost.split_at(lost.len().min(LISTED));
    let more = if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
    Err(Refusal::NotNow(format!(
        "these deliveries still matter, and {what}: {}{more}. Put them right, or do without them: {forced}",
        listed.join(", ")
    )))
}

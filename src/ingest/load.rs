//! One feed's share of a scan or of an operator's command: the feed's draft and ledger while they change, and their
//! commit. `backlog.rs` goes through the feed's units in order, and `unit.rs` loads each.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::MultiProgress;
use roaring::RoaringBitmap;

use super::arrival::Arrival;
use super::config::Config;
use super::ledger::Ledger;
use super::row::{Row, State};
use crate::formats::layout::Named;
use crate::model::{Delivery, DeliveryState, Partner, Report, SAMPLES, SegmentNo};
use crate::settings::FeedSettings;
use crate::store::{Annex, Draft, Folded, Policy, Store, StoreError};

pub(super) struct Load<'a> {
    pub draft: Draft<'a>,
    pub ledger: Arc<Ledger>,
    pub config: &'a Config,
    pub settings: FeedSettings,
    /// For a rebuild: by path, the hash of suspect content that an operator had let in, and that is let in again.
    pub released: BTreeMap<String, String>,
    /// The paths whose ledger rows this load has written.
    pub handled: BTreeSet<String>,
    /// Deliveries that a later scan tries again. They are in no ledger.
    pub waiting: Vec<Delivery>,
    pub errors: Vec<String>,
    /// Every inbox and every folder in them could be listed, so a file that is not among the arrivals has left.
    pub is_listing_whole: bool,
    /// For a timed scan: the time between two.
    pub scan_interval: Option<Duration>,
    /// The taxonomy's segment ids and their hash. They are found on first use, so taxonomies must be loaded first.
    pub taxonomy: OnceCell<Result<(BTreeSet<String>, u64), String>>,
    /// The segments that each delivery which this load applied has named, by path.
    pub applied: BTreeMap<String, RoaringBitmap>,
    pub sort_bytes: u64,
    pub progress: &'a MultiProgress,
}

/// How the store is to treat a feed's runs.
pub(super) fn policy(config: &Config, feed: &str) -> Policy {
    Policy {
        ttl_days: config.settings.feed(feed).ttl_days,
        history_days: config.settings.history_days,
        order_matters: matches!(Partner::of(feed), Some(Partner::Triton | Partner::Own)),
    }
}

impl<'a> Load<'a> {
    /// `workers` is how many loads share the memory for sorting.
    pub fn new(
        store: &'a Store,
        config: &'a Config,
        feed: &str,
        workers: usize,
        progress: &'a MultiProgress,
    ) -> Load<'a> {
        let draft = store.edit(feed, policy(config, feed));
        Load {
            ledger: Ledger::of(draft.base()),
            draft,
            config,
            settings: config.settings.feed(feed),
            released: BTreeMap::new(),
            handled: BTreeSet::new(),
            waiting: vec![],
            errors: vec![],
            is_listing_whole: false,
            scan_interval: None,
            taxonomy: OnceCell::new(),
            applied: BTreeMap::new(),
            sort_bytes: store.tuning().sort_bytes / workers as u64,
            progress,
        }
    }

    pub fn feed(&self) -> &str {
        self.draft.base().name()
    }

    /// Why the feed takes no change but a rebuild or a drop.
    pub fn damage(&self) -> Option<String> {
        let lost = || "its ledger cannot be read; rebuild the feed".to_owned();
        self.draft.base().damage.clone().or_else(|| self.ledger.is_lost.then(lost))
    }

    pub fn row(&self, path: &str) -> Option<&Row> {
        self.ledger.rows.get(path)
    }

    /// The deliveries whose content lookups show.
    pub fn in_effect(&self) -> impl Iterator<Item = &Named> {
        self.ledger.rows().filter(|row| row.is_in_effect()).map(|row| &row.named)
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        Arc::make_mut(&mut self.ledger)
    }

    /// Writes a delivery's row, with its files marked as seen.
    pub fn set_row(&mut self, arrival: &Arrival, state: State) {
        let row = Row { named: arrival.named.clone(), inbox: arrival.inbox, seen: arrival.identity(), state };
        self.handled.insert(arrival.path().to_owned());
        self.ledger_mut().first_listed.remove(arrival.path());
        self.ledger_mut().rows.insert(arrival.path().to_owned(), row);
    }

    /// Gives a path's row, if it has one, the state that `next` makes of its present one.
    pub fn change_row(&mut self, path: &str, next: impl FnOnce(State) -> State) {
        if let Some(row) = self.ledger_mut().rows.get_mut(path) {
            row.state = next(std::mem::take(&mut row.state));
        }
        self.handled.insert(path.to_owned());
    }

    /// Spreads floors, runs a fold and marks the deliveries that it made final. It returns whether all of that worked.
    pub fn fold(&mut self, fold: impl FnOnce(&mut Draft) -> Folded) -> bool {
        let Folded { orders, errors } = match self.spread_floors() {
            Ok(()) => fold(&mut self.draft),
            Err(error) => Folded { orders: vec![], errors: vec![error] },
        };
        for order in orders {
            if let Some(Row { state: State::Applied { is_final, .. }, .. }) =
                self.ledger_mut().rows.get_mut(&order.path)
            {
                *is_final = true;
            }
        }
        for error in &errors {
            self.fail(error);
        }
        errors.is_empty()
    }

    /// Adds an error to the report, under the feed's name. The load goes on.
    pub fn fail(&mut self, error: impl std::fmt::Display) {
        self.errors.push(format!("{}: {error}", self.feed()));
    }

    /// Commits, and reports what was handled and all that is still waiting, held or rejected. It also returns whether
    /// the commit worked.
    pub fn finish(mut self) -> (Report, bool) {
        let (base, started) = (self.draft.base().clone(), Instant::now());
        let prepared = self.prepare_commit();
        let Load { draft, mut ledger, handled, mut waiting, mut errors, .. } = self;
        let committed = prepared.and_then(|()| draft.commit());
        if let Err(error) = &committed {
            errors.push(format!("{}: {error}", base.name()));
            let unsaved =
                |path: &String| Delivery { path: path.clone(), feed: base.name().into(), ..Delivery::default() };
            waiting.extend(handled.iter().map(|path| unsaved(path).with(DeliveryState::Waiting, error.to_string())));
            ledger = Ledger::of(&base);
        } else if !handled.is_empty() {
            tracing::info!(feed = base.name(), ms = started.elapsed().as_millis() as u64, "committed");
        }
        let is_waiting: BTreeSet<_> = waiting.iter().map(|delivery| delivery.path.as_str()).collect();
        let is_reported = |row: &&Row| row.outcome().is_problem() || handled.contains(row.path());
        let rows = ledger.rows().filter(is_reported).filter(|row| !is_waiting.contains(row.path()));
        let mut deliveries: Vec<_> = rows.map(Row::report).collect();
        for Delivery { path, state, rows, bad_rows, reason, .. } in &deliveries {
            if !state.is_problem() {
                tracing::info!(path, rows, bad_rows, "{}", state.name());
            } else if handled.contains(path) {
                tracing::warn!(path, rows, bad_rows, reason, "{}", state.name());
            }
        }
        deliveries.extend(waiting);
        (Report { deliveries, errors, version: 0 }, committed.is_ok())
    }

    /// Has the store apply the runs, notes in the ledger what they did, and hands the ledger over.
    fn prepare_commit(&mut self) -> Result<(), StoreError> {
        let base = self.draft.base();
        let has_nothing = !self.draft.state().exists && self.ledger.is_empty() && base.state.annex.is_none();
        if has_nothing || (!self.draft.needs_commit() && self.ledger == Ledger::of(base)) {
            return Ok(());
        }
        self.spread_floors()?;
        let catalog = self.draft.apply()?;
        let id = |number| catalog.ids.id(SegmentNo(number));
        let all_named = self.applied.values().fold(RoaringBitmap::new(), |all, named| all | named);
        let unknown: RoaringBitmap =
            all_named.iter().filter(|&number| catalog.taxonomy.get(id(number)).is_none()).collect();
        let ledger = Arc::make_mut(&mut self.ledger);
        for (path, named) in &self.applied {
            if let Some(Row { state: State::Applied { reading, .. }, .. }) = ledger.rows.get_mut(path) {
                let (effects, unknown) = (self.draft.effects(path), named & &unknown);
                reading.listeners_added = effects.added;
                reading.listeners_changed = effects.changed;
                reading.unknown_segments = unknown.len();
                reading.unknown_segment_ids =
                    unknown.iter().take(SAMPLES).map(|number| id(number).to_owned()).collect();
            }
        }
        ledger.is_lost = false;
        self.draft.set_annex(Annex::new(self.ledger.clone()));
        Ok(())
    }
}

//! What an operator can do about a delivery, a feed or a listener: withdraw, release, rebuild, drop and erase.

use std::collections::BTreeMap;

use super::Loader;
use super::arrival::{Arrival, Arrivals, named};
use super::config::Config;
use super::ledger::Relevance;
use super::load::{Load, Occasion};
use crate::formats::layout::Named;
use crate::model::{DeliveryState, Key, Report, shell_word};
use crate::store::{LedgerRow, Reading};

use DeliveryState::{Applied, Held, Withdrawn};

/// How many paths a refusal lists.
const LISTED: usize = 30;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Unknown(String),
    /// It cannot be done as things stand.
    #[error("{0}")]
    NotNow(String),
    /// The inbox or the disk failed.
    #[error("{0}")]
    Failed(String),
}

impl Loader {
    /// Takes a delivery back, as if it had never come. It stays out until its content changes or it is released.
    pub fn withdraw(&self, config: &Config, path: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let (mut load, together) = self.begin_with(config, path)?;
            if together.iter().any(|named| load.row(&named.order.path).is_some_and(|row| row.folded)) {
                let feed = &together[0].feed;
                let remedy =
                    format!("take it out of the inbox, and run: segmentd rebuild {} --force", shell_word(feed));
                return Err(Refusal::NotNow(format!("{path} is past history_days and final; {remedy}")));
            }
            for named in together {
                load.draft.set_withdrawn(&named.order, true);
                load.draft.state_mut().ledger.entry(named.order.path.clone()).and_modify(withdraw_row);
                load.handled.insert(named.order.path);
            }
            self.conclude(load)
        })
    }

    /// Applies a held or withdrawn delivery, in its own place in the order.
    pub fn release(&self, config: &Config, path: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let (mut load, together) = self.begin_with(config, path)?;
            let report = load.row(path.trim_end_matches('/')).and_then(LedgerRow::report);
            if let Some(report) = report.filter(|report| !matches!(report.state, Held | Withdrawn)) {
                let state = report.state.name();
                return Err(Refusal::NotNow(format!(
                    "{path} is {state}, and only a held or withdrawn delivery can be released"
                )));
            }
            let feed = together[0].feed.clone();
            let unstored: Vec<_> = together.into_iter().filter(|named| !load.restore(named)).collect();
            if !unstored.is_empty() {
                let arrivals = self.list(config)?;
                let is_there = |named: &Named| arrivals.of(&feed).iter().any(|arrival| arrival.named == *named);
                if let Some(gone) = unstored.iter().find(|named| !is_there(named)) {
                    return Err(Refusal::NotNow(format!("{} has left the inbox; put it back first", gone.order.path)));
                }
                let is_meant = |unit: &Vec<&Arrival>| unit.iter().any(|arrival| unstored.contains(&arrival.named));
                load.units(arrivals.of(&feed))
                    .into_iter()
                    .filter(is_meant)
                    .for_each(|unit| load.load_unit(&unit, Occasion::Release));
                if let Some(waiting) = load.waiting.first() {
                    return Err(Refusal::NotNow(format!("{} has to wait: {}", waiting.path, waiting.reason)));
                }
            }
            self.conclude(load)
        })
    }

    /// Loads a feed again from the inbox, and swaps when done. Withdrawals and opt-outs stay.
    pub fn rebuild(&self, config: &Config, feed: &str, force: bool) -> Result<Report, Refusal> {
        self.in_background(|| {
            let mut load = self.begin_feed(config, feed)?;
            let arrivals = self.list(config)?;
            load.rebuild(arrivals.of(feed), force)?;
            self.conclude(load)
        })
    }

    /// Withdraws every delivery of a feed, and deletes its data. A later delivery starts it afresh.
    pub fn drop_feed(&self, config: &Config, feed: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let mut load = self.begin_feed(config, feed)?;
            // Files that no ledger knows of would bring the feed straight back.
            let arrivals = Arrivals::list(&self.inboxes, config.settings.environment);
            load.draft.clear();
            for arrival in arrivals.of(feed) {
                if arrival.is_new(load.row(arrival.path())) {
                    load.touch(arrival).refused = Some(Reading { content: String::new(), report: arrival.report() });
                }
            }
            let state = load.draft.state_mut();
            state.exists = false;
            state.ledger.values_mut().for_each(withdraw_row);
            load.handled.extend(state.ledger.keys().cloned());
            self.conclude(load)
        })
    }

    /// Opts listeners out for good, without waiting for any load. It returns the version from which that holds.
    pub fn erase(&self, keys: &[Key]) -> Result<u64, Refusal> {
        self.store.erase(keys).map_err(|error| Refusal::Failed(error.to_string()))?;
        Ok(self.store.view().version())
    }

    /// Begins work on a delivery's feed, and returns it with the deliveries that go together with it.
    fn begin_with<'a>(&'a self, config: &'a Config, path: &str) -> Result<(Load<'a>, Vec<Named>), Refusal> {
        let environment = config.settings.environment;
        let unknown = || {
            Refusal::Unknown(format!("no delivery has been read from the path {path}; `segmentd status` lists them"))
        };
        let meant = named(path.trim_end_matches('/'), environment)
            .filter(|named| path.trim_end_matches('/') == named.order.path);
        let meant = meant.ok_or_else(unknown)?;
        let load = self.begin(config, &meant.feed, 1);
        if let Some(damage) = &load.draft.base().damage {
            return Err(Refusal::NotNow(format!("the feed is not served: {damage}")));
        }
        load.row(&meant.order.path).ok_or_else(unknown)?;
        if load.replaces_all(&meant.content).is_none() {
            return Ok((load, vec![meant]));
        }
        let all = load.draft.state().ledger.keys().filter_map(|path| named(path, environment));
        let together =
            all.filter(|other| other.content == meant.content && other.order.day == meant.order.day).collect();
        Ok((load, together))
    }

    fn begin_feed<'a>(&'a self, config: &'a Config, feed: &str) -> Result<Load<'a>, Refusal> {
        if !self.store.view().feeds.contains_key(feed) {
            return Err(Refusal::Unknown(format!("there is no feed {feed}; `segmentd status` lists them")));
        }
        Ok(self.begin(config, feed, 1))
    }

    fn list(&self, config: &Config) -> Result<Arrivals, Refusal> {
        let arrivals = Arrivals::list(&self.inboxes, config.settings.environment);
        if arrivals.any_away { Err(Refusal::Failed(arrivals.errors.join("; "))) } else { Ok(arrivals) }
    }

    fn conclude(&self, load: Load) -> Result<Report, Refusal> {
        let handled = load.handled.clone();
        let (mut report, committed) = load.finish();
        if !committed {
            return Err(Refusal::Failed(report.errors.join("; ")));
        }
        self.last_scan.lock().unsettled.retain(|delivery| !handled.contains(&delivery.path));
        report
            .deliveries
            .retain(|delivery| handled.contains(&delivery.path) || delivery.state == DeliveryState::Waiting);
        Ok(Report { version: self.store.view().version(), ..report })
    }
}

impl Load<'_> {
    /// Empties the draft and fills it from the inbox. On a refusal the draft must be dropped.
    pub(super) fn rebuild(&mut self, arrivals: &[Arrival], force: bool) -> Result<(), Refusal> {
        let (base, environment) = (self.draft.base().clone(), self.config.settings.environment);
        let relevance = Relevance::new(&base, environment, base.cutoff(self.draft.today()));
        let matters = |path: &str| named(path, environment).is_some_and(|named| relevance.matters(&named));
        let has_rows = |row: &LedgerRow| row.in_effect().is_some_and(|reading| reading.report.rows > 0);
        let needed: Vec<&String> =
            base.state.ledger.iter().filter(|(path, row)| has_rows(row) && matters(path)).map(|row| row.0).collect();
        let refuse = |lost: Vec<&String>, what: &str| {
            let listed: Vec<&str> = lost.iter().take(LISTED).map(|path| path.as_str()).collect();
            let more = if lost.len() > LISTED { format!(", and {} more", lost.len() - LISTED) } else { String::new() };
            let remedy =
                format!("Put them right, or do without them: segmentd rebuild {} --force", shell_word(base.name()));
            let refusal = format!("these deliveries still matter, and {what}: {}{more}. {remedy}", listed.join(", "));
            if force || lost.is_empty() { Ok(()) } else { Err(Refusal::NotNow(refusal)) }
        };
        if base.state_lost && !force {
            let why = "the feed's ledger is damaged, so withdrawn files would come back and missing ones go unnoticed";
            return Err(Refusal::NotNow(format!(
                "{why}. Check the inbox, and run: segmentd rebuild {} --force",
                shell_word(base.name())
            )));
        }
        let present: BTreeMap<&str, &Arrival> = arrivals.iter().map(|arrival| (arrival.path(), arrival)).collect();
        refuse(
            needed.iter().copied().filter(|path| !present.contains_key(path.as_str())).collect(),
            "have left the inbox",
        )?;

        let released = base.state.ledger.iter().filter(|(_, row)| row.released);
        self.released =
            released.filter_map(|(path, row)| Some((path.clone(), row.in_effect()?.content.clone()))).collect();
        self.draft.clear();
        self.draft.state_mut().ledger.retain(|_, row| {
            // What was refused since a withdrawal may have been too late, and is not now.
            if row.refused.take_if(|reading| reading.report.state != Withdrawn).is_some() {
                row.seen.clear();
            }
            row.is_withdrawn()
        });
        self.take_places().map_err(|error| Refusal::Failed(error.to_string()))?;
        self.units(arrivals).iter().for_each(|unit| self.load_unit(unit, Occasion::Scan));
        if !self.errors.is_empty() {
            return Err(Refusal::Failed(self.errors.join("; ")));
        }
        let is_lost = |path: &&String| !self.row(path).is_some_and(has_rows);
        refuse(needed.into_iter().filter(is_lost).collect(), "can no longer be applied as they are")
    }

    /// Puts a withdrawn delivery back from the runs that the store has kept. It returns whether nothing is left to do.
    fn restore(&mut self, named: &Named) -> bool {
        let path = &named.order.path;
        let Some(row) = self.row(path).filter(|row| row.refused.is_none()) else { return false };
        if row.in_effect().is_some() {
            return true;
        }
        if self.is_too_late(named) || !self.draft.set_withdrawn(&named.order, false) {
            return false;
        }
        if let Some(reading) = self.draft.state_mut().ledger.get_mut(path).and_then(|row| row.applied.as_mut()) {
            (reading.report.state, reading.report.reason) = (Applied, String::new());
        }
        self.handled.insert(path.clone());
        true
    }
}

fn withdraw_row(row: &mut LedgerRow) {
    // Rejected content can never be released, so it must not stand in the way of the earlier content that can.
    if row.applied.is_some() {
        row.refused.take_if(|reading| reading.report.state == DeliveryState::Rejected);
    }
    row.folded = false;
    for Reading { report, .. } in row.applied.iter_mut().chain(&mut row.refused) {
        report.state = Withdrawn;
        report.reason =
            format!("an operator took it back. To apply it again, run: segmentd release {}", shell_word(&report.path));
    }
}

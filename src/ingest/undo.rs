//! What an operator can do about a delivery or a feed: withdraw, release, rebuild and drop.

use super::arrival::{Arrival, Arrivals};
use super::config::Config;
use super::decide::Occasion;
use super::load::Load;
use super::loader::Loader;
use super::rebuild::Refusal;
use super::row::{Aside, Reading, Row, State};
use crate::formats::layout::{Content, Named, named};
use crate::model::{DeliveryState, IdType, Report, is_events_feed, shell_word};

impl Loader {
    /// Takes a delivery back, as if it had never come. It stays out until its content changes or it is released.
    pub fn withdraw(&self, config: &Config, path: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let (mut load, unit) = self.begin_with(config, path)?;
            if unit.iter().any(|named| load.row(&named.order.path).is_some_and(|row| row.state.is_final())) {
                let feed = shell_word(load.feed());
                let remedy = format!("take it out of the inbox, and run: segmentd rebuild {feed} --force");
                return Err(Refusal::NotNow(format!("{path} is past history_days and final; {remedy}")));
            }
            for named in unit {
                load.draft.set_withdrawn(&named.order, true);
                load.change_row(&named.order.path, State::withdrawn);
            }
            self.conclude(load)
        })
    }

    /// Applies a held or withdrawn delivery, in its own place in the order. One that is applied stays so, which makes
    /// the call safe to repeat.
    pub fn release(&self, config: &Config, path: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let (mut load, unit) = self.begin_with(config, path)?;
            let path = path.trim_end_matches('/');
            let outcome = load.row(path).map(Row::outcome).unwrap_or_default();
            if outcome == DeliveryState::Applied {
                self.store().finish_last_commit().map_err(|error| Refusal::Failed(error.to_string()))?;
                let deliveries = Vec::from_iter(load.row(path).map(Row::report));
                return Ok(Report { deliveries, version: self.store().version(), errors: vec![] });
            }
            if !matches!(outcome, DeliveryState::Held | DeliveryState::Withdrawn) {
                let why =
                    format!("{path} is {}, and only a held or withdrawn delivery can be released", outcome.name());
                return Err(Refusal::NotNow(why));
            }
            let mut unstored = vec![];
            for named in unit {
                if !load.restore(&named) {
                    unstored.push(named);
                }
            }
            if !unstored.is_empty() {
                let arrivals = self.list(config, load.feed())?;
                load.read_released(arrivals.of(&unstored[0].feed), &unstored)?;
            }
            self.conclude(load)
        })
    }

    /// Loads a feed again from the inbox, and swaps when done. Withdrawals and opt-outs stay.
    pub fn rebuild(&self, config: &Config, feed: &str, force: bool) -> Result<Report, Refusal> {
        self.in_background(|| {
            let mut load = self.begin_feed(config, feed)?;
            if self.inboxes().is_empty() {
                return Err(Refusal::NotNow("the server has no inbox to rebuild from; start it with --inbox".into()));
            }
            let arrivals = self.list(config, feed)?;
            load.is_listing_whole = arrivals.gaps_of(feed, config.settings.environment).is_empty();
            load.rebuild(arrivals.of(feed), force)?;
            self.conclude_anew(load)
        })
    }

    /// Withdraws every delivery of a feed, and deletes its data. A later delivery starts it afresh.
    pub fn drop_feed(&self, config: &Config, feed: &str) -> Result<Report, Refusal> {
        self.in_background(|| {
            let mut load = self.begin_feed(config, feed)?;
            load.clear();
            load.draft.remove();
            // Files that no ledger knows of would bring the feed straight back.
            for arrival in Arrivals::list(self.inboxes(), config.settings.environment).of(feed) {
                let row = load.row(arrival.path());
                if arrival.is_new(row) {
                    let state = row.map(|row| row.state.clone()).unwrap_or_default();
                    load.set_row(arrival, state.with_aside(Aside::Withdrawn(Reading::default())));
                }
            }
            for path in Vec::from_iter(load.ledger.rows.keys().cloned()) {
                load.change_row(&path, State::withdrawn);
            }
            self.conclude_anew(load)
        })
    }

    /// Withdraws every delivery of one id type, and deletes its data. A later delivery brings the type back.
    pub fn drop_id_type(&self, config: &Config, feed: &str, id_type: &IdType) -> Result<Report, Refusal> {
        self.in_background(|| {
            let mut load = self.begin_feed(config, feed)?;
            refuse_damaged(&load)?;
            let is_of_type = |row: &&Row| {
                matches!(&row.named.content, Content::Listeners(_, named) if load.settings.id_type(named) == id_type)
            };
            let paths = Vec::from_iter(load.ledger.rows().filter(is_of_type).map(|row| row.path().to_owned()));
            let had = load.draft.state().id_types();
            if paths.is_empty() && !had.contains(id_type) && !load.ledger.retired.contains_key(id_type) {
                let had = Vec::from_iter(had.into_iter().map(IdType::name)).join(", ");
                return Err(Refusal::Unknown(format!("{feed} has no id type {id_type}; it has had: {had}")));
            }
            load.draft.remove_id_type(id_type);
            for path in paths {
                load.change_row(&path, State::withdrawn);
            }
            // A day's folder has several types, so it cannot be withdrawn for one.
            let days = load.ledger.rows().filter(|row| row.named.content.is_folder()).map(|row| row.named.order.day);
            if let Some(last) = days.max() {
                load.ledger_mut().retired.insert(id_type.clone(), last);
            }
            self.conclude(load)
        })
    }

    /// Begins work on a delivery's feed, and returns it with the delivery's unit.
    fn begin_with<'a>(&'a self, config: &'a Config, path: &str) -> Result<(Load<'a>, Vec<Named>), Refusal> {
        let unknown = || {
            Refusal::Unknown(format!("no delivery has been read from the path {path}; `segmentd status` lists them"))
        };
        let path = path.trim_end_matches('/');
        let meant = named(path, config.settings.environment).filter(|named| named.order.path == path);
        let meant = meant.ok_or_else(unknown)?;
        let load = self.begin(config, &meant.feed, 1);
        refuse_damaged(&load)?;
        load.row(path).ok_or_else(unknown)?;
        if load.replaces_all(&meant.content).is_none() {
            return Ok((load, vec![meant]));
        }
        let is_of_its_day = |other: &&Named| other.content == meant.content && other.order.day == meant.order.day;
        let unit = load.ledger.rows().map(|row| &row.named).filter(is_of_its_day).cloned().collect();
        Ok((load, unit))
    }

    fn begin_feed<'a>(&'a self, config: &'a Config, feed: &str) -> Result<Load<'a>, Refusal> {
        if is_events_feed(feed) {
            return Err(Refusal::NotNow(format!(
                "{feed} has no deliveries, only writes; it can only be dropped whole"
            )));
        }
        if !self.store().view().feeds.contains_key(feed) {
            return Err(Refusal::Unknown(format!("there is no feed {feed}; `segmentd status` lists them")));
        }
        Ok(self.begin(config, feed, 1))
    }

    /// It fails if an inbox that can have deliveries of the feed is away.
    fn list(&self, config: &Config, feed: &str) -> Result<Arrivals, Refusal> {
        let arrivals = Arrivals::list(self.inboxes(), config.settings.environment);
        let gaps = arrivals.gaps_of(feed, config.settings.environment);
        let away = Vec::from_iter(gaps.iter().filter(|gap| gap.is_away).map(|gap| gap.error.as_str()));
        if away.is_empty() { Ok(arrivals) } else { Err(Refusal::Failed(away.join("; "))) }
    }

    /// Like `conclude`, for a feed that was rebuilt or dropped. The last scan's errors about it no longer hold.
    fn conclude_anew(&self, load: Load) -> Result<Report, Refusal> {
        let feed = load.feed().to_owned();
        let report = self.conclude(load)?;
        self.forget_errors(&feed);
        Ok(report)
    }

    /// Commits a command's changes, and reports the deliveries that it handled or left waiting.
    fn conclude(&self, load: Load) -> Result<Report, Refusal> {
        let handled = load.handled.clone();
        let (mut report, committed) = load.finish();
        if !committed {
            return Err(Refusal::Failed(report.errors.join("; ")));
        }
        self.forget_unsettled(&handled);
        report
            .deliveries
            .retain(|delivery| handled.contains(&delivery.path) || delivery.state == DeliveryState::Waiting);
        Ok(Report { version: self.store().version(), ..report })
    }
}

fn refuse_damaged(load: &Load) -> Result<(), Refusal> {
    load.damage().map_or(Ok(()), |damage| Err(Refusal::NotNow(format!("the feed is not served: {damage}"))))
}

impl Load<'_> {
    /// Puts a withdrawn delivery back from the runs that the store has kept. It returns whether nothing is left to do.
    fn restore(&mut self, named: &Named) -> bool {
        let path = &named.order.path;
        let Some(row) = self.row(path).filter(|row| row.state.aside().is_none()) else { return false };
        if row.is_in_effect() {
            return true;
        }
        if self.is_too_late(named) || !self.draft.set_withdrawn(&named.order, false) {
            return false;
        }
        self.change_row(path, State::restored);
        true
    }

    /// Reads released deliveries that the store has no runs of.
    fn read_released(&mut self, arrivals: &[Arrival], released: &[Named]) -> Result<(), Refusal> {
        if let Some(gone) = released.iter().find(|named| arrivals.iter().all(|arrival| arrival.named != **named)) {
            return Err(Refusal::NotNow(format!("{} has left the inbox; put it back first", gone.order.path)));
        }
        for unit in self.units(arrivals) {
            if unit.iter().any(|arrival| released.contains(&arrival.named)) {
                self.load_unit(&unit, Occasion::Release);
            }
        }
        match self.waiting.first() {
            Some(waiting) => Err(Refusal::NotNow(format!("{} has to wait: {}", waiting.path, waiting.reason))),
            None => Ok(()),
        }
    }
}

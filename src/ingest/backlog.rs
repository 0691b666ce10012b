//! Loads all of a feed's arrivals in order. A backlog costs little more than steady use: files that cannot matter are
//! not read, and old ones are folded as it goes.

use std::collections::{BTreeMap, BTreeSet};

use super::arrival::Arrival;
use super::decide::Occasion;
use super::load::{Load, policy};
use super::relevance::Relevance;
use super::row::{ARCHIVED, Row, State};
use crate::formats::layout::Content;
use crate::model::{Day, DeliveryState, IdType, shell_word};
use crate::settings::Full;

/// Up to this many files that cannot matter are read all the same, so that the report on a sample or a misdated file
/// says what is in it.
const EXPIRED_READ: usize = 8;
/// No run is dated before this day.
const FOLD_NOTHING: Day = Day(0);

impl Load<'_> {
    /// Loads the taxonomies and then the listeners. `occasion` says why each unit is looked at, or gives `None` to
    /// leave it alone.
    pub fn load_all(&mut self, arrivals: &[Arrival], occasion: impl Fn(&Load, &[&Arrival]) -> Option<Occasion>) {
        // Days count back from the newest file if that is before today, so a clock that is ahead loses nothing.
        let today = self.draft.today();
        let dated = arrivals
            .iter()
            .filter(|arrival| arrival.too_early(today).is_none() && arrival.named.content.has_listeners());
        let newest = dated.map(|arrival| arrival.order().day).max().unwrap_or_default().min(today);
        let passed_over = self.pass_over(arrivals, newest);
        self.recall_id_types();
        // Listeners are judged against the taxonomy, so all of that comes first.
        let (units, taxonomies): (Vec<_>, Vec<_>) =
            self.units(arrivals).into_iter().partition(|unit| unit[0].named.content.has_listeners());
        for unit in taxonomies {
            if let Some(occasion) = occasion(self, &unit) {
                self.load_unit(&unit, occasion);
            }
        }

        let policy = policy(self.config, self.feed());
        // A file in a folder that could not be listed must not have become too late by the time it is seen.
        let mut fold_before = if self.is_listing_whole { newest.minus(policy.history_days) } else { FOLD_NOTHING };
        let (mut last_day, mut last_handled) = (Day::default(), 0);
        for unit in units {
            let day = unit[0].order().day;
            if day > last_day && self.handled.len() > last_handled {
                let has_worked = self.fold(|draft| draft.fold_backlog(fold_before.min(day)));
                if !has_worked {
                    fold_before = FOLD_NOTHING;
                }
                last_handled = self.handled.len();
            }
            last_day = day;
            let waiting_before = self.waiting.len();
            if !unit.iter().any(|arrival| passed_over.contains(arrival.path()))
                && let Some(occasion) = occasion(self, &unit)
            {
                self.load_unit(&unit, occasion);
            }
            // A file that waits, or is archived, would become too late if a later one were folded.
            let has_to_wait =
                self.waiting.len() > waiting_before || unit.iter().any(|arrival| self.is_archived(arrival));
            if policy.order_matters && has_to_wait {
                fold_before = fold_before.min(day);
            }
        }
        self.pass_over_archived(arrivals, newest);
    }

    /// Whether it has never been applied, and is held because its bytes are in archive storage.
    fn is_archived(&self, arrival: &Arrival) -> bool {
        self.row(arrival.path())
            .is_some_and(|row| row.state.refused_by() == Some(ARCHIVED) && row.state.once_applied().is_none())
    }

    /// Records as expired the archived files that cannot matter, so that nobody is asked to restore them.
    fn pass_over_archived(&mut self, arrivals: &[Arrival], newest: Day) {
        let archived = Vec::from_iter(arrivals.iter().filter(|arrival| self.is_archived(arrival)));
        if archived.is_empty() {
            return;
        }
        let relevance = self.relevance_with(arrivals, newest);
        for arrival in archived.into_iter().filter(|arrival| relevance.matters(&arrival.named) == Some(false)) {
            self.remember_id_type_of(arrival);
            self.set_row(arrival, State::Expired);
        }
    }

    /// Has the feed remember the id type of each final delivery in its ledger. A state that release 0.1.0 wrote lacks
    /// the types whose data has expired.
    fn recall_id_types(&mut self) {
        let ledger = self.ledger.clone();
        for row in ledger.rows().filter(|row| row.state.is_final() && row.has_listeners()) {
            if let Content::Listeners(_, named) = &row.named.content
                && !self.draft.state().stored_id_types().any(|had| had == named || had == self.settings.id_type(named))
            {
                self.draft.remember_id_type(self.settings.id_type(named));
            }
        }
    }

    /// Has the feed remember the id type of a file that is passed over, as it would if the file had been read and had
    /// expired.
    fn remember_id_type_of(&mut self, arrival: &Arrival) {
        if let Some(named) = id_type_of(arrival)
            && (named.is_well_known() || self.settings.id_types.contains_key(named))
        {
            self.draft.remember_id_type(self.settings.id_type(named));
        }
    }

    /// Records as expired the new arrivals that cannot matter, and returns the paths of all that are not to be read.
    fn pass_over<'b>(&mut self, arrivals: &'b [Arrival], newest: Day) -> BTreeSet<&'b str> {
        let is_expired =
            |load: &Load, arrival: &Arrival| load.row(arrival.path()).map(Row::outcome) == Some(DeliveryState::Expired);
        let is_unread = |arrival: &&Arrival| self.row(arrival.path()).is_none() || is_expired(self, arrival);
        let (known, new): (Vec<_>, Vec<_>) =
            arrivals.iter().filter(is_unread).partition(|arrival| is_expired(self, arrival));
        if known.is_empty() && new.len() <= EXPIRED_READ {
            return BTreeSet::new();
        }
        let relevance = self.relevance_with(arrivals, newest);
        let cannot_matter = |arrival: &&Arrival| relevance.matters(&arrival.named) == Some(false);

        let (mut passed_over, wanted_again): (Vec<_>, Vec<_>) = known.into_iter().partition(cannot_matter);
        let too_late = Vec::from_iter(wanted_again.into_iter().filter(|arrival| self.is_too_late(&arrival.named)));
        if let Some(last) = too_late.last() {
            let (path, feed) = (last.path(), shell_word(self.feed()).into_owned());
            self.fail(format!(
                "{path} was passed over as expired. It matters now, but a later file is final; run: segmentd rebuild {feed}"
            ));
        }
        passed_over.extend(too_late);

        let new =
            Vec::from_iter(new.into_iter().filter(cannot_matter).filter(|arrival| !self.is_too_late(&arrival.named)));
        if new.len() > EXPIRED_READ {
            let samples = self.samples_of_ended_types(arrivals, &new);
            for arrival in new {
                match id_type_of(arrival).and_then(|id_type| samples.get(id_type)) {
                    Some(sample) if sample.path() == arrival.path() => continue,
                    Some(_) => {}
                    None => self.remember_id_type_of(arrival),
                }
                self.set_row(arrival, State::Expired);
                passed_over.push(arrival);
            }
        }
        passed_over.into_iter().map(Arrival::path).collect()
    }

    /// Exclusions hold for every id type that a feed has had. So of each type that has only `expired` files, the largest
    /// is read all the same, to see whether it has listeners.
    fn samples_of_ended_types<'b>(
        &self,
        arrivals: &'b [Arrival],
        expired: &[&'b Arrival],
    ) -> BTreeMap<&'b IdType, &'b Arrival> {
        let mut by_size = expired.to_vec();
        by_size.sort_by_key(|arrival| arrival.bytes());
        let mut samples =
            BTreeMap::from_iter(by_size.into_iter().filter_map(|arrival| Some((id_type_of(arrival)?, arrival))));
        let paths: BTreeSet<&str> = expired.iter().map(|arrival| arrival.path()).collect();
        for id_type in arrivals.iter().filter(|arrival| !paths.contains(arrival.path())).filter_map(id_type_of) {
            samples.remove(id_type);
        }
        samples
    }

    fn relevance_with(&self, arrivals: &[Arrival], newest: Day) -> Relevance {
        let (arrived, ttl_days) = (|| arrivals.iter().map(|arrival| &arrival.named), self.settings.ttl_days);
        let relevance = Relevance::new(arrived().chain(self.in_effect()), ttl_days, newest.minus(ttl_days));
        if self.settings.full == Full::ReplaceAll { relevance.with_day_before(arrived()) } else { relevance }
    }
}

fn id_type_of(arrival: &Arrival) -> Option<&IdType> {
    arrival.named.content.id_type()
}

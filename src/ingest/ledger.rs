//! Which of a feed's past deliveries still matter, and which ledger rows may go.

use std::collections::{BTreeMap, BTreeSet};

use super::arrival::{Arrival, named};
use super::load::Load;
use crate::formats::layout::{Content, Named, Rows};
use crate::model::{Day, DeliveryState, Environment, IdType};
use crate::store::{Feed, History, Taxonomy};

/// Tells whether an answer can still depend on a delivery.
pub(super) struct Relevance<'a> {
    feed: &'a Feed,
    cutoff: Day,
    /// An incremental row redates segments that came earlier, so for these types older days matter too.
    carried_from: BTreeMap<IdType, Day>,
}

impl<'a> Relevance<'a> {
    /// What is dated before `cutoff` counts as expired.
    pub fn new(feed: &'a Feed, environment: Environment, cutoff: Day) -> Relevance<'a> {
        let in_effect = feed.state.ledger.iter().filter(|(_, row)| row.in_effect().is_some());
        let incremental = in_effect.filter_map(|(path, _)| match named(path, environment)? {
            Named { content: Content::Listeners(Rows::Incremental, id_type), order, .. } => Some((order.day, id_type)),
            _ => None,
        });
        let mut carried_from = BTreeMap::new();
        for (day, id_type) in incremental.collect::<BTreeSet<_>>().into_iter().rev() {
            let from = carried_from.entry(id_type).or_insert(cutoff);
            if day >= *from {
                *from = day.minus(feed.state.ttl_days).min(*from);
            }
        }
        Relevance { feed, cutoff, carried_from }
    }

    pub fn matters(&self, named: &Named) -> bool {
        let day = named.order.day;
        match &named.content {
            Content::Listeners(_, id_type) => day >= *self.carried_from.get(id_type).unwrap_or(&self.cutoff),
            // A day's folder may have pings of the day after.
            Content::Pings => day.plus(1) >= self.cutoff,
            _ => self.feed.damage.is_some() || self.feed.catalog.taxonomy.draws_on(&named.order),
        }
    }
}

impl Load<'_> {
    /// Tidies the rows of files that have left the inbox, and on a daily fold forgets those that nothing depends on.
    /// It returns the days on which a refused file has left.
    pub fn forget_departed(&mut self, arrivals: &[Arrival], is_daily: bool) -> BTreeSet<Day> {
        let (base, environment) = (self.draft.base().clone(), self.config.settings.environment);
        let present: BTreeSet<&str> = arrivals.iter().map(Arrival::path).collect();
        let stored = is_daily.then(|| self.still_stored(&base)).flatten();
        let mut days = BTreeSet::new();
        let departed = base.state.ledger.iter().filter(|(path, _)| !present.contains(path.as_str()));
        for (path, row) in departed.filter(|(_, row)| is_daily || row.refused.is_some()) {
            let Some(named) = named(path, environment) else { continue };
            let has_run = base
                .state
                .histories()
                .any(|history| history.runs.binary_search_by(|run| run.order.cmp(&named.order)).is_ok());
            let never_expires = matches!(named.content, Content::TritonTaxonomy | Content::LiveRampTaxonomy);
            let is_stored = stored
                .as_ref()
                .is_none_or(|(relevance, folded)| relevance.matters(&named) || folded.draws_on(&named.order));
            let is_kept = has_run || is_stored || (row.is_withdrawn() && never_expires);
            let is_refused =
                row.refused.as_ref().is_some_and(|reading| reading.report.state != DeliveryState::Withdrawn);
            if is_refused {
                days.insert(named.order.day);
            }
            if !is_kept || (is_refused && row.applied.is_none()) {
                self.draft.state_mut().ledger.remove(path);
            } else if is_refused && let Some(row) = self.draft.state_mut().ledger.get_mut(path) {
                (row.refused, row.seen) = (None, vec![]);
            }
        }
        days
    }

    /// What the checkpoints may still hold. A wrong clock, a mistyped `ttl_days` or a delivery that is later withdrawn
    /// can hide that for a while, and `rebuild` must still know of it afterwards.
    fn still_stored<'a>(&self, feed: &'a Feed) -> Option<(Relevance<'a>, Taxonomy)> {
        let oldest = |history: &History| {
            let listed = history.checkpoint.iter().filter_map(|table| table.days.keys().next().copied());
            listed.chain(history.folded_through.iter().map(|last| feed.cutoff(last.day))).min()
        };
        let cutoff = feed.state.datasets.values().filter_map(oldest).fold(feed.cutoff(self.draft.today()), Day::min);
        let folded =
            feed.state.taxonomy.checkpoint.as_ref().map(|file| self.draft.folder().read_json(file)).transpose().ok()?;
        Some((Relevance::new(feed, self.config.settings.environment, cutoff), folded.unwrap_or_default()))
    }
}

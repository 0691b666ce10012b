//! Every delivery that the ledgers or the last scan know of, and the part of them that is listed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{MAX_LISTED, Search, cap};
use crate::formats::layout::Content;
use crate::ingest::named;
use crate::model::{Day, Delivery, DeliveryState, Environment};
use crate::store::{Feed, LedgerRow};
use DeliveryState::{Applied, Held, Rejected, Unrecognized, Waiting, Withdrawn};

const URGENCY: [DeliveryState; 6] = [Held, Rejected, Unrecognized, Waiting, Withdrawn, Applied];
/// A GroundTruth day counts visits for each segment, of which there may be very many.
const MAX_VISITS: usize = 100;

/// The days that the paths in one feed's ledger name.
#[derive(Default)]
pub(super) struct Dates {
    /// In the ledger's order.
    rows: Vec<Day>,
    /// The days of its listener deliveries that are in effect. A taxonomy makes no feed fresh.
    pub delivered: BTreeSet<Day>,
}

pub(super) struct Deliveries<'a>(Vec<(Day, &'a Delivery)>);

impl Dates {
    pub fn of(feed: &Feed, environment: Environment) -> Dates {
        let mut dates = Dates::default();
        for (path, row) in &feed.state.ledger {
            let named = named(path, environment);
            dates.rows.push(named.as_ref().map(|named| named.order.day).unwrap_or_default());
            let of_listeners = named.filter(|named| matches!(named.content, Content::Listeners(..) | Content::Pings));
            dates.delivered.extend(row.in_effect().and(of_listeners).map(|named| named.order.day));
        }
        dates
    }
}

impl<'a> Deliveries<'a> {
    /// What the last scan left unsettled is newer than a ledger's row of the same path.
    pub fn new(feeds: &[(&'a Feed, Arc<Dates>)], unsettled: &'a [Delivery]) -> Deliveries<'a> {
        let overridden: BTreeSet<&str> = unsettled.iter().map(|delivery| delivery.path.as_str()).collect();
        let rows = feeds.iter().flat_map(|(feed, dates)| dates.rows.iter().zip(feed.state.ledger.values()));
        let settled = rows.filter_map(|(day, row)| Some((*day, LedgerRow::report(row)?)));
        let settled = settled.filter(|(_, delivery)| !overridden.contains(delivery.path.as_str()));
        Deliveries(settled.chain(unsettled.iter().map(|delivery| (Day::default(), delivery))).collect())
    }

    pub fn counts(&self) -> BTreeMap<DeliveryState, u64> {
        let count = |state| self.0.iter().filter(|(_, delivery)| delivery.state == state).count() as u64;
        DeliveryState::ALL.into_iter().map(|state| (state, count(state))).collect()
    }

    /// Those that match, the most urgent state first and then the newest, with how many were left out.
    pub fn list(mut self, search: &Search) -> (Vec<Delivery>, usize) {
        self.0.retain(|(_, delivery)| search.finds(&[&delivery.path, &delivery.feed, delivery.state.name()]));
        self.0.sort_by_key(|(day, _)| Reverse(*day));
        let (mut listed, mut omitted) = (vec![], 0);
        for state in URGENCY {
            let mut found: Vec<_> = self.0.iter().filter(|(_, delivery)| delivery.state == state).collect();
            omitted += cap(&mut found, MAX_LISTED);
            listed.extend(found.into_iter().map(|(_, delivery)| shortened(delivery)));
        }
        (listed, omitted)
    }
}

fn shortened(delivery: &Delivery) -> Delivery {
    let mut delivery = delivery.clone();
    let mut visits: Vec<_> = std::mem::take(&mut delivery.visits).into_iter().collect();
    visits.sort_by_key(|(_, count)| Reverse(*count));
    if cap(&mut visits, MAX_VISITS) > 0 {
        delivery.notes.push(format!("visits are listed only for the {MAX_VISITS} segments with the most"));
    }
    Delivery { visits: visits.into_iter().collect(), ..delivery }
}

//! Every delivery that the ledgers or the last scan know of, and the part of them that is listed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::search::{MAX_LISTED, Search, cap};
use crate::ingest::{Ledger, Row};
use crate::model::{Day, Delivery, DeliveryState};
use DeliveryState::{Applied, Expired, Held, Rejected, Unrecognized, Waiting, Withdrawn};

const URGENCY: [DeliveryState; 7] = [Held, Rejected, Unrecognized, Waiting, Withdrawn, Applied, Expired];
/// A GroundTruth day counts visits for each segment, of which there may be very many.
const MAX_VISITS: usize = 100;

pub(super) struct Deliveries<'a>(Vec<Known<'a>>);

enum Known<'a> {
    Settled(&'a Row),
    Unsettled(&'a Delivery),
}

impl<'a> Deliveries<'a> {
    /// What the last scan left unsettled is newer than a ledger's row of the same path.
    pub fn new(ledgers: &'a [Arc<Ledger>], unsettled: &'a [Delivery]) -> Deliveries<'a> {
        let overridden: BTreeSet<&str> = unsettled.iter().map(|delivery| delivery.path.as_str()).collect();
        let settled = ledgers.iter().flat_map(|ledger| ledger.rows()).filter(|row| !overridden.contains(row.path()));
        Deliveries(settled.map(Known::Settled).chain(unsettled.iter().map(Known::Unsettled)).collect())
    }

    pub fn counts(&self) -> BTreeMap<DeliveryState, u64> {
        let count = |state| self.0.iter().filter(|known| known.state() == state).count() as u64;
        // The commands of 0.1.0 cannot read a status that names the state EXPIRED.
        let counts = DeliveryState::ALL.into_iter().map(|state| (state, count(state)));
        counts.filter(|counted| *counted != (Expired, 0)).collect()
    }

    /// The deliveries that wait, or that someone has to act on.
    pub fn unapplied(&self) -> impl Iterator<Item = Delivery> {
        self.0.iter().filter(|known| known.state().is_problem() || known.state() == Waiting).map(Known::shortened)
    }

    /// The deliveries that the search finds, with how many were left out. The most urgent state comes first. Within a
    /// state, those that an operator has released and can still withdraw come first, and then the newest.
    pub fn list(mut self, search: &Search) -> (Vec<Delivery>, usize) {
        self.0.retain(|known| search.finds(&known.words()));
        self.0.sort_by_key(|known| Reverse((matches!(known, Known::Settled(row) if row.is_released()), known.day())));
        let (mut listed, mut omitted) = (vec![], 0);
        for state in URGENCY {
            let mut found: Vec<_> = self.0.iter().filter(|known| known.state() == state).collect();
            omitted += cap(&mut found, MAX_LISTED);
            listed.extend(found.into_iter().map(Known::shortened));
        }
        (listed, omitted)
    }
}

impl Known<'_> {
    fn state(&self) -> DeliveryState {
        match self {
            Known::Settled(row) => row.outcome(),
            Known::Unsettled(delivery) => delivery.state,
        }
    }

    fn day(&self) -> Day {
        if let Known::Settled(row) = self { row.named.order.day } else { Day::default() }
    }

    /// The fields that a search looks in.
    fn words(&self) -> [&str; 3] {
        match self {
            Known::Settled(row) => [row.path(), &row.named.feed, self.state().name()],
            Known::Unsettled(delivery) => [&delivery.path, &delivery.feed, self.state().name()],
        }
    }

    /// Its report, with the visits of at most [`MAX_VISITS`] segments.
    fn shortened(&self) -> Delivery {
        let mut delivery = match self {
            Known::Settled(row) => row.report(),
            Known::Unsettled(delivery) => (*delivery).clone(),
        };
        let mut visits: Vec<_> = std::mem::take(&mut delivery.visits).into_iter().collect();
        visits.sort_by_key(|(_, count)| Reverse(*count));
        let omitted = cap(&mut visits, MAX_VISITS);
        if omitted > 0 {
            delivery.notes.push(format!("visits are listed only for the {MAX_VISITS} segments with the most"));
        }
        Delivery { visits: visits.into_iter().collect(), ..delivery }
    }
}

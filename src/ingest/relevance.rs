//! Tells whether an answer can still depend on a delivery of listeners.

use std::collections::{BTreeMap, BTreeSet};

use crate::formats::layout::{Content, Named, Rows};
use crate::model::{Day, IdType};

pub(super) struct Relevance {
    cutoff: Day,
    /// For each id type, the first day that matters, where that may be before `cutoff`. An incremental row redates the
    /// segments that came earlier, so the files that brought those matter too.
    carried_from: BTreeMap<IdType, Day>,
    /// The first day of a team's own files that matters.
    own_from: Day,
}

impl Relevance {
    /// `deliveries` are those that count. What is dated before `cutoff` is expired.
    pub fn new<'a>(deliveries: impl Iterator<Item = &'a Named>, ttl_days: u16, cutoff: Day) -> Relevance {
        let mut carried_from = BTreeMap::new();
        for (day, id_type) in days_of(deliveries, Rows::Incremental).into_iter().rev() {
            let from = carried_from.entry(id_type.clone()).or_insert(cutoff);
            if day >= *from {
                *from = day.minus(ttl_days).min(*from);
            }
        }
        Relevance { cutoff, carried_from, own_from: cutoff }
    }

    /// Makes one more day matter for each id type: its last day of full files before those that matter already. A day
    /// that replaces all is held if it drops most listeners, and that is counted against the day before.
    pub fn with_day_before<'a>(mut self, deliveries: impl Iterator<Item = &'a Named> + Clone) -> Relevance {
        let own_days = deliveries.clone().filter(|named| named.content == Content::Own).map(|named| named.order.day);
        self.own_from = own_days.filter(|day| *day < self.cutoff).max().unwrap_or(self.cutoff);
        let earlier =
            days_of(deliveries, Rows::Full).into_iter().filter(|(day, id_type)| *day < self.first_day(id_type));
        let last_days: BTreeMap<_, _> = earlier.map(|(day, id_type)| (id_type.clone(), day)).collect();
        self.carried_from.extend(last_days);
        self
    }

    /// Whether an answer can depend on the delivery. It is `None` for a taxonomy, which does not expire.
    pub fn matters(&self, named: &Named) -> Option<bool> {
        let day = named.order.day;
        match &named.content {
            Content::Listeners(_, id_type) => Some(day >= self.first_day(id_type)),
            // A day's folder may have pings of the day after.
            Content::Pings => Some(day.plus(1) >= self.cutoff),
            Content::Own => Some(day >= self.own_from),
            Content::TritonTaxonomy | Content::LiveRampTaxonomy | Content::OwnTaxonomy => None,
        }
    }

    /// The first day whose listener files of this type matter.
    fn first_day(&self, id_type: &IdType) -> Day {
        *self.carried_from.get(id_type).unwrap_or(&self.cutoff)
    }
}

fn days_of<'a>(deliveries: impl Iterator<Item = &'a Named>, wanted: Rows) -> BTreeSet<(Day, &'a IdType)> {
    let day = |named: &'a Named| match &named.content {
        Content::Listeners(rows, id_type) if *rows == wanted => Some((named.order.day, id_type)),
        _ => None,
    };
    deliveries.filter_map(day).collect()
}

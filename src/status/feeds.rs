//! How fresh and how large a feed is, and when its listeners expire. Nothing here reads a table, but for a sample of
//! an events feed.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ingest::Ledger;
use crate::model::{Day, IdType, Partner, Second};
use crate::query::serves_id;
use crate::settings::FeedSettings;
use crate::store::{Census, Dataset, EventsFeed, Feed};

const EXPIRY_DAYS: u16 = 35;
/// The gap that is assumed until a feed has delivered on two days.
const FIRST_GAP_DAYS: u16 = 3;

#[derive(Debug, Serialize, Deserialize)]
pub struct FeedStatus {
    pub name: String,
    pub state: Freshness,
    /// The date in the path of its newest listener delivery that is in effect.
    pub newest_delivery: Option<Day>,
    pub age_days: Option<u16>,
    pub stale_after_days: u16,
    pub ttl_days: u16,
    pub served_through: Option<Day>,
    /// Unexpired ids. Those who opted out count until their entries are off the disk.
    pub listeners: u64,
    pub listeners_by_id_type: BTreeMap<String, u64>,
    /// Each id type that it has had, until that is retired.
    #[serde(default)]
    pub id_types: Vec<IdTypeStatus>,
    /// It has listeners, and serves none because it needs a taxonomy for that.
    #[serde(default)]
    pub lacks_taxonomy: bool,
    /// Distinct segment ids that its deliveries have named.
    pub segments: usize,
    pub table_bytes: u64,
    pub live_bytes: u64,
    pub damage: Option<String>,
    pub notice: Option<String>,
    /// Only an events feed has this.
    #[serde(default)]
    pub writes: Option<WriteStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WriteStatus {
    pub last: Timestamp,
    pub age_s: u64,
    /// With no write for longer than this, the feed is stale.
    pub quiet_after_s: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct IdTypeStatus {
    pub id_type: String,
    pub newest_delivery: Option<Day>,
    pub stale_after_days: u16,
    pub stale: bool,
}

/// A feed's state. The variants are in order from the worst, so that sorting by it puts trouble first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Freshness {
    Damaged,
    Stale,
    /// No listener delivery is in effect.
    Empty,
    Fresh,
}

/// How many listeners lose their last segment as a day ends, unless they are delivered again.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Expiry {
    pub day: Day,
    pub listeners: u64,
}

impl FeedStatus {
    pub(super) fn new(feed: &Feed, ledger: &Ledger, settings: &FeedSettings, today: Day) -> FeedStatus {
        // Neither a taxonomy nor an empty file makes a feed fresh.
        let of_listeners = ledger.rows().filter(|row| row.has_listeners());
        let delivered = &of_listeners.map(|row| row.named.order.day).collect::<BTreeSet<_>>();
        let (newest_delivery, ttl_days) = (delivered.last().copied(), feed.state.ttl_days);
        let age_days = newest_delivery.map(|day| today.0.saturating_sub(day.0));
        let stale_after_days = stale_after_days(delivered, ttl_days);
        let unexpired = |dataset: &Dataset| dataset.days().range(feed.cutoff(today)..).map(|(_, count)| count).sum();
        let listeners_by_id_type: BTreeMap<_, u64> =
            feed.datasets.iter().map(|dataset| (dataset.id_type.to_string(), unexpired(dataset))).collect();
        let of_type = |id_type| IdTypeStatus::new(id_type, feed, ledger, settings, stale_after_days, today);
        let id_types = Vec::from_iter(feed.state.id_types().into_iter().map(of_type));
        let listeners = listeners_by_id_type.values().sum();
        let needs_taxonomy = listeners > 0 && Partner::of(feed.name()) == Some(Partner::Triton);
        FeedStatus {
            name: feed.name().to_owned(),
            state: match age_days {
                _ if feed.damage.is_some() => Freshness::Damaged,
                None => Freshness::Empty,
                Some(age) if age > stale_after_days || id_types.iter().any(|of_type| of_type.stale) => Freshness::Stale,
                Some(_) => Freshness::Fresh,
            },
            newest_delivery,
            age_days,
            stale_after_days,
            ttl_days,
            served_through: feed.served_through(),
            listeners,
            listeners_by_id_type,
            id_types,
            lacks_taxonomy: needs_taxonomy && !feed.catalog.ids.iter().any(|(_, id)| serves_id(feed, id)),
            segments: feed.catalog.ids.in_use(),
            table_bytes: feed.datasets.iter().map(Dataset::table_bytes).sum(),
            live_bytes: feed.datasets.iter().map(Dataset::live_bytes).sum(),
            damage: feed.damage.clone(),
            notice: ledger.notice.clone(),
            writes: None,
        }
    }

    pub(super) fn of_events(events: &EventsFeed, census: &Census, settings: &FeedSettings, now: Second) -> FeedStatus {
        let (last, quiet_after_s) = (events.last_written(), settings.quiet_after.as_secs());
        let age_s = now.0.saturating_sub(last.0).into();
        FeedStatus {
            name: events.name.clone(),
            state: match events.fault() {
                Some(_) => Freshness::Damaged,
                None if age_s > quiet_after_s => Freshness::Stale,
                None => Freshness::Fresh,
            },
            newest_delivery: None,
            age_days: None,
            stale_after_days: 0,
            ttl_days: settings.ttl_days,
            served_through: census.by_last_day.keys().next_back().copied(),
            listeners: census.by_id_type.values().sum(),
            listeners_by_id_type: census
                .by_id_type
                .iter()
                .map(|(id_type, count)| (id_type.to_string(), *count))
                .collect(),
            id_types: vec![],
            lacks_taxonomy: false,
            segments: events.catalog.ids.in_use(),
            table_bytes: events.table_bytes(),
            live_bytes: events.map_bytes(),
            damage: events.fault().map(str::to_owned),
            notice: None,
            writes: Some(WriteStatus { last: last.into(), age_s, quiet_after_s }),
        }
    }

    /// How long it may go without a delivery or a write, in words.
    pub fn stale_after(&self) -> String {
        in_words(self.writes.as_ref().map_or(u64::from(self.stale_after_days) * 86_400, |writes| writes.quiet_after_s))
    }

    pub fn bytes(&self) -> u64 {
        self.table_bytes + self.live_bytes
    }

    /// The age of its newest delivery or write, in words.
    pub fn age(&self) -> String {
        if let Some(writes) = &self.writes {
            return format!("written {} ago", in_words(writes.age_s));
        }
        match self.age_days {
            None => "none".into(),
            Some(0) => "today".into(),
            Some(1) => "yesterday".into(),
            Some(days) => format!("{days} days ago"),
        }
    }
}

impl IdTypeStatus {
    /// A type is held to its own pace, but never to a quicker one than its feed, which is stale after `feed_days`.
    fn new(
        id_type: &IdType,
        feed: &Feed,
        ledger: &Ledger,
        settings: &FeedSettings,
        feed_days: u16,
        today: Day,
    ) -> IdTypeStatus {
        let named = ledger.rows().filter(|row| row.has_ids_of(id_type, settings)).map(|row| row.named.order.day);
        // The runs count too. The ledger lacks the id types of a day that release 0.1.0 read, and it misses a file
        // whose type had another meaning in the settings when the file was read.
        let runs = feed.state.datasets.get(id_type).into_iter().flat_map(|history| history.active());
        let delivered: BTreeSet<Day> =
            named.chain(runs.filter(|run| run.file.keys() > 0).map(|run| run.order.day)).collect();
        let newest_delivery = delivered.last().copied();
        let stale_after_days = stale_after_days(&delivered, feed.state.ttl_days).max(feed_days);
        let stale = newest_delivery.is_none_or(|day| today > day.plus(stale_after_days));
        IdTypeStatus { id_type: id_type.to_string(), newest_delivery, stale_after_days, stale }
    }
}

impl Freshness {
    pub const ALL: [Freshness; 4] = [Self::Damaged, Self::Stale, Self::Empty, Self::Fresh];

    pub fn name(self) -> &'static str {
        ["DAMAGED", "STALE", "EMPTY", "FRESH"][self as usize]
    }
}

/// How many listeners expire at the end of today, and of each of the next [`EXPIRY_DAYS`] days.
pub(super) fn expiry<'a>(feeds: impl Iterator<Item = &'a Feed>, of_events: &[Census], today: Day) -> Vec<Expiry> {
    let mut expiry: Vec<_> = (0..=EXPIRY_DAYS).map(|ahead| Expiry { day: today.plus(ahead), listeners: 0 }).collect();
    let last_days = |feed: &'a Feed| {
        feed.datasets.iter().flat_map(Dataset::days).map(|(day, count)| (day.plus(feed.state.ttl_days), count))
    };
    for (day, count) in feeds.flat_map(last_days).chain(of_events.iter().flat_map(|census| census.by_last_day.clone()))
    {
        if let Some(expiry) = day.0.checked_sub(today.0).and_then(|left| expiry.get_mut(usize::from(left))) {
            expiry.listeners += count;
        }
    }
    expiry
}

/// A length of time, in the largest unit that it has a whole one of.
fn in_words(seconds: u64) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (unit_s, unit) = units.into_iter().find(|(unit_s, _)| seconds >= *unit_s).unwrap_or((1, "second"));
    format!("{} {unit}{}", seconds / unit_s, if seconds / unit_s == 1 { "" } else { "s" })
}

/// Partners deliver daily, weekly or monthly, so a feed is held to its own pace: it may miss one delivery and be a day
/// late with the next. It is always stale before its listeners expire.
fn stale_after_days(delivered: &BTreeSet<Day>, ttl_days: u16) -> u16 {
    let mut gaps: Vec<_> = delivered.iter().zip(delivered.iter().skip(1)).map(|(day, next)| next.0 - day.0).collect();
    gaps.sort_unstable();
    let usual = gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or(FIRST_GAP_DAYS);
    usual.saturating_mul(2).saturating_add(1).min(ttl_days.saturating_sub(ttl_days.div_ceil(10)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_is_held_to_its_own_pace() {
        let after = |days: &[u16], ttl_days| stale_after_days(&days.iter().copied().map(Day).collect(), ttl_days);
        assert_eq!(after(&[1, 20, 21, 22], 35), 3);
        assert_eq!(after(&[1, 8, 15], 35), 15);
        assert_eq!(after(&[1, 31], 35), 31);
        assert_eq!((after(&[1], 35), after(&[], 35), after(&[1], 2)), (7, 7, 1));
    }
}

//! The one list of what needs attention. The page, `segmentd status`, the metrics and the alerts all go by it.

use std::collections::BTreeMap;

use super::concern::{Concern, KINDS};
use super::deliveries::Deliveries;
use super::feeds::{FeedStatus, Freshness};
use super::search::MAX_LISTED;
use super::summary::Summary;
use crate::formats::layout::named;
use crate::ingest::is_brief_wait;
use crate::model::{Day, Delivery, DeliveryState, shell_word};
use crate::query::campaigns::Book;

/// A running loader writes the pointer every minute.
const LOADER_SILENT_AFTER_S: i64 = 180;

/// Up to [`MAX_LISTED`] of each kind, and the count of all.
#[derive(Default)]
pub(super) struct Concerns(BTreeMap<&'static str, (u64, Vec<Concern>)>);

impl Concerns {
    pub fn add_server(&mut self, summary: &Summary, places_warning: Option<String>) {
        if !summary.ready {
            let remedy = "if this lasts, look at its errors and its log";
            self.add(
                "not_ready",
                "this server",
                format!("it is {}, and is not ready for lookups", summary.phase),
                remedy,
            );
        }
        for error in &summary.errors {
            self.add("error", "this server", error, "mend the cause; it tries again by itself");
        }
        if let Some(fleet) = &summary.fleet
            && let Some(seen) = fleet.loader_seen
            && summary.now.as_second() - seen.as_second() > LOADER_SILENT_AFTER_S
        {
            let problem =
                format!("its loader has not been heard from since {seen}, so no delivery or opt-out can arrive");
            self.add("loader_silent", &fleet.location, problem, "start the loader, or mend its access to the location");
        }
        if let Some(warning) = places_warning {
            let remedy = "check that [longitude, latitude] are not swapped, or add the country";
            self.add("place_abroad", "the places", warning, remedy);
        }
    }

    pub fn add_feed(&mut self, feed: &FeedStatus) {
        let (name, word) = (&feed.name, shell_word(&feed.name));
        match (feed.state, &feed.damage) {
            (_, Some(damage)) if feed.writes.is_some() => {
                let remedy = format!(
                    "in a fleet it is fetched again by itself; otherwise restore the file and restart, or run: segmentd drop {word}"
                );
                self.add("feed_damaged", name, damage, remedy);
                return;
            }
            (Freshness::Stale, _) if feed.writes.is_some() => {
                let remedy = format!(
                    "check its writers; raise its quiet_after; or if it has ended, run on the loader: segmentd drop {word}"
                );
                self.add("writers_quiet", name, format!("its writers are quiet: it was last {}", feed.age()), remedy);
            }
            (_, Some(damage)) => {
                self.add("feed_damaged", name, damage, format!("run on the loader: segmentd rebuild {word}"));
                return;
            }
            (Freshness::Empty, _) => {
                let remedy = format!(
                    "ask the partner for listeners; if the feed has ended, run on the loader: segmentd drop {word}"
                );
                self.add("feed_empty", name, "no delivery of listeners is in effect", remedy);
            }
            (Freshness::Stale, _) if feed.age_days > Some(feed.stale_after_days) => {
                let remedy = format!("ask the partner; if the feed has ended, run on the loader: segmentd drop {word}");
                self.add("feed_stale", name, format!("it is stale: its newest delivery is of {}", feed.age()), remedy);
            }
            _ => {
                for of_type in feed.id_types.iter().filter(|of_type| of_type.stale) {
                    let id_type = &of_type.id_type;
                    let problem = match of_type.newest_delivery {
                        Some(day) => format!("its {id_type} ids are stale: none has come since {day}"),
                        None => format!("its {id_type} ids are stale, and have all expired"),
                    };
                    let remedy = format!(
                        "ask the partner; if they have ended, run on the loader: segmentd drop {word} --id-type {id_type}"
                    );
                    self.add("id_type_stale", name, problem, remedy);
                }
            }
        }
        if feed.lacks_taxonomy {
            let problem = "no taxonomy lists any of its segments as Active, so it serves nobody";
            self.add("no_taxonomy", name, problem, "ask the partner for the taxonomy file");
        }
    }

    pub fn add_deliveries(&mut self, deliveries: &Deliveries, summary: &Summary, has_listeners: impl Fn(&str) -> bool) {
        // A delivery dated within a day of today often waits a while. That is no concern as long as its feed has
        // listeners from earlier ones.
        let is_overdue = |Delivery { path, feed, .. }: &Delivery| {
            let day = named(path, summary.environment).map(|named| named.order.day).unwrap_or_default();
            day.0.abs_diff(summary.today.0) > 1 || !has_listeners(feed)
        };
        for delivery in deliveries.unapplied() {
            let kind = match delivery.state {
                DeliveryState::Held => "delivery_held",
                DeliveryState::Rejected => "delivery_rejected",
                DeliveryState::Unrecognized => "delivery_unrecognized",
                _ if is_overdue(&delivery) && !is_brief_wait(&delivery.reason) => "delivery_waiting",
                _ => continue,
            };
            let remedy = "do as the problem says; if the delivery is not wanted, take it out of the inbox";
            let problem = format!("it is {}: {}", delivery.state.name().to_lowercase(), delivery.reason);
            self.add(kind, &delivery.path, problem, remedy);
        }
    }

    /// Adds one concern for each account with paused campaigns. Damaged campaigns are among the summary's errors.
    pub fn add_campaigns(&mut self, book: &Book, today: Day) {
        for (account, roster) in book.accounts() {
            let Ok(roster) = roster else { continue };
            let mut paused = roster.all_paused(today);
            let Some((first, why)) = paused.next() else { continue };
            let problem = match paused.count() {
                0 => format!("{} is paused: {why}", first.id),
                others => format!("{} is paused, with {others} more: {why}", first.id),
            };
            let remedy =
                format!("mend that; to see all, run: segmentd campaigns list --account {}", shell_word(account));
            self.add("campaign_paused", account, problem, remedy);
        }
    }

    /// The list, and a count for every kind.
    pub fn finish(mut self) -> (Vec<Concern>, BTreeMap<String, u64>) {
        let (mut listed, mut counts) = (vec![], BTreeMap::new());
        for kind in KINDS {
            let (count, concerns) = self.0.remove(kind).unwrap_or_default();
            counts.insert(kind.to_owned(), count);
            listed.extend(concerns);
        }
        assert!(self.0.is_empty(), "every kind is one of KINDS");
        (listed, counts)
    }

    fn add(&mut self, kind: &'static str, subject: &str, problem: impl Into<String>, remedy: impl Into<String>) {
        let (count, listed) = self.0.entry(kind).or_default();
        *count += 1;
        if listed.len() < MAX_LISTED {
            listed.push(Concern {
                kind: kind.into(),
                subject: subject.into(),
                problem: problem.into(),
                remedy: remedy.into(),
            });
        }
    }
}

//! Scans the inboxes and loads what is new: feeds side by side, one commit for each that changed.

mod arrival;
mod config;
mod ledger;
mod load;
mod pings;
mod read;
mod undo;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::MultiProgress;
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::model::{Delivery, DeliveryState, Order, Partner, Report};
use crate::store::{History, Store, StoreError, Taxonomy};
use crate::system;
pub use arrival::{Arrival, Arrivals, first_skipped, named};
pub use config::Config;
use load::{Load, Occasion};
pub use read::{Contents, Reader, Verdict};
pub use undo::Refusal;

/// How many feeds load at once. Each uses all cores; the others fill its waits for the inbox and the disk.
const FEEDS_AT_ONCE: usize = 4;

pub struct Loader {
    store: Arc<Store>,
    inboxes: Vec<Bucket>,
    progress: MultiProgress,
    /// Held through a scan. It has the feeds whose part of the daily fold is still to do.
    fold_owed: Mutex<BTreeSet<String>>,
    last_scan: Mutex<LastScan>,
    gives_way: AtomicBool,
}

/// What the last scan found that no ledger holds.
#[derive(Clone, Debug, Default)]
pub struct LastScan {
    pub ended_unix_s: Option<i64>,
    pub running: bool,
    /// Waiting and unrecognized deliveries.
    pub unsettled: Vec<Delivery>,
    pub errors: Vec<String>,
}

impl Loader {
    pub fn new(store: Arc<Store>, inboxes: Vec<Bucket>, progress: MultiProgress) -> Loader {
        Loader {
            store,
            inboxes,
            progress,
            fold_owed: Mutex::default(),
            last_scan: Mutex::default(),
            gives_way: false.into(),
        }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn inboxes(&self) -> &[Bucket] {
        &self.inboxes
    }

    /// Lookups are being answered, so from now on loading gives way to them.
    pub fn give_way(&self) {
        self.gives_way.store(true, Ordering::Relaxed);
    }

    pub fn last_scan(&self) -> LastScan {
        self.last_scan.lock().clone()
    }

    /// Folds again whatever the settings or the date have made wrong since the store was last open.
    pub fn keep_up(&self, config: &Config) -> Report {
        let feeds: Vec<_> = self.store.view().feeds.values().filter(|feed| feed.damage.is_none()).cloned().collect();
        // A snapshot that is merely due changes no answer, so readiness does not wait for it.
        let loads = feeds.iter().map(|feed| self.begin(config, feed.name(), 1));
        let wrong = loads.filter(|load| *load.draft.state() != *load.draft.base().state);
        let errors = wrong.flat_map(|load| load.finish().0.errors).collect();
        Report { errors, version: self.store.view().version(), ..Report::default() }
    }

    /// Returns once lookups show everything that could be applied.
    pub fn scan(&self, config: &Config) -> Report {
        let mut fold_owed = self.fold_owed.lock();
        self.last_scan.lock().running = true;
        let owed = &mut *fold_owed;
        let report = self.in_background(|| self.scan_feeds(config, owed));
        let is_unsettled =
            |delivery: &&Delivery| matches!(delivery.state, DeliveryState::Waiting | DeliveryState::Unrecognized);
        let unsettled = report.deliveries.iter().filter(is_unsettled).cloned().collect();
        let ended_unix_s = Some(self.store.clock().unix_s());
        let scan = LastScan { ended_unix_s, running: false, unsettled, errors: report.errors.clone() };
        let before = std::mem::replace(&mut *self.last_scan.lock(), scan);
        report
            .errors
            .iter()
            .filter(|error| !before.errors.contains(error))
            .for_each(|error| tracing::error!(error, "a scan failed in part"));
        report
    }

    fn scan_feeds(&self, config: &Config, fold_owed: &mut BTreeSet<String>) -> Report {
        let mut arrivals = Arrivals::list(&self.inboxes, config.settings.environment);
        let (view, mut errors) = (self.store.view(), vec![]);
        errors.extend(self.store.turn_day().err().map(|error| error.to_string()));
        // The day has turned even if only the last sync failed.
        if self.store.view().manifest.folds != view.manifest.folds {
            fold_owed.extend(view.feeds.keys().cloned());
        }
        let feeds: BTreeSet<String> = view.feeds.keys().chain(arrivals.feeds.keys()).cloned().collect();
        let has_news = |(name, arrivals): &(&String, &Vec<Arrival>)| {
            arrivals.iter().any(|arrival| {
                arrival.is_new(view.feeds.get(*name).and_then(|feed| feed.state.ledger.get(arrival.path())))
            })
        };
        let workers = arrivals.feeds.iter().filter(has_news).take(FEEDS_AT_ONCE).count().max(1);
        // The old tables must be free to go as soon as their feeds have new ones.
        drop(view);

        let (queue, fold_owed, reports) =
            (Mutex::new(feeds.iter()), Mutex::new(fold_owed), Mutex::new(BTreeMap::new()));
        let work = || {
            while let Some(feed) = { queue.lock().next() } {
                let fold = fold_owed.lock().contains(feed);
                let (report, folded) = self.scan_feed(config, feed, &arrivals, workers, fold);
                if folded {
                    fold_owed.lock().remove(feed);
                }
                reports.lock().insert(feed, report);
            }
        };
        std::thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(work))));

        let mut deliveries = vec![];
        for report in reports.into_inner().into_values() {
            deliveries.extend(report.deliveries);
            errors.extend(report.errors);
        }
        deliveries.append(&mut arrivals.unrecognized);
        // A first start that could not read all that is there must not serve empty answers.
        if !arrivals.any_away && errors.is_empty() {
            errors.extend(self.store.mark_scanned().err().map(|error| error.to_string()));
        }
        Report { deliveries, version: self.store.view().version(), errors: [arrivals.errors, errors].concat() }
    }

    /// It also returns whether the feed's part of the daily fold was done.
    fn scan_feed(&self, config: &Config, feed: &str, all: &Arrivals, workers: usize, fold: bool) -> (Report, bool) {
        let (mut load, arrivals) = (self.begin(config, feed, workers), all.of(feed));
        if let Some(damage) = &load.draft.base().damage {
            let reason = format!("its feed is not served: {damage}");
            let new = arrivals.iter().filter(|arrival| arrival.is_new(load.row(arrival.path())));
            let deliveries = new.map(|arrival| arrival.report().with(DeliveryState::Waiting, &reason)).collect();
            return (Report { deliveries, errors: vec![format!("{feed}: {damage}")], version: 0 }, false);
        }
        if load.has_new_places() && (!all.any_away || load.draft.state().rules.is_none()) {
            let outcome = load.rebuild(arrivals, false);
            if outcome.is_ok() {
                return (load.finish().0, false);
            }
            drop(load);
            load = self.begin(config, feed, workers);
            match outcome {
                Err(Refusal::NotNow(why)) => {
                    load.draft.state_mut().notice =
                        Some(format!("the places have changed, but earlier days keep the old ones: {why}"));
                    let taken = load.take_places();
                    load.errors.extend(taken.err().map(|error| format!("{feed}: {error}")));
                }
                failed => load.errors.extend(failed.err().map(|error| format!("{feed}: {error}"))),
            }
        }
        load.errors.extend(load.draft.state().notice.iter().map(|notice| format!("{feed}: {notice}")));

        let departed = if all.errors.is_empty() { load.forget_departed(arrivals, fold) } else { BTreeSet::new() };
        for unit in load.units(arrivals) {
            // While the inbox that owns a path may be out of sight, another inbox's file of that path is no correction.
            let is_shadow = |arrival: &&Arrival| {
                load.row(arrival.path()).is_some_and(|row| row.inbox < arrival.inbox && !all.errors.is_empty())
            };
            let regroup =
                departed.contains(&unit[0].order().day) && load.replaces_all(&unit[0].named.content).is_some();
            if !unit.iter().any(is_shadow) {
                load.load_unit(&unit, if regroup { Occasion::Departure } else { Occasion::Scan });
            }
        }
        let folded = fold
            && load
                .draft
                .fold_daily(config.settings.history_days)
                .map_err(|error| load.errors.push(format!("{feed}: {error}")))
                .is_ok();
        let (report, committed) = load.finish();
        (report, folded && committed)
    }

    fn begin<'a>(&'a self, config: &'a Config, feed: &str, workers: usize) -> Load<'a> {
        let (mut draft, settings) = (self.store.edit(feed), config.settings.feed(feed));
        draft.keep_up(settings.ttl_days);
        Load {
            draft,
            config,
            settings,
            sort_bytes: self.store.tuning().sort_bytes / workers as u64,
            progress: &self.progress,
            released: BTreeMap::new(),
            handled: BTreeSet::new(),
            waiting: vec![],
            errors: vec![],
        }
    }

    /// Runs work on a thread that gives way to lookups, and then returns its memory to the kernel.
    fn in_background<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let lowly = || {
            if self.gives_way.load(Ordering::Relaxed) {
                system::lower_priority();
            }
            work()
        };
        let result = std::thread::scope(|scope| scope.spawn(lowly).join());
        mimalloc::collect(true);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Load<'_> {
    fn places_fingerprint(&self) -> Option<String> {
        let rules =
            self.config.rules.as_ref().filter(|_| Partner::of(self.draft.base().name()) == Some(Partner::GroundTruth));
        rules.map(|rules| format!("{:016x}", rules.fingerprint()))
    }

    fn has_new_places(&self) -> bool {
        self.places_fingerprint().is_some_and(|new| self.draft.state().rules.as_ref() != Some(&new))
    }

    /// A GroundTruth feed's taxonomy is its places' segments. It has no history, since it is no delivery.
    fn take_places(&mut self) -> Result<(), StoreError> {
        if let (Some(fingerprint), Some(rules)) = (self.places_fingerprint(), &self.config.rules) {
            let file = Some(Taxonomy::write(self.draft.folder(), &Order::default(), rules.segments().to_vec())?);
            let state = self.draft.state_mut();
            (state.rules, state.taxonomy) =
                (Some(fingerprint), History { checkpoint: file.clone(), table: file, ..History::default() });
        }
        Ok(())
    }
}

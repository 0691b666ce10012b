//! A scan: feeds load side by side, with one commit for each that changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::MultiProgress;
use parking_lot::Mutex;

use super::arrival::{Arrival, Arrivals};
use super::config::Config;
use super::decide::Occasion;
use super::ledger::Ledger;
use super::load::{Load, policy};
use super::rebuild::Refusal;
use crate::bucket::Bucket;
use crate::model::{Delivery, DeliveryState, Report};
use crate::store::Store;
use crate::system;

/// How many feeds load at once. Each uses all cores; the others fill its waits for the inbox and the disk.
const FEEDS_AT_ONCE: usize = 4;

pub struct Loader {
    store: Arc<Store>,
    inboxes: Vec<Bucket>,
    progress: MultiProgress,
    /// A scan holds this lock from start to end, so only one runs at a time.
    fold: Mutex<FoldProgress>,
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
    /// The feeds whose part of the daily fold is still to do.
    pub unfolded: Vec<String>,
}

/// The feeds that a daily fold has reached. After a restart it goes through all of them again, which is harmless.
#[derive(Default)]
struct FoldProgress {
    /// Which daily fold it is, by the manifest's count.
    number: u32,
    reached: BTreeSet<String>,
}

impl Loader {
    pub fn new(store: Arc<Store>, inboxes: Vec<Bucket>, progress: MultiProgress) -> Loader {
        Loader {
            store,
            inboxes,
            progress,
            fold: Mutex::default(),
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

    /// Applies the runs again in each feed whose tables a new `ttl_days`, or a date that has gone back, has made wrong.
    pub fn keep_up(&self, config: &Config) -> Report {
        let view = self.store.view();
        let feeds =
            Vec::from_iter(view.feeds.values().filter(|feed| feed.damage.is_none()).map(|feed| feed.name().to_owned()));
        drop(view);
        let mut errors = vec![];
        for feed in feeds {
            // A live map that is merely due to be merged changes no answer, so readiness does not wait for it.
            let draft = self.store.edit(&feed, policy(config, &feed));
            if draft.is_changed()
                && let Err(error) = draft.commit()
            {
                errors.push(format!("{feed}: {error}"));
            }
        }
        Report { errors, version: self.store.version(), ..Report::default() }
    }

    /// Returns once lookups show everything that could be applied.
    pub fn scan(&self, config: &Config) -> Report {
        self.scan_every(config, None)
    }

    /// Like `scan`. With an `interval` it is one of the timed scans, which leave files that may still be being written.
    pub fn scan_every(&self, config: &Config, interval: Option<Duration>) -> Report {
        let mut fold = self.fold.lock();
        self.last_scan.lock().running = true;
        let progress = &mut *fold;
        let (report, unfolded) = self.in_background(|| self.scan_feeds(config, progress, interval));
        let is_unsettled =
            |delivery: &&Delivery| matches!(delivery.state, DeliveryState::Waiting | DeliveryState::Unrecognized);
        let unsettled = report.deliveries.iter().filter(is_unsettled).cloned().collect();
        let ended_unix_s = Some(self.store.clock().unix_s());
        let scan = LastScan { ended_unix_s, running: false, unsettled, errors: report.errors.clone(), unfolded };
        let before = std::mem::replace(&mut *self.last_scan.lock(), scan);
        for error in report.errors.iter().filter(|error| !before.errors.contains(error)) {
            tracing::error!(error, "a scan failed in part");
        }
        report
    }

    pub(super) fn begin<'a>(&'a self, config: &'a Config, feed: &str, workers: usize) -> Load<'a> {
        Load::new(&self.store, config, feed, workers, &self.progress)
    }

    /// Takes these paths off the last scan's unsettled deliveries, since a ledger now has their rows.
    pub(super) fn forget_unsettled(&self, paths: &BTreeSet<String>) {
        self.last_scan.lock().unsettled.retain(|delivery| !paths.contains(&delivery.path));
    }

    /// The feed has been made anew, so what the last scan had to say of it no longer holds.
    pub(super) fn forget_errors(&self, feed: &str) {
        let (mut scan, start) = (self.last_scan.lock(), format!("{feed}: "));
        scan.errors.retain(|error| !error.starts_with(&start));
        scan.unfolded.retain(|unfolded| unfolded != feed);
    }

    /// Runs work on a thread that gives way to lookups, and then returns its memory to the kernel.
    pub(super) fn in_background<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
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

    /// Scans every feed. Beside the report it returns the feeds that the daily fold has yet to reach.
    fn scan_feeds(
        &self,
        config: &Config,
        fold: &mut FoldProgress,
        interval: Option<Duration>,
    ) -> (Report, Vec<String>) {
        self.store.fill_reserve();
        let mut arrivals = Arrivals::list(&self.inboxes, config.settings.environment);
        let mut errors = vec![];
        if let Err(error) = self.store.turn_day() {
            errors.push(error.to_string());
        }
        let view = self.store.view();
        let is_folding = view.manifest.is_folding;
        if fold.number != view.manifest.folds {
            *fold = FoldProgress { number: view.manifest.folds, reached: BTreeSet::new() };
        }
        let feeds: BTreeSet<String> = view.feeds.keys().chain(arrivals.feeds.keys()).cloned().collect();
        let has_news = |(name, arrivals): &(&String, &Vec<Arrival>)| {
            let ledger = view.feeds.get(*name).map(|feed| Ledger::of(feed)).unwrap_or_default();
            arrivals.iter().any(|arrival| arrival.is_new(ledger.rows.get(arrival.path())))
        };
        let workers = arrivals.feeds.iter().filter(has_news).take(FEEDS_AT_ONCE).count().max(1);
        // The old tables must be free to go as soon as their feeds have new ones.
        drop(view);

        let (queue, outcomes) = (Mutex::new(feeds.iter()), Mutex::new(BTreeMap::new()));
        let work = || {
            while let Some(feed) = { queue.lock().next() } {
                let is_daily = is_folding && !fold.reached.contains(feed);
                let outcome = self.scan_feed(config, feed, &arrivals, workers, is_daily, interval);
                outcomes.lock().insert(feed, outcome);
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..workers {
                scope.spawn(work);
            }
        });

        let mut deliveries = vec![];
        for (feed, (report, is_folded)) in outcomes.into_inner() {
            deliveries.extend(report.deliveries);
            errors.extend(report.errors);
            if is_folded {
                fold.reached.insert(feed.clone());
            }
        }
        deliveries.append(&mut arrivals.unrecognized);
        let unfolded = Vec::from_iter(feeds.into_iter().filter(|feed| is_folding && !fold.reached.contains(feed)));
        if is_folding
            && unfolded.is_empty()
            && let Err(error) = self.store.end_fold()
        {
            errors.push(error.to_string());
        }
        // A first start that could not read all that is there must not serve empty answers.
        if arrivals.gaps.is_empty()
            && errors.is_empty()
            && let Err(error) = self.store.mark_scanned()
        {
            errors.push(error.to_string());
        }
        let errors = arrivals.gaps.into_iter().map(|gap| gap.error).chain(errors).collect();
        (Report { deliveries, version: self.store.version(), errors }, unfolded)
    }

    /// Scans one feed. Beside the report it returns whether it did the feed's part of the daily fold.
    fn scan_feed(
        &self,
        config: &Config,
        feed: &str,
        all: &Arrivals,
        workers: usize,
        is_daily: bool,
        interval: Option<Duration>,
    ) -> (Report, bool) {
        let gaps = all.gaps_of(feed, config.settings.environment);
        let begin = || Load { is_listing_whole: gaps.is_empty(), ..self.begin(config, feed, workers) };
        let (mut load, arrivals) = (begin(), all.of(feed));
        if let Some(damage) = load.damage() {
            return scan_damaged(load, &damage, arrivals, is_daily);
        }
        if load.has_new_places() && (!gaps.iter().any(|gap| gap.is_away) || load.ledger.rules.is_none()) {
            let Err(refusal) = load.rebuild(arrivals, false) else { return (load.finish().0, false) };
            // A feed has one draft at a time, so the refused one has to go before the next can begin.
            drop(load);
            load = begin();
            keep_old_places(&mut load, refusal);
        }
        if let Some(notice) = load.ledger.notice.clone() {
            load.fail(notice);
        }

        load.scan_interval = interval;
        let departed = if load.is_listing_whole { load.forget_departed(arrivals, is_daily) } else { BTreeSet::new() };
        load.load_all(arrivals, |load, unit| {
            // While the inbox that a path was read from cannot be listed whole, a later inbox's file of that path is no
            // correction.
            let is_shadow = |arrival: &&Arrival| load.row(arrival.path()).is_some_and(|row| row.inbox < arrival.inbox);
            let may_be_mended =
                departed.contains(&unit[0].order().day) && load.replaces_all(&unit[0].named.content).is_some();
            let occasion = if may_be_mended { Occasion::Departure } else { Occasion::Scan };
            (load.is_listing_whole || !unit.iter().any(is_shadow)).then_some(occasion)
        });
        let is_folded = is_daily && load.fold(|draft| draft.fold_daily());
        let (report, committed) = load.finish();
        (report, is_folded && committed)
    }
}

/// A damaged feed loads nothing, but its part of the daily fold still takes opt-outs off the disk.
fn scan_damaged(mut load: Load, damage: &str, arrivals: &[Arrival], is_daily: bool) -> (Report, bool) {
    let reason = format!("its feed is not served: {damage}");
    let new = arrivals.iter().filter(|arrival| arrival.is_new(load.row(arrival.path())));
    let deliveries = new.map(|arrival| arrival.report().with(DeliveryState::Waiting, &reason)).collect();
    load.fail(damage);
    let scrubbed = if is_daily { load.draft.scrub_damaged() } else { Ok(()) };
    if let Err(error) = &scrubbed {
        load.fail(error);
    }
    (Report { deliveries, errors: load.errors, version: 0 }, is_daily && scrubbed.is_ok())
}

/// Goes on after the rebuild for new places was refused. If only `--force` could do it, new days get the new places.
fn keep_old_places(load: &mut Load, refusal: Refusal) {
    let Refusal::NotNow(why) = refusal else { return load.fail(refusal) };
    load.ledger_mut().notice = Some(format!("the places have changed, but earlier days keep the old ones: {why}"));
    if let Err(error) = load.take_places() {
        load.fail(error);
    }
}

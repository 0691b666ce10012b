//! A loader's side. One thread sends the log, and another the feeds, so that an opt-out never waits for a table.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::chunks;
use super::claim::{Claim, HEARTBEAT, taken_over};
use super::confirmation::Confirmation;
use super::error::{FleetError, Result};
use super::head::POINTER;
use super::link::Link;
use super::send_feeds::SentFeeds;
use super::standing::FleetStatus;
use super::upload::Inventory;
use crate::bucket::Bucket;
use crate::store::{Audit, Extent, Store};

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A fault that waits for an operator is tried ever more rarely, down to once in this time.
const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct Publisher {
    link: Arc<Link>,
    /// How long a file stays after the pointer has stopped naming it.
    grace: Duration,
    /// The pointer has been read, or found not to be there.
    has_reached_bucket: AtomicBool,
    has_log: AtomicBool,
    has_feeds: AtomicBool,
    /// The loader has looked at what is published and found nothing that the store lacks. It may still be unable to
    /// claim the location.
    lacks_nothing: AtomicBool,
    /// `None` until the loader has joined. This lock is never held while a feed's files are sent.
    claim: Mutex<Option<Claim>>,
    /// Held while the feeds are published. It is taken before `claim`.
    sent: Mutex<SentFeeds>,
    /// Held while the log is tidied. It is taken before `claim`.
    log_files: Mutex<Inventory>,
    log_tidied: Mutex<Instant>,
    /// Each has a message while its lane has something to publish, or to try again. The message wakes the lane's
    /// thread.
    log_owed: (Sender<()>, Receiver<()>),
    feeds_owed: (Sender<()>, Receiver<()>),
}

impl Publisher {
    pub fn new(store: Arc<Store>, bucket: Bucket, grace: Duration, max_lag: Option<Duration>) -> Publisher {
        let link = Arc::new(Link::new(store.clone(), bucket, max_lag));
        // Until it knows what the bucket has, a snapshot must let go of no chunk.
        store.log().mark_sent(0);
        let log_owed = crossbeam_channel::bounded(1);
        let feeds_owed = crossbeam_channel::bounded(1);
        let (weak, owe) = (Arc::downgrade(&link), feeds_owed.0.clone());
        store.watch(move || {
            if let Some(link) = weak.upgrade() {
                link.feeds_lane.fall_behind();
            }
            let _ = owe.try_send(());
        });
        let (weak, owe) = (Arc::downgrade(&link), log_owed.0.clone());
        store.log().watch(move || {
            if let Some(link) = weak.upgrade() {
                link.log_lane.fall_behind();
            }
            let _ = owe.try_send(());
        });
        Publisher {
            link,
            grace,
            has_reached_bucket: AtomicBool::new(false),
            has_log: AtomicBool::new(false),
            has_feeds: AtomicBool::new(false),
            lacks_nothing: AtomicBool::new(false),
            claim: Mutex::default(),
            sent: Mutex::default(),
            log_files: Mutex::default(),
            log_tidied: Mutex::new(Instant::now()),
            log_owed,
            feeds_owed,
        }
    }

    pub fn grace(&self) -> Duration {
        self.grace
    }

    pub fn confirmation(&self) -> &Arc<Confirmation> {
        &self.link.confirmation
    }

    pub fn status(&self) -> FleetStatus {
        self.link.status("loader")
    }

    /// Whether the store has all of the published log, and may add to it.
    pub fn has_log(&self) -> bool {
        self.has_log.load(Ordering::SeqCst)
    }

    /// Whether the store has all that is published. Until then nothing may change its feeds.
    pub fn has_feeds(&self) -> bool {
        self.has_feeds.load(Ordering::SeqCst)
    }

    /// Whether a loader that is starting may answer from what it has. While the bucket is away, the stored data is the
    /// best there is. Once the bucket answers, the store must be known to lack nothing that is there.
    pub fn may_serve(&self) -> bool {
        !self.has_reached_bucket.load(Ordering::SeqCst) || self.has_feeds() || self.lacks_nothing.load(Ordering::SeqCst)
    }

    /// Claims the location, and adopts the feeds that are published there unless the store has grown from them.
    pub fn join(&self) -> Result<()> {
        if self.has_feeds() {
            return Ok(());
        }
        // The first use of the claim takes the location over.
        self.publish_log()?;
        let _sent = self.sent.lock();
        self.note_feeds(self.adopt())
    }

    /// Joins now, if the store lacks nothing. Such a loader is ready a moment before it has joined, and a change that
    /// came in between would otherwise be refused.
    pub fn finish_joining(&self) {
        if self.lacks_nothing.load(Ordering::SeqCst) {
            // A failure shows in the status, and in the refusal.
            let _ = self.join();
        }
    }

    /// Returns once every earlier opt-out and write is published.
    pub fn publish_log(&self) -> Result<()> {
        let number = self.link.store.log().state().place.number;
        self.with_claim(|claim| if claim.covers(number) { Ok(()) } else { claim.send(&self.link, false) })
    }

    /// Returns once every earlier change is published.
    pub fn publish(&self) -> Result<()> {
        self.join()?;
        self.note_feeds(self.publish_feeds(&mut self.sent.lock(), false))
    }

    /// Like `publish`, but it starts from a listing of the bucket: it sends again what is missing or spoiled there, and
    /// removes what has been unused for the grace.
    pub fn publish_and_tidy(&self) -> Result<()> {
        self.tidy_log()?;
        self.join()?;
        self.note_feeds(self.publish_feeds(&mut self.sent.lock(), true))
    }

    /// Fetches a feed's missing and damaged files from the bucket, which has them if they were published.
    pub fn mend(&self, feed: &str) -> Result<()> {
        self.link.store.mend_feed(feed, &|parts| self.link.fetch(parts))
    }

    /// Fetches the tables that events feeds lack.
    pub fn mend_events(&self) -> Result<()> {
        self.link.fetch_events(true).inspect_err(|error| tracing::warn!(%error, "an events feed cannot be fetched"))
    }

    /// Fetches the files of the audit that the store lacks. It returns why any of them cannot be read.
    pub fn fetch_audit(&self) -> Result<Vec<String>> {
        self.link.fetch_audit()
    }

    /// Sends each chunk and the heartbeats, and tries again after a failure. It returns why this loader must stop.
    pub fn keep_publishing_log(&self) -> FleetError {
        let interval = self.link.confirmation.interval(HEARTBEAT);
        keep_trying(|| {
            let is_quiet = self.log_owed.1.recv_timeout(interval).is_err();
            let is_base_new = self.with_claim(|claim| {
                let log = self.link.store.log();
                if is_quiet
                    || claim.is_beat_due()
                    || !claim.covers(log.state().place.number)
                    || self.link.log_lane.error().is_some()
                {
                    claim.send(&self.link, claim.is_beat_due())?;
                }
                Ok(log.base().is_some_and(|base| base.place.number > claim.head.base.place.number))
            })?;
            if is_base_new || self.log_tidied.lock().elapsed() >= HEARTBEAT {
                self.tidy_log()?;
            }
            Ok(())
        })
    }

    /// Publishes each commit, and tries again after a failure. It returns why this loader must stop.
    pub fn keep_publishing_feeds(&self) -> FleetError {
        keep_trying(|| {
            let _ = self.feeds_owed.1.recv();
            self.publish()
        })
    }

    /// Does something with the claim, and first makes it if need be.
    fn with_claim<T>(&self, work: impl FnOnce(&mut Claim) -> Result<T>) -> Result<T> {
        let link = &*self.link;
        let mut claim = self.claim.lock();
        let started = Instant::now();
        let outcome = self.claimed(&mut claim).and_then(|claim| {
            let result = work(claim)?;
            let log = link.store.log();
            link.log_lane.catch_up(started, || claim.covers(log.state().place.number));
            let state = log.state();
            if claim.covers(state.place.number) {
                *link.published_version.lock() = Some(state.version_with(claim.head.manifest.version));
            }
            if claim.doubts_feeds {
                let _ = self.feeds_owed.0.try_send(());
            }
            Ok(result)
        });
        if outcome.is_err() {
            let _ = self.log_owed.0.try_send(());
        }
        link.log_lane.note(outcome)
    }

    fn claimed<'a>(&self, claim: &'a mut Option<Claim>) -> Result<&'a mut Claim> {
        if let Some(claim) = claim {
            return Ok(claim);
        }
        let found = self.link.bucket.pointer(POINTER)?;
        self.has_reached_bucket.store(true, Ordering::SeqCst);
        let head = self.link.look(found.as_ref())?;
        let lacks_events = self.link.store.log().state().events.lacks_tables();
        let lacks_nothing = head.as_ref().is_none_or(|head| !self.link.must_adopt(&head.manifest) && !lacks_events);
        self.lacks_nothing.store(lacks_nothing, Ordering::SeqCst);
        let claim = claim.insert(self.link.join(found.zip(head))?);
        // Writers need only the events feeds' segment ids. A failure is met again, and reported, when the tables are
        // fetched.
        let _ = self.link.fetch_events(false);
        self.has_log.store(true, Ordering::SeqCst);
        let _ = self.feeds_owed.0.try_send(());
        Ok(claim)
    }

    /// Notes how a try at the feeds ended, and has a failed one tried again.
    fn note_feeds(&self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() {
            let _ = self.feeds_owed.0.try_send(());
        }
        self.link.feeds_lane.note(outcome)
    }

    /// Takes the published feeds in place of the store's, unless the store has grown from them. That loses nothing:
    /// deliveries that were never published are still in the inbox, and no other unpublished change was acknowledged.
    fn adopt(&self) -> Result<()> {
        let link = &*self.link;
        let published = self.with_claim(|claim| Ok(claim.head.manifest.clone()))?;
        // An events feed that stays unavailable shows in the status, and each scan tries again.
        let _ = self.mend_events();
        if !self.has_feeds() && link.must_adopt(&published) {
            tracing::info!(own = link.store.version(), published = published.version, "adopting what is published");
            link.store.copy_in(&published, Extent::Whole, &|parts| link.fetch(parts))?;
        }
        // A failure is met again, and reported, when the audit is asked for.
        let _ = link.fetch_audit();
        link.store.note_location(&link.bucket.to_string())?;
        self.has_feeds.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Publishes the log's last snapshot, sends again any chunk that is missing or spoiled, and removes what has been
    /// unused for the grace. Erases go on while a table is sent.
    fn tidy_log(&self) -> Result<()> {
        let link = &*self.link;
        let mut inventory = self.log_files.lock();
        let published = self.with_claim(|claim| Ok(claim.head.base.clone()))?;
        let (listed, base) = link.log_lane.note(link.list_log().and_then(|listed| {
            inventory.take_listing(&listed);
            Ok((listed, inventory.send_base(link, &published)?))
        }))?;
        // The chunks are read without the claim, so that `resend` has only the faulty ones to read with it.
        let unchecked = self.with_claim(|claim| Ok(claim.unchecked(link, &listed, claim.sent.number)))?;
        let slots = link.log_lane.note(link.slots_of(&unchecked))?;
        let published = self.with_claim(|claim| {
            claim.note_whole(&listed, &unchecked, &slots);
            let base = base.filter(|base| base.place.number >= claim.head.base.place.number);
            claim.publish(link, |head| {
                if let Some(base) = base {
                    head.base = base;
                }
            })?;
            if !claim.resend(link, &listed, claim.sent.number)? {
                return Err(taken_over(link, claim.sent.version));
            }
            Ok(claim.head.base.clone())
        })?;
        let own = link.store.log().base().unwrap_or_default();
        let tables: HashSet<_> = own.parts().chain(published.parts()).map(|part| part.path()).collect();
        let expired_audit = link.expired_audit(&listed);
        inventory.remove_unused(link, self.grace, |path| match chunks::number(path) {
            // The last chunk always stays. It tells a stalled loader that it has lost the log, if the pointer cannot.
            Some(number) => number >= published.place.number,
            None if let Some(name) = Audit::file_at(path) => !expired_audit.contains(name),
            None => tables.contains(path),
        });
        *self.log_tidied.lock() = Instant::now();
        Ok(())
    }

    /// Sends what the bucket lacks of the current view, and names that view in the pointer. If it `tidies`, it starts
    /// from a new listing and ends by removing unused files.
    fn publish_feeds(&self, sent: &mut SentFeeds, tidies: bool) -> Result<()> {
        let (link, started) = (&*self.link, Instant::now());
        if tidies || !sent.is_listed {
            sent.list(link)?;
        }
        let outcome = sent.send(link, tidies);
        // An upload that failed may have left anything in the bucket.
        sent.is_listed &= matches!(outcome, Ok(_) | Err(FleetError::NotYet(_)));
        let (manifest, used) = outcome?;
        let (is_new, is_in_doubt) = self.with_claim(|claim| {
            let is_new = claim.head.manifest != manifest;
            claim.publish(link, |head| {
                head.manifest = manifest.clone();
                head.is_placeholder = false;
            })?;
            Ok((is_new, std::mem::take(&mut claim.doubts_feeds)))
        })?;
        if is_in_doubt {
            sent.is_listed = false;
            return self.publish_feeds(sent, tidies);
        }
        if is_new {
            tracing::info!(version = manifest.version, "published");
        }
        link.feeds_lane.catch_up(started, || link.store.view().manifest == manifest);
        if let Some(used) = used {
            sent.remove_unused(link, self.grace, &used);
        }
        Ok(())
    }
}

/// Repeats `attempt`, with a rest after each failure, until it fails in a way that must stop the loader.
fn keep_trying(mut attempt: impl FnMut() -> Result<()>) -> FleetError {
    let mut rest = RETRY_AFTER;
    loop {
        match attempt() {
            Ok(()) => rest = RETRY_AFTER,
            Err(error @ FleetError::Foreign(_)) => return error,
            Err(FleetError::Bucket(_)) => std::thread::sleep(RETRY_AFTER),
            Err(_) => {
                std::thread::sleep(rest);
                rest = LONGEST_REST.min(2 * rest);
            }
        }
    }
}

//! A replica's side. One thread follows the log and the pointer, and another fetches the feeds that the pointer names.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::confirmation::Confirmation;
use super::error::{FleetError, Result};
use super::head::{Head, POINTER};
use super::link::Link;
use super::standing::FleetStatus;
use crate::bucket::{Bucket, Pointer};
use crate::store::{Extent, Manifest, Store, StoreError};

/// How often it asks for the next chunk.
const LOG_INTERVAL: Duration = Duration::from_millis(250);
/// After a failed fetch a replica rests this many times as long as the try took, so that a whole fleet does not
/// download a large table in a loop.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(60);
/// How often one poll starts over because the loader has moved on under it.
const TRIES_A_POLL: usize = 3;

pub struct Follower {
    link: Link,
    interval: Duration,
    /// Held while the log is followed. It has the pointer as it was last read, and what that says.
    last_read: Mutex<Option<(Pointer, Head)>>,
    /// The newest manifest whose log the store has.
    wanted: Mutex<Option<Manifest>>,
    loader_seen_unix_s: Mutex<Option<i64>>,
    /// Held while feeds are fetched.
    fetching: Mutex<()>,
    /// Gets a message after each poll of the log, which wakes the thread that fetches feeds.
    polled: (Sender<()>, Receiver<()>),
    /// The log has been polled since the replica started, whether or not that worked.
    has_looked: AtomicBool,
    /// The bucket is known to have more of the log than the store has, or a damaged file that may hide more.
    knows_of_more: AtomicBool,
}

impl Follower {
    /// `interval` is the wait between reads of the pointer.
    pub fn new(
        store: Arc<Store>,
        bucket: Bucket,
        interval: Duration,
        max_lag: Option<Duration>,
    ) -> Result<Follower, StoreError> {
        store.become_replica()?;
        let link = Link::new(store, bucket, max_lag);
        Ok(Follower {
            interval: link.confirmation.interval(interval),
            link,
            last_read: Mutex::default(),
            wanted: Mutex::default(),
            loader_seen_unix_s: Mutex::default(),
            fetching: Mutex::default(),
            polled: crossbeam_channel::bounded(1),
            has_looked: AtomicBool::new(false),
            knows_of_more: AtomicBool::new(false),
        })
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.link.store
    }

    pub fn confirmation(&self) -> &Arc<Confirmation> {
        &self.link.confirmation
    }

    pub fn status(&self) -> FleetStatus {
        FleetStatus { loader_seen_unix_s: *self.loader_seen_unix_s.lock(), ..self.link.status("replica") }
    }

    /// Whether a replica that is starting may answer from what it has.
    pub fn may_serve(&self) -> bool {
        self.has_looked.load(Ordering::SeqCst) && !self.knows_of_more.load(Ordering::SeqCst)
    }

    /// Applies all of the published log, and reads the pointer.
    pub fn poll_log(&self) -> Result<()> {
        let outcome = self.catch_up(&mut self.last_read.lock());
        self.has_looked.store(true, Ordering::SeqCst);
        let _ = self.polled.0.try_send(());
        self.link.log_lane.note(outcome)
    }

    /// Swaps to the feeds that the pointer named when it was last read, if they are new.
    pub fn poll_feeds(&self) -> Result<()> {
        let _fetching = self.fetching.lock();
        let Some(wanted) = self.wanted.lock().clone() else { return Ok(()) };
        let events = self.link.fetch_events(true);
        self.link.feeds_lane.note(self.fetch(&wanted).and(events))
    }

    /// `polled` is called after each read of the pointer.
    pub fn keep_following_log(&self, polled: impl Fn()) -> ! {
        let mut pointer_due = Instant::now();
        loop {
            let started = Instant::now();
            if started >= pointer_due {
                let rest = rest_after(self.poll_log(), started);
                pointer_due = Instant::now() + self.interval.max(rest);
                polled();
            } else if let Some(last_read) = self.last_read.try_lock() {
                // Whatever is wrong, the next read of the pointer reports it.
                let _ = self.read_on(&last_read);
            }
            std::thread::sleep((started + LOG_INTERVAL).min(pointer_due).saturating_duration_since(Instant::now()));
        }
    }

    /// `polled` is called after each try.
    pub fn keep_following_feeds(&self, polled: impl Fn()) -> ! {
        loop {
            let _ = self.polled.1.recv();
            let started = Instant::now();
            let rest = rest_after(self.poll_feeds(), started);
            polled();
            std::thread::sleep(rest);
        }
    }

    /// Brings the store's log to the end of the published one, and confirms it.
    ///
    /// A number whose chunk has been removed looks free. So the log is whole only if a pointer that was read after the
    /// last chunk was asked for has its base no further on.
    fn catch_up(&self, last_read: &mut Option<(Pointer, Head)>) -> Result<()> {
        let (link, started) = (&self.link, Instant::now());
        for _ in 0..TRIES_A_POLL {
            let asked_unix_s = link.store.clock().unix_s();
            let had_chunks = last_read.as_ref().is_none_or(|(_, head)| head.has_chunks());
            let chunks_read = match self.read_on(last_read) {
                Err(error @ FleetError::Bucket(_)) => return Err(error),
                other => other,
            };
            let head = self.read_head(last_read)?;
            link.check_identity(&head.manifest)?;
            *self.loader_seen_unix_s.lock() = Some(head.written_unix_s).filter(|unix_s| *unix_s > 0);
            if chunks_read.is_ok()
                && head.has_chunks()
                && link.store.log().state().place.number < head.base.place.number
            {
                // The chunks up to a new base may have come just now. Reading them is far cheaper than a jump.
                if let Err(error @ FleetError::Bucket(_)) = link.read_on() {
                    return Err(error);
                }
            }
            let has_all = link.is_on_chain(head).inspect_err(|error| self.note_trouble(error))?;
            if !has_all || link.needs_base(head) {
                self.knows_of_more.store(true, Ordering::SeqCst);
                link.move_to(&head.base)?;
                continue;
            }
            let must_look_again = chunks_read.is_err() || (head.has_chunks() && !had_chunks);
            if must_look_again || link.store.log().state().place.number < head.end.number {
                self.knows_of_more.store(true, Ordering::SeqCst);
                link.read_to_end(head)?;
                if must_look_again {
                    continue;
                }
            }
            link.store.log().mark_caught_up();
            link.confirmation.renew(&link.store, asked_unix_s);
            self.knows_of_more.store(false, Ordering::SeqCst);
            link.log_lane.catch_up(started, || true);
            return self.take_manifest(&head.manifest);
        }
        Err(FleetError::NotYet(format!("the log at {} moves on faster than it can be read", link.bucket)))
    }

    /// Applies the next chunks, unless the pointer was last seen to be of a format that has none.
    fn read_on(&self, last_read: &Option<(Pointer, Head)>) -> Result<()> {
        if last_read.as_ref().is_none_or(|(_, head)| head.has_chunks()) { self.link.read_on() } else { Ok(()) }
    }

    fn note_trouble(&self, error: &FleetError) {
        if matches!(error, FleetError::Damaged { .. }) {
            self.knows_of_more.store(true, Ordering::SeqCst);
        }
    }

    fn read_head<'a>(&self, last_read: &'a mut Option<(Pointer, Head)>) -> Result<&'a Head> {
        let bucket = &self.link.bucket;
        let nothing = || FleetError::NotYet(format!("nothing is published at {bucket}"));
        let pointer = bucket.pointer(POINTER)?.ok_or_else(nothing)?;
        let head = match last_read.take() {
            Some((known, head)) if known == pointer => head,
            _ => Head::decode(&self.link, &pointer)?,
        };
        Ok(&last_read.insert((pointer, head)).1)
    }

    /// Hands a manifest to the thread that fetches feeds. It fails if the loader has lost opt-outs.
    fn take_manifest(&self, published: &Manifest) -> Result<()> {
        let (link, log) = (&self.link, self.link.store.log().state());
        *link.published_version.lock() = Some(log.version_with(published.version));
        if *published != link.store.view().manifest || log.events.lacks_tables() {
            link.feeds_lane.fall_behind();
        }
        *self.wanted.lock() = Some(published.clone());
        match log.opt_outs.mark_count().saturating_sub(log.place.opt_outs) {
            0 => Ok(()),
            lost => Err(FleetError::NotYet(format!(
                "{} lacks {lost} of this replica's opt-outs, which other servers may not have; erase those listeners \
                 again on the loader. If this error stays, empty this replica's data folder",
                link.bucket
            ))),
        }
    }

    fn fetch(&self, published: &Manifest) -> Result<()> {
        let (link, started) = (&self.link, Instant::now());
        let view = link.store.view();
        if *published != view.manifest || view.has_damage() {
            self.check_version(&view.manifest, published)?;
            drop(view);
            link.store.copy_in(published, Extent::Served, &|parts| link.fetch(parts))?;
            tracing::info!(version = published.version, "serving what is published");
        }
        link.feeds_lane.catch_up(started, || self.wanted.lock().as_ref() == Some(published));
        Ok(())
    }

    /// Refuses a manifest that would take this replica's version back, or give the same version other contents.
    fn check_version(&self, own: &Manifest, published: &Manifest) -> Result<()> {
        let (bucket, version) = (&self.link.bucket, published.version);
        if !published.scanned {
            return Err(FleetError::NotYet(format!("the loader of {bucket} has not ended its first scan")));
        }
        if version < own.version {
            return Err(FleetError::Foreign(format!(
                "{bucket} has gone back to version {version}; {} stays",
                own.version
            )));
        }
        if version == own.version && (&published.feeds, &published.layers) != (&own.feeds, &own.layers) {
            return Err(FleetError::Foreign(format!(
                "{bucket} has another version {version} than this one, which stays"
            )));
        }
        Ok(())
    }
}

fn rest_after(outcome: Result<()>, started: Instant) -> Duration {
    match outcome {
        Err(FleetError::Damaged { .. } | FleetError::Store(_)) => LONGEST_REST.min(started.elapsed() * REST_FACTOR),
        _ => Duration::ZERO,
    }
}

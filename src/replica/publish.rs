//! A loader's side. One thread sends the log, and another the feeds, so that an opt-out never waits for a table.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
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
use super::standing::FleetStatus;
use super::upload::Inventory;
use crate::bucket::Bucket;
use crate::store::{Base, Extent, Manifest, Part, Store, View, feed_folder};

const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct Publisher {
    link: Arc<Link>,
    /// How long a file stays after the pointer has stopped naming it.
    grace: Duration,
    /// The pointer has been read, or found not to be there.
    reached: AtomicBool,
    has_log: AtomicBool,
    has_feeds: AtomicBool,
    /// It is never held while a feed's files are sent. There is none until the loader has joined.
    claim: Mutex<Option<Claim>>,
    /// Held through a round of publishing the feeds. It is taken before `claim`.
    sent: Mutex<Sent>,
    /// Each has a message while its lane is owed a round.
    log_owed: (Sender<()>, Receiver<()>),
    feeds_owed: (Sender<()>, Receiver<()>),
}

#[derive(Default)]
struct Sent {
    inventory: Inventory,
    is_listed: bool,
    /// The roots of the feeds that the bucket is known to have whole.
    roots: HashSet<String>,
}

impl Publisher {
    pub fn new(store: Arc<Store>, bucket: Bucket, grace: Duration, max_lag: Option<Duration>) -> Publisher {
        let link = Arc::new(Link::new(store.clone(), bucket, max_lag));
        let (log_owed, feeds_owed) = (crossbeam_channel::bounded(1), crossbeam_channel::bounded(1));
        let (weak, owe) = (Arc::downgrade(&link), feeds_owed.0.clone());
        store.watch(move || {
            weak.upgrade().inspect(|link| link.feeds_lane.fall_behind());
            let _ = owe.try_send(());
        });
        let (weak, owe) = (Arc::downgrade(&link), log_owed.0.clone());
        store.log().watch(move || {
            weak.upgrade().inspect(|link| link.log_lane.fall_behind());
            let _ = owe.try_send(());
        });
        let (reached, has_log, has_feeds, claim, sent) = Default::default();
        Publisher { link, grace, reached, has_log, has_feeds, claim, sent, log_owed, feeds_owed }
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

    /// While the bucket is away, the stored data is the best there is. Once it answers, it may have what the store
    /// lacks.
    pub fn may_serve(&self) -> bool {
        !self.reached.load(Ordering::SeqCst) || self.has_feeds()
    }

    /// Claims the location, and adopts the feeds that are published there unless the store has grown from them.
    pub fn join(&self) -> Result<()> {
        if self.has_feeds() {
            return Ok(());
        }
        self.with_claim(|_| Ok(()))?;
        let _sent = self.sent.lock();
        self.note_feeds(self.adopt())
    }

    /// Returns once every earlier opt-out is published.
    pub fn publish_log(&self) -> Result<()> {
        let number = self.link.store.log().state().place.number;
        self.with_claim(|claim| if claim.covers(number) { Ok(()) } else { claim.send(&self.link, false) })
    }

    /// Returns once every earlier change is published.
    pub fn publish(&self) -> Result<()> {
        self.join()?;
        self.note_feeds(self.round(&mut self.sent.lock(), false))
    }

    /// Like `publish`, but it starts from a listing of the bucket: it sends again what is missing or spoiled there, and
    /// removes what has been unused for the grace.
    pub fn publish_and_tidy(&self) -> Result<()> {
        self.join()?;
        self.note_feeds(self.round(&mut self.sent.lock(), true))
    }

    /// Fetches a feed's missing and damaged files from the bucket, which has them if they were published.
    pub fn mend(&self, feed: &str) -> Result<()> {
        self.link.store.mend_feed(feed, &|parts| self.link.fetch(parts))
    }

    /// Sends each chunk and the heartbeats, and tries again after a failure. It returns why this loader must stop.
    pub fn keep_publishing_log(&self) -> FleetError {
        let interval = self.link.confirmation.interval(HEARTBEAT);
        keep_trying(|| {
            if self.log_owed.1.recv_timeout(interval).is_err() {
                return self.with_claim(|claim| claim.send(&self.link, claim.is_beat_due()));
            }
            self.with_claim(|claim| match claim.covers(self.link.store.log().state().place.number) {
                true if self.link.log_lane.error().is_none() && !claim.is_beat_due() => Ok(()),
                _ => claim.send(&self.link, claim.is_beat_due()),
            })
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
        let (link, mut claim, started) = (&*self.link, self.claim.lock(), Instant::now());
        let outcome = self.claimed(&mut claim).and_then(|claim| {
            let result = work(claim)?;
            let log = link.store.log();
            link.log_lane.catch_up(started, || claim.covers(log.state().place.number));
            let state = log.state();
            if claim.covers(state.place.number) {
                *link.published_version.lock() = Some(state.version_with(claim.head.manifest.version));
            }
            if log.base().is_some_and(|base| base.place.number > claim.head.base.place.number) {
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
        self.reached.store(true, Ordering::SeqCst);
        let claim = claim.insert(self.link.join(found)?);
        self.has_log.store(true, Ordering::SeqCst);
        let _ = self.feeds_owed.0.try_send(());
        Ok(claim)
    }

    fn note_feeds(&self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() {
            let _ = self.feeds_owed.0.try_send(());
        }
        self.link.feeds_lane.note(outcome)
    }

    /// Deliveries that were never published are still in the inbox, and no other change of feeds was acknowledged.
    fn adopt(&self) -> Result<()> {
        let (link, published) = (&*self.link, self.head_says(|claim| claim.head.manifest.clone()));
        if !self.has_feeds() && link.must_adopt(&published) {
            tracing::info!(own = link.store.version(), published = published.version, "adopting what is published");
            link.store.copy_in(&published, Extent::Whole, &|parts| link.fetch(parts))?;
        }
        link.store.note_location(&link.bucket.to_string())?;
        self.has_feeds.store(true, Ordering::SeqCst);
        Ok(())
    }

    fn head_says<T>(&self, read: impl FnOnce(&Claim) -> T) -> T {
        read(self.claim.lock().as_ref().expect("the loader has joined"))
    }

    fn round(&self, sent: &mut Sent, tidies: bool) -> Result<()> {
        let (link, started) = (&*self.link, Instant::now());
        let listed = if tidies || !sent.is_listed { Some(link.list()?) } else { None };
        if let Some(listed) = &listed {
            sent.inventory.take_listing(listed);
            sent.roots.clear();
            sent.is_listed = true;
        }

        // The log's tables go first and alone, so that no trouble with a feed holds them up.
        let published = self.head_says(|claim| claim.head.base.clone());
        if let Some(base) = sent.inventory.send_base(link, &published)?.filter(|base| *base != published) {
            self.with_claim(|claim| claim.publish(link, |head| head.base = later(&head.base, base)))?;
        }
        if let Some(listed) = &listed {
            self.with_claim(|claim| {
                claim.resend(link, listed)?.then_some(()).ok_or_else(|| taken_over(link, claim.sent.version))
            })?;
        }

        let (manifest, used) = self.send_feeds(sent, tidies).inspect_err(|_| sent.is_listed = false)?;
        let is_new = self.head_says(|claim| claim.head.manifest != manifest);
        self.with_claim(|claim| claim.publish(link, |head| head.manifest = manifest.clone()))?;
        if is_new {
            tracing::info!(version = manifest.version, "published");
        }
        link.feeds_lane.catch_up(started, || link.store.view().manifest == manifest);
        if let Some(used) = used {
            self.remove_unused(&mut sent.inventory, used);
        }
        Ok(())
    }

    /// Sends what the bucket lacks of the current view, and returns its manifest. If asked, it also returns what the
    /// view uses.
    fn send_feeds(&self, sent: &mut Sent, with_used: bool) -> Result<(Manifest, Option<Used>)> {
        let link = &*self.link;
        loop {
            let view = link.store.view();
            let changed = Vec::from_iter(view.feeds.values().filter(|feed| !sent.roots.contains(feed.root_name())));
            // Without its state a feed's files cannot be sent, so it must be published already.
            if let Some(feed) = changed.iter().find(|feed| feed.state_lost && !sent.inventory.has(&feed.root())) {
                let (name, damage) = (feed.name(), feed.damage.as_deref().unwrap_or_default());
                return Err(FleetError::NotYet(format!("no feed is published while {name} is damaged: {damage}")));
            }
            let parts = changed.iter().flat_map(|feed| feed.parts(Extent::Whole)).chain(view.parts_outside_feeds());
            let parts = Vec::from_iter(parts);
            parts.iter().for_each(|part| sent.inventory.mark_used(part));
            let files = match sent.inventory.open_lacking(link, parts.into_iter()) {
                Ok(files) => files,
                // A commit has come between, and has removed a file.
                Err(_) if !Arc::ptr_eq(&view, &link.store.view()) => continue,
                Err(error) => return Err(error),
            };
            let root_paths: HashSet<_> = changed.iter().map(|feed| feed.root().path()).collect();
            let root_names = Vec::from_iter(changed.iter().map(|feed| feed.root_name().to_owned()));
            let (manifest, used) = (view.manifest.clone(), with_used.then(|| Used::by(&view)));
            // The old tables must be free to go while these files are sent.
            drop(view);

            // Roots go last, so that one which is in the bucket has had all of its files sent.
            let (roots, others) = files.into_iter().partition(|(part, _)| root_paths.contains(&part.path()));
            sent.inventory.send(link, others)?;
            sent.inventory.send(link, roots)?;
            sent.roots.extend(root_names);
            return Ok((manifest, used));
        }
    }

    fn remove_unused(&self, inventory: &mut Inventory, mut used: Used) {
        let published = self.head_says(|claim| claim.head.base.clone());
        let tables = self.link.store.log().base().into_iter().chain([published.clone()]).flat_map(|base| base.tables);
        used.paths.extend(tables.map(|table| Part::of_opt_outs(&table).path()));
        inventory.remove_unused(&self.link, self.grace, |path| match chunks::number(path) {
            // The last chunk always stays. It tells a stalled loader that it has lost the log, if the pointer cannot.
            Some(number) => number >= published.place.number,
            None => used.paths.contains(path) || used.folders.iter().any(|folder| Path::new(path).starts_with(folder)),
        });
    }
}

/// The published files that a view needs.
struct Used {
    paths: HashSet<String>,
    /// The folders of feeds whose state cannot be read. Any file in them may be in use.
    folders: Vec<PathBuf>,
}

impl Used {
    fn by(view: &View) -> Used {
        let parts = view.feeds.values().flat_map(|feed| feed.parts(Extent::Whole)).chain(view.parts_outside_feeds());
        let lost = view.feeds.values().filter(|feed| feed.state_lost);
        Used {
            paths: parts.map(|part| part.path()).collect(),
            folders: lost.map(|feed| feed_folder(feed.name())).collect(),
        }
    }
}

fn later(one: &Base, other: Base) -> Base {
    if other.place.number >= one.place.number { other } else { one.clone() }
}

fn keep_trying(round: impl Fn() -> Result<()>) -> FleetError {
    loop {
        match round() {
            Ok(()) => {}
            Err(error @ FleetError::Foreign(_)) => return error,
            Err(_) => std::thread::sleep(RETRY_AFTER),
        }
    }
}

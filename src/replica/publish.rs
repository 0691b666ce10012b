//! A loader's side: uploads what the bucket lacks, replaces the pointer, and removes what no pointer needs.
//!
//! Each round starts from the pointer and a listing, and not from memory. So a crash, a lost answer and a file that
//! was removed from the bucket all need no code of their own.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::{FleetError, FleetStatus, Result, Standing, fetch, pointer, transfer};
use crate::bucket::{Bucket, Object, Pointer};
use crate::model::Key;
use crate::store::{Extent, KeyRange, MANIFEST, Manifest, Part, Store, feed_folder};

const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct Publisher {
    store: Arc<Store>,
    bucket: Bucket,
    /// How long a file stays after the pointer has stopped naming it.
    grace: Duration,
    /// The pointer has been read, or found not to be there.
    reached: AtomicBool,
    joined: AtomicBool,
    /// Held through a round.
    memory: Mutex<Memory>,
    standing: Arc<Standing>,
    /// Has a message while a round is owed.
    owed: (Sender<()>, Receiver<()>),
}

#[derive(Default)]
struct Memory {
    /// Each published file's stamp when it was first listed. Another stamp means that someone has overwritten it.
    stamps: HashMap<String, String>,
    /// When each file was first found to be of no more use. A restart only makes it stay longer.
    unused_since: HashMap<String, Instant>,
    /// Opt-outs that the store had before it adopted what was published, until they are in it again.
    carried: Vec<Key>,
}

/// The store at one commit, with the files that the bucket lacks held open against later commits.
struct Snapshot {
    manifest: Manifest,
    parts: BTreeMap<String, Part>,
    lacking: Vec<(Part, File)>,
    /// The folders of feeds whose state cannot be read. Any file in them may be in use.
    unknown: Vec<PathBuf>,
}

type Listed = HashMap<String, Object>;

impl Publisher {
    pub fn new(store: Arc<Store>, bucket: Bucket, grace: Duration) -> Publisher {
        let (standing, owed) = (Arc::new(Standing::new("loader")), crossbeam_channel::bounded(1));
        let (behind, owe) = (standing.clone(), owed.0.clone());
        store.watch(Box::new(move |_| {
            behind.fall_behind();
            let _ = owe.try_send(());
        }));
        let (reached, joined) = Default::default();
        Publisher { store, bucket, grace, reached, joined, memory: Mutex::default(), standing, owed }
    }

    pub fn status(&self) -> FleetStatus {
        self.standing.status(&self.bucket)
    }

    /// Whether the store is known to have all that is published. Until then nothing may change it.
    pub fn has_joined(&self) -> bool {
        self.joined.load(Ordering::SeqCst)
    }

    /// While the bucket is away, the stored data is the best there is. Once it answers, it may have opt-outs that the
    /// store lacks.
    pub fn may_serve(&self) -> bool {
        !self.reached.load(Ordering::SeqCst) || self.has_joined()
    }

    /// Adopts what is published, unless the store has grown from it.
    pub fn join(&self) -> Result<()> {
        if self.has_joined() { Ok(()) } else { self.with_turn(|_| Ok(())) }
    }

    /// Returns once every earlier commit is published.
    pub fn publish(&self) -> Result<()> {
        self.with_turn(|memory| self.round(memory))
    }

    /// Publishes each commit, and tries again after a failure. It returns why this loader must stop.
    pub fn keep_publishing(&self) -> FleetError {
        loop {
            let _ = self.owed.1.recv();
            match self.publish() {
                Ok(()) => {}
                Err(error @ FleetError::Foreign(_)) => return error,
                Err(_) => std::thread::sleep(RETRY_AFTER),
            }
        }
    }

    fn with_turn(&self, work: impl FnOnce(&mut Memory) -> Result<()>) -> Result<()> {
        let memory = &mut *self.memory.lock();
        let joined = if self.has_joined() { Ok(()) } else { self.adopt(memory) };
        self.standing.note(joined.and_then(|()| work(memory))).inspect_err(|_| {
            let _ = self.owed.0.try_send(());
        })
    }

    fn adopt(&self, memory: &mut Memory) -> Result<()> {
        let found = self.bucket.pointer(pointer::PATH)?;
        self.reached.store(true, Ordering::SeqCst);
        self.check_location(found.is_some())?;
        let published = found.map(|found| pointer::decode(&self.bucket, &found)).transpose();
        let published = published.map_err(|error| match error {
            FleetError::Damaged { .. } => FleetError::NotYet(format!(
                "{error}; this loader cannot tell whether it lacks opt-outs until the file is restored, or deleted if \
                 this disk is the newest"
            )),
            error => error,
        })?;
        if let Some(published) = published.filter(|published| !self.store.has_published(published)) {
            let own = self.store.view();
            tracing::info!(own = own.version(), published = published.version, "adopting what is published");
            let opt_outs = own.opt_outs.clone();
            drop(own);
            fetch::copy(&self.bucket, &self.store, published.clone(), Extent::Whole)?;
            // Deliveries that were never published are still in the inbox. Opt-outs are nowhere else.
            let adopted = self.store.view();
            opt_outs.scan(KeyRange::ALL, |key| memory.carried.extend((!adopted.opt_outs.contains(key)).then_some(key)));
            self.store.note_published([&published])?;
        }
        if !memory.carried.is_empty() {
            self.store.erase(&memory.carried)?;
            memory.carried = vec![];
        }
        self.store.note_location(&self.bucket.to_string())?;
        self.joined.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Publishing removes the files that it does not know, so it must not begin among another store's.
    fn check_location(&self, has_pointer: bool) -> Result<()> {
        let location = self.bucket.to_string();
        let why = if self.bucket.find(MANIFEST)?.is_some() {
            "is a data folder; publish to a place of its own"
        } else if !has_pointer && !self.store.publishes_to(&location) && !self.list()?.is_empty() {
            "has a store's files but no pointer, and this store has not published there; restore the pointer, or \
             publish to an empty place"
        } else {
            return Ok(());
        };
        Err(FleetError::Foreign(format!("{location} {why}")))
    }

    fn round(&self, memory: &mut Memory) -> Result<()> {
        let started = Instant::now();
        let (found, published) = self.own_pointer()?;
        let mut listed = self.list()?;
        let Snapshot { manifest, parts, lacking, unknown } = self.snapshot(&listed, published.as_ref(), memory)?;
        if !lacking.is_empty() {
            let sent: Vec<String> = lacking.iter().map(|(part, _)| part.path()).collect();
            transfer(lacking, |(part, file)| {
                self.store.check_part(&part, &file)?;
                Ok(self.bucket.upload(&part.path(), &file)?)
            })?;
            sent.iter().for_each(|path| drop(memory.stamps.remove(path)));
            listed = self.list()?;
        }
        memory.stamps.retain(|path, _| listed.contains_key(path));
        for (path, object) in &listed {
            memory.stamps.entry(path.clone()).or_insert_with(|| object.stamp.clone());
        }
        if published.as_ref() != Some(&manifest) {
            self.store.note_published(published.iter().chain([&manifest]))?;
            if self.bucket.swap(pointer::PATH, found.as_ref(), &pointer::encode(&manifest))?.is_none() {
                // It stops this loader, unless the write that came first was an earlier one of its own.
                self.own_pointer()?;
                return Err(FleetError::NotYet(format!("the pointer of {} changed while it was written", self.bucket)));
            }
            tracing::info!(version = manifest.version, "published");
        }
        let mut known = self.standing.known.lock();
        known.published_version = Some(manifest.version);
        known.behind_since = (self.store.view().manifest != manifest).then_some(started);
        drop(known);
        let is_unknown = |path: &String| unknown.iter().any(|folder| Path::new(path).starts_with(folder));
        self.remove_unused(listed.into_keys().filter(|path| !parts.contains_key(path) && !is_unknown(path)), memory);
        Ok(())
    }

    /// The pointer, and its manifest unless it is damaged. It fails if another loader wrote it.
    fn own_pointer(&self) -> Result<(Option<Pointer>, Option<Manifest>)> {
        let found = self.bucket.pointer(pointer::PATH)?;
        let published = match found.as_ref().map(|found| pointer::decode(&self.bucket, found)) {
            None | Some(Err(FleetError::Damaged { .. })) => return Ok((found, None)),
            Some(published) => published?,
        };
        if !self.store.has_published(&published) {
            return Err(FleetError::Foreign(format!(
                "another loader has published version {} to {}, so this one stops; run one loader for each location",
                published.version, self.bucket
            )));
        }
        Ok((found, Some(published)))
    }

    fn list(&self) -> Result<Listed> {
        let ours = self.bucket.list_if_there()?.objects.into_iter().filter(|object| Part::could_be_at(&object.path));
        Ok(ours.map(|object| (object.path.clone(), object)).collect())
    }

    fn snapshot(&self, listed: &Listed, published: Option<&Manifest>, memory: &Memory) -> Result<Snapshot> {
        let is_there = |path: &String, part: &Part| {
            let is_untouched = |object: &Object| memory.stamps.get(path).is_none_or(|stamp| *stamp == object.stamp);
            listed.get(path).is_some_and(|object| object.size == part.bytes() && is_untouched(object))
        };
        loop {
            let view = self.store.view();
            let mut unknown = vec![];
            // Without its state a feed's files cannot be sent, so it must be published already.
            for feed in view.feeds.values().filter(|feed| feed.state_lost) {
                let (name, damage) = (feed.name(), feed.damage.as_deref().unwrap_or_default());
                let file = &view.manifest.feeds[name];
                let state = Part::of_feed(name, file);
                if !is_there(&state.path(), &state) || published.is_some_and(|all| all.feeds.get(name) != Some(file)) {
                    return Err(FleetError::NotYet(format!("nothing is published while {name} is damaged: {damage}")));
                }
                unknown.push(feed_folder(name));
            }
            let parts = view.parts(Extent::Whole);
            let lacking = parts.iter().filter(|(path, part)| !is_there(path, part));
            match lacking.map(|(_, part)| Ok((part.clone(), self.store.open_part(part)?))).collect() {
                Ok(lacking) => return Ok(Snapshot { manifest: view.manifest.clone(), parts, lacking, unknown }),
                // A commit has come between, and has removed a file.
                Err(_) if !Arc::ptr_eq(&view, &self.store.view()) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// What cannot be removed is tried again in the next round. It does not make a commit any less published.
    fn remove_unused(&self, unused: impl Iterator<Item = String>, memory: &mut Memory) {
        let since = |path: &String| memory.unused_since.get(path).copied().unwrap_or_else(Instant::now);
        memory.unused_since = unused.map(|path| (path.clone(), since(&path))).collect();
        let due = memory.unused_since.iter().filter(|(_, since)| since.elapsed() >= self.grace);
        if let Err(error) = transfer(due.collect(), |(path, _)| Ok(self.bucket.delete(path)?)) {
            tracing::warn!(%error, "cannot remove an old published file");
        }
    }
}

//! Sends a store's write-once files to the bucket, and removes those that nothing needs any more.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::chunks;
use super::error::{FleetError, Result};
use super::link::Link;
use super::transfer::transfer;
use crate::bucket::Object;
use crate::store::{AUDIT, Audit, Base, EVENTS, OPT_OUTS, Part};

/// What a loader knows the bucket to have, so that a commit sends only what it changed. It goes stale if someone else
/// changes the bucket, until the next listing.
#[derive(Default)]
pub(super) struct Inventory {
    objects: HashMap<String, Object>,
    /// When each file was first found to be of no more use. A restart only makes it stay longer.
    unused_since: HashMap<String, Instant>,
    /// Files that someone has overwritten since they were sent or first listed.
    overwritten: HashSet<String>,
}

impl Link {
    /// The files of feeds and layers that the bucket has.
    pub fn list_feeds(&self) -> Result<Vec<Object>> {
        let mut objects = self.bucket.list_if_there()?.objects;
        objects.retain(|object| Part::could_be_at(&object.path));
        Ok(objects)
    }

    /// The log's chunks, tables and audit that the bucket has.
    pub fn list_log(&self) -> Result<Vec<Object>> {
        let mut objects = self.bucket.list_folder(chunks::FOLDER)?;
        objects.retain(|object| chunks::number(&object.path).is_some());
        objects.extend(self.bucket.list_folder(OPT_OUTS)?);
        objects.extend(self.bucket.list_folder(EVENTS)?);
        objects.extend(self.bucket.list_folder(AUDIT)?);
        Ok(objects)
    }

    /// [`Inventory::send_base`], for a caller that erases and writes are waiting for. Events' tables may be large, so it
    /// sends nothing if the bucket still has the published base and each chunk since.
    pub fn send_base_if_needed(&self, listed: &[Object], published: &Base) -> Result<Option<Base>> {
        let (mut inventory, chunks) = (Inventory::of(listed), chunks::among(listed));
        let can_wait = self.store.log().base().is_some_and(|own| {
            !own.events.is_empty()
                && published.parts().all(|part| inventory.has(&part))
                && (published.place.number + 1..=own.place.number).all(|number| chunks.contains_key(&number))
        });
        if can_wait { Ok(None) } else { inventory.send_base(self, published) }
    }
}

impl Inventory {
    pub fn of(listed: &[Object]) -> Inventory {
        let mut inventory = Inventory::default();
        inventory.take_listing(listed);
        inventory
    }

    pub fn take_listing(&mut self, listed: &[Object]) {
        let is_changed =
            |object: &&Object| self.objects.get(&object.path).is_some_and(|known| known.stamp != object.stamp);
        let changed = Vec::from_iter(listed.iter().filter(is_changed).map(|object| object.path.clone()));
        self.objects = listed.iter().map(|object| (object.path.clone(), object.clone())).collect();
        self.overwritten.extend(changed);
        self.overwritten.retain(|path| self.objects.contains_key(path));
    }

    pub fn has(&self, part: &Part) -> bool {
        let path = part.path();
        self.objects.get(&path).is_some_and(|object| object.size == part.bytes()) && !self.overwritten.contains(&path)
    }

    /// Opens those of `parts` that the bucket lacks. The handles outlast a commit that removes their files.
    pub fn open_lacking(&self, link: &Link, parts: impl Iterator<Item = Part>) -> Result<Vec<(Part, File)>> {
        let mut seen = HashSet::new();
        let mut files = vec![];
        for part in parts {
            if self.has(&part) {
                continue;
            }
            let is_first = seen.insert(part.path());
            if is_first {
                let file = link.store.open_part(&part)?;
                files.push((part, file));
            }
        }
        Ok(files)
    }

    pub fn send(&mut self, link: &Link, files: Vec<(Part, File)>) -> Result<()> {
        let inventory = Mutex::new(self);
        transfer(files, |(part, file)| {
            link.store.check_part(&part, &file)?;
            link.bucket.upload(&part.path(), &file)?;
            let object = link.find(&part)?;
            let mut inventory = inventory.lock();
            inventory.overwritten.remove(&object.path);
            inventory.objects.insert(object.path.clone(), object);
            Ok(())
        })
    }

    /// Sends the tables of the log's own base, and returns that base. It returns `None` if the log has no base, or one
    /// that is older than `published`.
    pub fn send_base(&mut self, link: &Link, published: &Base) -> Result<Option<Base>> {
        loop {
            let Some(base) = link.store.log().base().filter(|base| base.place.number >= published.place.number) else {
                return Ok(None);
            };
            // A table that this loader has yet to fetch came from the bucket, and a damaged one must not hold up the rest.
            let state = link.store.log().state();
            let mut parts = Vec::from_iter(base.opt_out_files().map(Part::of_opt_outs));
            for (feed, files) in &base.events.feeds {
                parts.extend(files.all().filter(|file| !state.events.lacks_file(feed, file)).map(Part::of_events));
            }
            drop(state);
            parts.iter().for_each(|part| self.mark_used(part));
            match self.open_lacking(link, parts.into_iter()) {
                Ok(files) => {
                    self.send(link, files)?;
                    // The chunks before a base may be removed, and the audit's files have their entries.
                    link.send_audit(self.objects.values(), &self.overwritten)?;
                    self.overwritten.retain(|path| Audit::file_at(path).is_none());
                    return Ok(Some(base));
                }
                // A snapshot has come between, and has removed a table.
                Err(FleetError::Store(_)) if link.store.log().base().as_ref() != Some(&base) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Removes what has not been `is_used` for `grace`. What cannot be removed now is tried again after the next
    /// listing.
    pub fn remove_unused(&mut self, link: &Link, grace: Duration, is_used: impl Fn(&str) -> bool) {
        let since = |path: &String| self.unused_since.get(path).copied().unwrap_or_else(Instant::now);
        let unused = self.objects.keys().filter(|path| !is_used(path));
        self.unused_since = unused.map(|path| (path.clone(), since(path))).collect();
        let due =
            Vec::from_iter(self.unused_since.iter().filter(|(_, since)| since.elapsed() >= grace).map(|due| due.0));
        // They are forgotten first, since a removal that seems to fail may have happened all the same.
        for path in &due {
            self.objects.remove(*path);
        }
        if let Err(error) = transfer(due, |path| Ok(link.bucket.delete(path)?)) {
            tracing::warn!(%error, "cannot remove an old published file");
        }
    }

    /// A file that is named again gets its whole grace once more.
    pub fn mark_used(&mut self, part: &Part) {
        self.unused_since.remove(&part.path());
    }
}

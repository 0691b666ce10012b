//! How a loader that starts takes over a location: it claims the pointer, takes in the published log, adds back the
//! opt-outs that only it has, and claims the next chunk. Each step is safe to be cut short, and to be repeated.

use super::chunks::{self, Slot};
use super::claim::Claim;
use super::error::{FleetError, Result};
use super::head::{Head, POINTER};
use super::link::Link;
use super::upload::Inventory;
use crate::bucket::{Object, Pointer};
use crate::store::{Base, Extent, MANIFEST, Manifest, Part, Place};

/// What an operator writes in a chunk's place, to go on without opt-outs that cannot be read.
const LOST: &[u8] = b"lost";

impl Link {
    /// `found` is the pointer as it has just been read.
    pub fn join(&self, found: Option<Pointer>) -> Result<Claim> {
        self.check_location(found.is_some())?;
        let (log, has_pointer) = (self.store.log(), found.is_some());
        let mut claim = match found {
            Some(found) => self.claim_pointer(&found)?,
            None => self.first_claim()?,
        };
        // No change that is missing from this listing can have been acknowledged.
        let listed = self.list()?;
        let fault = if has_pointer { self.take_in_log(&mut claim, &listed)? } else { None };

        let place = log.state().place.clone();
        let highest = chunks::among(&listed).into_keys().fold(place.number.max(claim.head.end.number), u64::max);
        let has_strays = if has_pointer { highest > place.number || fault.is_some() } else { !listed.is_empty() };
        if has_strays {
            self.salvage(&listed, has_pointer.then_some(highest), fault)?;
        }
        let starts_anew = has_strays || log.state().opt_outs.count() != place.opt_outs;
        if starts_anew {
            log.start_chain(highest + 1);
        }
        claim.sent = log.state().place.clone();
        log.mark_sent(claim.sent.number);
        if starts_anew || !has_pointer {
            self.publish_own_base(&mut claim, &listed)?;
        } else if log.base().is_none_or(|base| base.place.number < claim.head.base.place.number) {
            // Without a snapshot of its own, this loader could not mend the published one.
            let _ = log.snapshot();
        }

        let chunk = log.claim();
        if !self.put_chunk(&chunk, None)? {
            return Err(FleetError::NotYet(format!("the log at {} grew while this loader claimed it", self.bucket)));
        }
        claim.sent = chunk.place.clone();
        log.take(vec![chunk]);
        claim.send(self, true)?;
        Ok(claim)
    }

    /// Whether the store lacks what a published manifest has.
    pub fn must_adopt(&self, published: &Manifest) -> bool {
        Extent::of(self.store.data()) == Extent::Served || !self.store.view().manifest.descends_from(published)
    }

    /// Publishing removes the files that it does not know, so it must not begin among another store's.
    fn check_location(&self, has_pointer: bool) -> Result<()> {
        let location = self.bucket.to_string();
        let why = if self.bucket.find(MANIFEST)?.is_some() {
            "is a data folder; publish to a place of its own"
        } else if has_pointer {
            return Ok(());
        } else if Extent::of(self.store.data()) == Extent::Served && !self.store.is_blank() {
            "has no store to fetch the history from, and this is a replica's data folder, which has none; give the \
             location that it followed"
        } else if self.store.location().as_ref() != Some(&location) && !self.list()?.is_empty() {
            "has a store's files but no pointer, and this store has not published there; restore the pointer, or \
             publish to an empty place"
        } else {
            return Ok(());
        };
        Err(FleetError::Foreign(format!("{location} {why}")))
    }

    /// From here on, an earlier loader can acknowledge nothing.
    fn claim_pointer(&self, found: &Pointer) -> Result<Claim> {
        let head = Head::decode(self, found).map_err(|error| match error {
            FleetError::Damaged { ref path, .. } if path.ends_with(POINTER) => FleetError::NotYet(format!(
                "{error}; this loader cannot tell what it lacks until the file is restored, or deleted if this disk is \
                 the newest"
            )),
            error => error,
        })?;
        self.check_identity(&head.manifest)?;
        self.store.log().count_from(self.must_adopt(&head.manifest).then_some(head.manifest.version));
        let head = Head { loader: self.store.log().writer().to_owned(), ..head };
        match self.bucket.swap(POINTER, Some(found), &head.encode())? {
            Some(pointer) => Ok(Claim::new(head, Some(pointer))),
            None => Err(FleetError::NotYet(format!("the pointer of {} changed while it was claimed", self.bucket))),
        }
    }

    /// The first pointer names no feed, so that opt-outs need not wait for the tables to go up.
    fn first_claim(&self) -> Result<Claim> {
        self.store.note_location(&self.bucket.to_string())?;
        self.store.log().count_from(None);
        let (manifest, loader) = (self.store.view().manifest.blank(), self.store.log().writer().to_owned());
        Ok(Claim::new(Head { manifest, loader, written_unix_s: 0, base: Base::default(), end: Place::default() }, None))
    }

    /// Brings the store's log to the end of the published one. It returns the damage that kept it from there, if any.
    fn take_in_log(&self, claim: &mut Claim, listed: &[Object]) -> Result<Option<FleetError>> {
        let is_forked = !self.send_own_chain(claim, listed)?;
        let catch_up = || {
            if is_forked || !self.is_on_chain(&claim.head)? {
                self.move_to(&claim.head.base)?;
            }
            self.read_to_end(&claim.head)
        };
        match catch_up() {
            Err(error @ FleetError::Damaged { .. }) => Ok(Some(error)),
            other => other.map(|()| None),
        }
    }

    /// If the published log ends on this store's own chain, sends what the bucket lacks of that. It returns `false` if
    /// the two turn out to part.
    fn send_own_chain(&self, claim: &mut Claim, listed: &[Object]) -> Result<bool> {
        let (log, place) = (self.store.log(), self.store.log().state().place.clone());
        if place.writer.is_empty() || place.writer != claim.head.end.writer {
            return Ok(true);
        }
        if let Some(base) = inventory(listed).send_base(self, &claim.head.base)?.filter(|base| *base != claim.head.base)
        {
            if base.place.number > claim.sent.number {
                claim.sent = base.place.clone();
            }
            claim.head.base = base;
            claim.write(self, claim.own_pointer(self)?.as_ref())?;
        }
        let sent = std::mem::replace(&mut claim.sent, log.state().place.clone());
        let is_sent = claim.resend(self, listed);
        claim.sent = sent;
        is_sent
    }

    /// Takes in the opt-outs of every chunk and table that the store's log has not reached in order. If there is a
    /// pointer, each chunk up to `highest` must be there.
    fn salvage(&self, listed: &[Object], highest: Option<u64>, fault: Option<FleetError>) -> Result<()> {
        let (own, listed_chunks) = (self.store.log().state(), chunks::among(listed));
        // A fault in a chunk is met again below, if it matters.
        let is_of_chunk = |fault: &FleetError| matches!(fault, FleetError::Damaged { path, .. } if chunks::is_at(path));
        let (mut fault, mut is_excused) = (fault.filter(|fault| !is_of_chunk(fault)), false);
        let (mut found, mut tables) = (vec![], vec![]);
        for number in listed_chunks.keys().copied() {
            match self.slot(number)? {
                Slot::Taken(chunk) => found.push(chunk),
                Slot::Spoiled(text, _) if text.bytes.trim_ascii() == LOST => is_excused = true,
                Slot::Spoiled(_, error) if number >= own.place.number => fault = fault.or(Some(error)),
                Slot::Spoiled(..) | Slot::Free => {}
            }
        }
        let missing = (own.place.number + 1..=highest.unwrap_or(0)).find(|number| !listed_chunks.contains_key(number));
        fault = fault.or(missing.map(|number| self.damaged(&chunks::path(number), "it is missing")));
        for object in listed {
            if let Some(name) = Part::opt_out_table_at(&object.path).filter(|name| !own.opt_outs.has_table(name)) {
                match self.opt_out_table(name, object) {
                    Err(error @ FleetError::Damaged { .. }) if highest.is_none() => fault = fault.or(Some(error)),
                    Err(FleetError::Damaged { .. }) => {}
                    table => tables.push(table?),
                }
            }
        }
        self.store.log().absorb(tables, &found, own.place.clone());

        let Some(fault) = fault.filter(|_| !is_excused) else { return Ok(()) };
        let excuse = self.source(&chunks::path(listed_chunks.keys().copied().chain(highest).max().unwrap_or(0) + 1));
        Err(FleetError::NotYet(format!(
            "{fault}; this loader may lack opt-outs until the file is restored. To go on without it, write the word \
             lost in {}, and erase those listeners again",
            excuse.display()
        )))
    }

    /// Publishes the log as a base with no chunk after it.
    fn publish_own_base(&self, claim: &mut Claim, listed: &[Object]) -> Result<()> {
        self.store.log().snapshot()?;
        let base = inventory(listed).send_base(self, &claim.head.base)?;
        claim.head.base = base.expect("the log has just been snapshotted past all that is published");
        claim.write(self, claim.own_pointer(self)?.as_ref())
    }
}

fn inventory(listed: &[Object]) -> Inventory {
    let mut inventory = Inventory::default();
    inventory.take_listing(listed);
    inventory
}

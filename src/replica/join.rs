//! How a loader that starts takes over a location: it claims the pointer, takes in the published log, adds back the
//! opt-outs that only it has, and claims the next chunk. Each step is safe to be cut short, and to be repeated.

use super::chunks::{self, Slot};
use super::claim::Claim;
use super::error::{FleetError, Result};
use super::head::{Head, POINTER};
use super::link::Link;
use super::salvage::{FEEDS, GIVE_UP, Salvaged};
use super::upload::Inventory;
use crate::bucket::{Object, Pointer};
use crate::store::{Base, Chunk, EVENTS, Extent, Lifts, MANIFEST, Manifest, Place};

/// How the store's log stands to the bucket's, once it has taken in all that is there.
struct Intake {
    /// The highest chunk number that either log has used.
    highest: u64,
    /// The highest version that the bucket's log can have reached.
    version: u64,
    /// The bucket has chunks or tables that the store's log did not reach in order.
    has_strays: bool,
    /// The bucket has only an earlier part of the store's log.
    is_outgrown: bool,
    /// The stray chunks whose writes are still to be applied.
    unapplied: Vec<Chunk>,
    /// Those writes are applied to the published base's events feeds, and not to the store's.
    starts_from_base: bool,
}

/// What the store's own history tells of the published log.
#[derive(PartialEq)]
enum Kinship {
    /// The store's log has grown from all of it: the location has been restored to an earlier time, or the loader comes
    /// back from another. A jump to the published base would undo acknowledged writes and unerases.
    Outgrown,
    /// Both have grown from the pointer's end, but in different ways.
    Forked,
    /// Only following the published chunks can tell.
    Unknown,
}

impl Link {
    /// Takes in the published log, and writes nothing there. So a loader that could not go on stops no other loader,
    /// and one that cannot write knows whether it may serve. `found` is the pointer as it has just been read.
    pub fn look(&self, found: Option<&Pointer>) -> Result<Option<Head>> {
        let asked_unix_s = self.store.clock().unix_s();
        self.check_location(found.is_some())?;
        let head = found.map(|found| self.own_head(found)).transpose()?;
        if !self.take_in_log(head.as_ref(), &self.list_log()?, false)?.has_strays {
            self.store.log().mark_caught_up();
        }
        if found.is_some() && self.bucket.pointer(POINTER)?.as_ref() == found {
            self.confirmation.renew(&self.store, asked_unix_s);
        }
        Ok(head)
    }

    /// Takes the location over. `found` is the pointer that [`Link::look`] was given, with the head that it returned.
    pub fn join(&self, found: Option<(Pointer, Head)>) -> Result<Claim> {
        let (log, has_pointer) = (self.store.log(), found.is_some());
        let mut claim = match found {
            Some((pointer, head)) => self.claim_pointer(&pointer, head)?,
            None => self.first_claim()?,
        };
        // This comes before the store's own base is published, which lets the chunks before it go.
        if has_pointer && self.has_replica_data() {
            self.take_in_audit(&claim.head)?;
        }
        // No change that is missing from this listing can have been acknowledged.
        let listed = self.list_log()?;
        let is_forked = has_pointer && !self.send_own_chain(&mut claim, &listed)?;
        let Intake { highest, version, has_strays, is_outgrown, unapplied, starts_from_base } =
            self.take_in_log(has_pointer.then_some(&claim.head), &listed, is_forked)?;

        let place = log.state().place.clone();
        let starts_anew = has_strays || is_outgrown || log.state().opt_outs.mark_count() != place.opt_outs;
        if starts_anew {
            let base = &claim.head.base;
            let from = if starts_from_base { Some((&base.events, self.readable_lifts(base)?)) } else { None };
            log.start_chain(highest + 1, version, from, &unapplied);
        }
        log.mark_caught_up();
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
        // An unerase among the strays has been applied only since these erases were last repeated.
        log.erase(&log.erased_alone()?, None)?;
        claim.send(self, true)?;
        log.forget_erased_alone();
        if self.bucket.find(GIVE_UP)?.is_some() {
            self.store.note_location(&self.bucket.to_string())?;
            self.bucket.delete(GIVE_UP)?;
        }
        Ok(claim)
    }

    /// Whether the store lacks what a published manifest has.
    pub fn must_adopt(&self, published: &Manifest) -> bool {
        Extent::of(self.store.data()) == Extent::Served || !self.store.view().manifest.descends_from(published)
    }

    /// Whether a replica has filled the data folder, which then has tables but no history.
    fn has_replica_data(&self) -> bool {
        Extent::of(self.store.data()) == Extent::Served && !self.store.is_blank()
    }

    /// Publishing removes the files that it does not know, so it must not begin among another store's.
    fn check_location(&self, has_pointer: bool) -> Result<()> {
        let location = self.bucket.to_string();
        let why = if self.bucket.find(MANIFEST)?.is_some() {
            "is a data folder; publish to a place of its own"
        } else if has_pointer {
            return Ok(());
        } else if self.has_replica_data() {
            "has no store to fetch the history from, and this is a replica's data folder, which has none; give the \
             location that it followed"
        } else if self.store.location().as_ref() != Some(&location)
            && !(self.list_feeds()?.is_empty() && self.list_log()?.is_empty())
        {
            "has a store's files but no pointer, and this store has not published there; restore the pointer, or \
             publish to an empty place"
        } else {
            return Ok(());
        };
        Err(FleetError::Foreign(format!("{location} {why}")))
    }

    /// Reads a pointer, and refuses one that this store must not take over.
    fn own_head(&self, found: &Pointer) -> Result<Head> {
        let head = Head::decode(self, found).map_err(|error| match error {
            FleetError::Damaged { ref path, .. } if path.ends_with(POINTER) => FleetError::NotYet(format!(
                "{error}; this loader cannot tell what it lacks until the file is restored, or deleted if this disk is \
                 the newest"
            )),
            error => error,
        })?;
        // A placeholder stands for feeds that another store has. If this one published its own instead, that store
        // would adopt them and lose the real ones.
        let is_replica = self.has_replica_data();
        let is_stranger = self.store.location() != Some(self.bucket.to_string());
        if head.is_placeholder && (is_replica || (is_stranger && !self.is_given_up(FEEDS)?)) {
            let own = self.store.location().map(|own| format!(" This data folder last published to {own}."));
            return Err(FleetError::Foreign(format!(
                "the loader of {} has not yet published its feeds, so there is no history to fetch; start that \
                 loader.{} If its disk is lost, {}, and start on an empty data folder",
                self.bucket,
                own.unwrap_or_default(),
                self.how_to_give_up(FEEDS)
            )));
        }
        self.check_identity(&head.manifest).map(|()| head)
    }

    /// Writes this loader's name in the pointer. From then on, an earlier loader can acknowledge nothing.
    fn claim_pointer(&self, found: &Pointer, head: Head) -> Result<Claim> {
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
        let is_placeholder = self.store.view().manifest.version > 0;
        let head = Head {
            manifest: self.store.view().manifest.blank(),
            is_placeholder,
            loader: self.store.log().writer().to_owned(),
            written_unix_s: 0,
            base: Base::default(),
            end: Place::default(),
        };
        Ok(Claim::new(head, None))
    }

    /// Brings the store's log to the end of the published one, if there is a pointer, and salvages what that leaves.
    fn take_in_log(&self, head: Option<&Head>, listed: &[Object], is_forked: bool) -> Result<Intake> {
        let kinship = head.map_or(Ok(Kinship::Unknown), |head| self.kinship(head, listed))?;
        let (is_outgrown, is_forked) = (kinship == Kinship::Outgrown, is_forked || kinship == Kinship::Forked);
        let followed = head.filter(|_| !is_outgrown);
        let base_fault = followed.map(|head| self.follow_chain(head, is_forked)).transpose()?.flatten();
        self.store.log().repeat_erased_alone()?;
        let reached = self.store.log().state().place.number;
        let end = head.map(|head| head.end.clone()).unwrap_or_default();
        let highest = chunks::among(listed).into_keys().fold(reached.max(end.number), u64::max);
        let has_strays = if head.is_some() { highest > reached || base_fault.is_some() } else { !listed.is_empty() };
        if !has_strays {
            return Ok(Intake {
                highest,
                version: end.version,
                has_strays,
                is_outgrown,
                unapplied: vec![],
                starts_from_base: false,
            });
        }
        let Salvaged { fault, mut chunks } = self.salvage(listed, head)?;
        let starts_from_base = base_fault.is_some();
        if let Some(fault) = base_fault.or(fault) {
            self.excuse(&fault)?;
        }
        // Each chunk after the last that could be read took at least one version.
        let last = chunks.last().map(|chunk| &chunk.place).filter(|last| last.number > end.number).unwrap_or(&end);
        let version = last.version + (highest - last.number);
        let place = match head {
            Some(head) if starts_from_base => head.base.place.clone(),
            _ => self.store.log().state().place.clone(),
        };
        let newest = chunks.last().map(|chunk| chunk.place.clone());
        chunks.retain(|chunk| chunk.place.number > place.number);
        if head.is_none() {
            // With no pointer, only its checksum shows that a chunk numbers the segments as this store does.
            let strays = chunks.split_off(count_following(&place, &chunks));
            let has_writes =
                strays.iter().any(Chunk::has_writes) || listed.iter().any(|object| object.path.starts_with(EVENTS));
            if has_writes && let Some(first) = strays.first() {
                self.excuse(&self.damaged(&chunks::path(first.place.number), "it does not follow this loader's log"))?;
            }
            // Another loader has gone on from an earlier place, and may have erased again whom this log has unerased.
            let end = chunks.last().map_or(&place, |chunk| &chunk.place);
            if newest.is_some_and(|newest| newest.writer != end.writer) {
                self.store.log().forget_lifts();
            }
        }
        Ok(Intake { highest, version, has_strays, is_outgrown, unapplied: chunks, starts_from_base })
    }

    /// How the store's log stands to a pointer whose end may lie in its past.
    fn kinship(&self, head: &Head, listed: &[Object]) -> Result<Kinship> {
        let own = self.store.log().state();
        if !own.descends_from(&head.end) {
            return Ok(Kinship::Unknown);
        }
        // A loader that was running during a restore may have put a chunk of its own there since.
        let is_own = |place: &Place| place.writer == own.place.writer && place.number <= own.place.number;
        let mut kinship = if own.events.lacks_tables() { Kinship::Unknown } else { Kinship::Outgrown };
        // The pointer's end lags, so another loader may have acknowledged any chunk after it.
        for number in chunks::among(listed).into_keys().filter(|number| *number > head.end.number) {
            match self.slot(number)? {
                Slot::Taken(chunk) if is_own(&chunk.place) || own.descends_from(&chunk.place) => {}
                Slot::Taken(_) if number <= own.place.number => return Ok(Kinship::Forked),
                _ => kinship = Kinship::Unknown,
            }
        }
        Ok(kinship)
    }

    /// A replica keeps no audit, so one that is promoted reads again the chunks whose entries may be in no file.
    fn take_in_audit(&self, head: &Head) -> Result<()> {
        for number in head.base.place.number + 1..=self.store.log().state().place.number {
            if let Slot::Taken(chunk) = self.slot(number)? {
                self.store.log().add_to_audit(&[chunk]);
            }
        }
        Ok(self.store.log().audit().file()?)
    }

    /// Reads as far as the published chain leads in order. It returns the damage that kept it from that chain's base.
    fn follow_chain(&self, head: &Head, is_forked: bool) -> Result<Option<FleetError>> {
        // A faulty chunk is passed over here. The salvage meets it again, and knows whether it matters.
        if !is_forked && head.has_chunks() {
            damage_in(self.read_on())?;
        }
        let is_on_chain = match self.is_on_chain(head) {
            Err(FleetError::Damaged { .. }) => false,
            is_on_chain => is_on_chain? && !is_forked && !self.needs_base(head),
        };
        let base_fault = if is_on_chain { None } else { damage_in(self.move_to(&head.base))? };
        if base_fault.is_none() {
            damage_in(self.read_to_end(head))?;
        }
        Ok(base_fault)
    }

    /// If the published log ends on this store's own chain, sends what the bucket lacks of that. It returns `false` if
    /// the two turn out to part.
    fn send_own_chain(&self, claim: &mut Claim, listed: &[Object]) -> Result<bool> {
        let (log, place) = (self.store.log(), self.store.log().state().place.clone());
        if place.writer.is_empty() || place.writer != claim.head.end.writer {
            return Ok(true);
        }
        let base = self.send_base_if_needed(listed, &claim.head.base)?;
        if let Some(base) = base
            && base != claim.head.base
        {
            if base.place.number > claim.sent.number {
                claim.sent = base.place.clone();
            }
            claim.head.base = base;
            claim.write(self, claim.own_pointer(self)?.as_ref())?;
        }
        claim.resend(self, listed, log.state().place.number)
    }

    /// A base's lifts, or none if their file is damaged. The listeners who were unerased then stay opted out.
    fn readable_lifts(&self, base: &Base) -> Result<Lifts> {
        match self.lifts_of(base) {
            Err(FleetError::Damaged { .. }) => Ok(Lifts::default()),
            other => other,
        }
    }

    /// Publishes the log as a base with no chunk after it.
    fn publish_own_base(&self, claim: &mut Claim, listed: &[Object]) -> Result<()> {
        self.store.log().snapshot()?;
        let base = Inventory::of(listed).send_base(self, &claim.head.base)?;
        claim.head.base = base.expect("the log has just been snapshotted past all that is published");
        claim.write(self, claim.own_pointer(self)?.as_ref())
    }
}

/// How many of the first chunks form a chain that goes on from `start`.
fn count_following(start: &Place, chunks: &[Chunk]) -> usize {
    let places_before = std::iter::once(start).chain(chunks.iter().map(|chunk| &chunk.place));
    chunks.iter().zip(places_before).take_while(|(chunk, before)| chunk.follows(before)).count()
}

/// Returns damage to a published file as a value, since a join may get past that. Any other error stays an error.
fn damage_in(outcome: Result<()>) -> Result<Option<FleetError>> {
    match outcome {
        Err(damage @ FleetError::Damaged { .. }) => Ok(Some(damage)),
        other => other.map(|()| None),
    }
}

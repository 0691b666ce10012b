//! A loader's hold on the pointer and the log: it sends chunks, writes the pointer, and finds out if it has lost both.
//!
//! A new loader first writes its name in the pointer. So a change is safe to acknowledge if the pointer still had this
//! loader's name after the change was in the bucket.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::chunks::{self, Slot};
use super::error::{FleetError, Result};
use super::head::{Head, POINTER};
use super::link::Link;
use crate::bucket::{Object, Pointer};
use crate::store::{Chunk, Place};

/// The pointer is written at least this often, so that it shows that its loader lives and how far the log reaches.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(60);

pub(super) struct Claim {
    /// What the pointer says, or will once a write succeeds. All that it names is in the bucket.
    pub head: Head,
    /// The last chunk that is in the bucket.
    pub sent: Place,
    /// The pointer has had to be restored, so the feeds' files may have gone from the bucket too.
    pub doubts_feeds: bool,
    /// The number of the last chunk after which the pointer was found to be this loader's.
    acknowledged: Option<u64>,
    /// The pointer as this loader last wrote it, and when.
    written: Option<(Pointer, Instant)>,
    /// The stamp that each chunk had when it was last found to be whole.
    checked: HashMap<u64, String>,
}

impl Claim {
    /// `pointer` is the one that says `head`, if there is one yet.
    pub fn new(head: Head, pointer: Option<Pointer>) -> Claim {
        let written = pointer.map(|pointer| (pointer, Instant::now()));
        Claim {
            sent: head.end.clone(),
            head,
            doubts_feeds: false,
            acknowledged: None,
            written,
            checked: HashMap::new(),
        }
    }

    /// Whether the log up to this number may be acknowledged.
    pub fn covers(&self, number: u64) -> bool {
        self.acknowledged >= Some(number)
    }

    pub fn is_beat_due(&self) -> bool {
        self.written.as_ref().is_none_or(|(_, at)| at.elapsed() >= HEARTBEAT)
    }

    /// Sends the chunks that the bucket lacks, and then makes sure of the pointer. With `rewrite` it writes that even
    /// if it is as this loader left it.
    pub fn send(&mut self, link: &Link, rewrite: bool) -> Result<()> {
        let asked_unix_s = link.store.clock().unix_s();
        self.send_chunks(link)?;
        let found = self.own_pointer(link)?;
        let is_as_left = found.as_ref().is_some_and(|found| self.is_as_left(found));
        if !is_as_left {
            self.restore(link)?;
        }
        if rewrite || !is_as_left {
            self.write(link, found.as_ref())?;
        }
        self.acknowledged = Some(self.sent.number);
        link.store.log().show_published(self.sent.number);
        link.confirmation.renew(&link.store, asked_unix_s);
        Ok(())
    }

    /// Changes what the pointer says. If it fails, the next call that reaches the bucket writes that all the same.
    pub fn publish(&mut self, link: &Link, change: impl FnOnce(&mut Head)) -> Result<()> {
        // The chunks go first, since the head may need them.
        self.send_chunks(link)?;
        let mut head = self.head.clone();
        change(&mut head);
        // Only the pointer can tell a replica that the last chunk has gone missing.
        let is_new = head != self.head || head.end != self.sent;
        self.head = head;
        let outcome = self.send(link, is_new);
        if outcome.is_err() && is_new {
            self.written = None;
        }
        outcome
    }

    /// The log's chunks up to `last` that have not been found whole in the bucket as they are now listed.
    pub fn unchecked(&mut self, link: &Link, listed: &[Object], last: u64) -> Vec<Chunk> {
        let (listed, base) = (chunks::among(listed), self.head.base.place.number);
        self.checked
            .retain(|number, stamp| *number > base && listed.get(number).is_some_and(|object| object.stamp == *stamp));
        let mut unchecked = link.store.log().chunks_after(base);
        unchecked.retain(|own| own.place.number <= last && !self.checked.contains_key(&own.place.number));
        unchecked
    }

    /// Remembers which of the log's chunks the bucket was found to have.
    pub fn note_whole(&mut self, listed: &[Object], own: &[Chunk], slots: &HashMap<u64, Slot>) {
        let listed = chunks::among(listed);
        for own in own {
            let number = own.place.number;
            if matches!(&slots[&number], Slot::Taken(found) if found == own)
                && let Some(object) = listed.get(&number)
            {
                self.checked.insert(number, object.stamp.clone());
            }
        }
    }

    /// Sends again each chunk up to `last` that is missing or damaged. It returns `false`, and sends nothing, if the
    /// bucket has another loader's chunk in place of one of them.
    pub fn resend(&mut self, link: &Link, listed: &[Object], last: u64) -> Result<bool> {
        let unchecked = self.unchecked(link, listed, last);
        let slots = link.slots_of(&unchecked)?;
        self.note_whole(listed, &unchecked, &slots);
        if unchecked.iter().any(|own| matches!(&slots[&own.place.number], Slot::Taken(found) if found != own)) {
            return Ok(false);
        }
        for own in &unchecked {
            let is_there = match &slots[&own.place.number] {
                Slot::Free => link.put_chunk(own, None)?,
                Slot::Spoiled(spoiled, _) => link.put_chunk(own, Some(spoiled))?,
                Slot::Taken(_) => true,
            };
            if !is_there {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Replaces `found` with the head.
    pub fn write(&mut self, link: &Link, found: Option<&Pointer>) -> Result<()> {
        self.head.end = self.sent.clone();
        self.head.written_unix_s = link.store.clock().unix_s();
        self.written = None;
        let Some(pointer) = link.bucket.swap(POINTER, found, &self.head.encode())? else {
            // Another write came first. If it was another loader's, `own_pointer` fails and this loader stops. It may
            // also have been an earlier write of this loader's, whose answer was lost.
            self.own_pointer(link)?;
            return Err(FleetError::NotYet(format!("the pointer of {} changed while it was written", link.bucket)));
        };
        self.written = Some((pointer, Instant::now()));
        Ok(())
    }

    /// Reads the pointer, which may be missing or damaged. It fails if another loader wrote it.
    pub fn own_pointer(&self, link: &Link) -> Result<Option<Pointer>> {
        let found = link.bucket.pointer(POINTER)?;
        let Some(changed) = found.as_ref().filter(|found| !self.is_as_left(found)) else { return Ok(found) };
        match Head::decode(link, changed) {
            Ok(head) if head.loader != self.head.loader => {
                Err(taken_over(link, head.manifest.version.max(head.end.version)))
            }
            Ok(_) | Err(FleetError::Damaged { .. }) => Ok(found),
            Err(error) => Err(error),
        }
    }

    /// Whether a pointer is the one that this loader last wrote.
    fn is_as_left(&self, found: &Pointer) -> bool {
        self.written.as_ref().is_some_and(|(pointer, _)| pointer == found)
    }

    fn send_chunks(&mut self, link: &Link) -> Result<()> {
        for chunk in link.store.log().chunks_after(self.sent.number) {
            if !link.put_chunk(&chunk, None)? {
                self.own_pointer(link)?;
                let is_there = match link.slot(chunk.place.number)? {
                    Slot::Spoiled(spoiled, _) => link.put_chunk(&chunk, Some(&spoiled))?,
                    Slot::Free | Slot::Taken(_) => false,
                };
                if !is_there {
                    return Err(taken_over(link, chunk.place.version));
                }
            }
            link.store.log().mark_sent(chunk.place.number);
            self.sent = chunk.place;
        }
        Ok(())
    }

    /// Before a pointer that is lost, damaged or in doubt is written again: makes sure that no other loader has the
    /// log, and that the bucket has all of it.
    fn restore(&mut self, link: &Link) -> Result<()> {
        self.doubts_feeds = true;
        let listed = link.list_log()?;
        let has_later_chunk = chunks::among(&listed).keys().any(|number| *number > self.sent.number);
        if has_later_chunk {
            return Err(taken_over(link, self.sent.version));
        }
        let base = link.send_base_if_needed(&listed, &self.head.base)?;
        if let Some(base) = base.filter(|base| base.place.number <= self.sent.number) {
            self.head.base = base;
        }
        if self.resend(link, &listed, self.sent.number)? { Ok(()) } else { Err(taken_over(link, self.sent.version)) }
    }
}

pub(super) fn taken_over(link: &Link, version: u64) -> FleetError {
    FleetError::Foreign(format!(
        "another loader has published version {version} to {}, so this one stops; run one loader for each location",
        link.bucket
    ))
}

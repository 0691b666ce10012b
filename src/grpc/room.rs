//! Bounds what clients can make the whole process hold: requests that are unfinished or waiting, and answers that
//! have not been sent. HTTP/2's own limits are for each connection, so they multiply.
//!
//! Each connection is a [`Holder`], and each of its buffers has a [`Charge`]. When room runs short, the connections
//! that have stalled are closed. If that is not enough, large messages are refused, and in the end the connection that
//! holds most is closed. Small calls that are answered at once hold nothing, and never touch the shared count.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Status;

const MAX_BYTES: usize = 256 << 20;
/// Large messages are refused from here, which leaves the rest for small ones.
const FOR_LARGE_BYTES: usize = 224 << 20;
/// They are refused sooner on a connection that already holds [`MUCH_BYTES`], which leaves room for the others.
const FOR_HOARDERS_BYTES: usize = 160 << 20;
const MUCH_BYTES: usize = 4 << 20;
pub const LARGE_BYTES: usize = 64 << 10;
/// What h2 and the server hold for an open call, beside its messages.
const CALL_BYTES: usize = 2 << 10;
/// A connection has stalled if it holds [`LARGE_BYTES`] of messages, and has not moved as many for this long.
const STALL_TIME: Duration = Duration::from_secs(1);
/// A connection's share is counted in whole units of this.
const UNIT_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct Room(Mutex<Shares>);

#[derive(Default)]
struct Shares {
    total_bytes: usize,
    /// By the holder's address. One that holds nothing is not here.
    by_holder: AHashMap<usize, Share>,
}

struct Share {
    holder: Arc<Holder>,
    bytes: usize,
    /// Since when it has held [`LARGE_BYTES`] of messages without moving as many.
    stuck_since: Option<Instant>,
}

/// The count of what one connection holds.
pub struct Holder {
    room: Arc<Room>,
    /// The sum of its charges.
    bytes: AtomicUsize,
    /// The part of `bytes` that is answers to unary calls.
    answer_bytes: AtomicUsize,
    /// What its open calls take, beside `bytes`.
    call_bytes: AtomicUsize,
    /// What the room last counted.
    counted_bytes: AtomicUsize,
    is_evicted: AtomicBool,
    eviction: Notify,
    /// Wakes the calls that wait in [`Holder::caught_up`].
    relief: Notify,
}

/// Some bytes that count against a connection until this is dropped. The default counts against nobody.
#[derive(Default)]
pub struct Charge {
    holder: Option<Arc<Holder>>,
    bytes: usize,
    is_answer: bool,
}

impl Room {
    pub fn held_bytes(&self) -> usize {
        self.0.lock().total_bytes
    }
}

impl Holder {
    pub fn new(room: Arc<Room>) -> Arc<Holder> {
        Arc::new(Holder {
            room,
            bytes: AtomicUsize::new(0),
            answer_bytes: AtomicUsize::new(0),
            call_bytes: AtomicUsize::new(0),
            counted_bytes: AtomicUsize::new(0),
            is_evicted: AtomicBool::new(false),
            eviction: Notify::new(),
            relief: Notify::new(),
        })
    }

    /// Whether its client is so far behind with reading that no more batches should be answered.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.answer_bytes.load(Relaxed) >= MUCH_BYTES
    }

    /// Waits until it is no longer backed up.
    pub async fn caught_up(&self) {
        while self.is_backed_up() {
            self.relief.notified().await;
        }
    }

    /// Wakes the calls that were put off. Only the connection's own task calls this, after sending, so a wake cannot
    /// be lost between the test and the wait in [`Holder::caught_up`].
    #[inline]
    pub fn wake_if_caught_up(&self) {
        if !self.is_backed_up() {
            self.relief.notify_waiters();
        }
    }

    pub fn has_unsent_answers(&self) -> bool {
        self.answer_bytes.load(Relaxed) > 0
    }

    /// Waits until the connection has to be closed.
    pub async fn evicted(&self) {
        self.eviction.notified().await;
    }

    /// Tells the room what it holds now, with `other_bytes` that have no charge, and whether it has made progress.
    #[inline]
    pub fn settle(self: &Arc<Holder>, other_bytes: usize, open_calls: usize, has_moved: bool) {
        self.call_bytes.store(open_calls * CALL_BYTES, Relaxed);
        let bytes = (self.bytes.load(Relaxed) + other_bytes + open_calls * CALL_BYTES) / UNIT_BYTES * UNIT_BYTES;
        if bytes == self.counted_bytes.load(Relaxed) && !(has_moved && bytes > 0) {
            return;
        }
        let mut shares = self.room.0.lock();
        shares.set(self, bytes, has_moved);
        while shares.total_bytes > MAX_BYTES {
            let has_evicted = shares.evict_largest(Share::has_stalled) || shares.evict_largest(|_| true);
            if !has_evicted {
                break;
            }
        }
    }

    /// Gives its room back for good.
    pub fn leave(self: &Arc<Holder>) {
        self.room.0.lock().set(self, 0, false);
    }

    /// Finds room for a large message, by closing other connections that have stalled if need be, or refuses it.
    fn admit(self: &Arc<Holder>, more_bytes: usize) -> Result<(), Status> {
        let mut shares = self.room.0.lock();
        let held = self.bytes.load(Relaxed) + self.call_bytes.load(Relaxed);
        shares.set(self, held, false);
        let most = if held >= MUCH_BYTES { FOR_HOARDERS_BYTES } else { FOR_LARGE_BYTES };
        let may_go = |share: &Share| share.has_stalled() && !Arc::ptr_eq(&share.holder, self);
        while shares.total_bytes + more_bytes > most {
            // No connection is closed for a message that would be refused all the same.
            let freed_bytes: usize =
                shares.by_holder.values().filter(|share| may_go(share)).map(|share| share.bytes).sum();
            if shares.total_bytes - freed_bytes + more_bytes > most || !shares.evict_largest(may_go) {
                return Err(Status::resource_exhausted(
                    "the server's 256 MiB for requests and answers under way is nearly full; try again, or ask for less",
                ));
            }
        }
        shares.set(self, held + more_bytes, false);
        Ok(())
    }
}

impl Shares {
    fn set(&mut self, holder: &Arc<Holder>, bytes: usize, has_moved: bool) {
        let earlier = self.by_holder.remove(&Arc::as_ptr(holder).addr());
        self.total_bytes -= earlier.as_ref().map_or(0, |earlier| earlier.bytes);
        holder.counted_bytes.store(bytes, Relaxed);
        if bytes > 0 && !holder.is_evicted.load(Relaxed) {
            let since = earlier.filter(|_| !has_moved).and_then(|earlier| earlier.stuck_since);
            let is_laden = bytes >= LARGE_BYTES + holder.call_bytes.load(Relaxed);
            let stuck_since = is_laden.then(|| since.unwrap_or_else(Instant::now));
            self.total_bytes += bytes;
            self.by_holder.insert(Arc::as_ptr(holder).addr(), Share { holder: holder.clone(), bytes, stuck_since });
        }
    }

    /// Has the connection that holds most among these closed, and returns whether there was one. Its room counts as
    /// free at once, though its thread has yet to close it.
    fn evict_largest(&mut self, among: impl Fn(&Share) -> bool) -> bool {
        let largest = self.by_holder.values().filter(|share| among(share)).max_by_key(|share| share.bytes);
        let Some((holder, bytes)) = largest.map(|share| (share.holder.clone(), share.bytes)) else { return false };
        tracing::warn!(held_bytes = bytes, "closing a connection that is behind, since others need the memory");
        holder.is_evicted.store(true, Relaxed);
        holder.eviction.notify_one();
        self.set(&holder, 0, false);
        true
    }
}

impl Share {
    fn has_stalled(&self) -> bool {
        self.stuck_since.is_some_and(|since| since.elapsed() >= STALL_TIME)
    }
}

impl Charge {
    #[inline]
    pub fn to(holder: &Arc<Holder>) -> Charge {
        Charge { holder: Some(holder.clone()), bytes: 0, is_answer: false }
    }

    /// An empty charge to the same connection.
    #[inline]
    pub fn another(&self) -> Charge {
        Charge { holder: self.holder.clone(), bytes: 0, is_answer: false }
    }

    /// Turns it into an empty charge for a unary call's answer.
    #[inline]
    pub fn into_answer(mut self) -> Charge {
        self.set(0);
        self.is_answer = true;
        self
    }

    /// Like [`Charge::set`], but it may refuse to grow to a large size.
    #[inline]
    pub fn try_set(&mut self, bytes: usize) -> Result<(), Status> {
        if bytes >= LARGE_BYTES
            && bytes > self.bytes
            && let Some(holder) = &self.holder
        {
            holder.admit(bytes - self.bytes)?;
        }
        self.set(bytes);
        Ok(())
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        // A decrease wraps around, and so does adding it.
        let change = bytes.wrapping_sub(self.bytes);
        self.bytes = bytes;
        if change != 0
            && let Some(holder) = &self.holder
        {
            holder.bytes.fetch_add(change, Relaxed);
            if self.is_answer {
                holder.answer_bytes.fetch_add(change, Relaxed);
            }
        }
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(room: &Arc<Room>, mib: usize) -> (Arc<Holder>, Result<Charge, Status>) {
        let holder = Holder::new(room.clone());
        let mut charge = Charge::to(&holder);
        (holder, charge.try_set(mib << 20).map(|()| charge))
    }

    fn let_stall(room: &Room) {
        let mut shares = room.0.lock();
        shares.by_holder.values_mut().flat_map(|share| &mut share.stuck_since).for_each(|since| *since -= STALL_TIME);
    }

    #[test]
    fn open_calls_are_no_stall_and_nobody_is_closed_in_vain() {
        let room = Arc::<Room>::default();
        let (quiet, (busy, _held), (stalled, _also_held)) =
            (Holder::new(room.clone()), holding(&room, 221), holding(&room, 1));
        quiet.settle(0, 1000, false);
        let_stall(&room);
        busy.settle(0, 0, true);
        assert!(holding(&room, 2).1.is_err());
        assert!(!quiet.is_evicted.load(Relaxed) && !stalled.is_evicted.load(Relaxed));
        assert!(holding(&room, 1).1.is_ok());
        assert!(!quiet.is_evicted.load(Relaxed) && stalled.is_evicted.load(Relaxed));
    }

    #[test]
    fn a_hoarder_is_refused_first_and_the_stalled_make_room() {
        let room = Arc::<Room>::default();
        let [(first, _held), (second, _also_held)] = [100, 50].map(|mib| holding(&room, mib));
        assert!(Charge::to(&second).try_set(20 << 20).is_err());
        let (_third, admitted) = holding(&room, 60);
        assert!(admitted.is_ok() && holding(&room, 60).1.is_err());

        let_stall(&room);
        first.settle(0, 0, true);
        assert!(holding(&room, 60).1.is_ok());
        assert!(!first.is_evicted.load(Relaxed) && !second.is_evicted.load(Relaxed));
        assert_eq!(room.held_bytes(), 210 << 20);
    }

    #[test]
    fn past_the_bound_the_connection_that_holds_most_is_closed() {
        let room = Arc::<Room>::default();
        let holders = [100, 120, 40].map(|mib| {
            let holder = Holder::new(room.clone());
            holder.settle(mib << 20, 0, false);
            holder
        });
        assert_eq!(holders.each_ref().map(|holder| holder.is_evicted.load(Relaxed)), [false, true, false]);
        holders.iter().for_each(Holder::leave);
        assert_eq!(room.held_bytes(), 0);
    }
}

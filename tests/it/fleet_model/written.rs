//! Every write that the fleet has been sent, and the check of one server's events against them.
//!
//! Each change names a segment together with its twin, so that half of a change would show.

use std::collections::BTreeSet;

use fastrand::Rng;
use segmentd::store::Write;

use super::plain::id;

pub const EVENTS_FEED: &str = "events/site";
/// The first listeners, who are written often enough for their changes to meet.
pub const WRITTEN: usize = 6;
const SEGMENTS: usize = 5;

/// A call's changes: a listener, a segment to add, and one to remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    changes: [(usize, usize, usize); 3],
    ttl_s: u32,
}

/// In the order in which the calls began.
#[derive(Default)]
pub struct Written(Vec<Sent>);

#[derive(Clone, Copy)]
pub enum Effect {
    Write(Call),
    Drop,
    /// This listener's events are deleted, and no unerase brings them back.
    Erase(usize),
}

struct Sent {
    call: Effect,
    unix_s: i64,
    is_acknowledged: bool,
    /// It may have been made before the calls from this number on, since it was stalled while they were.
    stalled_from: usize,
}

impl Call {
    pub fn draw(random: &mut Rng) -> Call {
        let changes = [(); 3].map(|()| (random.usize(..WRITTEN), random.usize(..SEGMENTS), random.usize(..SEGMENTS)));
        Call { changes, ttl_s: random.choice([2, 20, 5000]).unwrap() * 3600 }
    }

    pub fn write(self) -> Write {
        let mut write = Write::to(EVENTS_FEED);
        for (listener, added, removed) in self.changes {
            let [added, removed] = [added, removed].map(twins);
            write.push(id(listener), self.ttl_s, &[&added[0], &added[1]], &[&removed[0], &removed[1]]).unwrap();
        }
        write
    }
}

impl Written {
    /// Returns the call's number.
    pub fn begin(&mut self, call: Effect, unix_s: i64) -> usize {
        self.0.push(Sent { call, unix_s, is_acknowledged: false, stalled_from: self.0.len() });
        self.0.len() - 1
    }

    /// A call that others have passed counts again at its end, since it may have been made at any time in between.
    pub fn acknowledge(&mut self, number: usize, unix_s: i64) {
        if number + 1 == self.0.len() && self.0[number].unix_s == unix_s {
            self.0[number].is_acknowledged = true;
        } else {
            self.0.push(Sent { call: self.0[number].call, unix_s, is_acknowledged: true, stalled_from: number });
        }
    }

    /// A server that has all of the log now has at least the acknowledged ones among this many calls.
    pub fn acknowledged(&self) -> usize {
        self.0.iter().rposition(|sent| sent.is_acknowledged).map_or(0, |last| last + 1)
    }

    /// Checks a listener's segments on a server that is known to have had the first `known` calls.
    pub fn check(&self, listener: usize, shown: &BTreeSet<String>, known: usize, now_unix_s: i64, may_be_erased: bool) {
        for segment in 0..SEGMENTS {
            let [is_shown, twin] = twins(segment).map(|name| shown.contains(&name));
            assert_eq!(is_shown, twin, "listener {listener} has half of a change: {shown:?}");
            let mut possible = vec![(None, false)];
            for (number, sent) in self.0.iter().enumerate() {
                let Some(expiry) = sent.expiry_of(listener, segment) else { continue };
                if sent.is_acknowledged && number < known {
                    possible.retain(|(by, _)| *by >= Some(sent.stalled_from));
                }
                possible.push((Some(number), now_unix_s < expiry));
            }
            let what = if is_shown { "has come back" } else { "is lost" };
            let is_possible = possible.iter().any(|(_, is_member)| *is_member == is_shown);
            assert!(is_possible || (may_be_erased && !is_shown), "{segment} of {listener} {what}");
        }
    }
}

impl Sent {
    /// What it makes of a membership, if anything.
    fn expiry_of(&self, listener: usize, segment: usize) -> Option<i64> {
        let call = match self.call {
            Effect::Write(call) => call,
            Effect::Drop => return Some(0),
            Effect::Erase(erased) => return (erased == listener).then_some(0),
        };
        let mut own = call.changes.iter().filter(|change| change.0 == listener);
        let (_, _, removed) = own.rfind(|(_, added, removed)| [*added, *removed].contains(&segment))?;
        Some(if *removed == segment { 0 } else { self.unix_s + i64::from(call.ttl_s) })
    }
}

fn twins(segment: usize) -> [String; 2] {
    [format!("{segment}"), format!("{segment}-twin")]
}

//! What the fleet has promised, as plain maps, and the check of one server's answers against that.
//!
//! File N gives the segment N to listener 0, who never opts out, and to some others.

use std::collections::BTreeSet;

use segmentd::model::{Id, Key};
use segmentd::node::Node;

use super::erased::Erased;
use super::written::{EVENTS_FEED, WRITTEN, Written};
use crate::asking::gaid;
use crate::harness::uuid;

pub const LISTENERS: usize = 40;
pub const FEEDS: [&str; 2] = ["liveramp/hats", "liveramp/shoes"];
pub const LAYER: &str = "notes";

#[derive(Default)]
pub struct Promises {
    pub files: Vec<File>,
    pub erased: Erased,
    /// The bodies that the layer may have.
    pub layer: BTreeSet<String>,
    pub written: Written,
}

pub struct File {
    pub feed: &'static str,
    pub listeners: BTreeSet<usize>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is in the inbox, and no scan has been acknowledged since.
    Arrived,
    In,
    Out,
    /// A change to it failed, and may or may not have been made.
    Unsure,
}

/// What a server answers.
pub struct Shown {
    /// By listener.
    segments: Vec<BTreeSet<usize>>,
    events: Vec<BTreeSet<String>>,
    pub erased: BTreeSet<usize>,
    pub unavailable: Vec<String>,
    layer: Option<String>,
}

pub fn id(listener: usize) -> Id {
    Id::parse(gaid(&uuid(listener)).as_bytes()).unwrap()
}

pub fn key(listener: usize) -> Key {
    id(listener).key
}

impl Shown {
    /// It is `None` for a server that refuses lookups.
    pub fn by(node: &Node) -> Option<Shown> {
        node.review_phase();
        let serving = node.serving();
        if !serving.ready || !serving.confirmation.holds(node.clock.unix_s()) {
            return None;
        }
        let (directory, mut segments) = (&serving.directory, vec![BTreeSet::new(); LISTENERS]);
        let account = directory.account("all");
        let mut events = vec![BTreeSet::new(); LISTENERS];
        for (listener, found) in segments.iter_mut().enumerate() {
            if let Some(account) = account {
                account.lookup(&[id(listener)], node.clock.now(), |feed, numbers| {
                    let ids = numbers.iter().map(|number| feed.catalog.ids.id(*number));
                    match feed.name() {
                        EVENTS_FEED => events[listener].extend(ids.map(str::to_owned)),
                        _ => found.extend(ids.map(|id| id.parse::<usize>().unwrap())),
                    }
                });
            }
        }
        let layer = match directory.view.layers.get(LAYER) {
            Some(layer) => layer.body.as_ref().ok().map(|body| String::from_utf8_lossy(body).into_owned()),
            None => Some(String::new()),
        };
        Some(Shown {
            segments,
            events,
            erased: (0..LISTENERS).filter(|listener| directory.log.opt_outs.contains(key(*listener))).collect(),
            unavailable: account.map(|account| account.unavailable.clone()).unwrap_or_default(),
            layer,
        })
    }
}

impl Promises {
    /// What holds for any server that answers at all. `has_read` are the opt-outs that it was earlier seen to have.
    pub fn check_any(&self, shown: &Shown, has_read: &BTreeSet<usize>, known: usize, now_unix_s: i64) {
        for listener in 0..LISTENERS {
            if shown.erased.contains(&listener) {
                assert!(self.erased.was_sent(listener, true), "{listener} opted out unasked");
            } else {
                let may_forget = !has_read.contains(&listener) || self.erased.was_sent(listener, false);
                assert!(
                    may_forget && self.erased.allows(listener, false, known, now_unix_s),
                    "{listener} has come back"
                );
            }
        }
        for listener in 1..LISTENERS {
            let mut expected = shown.segments[0].clone();
            expected
                .retain(|file| self.files[*file].listeners.contains(&listener) && !shown.erased.contains(&listener));
            // An erase may have kept a listener out of a table, and then been lifted, or lost with its disk.
            let is_excused = self.erased.was_sent(listener, true) && shown.segments[listener].is_subset(&expected);
            assert!(shown.segments[listener] == expected || is_excused, "listener {listener} has half of a change");
        }
    }

    /// What holds for a server that has had the first `known` writes, or those of them that were acknowledged.
    pub fn check_events(&self, shown: &Shown, known: usize, now_unix_s: i64) {
        let is_available = !shown.unavailable.iter().any(|feed| feed == EVENTS_FEED);
        for (listener, events) in shown.events.iter().enumerate().take(WRITTEN) {
            if shown.erased.contains(&listener) || !is_available {
                assert!(events.is_empty(), "listener {listener} is served {events:?}");
            } else {
                self.written.check(listener, events, known, now_unix_s, self.erased.was_sent(listener, true));
            }
        }
    }

    /// What holds for a server that has just been found to have all of the log.
    pub fn check_log(&self, shown: &Shown, known: usize, now_unix_s: i64) {
        for listener in 0..LISTENERS {
            let is_erased = shown.erased.contains(&listener);
            assert!(self.erased.allows(listener, is_erased, known, now_unix_s), "is {listener} erased? {is_erased}");
        }
    }

    /// What holds for a server that has just been found to have all of the feeds.
    pub fn check_feeds(&self, shown: &Shown) {
        for (number, file) in self.files.iter().enumerate() {
            let is_shown = shown.segments[0].contains(&number);
            let is_available = !shown.unavailable.iter().any(|feed| feed == file.feed);
            assert!(file.state != State::Out || !is_shown, "file {number} has come back");
            assert!(file.state != State::In || is_shown || !is_available, "file {number} is lost");
        }
        assert!(shown.layer.as_ref().is_none_or(|body| self.layer.contains(body)), "the layer is {:?}", shown.layer);
    }
}

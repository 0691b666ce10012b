//! All that this server holds on a listener, in every feed, whether or not any account sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::explained::{Explained, Hidden};
use super::unanswered::{Limit, Unanswered};
use crate::ingest::Ledger;
use crate::model::{Key, Second, SegmentNo};
use crate::node::{Node, Serving};
use crate::query::erasure::{Erasure, TypesInUse};
use crate::store::{Dataset, Extent, Feed, Memberships, Mention, Timed};

#[derive(Default)]
pub struct Export {
    /// Each segment with the id type that it is stored under, which is empty for an events feed. They are sorted by
    /// feed, id type and segment id.
    pub segments: Vec<(String, Explained)>,
    /// The places of the ids that have opted out.
    pub erased_ids: Vec<usize>,
    /// The feeds that are damaged, and so could not be searched, or not all of them.
    pub unavailable_feeds: Vec<String>,
    /// The server is a replica, which has no history to search.
    pub lacks_history: bool,
    pub version: u64,
}

/// One segment that is stored under one key.
struct StoredSegment {
    segment: SegmentNo,
    expiry: Second,
    /// Why it is not the listener's now, if it is not.
    past: Option<Hidden>,
    delivery: String,
}

/// What an erase of these ids would opt out, and what it finds.
pub fn erasure(serving: &Serving, ids: &[String]) -> Erasure {
    let feeds = Vec::from_iter(serving.directory.feeds().cloned());
    Erasure::of(ids, &feeds, &types_in_use(serving, &feeds))
}

/// The index of each of these ids that can be read, with the keys that an erase of it may have opted out. A type that
/// was in use at the time of that erase may have gone since, so all well-known types count.
pub fn keys_ever_erased(serving: &Serving, ids: &[String]) -> Vec<(usize, Vec<Key>)> {
    types_in_use(serving, &Vec::from_iter(serving.directory.feeds().cloned())).with_well_known().keys_by_id(ids)
}

/// A held delivery may be released later, so its id type counts as one that a feed has.
fn types_in_use<'a>(serving: &'a Serving, feeds: &[Arc<Feed>]) -> TypesInUse<'a> {
    let ledgers = Vec::from_iter(feeds.iter().map(|feed| Ledger::of(feed)));
    let delivered = ledgers.iter().flat_map(|ledger| ledger.other_id_types()).cloned().collect();
    TypesInUse::new(feeds, delivered, &serving.setup.config.settings)
}

impl Export {
    /// It looks under every key that an erase would take. It reads files of history, so it may wait for the disk.
    pub fn of(node: &Node, ids: &[String]) -> Result<Export, Unanswered> {
        Limit::LISTENER_IDS.check(ids.len())?;
        loop {
            let serving = node.serving().clone();
            if !serving.ready {
                return Err(Unanswered::Loading);
            }
            let export = Export::search(node, &serving, ids);
            // A commit removes the files that it has replaced, so one that came during the search can look like damage.
            let was_outrun = node.store().view().manifest.version != serving.directory.view.manifest.version;
            if export.unavailable_feeds.is_empty() || !was_outrun {
                return Ok(export);
            }
        }
    }

    fn search(node: &Node, serving: &Serving, ids: &[String]) -> Export {
        let keys_by_id = types_in_use(serving, &Vec::from_iter(serving.directory.feeds().cloned())).keys_by_id(ids);
        let now = node.clock.now();
        let keys = BTreeSet::from_iter(keys_by_id.iter().flat_map(|(_, keys)| keys).copied());
        let is_erased = |key: &Key| serving.directory.log.opt_outs.contains(*key);
        let erased_ids = keys_by_id.iter().filter(|(_, keys)| keys.iter().any(is_erased)).map(|(at, _)| *at).collect();
        let lacks_history = Extent::of(node.store().data()) == Extent::Served;
        let mut export = Export { erased_ids, lacks_history, version: serving.version, ..Export::default() };
        for feed in serving.directory.feeds() {
            let mut is_damaged = feed.damage.is_some();
            let pricing = serving.setup.config.settings.feed(feed.name()).pricing;
            let mut add = |id_type: &str, key: &Key, held: Vec<StoredSegment>| {
                for StoredSegment { segment, expiry, past, delivery } in held {
                    let segment = Explained::new(feed, pricing, feed.catalog.ids.id(segment), expiry, now);
                    let hidden = past.or(is_erased(key).then_some(Hidden::Erased)).or(segment.hidden);
                    export.segments.push((id_type.into(), Explained { hidden, delivery, ..segment }));
                }
            };
            for dataset in &feed.datasets {
                let mut past = node.store().past(feed, &dataset.id_type);
                for key in &keys {
                    add(dataset.id_type.name(), key, in_files(feed, dataset, &past.mentions(*key), *key));
                }
                is_damaged |= past.lacks_files && !lacks_history;
            }
            for key in &keys {
                add("", key, in_events(feed, *key));
            }
            if is_damaged {
                export.unavailable_feeds.push(feed.name().to_owned());
            }
        }
        export
            .segments
            .sort_by_cached_key(|(id_type, one)| (one.feed.clone(), id_type.clone(), one.segment_id.clone()));
        export
    }
}

/// Each segment once, with the last delivery that gave it, and once more for each withdrawn delivery that has it.
fn in_files(feed: &Feed, dataset: &Dataset, mentions: &[Mention], key: Key) -> Vec<StoredSegment> {
    let mut held = vec![];
    // For each segment, the mention that it is from, or its removal if history has nothing else.
    let mut best = BTreeMap::<SegmentNo, &Mention>::new();
    let path = |mention: &Mention| mention.run.map(|run| run.order.path.clone()).unwrap_or_default();
    let of_history = |mention: &Mention, why| StoredSegment {
        segment: mention.segment,
        expiry: feed.expiry(mention.day),
        past: Some(why),
        delivery: path(mention),
    };
    for mention in mentions {
        if mention.is_withdrawn() {
            held.push(of_history(mention, Hidden::Withdrawn));
        } else if best.get(&mention.segment).is_none_or(|known| known.as_source() <= mention.as_source()) {
            best.insert(mention.segment, mention);
        }
    }
    if let Some(found) = dataset.find(key) {
        found.for_each(|segment, day| {
            let delivery = best.remove(&segment).filter(|mention| !mention.is_removal).map(path).unwrap_or_default();
            held.push(StoredSegment { segment, expiry: feed.expiry(day), past: None, delivery });
        });
    }
    // The listener no longer has the segments that are left.
    for mention in best.into_values() {
        let why = if mention.is_removal { Hidden::Removed } else { Hidden::Replaced };
        held.push(of_history(mention, why));
    }
    held
}

fn in_events(feed: &Feed, key: Key) -> Vec<StoredSegment> {
    let mut memberships = Memberships::default();
    if let Some(events) = &feed.events {
        events.read(key, &mut memberships);
    }
    memberships.keep_below(feed.catalog.ids.count());
    let stored = |timed: &Timed| {
        let past = timed.is_removal().then_some(Hidden::Removed);
        StoredSegment { segment: timed.segment, expiry: timed.expiry, past, delivery: String::new() }
    };
    memberships.all().iter().map(stored).collect()
}

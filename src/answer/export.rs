//! All that this server holds on a listener, in every feed, whether or not any account sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::explained::{Explained, Hidden};
use super::unanswered::{Limit, Unanswered};
use crate::ingest::Ledger;
use crate::model::{Key, Second, SegmentNo};
use crate::node::{Node, Serving};
use crate::query::erasure::{Erasure, TypesInUse};
use crate::store::{Dataset, Extent, Feed, Memberships, Mention, Past, Timed};

#[derive(Default)]
pub struct Export {
    /// By feed, id type and segment id, each with its id type. Events feeds give none.
    pub segments: Vec<(String, Explained)>,
    /// The places of the ids that have opted out.
    pub erased_ids: Vec<usize>,
    /// The feeds that are damaged, and so could not be searched, or not all of them.
    pub unavailable_feeds: Vec<String>,
    /// This is a replica.
    pub lacks_history: bool,
    pub version: u64,
}

/// One segment that is stored under one key.
struct Holding {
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

/// The index of each of these ids that can be read, with the keys that an erase of it would opt out.
pub fn listener_keys(serving: &Serving, ids: &[String]) -> Vec<(usize, Vec<Key>)> {
    types_in_use(serving, &Vec::from_iter(serving.directory.feeds().cloned())).keys_by_id(ids)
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
            // A commit removes the files that it has replaced.
            let was_outrun = node.store().view().manifest.version != serving.directory.view.manifest.version;
            if export.unavailable_feeds.is_empty() || !was_outrun {
                return Ok(export);
            }
        }
    }

    fn search(node: &Node, serving: &Serving, ids: &[String]) -> Export {
        let (keys_by_id, now) = (listener_keys(serving, ids), node.clock.now());
        let keys = BTreeSet::from_iter(keys_by_id.iter().flat_map(|(_, keys)| keys).copied());
        let is_erased = |key: &Key| serving.directory.log.opt_outs.contains(*key);
        let erased_ids = keys_by_id.iter().filter(|(_, keys)| keys.iter().any(is_erased)).map(|(at, _)| *at).collect();
        let lacks_history = Extent::of(node.store().data()) == Extent::Served;
        let mut export = Export { erased_ids, lacks_history, version: serving.version, ..Export::default() };
        for feed in serving.directory.feeds() {
            let (mut is_damaged, pricing) =
                (feed.damage.is_some(), serving.setup.config.settings.feed(feed.name()).pricing);
            let mut add = |id_type: &str, key: &Key, held: Vec<Holding>| {
                for Holding { segment, expiry, past, delivery } in held {
                    let segment = Explained::new((feed, pricing), feed.catalog.ids.id(segment), expiry, now);
                    let hidden = past.or(is_erased(key).then_some(Hidden::Erased)).or(segment.hidden);
                    export.segments.push((id_type.into(), Explained { hidden, delivery, ..segment }));
                }
            };
            for dataset in &feed.datasets {
                let past = node.store().past(feed, &dataset.id_type);
                is_damaged |= past.lacks_files && !lacks_history;
                keys.iter().for_each(|key| add(dataset.id_type.name(), key, in_files(feed, dataset, &past, *key)));
            }
            keys.iter().for_each(|key| add("", key, in_events(feed, *key)));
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
fn in_files(feed: &Feed, dataset: &Dataset, past: &Past, key: Key) -> Vec<Holding> {
    let (mentions, mut held, mut best) = (past.mentions(key), vec![], BTreeMap::<SegmentNo, &Mention>::new());
    let path = |mention: &Mention| mention.run.map(|run| run.order.path.clone()).unwrap_or_default();
    let of_history = |mention: &Mention, why| Holding {
        segment: mention.segment,
        expiry: feed.expiry(mention.day),
        past: Some(why),
        delivery: path(mention),
    };
    for mention in &mentions {
        if mention.is_withdrawn() {
            held.push(of_history(mention, Hidden::Withdrawn));
        } else if best.get(&mention.segment).is_none_or(|known| known.as_source() <= mention.as_source()) {
            best.insert(mention.segment, mention);
        }
    }
    if let Some(found) = dataset.find(key) {
        found.for_each(|segment, day| {
            let delivery = best.remove(&segment).filter(|mention| !mention.is_removal).map(path).unwrap_or_default();
            held.push(Holding { segment, expiry: feed.expiry(day), past: None, delivery });
        });
    }
    held.extend(
        best.into_values().map(|one| of_history(one, if one.is_removal { Hidden::Removed } else { Hidden::Replaced })),
    );
    held
}

fn in_events(feed: &Feed, key: Key) -> Vec<Holding> {
    let mut memberships = Memberships::default();
    if let Some(events) = &feed.events {
        events.read(key, &mut memberships);
    }
    memberships.keep_below(feed.catalog.ids.count());
    let holding = |timed: &Timed| {
        let past = timed.is_removal().then_some(Hidden::Removed);
        Holding { segment: timed.segment, expiry: timed.expiry, past, delivery: String::new() }
    };
    memberships.all().iter().map(holding).collect()
}

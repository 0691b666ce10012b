//! All that this server holds on a listener, in every feed, whether or not any account sees it.

use std::collections::BTreeMap;

use super::explained::{Explained, Hidden};
use super::unanswered::{Limit, Unanswered};
use crate::ingest::Ledger;
use crate::model::{Day, Key, Second, SegmentNo};
use crate::node::{Node, Serving};
use crate::query::erasure::Erasure;
use crate::store::{Dataset, Feed, Memberships};

pub struct Export {
    /// By feed, id type and segment id, each with its id type. Events feeds give none.
    pub segments: Vec<(String, Explained)>,
    pub is_erased: bool,
    /// The feeds that are damaged, and so could not be searched.
    pub unavailable_feeds: Vec<String>,
    pub version: u64,
}

/// One feed's segments for the listener, of one id type.
type Held = BTreeMap<SegmentNo, Holding>;

#[derive(Clone, Default)]
struct Holding {
    expiry: Second,
    /// Why it is only in history, if it is.
    past: Option<Hidden>,
    delivery: String,
}

/// What an erase of these ids would opt out. A held delivery may be released later, so its id type counts as one that a
/// feed has.
pub fn erasure(serving: &Serving, ids: &[String]) -> Erasure {
    let feeds = Vec::from_iter(serving.directory.feeds().cloned());
    let ledgers = Vec::from_iter(feeds.iter().map(|feed| Ledger::of(feed)));
    let delivered = ledgers.iter().flat_map(|ledger| ledger.other_id_types()).cloned().collect();
    Erasure::of(ids, &feeds, &delivered, &serving.setup.config.settings)
}

impl Export {
    /// It looks under every key that an erase would take. It reads files of history, so it may wait for the disk.
    pub fn of(node: &Node, ids: &[String]) -> Result<Export, Unanswered> {
        Limit::LISTENER_IDS.check(ids.len())?;
        let (serving, now) = (node.serving().clone(), node.clock.now());
        if !serving.ready {
            return Err(Unanswered::Loading);
        }
        let (keys, directory) = (erasure(&serving, ids).keys, &serving.directory);
        let is_erased = keys.iter().any(|key| directory.log.opt_outs.contains(*key));
        let mut export = Export { segments: vec![], is_erased, unavailable_feeds: vec![], version: serving.version };
        for feed in directory.feeds() {
            export.unavailable_feeds.extend(feed.damage.as_ref().map(|_| feed.name().to_owned()));
            let of_files =
                feed.datasets.iter().map(|dataset| (dataset.id_type.name(), in_files(node, feed, dataset, &keys)));
            for (id_type, held) in of_files.chain([("", in_events(feed, &keys))]).filter(|(_, held)| !held.is_empty()) {
                let pricing = serving.setup.config.settings.feed(feed.name()).pricing;
                for (number, Holding { expiry, past, delivery }) in held {
                    let segment = Explained::new((feed, pricing), feed.catalog.ids.id(number), expiry, now);
                    let hidden = past.or(is_erased.then_some(Hidden::Erased)).or(segment.hidden);
                    export.segments.push((id_type.into(), Explained { hidden, delivery, ..segment }));
                }
            }
        }
        export
            .segments
            .sort_by(|(a, one), (b, other)| (&one.feed, a, &one.segment_id).cmp(&(&other.feed, b, &other.segment_id)));
        Ok(export)
    }
}

fn in_files(node: &Node, feed: &Feed, dataset: &Dataset, keys: &[Key]) -> Held {
    let mut held = Held::new();
    for found in keys.iter().filter_map(|key| dataset.find(*key)) {
        found.for_each(|number, day: Day| {
            let holding = held.entry(number).or_default();
            holding.expiry = holding.expiry.max(feed.expiry(day));
        });
    }
    for mention in node.store().mentions(feed, &dataset.id_type, keys) {
        let is_withdrawn = mention.run.is_some_and(|run| run.withdrawn);
        let mentioned = Holding {
            expiry: feed.expiry(mention.day),
            past: Some(if is_withdrawn { Hidden::Withdrawn } else { Hidden::Replaced }),
            delivery: mention.run.map(|run| run.order.path.clone()).unwrap_or_default(),
        };
        match held.get_mut(&mention.segment) {
            Some(_) if is_withdrawn => {}
            Some(present) if present.past.is_none() => present.delivery = mentioned.delivery,
            _ => _ = held.insert(mention.segment, mentioned),
        }
    }
    held
}

fn in_events(feed: &Feed, keys: &[Key]) -> Held {
    let (mut held, mut memberships) = (Held::new(), Memberships::default());
    for (events, key) in feed.events.iter().flat_map(|events| keys.iter().map(move |key| (events, *key))) {
        events.read(key, &mut memberships);
        memberships.keep_below(feed.catalog.ids.count());
        for timed in memberships.all().iter().filter(|timed| !timed.is_removal()) {
            let holding = held.entry(timed.segment).or_default();
            holding.expiry = holding.expiry.max(timed.expiry);
        }
    }
    held
}

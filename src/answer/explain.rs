//! What an account's feeds have on a listener, for a person who asks why an answer is what it is.

use std::collections::{BTreeMap, BTreeSet};

use super::explained::Explained;
use super::privacy::Signals;
use super::round::{Asked, Round};
use super::unanswered::Unanswered;
use super::verdict::Verdict;
use crate::model::Restriction;
use crate::node::Node;
use crate::settings::TokenHash;
use crate::store::Store;

/// A question about one listener.
#[derive(Clone, Copy, Default)]
pub struct Inquiry<'q> {
    pub token: Option<TokenHash>,
    pub account: &'q str,
    pub ids: &'q [&'q [u8]],
    pub signals: &'q [Signals<'q>],
    /// The campaign whose match or miss is to be explained, or empty.
    pub campaign_id: &'q str,
}

pub struct Explanation {
    /// Sorted by feed and segment id. A listener who has opted out has none.
    pub segments: Vec<Explained>,
    pub is_erased: bool,
    pub restriction: Option<Restriction>,
    pub verdict: Option<Verdict>,
    pub unavailable_feeds: Vec<String>,
    pub version: u64,
}

impl Inquiry<'_> {
    /// It reads files of history, so it may wait for the disk.
    pub fn explain(&self, node: &Node) -> Result<Explanation, Unanswered> {
        loop {
            let serving = node.serving().clone();
            let mut round = Round::new(&serving, &node.clock, 1);
            let mut asked = round.ask(round.account_in_full(self.token, self.account)?, self.ids)?;
            for signals in self.signals {
                round.heed(signals, &mut asked);
            }
            let is_erased = round.lookups.is_erased(&asked.listener);
            let segments = if is_erased { vec![] } else { round.stored(&asked, node.store()) };
            let verdict = (!self.campaign_id.is_empty()).then(|| round.judge(&asked, self.campaign_id, &segments));
            round.forget_hits();
            if !round.is_overtaken() {
                return Ok(Explanation {
                    segments,
                    is_erased,
                    restriction: round.restriction(&asked),
                    verdict: verdict.transpose()?,
                    unavailable_feeds: asked.account().unavailable.clone(),
                    version: serving.version,
                });
            }
        }
    }
}

impl<'a> Round<'a> {
    /// Each segment that the account's feeds hold for a listener, served or not, with its latest expiry and the
    /// delivery that gave it.
    fn stored(&mut self, asked: &Asked<'a>, store: &Store) -> Vec<Explained> {
        let feeds = &asked.account().holdings.feeds;
        // Both maps are keyed by a feed's place and a segment's number.
        let mut expiries = BTreeMap::new();
        let mut sources = BTreeMap::new();
        self.lookups.for_each_stored(&asked.listener, |place, number, expiry| {
            let known = expiries.entry((place, number)).or_insert(expiry);
            *known = expiry.max(*known);
        });
        for (place, dataset, key) in self.lookups.probed(&asked.listener) {
            let Some(found) = dataset.find(key) else { continue };
            let mut held = BTreeSet::new();
            found.for_each(|number, _| {
                held.insert(number);
            });
            let mentions = store.glance(&feeds[place], &dataset.id_type, key);
            for mention in mentions.iter().filter(|mention| held.contains(&mention.segment)) {
                let known = sources.entry((place, mention.segment)).or_insert(None);
                *known = mention.as_source().max(*known);
            }
        }
        let mut expiries = Vec::from_iter(expiries);
        expiries.sort_by_cached_key(|((place, number), _)| (*place, feeds[*place].catalog.ids.id(*number)));
        let explained = expiries.into_iter().map(|((place, number), expiry)| {
            let (feed, id) = (&feeds[place], feeds[place].catalog.ids.id(number));
            let delivery = match sources.get(&(place, number)) {
                Some(Some((_, Some(order)))) => order.path.clone(),
                _ => String::new(),
            };
            Explained { delivery, ..Explained::new(feed, feed.pricing, id, expiry, self.now) }
        });
        explained.collect()
    }
}

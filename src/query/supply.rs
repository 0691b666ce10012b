//! What one feed offers to a set of expressions today: its segments, and how long each exclusion has anyone to exclude.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::directory::Account;
use super::expression::{TermNo, Terms};
use super::served::{Served, ServedFeed};
use super::witnesses::Witness;
use crate::model::{Day, IdType, Key, SegmentNo};
use crate::settings::{Pricing, Settings};
use crate::store::OptOuts;

pub(super) const NEVER: Day = Day(u16::MAX);

/// A segment that an account may be served.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// `None` for a segment that no listener has been in.
    pub segment: Option<SegmentNo>,
    pub cpm_micros: u64,
    /// The first day on which none of its feed's listeners is known to be served.
    pub feed_expires: Day,
}

/// Why a segment is false for everybody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the segment is unknown")]
    Unknown,
    /// Its feed needs no taxonomy, and no delivery in effect has named it.
    #[error("the segment is unknown")]
    Unnamed,
    #[error("the segment has no unexpired listener")]
    Empty,
    #[error("the segment is inactive")]
    Inactive,
    #[error("its feed is damaged")]
    Damaged,
    #[error("its feed has wholly expired, or has no listeners")]
    Expired,
    #[error("its feed is out of contract, or not loaded")]
    OutOfContract,
}

/// All that a binding takes from one feed, so a binding is good while its supplies stay equal.
#[derive(Clone)]
pub struct Supply {
    /// For each id type that the feed has had: the first day on which none of its listeners is known to be served.
    pub(super) expiries: Vec<(IdType, Day)>,
    /// For each excluded segment: the first day on which none of its listeners is known to be served. That is [`NEVER`]
    /// for a segment that the settings allow to be empty.
    pub(super) exclusions: BTreeMap<TermNo, Day>,
    served: Result<Arc<Served>, Unavailable>,
    pricing: Pricing,
    /// The first day on which none of the feed's listeners is known to be served.
    feed_expires: Day,
    /// The listeners who vouch for those days.
    witnesses: Vec<Key>,
}

impl Supply {
    /// A supply for each of [`Terms::feeds`]. `excluded` are the terms under a NOT, and `account` is `None` for an
    /// account that sees no feed.
    pub fn of(
        terms: &Terms,
        excluded: &BTreeSet<TermNo>,
        account: Option<Account>,
        settings: &Settings,
        today: Day,
    ) -> Vec<Supply> {
        Supply::of_some(terms, excluded, account, settings, today, |_| None)
    }

    /// Like [`Supply::of`], but where `kept` gives a supply for a feed's place, that one is not worked out again.
    pub(super) fn of_some(
        terms: &Terms,
        excluded: &BTreeSet<TermNo>,
        account: Option<Account>,
        settings: &Settings,
        today: Day,
        kept: impl Fn(usize) -> Option<Supply>,
    ) -> Vec<Supply> {
        let mut by_feed = vec![vec![]; terms.feeds().len()];
        for &term in excluded {
            by_feed[terms.feed(term)].push((term, terms.segment_id(term)));
        }
        let supply = |(name, excluded): (&Arc<str>, Vec<_>)| {
            let Some(account) = account else { return Supply::none(Unavailable::OutOfContract) };
            match account.feed(name) {
                Some((_, feed)) => {
                    Supply::new(feed, excluded, &settings.feed(name).may_be_empty, account.opt_outs, today)
                }
                None if account.unavailable.iter().any(|damaged| **damaged == **name) => {
                    Supply::none(Unavailable::Damaged)
                }
                None => Supply::none(Unavailable::OutOfContract),
            }
        };
        terms
            .feeds()
            .iter()
            .zip(by_feed)
            .enumerate()
            .map(|(place, feed)| kept(place).unwrap_or_else(|| supply(feed)))
            .collect()
    }

    /// Whether one of its witnesses has opted out since it was made.
    pub fn is_undermined(&self, opt_outs: &OptOuts) -> bool {
        self.witnesses.iter().any(|key| opt_outs.contains(*key))
    }

    pub(super) fn offer(&self, term: TermNo, id: &str) -> Result<Offer, Unavailable> {
        let served = self.served.as_ref().map_err(|why| *why)?;
        let (record, exclusion) = (served.catalog.taxonomy.get(id), self.exclusions.get(&term));
        match record {
            _ if served.serves_id(id) => {}
            Some(_) => return Err(Unavailable::Inactive),
            None if !served.serves_unlisted() => return Err(Unavailable::Unknown),
            None if exclusion != Some(&NEVER) => return Err(Unavailable::Unnamed),
            None => {}
        }
        let cpm_micros = self.pricing.cpm_micros(record);
        Ok(Offer { segment: served.catalog.ids.number(id), cpm_micros, feed_expires: self.feed_expires })
    }

    fn new(
        feed: &ServedFeed,
        excluded: Vec<(TermNo, &str)>,
        may_be_empty: &BTreeSet<String>,
        opt_outs: &OptOuts,
        today: Day,
    ) -> Supply {
        if feed.events.is_some() {
            return Supply::of_events(feed, excluded, may_be_empty);
        }
        let (mut exclusions, mut searched, mut numbers) = (BTreeMap::new(), vec![], vec![]);
        for (term, id) in excluded {
            if may_be_empty.contains(id) {
                exclusions.insert(term, NEVER);
            } else if let Some(number) = feed.catalog.ids.number(id)
                && feed.served.serves(number)
            {
                searched.push(term);
                numbers.push(number);
            } else {
                exclusions.insert(term, Day(0));
            }
        }
        let expires = |witness: &Option<Witness>| witness.map_or(Day(0), |witness| witness.expires);
        let of_segments = feed.witnesses.of_segments(feed, &numbers, opt_outs, today);
        exclusions.extend(searched.into_iter().zip(of_segments.iter().map(expires)));
        let id_types = feed.state.id_types();
        let of_types =
            Vec::from_iter(id_types.iter().map(|id_type| feed.witnesses.of_type(feed, id_type, opt_outs, today)));
        let expiries = id_types.into_iter().cloned().zip(of_types.iter().map(expires)).collect();
        let feed_expires = of_types.iter().map(expires).max().unwrap_or(Day(0));
        let witnesses = of_segments.iter().chain(&of_types).flatten().map(|witness| witness.key).collect();
        Supply { expiries, exclusions, served: Ok(feed.served.clone()), pricing: feed.pricing, feed_expires, witnesses }
    }

    /// Writers empty a segment in the ordinary course, so an exclusion needs no witness. It is enough that some write
    /// has named the segment.
    fn of_events(feed: &ServedFeed, excluded: Vec<(TermNo, &str)>, may_be_empty: &BTreeSet<String>) -> Supply {
        let expires = |id| if feed.served.serves_id(id) || may_be_empty.contains(id) { NEVER } else { Day(0) };
        Supply {
            expiries: vec![],
            exclusions: excluded.into_iter().map(|(term, id)| (term, expires(id))).collect(),
            served: Ok(feed.served.clone()),
            pricing: feed.pricing,
            feed_expires: NEVER,
            witnesses: vec![],
        }
    }

    fn none(why: Unavailable) -> Supply {
        Supply {
            expiries: vec![],
            exclusions: BTreeMap::new(),
            served: Err(why),
            pricing: Pricing::default(),
            feed_expires: Day(0),
            witnesses: vec![],
        }
    }
}

impl PartialEq for Supply {
    fn eq(&self, other: &Supply) -> bool {
        let [mine, theirs] =
            [self, other].map(|supply| (supply.served.as_ref().map(Arc::as_ptr), &supply.expiries, &supply.exclusions));
        mine == theirs && self.pricing == other.pricing
    }
}

//! Ties the terms of expressions to one view of the store: which segment each is, its price, and whether it is served.
//!
//! The rule on exclusions is here. A term under a NOT that is false for everybody would let everybody in, so its
//! campaign matches nobody. If that is so only for one id type, the campaign matches no request with such an id.

use std::collections::BTreeMap;

use super::expression::{TermMap, TermNo, Terms, Tree};
use super::supply::NEVER;
pub use super::supply::{Offer, Supply, Unavailable};
use crate::model::{Day, Id, IdType, shell_word};

/// What one view says of each term. It holds for the day that it was made on, and for the next.
#[derive(Debug)]
pub struct Binding {
    offers: Vec<Result<Offer, Unavailable>>,
    maps: Vec<TermMap>,
    /// For each excluded term: the first day on which its segment is not known to have a listener.
    exclusions: BTreeMap<TermNo, Day>,
    /// By a feed's place in [`Terms::feeds`]: the first day on which each id type is not known to have a listener.
    expiries: Vec<Vec<(IdType, Day)>>,
    /// The earliest day in `expiries`.
    first_expiry: Day,
}

impl Binding {
    /// Binds terms to what their feeds supply. `supplies` has one for each of [`Terms::feeds`].
    pub fn to(terms: &Terms, supplies: &[Supply]) -> Binding {
        let expiries = Vec::from_iter(supplies.iter().map(|supply| supply.expiries.clone()));
        let first_expiry = expiries.iter().flatten().map(|(_, day)| *day).min().unwrap_or(NEVER);
        let exclusions = supplies.iter().flat_map(|supply| supply.exclusions.clone()).collect();
        let offer = |term, id: &str| supplies[terms.feed(term)].offer(term, id);
        Binding { exclusions, expiries, first_expiry, ..Binding::new(terms, offer) }
    }

    /// A binding in which no excluded segment empties and no id type expires. `resolve` is given each term and its
    /// segment id.
    pub fn new(terms: &Terms, mut resolve: impl FnMut(TermNo, &str) -> Result<Offer, Unavailable>) -> Binding {
        let offers: Vec<_> = terms.all().map(|term| resolve(term, terms.segment_id(term))).collect();
        let mut maps = vec![TermMap::default(); terms.feeds().len()];
        for (term, offer) in terms.all().zip(&offers) {
            if let Ok(Offer { segment: Some(segment), .. }) = offer {
                maps[terms.feed(term)].insert(*segment, term);
            }
        }
        Binding { offers, maps, exclusions: BTreeMap::new(), expiries: vec![], first_expiry: NEVER }
    }

    /// The served terms of the feed at this place in [`Terms::feeds`].
    #[inline]
    pub fn map(&self, feed: usize) -> &TermMap {
        &self.maps[feed]
    }

    pub fn cpm_micros(&self, term: TermNo) -> u64 {
        self.offers[term.index()].map_or(0, |offer| offer.cpm_micros)
    }

    /// The first day on which something under a NOT is unavailable, so that the exclusion would exclude nobody.
    pub fn lapses(&self, tree: Tree) -> Day {
        let mut first = NEVER;
        tree.for_each_negated(&mut |term| {
            let lapses = match self.offers[term.index()] {
                Ok(offer) => offer.feed_expires.min(self.empties(term)),
                Err(_) => Day(0),
            };
            first = first.min(lapses);
        });
        first
    }

    /// The places, in order, of the feeds in which a type that one of these ids would find has wholly expired.
    #[inline]
    pub fn expired_for(&self, ids: &[Id], today: Day) -> Vec<usize> {
        if today < self.first_expiry {
            return vec![];
        }
        let is_asked_for = |stored: &IdType| ids.iter().any(|id| id.id_type.finds(stored));
        (0..self.expiries.len()).filter(|&feed| self.expired_types(feed, today).any(is_asked_for)).collect()
    }

    /// Each of the expression's unavailable segments once, as `FEED:SEGMENT_ID (why)`.
    pub fn all_unavailable(&self, tree: Tree, terms: &Terms, today: Day) -> Vec<String> {
        let found: BTreeMap<_, _> =
            tree.terms().filter_map(|term| Some((term, self.unavailable(term, today)?))).collect();
        found.into_iter().map(|(term, why)| format!("{} ({why})", terms.name(term))).collect()
    }

    /// Why a campaign with this expression matches nobody today, or nobody of some id type.
    pub fn why_lapsed(&self, tree: Tree, terms: &Terms, today: Day) -> Option<String> {
        let (mut for_all, mut for_type) = (None, None);
        tree.for_each_negated(&mut |term| {
            for_all = for_all.or_else(|| Some((term, self.unavailable(term, today)?)));
            for_type = for_type.or_else(|| Some((term, self.expired_types(terms.feed(term), today).next()?)));
        });
        if let Some((term, why)) = for_all {
            let is_empty = matches!(why, Unavailable::Empty | Unavailable::Unnamed);
            let remedy = if is_empty { "; if that is expected, list it in its feed's may_be_empty" } else { "" };
            return Some(format!("it excludes {}, but {why}{remedy}", terms.name(term)));
        }
        let (term, id_type) = for_type?;
        Some(format!(
            "it matches no request with an id of type {id_type}: it excludes {}, but that feed has no {id_type} \
             listener left. Have more sent, or run: segmentd drop {} --id-type {id_type}",
            terms.name(term),
            shell_word(&terms.feeds()[terms.feed(term)])
        ))
    }

    /// Why a term is false for everybody today, if it is.
    pub fn unavailable(&self, term: TermNo, today: Day) -> Option<Unavailable> {
        match self.offers[term.index()] {
            Ok(offer) if today >= offer.feed_expires => Some(Unavailable::Expired),
            Ok(_) => (today >= self.empties(term)).then_some(Unavailable::Empty),
            Err(why) => Some(why),
        }
    }

    /// The first day on which an excluded term is not known to have a listener. For any other term it is never.
    fn empties(&self, term: TermNo) -> Day {
        self.exclusions.get(&term).copied().unwrap_or(NEVER)
    }

    fn expired_types(&self, feed: usize, today: Day) -> impl Iterator<Item = &IdType> {
        let expiries = self.expiries.get(feed).into_iter().flatten();
        expiries.filter(move |(_, day)| today >= *day).map(|(id_type, _)| id_type)
    }
}

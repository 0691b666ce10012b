//! Ties the terms of expressions to one view of the store: which segment each is, its price, and whether it is served.

use super::expression::{TermMap, TermNo, Terms, Tree};
use crate::model::{Day, SegmentNo};

/// A segment that an account may be served.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// `None` for a segment that the taxonomy lists and no listener has been in.
    pub segment: Option<SegmentNo>,
    pub cpm_micros: u64,
    /// The first day on which all of its feed has expired.
    pub feed_expires: Day,
}

/// Why a segment is false for everybody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the segment is unknown")]
    Unknown,
    #[error("the segment is inactive")]
    Inactive,
    #[error("its feed is damaged")]
    Damaged,
    #[error("its feed has wholly expired")]
    Expired,
    #[error("its feed is not one that the account sees")]
    OutOfContract,
}

/// What one view says of each term. It holds for any date, so only a commit or new settings outdate it.
#[derive(Debug)]
pub struct Binding {
    offers: Vec<Result<Offer, Unavailable>>,
    maps: Vec<TermMap>,
}

impl Binding {
    /// `resolve` is given a feed's place in [`Terms::feeds`] and a segment id.
    pub fn new(terms: &Terms, mut resolve: impl FnMut(usize, &str) -> Result<Offer, Unavailable>) -> Binding {
        let offers: Vec<_> = terms.all().map(|term| resolve(terms.feed(term), terms.segment_id(term))).collect();
        let mut maps = vec![TermMap::default(); terms.feeds().len()];
        for (term, offer) in terms.all().zip(&offers) {
            if let Ok(Offer { segment: Some(segment), .. }) = offer {
                maps[terms.feed(term)].insert(*segment, term);
            }
        }
        Binding { offers, maps }
    }

    /// The served terms of the feed at this place in [`Terms::feeds`].
    #[inline]
    pub fn map(&self, feed: usize) -> &TermMap {
        &self.maps[feed]
    }

    pub fn cpm_micros(&self, term: TermNo) -> u64 {
        self.offers[term.index()].map_or(0, |offer| offer.cpm_micros)
    }

    pub fn unavailable(&self, term: TermNo, today: Day) -> Option<Unavailable> {
        match self.offers[term.index()] {
            Ok(offer) => (today >= offer.feed_expires).then_some(Unavailable::Expired),
            Err(why) => Some(why),
        }
    }

    /// The first day on which something under a NOT is unavailable, so that the exclusion would exclude nobody.
    pub fn lapses(&self, tree: Tree) -> Day {
        let mut first = Day(u16::MAX);
        tree.for_each_negated(&mut |term| {
            first = first.min(self.offers[term.index()].map_or(Day(0), |offer| offer.feed_expires));
        });
        first
    }

    /// The first term under a NOT that is unavailable today.
    pub fn lapsed(&self, tree: Tree, today: Day) -> Option<(TermNo, Unavailable)> {
        let mut first = None;
        tree.for_each_negated(&mut |term| first = first.or_else(|| Some((term, self.unavailable(term, today)?))));
        first
    }
}

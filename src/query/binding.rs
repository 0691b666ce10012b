//! Ties the terms of expressions to one view of the store: which segment each is, its price, and whether it is served.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::directory::Account;
use super::expression::{TermMap, TermNo, Terms, Tree};
use super::served::Served;
use crate::model::{Day, Id, IdType, SegmentNo};
use crate::store::Feed;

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
    #[error("its feed has wholly expired, or has no listeners")]
    Expired,
    #[error("its feed is out of contract, or not loaded")]
    OutOfContract,
}

/// What one view says of each term. It holds for any date, so only a commit or new settings outdate it.
#[derive(Debug)]
pub struct Binding {
    offers: Vec<Result<Offer, Unavailable>>,
    maps: Vec<TermMap>,
    /// By a feed's place in [`Terms::feeds`].
    expiries: Vec<Expiries>,
    /// The earliest of them all.
    first_expiry: Day,
}

/// For each of a feed's id types, the first day on which all of its listeners have expired.
type Expiries = Vec<(IdType, Day)>;

/// All that a binding takes from one feed, so a binding is good while its supplies stay equal.
pub struct Supply(Result<(Arc<Served>, Expiries), Unavailable>);

impl Supply {
    /// One for each of [`Terms::feeds`]. An account that sees no feed is `None`.
    pub fn of(terms: &Terms, account: Option<Account>) -> Vec<Supply> {
        let supply = |name: &str| {
            let account = account.ok_or(Unavailable::OutOfContract)?;
            match account.feed(name) {
                Some((_, feed)) => Ok((feed.served.clone(), expiries(feed))),
                None if account.unavailable.iter().any(|damaged| damaged == name) => Err(Unavailable::Damaged),
                None => Err(Unavailable::OutOfContract),
            }
        };
        terms.feeds().iter().map(|name| Supply(supply(name))).collect()
    }

    fn offer(&self, id: &str) -> Result<Offer, Unavailable> {
        let (served, expiries) = self.0.as_ref().map_err(|why| *why)?;
        let record = served.catalog.taxonomy.get(id);
        if !served.serves_id(id) {
            return Err(if record.is_some() { Unavailable::Inactive } else { Unavailable::Unknown });
        }
        let cpm_micros = record.map_or(0, |record| record.cpm_micros);
        let feed_expires = expiries.iter().map(|(_, day)| *day).max().unwrap_or(Day(0));
        Ok(Offer { segment: served.catalog.ids.number(id), cpm_micros, feed_expires })
    }
}

impl PartialEq for Supply {
    fn eq(&self, other: &Supply) -> bool {
        let [mine, theirs] =
            [self, other].map(|supply| supply.0.as_ref().map(|(served, days)| (Arc::as_ptr(served), days)));
        mine == theirs
    }
}

impl Binding {
    pub fn to(terms: &Terms, supplies: &[Supply]) -> Binding {
        let of_feed = |supply: &Supply| supply.0.as_ref().map_or(vec![], |(_, expiries)| expiries.clone());
        let expiries: Vec<_> = supplies.iter().map(of_feed).collect();
        let first_expiry = expiries.iter().flatten().map(|(_, day)| *day).min().unwrap_or(Day(u16::MAX));
        Binding { expiries, first_expiry, ..Binding::new(terms, |feed, id| supplies[feed].offer(id)) }
    }

    /// `resolve` is given a feed's place in [`Terms::feeds`] and a segment id.
    pub fn new(terms: &Terms, mut resolve: impl FnMut(usize, &str) -> Result<Offer, Unavailable>) -> Binding {
        let offers: Vec<_> = terms.all().map(|term| resolve(terms.feed(term), terms.segment_id(term))).collect();
        let mut maps = vec![TermMap::default(); terms.feeds().len()];
        for (term, offer) in terms.all().zip(&offers) {
            if let Ok(Offer { segment: Some(segment), .. }) = offer {
                maps[terms.feed(term)].insert(*segment, term);
            }
        }
        Binding { offers, maps, expiries: vec![], first_expiry: Day(u16::MAX) }
    }

    /// The served terms of the feed at this place in [`Terms::feeds`].
    #[inline]
    pub fn map(&self, feed: usize) -> &TermMap {
        &self.maps[feed]
    }

    pub fn cpm_micros(&self, term: TermNo) -> u64 {
        self.offers[term.index()].map_or(0, |offer| offer.cpm_micros)
    }

    fn unavailable(&self, term: TermNo, today: Day) -> Option<Unavailable> {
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

    /// The places, in order, of the feeds in which all that one of these ids could find has expired.
    #[inline]
    pub fn expired_for(&self, ids: &[Id], today: Day) -> Vec<usize> {
        if today < self.first_expiry {
            return vec![];
        }
        let has_expired = |feed: usize, id: &Id| {
            let found = self.expiries[feed].iter().filter(|(id_type, _)| id.id_type.finds(id_type));
            found.map(|(_, day)| *day).max().is_some_and(|day| today >= day)
        };
        (0..self.expiries.len()).filter(|&feed| ids.iter().any(|id| has_expired(feed, id))).collect()
    }

    /// Each of the expression's unavailable segments once, as `FEED:SEGMENT_ID (why)`.
    pub fn all_unavailable(&self, tree: Tree, terms: &Terms, today: Day) -> Vec<String> {
        let found: BTreeMap<_, _> =
            tree.terms().filter_map(|term| Some((term, self.unavailable(term, today)?))).collect();
        found.into_iter().map(|(term, why)| format!("{} ({why})", terms.name(term))).collect()
    }

    /// Why a campaign with this expression matches nobody today.
    pub fn why_lapsed(&self, tree: Tree, terms: &Terms, today: Day) -> Option<String> {
        self.lapsed(tree, today).map(|(term, why)| format!("it excludes {}, but {why}", terms.name(term)))
    }

    /// The first term under a NOT that is unavailable today.
    fn lapsed(&self, tree: Tree, today: Day) -> Option<(TermNo, Unavailable)> {
        let mut first = None;
        tree.for_each_negated(&mut |term| first = first.or_else(|| Some((term, self.unavailable(term, today)?))));
        first
    }
}

fn expiries(feed: &Feed) -> Expiries {
    let expires = |dataset| feed.last_day_of(dataset).map_or(Day(0), |day| day.plus(1));
    feed.datasets.iter().map(|dataset| (dataset.id_type.clone(), expires(dataset))).collect()
}

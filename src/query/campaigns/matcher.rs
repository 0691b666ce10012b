//! Matches listeners against a set of campaigns, as priced and paused by one view of the store.

use std::sync::Arc;

use super::fee::{Bill, Price};
use super::index::OpenGates;
use super::set::CampaignSet;
use crate::model::{Day, Id, SegmentNo};
use crate::query::binding::Binding;
use crate::query::expression::TermNo;

#[derive(Debug)]
pub struct Matcher {
    set: Arc<CampaignSet>,
    binding: Binding,
    /// By term.
    prices: Vec<Price>,
    /// For each campaign, the first day on which it is paused.
    pauses: Vec<Day>,
    /// For each campaign that matches a listener with no segments, in order.
    standing: Vec<StandingAnswer>,
    /// The places of the campaigns in `standing` that have `match_anonymous`.
    anonymous: Vec<usize>,
}

/// A campaign that targets the listener.
#[derive(Clone, Copy, Debug)]
pub struct Match<'a> {
    /// Its place in the set.
    pub campaign: usize,
    pub cpm_micros: u64,
    /// The segments that the fee is for, each once.
    pub used: &'a [TermNo],
}

/// Working space for one thread. It serves any matcher, and stops allocating once it has grown.
#[derive(Debug, Default)]
pub struct Scratch {
    /// By term, all ones for the listener's. All zero between listeners.
    members: Vec<u64>,
    open: OpenGates,
    candidates: Vec<u32>,
    bill: Bill,
}

/// A campaign's answer for a listener who has none of its terms.
#[derive(Debug)]
struct StandingAnswer {
    campaign: u32,
    cpm_micros: u64,
    used: Box<[TermNo]>,
}

impl Matcher {
    /// `binding` must be of the set's terms.
    pub fn new(set: Arc<CampaignSet>, binding: Binding) -> Matcher {
        let terms = set.terms();
        let price = |term| Price { cpm_micros: binding.cpm_micros(term), feed: terms.feed(term) };
        let prices: Vec<Price> = terms.all().map(price).collect();
        let pauses = set.targets.iter().map(|target| binding.lapses(target.tree())).collect();
        let mut nobody = Scratch::default();
        nobody.enter(&set, &[]);
        let standing = set.index.standing().iter().filter_map(|&campaign| {
            let target = set.targets[campaign as usize].tree();
            let (cpm_micros, used) = nobody.bill.charge(target, &nobody.members, &prices)?;
            Some(StandingAnswer { campaign, cpm_micros, used: used.into() })
        });
        let standing = Vec::from_iter(standing);
        let campaigns = standing.iter().map(|standing| standing.campaign as usize);
        let anonymous = campaigns.filter(|campaign| set.campaigns()[*campaign].match_anonymous).collect();
        Matcher { standing, anonymous, set, binding, prices, pauses }
    }

    #[inline]
    pub fn set(&self) -> &Arc<CampaignSet> {
        &self.set
    }

    pub fn why_paused(&self, campaign: usize, today: Day) -> Option<String> {
        self.binding.why_lapsed(self.set.targets[campaign].tree(), self.set.terms(), today)
    }

    /// A campaign's segments that are false for everybody today, with why.
    pub fn unavailable(&self, campaign: usize, today: Day) -> Vec<String> {
        self.binding.all_unavailable(self.set.targets[campaign].tree(), self.set.terms(), today)
    }

    pub(super) fn binding(&self) -> &Binding {
        &self.binding
    }

    /// Appends the terms among one feed's segments.
    #[inline]
    pub fn find_terms(&self, feed: &str, segments: &[SegmentNo], terms: &mut Vec<TermNo>) {
        if let Some(place) = self.set.terms().feed_place(feed) {
            self.binding.map(place).for_each(segments, |_, term| terms.push(term));
        }
    }

    /// Hands `sink` each campaign that targets the listener with these ids and terms, in the order of the set. A
    /// campaign is left out if it excludes a segment of a feed in which a type of these ids has wholly expired.
    ///
    /// Nothing is known of a listener with no ids, so only campaigns that ask for that match them, and at no fee.
    #[inline]
    pub fn matches_listener(
        &self,
        ids: &[Id],
        terms: &[TermNo],
        today: Day,
        scratch: &mut Scratch,
        mut sink: impl FnMut(Match),
    ) {
        if ids.is_empty() {
            let running = self.anonymous.iter().filter(|campaign| today < self.pauses[**campaign]);
            for &campaign in running {
                sink(Match { campaign, cpm_micros: 0, used: &[] });
            }
            return;
        }
        let expired = self.binding.expired_for(ids, today);
        self.matches(terms, today, scratch, |found| {
            let mut has_lapsed = false;
            if !expired.is_empty() {
                let (tree, terms) = (self.set.targets[found.campaign].tree(), self.set.terms());
                tree.for_each_negated(&mut |term| has_lapsed |= expired.binary_search(&terms.feed(term)).is_ok());
            }
            if !has_lapsed {
                sink(found);
            }
        });
    }

    /// Sets `fees` to the highest price among `used` in each feed, with the feed's place.
    #[inline]
    pub fn fees_by_feed(&self, used: &[TermNo], fees: &mut Vec<(usize, u64)>) {
        fees.clear();
        for Price { cpm_micros, feed } in used.iter().map(|term| self.prices[term.index()]) {
            match fees.iter_mut().rfind(|fee| fee.0 == feed) {
                Some(fee) => fee.1 = fee.1.max(cpm_micros),
                None => fees.push((feed, cpm_micros)),
            }
        }
    }

    /// Like [`Matcher::matches_listener`], but without the rules on ids.
    pub fn matches(&self, terms: &[TermNo], today: Day, scratch: &mut Scratch, mut sink: impl FnMut(Match)) {
        scratch.enter(&self.set, terms);
        let Scratch { members, open, candidates, bill } = scratch;
        candidates.clear();
        self.set.index.candidates(terms, open, candidates);
        let mut offer = |campaign: u32, cpm_micros, used: &[TermNo]| {
            if today < self.pauses[campaign as usize] {
                sink(Match { campaign: campaign as usize, cpm_micros, used });
            }
        };
        let mut standing = self.standing.iter().peekable();
        for &campaign in &*candidates {
            while let Some(next) = standing.next_if(|next| next.campaign <= campaign) {
                if next.campaign != campaign {
                    offer(next.campaign, next.cpm_micros, &next.used);
                }
            }
            let target = self.set.targets[campaign as usize].tree();
            if let Some((cpm_micros, used)) = bill.charge(target, members, &self.prices) {
                offer(campaign, cpm_micros, used);
            }
        }
        standing.for_each(|next| offer(next.campaign, next.cpm_micros, &next.used));
        scratch.leave(terms);
    }

    /// Gives what [`Matcher::matches`] does by evaluating every campaign: the baseline that the index is measured by.
    pub fn matches_in_turn(&self, terms: &[TermNo], today: Day, scratch: &mut Scratch, mut sink: impl FnMut(Match)) {
        scratch.enter(&self.set, terms);
        for (campaign, target) in self.set.targets.iter().enumerate() {
            if today < self.pauses[campaign]
                && let Some((cpm_micros, used)) = scratch.bill.charge(target.tree(), &scratch.members, &self.prices)
            {
                sink(Match { campaign, cpm_micros, used });
            }
        }
        scratch.leave(terms);
    }
}

impl Scratch {
    /// Makes room for this set, and marks the listener's terms. [`Scratch::leave`] must clear them again.
    fn enter(&mut self, set: &CampaignSet, terms: &[TermNo]) {
        let term_count = set.terms().all().len();
        self.members.resize(term_count.max(self.members.len()), 0);
        self.bill.make_room(term_count, set.terms().feeds().len());
        terms.iter().for_each(|term| self.members[term.index()] = u64::MAX);
    }

    fn leave(&mut self, terms: &[TermNo]) {
        terms.iter().for_each(|term| self.members[term.index()] = 0);
    }
}

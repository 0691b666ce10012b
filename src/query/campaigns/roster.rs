//! All of one account's campaigns: its main list with the changes since, as if they were one list.

use std::ops::Range;
use std::sync::Arc;

use super::changes::Changes;
use super::matcher::{Match, Matcher, Scratch};
use super::page::Page;
use super::set::Campaign;
use crate::model::{Day, Id, SegmentNo};
use crate::query::expression::{TermNo, Terms, Tree};

#[derive(Clone)]
pub struct Roster {
    pub(super) main: Arc<Page>,
    /// The campaigns that have been put since the main list was stored, if anything has changed.
    pub(super) changed: Option<(Arc<Page>, Arc<Overlay>)>,
}

/// How the changed campaigns lie over the main list.
pub(super) struct Overlay {
    pub changes: Changes,
    /// Each changed campaign's place among all the campaigns, in rising order. See [`Changes::places`].
    places: Vec<usize>,
    /// The places of the main list's campaigns that are replaced or deleted, in rising order.
    hidden: Vec<usize>,
}

/// One of a roster's campaigns.
#[derive(Clone, Copy)]
pub struct Listed<'a> {
    matcher: &'a Matcher,
    at: usize,
}

/// A campaign that targets a listener.
pub struct Targeting<'a> {
    matcher: &'a Matcher,
    found: Match<'a>,
    /// Each feed by its place among the matcher's, with its share of the fee.
    fees: &'a [(usize, u64)],
}

/// One listener's terms, and working space for one thread.
#[derive(Default)]
pub struct Candidate {
    /// The listener's terms as the main list numbers them, and as the changed campaigns do.
    terms: [Vec<TermNo>; 2],
    scratch: Scratch,
    fees: Vec<(usize, u64)>,
    /// The changed campaigns that match, each with its fee and its part of `used`.
    waiting: Vec<(usize, u64, Range<usize>)>,
    used: Vec<TermNo>,
}

impl Overlay {
    pub fn new(changes: Changes, main: &Page) -> Arc<Overlay> {
        let (main, places) = (main.set(), changes.places(main.set()));
        let replaced = places.iter().copied().filter(|place| *place < main.campaigns().len());
        let mut hidden = Vec::from_iter(replaced.chain(changes.deleted.iter().filter_map(|id| main.place(id))));
        hidden.sort_unstable();
        Arc::new(Overlay { changes, places, hidden })
    }

    #[inline]
    fn hides(&self, place: usize) -> bool {
        self.hidden.binary_search(&place).is_ok()
    }
}

impl Roster {
    pub fn count(&self) -> usize {
        let main = self.main.set().campaigns().len();
        self.changed.as_ref().map_or(main, |(_, overlay)| main + overlay.places.len() - overlay.hidden.len())
    }

    /// Every campaign, in the order in which they were first set.
    pub fn all(&self) -> impl Iterator<Item = Listed<'_>> {
        let last_changed = self.changed.as_ref().and_then(|(_, overlay)| overlay.places.last());
        let end = self.main.set().campaigns().len().max(last_changed.map_or(0, |last| last + 1));
        (0..end).filter_map(|place| match &self.changed {
            Some((page, overlay)) if let Ok(at) = overlay.places.binary_search(&place) => {
                Some(Listed { matcher: &page.matcher, at })
            }
            Some((_, overlay)) if overlay.hides(place) => None,
            _ => Some(Listed { matcher: &self.main.matcher, at: place }),
        })
    }

    pub fn get(&self, id: &str) -> Option<Listed<'_>> {
        let page = match &self.changed {
            Some((page, _)) if page.set().place(id).is_some() => page,
            Some((_, overlay)) if overlay.changes.deleted.contains(id) => return None,
            _ => &self.main,
        };
        Some(Listed { matcher: &page.matcher, at: page.set().place(id)? })
    }

    /// Each campaign that is paused today, for all or for some id type, with why in words.
    pub fn all_paused(&self, today: Day) -> impl Iterator<Item = (&Campaign, String)> {
        self.all().filter_map(move |listed| Some((listed.campaign(), listed.why_paused(today)?)))
    }

    /// Notes the terms among one feed's segments.
    #[inline]
    pub fn find_terms(&self, feed: &str, segments: &[SegmentNo], candidate: &mut Candidate) {
        for (page, terms) in self.pages().zip(&mut candidate.terms) {
            page.matcher.find_terms(feed, segments, terms);
        }
    }

    /// Hands `sink` each campaign that targets the listener with these ids, in order, and forgets the listener's terms.
    /// A listener with no ids is anonymous.
    #[inline]
    pub fn matches(&self, ids: &[Id], today: Day, candidate: &mut Candidate, mut sink: impl FnMut(Targeting)) {
        let Candidate { terms, scratch, fees, waiting, used } = candidate;
        let mut offer = |matcher: &Matcher, found: Match| {
            matcher.fees_by_feed(found.used, fees);
            sink(Targeting { matcher, found, fees });
        };
        let main = &*self.main.matcher;
        if let Some((page, overlay)) = &self.changed {
            // The changed campaigns' matches wait, so that each can be handed over at its place among the main list's.
            page.matcher.matches_listener(ids, &terms[1], today, scratch, |found| {
                waiting.push((found.campaign, found.cpm_micros, used.len()..used.len() + found.used.len()));
                used.extend_from_slice(found.used);
            });
            let changed =
                waiting.drain(..).map(|(campaign, cpm_micros, part)| Match { campaign, cpm_micros, used: &used[part] });
            let mut changed = changed.peekable();
            main.matches_listener(ids, &terms[0], today, scratch, |found| {
                while let Some(earlier) = changed.next_if(|next| overlay.places[next.campaign] < found.campaign) {
                    offer(&page.matcher, earlier);
                }
                if !overlay.hides(found.campaign) {
                    offer(main, found);
                }
            });
            changed.for_each(|found| offer(&page.matcher, found));
            used.clear();
        } else {
            main.matches_listener(ids, &terms[0], today, scratch, |found| offer(main, found));
        }
        terms.iter_mut().for_each(Vec::clear);
    }

    #[inline]
    pub(super) fn pages(&self) -> impl Iterator<Item = &Arc<Page>> {
        [&self.main].into_iter().chain(self.changed.iter().map(|(page, _)| page))
    }

    /// The same campaigns, with each page as `change` makes it.
    pub(super) fn map(&self, change: impl Fn(&Arc<Page>) -> Arc<Page>) -> Roster {
        let changed = self.changed.as_ref().map(|(page, overlay)| (change(page), overlay.clone()));
        Roster { main: change(&self.main), changed }
    }
}

impl<'a> Listed<'a> {
    pub fn campaign(self) -> &'a Campaign {
        &self.matcher.set().campaigns()[self.at]
    }

    /// Its expression, with the [`Terms`] that number its segments.
    pub fn target(self) -> (Tree<'a>, &'a Terms) {
        (self.matcher.set().targets[self.at].tree(), self.matcher.set().terms())
    }

    /// Why a term of its expression is false for everybody today, if it is.
    pub fn why_unavailable(self, term: TermNo, today: Day) -> Option<String> {
        self.matcher.binding().unavailable(term, today).map(|why| why.to_string())
    }

    pub fn why_paused(self, today: Day) -> Option<String> {
        self.matcher.why_paused(self.at, today)
    }

    /// Its segments that are false for everybody today, with why.
    pub fn unavailable(self, today: Day) -> Vec<String> {
        self.matcher.unavailable(self.at, today)
    }
}

impl Targeting<'_> {
    #[inline]
    pub fn campaign_id(&self) -> &str {
        &self.matcher.set().campaigns()[self.found.campaign].id
    }

    #[inline]
    pub fn cpm_micros(&self) -> u64 {
        self.found.cpm_micros
    }

    /// The segments that the fee is for, each as `FEED:SEGMENT_ID`.
    #[inline]
    pub fn segments_used(&self) -> impl Iterator<Item = &str> {
        self.found.used.iter().map(|term| self.matcher.set().terms().name(*term))
    }

    /// The feeds of the segments used, each with its share of the fee.
    #[inline]
    pub fn fees(&self) -> impl Iterator<Item = (&str, u64)> {
        self.fees.iter().map(|(feed, cpm_micros)| (&*self.matcher.set().terms().feeds()[*feed], *cpm_micros))
    }
}

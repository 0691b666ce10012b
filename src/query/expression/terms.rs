//! The segments that expressions name. They are numbered apart from the store, so an expression outlives any commit.

use std::sync::Arc;

use ahash::AHashMap;

use crate::model::SegmentNo;

/// A `FEED:SEGMENT_ID`, interned in one [`Terms`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TermNo(u32);

#[derive(Debug, Default)]
pub struct Terms {
    /// Each term's name, and its feed's place in `feeds`.
    terms: Vec<(Arc<str>, u32)>,
    feeds: Vec<Arc<str>>,
    term_numbers: AHashMap<Arc<str>, TermNo>,
    feed_numbers: AHashMap<Arc<str>, u32>,
}

/// The term of each of one feed's segments, by segment number. It is good for one view of the store.
///
/// Unless it is empty, it ends with one more place that has no term.
#[derive(Clone, Debug, Default)]
pub struct TermMap(Vec<TermNo>);

const NO_TERM: TermNo = TermNo(u32::MAX);
/// How many segments are searched at once. A place among them fits a byte.
const PART: usize = 256;

impl TermNo {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Terms {
    pub fn all(&self) -> impl ExactSizeIterator<Item = TermNo> + use<> {
        (0..self.terms.len() as u32).map(TermNo)
    }

    /// The feeds named, in the order that they first appeared.
    pub fn feeds(&self) -> &[Arc<str>] {
        &self.feeds
    }

    /// The term as `FEED:SEGMENT_ID`, without quotes.
    #[inline]
    pub fn name(&self, term: TermNo) -> &str {
        &self.terms[term.index()].0
    }

    /// The place of the term's feed in [`Terms::feeds`].
    pub fn feed(&self, term: TermNo) -> usize {
        self.terms[term.index()].1 as usize
    }

    /// The place of a feed in [`Terms::feeds`], if any term is of it.
    #[inline]
    pub fn feed_place(&self, name: &str) -> Option<usize> {
        self.feed_numbers.get(name).map(|place| *place as usize)
    }

    pub fn segment_id(&self, term: TermNo) -> &str {
        &self.name(term)[self.feeds[self.feed(term)].len() + 1..]
    }

    pub(super) fn intern(&mut self, feed: &str, segment_id: &str) -> TermNo {
        let name = [feed, segment_id].join(":");
        if let Some(term) = self.term_numbers.get(name.as_str()) {
            return *term;
        }
        let feed = *self.feed_numbers.entry(feed.into()).or_insert_with_key(|feed| {
            self.feeds.push(feed.clone());
            self.feeds.len() as u32 - 1
        });
        let (name, term) = (Arc::<str>::from(name), TermNo(self.terms.len() as u32));
        self.terms.push((name.clone(), feed));
        self.term_numbers.insert(name, term);
        term
    }
}

impl TermMap {
    pub fn insert(&mut self, segment: SegmentNo, term: TermNo) {
        if self.0.len() < segment.index() + 2 {
            self.0.resize(segment.index() + 2, NO_TERM);
        }
        self.0[segment.index()] = term;
    }

    /// No segment above this has a term.
    pub fn highest(&self) -> SegmentNo {
        SegmentNo(self.0.len().saturating_sub(2) as u32)
    }

    /// Visits those of `segments` that have a term: the place among them, and the term.
    #[inline]
    pub fn for_each(&self, segments: &[SegmentNo], mut visit: impl FnMut(usize, TermNo)) {
        // The last place has no term and stands for all later segments, so that the search takes no branch.
        let Some(last) = self.0.len().checked_sub(1) else { return };
        let term = |segment: SegmentNo| self.0[segment.index().min(last)];
        let mut places = [0; PART];
        for (first, part) in (0..).step_by(PART).zip(segments.chunks(PART)) {
            let mut found = 0;
            for (place, segment) in part.iter().enumerate() {
                places[found % PART] = place as u8;
                found += usize::from(term(*segment) != NO_TERM);
            }
            places[..found].iter().map(|place| usize::from(*place)).for_each(|at| visit(first + at, term(part[at])));
        }
    }
}

//! Counts the ids for which an expression holds, among those that an account's feeds know.

mod estimate;
mod sample;

use std::collections::BTreeSet;

use ahash::AHashMap;

use super::binding::Binding;
use super::directory::Account;
use super::expression::{TermMap, Terms, Tree};
use crate::model::{Day, IdType, Key};
use crate::store::{Dataset, KeyRange};
pub use estimate::Estimate;
pub use sample::Budget;
pub(super) use sample::{RangeScanner, Sample};

/// An expression with at most this many terms has their overlaps counted too.
pub const MAX_OVERLAPPING: usize = 3;

/// A question of reach. `binding` ties `terms` to `account`.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub account: Account<'a>,
    pub tree: Tree<'a>,
    pub terms: &'a Terms,
    pub binding: &'a Binding,
    pub today: Day,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reach {
    pub id_type: IdType,
    pub matching: Estimate,
    /// All ids of the type that have an unexpired segment.
    pub known: u64,
    pub sampled: bool,
    /// How many ids have each combination of terms. Bit `n` of the index stands for term `n`, so `overlaps[0b101]`
    /// counts the ids with terms 0 and 2 and no other. It is empty for more than [`MAX_OVERLAPPING`] terms.
    pub overlaps: Vec<u64>,
}

/// A dataset that a lookup of the id type being counted would read.
struct Source<'a> {
    dataset: &'a Dataset,
    cutoff: Day,
    /// `None` if the expression names no segment of the dataset's feed.
    map: Option<&'a TermMap>,
}

/// One range's listeners, each given a lane, in blocks of 64 lanes that are evaluated at once.
#[derive(Default)]
struct Lanes {
    scanner: RangeScanner,
    by_key: AHashMap<Key, usize>,
    /// The lane of each listener of the batch in hand, if it has one.
    of_batch: Vec<Option<usize>>,
    /// For each block, a word for each term.
    members: Vec<u64>,
    /// For each block, the lanes that are counted under this id type.
    counted: Vec<u64>,
}

impl Audience<'_> {
    /// Counts for each id type. It is `None` if the budget's `go_on` stops the count.
    pub fn count(self, Budget { entries: mut budget, go_on }: Budget) -> Option<Vec<Reach>> {
        let datasets = self.account.holdings.feeds.iter().flat_map(|feed| &feed.datasets);
        let id_types: BTreeSet<_> = datasets.map(|dataset| &dataset.id_type).collect();
        let mut types: Vec<_> = id_types.into_iter().map(|id_type| (id_type, self.sources(id_type))).collect();
        // The smallest go first, so that what they leave of the budget goes to the others.
        types.sort_by_cached_key(|(_, sources)| Sample::entries(sources.iter().map(|source| source.dataset)));
        let (mut lanes, mut found) = (Lanes::default(), vec![]);
        for (done, (id_type, sources)) in types.iter().enumerate() {
            let entries = Sample::entries(sources.iter().map(|source| source.dataset));
            let allowed = entries.min(budget / (types.len() - done) as u64);
            budget -= allowed;
            found.push(self.count_type(id_type, sources, Sample::of(entries, allowed), go_on, &mut lanes)?);
        }
        found.sort_by(|a, b| a.id_type.cmp(&b.id_type));
        Some(found)
    }

    fn count_type(
        self,
        id_type: &IdType,
        sources: &[Source],
        sample: Sample,
        go_on: &dyn Fn() -> bool,
        lanes: &mut Lanes,
    ) -> Option<Reach> {
        let term_count = self.terms.all().len();
        let (mut hits, mut known) = (0, 0);
        let mut overlaps = vec![0; if term_count <= MAX_OVERLAPPING { 1 << term_count } else { 0 }];
        for range in sample.ranges() {
            if !go_on() {
                return None;
            }
            lanes.fill(self, id_type, sources, range);
            for (members, counted) in lanes.members.chunks(term_count).zip(&lanes.counted) {
                hits += u64::from((self.tree.evaluate(members) & counted).count_ones());
                known += u64::from(counted.count_ones());
                for (set, count) in overlaps.iter_mut().enumerate() {
                    let as_in_set =
                        (0..).zip(members).map(|(term, lanes)| if set >> term & 1 == 1 { *lanes } else { !lanes });
                    *count += u64::from(as_in_set.fold(*counted, |all, lanes| all & lanes).count_ones());
                }
            }
        }
        let estimate = |count| Estimate::from_sample(count, sample.share());
        Some(Reach {
            id_type: id_type.clone(),
            matching: estimate(hits),
            known: estimate(known).count,
            sampled: sample.share() < 1.0,
            overlaps: overlaps.into_iter().map(|count| estimate(count).count).collect(),
        })
    }

    /// The datasets that a lookup of this id type would read. Those of the type itself come first, because only they
    /// give a listener a lane.
    fn sources(&self, id_type: &IdType) -> Vec<Source<'_>> {
        let mut sources = vec![];
        for feed in &self.account.holdings.feeds {
            let map = self.terms.feed_place(feed.name()).map(|place| self.binding.map(place));
            let datasets = feed.datasets.iter().filter(|dataset| id_type.finds(&dataset.id_type));
            sources.extend(datasets.map(|dataset| Source { dataset, cutoff: feed.cutoff(self.today), map }));
        }
        sources.sort_by_key(|source| source.dataset.id_type != *id_type);
        sources
    }
}

impl Lanes {
    /// Replaces the lanes with one range's listeners of this id type, and their terms in any of `sources`.
    fn fill(&mut self, audience: Audience, id_type: &IdType, sources: &[Source], range: KeyRange) {
        let Lanes { scanner, by_key, of_batch, members, counted } = self;
        let (term_count, mut lane_count) = (audience.terms.all().len(), 0);
        by_key.clear();
        members.clear();
        counted.clear();
        for source in sources {
            let is_own = source.dataset.id_type == *id_type;
            // A mobile id counts as a `maid` only if no feed knows its platform, so that it is counted once.
            let is_counted_elsewhere = !is_own && *id_type == IdType::Maid;
            let highest = source.map.map(TermMap::highest).unwrap_or_default();
            scanner.scan(source.dataset, range, audience.account.opt_outs, (source.cutoff, highest), |batch| {
                of_batch.clear();
                of_batch.extend(batch.listeners.iter().map(|(key, _)| {
                    let lane = match (sources.len(), is_own) {
                        (1, _) => lane_count,
                        (_, true) => *by_key.entry(*key).or_insert(lane_count),
                        (_, false) => *by_key.get(key)?,
                    };
                    lane_count = lane_count.max(lane + 1);
                    Some(lane)
                }));
                counted.resize(lane_count.div_ceil(64), 0);
                members.resize(counted.len() * term_count, 0);
                for lane in of_batch.iter().flatten() {
                    let (word, bit) = (&mut counted[lane / 64], 1 << (lane % 64));
                    *word = if is_counted_elsewhere { *word & !bit } else { *word | bit };
                }
                let Some(map) = source.map else { return };
                let mut listener = 0;
                map.for_each(&batch.numbers, |at, term| {
                    while batch.listeners[listener].1 <= at {
                        listener += 1;
                    }
                    if let Some(lane) = of_batch[listener] {
                        members[lane / 64 * term_count + term.index()] |= 1 << (lane % 64);
                    }
                });
            });
        }
    }
}

//! A listener's segments, and its membership of named ones.

use super::directory::Account;
use super::served::ServedFeed;
use crate::model::{Day, Id, SegmentNo};
use crate::store::Dataset;

/// Buffers that a caller keeps from one lookup to the next, so that none allocates.
#[derive(Default)]
pub struct Scratch {
    numbers: Vec<SegmentNo>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Member,
    NotMember,
    /// The segment is unknown, inactive, damaged or another account's.
    Unavailable,
}

impl Account<'_> {
    /// Starts every cache miss that looking these ids up will take, so that they overlap.
    #[inline(always)]
    pub fn prefetch<'a>(&self, ids: impl Iterator<Item = &'a Id> + Clone) {
        for id in ids.clone() {
            self.for_each_dataset(id, |dataset| dataset.prefetch_bucket(id.key));
            self.opt_outs.prefetch_bucket(id.key);
        }
        for id in ids {
            self.for_each_dataset(id, |dataset| dataset.prefetch_entries(id.key));
            self.opt_outs.prefetch_entries(id.key);
        }
    }

    /// Gives `sink` each feed that has unexpired segments for the listener with these ids, with its place among the
    /// account's feeds. Each segment comes once. The feed says which of them are served.
    #[inline(always)]
    pub fn lookup(
        &self,
        ids: &[Id],
        today: Day,
        scratch: &mut Scratch,
        mut sink: impl FnMut(usize, &ServedFeed, &[SegmentNo]),
    ) {
        let (numbers, mut is_checked) = (&mut scratch.numbers, false);
        for (index, feed) in self.feeds.iter().enumerate() {
            numbers.clear();
            let mut entries = 0;
            for dataset in &feed.datasets {
                for id in ids {
                    if id.id_type.finds(&dataset.id_type)
                        && let Some(found) = dataset.find(id.key)
                    {
                        found.read_since(feed.cutoff(today), numbers);
                        entries += 1;
                    }
                }
            }
            if numbers.is_empty() {
                continue;
            }
            if !std::mem::replace(&mut is_checked, true) && self.is_erased(ids) {
                return;
            }
            if entries > 1 {
                numbers.sort_unstable();
                numbers.dedup();
            }
            sink(index, feed, numbers);
        }
    }

    /// Answers for each of `segments`, which are written `FEED:SEGMENT_ID`. It also returns whether the listener
    /// has any segment at all.
    pub fn is_member(
        &self,
        ids: &[Id],
        segments: &[&str],
        today: Day,
        scratch: &mut Scratch,
    ) -> (Vec<Membership>, bool) {
        let (mut asked, mut known) = (vec![], false);
        let resolve = |(at, segment): (usize, &&str)| {
            let Some(((index, feed), id)) = segment.split_once(':').and_then(|(feed, id)| Some((self.feed(feed)?, id)))
            else {
                return Membership::Unavailable;
            };
            match feed.catalog.ids.number(id) {
                Some(number) if feed.served.serves(number) => asked.push((index, number, at)),
                None if feed.served.serves_id(id) => {}
                _ => return Membership::Unavailable,
            }
            Membership::NotMember
        };
        let mut answers: Vec<_> = segments.iter().enumerate().map(resolve).collect();
        asked.sort_unstable();
        self.lookup(ids, today, scratch, |index, _, numbers| {
            known = true;
            for &number in numbers {
                let first = asked.partition_point(|asked| (asked.0, asked.1) < (index, number));
                let same = asked[first..].iter().take_while(|asked| (asked.0, asked.1) == (index, number));
                same.for_each(|asked| answers[asked.2] = Membership::Member);
            }
        });
        (answers, known)
    }

    /// Whether any of a listener's ids has opted out.
    #[inline(always)]
    pub fn is_erased(&self, ids: &[Id]) -> bool {
        ids.iter().any(|id| self.opt_outs.contains(id.key))
    }

    #[inline(always)]
    fn for_each_dataset(&self, id: &Id, mut visit: impl FnMut(&Dataset)) {
        for feed in &self.feeds {
            feed.datasets.iter().filter(|dataset| id.id_type.finds(&dataset.id_type)).for_each(&mut visit);
        }
    }
}

//! Whether a listener is in each of some named segments.

use super::round::{Asked, Round};
use super::unanswered::{Limit, Unanswered};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Member,
    NotMember,
    /// The segment is unknown, inactive, damaged or another account's.
    Unavailable,
}

impl<'a> Round<'a> {
    /// Answers for each of `segments`, which are written `FEED:SEGMENT_ID`.
    pub fn memberships(&mut self, asked: &Asked<'a>, segments: &[&str]) -> Result<Vec<Membership>, Unanswered> {
        Limit::SEGMENTS.check(segments.len())?;
        let (account, mut wanted) = (asked.account(), Vec::with_capacity(segments.len()));
        let resolve = |(at, segment): (usize, &&str)| {
            let Some(((place, feed), id)) =
                segment.split_once(':').and_then(|(feed, id)| Some((account.feed(feed)?, id)))
            else {
                return Membership::Unavailable;
            };
            match feed.catalog.ids.number(id) {
                Some(number) if feed.served.serves(number) => wanted.push(((place, number), at)),
                None if feed.served.serves_id(id) => {}
                _ => return Membership::Unavailable,
            }
            Membership::NotMember
        };
        let mut answers: Vec<_> = segments.iter().enumerate().map(resolve).collect();
        wanted.sort_unstable();
        self.read(asked, |place, _, numbers| {
            for held in numbers.iter().map(|number| (place, *number)) {
                let first = wanted.partition_point(|(segment, _)| *segment < held);
                for (_, at) in wanted[first..].iter().take_while(|(segment, _)| *segment == held) {
                    answers[*at] = Membership::Member;
                }
            }
        });
        Ok(answers)
    }
}

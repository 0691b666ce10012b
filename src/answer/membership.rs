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
        let account = asked.account();
        let mut answers = vec![Membership::Unavailable; segments.len()];
        // Each segment that the listener may be in, as its feed's place and its number, with its index in `answers`.
        let mut wanted = Vec::with_capacity(segments.len());
        for (at, segment) in segments.iter().enumerate() {
            let Some((feed_name, id)) = segment.split_once(':') else { continue };
            let Some((place, feed)) = account.feed(feed_name) else { continue };
            match feed.catalog.ids.number(id) {
                Some(number) if feed.served.serves(number) => wanted.push(((place, number), at)),
                // The taxonomy has it, but no listener has been in it.
                None if feed.served.serves_id(id) => {}
                _ => continue,
            }
            answers[at] = Membership::NotMember;
        }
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

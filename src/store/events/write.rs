//! One call's changes to one events feed, and why the store may refuse them.

use smallvec::SmallVec;

use crate::model::{Id, IdType, Key, MAX_SEGMENTS};

pub const MAX_FEEDS: usize = 1_000;
/// The most unexpired memberships that one listener may have in one feed.
pub const MAX_MEMBERSHIPS: u64 = 10_000;
/// Well-known types are let in past this, so that a writer who makes types up cannot shut the real ones out.
pub(super) const MAX_ID_TYPES: usize = 64;

#[derive(Debug, Default)]
pub struct Write {
    pub feed: String,
    /// Some changes were left out. If that was all of them, the call does not count as a write to its feed.
    pub has_ignored: bool,
    pub(super) id_types: SmallVec<IdType, 1>,
    pub(super) changes: Vec<Asked>,
    /// The ids of each change's adds and then of its removals, each ended by a space.
    pub(super) segments: String,
}

#[derive(Debug)]
pub(super) struct Asked {
    pub key: Key,
    /// Its place in [`Write::id_types`].
    pub id_type: u8,
    pub ttl_s: u32,
    pub adds: u32,
    pub removals: u32,
}

/// A call that is refused has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error(
        "there are {MAX_FEEDS} events feeds, which is the limit; drop one, or put several kinds of event in one feed"
    )]
    TooManyFeeds,
    #[error("the feed would have more than {MAX_ID_TYPES} id types")]
    TooManyIdTypes,
    #[error("the feed would have more than {MAX_SEGMENTS} segment ids; start another feed")]
    TooManySegments,
    #[error(
        "a listener would have more than {MAX_MEMBERSHIPS} memberships in the feed; remove some, or shorten their ttl"
    )]
    TooManyMemberships,
    #[error("the feed takes no writes while its segment ids cannot be read: {0}")]
    Damaged(String),
}

impl Write {
    pub fn to(feed: &str) -> Write {
        Write { feed: feed.to_owned(), ..Write::default() }
    }

    /// Adds a change. Each segment must pass [`crate::model::is_segment_id`].
    #[inline]
    pub fn push(&mut self, id: Id, ttl_s: u32, adds: &[&str], removals: &[&str]) -> Result<(), Refused> {
        let place = self.id_types.iter().position(|known| *known == id.id_type).unwrap_or(self.id_types.len());
        if place == MAX_ID_TYPES {
            return Err(Refused::TooManyIdTypes);
        }
        if place == self.id_types.len() {
            self.id_types.push(id.id_type);
        }
        for segment in adds.iter().chain(removals) {
            self.segments.push_str(segment);
            self.segments.push(' ');
        }
        let (adds, removals) = (adds.len() as u32, removals.len() as u32);
        self.changes.push(Asked { key: id.key, id_type: place as u8, ttl_s, adds, removals });
        Ok(())
    }

    pub fn change_count(&self) -> usize {
        self.changes.len()
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Write>() + self.feed.len() + self.changes.capacity() * size_of::<Asked>() + self.segments.capacity()
    }
}

//! Which of a feed's segments are served, and their ids ready to be copied into an answer.

use std::ops::Deref;
use std::sync::Arc;

use super::witnesses::Witnesses;
use crate::model::{Partner, SegmentNo, write_varint};
use crate::store::{Catalog, Feed};

/// The protobuf key of `FeedSegments.segment_ids`.
const FIELD_KEY: u8 = 0x12;
const SLOT_BYTES: usize = 16;
const LONG: u8 = u8::MAX;

/// A feed as accounts see it.
#[derive(Clone)]
pub struct ServedFeed {
    feed: Arc<Feed>,
    pub served: Arc<Served>,
    pub(super) witnesses: Arc<Witnesses>,
}

pub struct Served {
    pub catalog: Arc<Catalog>,
    serves_unlisted: bool,
    /// By number: a segment's ready-made bytes with their length last, which is 0 if it is not served. Bytes that do
    /// not fit are in `long`, and the slot then has their start and end, and [`LONG`].
    slots: Vec<[u8; SLOT_BYTES]>,
    long: Vec<u8>,
}

/// Whether a segment is known and served, though it may have no listener.
pub fn serves_id(feed: &Feed, id: &str) -> bool {
    is_served(&feed.catalog, serves_unlisted(feed), id)
}

impl ServedFeed {
    /// It reuses `earlier` if the feed's segments and taxonomy are the same.
    pub(super) fn new(feed: &Arc<Feed>, earlier: Option<&Arc<Served>>) -> ServedFeed {
        let earlier = earlier.filter(|earlier| Arc::ptr_eq(&earlier.catalog, &feed.catalog));
        let served = earlier.cloned().unwrap_or_else(|| Arc::new(Served::new(feed)));
        ServedFeed { feed: feed.clone(), served, witnesses: Arc::default() }
    }
}

impl Deref for ServedFeed {
    type Target = Feed;

    #[inline(always)]
    fn deref(&self) -> &Feed {
        &self.feed
    }
}

impl Served {
    fn new(feed: &Feed) -> Served {
        let (catalog, serves_unlisted) = (feed.catalog.clone(), serves_unlisted(feed));
        let (mut slots, mut long) = (vec![[0; SLOT_BYTES]; catalog.ids.count()], vec![]);
        for (number, id) in catalog.ids.iter().filter(|(_, id)| is_served(&catalog, serves_unlisted, id)) {
            let (slot, start) = (&mut slots[number.index()], long.len());
            long.push(FIELD_KEY);
            write_varint(&mut long, id.len());
            long.extend_from_slice(id.as_bytes());
            let len = long.len() - start;
            if len < SLOT_BYTES {
                slot[..len].copy_from_slice(&long.split_off(start));
                slot[SLOT_BYTES - 1] = len as u8;
            } else {
                *slot = (start as u128 | (long.len() as u128) << 32 | u128::from(LONG) << 120).to_le_bytes();
            }
        }
        Served { catalog, serves_unlisted, slots, long }
    }

    #[inline]
    pub fn serves(&self, number: SegmentNo) -> bool {
        self.slots[number.index()][SLOT_BYTES - 1] != 0
    }

    pub fn serves_unlisted(&self) -> bool {
        self.serves_unlisted
    }

    pub fn serves_id(&self, id: &str) -> bool {
        is_served(&self.catalog, self.serves_unlisted, id)
    }

    /// Appends the served ones of these segments, as `FeedSegments.segment_ids` has them on the wire.
    #[inline(always)]
    pub fn write_served(&self, numbers: &[SegmentNo], out: &mut Vec<u8>) {
        if !self.long.is_empty() {
            return numbers.iter().for_each(|number| out.extend_from_slice(self.ready_bytes(*number)));
        }
        // Copying whole slots takes no branch for a segment's length, nor for whether it is served.
        // Going four at a time, as the numbers were decoded, makes this loop as long as that one, and so predictable.
        let Some(last) = numbers.len().checked_sub(1) else { return };
        let (slots, mut end) = (&self.slots[..], out.len());
        out.resize(end + (numbers.len() + 3).max(32) * SLOT_BYTES, 0);
        let room = &mut out[..];
        for first in (0..numbers.len().div_ceil(4)).map(|block| 4 * block) {
            let (room, mut used) = (&mut room[end..][..4 * SLOT_BYTES], 0);
            for index in [first, first + 1, first + 2, first + 3] {
                let slot = &slots[numbers[index.min(last)].index()];
                room[used..][..SLOT_BYTES].copy_from_slice(slot);
                used += usize::from(slot[SLOT_BYTES - 1] & if index <= last { 15 } else { 0 });
            }
            end += used;
        }
        out.truncate(end);
    }

    fn ready_bytes(&self, number: SegmentNo) -> &[u8] {
        let slot = &self.slots[number.index()];
        let word = u128::from_le_bytes(*slot);
        match slot[SLOT_BYTES - 1] {
            LONG => &self.long[word as u32 as usize..(word >> 32) as u32 as usize],
            len => &slot[..len.into()],
        }
    }
}

/// LiveRamp's segments are served with or without a record in its taxonomy.
fn serves_unlisted(feed: &Feed) -> bool {
    Partner::of(feed.name()) == Some(Partner::LiveRamp)
}

fn is_served(catalog: &Catalog, serves_unlisted: bool, id: &str) -> bool {
    let in_taxonomy = catalog.taxonomy.get(id).map(|segment| segment.active);
    in_taxonomy.unwrap_or_else(|| serves_unlisted && catalog.ids.number(id).is_some())
}

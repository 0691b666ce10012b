//! Which of a feed's segments are served, and their ids ready to be copied into an answer.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::witnesses::Witnesses;
use crate::model::{Partner, Second, SegmentNo, write_varint};
use crate::settings::Pricing;
use crate::store::{Catalog, Feed};

const SLOT_BYTES: usize = 16;
/// The last byte of a slot whose id is too long for it.
const LONG: u8 = u8::MAX;

/// A feed as accounts see it.
#[derive(Clone)]
pub struct ServedFeed {
    feed: Arc<Feed>,
    pub served: Arc<Served>,
    pub pricing: Pricing,
    pub(super) witnesses: Arc<Witnesses>,
}

/// Which of a feed's segments are served. It outlasts a commit that leaves the feed's catalog as it was.
#[derive(Clone)]
pub struct Served {
    pub catalog: Arc<Catalog>,
    /// A segment is served even if the taxonomy has no record of it.
    serves_unlisted: bool,
    serves_all: bool,
    /// Made when a dictionary first needs it.
    listing: OnceLock<Listing>,
    /// By number: a zero, the length of a segment's id as a varint, and the id. The slot's last byte counts those
    /// bytes, and is 0 if the segment is not served. Bytes that do not fit are in `long`, and the slot then has their
    /// start and end, and [`LONG`].
    slots: Vec<[u8; SLOT_BYTES]>,
    long: Vec<u8>,
}

/// A feed's served segments in the order of their numbers, as dictionaries list them.
#[derive(Clone)]
pub(super) struct Listing {
    /// For each length of the list, from 0: the hash of the feed's name and that many ids.
    pub hashes: Vec<u64>,
    /// By segment number, a served segment's place in the list. It is empty if every segment is served.
    pub places: Vec<u32>,
}

/// Whether a segment is known and served, though it may have no listener.
pub fn serves_id(feed: &Feed, id: &str) -> bool {
    is_served(&feed.catalog, serves_unlisted(feed), id)
}

impl ServedFeed {
    /// It reuses `earlier` if the feed's segments and taxonomy are the same, and builds on it if it has only gained some.
    pub(super) fn new(feed: &Arc<Feed>, pricing: Pricing, earlier: Option<&Arc<Served>>) -> ServedFeed {
        let served = match earlier {
            Some(earlier) if Arc::ptr_eq(&earlier.catalog, &feed.catalog) => earlier.clone(),
            Some(earlier) if feed.catalog.has_grown_from(&earlier.catalog) => {
                Arc::new(Served::clone(earlier).grown(feed))
            }
            _ => Arc::new(Served::empty(feed).grown(feed)),
        };
        ServedFeed { feed: feed.clone(), served, pricing, witnesses: Arc::default() }
    }

    /// See [`Feed::for_counting`].
    pub(super) fn for_counting(&self, now: Second) -> ServedFeed {
        ServedFeed { feed: self.feed.for_counting(now), ..self.clone() }
    }

    /// Its served segments, in the order in which a dictionary lists them.
    pub fn listed(&self) -> Vec<SegmentNo> {
        let mut numbers = Vec::from_iter((0..self.catalog.ids.count() as u32).map(SegmentNo));
        self.served.keep_served(&mut numbers);
        numbers
    }

    #[inline]
    pub(super) fn listing(&self) -> &Listing {
        self.served.listing.get_or_init(|| {
            let mut listing = Listing { hashes: vec![xxh3_64(self.name().as_bytes())], places: vec![] };
            listing.extend(&self.served, 0);
            listing
        })
    }
}

impl Listing {
    /// Lists the segments from this number on.
    fn extend(&mut self, served: &Served, first: usize) {
        if !served.serves_all && self.places.is_empty() {
            self.places.extend(0..first as u32);
        }
        for number in (first as u32..served.slots.len() as u32).map(SegmentNo) {
            if !served.serves_all {
                self.places.push(self.len() as u32);
            }
            if served.serves(number) {
                self.hashes.push(xxh3_64_with_seed(served.catalog.ids.id(number).as_bytes(), self.hashes[self.len()]));
            }
        }
    }

    pub fn len(&self) -> usize {
        self.hashes.len() - 1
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
    fn empty(feed: &Feed) -> Served {
        Served {
            catalog: Arc::default(),
            serves_unlisted: serves_unlisted(feed),
            serves_all: true,
            listing: OnceLock::new(),
            slots: vec![],
            long: vec![],
        }
    }

    /// Adds the feed's segments that it lacks.
    fn grown(mut self, feed: &Feed) -> Served {
        self.catalog = feed.catalog.clone();
        let first = self.slots.len();
        let count = feed.catalog.ids.count();
        self.slots.resize(count, [0; SLOT_BYTES]);
        for number in (first as u32..count as u32).map(SegmentNo) {
            let id = feed.catalog.ids.id(number);
            if self.serves_id(id) {
                self.fill_slot(number, id);
            }
        }
        self.serves_all &= self.slots[first..].iter().all(|slot| slot[SLOT_BYTES - 1] != 0);
        if let Some(mut listing) = self.listing.take() {
            listing.extend(&self, first);
            self.listing = listing.into();
        }
        self
    }

    /// Marks a segment as served. Its bytes are put together at the end of `long`, and move to the slot if they fit.
    fn fill_slot(&mut self, number: SegmentNo, id: &str) {
        let Served { slots, long, .. } = self;
        let slot = &mut slots[number.index()];
        let start = long.len();
        long.push(0);
        write_varint(long, id.len());
        long.extend_from_slice(id.as_bytes());
        let len = long.len() - start;
        if len < SLOT_BYTES {
            slot[..len].copy_from_slice(&long.split_off(start));
            slot[SLOT_BYTES - 1] = len as u8;
        } else {
            *slot = (start as u128 | (long.len() as u128) << 32 | u128::from(LONG) << 120).to_le_bytes();
        }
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

    /// Drops the segments that are not served.
    #[inline(always)]
    pub fn keep_served(&self, numbers: &mut Vec<SegmentNo>) {
        if self.serves_all {
            return;
        }
        let mut kept = 0;
        for at in 0..numbers.len() {
            let number = numbers[at];
            numbers[kept] = number;
            kept += usize::from(self.serves(number));
        }
        numbers.truncate(kept);
    }

    /// Appends the ids of served segments, each after `tag` and its length as a varint. It spoils `numbers`.
    #[inline(always)]
    pub fn write_ids(&self, numbers: &mut Vec<SegmentNo>, tag: u8, out: &mut Vec<u8>) {
        if !self.long.is_empty() {
            for number in numbers {
                out.push(tag);
                out.extend_from_slice(&self.ready_bytes(*number)[1..]);
            }
            return;
        }
        // Copying whole slots, eight at a time, takes no branch for an id's length and few for their count.
        let (count, slots, start) = (numbers.len(), &self.slots[..], out.len());
        let len_of = |slot: u128| (slot >> 120) as usize % SLOT_BYTES;
        // Segment 0 pads the last block, and its bytes are cut off again at the end.
        numbers.extend_from_slice(&[SegmentNo(0); 7]);
        out.resize(start + (count + 7).max(32) * SLOT_BYTES, 0);
        let (room, mut end) = (&mut out[..], start);
        for block in numbers.as_chunks::<8>().0 {
            let (room, mut used) = (&mut room[end..][..8 * SLOT_BYTES], 0);
            for number in block {
                let slot = u128::from_le_bytes(slots[number.index()]);
                room[used..][..SLOT_BYTES].copy_from_slice(&slot.to_le_bytes());
                room[used] = tag;
                used += len_of(slot);
            }
            end += used;
        }
        let padding = count.next_multiple_of(8) - count;
        out.truncate(end - padding * slots.first().map_or(0, |slot| len_of(u128::from_le_bytes(*slot))));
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

/// LiveRamp's segments and a team's own are served with or without a record in a taxonomy, and an events feed has none.
fn serves_unlisted(feed: &Feed) -> bool {
    matches!(Partner::of(feed.name()), Some(Partner::LiveRamp | Partner::Own)) || feed.events.is_some()
}

fn is_served(catalog: &Catalog, serves_unlisted: bool, id: &str) -> bool {
    let in_taxonomy = catalog.taxonomy.get(id).map(|segment| segment.active);
    in_taxonomy.unwrap_or_else(|| serves_unlisted && catalog.ids.number(id).is_some())
}

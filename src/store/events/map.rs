//! The mutable map: what has changed for each listener since the last snapshot. It has one writer at a time, and a
//! whole change is made under one shard's lock, so a lookup sees all of it or none.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use roaring::RoaringBitmap;

use super::memberships::{Memberships, Timed, TypeTag};
use crate::model::{Key, Second, SegmentNo};

/// Growing a shard holds up its lookups, so shards are kept small.
const SHARDS: usize = 64;
/// With its key, an entry that has this many segments fills one cache line.
const FEW: usize = 5;
/// About what an entry takes, with the free slots beside it.
const ENTRY_BYTES: u64 = 110;
/// About what a bitmap adds to that, and then each segment that is put in it.
const BITMAP_BYTES: u64 = 250;
const SEGMENT_BYTES: u64 = 10;

pub(super) struct Map {
    entries: DashMap<Key, Entry, ahash::RandomState>,
    bytes: AtomicU64,
    /// The most segments that any entry has.
    most: AtomicU32,
    /// When the feed was last written, or 0 if this map has taken no write.
    written: AtomicU32,
}

/// Most listeners change in few segments between two snapshots, and then need no allocation.
enum Entry {
    Few {
        tag: TypeTag,
        hides_older: bool,
        count: u8,
        timed: [Timed; FEW],
    },
    /// The expiries are in the order of the bitmap's segments.
    Many {
        tag: TypeTag,
        hides_older: bool,
        timed: Box<(RoaringBitmap, Vec<Second>)>,
    },
}

impl Map {
    /// Sets these memberships of one listener, in order.
    #[inline]
    pub fn change(&self, key: Key, tag: TypeTag, timed: impl Iterator<Item = Timed>) {
        let mut grown = 0;
        let mut entry = self.entries.entry(key).or_insert_with(|| {
            grown += ENTRY_BYTES;
            Entry::empty(tag, false)
        });
        let older = if entry.len() == 0 { tag } else { entry.tag() };
        let (Entry::Few { tag: own, .. } | Entry::Many { tag: own, .. }) = &mut *entry;
        *own = tag.over(older);
        timed.for_each(|timed| grown += entry.set(timed));
        self.most.store(self.most().max(entry.len() as u32), Relaxed);
        self.bytes.store(self.bytes() + grown, Relaxed);
    }

    /// Forgets a listener's changes, and hides those that older maps and tables have.
    pub fn wipe(&self, key: Key) {
        self.entries.insert(key, Entry::empty(TypeTag::default(), true));
        self.bytes.store(self.bytes() + ENTRY_BYTES, Relaxed);
    }

    pub fn note_write(&self, at: Second) {
        self.written.store(at.0.max(1), Relaxed);
    }

    pub fn written(&self) -> Option<Second> {
        Some(Second(self.written.load(Relaxed))).filter(|at| at.0 > 0)
    }

    /// Adds a listener's changes to `out`, as older than what it has.
    #[inline]
    pub fn read(&self, key: Key, out: &mut Memberships) {
        if self.bytes() > 0
            && !out.hides_older
            && let Some(entry) = self.entries.get(&key)
        {
            entry.add_to(out);
        }
    }

    /// Visits the listeners that are `wanted`, in no order.
    pub fn for_each(&self, wanted: impl Fn(Key) -> bool, mut visit: impl FnMut(Key, &Memberships)) {
        let mut listener = Memberships::default();
        for entry in self.entries.iter().filter(|entry| wanted(*entry.key())) {
            listener.clear();
            entry.add_to(&mut listener);
            visit(*entry.key(), &listener);
        }
    }

    /// Makes all the changes that a later map has.
    pub fn take_in(&self, later: &Map) {
        later.for_each(
            |_| true,
            |key, listener| {
                if listener.hides_older {
                    self.wipe(key);
                }
                self.change(key, listener.tag.unwrap_or_default(), listener.all().iter().copied());
            },
        );
        if let Some(at) = later.written() {
            self.note_write(at);
        }
    }

    pub fn len(&self) -> u64 {
        if self.bytes() > 0 { self.entries.len() as u64 } else { 0 }
    }

    /// An estimate of its memory.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    #[inline]
    pub fn most(&self) -> u32 {
        self.most.load(Relaxed)
    }
}

impl Default for Map {
    fn default() -> Map {
        let entries = DashMap::with_hasher_and_shard_amount(Default::default(), SHARDS);
        Map { entries, bytes: AtomicU64::new(0), most: AtomicU32::new(0), written: AtomicU32::new(0) }
    }
}

impl Entry {
    #[inline]
    fn empty(tag: TypeTag, hides_older: bool) -> Entry {
        Entry::Few { tag, hides_older, count: 0, timed: Default::default() }
    }

    #[inline]
    fn tag(&self) -> TypeTag {
        let (Entry::Few { tag, .. } | Entry::Many { tag, .. }) = self;
        *tag
    }

    /// Sets one membership, and returns about how many bytes the entry grew by.
    #[inline]
    fn set(&mut self, new: Timed) -> u64 {
        match self {
            Entry::Few { tag, hides_older, count, timed } => {
                let len = usize::from(*count);
                let at = timed[..len].iter().take_while(|timed| timed.segment < new.segment).count();
                if at == len || timed[at].segment != new.segment {
                    if len == FEW {
                        let many = timed.iter().map(|timed| (timed.segment.0, timed.expiry)).unzip();
                        *self = Entry::Many { tag: *tag, hides_older: *hides_older, timed: Box::new(many) };
                        return BITMAP_BYTES + self.set(new);
                    }
                    timed.copy_within(at..len, at + 1);
                    *count += 1;
                }
                timed[at] = new;
                0
            }
            Entry::Many { timed, .. } => {
                let (segments, expiries) = &mut **timed;
                let is_new = segments.insert(new.segment.0);
                let at = segments.rank(new.segment.0) as usize - 1;
                if is_new {
                    expiries.insert(at, new.expiry);
                } else {
                    expiries[at] = new.expiry;
                }
                SEGMENT_BYTES * u64::from(is_new)
            }
        }
    }

    #[inline]
    fn len(&self) -> usize {
        match self {
            Entry::Few { count, .. } => usize::from(*count),
            Entry::Many { timed, .. } => timed.1.len(),
        }
    }

    #[inline]
    fn add_to(&self, out: &mut Memberships) {
        let (Entry::Few { tag, hides_older, .. } | Entry::Many { tag, hides_older, .. }) = self;
        out.begin_older(*tag);
        out.hides_older = *hides_older;
        match self {
            Entry::Few { count, timed, .. } => out.timed.extend_from_slice(&timed[..usize::from(*count)]),
            Entry::Many { timed, .. } => {
                let pairs = timed.0.iter().map(SegmentNo).zip(timed.1.iter().copied());
                out.timed.extend(pairs.map(|(segment, expiry)| Timed { segment, expiry }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn an_entry_has_each_segments_last_expiry_whether_it_has_few_or_many() {
        let (mut random, map) = (fastrand::Rng::with_seed(1), Map::default());
        for key in (0..300).map(Key) {
            let (mut expected, spread) = (BTreeMap::new(), 200_000 >> random.u32(..17));
            for _ in 0..random.usize(1..30) {
                let (segment, expiry) = (SegmentNo(random.u32(..spread)), Second(random.u32(..)));
                map.change(key, TypeTag(1), [Timed { segment, expiry }].into_iter());
                expected.insert(segment, expiry);
                let mut read = Memberships::default();
                map.read(key, &mut read);
                assert!(read.all().iter().map(|timed| (&timed.segment, &timed.expiry)).eq(&expected));
            }
        }
        assert_eq!(size_of::<(Key, Entry)>(), 64);
    }
}

//! One listener of an events feed, and its bytes in a table.
//!
//! ```text
//! entry:       0xFF, if it hides all older entries │ id type: u8 │ a membership for each segment, in rising order
//! membership:  varint: gap << 1 | whether an expiry follows │ expiry: u32, unless it is that of the one before
//! ```

use crate::model::{IdType, Second, SegmentNo, read_varint, write_varint};

/// No [`TypeTag`] has this value.
const HIDES_OLDER: u8 = 0xFF;

/// A membership, which is served before its expiry. A removal is one that expired in 1970, and hides any older one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timed {
    pub segment: SegmentNo,
    pub expiry: Second,
}

/// Which of its feed's id types a listener was written under. Only counts go by it: a key alone finds a listener.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TypeTag(pub u8);

/// Working space in which a listener is put together from the map and the tables, newest first.
#[derive(Default)]
pub struct Memberships {
    pub(super) tag: Option<TypeTag>,
    pub(super) timed: Vec<Timed>,
    /// The listener has been wiped, so the sources that are still to come do not count.
    pub(super) hides_older: bool,
    sources: usize,
}

impl Timed {
    pub fn is_removal(self) -> bool {
        self.expiry == Second(0)
    }
}

impl TypeTag {
    /// The bit that marks `maid`, which says less than `gaid` or `idfa` does of the same listener.
    const VAGUE: u8 = 0x80;

    pub fn new(place: usize, id_type: &IdType) -> TypeTag {
        TypeTag(place as u8 | if *id_type == IdType::Maid { TypeTag::VAGUE } else { 0 })
    }

    /// The id type's index among those of its feed.
    pub fn place(self) -> usize {
        usize::from(self.0 & !TypeTag::VAGUE)
    }

    /// The tag of a listener who was written under this one after `older`.
    #[inline]
    pub fn over(self, older: TypeTag) -> TypeTag {
        if self.0 & TypeTag::VAGUE == 0 { self } else { older }
    }
}

impl Memberships {
    /// The memberships in order of segment, expired and removed ones too.
    #[inline]
    pub fn all(&self) -> &[Timed] {
        &self.timed
    }

    #[inline]
    pub fn served(&self, now: Second) -> impl Iterator<Item = SegmentNo> {
        self.timed.iter().filter(move |timed| now < timed.expiry).map(|timed| timed.segment)
    }

    /// Leaves out the segments from this number on, and returns whether there were any.
    #[inline]
    pub fn keep_below(&mut self, count: usize) -> bool {
        let has_more = self.timed.last().is_some_and(|timed| timed.segment.index() >= count);
        if has_more {
            self.timed.retain(|timed| timed.segment.index() < count);
        }
        has_more
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.tag = None;
        self.timed.clear();
        self.hides_older = false;
        self.sources = 0;
    }

    /// Begins a source that is older than those so far. Its memberships are then pushed in order.
    #[inline]
    pub(super) fn begin_older(&mut self, tag: TypeTag) {
        self.tag = Some(self.tag.map_or(tag, |newer| newer.over(tag)));
        self.sources += 1;
    }

    /// Adds a table's entry, as older than the sources so far.
    #[inline]
    pub(super) fn add_older_entry(&mut self, mut entry: &[u8]) {
        if self.hides_older {
            return;
        }
        if let [HIDES_OLDER, rest @ ..] = entry {
            self.hides_older = true;
            entry = rest;
        }
        self.begin_older(TypeTag(entry[0]));
        let (mut at, mut next, mut expiry) = (1, 0, Second(0));
        while at < entry.len() {
            let tagged;
            (tagged, at) = read_varint(entry, at);
            if tagged & 1 == 1 {
                expiry = Second(u32::from_le_bytes(entry[at..].as_chunks().0[0]));
                at += 4;
            }
            let segment = SegmentNo(next + (tagged >> 1) as u32);
            self.timed.push(Timed { segment, expiry });
            next = segment.0 + 1;
        }
    }

    /// Keeps only the newest source's membership of each segment. That was pushed first, and the sort is stable.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.sources > 1 {
            self.timed.sort_by_key(|timed| timed.segment);
            self.timed.dedup_by_key(|timed| timed.segment);
        }
    }

    #[inline]
    pub(super) fn write_entry(&self, out: &mut Vec<u8>) {
        if self.hides_older {
            out.push(HIDES_OLDER);
        }
        out.push(self.tag.unwrap_or_default().0);
        let (mut next, mut last_expiry) = (0, Second(0));
        for &Timed { segment, expiry } in &self.timed {
            write_varint(out, ((segment.0 - next) as usize) << 1 | usize::from(expiry != last_expiry));
            if expiry != last_expiry {
                out.extend_from_slice(&expiry.0.to_le_bytes());
            }
            next = segment.0 + 1;
            last_expiry = expiry;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn entries_laid_over_one_another_give_the_newest_word_on_each_segment() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let (mut expected, mut read) = (BTreeMap::new(), Memberships::default());
            for _ in 0..random.usize(1..4) {
                let spread = 1_000_000 >> random.u32(..18);
                let drawn = (0..random.usize(..30)).map(|_| (random.u32(..spread), random.u32(..3) << 30));
                let (mut source, mut entry) = (Memberships::default(), vec![]);
                for (segment, expiry) in BTreeMap::from_iter(drawn) {
                    source.timed.push(Timed { segment: SegmentNo(segment), expiry: Second(expiry) });
                    expected.entry(segment).or_insert(expiry);
                }
                source.write_entry(&mut entry);
                read.add_older_entry(&entry);
            }
            read.settle();
            assert!(read.all().iter().map(|timed| (timed.segment.0, timed.expiry.0)).eq(expected));
        }
    }
}

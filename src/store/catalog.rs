//! A feed's segment ids beside its taxonomy: which segments are served, and their bytes ready for an answer.

use std::sync::Arc;

use super::disk::{Folder, Stored};
use super::error::Result;
use super::state::FeedState;
use super::taxonomy::Taxonomy;
use crate::model::{Partner, SegmentIds, SegmentNo, write_varint};

/// The protobuf key of `FeedSegments.segment_ids`.
const FIELD_KEY: u8 = 0x12;
const SLOT_BYTES: usize = 16;
const LONG: u8 = u8::MAX;

#[derive(Default)]
pub struct Catalog {
    pub ids: SegmentIds,
    pub taxonomy: Taxonomy,
    /// LiveRamp's segments are served with or without a record.
    serves_all: bool,
    /// By number: a segment's ready-made bytes with their length last, which is 0 if it is not served. Bytes that do
    /// not fit are in `long`, and the slot then has their start and end, and [`LONG`].
    slots: Vec<[u8; SLOT_BYTES]>,
    long: Vec<u8>,
    files: [Option<Stored>; 2],
}

impl Catalog {
    pub(super) fn open(folder: &Folder, state: &FeedState, earlier: &Arc<Catalog>) -> Result<Arc<Catalog>> {
        let files = [state.segment_ids.clone(), state.taxonomy.table.clone()];
        if earlier.files == files {
            return Ok(earlier.clone());
        }
        let ids: SegmentIds = files[0].as_ref().map(|file| folder.read_json(file)).transpose()?.unwrap_or_default();
        let taxonomy = files[1].as_ref().map(|file| folder.read_json(file)).transpose()?.unwrap_or_default();
        let serves_all = Partner::of(&state.name) == Some(Partner::LiveRamp);
        let mut catalog = Catalog { ids, taxonomy, serves_all, files, ..Catalog::default() };
        let (mut slots, mut long) = (vec![[0; SLOT_BYTES]; catalog.ids.count()], vec![]);
        for (id, slot) in catalog.ids.iter().zip(&mut slots).filter(|(id, _)| catalog.serves_id(id)) {
            let start = long.len();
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
        (catalog.slots, catalog.long) = (slots, long);
        Ok(Arc::new(catalog))
    }

    #[inline]
    pub fn serves(&self, number: SegmentNo) -> bool {
        self.slots[number.index()][SLOT_BYTES - 1] != 0
    }

    /// Whether a segment is known and served, though it may have no listener.
    pub fn serves_id(&self, id: &str) -> bool {
        let in_taxonomy = self.taxonomy.get(id).map(|segment| segment.active);
        in_taxonomy.unwrap_or_else(|| self.serves_all && self.ids.number(id).is_some())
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

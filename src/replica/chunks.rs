//! The log's chunks in the bucket. Each is created once, under its number.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use super::error::{FleetError, Result};
use super::link::Link;
use super::transfer::transfer;
use crate::bucket::{Object, Pointer};
use crate::store::Chunk;

pub(super) const FOLDER: &str = "chunks";

/// What the bucket has under a number.
pub(super) enum Slot {
    Free,
    Taken(Chunk),
    Spoiled(Pointer, FleetError),
}

pub(super) fn path(number: u64) -> String {
    format!("{FOLDER}/{number:012}")
}

pub(super) fn number(path: &str) -> Option<u64> {
    path.strip_prefix(FOLDER)?.strip_prefix('/')?.parse().ok()
}

/// The chunks among some listed objects, by number.
pub(super) fn among<'a>(listed: impl IntoIterator<Item = &'a Object>) -> BTreeMap<u64, &'a Object> {
    listed.into_iter().filter_map(|object| Some((number(&object.path)?, object))).collect()
}

impl Link {
    pub fn slot(&self, number: u64) -> Result<Slot> {
        let path = path(number);
        let Some(found) = self.bucket.pointer(&path)? else { return Ok(Slot::Free) };
        match Chunk::read(found.bytes.clone().into(), &self.source(&path)).map_err(FleetError::of_published) {
            Ok(chunk) if chunk.place.number == number => Ok(Slot::Taken(chunk)),
            Ok(_) => Ok(Slot::Spoiled(found, self.damaged(&path, "it holds another chunk"))),
            Err(error @ FleetError::Damaged { .. }) => Ok(Slot::Spoiled(found, error)),
            Err(error) => Err(error),
        }
    }

    /// What the bucket has under the number of each of these chunks.
    pub fn slots_of(&self, chunks: &[Chunk]) -> Result<HashMap<u64, Slot>> {
        let slots = Mutex::new(HashMap::new());
        transfer(Vec::from_iter(chunks.iter().map(|chunk| chunk.place.number)), |number| {
            let slot = self.slot(number)?;
            slots.lock().insert(number, slot);
            Ok(())
        })?;
        Ok(slots.into_inner())
    }

    /// Creates a chunk, or puts it in place of a spoiled one. It returns `false` if something else got there first.
    pub fn put_chunk(&self, chunk: &Chunk, spoiled: Option<&Pointer>) -> Result<bool> {
        Ok(self.bucket.swap(&path(chunk.place.number), spoiled, &chunk.bytes)?.is_some())
    }
}

//! A feed's segment ids, numbered in the order in which they were interned.

use std::sync::Arc;

use ahash::AHashMap;

use super::segment::{MAX_SEGMENTS, SegmentNo};

#[derive(Clone, Debug, Default)]
pub struct SegmentIds {
    /// By number. A number that is no longer in use has the empty id.
    ids: Vec<Arc<str>>,
    numbers: AHashMap<Arc<str>, SegmentNo>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it would give the feed more than a million distinct segment ids; check its columns, or if the ids of a withdrawn \
     file take the room, rebuild the feed"
)]
pub struct TooManySegments;

impl SegmentIds {
    pub fn intern(&mut self, id: &str) -> Result<SegmentNo, TooManySegments> {
        if let Some(number) = self.number(id) {
            return Ok(number);
        }
        if self.ids.len() == MAX_SEGMENTS {
            return Err(TooManySegments);
        }
        let (id, number) = (Arc::<str>::from(id), SegmentNo(self.ids.len() as u32));
        self.ids.push(id.clone());
        self.numbers.insert(id, number);
        Ok(number)
    }

    pub fn number(&self, id: &str) -> Option<SegmentNo> {
        self.numbers.get(id).copied()
    }

    pub fn id(&self, number: SegmentNo) -> &str {
        &self.ids[number.index()]
    }

    /// Every id, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (SegmentNo, &str)> {
        (0..).map(SegmentNo).zip(self.by_number()).filter(|(_, id)| !id.is_empty())
    }

    /// The id of each number, which is empty if the number is no longer in use.
    pub fn by_number(&self) -> impl Iterator<Item = &str> {
        self.ids.iter().map(|id| &**id)
    }

    /// How many numbers have been given out.
    pub fn count(&self) -> usize {
        self.ids.len()
    }

    /// How many of them are in use.
    pub fn in_use(&self) -> usize {
        self.numbers.len()
    }

    /// Forgets the ids that are not `wanted`. The others keep their numbers.
    pub fn retain(&mut self, wanted: impl Fn(SegmentNo) -> bool) {
        self.numbers.retain(|_, number| wanted(*number));
        for (number, id) in (0..).map(SegmentNo).zip(&mut self.ids) {
            if !wanted(number) {
                *id = Arc::default();
            }
        }
        while self.ids.pop_if(|id| id.is_empty()).is_some() {}
    }

    /// Takes back all but the first `count`.
    pub fn truncate(&mut self, count: usize) {
        for id in self.ids.drain(count..) {
            self.numbers.remove(&id);
        }
    }
}

impl From<Vec<Arc<str>>> for SegmentIds {
    fn from(ids: Vec<Arc<str>>) -> SegmentIds {
        let numbers = ids.iter().cloned().zip((0..).map(SegmentNo)).filter(|(id, _)| !id.is_empty()).collect();
        SegmentIds { ids, numbers }
    }
}

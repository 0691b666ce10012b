//! A feed's segment ids, numbered in the order in which they first appeared.

use std::sync::Arc;

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::{MAX_SEGMENTS, SegmentNo};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Arc<str>>", into = "Vec<Arc<str>>")]
pub struct SegmentIds {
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

    /// Every id, by number.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.ids.iter().map(|id| &**id)
    }

    pub fn count(&self) -> usize {
        self.ids.len()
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
        let numbers = ids.iter().cloned().zip((0..).map(SegmentNo)).collect();
        SegmentIds { ids, numbers }
    }
}

impl From<SegmentIds> for Vec<Arc<str>> {
    fn from(segments: SegmentIds) -> Vec<Arc<str>> {
        segments.ids
    }
}

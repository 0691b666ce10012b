//! A feed's segment ids, numbered in the order in which they were interned.

use std::sync::Arc;

use ahash::AHashMap;

use super::segment::{MAX_SEGMENTS, SegmentNo};

#[derive(Clone, Debug, Default)]
pub struct SegmentIds {
    /// The first ids, which clones share. Only [`SegmentIds::with_more`] puts any here.
    shared: Arc<Part>,
    /// The ids after those, which each clone copies.
    own: Part,
}

#[derive(Clone, Debug, Default)]
struct Part {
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
    /// Interns a sample's ids, the most often named first. That shortens the gaps between a listener's numbers, and so
    /// the bytes that they take. `named` has a number of `sample` for each time that a row named its id.
    pub fn intern_by_popularity(&mut self, sample: &SegmentIds, named: &[SegmentNo]) -> Result<(), TooManySegments> {
        let mut ranked = Vec::from_iter(sample.by_number().map(|id| (0_u32, id)));
        for number in named {
            ranked[number.index()].0 += 1;
        }
        ranked.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        for (_, id) in ranked.into_iter().filter(|(count, _)| *count > 0) {
            self.intern(id)?;
        }
        Ok(())
    }

    pub fn intern(&mut self, id: &str) -> Result<SegmentNo, TooManySegments> {
        if let Some(number) = self.number(id) {
            return Ok(number);
        }
        if self.count() == MAX_SEGMENTS {
            return Err(TooManySegments);
        }
        Ok(self.push(id.into()))
    }

    /// A copy with these new ids after its own. On average it copies only about the square root of the count.
    pub fn with_more(&self, new: Vec<Arc<str>>) -> SegmentIds {
        let mut more = self.clone();
        for id in new {
            more.push(id);
        }
        if more.own.ids.len().pow(2) > 4 * more.shared.ids.len() {
            more.unshare();
            more.shared = Arc::new(std::mem::take(&mut more.own));
        }
        more
    }

    #[inline]
    pub fn number(&self, id: &str) -> Option<SegmentNo> {
        self.shared.numbers.get(id).or_else(|| self.own.numbers.get(id)).copied()
    }

    pub fn id(&self, number: SegmentNo) -> &str {
        self.shared.ids.get(number.index()).unwrap_or_else(|| &self.own.ids[number.index() - self.shared.ids.len()])
    }

    /// Every id, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (SegmentNo, &str)> {
        (0..).map(SegmentNo).zip(self.by_number()).filter(|(_, id)| !id.is_empty())
    }

    /// The id of each number, which is empty if the number is no longer in use.
    pub fn by_number(&self) -> impl Iterator<Item = &str> {
        self.shared.ids.iter().chain(&self.own.ids).map(|id| &**id)
    }

    pub fn to_vec(&self) -> Vec<Arc<str>> {
        [&self.shared.ids[..], &self.own.ids].concat()
    }

    /// How many numbers have been given out.
    #[inline]
    pub fn count(&self) -> usize {
        self.shared.ids.len() + self.own.ids.len()
    }

    /// How many of them are in use.
    pub fn in_use(&self) -> usize {
        self.shared.numbers.len() + self.own.numbers.len()
    }

    /// Forgets the ids that are not `wanted`. The others keep their numbers.
    pub fn retain(&mut self, wanted: impl Fn(SegmentNo) -> bool) {
        let Part { ids, numbers } = self.unshare();
        numbers.retain(|_, number| wanted(*number));
        for (number, id) in (0..).map(SegmentNo).zip(&mut *ids) {
            if !wanted(number) {
                *id = Arc::default();
            }
        }
        while ids.pop_if(|id| id.is_empty()).is_some() {}
    }

    /// Forgets every id whose number is `count` or more.
    pub fn truncate(&mut self, count: usize) {
        let Part { ids, numbers } = self.unshare();
        for id in ids.drain(count..) {
            numbers.remove(&id);
        }
    }

    fn push(&mut self, id: Arc<str>) -> SegmentNo {
        let number = SegmentNo(self.count() as u32);
        if !id.is_empty() {
            self.own.numbers.insert(id.clone(), number);
        }
        self.own.ids.push(id);
        number
    }

    /// Moves the shared ids to the start of `own`, so that all can be changed.
    fn unshare(&mut self) -> &mut Part {
        if !self.shared.ids.is_empty() {
            let earlier = Arc::unwrap_or_clone(std::mem::take(&mut self.shared));
            let later = std::mem::replace(&mut self.own, earlier);
            self.own.ids.extend(later.ids);
            self.own.numbers.extend(later.numbers);
        }
        &mut self.own
    }
}

impl From<Vec<Arc<str>>> for SegmentIds {
    fn from(ids: Vec<Arc<str>>) -> SegmentIds {
        let numbers = ids.iter().cloned().zip((0..).map(SegmentNo)).filter(|(id, _)| !id.is_empty()).collect();
        SegmentIds { shared: Arc::default(), own: Part { ids, numbers } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_with_more_ids_keep_every_number() {
        let mut copies = vec![SegmentIds::default()];
        (0..300).for_each(|number| copies.push(copies[number].with_more(vec![number.to_string().into()])));
        for (count, ids) in copies.iter().enumerate() {
            assert!(ids.iter().all(|(number, id)| ids.id(number) == id && ids.number(id) == Some(number)));
            assert!(ids.by_number().eq((0..count).map(|number| number.to_string())));
        }
    }
}

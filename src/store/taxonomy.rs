//! A stored taxonomy. Each record remembers its delivery's place in the order, so files can be merged in any order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::history::Run;
use crate::model::{Order, Segment};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Taxonomy {
    /// The deliveries that its records came from, in order.
    sources: Vec<Order>,
    /// By segment id, each with its index in `sources`.
    records: Vec<(usize, Segment)>,
}

impl Taxonomy {
    /// Stores one delivery's records, which have each id once.
    pub fn write(folder: &Folder, source: &Order, mut segments: Vec<Segment>) -> Result<Stored> {
        segments.sort_by(|a, b| a.id.cmp(&b.id));
        let records = segments.into_iter().map(|segment| (0, segment)).collect();
        folder.write_json(FileKind::Taxonomy, &Taxonomy { sources: vec![source.clone()], records })
    }

    pub(super) fn merge(folder: &Folder, base: Option<&Stored>, runs: &[&Run]) -> Result<Stored> {
        if let (None, [only]) = (base, runs) {
            return Ok(only.file.clone());
        }
        let (mut orders, mut latest) = (vec![], BTreeMap::<String, (usize, Segment)>::new());
        for file in base.into_iter().chain(runs.iter().map(|run| &run.file)) {
            let Taxonomy { sources, records } = folder.read_json(file)?;
            let first = orders.len();
            orders.extend(sources);
            for (source, segment) in records {
                if latest.get(&segment.id).is_none_or(|(known, _)| orders[*known] <= orders[first + source]) {
                    latest.insert(segment.id.clone(), (first + source, segment));
                }
            }
        }
        let sources: std::collections::BTreeSet<&Order> = latest.values().map(|(source, _)| &orders[*source]).collect();
        let sources: Vec<Order> = sources.into_iter().cloned().collect();
        let renumbered =
            |(source, segment): (usize, _)| (sources.partition_point(|other| *other < orders[source]), segment);
        let records = latest.into_values().map(renumbered).collect();
        folder.write_json(FileKind::Taxonomy, &Taxonomy { sources, records })
    }

    pub fn get(&self, id: &str) -> Option<&Segment> {
        let index = self.records.binary_search_by(|(_, segment)| segment.id.as_str().cmp(id)).ok()?;
        Some(&self.records[index].1)
    }

    /// Its records, by segment id.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Segment> {
        self.records.iter().map(|(_, segment)| segment)
    }

    /// Whether some record still comes from this delivery.
    pub fn draws_on(&self, order: &Order) -> bool {
        self.sources.binary_search(order).is_ok()
    }
}

//! What a loader that starts does about published opt-outs that its log cannot reach in order: behind a damaged or
//! missing chunk, on another chain, or with no pointer to lead to them.

use super::chunks::{self, Slot};
use super::error::{FleetError, Result};
use super::link::Link;
use crate::bucket::Object;
use crate::store::Part;

/// An operator creates this file to let a loader go on without what cannot be read. The loader then removes it.
pub(super) const GIVE_UP: &str = "give-up";

impl Link {
    /// Takes in every listed chunk and table that can be read. It returns the first fault that may hide an opt-out.
    /// If there is a pointer, each chunk up to `highest` must be there.
    pub fn salvage(&self, listed: &[Object], highest: Option<u64>) -> Result<Option<FleetError>> {
        let (own, listed_chunks) = (self.store.log().state(), chunks::among(listed));
        let (mut found, mut tables, mut faults) = (vec![], vec![], vec![]);
        for number in listed_chunks.keys().copied() {
            match self.slot(number)? {
                Slot::Taken(chunk) => found.push(chunk),
                Slot::Spoiled(_, error) if number > own.place.number => faults.push(error),
                Slot::Spoiled(..) | Slot::Free => {}
            }
        }
        let missing = (own.place.number + 1..=highest.unwrap_or(0)).find(|number| !listed_chunks.contains_key(number));
        faults.extend(missing.map(|number| self.damaged(&chunks::path(number), "it is missing")));
        for object in listed {
            if let Some(name) = Part::opt_out_table_at(&object.path).filter(|name| !own.opt_outs.has_table(name)) {
                match self.opt_out_table(name, object) {
                    // With a pointer, the tables that matter are those of its base, and they have been tried.
                    Err(error @ FleetError::Damaged { .. }) => faults.extend(highest.is_none().then_some(error)),
                    table => tables.push(table?),
                }
            }
        }
        self.store.log().absorb(tables, &found, own.place.clone());
        Ok(faults.into_iter().next())
    }

    /// Whether an operator has said to go on without what is lost.
    pub fn is_given_up(&self) -> Result<bool> {
        Ok(self.bucket.find(GIVE_UP)?.is_some())
    }
}

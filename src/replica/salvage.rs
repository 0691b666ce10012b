//! What a loader that starts does about published opt-outs that its log cannot reach in order: behind a damaged or
//! missing chunk, on another chain, or with no pointer to lead to them.

use super::chunks::{self, Slot};
use super::error::{FleetError, Result};
use super::head::Head;
use super::link::Link;
use crate::bucket::Object;
use crate::store::{Chunk, Part};

/// An operator writes the name of what is lost in this file, to let a loader go on without it. The loader then removes
/// the file. Since it names one thing, a file that is left behind excuses no other.
pub(super) const GIVE_UP: &str = "give-up";
/// The name of the feeds that a lost loader never published.
pub(super) const FEEDS: &str = "feeds";

pub(super) struct Salvaged {
    /// The first fault that may hide an opt-out.
    pub fault: Option<FleetError>,
    /// The chunks that could be read, in order.
    pub chunks: Vec<Chunk>,
}

impl Link {
    /// Takes in the opt-outs of every listed chunk and table that can be read. If there is a pointer, no chunk may be missing.
    pub fn salvage(&self, listed: &[Object], head: Option<&Head>) -> Result<Salvaged> {
        let own = self.store.log().state();
        let listed_chunks = chunks::among(listed);
        let (mut found, mut tables, mut faults) = (vec![], vec![], vec![]);
        for number in listed_chunks.keys().copied() {
            match self.slot(number)? {
                Slot::Taken(chunk) => found.push(chunk),
                Slot::Spoiled(_, error) if number > own.place.number => faults.push(error),
                Slot::Spoiled(..) | Slot::Free => {}
            }
        }
        let highest = head.map_or(0, |head| listed_chunks.keys().copied().fold(head.end.number, u64::max));
        let missing = (own.place.number + 1..=highest).find(|number| !listed_chunks.contains_key(number));
        if let Some(number) = missing {
            faults.push(self.damaged(&chunks::path(number), "it is missing"));
        }
        for object in listed {
            if let Some(name) = Part::opt_out_table_at(&object.path).filter(|name| !own.opt_outs.has_table(name)) {
                match self.opt_out_table(name, object) {
                    // With a pointer, the tables that matter are those of its base, and they have been tried.
                    Err(FleetError::Damaged { .. }) if head.is_some() => {}
                    Err(error @ FleetError::Damaged { .. }) => faults.push(error),
                    table => tables.push(table?),
                }
            }
        }
        self.store.log().absorb(tables, &found);
        Ok(Salvaged { fault: faults.into_iter().next(), chunks: found })
    }

    /// Fails unless an operator has said to go on in spite of this damage.
    pub fn excuse(&self, fault: &FleetError) -> Result<()> {
        let FleetError::Damaged { path, .. } = fault else { unreachable!("only damage is salvaged") };
        let name = path.rsplit('/').next().unwrap_or(path);
        if !self.is_given_up(name)? {
            return Err(FleetError::NotYet(format!(
                "{fault}; this loader may lack opt-outs and writes until the file is restored, or sent again by a loader that has \
                 it. To go on without it, {}, and erase those listeners again",
                self.how_to_give_up(name)
            )));
        }
        tracing::error!(%fault, "going on without it, as asked; erase again whoever opted out lately");
        Ok(())
    }

    pub fn is_given_up(&self, name: &str) -> Result<bool> {
        Ok(self.bucket.pointer(GIVE_UP)?.is_some_and(|file| file.bytes.trim_ascii() == name.as_bytes()))
    }

    pub fn how_to_give_up(&self, name: &str) -> String {
        format!("write {name} in the file {}", self.source(GIVE_UP).display())
    }
}

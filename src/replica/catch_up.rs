//! Brings a store's log up to the published one. A replica does this all the time, and a loader when it starts.
//!
//! A store never gives up an erase. If the published log is not the continuation of its own, it adds that log's
//! opt-outs to those that it has, and goes on from there. Writes and unerases have an order and cannot be added up so: it
//! then takes the published events feeds and lifts in place of its own. All that was acknowledged is in those.

use super::chunks::{self, Slot};
use super::error::{FleetError, Result};
use super::head::Head;
use super::link::Link;
use crate::bucket::Object;
use crate::store::{Base, Chunk, Lifts, OptOutTable, Part};

/// Chunks that are already waiting are applied together, up to this many.
const CHUNKS_AT_ONCE: usize = 16;

impl Link {
    /// Applies chunks until the next number is free.
    pub fn read_on(&self) -> Result<()> {
        let log = self.store.log();
        let mut batch = Vec::<Chunk>::new();
        let mut place = log.state().place.clone();
        let mut batch_size = 1;
        let outcome = loop {
            match self.slot(place.number + 1) {
                Ok(Slot::Taken(chunk)) if chunk.follows(&place) => {
                    place = chunk.place.clone();
                    batch.push(chunk);
                }
                Ok(Slot::Taken(chunk)) => {
                    break Err(
                        self.damaged(&chunks::path(chunk.place.number), "it does not follow the chunk before it")
                    );
                }
                Ok(Slot::Free) => break Ok(()),
                Ok(Slot::Spoiled(_, error)) | Err(error) => break Err(error),
            }
            // Batches start at one chunk and double, so that a lone opt-out is applied before the next number is asked
            // for.
            if batch.len() == batch_size {
                log.take(std::mem::take(&mut batch));
                batch_size = CHUNKS_AT_ONCE.min(2 * batch_size);
            }
        };
        if !batch.is_empty() {
            log.take(batch);
        }
        outcome
    }

    /// Whether the store's log stands on the chain that a pointer describes, and not before its base.
    pub fn is_on_chain(&self, head: &Head) -> Result<bool> {
        let Head { base, end, .. } = head;
        let place = self.store.log().state().place.clone();
        if place.number <= base.place.number || !head.has_chunks() {
            return Ok(place.is(&base.place));
        }
        if place.number == end.number || place.writer == end.writer {
            return Ok(place.writer == end.writer);
        }
        let chunk_is = |number, holds: &dyn Fn(&Chunk) -> bool| match self.slot(number)? {
            Slot::Taken(chunk) => Ok(holds(&chunk)),
            Slot::Free => Ok(false),
            Slot::Spoiled(_, error) => Err(error),
        };
        let leads_on = place.number < end.number || chunk_is(end.number + 1, &|chunk| chunk.follows(end))?;
        Ok(leads_on && chunk_is(place.number, &|chunk| chunk.place.is(&place))?)
    }

    /// Whether an events feed lacks a table that is not in the published base, and so has to start again from there.
    pub fn needs_base(&self, head: &Head) -> bool {
        let log = self.store.log();
        !log.is_fetching_events() && log.state().events.lacks_more_than(&head.base.events)
    }

    /// See [`crate::store::Log::fetch_events`].
    pub fn fetch_events(&self, with_tables: bool) -> Result<()> {
        self.store.log().fetch_events(with_tables, &|parts| self.fetch(parts))
    }

    /// Jumps to a published base: takes in its tables of opt-outs, and goes on from its place in the log.
    pub fn move_to(&self, base: &Base) -> Result<()> {
        let own = self.store.log().state();
        let mut taken = self.tables_taken.lock();
        let is_new = |name: &str| !own.opt_outs.has_table(name) && !taken.contains(name);
        let mut tables = vec![];
        for file in base.tables.iter().filter(|file| is_new(&file.name)) {
            tables.push(self.opt_out_table(&file.name, &self.find(&Part::of_opt_outs(file))?)?);
        }
        self.store.log().jump(tables, self.lifts_of(base)?, base);
        *taken = base.tables.iter().map(|file| file.name.clone()).collect();
        Ok(())
    }

    /// Reads on, and fails if the log stops short of where the pointer says that it reaches.
    pub fn read_to_end(&self, head: &Head) -> Result<()> {
        if head.has_chunks() {
            self.read_on()?;
        }
        let next = self.store.log().state().place.number + 1;
        if next > head.end.number { Ok(()) } else { Err(self.damaged(&chunks::path(next), "it is missing")) }
    }

    pub fn lifts_of(&self, base: &Base) -> Result<Lifts> {
        let Some(file) = &base.lifts else { return Ok(Lifts::default()) };
        let object = self.find(&Part::of_opt_outs(file))?;
        Lifts::fetched(file, &self.download(&object)?, &self.source(&object.path)).map_err(FleetError::of_published)
    }

    pub fn opt_out_table(&self, name: &str, object: &Object) -> Result<OptOutTable> {
        let bytes = self.download(object)?;
        OptOutTable::fetched(name, bytes.into(), &self.source(&object.path)).map_err(FleetError::of_published)
    }
}

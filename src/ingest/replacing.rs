//! Which deliveries replace all, what they replace, and how many listeners that would drop.

use std::collections::BTreeSet;

use super::decide::WholeDay;
use super::load::Load;
use crate::formats::layout::{Content, Named, Rows};
use crate::model::{Day, IdType, Order, Partner};
use crate::settings::Full;
use crate::store::{Payload, StoreError};

/// A day is held for what it does to one of several id types only if that has this many listeners.
const LARGE_TYPE: u64 = 100;

impl Load<'_> {
    /// For a full file that replaces all: the type of the listeners that it replaces.
    pub fn replaces_all<'b>(&self, content: &'b Content) -> Option<&'b IdType> {
        match content {
            Content::Listeners(Rows::Full, id_type) if self.settings.full == Full::ReplaceAll => Some(id_type),
            _ => None,
        }
    }

    /// Whether it is a day of a team's own files that replaces the listeners of every type.
    pub fn replaces_every_type(&self, content: &Content) -> bool {
        *content == Content::Own && self.settings.full == Full::ReplaceAll
    }

    /// The id types whose listeners a delivery that replaces all would replace.
    pub fn replaced_types<'b>(&'b self, content: &'b Content) -> Vec<&'b IdType> {
        content.id_type().map_or_else(|| self.draft.state().id_types().into_iter().collect(), |only| vec![only])
    }

    /// Counts whom a day would drop with the `new` deliveries, which stand in for their earlier selves, and writes the
    /// counts in `day`.
    pub fn count_dropped(
        &self,
        named: &Named,
        new: &[(&Order, &Payload)],
        day: &mut WholeDay,
    ) -> Result<(), StoreError> {
        let (mut all_dropped, mut all_listeners) = (0, 0);
        for id_type in self.replaced_types(&named.content) {
            let runs = new
                .iter()
                .map(|(order, payload)| (*order, payload.runs.iter().find(|run| run.0 == *id_type).map(|run| &run.1)));
            let (dropped, listeners) = self.draft.would_drop(id_type, named.order.day, &Vec::from_iter(runs))?;
            if listeners >= LARGE_TYPE && dropped * 2 > listeners {
                day.emptied_type = Some((id_type.clone(), dropped, listeners));
            }
            all_dropped += dropped;
            all_listeners += listeners;
        }
        day.dropped = Some((all_dropped, all_listeners));
        Ok(())
    }

    /// Has the store add the fillers that the feed needs. Only a team's own days replace id types that they do not
    /// have, so no other feed needs any.
    pub fn spread_floors(&mut self) -> Result<(), StoreError> {
        if Partner::of(self.feed()) == Some(Partner::Own) { self.draft.spread_floors() } else { Ok(()) }
    }

    /// The volumes of a day's full files that the store has.
    pub fn volumes(&self, id_type: &IdType, day: Day) -> BTreeSet<u64> {
        let runs = self.draft.state().datasets.get(id_type).into_iter().flat_map(|history| history.active());
        runs.filter(|run| run.order.day == day && !run.order.incremental).map(|run| run.order.volume).collect()
    }
}

//! Lets a delivery replace all of a feed's id types, though each has a history of its own.

use std::collections::BTreeMap;

use super::draft::Draft;
use super::error::Result;
use super::history::{History, Run};
use super::sorter::Sorter;
use crate::model::Order;

impl Draft<'_> {
    /// Gives each id type an empty run for every delivery that replaces all and has none of its ids, wherever the type
    /// has earlier listeners to replace. The result does not depend on the order in which deliveries came or went.
    pub fn spread_floors(&mut self) -> Result<()> {
        let runs = self.state().datasets.values().flat_map(History::active).filter(|run| run.floor);
        let floors: BTreeMap<Order, Run> = runs.map(|run| (run.order.clone(), run.clone())).collect();
        for (id_type, history) in self.state().datasets.clone() {
            let first = history.active().find(|run| !run.is_filler).map(|run| &run.order);
            let first = history.folded_through.as_ref().or(first);
            let replaces_some = |order: &Order| first.is_some_and(|first| first < order);
            let mut spread = history.clone();
            let is_spare_filler = |run: &&Run| run.is_filler && (run.withdrawn || !replaces_some(&run.order));
            for run in history.runs.iter().filter(is_spare_filler) {
                spread.remove(&run.order);
            }
            for (order, floor) in floors.iter().filter(|(order, _)| replaces_some(order)) {
                if spread.runs.iter().all(|run| run.order != *order) {
                    let file = Sorter::new(&self.folder, self.opt_outs(), 0, None).finish()?;
                    spread.insert(Run { file, is_filler: true, ..floor.clone() }, true);
                }
            }
            if spread != history {
                self.state_mut().datasets.insert(id_type, spread);
            }
        }
        Ok(())
    }
}

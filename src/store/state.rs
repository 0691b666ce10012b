//! A feed's state: what names its tables, runs, segment ids and taxonomy.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::envelope::Stored;
use super::history::History;
use crate::model::IdType;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedState {
    pub name: String,
    /// It has had a delivery applied, and has not been dropped since.
    pub exists: bool,
    /// The `ttl_days` that its tables were merged with. When the setting differs, the runs are applied again.
    pub ttl_days: u16,
    /// Its files have no listener who had opted out by this version of the log.
    pub scrubbed_version: u64,
    /// Together, in this order, these files list the segment ids by number.
    pub segment_ids: Vec<Stored>,
    pub taxonomy: History,
    pub datasets: BTreeMap<IdType, History>,
    /// Id types that it has had, and whose data may be gone. They stay until they are removed by name.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_id_types: BTreeSet<IdType>,
    pub annex: Option<Arc<Annex>>,
}

/// JSON that a feed's writer commits together with the feed. The store does not read it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Annex {
    json: Box<RawValue>,
    #[serde(skip)]
    parsed: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl FeedState {
    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.datasets.values().chain([&self.taxonomy])
    }

    /// The id types that it has had, expired ones too. One whose every run is withdrawn is not among them.
    pub fn id_types(&self) -> BTreeSet<&IdType> {
        let running = self.datasets.iter().filter(|(_, history)| history.active().next().is_some());
        running.map(|(id_type, _)| id_type).chain(self.final_id_types()).collect()
    }

    /// The id types that no withdrawal can take away: those with a checkpoint, and the former ones.
    pub fn final_id_types(&self) -> impl Iterator<Item = &IdType> {
        let folded = self.datasets.iter().filter(|(_, history)| history.checkpoint.is_some());
        folded.map(|(id_type, _)| id_type).chain(&self.former_id_types)
    }

    /// The id types that it has had or keeps a withdrawn run of.
    pub fn stored_id_types(&self) -> impl Iterator<Item = &IdType> {
        self.datasets.keys().chain(&self.former_id_types)
    }

    /// Every file that it names. A file that is both a checkpoint and a table comes twice.
    pub fn files(&self) -> impl Iterator<Item = &Stored> {
        self.histories().flat_map(History::files).chain(&self.segment_ids)
    }

    /// The files that answers are made from. The others are history.
    pub fn served_files(&self) -> impl Iterator<Item = &Stored> {
        let tables =
            self.histories().flat_map(|history| history.table.iter().chain(history.pending().map(|run| &run.file)));
        tables.chain(&self.segment_ids)
    }
}

impl Annex {
    pub fn new<T: Serialize + Send + Sync + 'static>(value: Arc<T>) -> Annex {
        let json = serde_json::value::to_raw_value(&*value).expect("an annex's maps have text for keys");
        Annex { json, parsed: OnceLock::from(value as Arc<dyn Any + Send + Sync>) }
    }

    /// What `parse` makes of the JSON. The result is kept, so every caller must ask for the same type.
    pub fn parsed<T: Send + Sync + 'static>(&self, parse: impl FnOnce(&str) -> T) -> Arc<T> {
        let parsed = self.parsed.get_or_init(|| Arc::new(parse(self.json.get())));
        parsed.clone().downcast().expect("an annex is read as one type")
    }
}

impl PartialEq for Annex {
    fn eq(&self, other: &Annex) -> bool {
        self.json.get() == other.json.get()
    }
}

impl Eq for Annex {}

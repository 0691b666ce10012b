//! A feed's record of its deliveries. The store keeps it as the feed's annex, so the two are committed together.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::format1;
use super::row::Row;
use crate::model::{Day, IdType};
use crate::store::Feed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// For GroundTruth: the fingerprint of the places and rules that the feed is read with.
    pub(super) rules: Option<String>,
    /// Something that an operator should do about the feed.
    pub notice: Option<String>,
    /// By path.
    #[serde(serialize_with = "write_rows", deserialize_with = "read_rows")]
    pub(super) rows: BTreeMap<String, Row>,
    /// By path, for multipart uploads that wait to settle: the version, and when it was first listed in Unix seconds.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) first_listed: BTreeMap<String, (String, u64)>,
    /// The id types that an operator has dropped, each with the last day whose folder is read without ids of that type.
    /// A day's folder has several types, so it cannot be withdrawn for one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) retired: BTreeMap<IdType, Day>,
    /// The stored ledger could not be read, so it is unknown what was applied and what was withdrawn.
    #[serde(skip)]
    pub(super) is_lost: bool,
}

impl Ledger {
    pub fn of(feed: &Feed) -> Arc<Ledger> {
        let Some(annex) = &feed.state.annex else {
            return Arc::new(Ledger { is_lost: feed.state_lost, ..Ledger::default() });
        };
        annex.parsed(|json| {
            Ledger::parse(json).unwrap_or_else(|error| {
                tracing::error!(feed = feed.name(), error, "the feed's ledger cannot be read");
                Ledger { is_lost: true, ..Ledger::default() }
            })
        })
    }

    /// In order of path.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.values()
    }

    /// The id types, other than the built-in ones, that deliveries are named for or that content which was not let in
    /// has. A type is given once for each such delivery.
    pub fn other_id_types(&self) -> impl Iterator<Item = &IdType> {
        let held = self.rows().filter_map(|row| row.state.aside()).flat_map(|aside| &aside.reading().id_types);
        let named = self.rows().filter_map(|row| row.named.content.id_type());
        named.chain(held).filter(|id_type| matches!(id_type, IdType::Other(_)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.first_listed.is_empty()
    }

    fn parse(json: &str) -> Result<Ledger, String> {
        match format1::read(json)? {
            Some(format1::Ledger { rules, notice, mut rows }) => {
                rows.values_mut().for_each(|row| row.state.doubt_refusal());
                Ok(Ledger { rules, notice, rows, ..Ledger::default() })
            }
            None => serde_json::from_str(json).map_err(|error| error.to_string()),
        }
    }
}

fn write_rows<S: Serializer>(rows: &BTreeMap<String, Row>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(rows.values())
}

fn read_rows<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Row>, D::Error> {
    Ok(Vec::<Row>::deserialize(deserializer)?.into_iter().map(|row| (row.path().to_owned(), row)).collect())
}

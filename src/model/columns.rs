//! The `columns` setting: what the columns of a team's own files hold.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::id::IdType;

/// A meaning that is one slip short of being one of these is refused. An unknown meaning is taken for an id type, so
/// `segmnet` would have a column of segments stored as listeners.
const EASILY_MISSPELT: [&str; 5] = ["segment", "segments", "email", "email_sha256", "id_type"];

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = r#"give a table such as { dev = "gaid" }, or a list such as ["gaid", "segment"]"#)]
pub enum ColumnNames {
    /// What a file's own names mean. A column with an empty meaning is ignored.
    Meanings(BTreeMap<String, String>),
    /// The names of the columns of files that have no header.
    InOrder(Vec<String>),
}

impl Default for ColumnNames {
    fn default() -> ColumnNames {
        ColumnNames::InOrder(vec![])
    }
}

impl ColumnNames {
    pub fn in_order(&self) -> &[String] {
        if let ColumnNames::InOrder(names) = self { names } else { &[] }
    }

    /// Each of a file's own names, with its meaning.
    pub fn meanings(&self) -> impl Iterator<Item = (&String, &String)> {
        let meanings = if let ColumnNames::Meanings(meanings) = self { Some(meanings) } else { None };
        meanings.into_iter().flatten()
    }

    pub fn validate(&self) -> Result<(), String> {
        for (_, meaning) in self.meanings().filter(|(_, meaning)| !meaning.is_empty()) {
            let Some(named) = IdType::parse(meaning.as_bytes()) else {
                return Err(format!("columns: {meaning:?} is not segment, email, id, id_type or an id type's name"));
            };
            let distance = |known: &&str| strsim::damerau_levenshtein(known, named.name());
            if let Some(meant) = EASILY_MISSPELT.into_iter().min_by_key(distance).filter(|known| distance(known) == 1) {
                return Err(format!("columns: {meaning:?} would be taken for an id type; did you mean {meant:?}?"));
            }
        }
        Ok(())
    }
}

//! Reads the ledger out of a feed's state of store format 1.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::row::{Aside, Reading, Row, State, parse_path};
use crate::model::DeliveryState;

pub(super) struct Ledger {
    pub rules: Option<String>,
    pub notice: Option<String>,
    pub rows: BTreeMap<String, Row>,
}

#[derive(Deserialize)]
struct Annex {
    format_1: OldState,
}

#[derive(Deserialize)]
struct OldState {
    rules: Option<String>,
    notice: Option<String>,
    ledger: BTreeMap<String, OldRow>,
}

#[derive(Deserialize)]
struct OldRow {
    inbox: usize,
    seen: Vec<String>,
    applied: Option<OldReading>,
    refused: Option<OldReading>,
    folded: bool,
    released: bool,
}

#[derive(Deserialize)]
struct OldReading {
    content: String,
    report: OldReport,
}

#[derive(Deserialize)]
struct OldReport {
    state: DeliveryState,
    reason: String,
    #[serde(flatten)]
    counts: Reading,
}

/// It gives `None` for an annex of a later format.
pub(super) fn read(annex: &str) -> Result<Option<Ledger>, String> {
    if !annex.starts_with(r#"{"format_1":"#) {
        return Ok(None);
    }
    let Annex { format_1: old } = serde_json::from_str(annex).map_err(|error| error.to_string())?;
    let mut rows = BTreeMap::new();
    for (path, OldRow { inbox, seen, applied, refused, folded, released }) in old.ledger {
        let correction = refused.map(OldReading::split).map(|(state, reason, reading)| match state {
            DeliveryState::Held => Aside::Held { reading, reason },
            DeliveryState::Withdrawn => Aside::Withdrawn(reading),
            _ => Aside::Rejected { reading, reason, released: false },
        });
        let state = match applied.map(OldReading::split) {
            None => correction.map_or(State::Expired, State::Out),
            Some((DeliveryState::Applied, _, reading)) => {
                State::Applied { reading, released, is_final: folded, correction }
            }
            Some((_, _, reading)) => State::Withdrawn { reading, released, correction },
        };
        let named = parse_path(&path)?;
        rows.insert(path, Row { named, inbox, seen, state });
    }
    Ok(Some(Ledger { rules: old.rules, notice: old.notice, rows }))
}

impl OldReading {
    fn split(self) -> (DeliveryState, String, Reading) {
        (self.report.state, self.report.reason, Reading { content: self.content, ..self.report.counts })
    }
}

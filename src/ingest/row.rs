//! One row of a ledger: what is known of a delivery's path, and the ways in which that can change.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::formats::layout::{Content, Named, named};
use crate::model::{Delivery, DeliveryState, Environment, Finding, IdType, Kind, shell_word};
use crate::settings::FeedSettings;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    #[serde(rename = "path", serialize_with = "write_path", deserialize_with = "read_path")]
    pub named: Named,
    /// Which inbox it was last read from, counted from 0.
    pub(super) inbox: usize,
    /// The identity of each of its files when they were last looked at.
    pub(super) seen: Vec<String>,
    pub(super) state: State,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    /// It was not read, since nothing in it could have been served.
    #[default]
    Expired,
    /// None of its content has been applied.
    Out(Aside),
    /// Lookups show `reading`.
    Applied {
        reading: Reading,
        /// An operator let it in though it was suspect.
        released: bool,
        /// It is in a checkpoint.
        is_final: bool,
        correction: Option<Aside>,
    },
    /// `reading` was applied, until an operator took it back.
    Withdrawn { reading: Reading, released: bool, correction: Option<Aside> },
}

/// Content that was not let in. As a correction, it is newer than the content that was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aside {
    Held {
        reading: Reading,
        reason: String,
    },
    Rejected {
        reading: Reading,
        reason: String,
        /// An operator released it when it was too late. A rebuild lets it in.
        released: bool,
    },
    Withdrawn(Reading),
}

/// One content of a delivery, and what reading it found. `proto/segmentd.proto` describes the counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Reading {
    /// The hash of its text. It is empty if that was not read to the end.
    pub content: String,
    pub rows: u64,
    pub bad_rows: u64,
    pub listeners_added: u64,
    pub listeners_changed: u64,
    pub unknown_segments: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unknown_segment_ids: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub visits: BTreeMap<String, u64>,
    /// For a day's folder: the types of the ids that were kept. Pings count whether or not they were at a place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub id_types: Vec<IdType>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// For a delivery of listeners that was refused: a digest of the taxonomy, id types and settings that it was read
    /// with, or [`ARCHIVED`]. The delivery is read again once the present digest differs.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub judged_by: String,
}

/// The `judged_by` of a file whose bytes are in archive storage. It equals no digest, so each scan tries it again.
pub(super) const ARCHIVED: &str = "archived";

impl Row {
    pub fn path(&self) -> &str {
        &self.named.order.path
    }

    /// Whether lookups show some content of it.
    pub fn is_in_effect(&self) -> bool {
        self.state.in_effect().is_some()
    }

    /// Whether it is in effect because an operator let it in, and can still be withdrawn.
    pub fn is_released(&self) -> bool {
        matches!(self.state, State::Applied { released: true, is_final: false, .. })
    }

    /// Whether it is in effect, and has a row for some listener.
    pub fn has_listeners(&self) -> bool {
        self.named.content.has_listeners() && self.state.in_effect().is_some_and(|reading| reading.usable_rows() > 0)
    }

    /// Whether it is in effect, and has ids of this type.
    pub fn has_ids_of(&self, id_type: &IdType, settings: &FeedSettings) -> bool {
        match &self.named.content {
            Content::Listeners(_, named) => settings.id_type(named) == id_type && self.has_listeners(),
            _ => self.state.in_effect().is_some_and(|reading| reading.id_types.contains(id_type)),
        }
    }

    /// What became of its newest content.
    pub fn outcome(&self) -> DeliveryState {
        match (self.state.aside(), &self.state) {
            (Some(Aside::Held { .. }), _) => DeliveryState::Held,
            (Some(Aside::Rejected { .. }), _) => DeliveryState::Rejected,
            (Some(Aside::Withdrawn(_)), _) | (None, State::Withdrawn { .. }) => DeliveryState::Withdrawn,
            (None, State::Applied { .. }) => DeliveryState::Applied,
            (None, _) => DeliveryState::Expired,
        }
    }

    /// This row without any correction that was held or rejected, and with its files then marked as not seen, so that
    /// they are read again.
    pub(super) fn without_refusal(&self) -> Row {
        match self.state.is_refused() {
            true => Row { seen: vec![], state: self.state.clone().uncorrected(), ..self.clone() },
            false => self.clone(),
        }
    }

    /// The report on its newest content.
    pub fn report(&self) -> Delivery {
        let (state, aside) = (self.outcome(), self.state.aside());
        let reason = match (aside, state) {
            (Some(Aside::Held { reason, .. } | Aside::Rejected { reason, .. }), _) => reason.clone(),
            (_, DeliveryState::Withdrawn) => {
                format!(
                    "an operator took it back. To apply it again, run: segmentd release {}",
                    shell_word(self.path())
                )
            }
            (_, DeliveryState::Expired) => {
                "it was not read: its rows have expired, and no later file builds on them".into()
            }
            _ => String::new(),
        };
        let reading = aside.map(Aside::reading).or(self.state.once_applied()).cloned().unwrap_or_default();
        Delivery {
            path: self.path().to_owned(),
            feed: self.named.feed.clone(),
            state,
            reason,
            rows: reading.rows,
            bad_rows: reading.bad_rows,
            listeners_added: reading.listeners_added,
            listeners_changed: reading.listeners_changed,
            unknown_segments: reading.unknown_segments,
            unknown_segment_ids: reading.unknown_segment_ids,
            findings: reading.findings,
            visits: reading.visits,
            notes: reading.notes,
        }
    }
}

impl State {
    /// The content that lookups show.
    pub fn in_effect(&self) -> Option<&Reading> {
        if let State::Applied { reading, .. } = self { Some(reading) } else { None }
    }

    /// The content that lookups show, or showed until it was withdrawn.
    pub fn once_applied(&self) -> Option<&Reading> {
        match self {
            State::Applied { reading, .. } | State::Withdrawn { reading, .. } => Some(reading),
            State::Expired | State::Out(_) => None,
        }
    }

    /// Its newest content, if that was not let in.
    pub fn aside(&self) -> Option<&Aside> {
        match self {
            State::Expired => None,
            State::Out(aside) => Some(aside),
            State::Applied { correction, .. } | State::Withdrawn { correction, .. } => correction.as_ref(),
        }
    }

    /// Whether its newest content is held or rejected.
    pub fn is_refused(&self) -> bool {
        matches!(self.aside(), Some(Aside::Held { .. } | Aside::Rejected { .. }))
    }

    /// The [`Reading::judged_by`] of its newest content, if that is refused and other grounds could give another
    /// verdict.
    pub fn refused_by(&self) -> Option<&str> {
        match self.aside()? {
            Aside::Held { reading, .. } | Aside::Rejected { reading, released: false, .. } => {
                Some(&*reading.judged_by).filter(|judged_by| !judged_by.is_empty())
            }
            // Another verdict would forget that an operator has released it.
            Aside::Rejected { .. } | Aside::Withdrawn(_) => None,
        }
    }

    /// Marks refused content to be read once more. It is for a ledger of format 1, whose refusals follow other rules.
    pub fn doubt_refusal(&mut self) {
        let (State::Out(aside) | State::Applied { correction: Some(aside), .. }) = self else { return };
        if let Aside::Held { reading, .. } | Aside::Rejected { reading, .. } = aside {
            reading.judged_by = "0.1.0".into();
        }
    }

    /// Whether an operator took it back, whatever has been refused since.
    pub fn is_withdrawn(&self) -> bool {
        matches!(self, State::Withdrawn { .. } | State::Out(Aside::Withdrawn(_)))
    }

    pub fn is_final(&self) -> bool {
        matches!(self, State::Applied { is_final: true, .. })
    }

    /// The content that an operator has released, and that a rebuild is to let in again.
    pub fn released(&self) -> Option<&Reading> {
        match (self.aside(), self) {
            (Some(Aside::Rejected { reading, released: true, .. }), _) => Some(reading),
            (_, State::Applied { reading, released: true, .. }) => Some(reading),
            _ => None,
        }
    }

    /// With newer content that is not let in. What was applied or withdrawn stays so.
    pub fn with_aside(self, aside: Aside) -> State {
        match self {
            State::Expired | State::Out(_) => State::Out(aside),
            once_applied => once_applied.with_correction(Some(aside)),
        }
    }

    /// As it was before any correction came.
    pub fn uncorrected(self) -> State {
        self.with_correction(None)
    }

    pub fn withdrawn(self) -> State {
        match self {
            State::Expired => State::Out(Aside::Withdrawn(Reading::default())),
            State::Out(aside) => State::Out(aside.withdrawn()),
            State::Applied { reading, released, correction, .. }
            | State::Withdrawn { reading, released, correction } => {
                // Rejected content can never be released, so it must not stand in the way of earlier content that can.
                let correction = correction.filter(|aside| !matches!(aside, Aside::Rejected { .. }));
                State::Withdrawn { reading, released, correction: correction.map(Aside::withdrawn) }
            }
        }
    }

    /// With its withdrawn content applied again.
    pub fn restored(self) -> State {
        match self {
            State::Withdrawn { reading, released, correction } => {
                State::Applied { reading, released, is_final: false, correction }
            }
            other => other,
        }
    }

    fn with_correction(mut self, new: Option<Aside>) -> State {
        if let State::Applied { correction, .. } | State::Withdrawn { correction, .. } = &mut self {
            *correction = new;
        }
        self
    }
}

impl Aside {
    pub fn reading(&self) -> &Reading {
        let (Aside::Held { reading, .. } | Aside::Rejected { reading, .. } | Aside::Withdrawn(reading)) = self;
        reading
    }

    fn withdrawn(self) -> Aside {
        Aside::Withdrawn(self.reading().clone())
    }
}

impl Reading {
    /// Its rows, but for those of placeholder ids.
    pub fn usable_rows(&self) -> u64 {
        let skipped = self.findings.iter().filter(|finding| finding.kind == Kind::Skipped);
        self.rows - skipped.map(|finding| finding.count).sum::<u64>()
    }
}

/// What a stored path names. Its first folder says which environment it is of.
pub(super) fn parse_path(path: &str) -> Result<Named, String> {
    let found = [Environment::Prod, Environment::Preprod].into_iter().find_map(|environment| named(path, environment));
    found.ok_or_else(|| format!("{path:?} is no delivery's path"))
}

fn write_path<S: Serializer>(named: &Named, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&named.order.path)
}

fn read_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Named, D::Error> {
    parse_path(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

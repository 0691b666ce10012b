//! Small facts that one data folder keeps about itself. They are never published. A server that has lost one
//! refuses what it can no longer be sure of.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::disk;
use super::envelope::{self, FileKind};
use super::error::Result;

/// When the opt-outs were last known to be all that were published, in Unix seconds.
pub(super) const CONFIRMED: &str = "confirmed";
/// The place that this store last published to, or tried to.
pub(super) const PUBLISHES_TO: &str = "publishes-to";
/// It is there while a replica may lack feeds and layers that were out of its scope.
pub(super) const PARTIAL: &str = "partial";

/// A note that is missing or damaged is `None`.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    envelope::from_json(envelope::body(&disk::read_sealed(path).ok()?), path).ok()
}

pub(super) fn write(data: &Path, name: &str, value: &impl Serialize) -> Result<()> {
    disk::replace_durably(data, name, &FileKind::Note.seal_json(value)).map(drop)
}

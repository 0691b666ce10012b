//! One write-once file of a store, by its path in a data folder or where the store is published.

use std::path::PathBuf;

use super::envelope::Stored;
use super::paths::{EVENTS, FEEDS, LAYERS, OPT_OUTS, PAGES};

#[derive(Clone, Debug)]
pub struct Part {
    pub(super) folder: PathBuf,
    pub(super) file: Stored,
}

impl Part {
    pub fn of_opt_outs(file: &Stored) -> Part {
        Part::new(OPT_OUTS, file)
    }

    pub fn of_events(file: &Stored) -> Part {
        Part::new(EVENTS, file)
    }

    /// Whether a path is in one of the folders that hold the parts which a manifest leads to.
    pub fn could_be_at(path: &str) -> bool {
        matches!(path.split('/').collect::<Vec<_>>()[..], [FEEDS, _, _] | [LAYERS | PAGES, _])
    }

    /// The name of the file at this path, if it is a table of opt-outs.
    pub fn opt_out_table_at(path: &str) -> Option<&str> {
        let name = path.strip_prefix(OPT_OUTS)?.strip_prefix('/')?;
        (name.ends_with(".table") || name.ends_with(".run")).then_some(name)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.folder.display(), self.file.name)
    }

    pub fn bytes(&self) -> u64 {
        self.file.bytes
    }

    pub(super) fn new(folder: impl Into<PathBuf>, file: &Stored) -> Part {
        Part { folder: folder.into(), file: file.clone() }
    }
}

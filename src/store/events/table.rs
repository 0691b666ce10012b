//! One of an events feed's tables: the changes of some stretch of the log, and the segment ids that were new in it.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::Second;
use crate::store::disk::Folder;
use crate::store::envelope::Stored;
use crate::store::error::Result;
use crate::store::pack::Pack;

/// What a base says of a table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableFiles {
    /// With none, it stands for changes that this server had no room for, or that were out of its scope.
    pub pack: Option<Stored>,
    /// The numbers of its new segments, and the file that lists their ids if there are any.
    pub segments: Range<u32>,
    pub segment_ids: Option<Stored>,
    /// How many memberships it has, removals included, and the most that one listener has.
    pub memberships: u64,
    pub most: u32,
    /// When the first of them expires, and about when a quarter have.
    pub first_expiry: Second,
    pub quarter_expiry: Second,
}

#[derive(Clone)]
pub struct Table {
    pub files: TableFiles,
    /// The open pack, or why it is not open.
    pub pack: Result<Arc<Pack>, String>,
    /// Whether the feed's catalog has its segment ids.
    pub has_ids: bool,
}

/// A table that has been opened as far as it could be, with its segment ids if they were read.
pub struct Opened(pub Table, pub Option<Vec<Arc<str>>>);

impl TableFiles {
    /// How many listeners it has.
    pub fn keys(&self) -> u64 {
        self.pack.as_ref().map_or(0, Stored::keys)
    }

    pub fn all(&self) -> impl Iterator<Item = &Stored> {
        self.segment_ids.iter().chain(&self.pack)
    }
}

impl Table {
    pub fn unopened(files: TableFiles) -> Table {
        let why = match files.pack {
            Some(_) => "its tables have yet to be fetched",
            None => "this server has not kept its writes, and has to fetch it again",
        };
        Table { has_ids: files.segments.is_empty(), pack: Err(why.into()), files }
    }

    pub fn is_whole(&self) -> bool {
        self.has_ids && self.pack.is_ok()
    }

    /// The files that are not open: that of its segment ids, and if asked its pack.
    pub fn lacking_files(&self, with_pack: bool) -> impl Iterator<Item = &Stored> {
        let ids = self.files.segment_ids.as_ref().filter(|_| !self.has_ids);
        ids.into_iter().chain(self.files.pack.as_ref().filter(|_| with_pack && self.pack.is_err()))
    }

    /// Opens the files that [`Table::lacking_files`] lists. A file that cannot be read is recorded in `pack`, and only
    /// a lack of memory is an error.
    pub fn opened(mut self, folder: &Folder, with_pack: bool) -> Result<Opened> {
        let mut ids = None;
        let mut open = || {
            if let Some(file) = self.files.segment_ids.as_ref().filter(|_| !self.has_ids) {
                ids = Some(folder.read_json(file)?);
                self.has_ids = true;
            }
            if let Some(file) = self.files.pack.as_ref().filter(|_| with_pack && self.pack.is_err()) {
                self.pack = Ok(Arc::new(Pack::open(folder, file)?));
            }
            Result::<_>::Ok(())
        };
        if let Err(error) = open() {
            self.pack = Err(error.blame_file()?.to_string());
        }
        Ok(Opened(self, ids))
    }
}

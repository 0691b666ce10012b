//! A feed's segment ids beside its taxonomy.

use std::sync::Arc;

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::Result;
use super::state::FeedState;
use super::taxonomy::Taxonomy;
use crate::model::SegmentIds;

/// New ids are added to the last file of ids until it is this large, and then begin another.
const TAIL_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub struct Catalog {
    pub ids: SegmentIds,
    pub taxonomy: Taxonomy,
    id_files: Vec<Stored>,
    /// The number of the first id in the last of those files.
    tail_start: usize,
    taxonomy_file: Option<Stored>,
    /// An identity that an events feed's catalog passes on to the next, as long as ids are only added at the end. See
    /// [`Catalog::has_grown_from`].
    lineage: Arc<()>,
}

impl Catalog {
    pub(super) fn open(folder: &Folder, state: &FeedState, earlier: &Arc<Catalog>) -> Result<Arc<Catalog>> {
        if earlier.id_files == state.segment_ids && earlier.taxonomy_file == state.taxonomy.table {
            return Ok(earlier.clone());
        }
        let (mut ids, mut tail_start) = (Vec::<Arc<str>>::new(), 0);
        for file in &state.segment_ids {
            tail_start = ids.len();
            ids.append(&mut folder.read_json(file)?);
        }
        let taxonomy_file = state.taxonomy.table.clone();
        let taxonomy = taxonomy_file.as_ref().map(|file| folder.read_json(file)).transpose()?.unwrap_or_default();
        let id_files = state.segment_ids.clone();
        Ok(Arc::new(Catalog {
            ids: ids.into(),
            taxonomy,
            id_files,
            tail_start,
            taxonomy_file,
            lineage: Arc::default(),
        }))
    }

    /// Whether it is known to have the ids of `earlier`, with perhaps more after them.
    pub fn has_grown_from(&self, earlier: &Catalog) -> bool {
        Arc::ptr_eq(&self.lineage, &earlier.lineage) && self.ids.count() >= earlier.ids.count()
    }

    /// An events feed's catalog, which has no taxonomy and no files of its own.
    pub(super) fn of_ids(ids: SegmentIds) -> Arc<Catalog> {
        Arc::new(Catalog { ids, ..Catalog::default() })
    }

    /// The next catalog of an events feed.
    pub(super) fn with_more_ids(&self, new: Vec<Arc<str>>) -> Arc<Catalog> {
        Arc::new(Catalog { ids: self.ids.with_more(new), lineage: self.lineage.clone(), ..Catalog::default() })
    }

    /// Stores `ids`, which begin with this catalog's, and returns all the files that list them.
    pub(super) fn write_ids(&self, folder: &Folder, ids: &SegmentIds) -> Result<Vec<Stored>> {
        let mut files = self.id_files.clone();
        if ids.count() > self.ids.count() {
            let tail = files.pop_if(|tail| tail.bytes < TAIL_BYTES);
            let start = if tail.is_some() { self.tail_start } else { self.ids.count() };
            files.push(folder.write_json(FileKind::SegmentIds, &Vec::from_iter(ids.by_number().skip(start)))?);
        }
        Ok(files)
    }
}

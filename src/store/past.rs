//! What a dataset's history says of a few listeners: which deliveries gave them which segments.

use super::disk::read_file;
use super::engine::Store;
use super::envelope::Stored;
use super::feed::Feed;
use super::history::Run;
use super::pack::Pack;
use super::paths::feed_folder;
use crate::model::{Day, IdType, Key, Op, SegmentNo};

/// A segment that a file of history gives a listener, whether or not they still have it.
pub struct Mention<'a> {
    /// `None` for the checkpoint, which does not record its deliveries.
    pub run: Option<&'a Run>,
    pub segment: SegmentNo,
    pub day: Day,
}

impl Store {
    /// The oldest come first. A file that this server lacks is passed over: a replica has no history.
    ///
    /// It reads only the pages that it needs, so no checksum is tested. It may wait for the disk.
    pub fn mentions<'a>(&self, feed: &'a Feed, id_type: &IdType, keys: &[Key]) -> Vec<Mention<'a>> {
        let (folder, mut found) = (self.data().join(feed_folder(feed.name())), vec![]);
        let mut search = |run: Option<&'a Run>, file: &Stored| {
            let bytes = read_file(&folder.join(&file.name)).ok().filter(|bytes| bytes.len() as u64 == file.bytes);
            let Some(pack) = bytes.map(Pack::new) else { return };
            for mut rest in keys.iter().filter_map(|key| pack.get(*key)) {
                while let Some(head) = rest.head() {
                    let group;
                    (group, rest) = rest.split(head);
                    if head.op != Op::Remove {
                        group.for_each_dated(&mut vec![], |segment, day| found.push(Mention { run, segment, day }));
                    }
                }
            }
        };
        if let Some(history) = feed.state.datasets.get(id_type) {
            history.checkpoint.iter().for_each(|file| search(None, file));
            history.runs.iter().for_each(|run| search(Some(run), &run.file));
        }
        found
    }
}

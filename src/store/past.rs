//! What a dataset's history says of one listener: which deliveries gave them which segments.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::disk::read_file;
use super::draft::Draft;
use super::engine::Store;
use super::envelope::Stored;
use super::feed::Feed;
use super::history::Run;
use super::pack::Pack;
use super::paths::feed_folder;
use crate::model::{Day, IdType, Key, Op, Order, SegmentNo};

/// One dataset's files of history, opened.
pub struct Past<'a> {
    packs: Vec<(Option<&'a Run>, Pack)>,
    /// Some file is not on this server, or is not whole. A replica has few of them.
    pub lacks_files: bool,
}

/// A segment that a file of history names for a listener, whether or not they have it now.
pub struct Mention<'a> {
    /// `None` for the checkpoint, which does not record its deliveries.
    pub run: Option<&'a Run>,
    pub segment: SegmentNo,
    pub day: Day,
    pub is_removal: bool,
}

impl Store {
    /// Opens a dataset's checkpoint and runs. Their checksums are not tested, since that would read every page and a
    /// caller needs only a few. It may wait for the disk.
    pub fn past<'a>(&self, feed: &'a Feed, id_type: &IdType) -> Past<'a> {
        let folder = self.data().join(feed_folder(feed.name()));
        let mut past = Past { packs: vec![], lacks_files: false };
        let mut open = |run: Option<&'a Run>, file: &Stored| match read_file(&folder.join(&file.name)) {
            Ok(bytes) if bytes.len() as u64 == file.bytes => match unless_damaged(|| Pack::new(bytes)) {
                Some(pack) => past.packs.push((run, pack)),
                None => past.lacks_files = true,
            },
            _ => past.lacks_files = true,
        };
        if let Some(history) = feed.state.datasets.get(id_type) {
            if let Some(checkpoint) = &history.checkpoint {
                open(None, checkpoint);
            }
            for run in &history.runs {
                open(Some(run), &run.file);
            }
        }
        past
    }
}

impl Draft<'_> {
    /// Whether the feed's history, as it was when the draft began, may have an entry for a listener.
    pub fn may_hold(&self, id_type: &IdType, key: Key) -> bool {
        let open = || self.store.past(self.base(), id_type).packs.into_iter().map(|(_, pack)| pack).collect();
        let packs = Arc::clone(self.past_packs.lock().entry(id_type.clone()).or_insert_with(open));
        unless_damaged(|| packs.iter().any(|pack| pack.get(key).is_some())).unwrap_or(true)
    }
}

impl<'a> Past<'a> {
    /// All that the files say of one listener, in the order of their deliveries.
    pub fn mentions(&self, key: Key) -> Vec<Mention<'a>> {
        let mut found = vec![];
        for (run, mut rest) in self.packs.iter().filter_map(|(run, pack)| Some((*run, pack.get(key)?))) {
            while let Some(head) = rest.head() {
                let (group, later) = rest.split(head);
                let is_removal = head.op == Op::Remove;
                group.for_each_dated(&mut vec![], |segment, day| found.push(Mention { run, segment, day, is_removal }));
                rest = later;
            }
        }
        found
    }
}

impl<'a> Mention<'a> {
    pub fn is_withdrawn(&self) -> bool {
        self.run.is_some_and(|run| run.withdrawn)
    }

    /// Its rank among the mentions of its segment: the listener has the segment from the one that ranks highest. A
    /// removal or a withdrawn run gives no segment, and has no rank.
    pub fn as_source(&self) -> Option<(Day, Option<&'a Order>)> {
        (!self.is_removal && !self.is_withdrawn()).then_some((self.day, self.run.map(|run| &run.order)))
    }
}

/// A pack trusts its bytes, and panics at an offset that makes no sense. Here their checksum has not been tested.
fn unless_damaged<T>(read: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok()
}

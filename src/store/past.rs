//! What a dataset's history says of one listener: which deliveries gave them which segments.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use bytes::Bytes;

use super::disk::{MAP_FROM_BYTES, read_file};
use super::draft::Draft;
use super::engine::Store;
use super::envelope::Stored;
use super::feed::Feed;
use super::history::Run;
use super::pack::Pack;
use super::paths::feed_folder;
use crate::model::{Day, IdType, Key, Op, Order, SegmentNo};
use crate::system;

/// One dataset's files of history, opened.
pub struct Past<'a> {
    packs: Vec<(Option<&'a Run>, Pack)>,
    /// How many segments the feed has. A number at or above this shows damage.
    segment_count: usize,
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
    /// Opens a dataset's checkpoint and runs. It may wait for the disk.
    pub fn past<'a>(&self, feed: &'a Feed, id_type: &IdType) -> Past<'a> {
        let folder = self.data().join(feed_folder(feed.name()));
        let mut past = Past { packs: vec![], segment_count: feed.catalog.ids.count(), lacks_files: false };
        for (run, file) in files(feed, id_type) {
            match open_pack(&folder, file) {
                Some(pack) => past.packs.push((run, pack)),
                None => past.lacks_files = true,
            }
        }
        past
    }

    /// Like [`Past::mentions`], for a caller that looks in many feeds and can do without a file. It reads only the
    /// listener's part of each, and so tests no checksum. It may wait for the disk.
    pub fn glance<'a>(&self, feed: &'a Feed, id_type: &IdType, key: Key) -> Vec<Mention<'a>> {
        let folder = self.data().join(feed_folder(feed.name()));
        let in_file = |(run, file): (Option<&'a Run>, &Stored)| {
            let mapping = system::map(&File::open(folder.join(&file.name)).ok()?).ok()?;
            unless_damaged(|| mentions_in(&Pack::new(Bytes::from_owner(mapping)), run, key))
        };
        files(feed, id_type).filter_map(in_file).flatten().collect()
    }
}

impl Draft<'_> {
    /// Whether the feed's history may have an entry for a listener who has opted out. If a file cannot be read, the
    /// answer is yes.
    pub fn may_hold(&self, id_type: &IdType, key: Key) -> bool {
        // A cleared or scrubbed feed has no such listener, and this draft's runs leave them out.
        if self.is_cleared() || !self.needs_scrub() {
            return false;
        }
        let open = || {
            let past = self.store.past(self.base(), id_type);
            (!past.lacks_files).then(|| past.packs.into_iter().map(|(_, pack)| pack).collect())
        };
        let packs = self.past_packs.lock().entry(id_type.clone()).or_insert_with(open).clone();
        packs.and_then(|packs| unless_damaged(|| packs.iter().any(|pack| pack.get(key).is_some()))).unwrap_or(true)
    }
}

impl<'a> Past<'a> {
    /// All that the files say of one listener, in the order of their deliveries. A file whose bytes make no sense is
    /// passed over, and sets `lacks_files`.
    pub fn mentions(&mut self, key: Key) -> Vec<Mention<'a>> {
        let mut found = vec![];
        for (run, pack) in &self.packs {
            match unless_damaged(|| mentions_in(pack, *run, key)) {
                Some(mentions) if mentions.iter().all(|mention| mention.segment.index() < self.segment_count) => {
                    found.extend(mentions);
                }
                _ => self.lacks_files = true,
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

/// A dataset's checkpoint, and then each run with its file.
fn files<'a>(feed: &'a Feed, id_type: &IdType) -> impl Iterator<Item = (Option<&'a Run>, &'a Stored)> + use<'a> {
    feed.state.datasets.get(id_type).into_iter().flat_map(|history| {
        let runs = history.runs.iter().map(|run| (Some(run), &run.file));
        history.checkpoint.iter().map(|file| (None, file)).chain(runs)
    })
}

/// A file that is large enough to be mapped does not have its checksum tested. That would read every page, and a caller
/// needs only a few.
fn open_pack(folder: &Path, file: &Stored) -> Option<Pack> {
    let path = folder.join(&file.name);
    let bytes = read_file(&path).ok().filter(|bytes| bytes.len() as u64 == file.bytes)?;
    if file.bytes < MAP_FROM_BYTES {
        file.check(&bytes, &path).ok()?;
    }
    unless_damaged(|| Pack::new(bytes))
}

fn mentions_in<'a>(pack: &Pack, run: Option<&'a Run>, key: Key) -> Vec<Mention<'a>> {
    let (mut found, mut rest) = (vec![], pack.get(key).unwrap_or_default());
    while let Some(head) = rest.head() {
        let (group, later) = rest.split(head);
        let is_removal = head.op == Op::Remove;
        group.for_each_dated(&mut vec![], |segment, day| found.push(Mention { run, segment, day, is_removal }));
        rest = later;
    }
    found
}

/// A pack trusts its bytes, and panics at an offset that makes no sense. Here their checksum may not have been tested.
fn unless_damaged<T>(read: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok()
}

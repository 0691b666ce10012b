//! Where things are in a data folder. A published store has its write-once files at the same paths.

use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

pub const MANIFEST: &str = "manifest";
pub(super) const LOG: &str = "log";
pub(super) const FEEDS: &str = "feeds";
pub(super) const LAYERS: &str = "layers";
pub(super) const PAGES: &str = "pages";
pub const OPT_OUTS: &str = "opt-outs";
pub const AUDIT: &str = "audit";
pub(super) const ERASED_ALONE: &str = "erased-alone";
pub const EVENTS: &str = "events";
/// An empty file in a data folder that has no history.
pub(super) const REPLICA_MARK: &str = "replica";

/// The folder of a feed's files, within a data folder. It is named by a hash, which keeps partners' text out of paths.
pub fn feed_folder(feed: &str) -> PathBuf {
    Path::new(FEEDS).join(format!("{:032x}", xxh3_128(feed.as_bytes())))
}

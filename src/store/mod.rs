//! The engine: a data folder of write-once files under one manifest, the log beside it, and what readers hold of both.
//!
//! It takes runs and a policy, and returns what they did. It knows no partner, report or wire format.

mod catalog;
mod copy;
mod dataset;
mod differing;
mod disk;
mod document;
mod draft;
mod engine;
mod envelope;
mod error;
mod events;
mod feed;
mod filter;
mod floors;
mod format1;
mod gather;
mod history;
mod index;
mod live;
mod log;
mod manifest;
mod merge;
mod notes;
mod opening;
mod opt_outs;
mod pack;
mod pack_entry;
mod pack_index;
mod pack_writer;
mod part;
mod past;
mod paths;
mod reserve;
mod sorter;
mod state;
mod taxonomy;
mod upkeep;
mod verify;
mod view;
mod watchers;

pub use catalog::Catalog;
pub use dataset::{Dataset, Found};
pub use disk::Folder;
pub use draft::{Draft, Payload, Policy};
pub use engine::{Store, Tuning};
pub use envelope::{FORMAT, Stored};
pub use error::StoreError;
pub use events::{
    Census, Events, EventsBase, EventsFeed, MAX_FEEDS, MAX_MEMBERSHIPS, Memberships, Refused, Timed, Write,
};
pub use feed::{Extent, Feed};
pub use filter::{Filter, FilterKey};
pub use format1::Format1;
pub use gather::{Gather, Item};
pub use history::{History, Run};
pub use log::{Base, Chunk, Log, LogState, Place, Wrote};
pub use manifest::Manifest;
pub use merge::Effects;
pub use opt_outs::{OptOutTable, OptOuts};
pub use pack::{KeyRange, Pack, Residence};
pub use pack_writer::range_bits;
pub use part::Part;
pub use past::{Mention, Past};
pub use paths::{EVENTS, MANIFEST, OPT_OUTS, feed_folder};
pub use sorter::{Batch, BatchBuilder, Sorter};
pub use state::{Annex, FeedState};
pub use taxonomy::Taxonomy;
pub use upkeep::Folded;
pub use verify::{Verified, verify};
pub use view::{Changes, Layer, View};

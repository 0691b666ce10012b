//! The vocabulary that every other layer uses. It opens no file and no socket.

pub mod blocks;
mod coding;
mod columns;
mod day;
mod delivery;
pub mod email;
mod entry;
mod feed;
mod id;
mod key;
mod restriction;
mod segment;
mod segment_ids;
mod tally;
mod text;

pub use coding::{Bare, Coded, Head, Op, read_varint, write_group, write_varint};
pub use columns::ColumnNames;
pub use day::{Clock, Day, Second};
pub use delivery::{Delivery, DeliveryState, Order, Report};
pub use entry::{Effect, Entry, coalesce, join_alike};
pub use feed::{EVENTS_PREFIX, Environment, Partner, is_events_feed, owner};
pub use id::{Id, IdType, MAX_LISTENER_IDS};
pub use key::{IdError, Key, uuid_digits};
pub use restriction::Restriction;
pub use segment::{MAX_SEGMENT_ID_BYTES, MAX_SEGMENTS, Segment, SegmentNo, dollars, is_segment_id, sort_distinct};
pub use segment_ids::{SegmentIds, TooManySegments};
pub use tally::{Cause, Finding, Kind, Place, SAMPLES, Tally};
pub use text::{decoded, is_missing, is_null, is_text, printable, shell_word};

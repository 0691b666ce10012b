//! The vocabulary that every other layer uses. It does no I/O.

mod day;
mod id;
mod segment;
mod tally;

pub use day::{Clock, Day};
pub use id::{Id, IdError, IdType, Key, is_text, uuid_digits};
pub use segment::{MAX_SEGMENT_ID_BYTES, MAX_SEGMENTS, Segment, SegmentNo, dollars, is_segment_id};
pub use tally::{Cause, Finding, Kind, Place, SAMPLES, Tally};

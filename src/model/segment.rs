//! Segments: their interned numbers, and what a taxonomy says of them.

use serde::{Deserialize, Serialize};

use super::is_text;

pub const MAX_SEGMENT_ID_BYTES: usize = 128;
/// The most distinct segment ids that one feed may have.
pub const MAX_SEGMENTS: usize = 1_000_000;

/// A segment id, interned within one feed. It is below [`MAX_SEGMENTS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentNo(pub u32);

impl SegmentNo {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One record of a taxonomy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub id: String,
    pub name: String,
    /// The price for a thousand impressions, in millionths of a US dollar.
    pub cpm_micros: u64,
    pub active: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub company: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub category: String,
}

/// Whether this may be a segment id: text of 1 to 128 bytes with no space.
pub fn is_segment_id(id: &str) -> bool {
    (1..=MAX_SEGMENT_ID_BYTES).contains(&id.len()) && is_text(id.as_bytes()) && !id.contains(char::is_whitespace)
}

/// Writes a price as `$1.40`, with more decimals only if it has them.
pub fn dollars(micros: u64) -> String {
    let fraction = format!("{:06}", micros % 1_000_000);
    format!("${}.{:0<2}", micros / 1_000_000, fraction.trim_end_matches('0'))
}

//! The pointer: the one published file that changes. It is text, so that an operator can read it.
//!
//! ```text
//! segmentd FORMAT XXH3-128-OF-THE-NEXT-LINE
//! the head, as JSON
//! ```

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::error::Result;
use super::link::Link;
use crate::bucket::Pointer;
use crate::store::{Base, FORMAT, Format1, Manifest, Place, StoreError};

pub const POINTER: &str = "current";

/// What the pointer says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// The manifest is a blank one that stands in for feeds which the loader has yet to publish.
    pub is_placeholder: bool,
    /// The process that may publish here. It is empty in a pointer of format 1.
    pub loader: String,
    /// When that process wrote the pointer, by its own clock.
    pub written_unix_s: i64,
    /// The chunks before this may have been removed.
    pub base: Base,
    /// The log is published at least this far.
    pub end: Place,
}

impl Head {
    /// Format 1 has no chunks, so any that the bucket has are left over from before a return to that format.
    pub fn has_chunks(&self) -> bool {
        !self.loader.is_empty()
    }

    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("a head has only text for keys");
        format!("segmentd {FORMAT} {:032x}\n{json}\n", xxh3_128(json.as_bytes())).into_bytes()
    }

    /// A pointer of format 1 is converted, which reads one more file from the bucket.
    pub fn decode(link: &Link, pointer: &Pointer) -> Result<Head> {
        let damaged = |why: &dyn ToString| link.damaged(POINTER, why.to_string());
        let text = String::from_utf8_lossy(&pointer.bytes);
        let (first_line, json) = text.trim_end().split_once('\n').unwrap_or_default();
        let ["segmentd", format, checksum] = first_line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(damaged(&"it does not start as a pointer does"));
        };
        match format.parse() {
            Ok(found) if found > FORMAT => {
                Err(StoreError::Newer { path: link.source(POINTER), found, known: FORMAT }.into())
            }
            _ if checksum != format!("{:032x}", xxh3_128(json.as_bytes())) => {
                Err(damaged(&"its checksum does not match"))
            }
            Ok(1) => {
                let old: Format1 = serde_json::from_str(json).map_err(|error| damaged(&error))?;
                let base = old.base(|part| link.download(&link.find(part)?))?;
                let end = base.place.clone();
                Ok(Head {
                    manifest: old.manifest(),
                    is_placeholder: false,
                    loader: String::new(),
                    written_unix_s: 0,
                    base,
                    end,
                })
            }
            _ => serde_json::from_str(json).map_err(|error| damaged(&error)),
        }
    }
}

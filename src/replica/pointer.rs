//! The pointer: the one published file that changes. It is text, so that an operator can read it.
//!
//! ```text
//! segmentd FORMAT XXH3-128-OF-THE-NEXT-LINE
//! the manifest, as JSON
//! ```

use xxhash_rust::xxh3::xxh3_128;

use super::{FleetError, Result};
use crate::bucket::{Bucket, Pointer};
use crate::store::{FORMAT, Manifest, StoreError};

pub const PATH: &str = "current";

pub fn encode(manifest: &Manifest) -> Vec<u8> {
    let json = serde_json::to_string(manifest).expect("a manifest has only text for keys");
    format!("segmentd {FORMAT} {:032x}\n{json}\n", xxh3_128(json.as_bytes())).into_bytes()
}

pub fn decode(bucket: &Bucket, pointer: &Pointer) -> Result<Manifest> {
    let path = format!("{bucket}/{PATH}");
    let damaged = |why: &str| FleetError::Damaged { path: path.clone(), why: why.into() };
    let text = String::from_utf8_lossy(&pointer.bytes);
    let (head, json) = text.trim_end().split_once('\n').unwrap_or_default();
    let ["segmentd", format, checksum] = head.split(' ').collect::<Vec<_>>()[..] else {
        return Err(damaged("it does not start as a pointer does"));
    };
    match format.parse() {
        Ok(found) if found > FORMAT => Err(StoreError::Newer { path: path.into(), found }.into()),
        _ if checksum != format!("{:032x}", xxh3_128(json.as_bytes())) => Err(damaged("its checksum does not match")),
        _ => serde_json::from_str(json).map_err(|error| damaged(&error.to_string())),
    }
}

//! A fleet: one loader publishes its store to a bucket, and replicas follow it.

use serde::Serialize;

/// How a loader that publishes, or a replica, stands with what is published.
#[derive(Clone, Debug, Serialize)]
pub struct FleetStatus {
    /// `loader` or `replica`.
    pub role: &'static str,
    pub location: String,
    /// The version that the pointer had when it was last read or written.
    pub published_version: Option<u64>,
    pub served_version: u64,
    /// For how long this server and the pointer have not been known to agree.
    pub lag_s: f64,
    /// Why the last try at publishing or following failed.
    pub error: Option<String>,
}

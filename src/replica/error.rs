//! Why a server is not in step with what is published.

use crate::bucket::BucketError;
use crate::store::StoreError;

pub(super) type Result<T, E = FleetError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the published file {path} is damaged: {why}")]
    Damaged { path: String, why: String },
    #[error("{0}")]
    NotYet(String),
    /// What is published is not this server's to follow or replace. A loader stops for it.
    #[error("{0}")]
    Foreign(String),
}

impl FleetError {
    /// For an error about bytes that came from the bucket, and not from this server's disk.
    pub(super) fn of_published(error: StoreError) -> FleetError {
        match error {
            StoreError::Damaged { path, why } => FleetError::Damaged { path: path.display().to_string(), why },
            other => other.into(),
        }
    }
}

//! A fleet: one loader publishes its store to a bucket, and replicas follow it.
//!
//! The bucket holds the store's write-once files, the log's numbered chunks, and one pointer. Files go up before the
//! pointer that names them, and are removed only well after it has moved on. The log travels apart from the feeds, so
//! an opt-out waits for no table.

mod audit;
mod catch_up;
mod chunks;
mod claim;
mod confirmation;
mod error;
mod follow;
mod head;
mod join;
mod link;
mod publish;
mod salvage;
mod send_feeds;
mod standing;
mod transfer;
mod upload;

pub use confirmation::Confirmation;
pub use error::FleetError;
pub use follow::Follower;
pub use publish::Publisher;
pub use standing::FleetStatus;

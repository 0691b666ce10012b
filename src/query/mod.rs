//! Answers questions from a view. It is synchronous, and knows nothing of gRPC.

pub mod binding;
pub mod campaigns;
mod directory;
pub mod erasure;
mod explain;
pub mod expression;
mod lookup;
pub mod reach;
mod served;
pub mod sizes;
mod supply;
mod witnesses;

pub use directory::{Account, Directory, Holdings};
pub use explain::{Explained, Hidden};
pub use lookup::{Membership, Scratch};
pub use served::{ServedFeed, serves_id};

//! Answers questions from a view. It is synchronous, and knows nothing of gRPC.

pub mod binding;
pub mod campaigns;
mod dictionary;
mod directory;
pub mod erasure;
pub mod expression;
mod lookup;
pub mod reach;
mod served;
mod sieve;
pub mod sizes;
mod supply;
mod witnesses;

pub use dictionary::Dictionary;
pub use directory::{Account, Directory, Holdings};
pub use lookup::{Listener, Lookups};
pub use served::{ServedFeed, serves_id};

//! One running server's shared state, as gRPC and HTTP see it: what it serves now, and where its data comes from.

mod accounts;
mod changes;
mod role;
mod running;
mod serving;

pub use accounts::Accounts;
pub use role::Role;
pub use running::{Node, Phase};
pub use serving::{Serving, Setup};

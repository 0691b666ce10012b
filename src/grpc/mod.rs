//! The gRPC door and its clients. Connections are served straight on h2, which is also where lookups are answered.
//! tonic has the other services and the clients, and is known nowhere else.

mod admin;
mod answers;
mod audiences;
pub mod caller;
mod calls;
mod campaigns;
pub mod client;
mod connection;
mod convert;
mod generated;
mod head;
mod incoming;
mod messages;
pub mod proto;
mod reply;
mod requests;
mod room;
mod server;
mod socket;
mod stream;
mod wire;
mod writes;

pub use admin::MAX_ERASE_IDS;
pub use calls::Services;
pub use connection::serve as serve_connection;
pub use head::MAX_ADMIN_REQUEST_BYTES;
pub use server::serve;

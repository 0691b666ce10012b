//! The port that ad servers call, and its clients. gRPC is served straight on h2, which is also where lookups are
//! answered. JSON and OpenRTB, which may also come over HTTP/1.1, are turned into the same calls.
//! tonic has the other services and the clients, and is known nowhere else.

mod accepted;
mod admin;
mod answers;
mod audiences;
mod audit;
mod calls;
mod campaigns;
pub mod client;
mod connection;
mod convert;
mod erases;
mod explain;
mod generated;
mod head;
mod http1;
mod incoming;
pub mod json;
pub mod load_client;
mod messages;
mod openrtb;
pub mod proto;
mod protocol;
mod reply;
mod requests;
mod room;
mod server;
mod socket;
mod stream;
mod wire;
mod writes;

pub use accepted::serve as serve_connection;
pub use calls::Services;
pub use erases::{MAX_ERASE_IDS, MAX_UNERASE_IDS};
pub use head::MAX_ADMIN_REQUEST_BYTES;
pub use server::serve;

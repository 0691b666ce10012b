//! The gRPC edge: services, wire encoding and clients. It is the only home of tonic.

mod admin;
mod answers;
mod audiences;
pub mod caller;
mod campaigns;
pub mod client;
mod codec;
mod convert;
mod incoming;
mod matches;
mod outbox;
pub mod proto;
mod room;
mod router;
mod server;
mod stream;
mod wire;

pub use admin::MAX_ERASE_IDS;
pub use server::{MAX_ADMIN_REQUEST_BYTES, serve};

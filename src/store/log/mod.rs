//! The log holds the changes that no inbox has: opt-outs and their lifting, writes to events feeds, and the audit. It is
//! a base, which names tables, and the chunks since.
//!
//! It shares nothing with the feeds but the counter of versions, so a change in it never waits for a feed's table.

mod chunk;
mod erases;
mod events;
mod file;
mod snapshot;
mod state;
mod tail;
mod writer;

pub use chunk::{Base, Chunk, Place};
pub use events::Wrote;
pub(super) use file::Contents;
pub use state::LogState;
pub use writer::Log;

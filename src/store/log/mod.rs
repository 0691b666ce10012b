//! The log holds the changes that no inbox has: the opt-outs. It is a base, which names tables, and the chunks since.
//!
//! It shares nothing with the feeds but the counter of versions, so a change in it never waits for a feed's table.

mod chunk;
mod file;
mod state;
mod writer;

pub use chunk::{Base, Chunk, Place};
pub(super) use file::Contents;
pub use state::LogState;
pub use writer::Log;

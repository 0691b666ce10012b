//! What segmentd asks of the machine: cores, mappings, and hints to the processor and the kernel.

mod hints;
mod parallel;

pub use hints::{lower_priority, map, prefetch, start_writeback, vectorized};
pub use parallel::{cores, in_order};

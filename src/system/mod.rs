//! What segmentd asks of the machine: cores, mappings, syncs, and hints to the processor and the kernel.

mod hints;
mod lines;
mod parallel;
mod residence;
mod steps;
mod vector;
mod words;

pub use hints::{
    HUGE_PAGE_BYTES, WarmPage, allow_huge_pages, lower_priority, map, prefetch, start_writeback, vectorized,
    wake_promptly,
};
pub use lines::Lines;
pub use parallel::{cores, in_background, in_order};
pub use residence::{lock_in_memory, read_ahead, read_singly, resident_bytes};
#[cfg(target_os = "linux")]
pub use steps::sync_all;
pub use steps::{Step, observe_steps, step, sync};
pub use vector::count_below;
pub use words::Words;

//! What segmentd asks of the machine: cores, mappings, and hints to the processor and the kernel.

mod hints;
mod parallel;

pub use hints::{
    HUGE_PAGE_BYTES, allow_huge_pages, lower_priority, map, prefetch, start_writeback, vectorized, wake_promptly,
    warm_huge_page,
};
pub use parallel::{cores, in_order};

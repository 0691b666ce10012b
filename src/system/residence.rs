//! Keeps mapped files in memory, and tells how much of one is there. All but `read_ahead` take a whole mapping.
#![allow(unsafe_code)]

use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How many pages are asked about at once.
const PAGES_ASKED: usize = 1 << 14;

/// Stops the kernel from dropping a mapping's pages, for as long as it is mapped. It returns whether that is allowed.
pub fn lock_in_memory(mapping: &[u8]) -> bool {
    static RAISE_LIMIT: Once = Once::new();
    RAISE_LIMIT.call_once(|| {
        let limit = getrlimit(Resource::Memlock);
        let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
    });
    // SAFETY: The range is mapped, and locking it changes none of its bytes.
    unsafe { libc::mlock(mapping.as_ptr().cast(), mapping.len()) == 0 }
}

/// Has the kernel read a dropped page back alone, without the megabytes around it. Huge pages that are in memory stay
/// as they are.
pub fn read_singly(mapping: &[u8]) {
    // SAFETY: The range is mapped, and this advice changes none of its bytes.
    let advise = |advice| unsafe { libc::madvise(mapping.as_ptr().cast_mut().cast(), mapping.len(), advice) };
    #[cfg(target_os = "linux")]
    advise(libc::MADV_NOHUGEPAGE);
    advise(libc::MADV_RANDOM);
}

/// Starts reading a part of a mapping from the disk, in one request.
#[cold]
pub fn read_ahead(part: &[u8]) {
    let before = part.as_ptr().addr() % rustix::param::page_size();
    let start = part.as_ptr().wrapping_sub(before).cast_mut().cast();
    // SAFETY: A mapping is made of whole pages, so the range is mapped. This advice changes none of its bytes.
    unsafe { libc::madvise(start, before + part.len(), libc::MADV_WILLNEED) };
}

/// How much of a mapping can be read without waiting for the disk.
pub fn resident_bytes(mapping: &[u8]) -> u64 {
    let (page_bytes, mut flags, mut pages) = (rustix::param::page_size(), vec![0_u8; PAGES_ASKED], 0);
    for part in mapping.chunks(PAGES_ASKED * page_bytes) {
        // SAFETY: The range is mapped, and `flags` has a byte for each of its pages.
        if unsafe { libc::mincore(part.as_ptr().cast_mut().cast(), part.len(), flags.as_mut_ptr().cast()) } == 0 {
            pages += flags[..part.len().div_ceil(page_bytes)].iter().map(|flag| usize::from(flag & 1)).sum::<usize>();
        }
    }
    mapping.len().min(pages * page_bytes) as u64
}

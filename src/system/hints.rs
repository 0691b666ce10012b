//! Mapping, and hints to the processor and the kernel, several of which need `unsafe`. Everything here but `map`
//! changes only the speed: the program gives the same results without it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::time::Duration;

use memmap2::Mmap;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Maps a write-once file.
pub fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: Stored files are never changed once written, and the data folder's lock keeps other writers out.
    let mapping = unsafe { Mmap::map(file) }?;
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping)
}

/// Starts to bring `items[at]` into the cache. `at` may be out of bounds.
#[inline(always)]
pub fn prefetch<T>(items: &[T], at: usize) {
    let address = items.as_ptr().wrapping_add(at);
    // SAFETY: A prefetch never faults and changes no memory, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: As above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Runs `work` with wider vectors and bit instructions where the processor has them. Only what is inlined into `work`
/// gains, and it is the same code either way.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt") {
            // SAFETY: The processor has every feature that `wide` is compiled for.
            return unsafe { wide(work) };
        }
    }
    work()
}

/// Has the disk start on what was just written, so that the sync at the commit has little left to wait for.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn start_writeback(file: &File, offset: u64, len: usize) {
    // SAFETY: The descriptor is open, and no memory is passed. Any error comes back from the later sync.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::sync_file_range(
            std::os::fd::AsRawFd::as_raw_fd(file),
            offset as _,
            len as _,
            libc::SYNC_FILE_RANGE_WRITE,
        );
    }
}

/// A huge page that has been touched. Once it is dropped, this core's next write of a huge page is given that page.
///
/// A virtual machine's host may supply memory only on first touch, which takes milliseconds for a huge page. Here the
/// kernel lets a lookup in meanwhile, and several cores can wait at once; inside a write, neither is so.
pub struct WarmPage(#[expect(dead_code)] Option<memmap2::MmapMut>);

impl WarmPage {
    pub fn touch() -> WarmPage {
        #[cfg(target_os = "linux")]
        if let Ok(mut page) = memmap2::MmapMut::map_anon(HUGE_PAGE_BYTES)
            && page.advise(memmap2::Advice::HugePage).is_ok()
        {
            page[0] = 1;
            return WarmPage(Some(page));
        }
        WarmPage(None)
    }
}

/// Turns huge pages on again, since tables need them. The allocator is built to take none, as they would mostly lie
/// empty, and it turns them off for the whole process.
pub fn allow_huge_pages() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Makes this thread, and those that it starts, give way to the serving threads. They still get a small share of
/// a saturated machine, so data never stops arriving.
pub fn lower_priority() {
    ask_for_slice(Duration::ZERO);
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
}

/// Lets this thread interrupt a loader when it wakes. From Linux 6.12, the shorter time slice decides that.
pub fn wake_promptly() {
    ask_for_slice(Duration::from_micros(200));
}

/// Asks the scheduler to give this thread time slices of this length. Zero asks for the default.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn ask_for_slice(slice: Duration) {
    #[cfg(target_os = "linux")]
    if let Ok(sched_nice) = rustix::process::getpriority_process(Some(rustix::thread::gettid())) {
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: 0,
            sched_flags: libc::SCHED_FLAG_KEEP_POLICY as u64,
            sched_nice,
            sched_priority: 0,
            sched_runtime: slice.as_nanos() as u64,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: The kernel only reads the attributes, which are as large as they say.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}

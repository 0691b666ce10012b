//! Zeroed words in huge pages, for many small arrays that are all read at random.
//!
//! In small pages, nearly every read of such arrays would first miss on its address's translation, which costs several
//! times the read. So they are cut from shared huge pages, each of which is freed with its last array.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use super::hints::HUGE_PAGE_BYTES;

static OPEN: Mutex<OpenPage> = Mutex::new(OpenPage { mapping: Weak::new(), taken_bytes: 0 });

/// The huge page that arrays are being cut from.
struct OpenPage {
    mapping: Weak<MmapRaw>,
    taken_bytes: usize,
}

#[derive(Clone)]
pub struct Words {
    mapping: Arc<MmapRaw>,
    start: usize,
    count: usize,
}

impl Words {
    pub fn zeroed(count: usize) -> io::Result<Words> {
        let bytes = count * size_of::<u64>();
        let mut open = OPEN.lock();
        let (mapping, start) = match open.mapping.upgrade() {
            Some(mapping) if open.taken_bytes + bytes <= mapping.len() => (mapping, open.taken_bytes),
            _ => {
                let mapping = MmapMut::map_anon(bytes.max(1).next_multiple_of(HUGE_PAGE_BYTES))?;
                #[cfg(target_os = "linux")]
                let _ = mapping.advise(memmap2::Advice::HugePage);
                (Arc::new(mapping.into()), 0)
            }
        };
        // A small array cut from the end of a large one's mapping would keep all of that alive.
        if mapping.len() == HUGE_PAGE_BYTES {
            *open = OpenPage { mapping: Arc::downgrade(&mapping), taken_bytes: start + bytes };
        }
        Ok(Words { mapping, start, count })
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: The range is aligned and within the mapping, which this keeps alive. It is used only as atomics.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.start).cast(), self.count) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_large_array_is_freed_whatever_comes_after_it() {
        let (large, _small) = (Words::zeroed(300_000).unwrap(), Words::zeroed(7).unwrap());
        assert_eq!(Arc::strong_count(&large.mapping), 1);
    }

    #[test]
    fn arrays_of_any_size_start_as_zeros_and_do_not_overlap() {
        let arrays = [1, 200_000, 100_000, 0, 300_000, 7].map(|count| (count, Words::zeroed(count).unwrap()));
        for (count, words) in &arrays {
            assert_eq!(words.iter().filter(|word| word.swap(1, Relaxed) == 0).count(), *count);
        }
    }
}

//! Disk space that is kept back in a file, so that opt-outs and `drop` can be written when the disk is full.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::error::Result;
use crate::system::{Step, step};

const FILE_NAME: &str = "reserve";
/// On a small disk, at most one part in this many is kept back.
const DISK_PARTS: u64 = 16;
const SMALLEST_BYTES: u64 = 4 << 10;
/// The wait before each try with the freed space. A load that is under way may take that space first, but it then fails
/// and frees all that it wrote.
const WAITS_MS: [u64; 3] = [0, 20, 200];

pub(super) struct Reserve {
    path: PathBuf,
    wanted_bytes: u64,
    /// How many callers are using the space now. The lock is not held while they work, since they hold locks of their
    /// own.
    borrowers: Mutex<usize>,
}

impl Reserve {
    pub fn new(data: &Path, most_bytes: u64) -> Reserve {
        let disk_bytes = rustix::fs::statvfs(data).map_or(u64::MAX, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
        let wanted_bytes = most_bytes.min(disk_bytes / DISK_PARTS);
        Reserve { path: data.join(FILE_NAME), wanted_bytes, borrowers: Mutex::default() }
    }

    /// Does `work`, and if the disk is full does it again with the space that was kept back.
    pub fn backing<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let is_full = |outcome: &Result<T>| outcome.as_ref().is_err_and(|error| error.is_disk_full());
        let mut outcome = work();
        if !is_full(&outcome) {
            return outcome;
        }
        *self.borrowers.lock() += 1;
        if self.open().and_then(|file| file.set_len(0)).is_ok() {
            for wait_ms in WAITS_MS {
                std::thread::sleep(Duration::from_millis(wait_ms));
                outcome = work();
                if !is_full(&outcome) {
                    break;
                }
            }
        }
        *self.borrowers.lock() -= 1;
        self.fill();
        outcome
    }

    /// Takes as much of what is missing as the disk has, unless the space is in use.
    pub fn fill(&self) {
        let borrowers = self.borrowers.lock();
        if *borrowers > 0 {
            return;
        }
        let mut held_bytes = self.path.metadata().map_or(0, |file| file.len());
        let mut more_bytes = self.wanted_bytes.saturating_sub(held_bytes);
        while more_bytes >= SMALLEST_BYTES {
            if self.grow(held_bytes, more_bytes).is_ok() {
                held_bytes += more_bytes;
            }
            more_bytes = (more_bytes / 2).min(self.wanted_bytes - held_bytes);
        }
    }

    fn grow(&self, held_bytes: u64, more_bytes: u64) -> io::Result<()> {
        step(Step::Grow(more_bytes), &self.path)?;
        let mut file = self.open()?;
        let grown = match rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), held_bytes, more_bytes) {
            Err(rustix::io::Errno::OPNOTSUPP) => {
                io::copy(&mut io::Read::take(io::repeat(0), more_bytes), &mut file).map(drop)
            }
            other => Ok(other?),
        };
        grown.or_else(|error| file.set_len(held_bytes).and(Err(error)))
    }

    fn open(&self) -> io::Result<File> {
        step(Step::Change, &self.path)?;
        File::options().append(true).create(true).open(&self.path)
    }
}

//! Generated inputs, kept between runs, and their delivery to an inbox.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use segmentd::model::Day;
use walkdir::WalkDir;

/// The day that kept files are dated. [`deliver`] renames them to another.
pub const KEPT_DAY: Day = Day(20_000);

/// The time at which kept files are fresh.
pub fn now() -> String {
    format!("{KEPT_DAY}T23:00:00Z")
}

/// Returns the cache's folder of this name, which `fill` writes if it is not there.
pub fn kept(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache.join(name);
    if !folder.exists() {
        eprintln!("Generating {}", folder.display());
        let partial = tempfile::tempdir_in(cache)?;
        fill(partial.path())?;
        fs::rename(partial.keep(), &folder)?;
        // Writing back must not go on during a measurement.
        rustix::fs::syncfs(File::open(&folder)?)?;
    }
    Ok(folder)
}

/// Links a kept folder's files into an inbox, dated `day`, and reads them into the page cache.
pub fn deliver(kept: &Path, inbox: &Path, day: Day) -> Result<()> {
    for entry in WalkDir::new(kept) {
        let entry = entry?;
        let relative = entry.path().strip_prefix(kept)?.to_string_lossy();
        let path = inbox.join(relative.replace(&KEPT_DAY.compact(), &day.compact()));
        if entry.file_type().is_dir() {
            fs::create_dir_all(path)?;
        } else {
            fs::hard_link(entry.path(), &path)?;
            warm(&path)?;
        }
    }
    Ok(())
}

/// Reads a file into the page cache, so that the disk's read speed is not what is measured.
pub fn warm(path: &Path) -> Result<()> {
    io::copy(&mut File::open(path)?, &mut io::sink())?;
    Ok(())
}

//! The steps at which a disk or a bucket can fail. Tests watch them, to fail any one, or to cut the power there.

use std::fs::File;
use std::io;
use std::panic::Location;
use std::path::Path;
use std::sync::OnceLock;

/// What is about to be done to a path.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// A name is made, replaced or removed, or bytes are overwritten.
    Change,
    /// A file grows by this many bytes.
    Grow(u64),
    /// A file or a folder is synced, by the code at this place.
    Sync(&'static Location<'static>),
    /// The whole file system is synced, by the code at this place.
    SyncAll(&'static Location<'static>),
    /// A bucket is called.
    Call,
    /// A bucket has done what it was asked, and its answer is on the way.
    Answer,
}

type Observer = fn(Step, &Path) -> io::Result<()>;

static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Has `observer` told of every later step of this process. An error that it returns fails the step.
pub fn observe_steps(observer: Observer) {
    OBSERVER.get_or_init(|| observer);
}

/// Announces a step, which must not be taken if this fails. The fail point is compiled only for tests.
pub fn step(step: Step, path: &Path) -> io::Result<()> {
    fail::fail_point!("disk", !matches!(step, Step::Call | Step::Answer), |how| match how.as_deref() {
        Some("crash") => std::process::exit(86),
        _ => Err(io::ErrorKind::StorageFull.into()),
    });
    OBSERVER.get().map_or(Ok(()), |observer| observer(step, path))
}

/// Makes a file's content, or a folder's names, durable.
#[track_caller]
pub fn sync(path: &Path) -> io::Result<()> {
    step(Step::Sync(Location::caller()), path)?;
    File::open(path)?.sync_all()
}

/// Makes everything on a path's file system durable.
#[cfg(target_os = "linux")]
#[track_caller]
pub fn sync_all(path: &Path) -> io::Result<()> {
    step(Step::SyncAll(Location::caller()), path)?;
    Ok(rustix::fs::syncfs(File::open(path)?)?)
}

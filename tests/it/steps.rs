//! Lets a test watch, and fail, the disk and bucket steps that this process takes under one folder.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use segmentd::system::{Step, observe_steps};
use tempfile::TempDir;

type Observer = Arc<dyn Fn(Step, &Path) -> io::Result<()> + Send + Sync>;

static OBSERVERS: RwLock<Vec<(PathBuf, Observer)>> = RwLock::new(vec![]);

/// The folder is watched until this is dropped.
pub struct Watch(PathBuf);

pub fn watch(folder: &Path, observer: impl Fn(Step, &Path) -> io::Result<()> + Send + Sync + 'static) -> Watch {
    observe_steps(|step, path| {
        let observer = OBSERVERS.read().unwrap().iter().find(|(folder, _)| path.starts_with(folder)).cloned();
        observer.map_or(Ok(()), |(_, observer)| observer(step, path))
    });
    OBSERVERS.write().unwrap().push((folder.to_owned(), Arc::new(observer)));
    Watch(folder.to_owned())
}

/// A scratch folder in memory, if the system has that, for tests that sync thousands of times.
pub fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

impl Drop for Watch {
    fn drop(&mut self) {
        OBSERVERS.write().unwrap().retain(|(folder, _)| *folder != self.0);
    }
}

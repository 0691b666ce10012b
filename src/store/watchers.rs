//! Callbacks that are told when something has changed. No lock of the store is held while they run.

use parking_lot::RwLock;

#[derive(Default)]
pub(super) struct Watchers(RwLock<Vec<Box<dyn Fn() + Send + Sync>>>);

impl Watchers {
    pub fn add(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.0.write().push(Box::new(watcher));
    }

    pub fn tell(&self) {
        self.0.read().iter().for_each(|watcher| watcher());
    }
}

//! Callbacks that are told when something has changed. They run on the thread that made the change, which may still
//! hold a lock: see `Store::watch` and `Log::watch` for what they must not call.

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

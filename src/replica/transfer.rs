//! Moves several files at once.

use parking_lot::Mutex;

use super::error::Result;

/// Most files are small, and wait on the network's latency.
const AT_ONCE: usize = 4;

/// Does `work` for each item, on threads that give way to lookups. It stops at the first failure.
pub(super) fn transfer<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let threads = items.len().min(AT_ONCE);
    let queue = Mutex::new(items);
    let worker = || {
        crate::system::lower_priority();
        // The braces let go of the lock before the work begins.
        while let Some(item) = { queue.lock().pop() } {
            if let Err(error) = work(item) {
                queue.lock().clear();
                return Err(error);
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

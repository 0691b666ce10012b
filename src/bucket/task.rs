//! Runs the AWS SDK's futures for callers that are plain threads.

use std::io;
use std::sync::LazyLock;

use crossbeam_channel::Receiver;
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

/// A future that is running. Dropping it cancels the future.
pub struct Task<T> {
    result: Receiver<T>,
    running: AbortHandle,
}

/// Runs a future to its end. Unlike `block_on`, this may be called from a thread of another runtime.
pub fn run<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    Task::start(future)?.wait()
}

impl<T: Send + 'static> Task<T> {
    pub fn start(future: impl Future<Output = T> + Send + 'static) -> io::Result<Task<T>> {
        let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(format!("no threads for S3: {error}")))?;
        let (sender, result) = crossbeam_channel::bounded(1);
        // The SDK's futures are tens of kilobytes, and would be copied through every frame of `spawn`.
        let future = Box::pin(future);
        let running = runtime.spawn(async move { sender.send(future.await).is_ok() }).abort_handle();
        Ok(Task { result, running })
    }

    pub fn wait(self) -> io::Result<T> {
        self.result.recv().map_err(|_| io::Error::other("the S3 client panicked"))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.running.abort();
    }
}

/// Transfers have their own runtime so that they never delay a lookup. It starts on first use and is never dropped,
/// because dropping a runtime inside another panics.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
    Builder::new_multi_thread().worker_threads(threads).thread_name("s3").enable_all().build()
});

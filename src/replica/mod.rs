//! A fleet: one loader publishes its store to a bucket, and replicas follow it.
//!
//! The bucket holds the store's write-once files at the paths that they have in a data folder, and one pointer with
//! the manifest. Files go up before the pointer that names them, and are removed only well after it has moved on.

mod fetch;
mod follow;
mod pointer;
mod publish;

use std::time::Instant;

use parking_lot::Mutex;

use crate::bucket::{Bucket, BucketError};
use crate::store::StoreError;
pub use follow::Follower;
pub use publish::Publisher;

/// How many files are sent or fetched at once. Most are small, and wait on the network's latency.
const TRANSFERS_AT_ONCE: usize = 4;

/// How a loader that publishes, or a replica, stands with what is published.
#[derive(Clone, Debug)]
pub struct FleetStatus {
    /// `loader` or `replica`.
    pub role: &'static str,
    pub location: String,
    /// The version that the pointer had when it was last read or written.
    pub published_version: Option<u64>,
    /// For how long this server and the pointer have not been known to agree.
    pub lag_s: f64,
    /// Why the last try at publishing or following failed.
    pub error: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the published file {path} is damaged: {why}")]
    Damaged { path: String, why: String },
    #[error("{0}")]
    NotYet(String),
    /// What is published is not this server's to follow or replace. A loader stops for it.
    #[error("{0}")]
    Foreign(String),
}

type Result<T, E = FleetError> = std::result::Result<T, E>;

/// What [`FleetStatus`] is made from. It has its own lock, so that status never waits for a transfer.
struct Standing {
    role: &'static str,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    published_version: Option<u64>,
    behind_since: Option<Instant>,
    error: Option<String>,
}

impl Standing {
    fn new(role: &'static str) -> Standing {
        Standing { role, known: Mutex::new(Known { behind_since: Some(Instant::now()), ..Known::default() }) }
    }

    fn fall_behind(&self) {
        self.known.lock().behind_since.get_or_insert_with(Instant::now);
    }

    /// Notes how a try ended. A failure is logged when it begins, and not at every try.
    fn note(&self, outcome: Result<()>) -> Result<()> {
        let error = outcome.as_ref().err().map(ToString::to_string);
        match (std::mem::replace(&mut self.known.lock().error, error.clone()), &error) {
            (before, Some(error)) if before.as_ref() != Some(error) => {
                tracing::error!(error, "not in step with what is published");
            }
            (Some(_), None) => tracing::info!("in step with what is published again"),
            _ => {}
        }
        outcome.inspect_err(|_| self.fall_behind())
    }

    fn status(&self, bucket: &Bucket) -> FleetStatus {
        let known = self.known.lock();
        FleetStatus {
            role: self.role,
            location: bucket.to_string(),
            published_version: known.published_version,
            lag_s: known.behind_since.map_or(0.0, |since| since.elapsed().as_secs_f64()),
            error: known.error.clone(),
        }
    }
}

/// Moves each item, several at once, on threads that give way to lookups. It stops at the first failure.
fn transfer<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let (threads, queue) = (items.len().min(TRANSFERS_AT_ONCE), Mutex::new(items));
    let worker = || {
        crate::system::lower_priority();
        std::iter::from_fn(|| queue.lock().pop()).try_for_each(&work).inspect_err(|_| queue.lock().clear())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

//! How a server stands with what is published. It has its own locks, so that status never waits for a transfer.

use std::time::Instant;

use parking_lot::Mutex;

use super::error::Result;

#[derive(Clone, Debug)]
pub struct FleetStatus {
    /// `loader` or `replica`.
    pub role: &'static str,
    pub location: String,
    /// The highest version up to which everything is known to be published.
    pub published_version: Option<u64>,
    /// For how long this server and what is published have not been known to agree.
    pub lag_s: f64,
    /// When the opt-outs were last known to be all that are published.
    pub confirmed_unix_s: Option<i64>,
    pub max_lag_s: Option<u64>,
    /// On a replica: when the loader last wrote the pointer, if it is a loader that says.
    pub loader_seen_unix_s: Option<i64>,
    /// Why the last tries at publishing or following failed.
    pub errors: Vec<String>,
}

/// One of the two things that travel: the log, or the feeds.
pub(super) struct Lane(Mutex<Known>);

struct Known {
    behind_since: Option<Instant>,
    error: Option<String>,
}

impl Lane {
    pub fn fall_behind(&self) {
        self.0.lock().behind_since.get_or_insert_with(Instant::now);
    }

    /// Notes that all that came before `started` has travelled. The lane is still behind, as of then, unless
    /// `is_level`. That is asked under the lock, so a change which it misses calls `fall_behind` afterwards.
    pub fn catch_up(&self, started: Instant, is_level: impl FnOnce() -> bool) {
        let mut known = self.0.lock();
        known.behind_since = (!is_level()).then_some(started);
    }

    /// Notes how a try ended. A failure is logged when it begins, and not at every try.
    pub fn note<T>(&self, outcome: Result<T>) -> Result<T> {
        let error = outcome.as_ref().err().map(ToString::to_string);
        match (std::mem::replace(&mut self.0.lock().error, error.clone()), &error) {
            (before, Some(error)) if before.as_ref() != Some(error) => {
                tracing::error!(error, "not in step with what is published");
            }
            (Some(_), None) => tracing::info!("in step with what is published again"),
            _ => {}
        }
        outcome.inspect_err(|_| self.fall_behind())
    }

    pub fn lag_s(&self) -> f64 {
        self.0.lock().behind_since.map_or(0.0, |since| since.elapsed().as_secs_f64())
    }

    pub fn error(&self) -> Option<String> {
        self.0.lock().error.clone()
    }
}

impl Default for Lane {
    fn default() -> Lane {
        Lane(Mutex::new(Known { behind_since: Some(Instant::now()), error: None }))
    }
}

//! When a server last knew that it had every published opt-out, and so whether it may still answer.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use crate::store::{Extent, Store};

const NEVER: i64 = i64::MIN;
/// The time on the disk is renewed at least this often.
const NOTE_EVERY_S: u64 = 60;

pub struct Confirmation {
    unix_s: AtomicI64,
    /// `None` if any time will do.
    max_lag_s: Option<u64>,
}

impl Confirmation {
    /// For a server that is in no fleet, and so has every opt-out that there is.
    pub fn needless() -> Confirmation {
        Confirmation { unix_s: AtomicI64::new(0), max_lag_s: None }
    }

    /// Whether the last confirmation is within `--max-lag`. A clock that has gone back counts as one that has gone on,
    /// so that it cannot put the limit off.
    #[inline]
    pub fn holds(&self, now_unix_s: i64) -> bool {
        let unix_s = self.unix_s.load(Ordering::Relaxed);
        unix_s != NEVER && self.max_lag_s.is_none_or(|max_lag_s| now_unix_s.abs_diff(unix_s) <= max_lag_s)
    }

    pub(super) fn new(store: &Store, max_lag: Option<Duration>) -> Confirmation {
        // A store that has been in no fleet had every opt-out on the day of its last scan.
        let was_alone = store.location().is_none() && Extent::of(store.data()) == Extent::Whole && !store.is_blank();
        let when_alone = was_alone.then(|| store.view().manifest.fold_day.start_unix_s());
        let unix_s = store.log().confirmed_unix_s().or(when_alone).unwrap_or(NEVER);
        Confirmation { unix_s: AtomicI64::new(unix_s), max_lag_s: max_lag.map(|lag| lag.as_secs_f64().ceil() as u64) }
    }

    pub(super) fn unix_s(&self) -> Option<i64> {
        Some(self.unix_s.load(Ordering::Relaxed)).filter(|unix_s| *unix_s != NEVER)
    }

    pub(super) fn max_lag_s(&self) -> Option<u64> {
        self.max_lag_s
    }

    /// `wanted`, or less if so long a wait between confirmations would come near the limit.
    pub(super) fn interval(&self, wanted: Duration) -> Duration {
        self.max_lag_s.map_or(wanted, |max_lag_s| wanted.min(Duration::from_secs(max_lag_s) / 4))
    }

    /// Notes that the store has every opt-out that was published at `unix_s`.
    pub(super) fn renew(&self, store: &Store, unix_s: i64) {
        self.unix_s.store(unix_s, Ordering::Relaxed);
        let every_s = self.interval(Duration::from_secs(NOTE_EVERY_S)).as_secs().max(1);
        if store.log().confirmed_unix_s().is_none_or(|noted| noted.abs_diff(unix_s) >= every_s)
            && let Err(error) = store.log().note_confirmed(unix_s)
        {
            tracing::debug!(%error, "the next start will go by an earlier confirmation");
        }
    }
}

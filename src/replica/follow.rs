//! A replica's side: polls the pointer, and keeps a store in step with it.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{FleetError, FleetStatus, Result, Standing, fetch, pointer};
use crate::bucket::Bucket;
use crate::store::{Extent, Manifest, Store};

/// After finding a damaged file or refusing a version, a replica rests this many times as long as the try took, so that a whole fleet does
/// not download a large table in a loop.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct Follower {
    store: Arc<Store>,
    bucket: Bucket,
    interval: Duration,
    /// Held through a poll.
    polling: Mutex<()>,
    standing: Standing,
}

impl Follower {
    pub fn new(store: Arc<Store>, bucket: Bucket, interval: Duration) -> Follower {
        Follower { store, bucket, interval, polling: Mutex::default(), standing: Standing::new("replica") }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn status(&self) -> FleetStatus {
        self.standing.status(&self.bucket)
    }

    /// Swaps to what is published, if that is new.
    pub fn poll(&self) -> Result<()> {
        let _polling = self.polling.lock();
        self.standing.note(self.catch_up())
    }

    /// Polls for ever. `polled` is called after each poll.
    pub fn keep_polling(&self, polled: impl Fn()) -> ! {
        loop {
            let started = Instant::now();
            let rest = match self.poll() {
                Err(FleetError::Damaged { .. } | FleetError::Foreign(_)) => {
                    LONGEST_REST.min(started.elapsed() * REST_FACTOR)
                }
                _ => Duration::ZERO,
            };
            polled();
            std::thread::sleep(self.interval.max(rest));
        }
    }

    fn catch_up(&self) -> Result<()> {
        let bucket = &self.bucket;
        let nothing = || FleetError::NotYet(format!("nothing is published at {bucket}"));
        let published = pointer::decode(bucket, &bucket.pointer(pointer::PATH)?.ok_or_else(nothing)?)?;
        let version = published.version;
        self.standing.known.lock().published_version = Some(version);
        let view = self.store.view();
        if published != view.manifest || view.damage().is_some() {
            self.check_version(&view.manifest, &published)?;
            if !published.scanned {
                return Err(FleetError::NotYet(format!("the loader of {bucket} has not ended its first scan")));
            }
            drop(view);
            self.standing.fall_behind();
            fetch::copy(bucket, &self.store, published, Extent::Served)?;
            tracing::info!(version, "serving what is published");
        }
        self.standing.known.lock().behind_since = None;
        Ok(())
    }

    /// A version never goes back, and stands for one content.
    fn check_version(&self, own: &Manifest, published: &Manifest) -> Result<()> {
        let (bucket, version) = (&self.bucket, published.version);
        let is_same = (&published.feeds, &published.layers) == (&own.feeds, &own.layers);
        let why = match version.cmp(&own.version) {
            _ if published.store_id != own.store_id => return Ok(()),
            Ordering::Less => format!("{bucket} has gone back to version {version}; {} stays", own.version),
            Ordering::Equal if !is_same => format!("{bucket} has another version {version} than this one, which stays"),
            _ => return Ok(()),
        };
        Err(FleetError::Foreign(why))
    }
}

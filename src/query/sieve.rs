//! Spares an account with many feeds a probe in each, by testing the datasets' filters first.
//!
//! Filters take memory and a scan, so they are made only once such an account is asked about, on a thread of low
//! priority. Until then every dataset is probed, with the same result.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use parking_lot::Mutex;

use super::served::ServedFeed;
use crate::model::{Id, IdType};
use crate::store::{Filter, FilterKey};
use crate::system::lower_priority;

/// With fewer feeds, the probes overlap so well that filters gain little.
pub const SIEVED_FROM_FEEDS: usize = 16;

/// The filters of one list of feeds.
#[derive(Default)]
pub struct Sieve {
    is_ordered: AtomicBool,
    /// The feeds, while it waits to be made. The queue does not hold them, so a replaced table is free to go.
    feeds: Mutex<Vec<ServedFeed>>,
    by_type: OnceLock<Vec<(IdType, Vec<Mesh>)>>,
}

/// One dataset's filter, with the place of its feed in the list and its own in the feed.
struct Mesh {
    filter: Filter,
    feed: u32,
    dataset: u32,
}

static MAKER: LazyLock<Sender<Weak<Sieve>>> = LazyLock::new(|| {
    let (sender, orders) = channel::<Weak<Sieve>>();
    // Without the thread no sieve is made, and lookups are only slower.
    let _ = std::thread::Builder::new().name("sieves".into()).spawn(move || {
        lower_priority();
        for sieve in orders.iter().filter_map(|sieve| sieve.upgrade()) {
            sieve.fill();
        }
    });
    sender
});

impl Sieve {
    /// Visits the places of the feeds and datasets that may have an id. It returns false if it cannot tell yet.
    #[inline(always)]
    pub fn sift(self: &Arc<Sieve>, feeds: &[ServedFeed], id: &Id, mut visit: impl FnMut(usize, usize)) -> bool {
        let Some(by_type) = self.by_type.get() else {
            self.order(feeds);
            return false;
        };
        let key = FilterKey::of(id.key);
        for (_, meshes) in by_type.iter().filter(|(stored, _)| id.id_type.finds(stored)) {
            // With no branch on what is loaded, the cache misses of a whole block overlap.
            for block in meshes.chunks(64) {
                let test = |passed, (at, mesh): (usize, &Mesh)| passed | u64::from(mesh.filter.may_have(key)) << at;
                let mut passed = block.iter().enumerate().fold(0, test);
                while passed != 0 {
                    let mesh = &block[passed.trailing_zeros() as usize];
                    visit(mesh.feed as usize, mesh.dataset as usize);
                    passed &= passed - 1;
                }
            }
        }
        true
    }

    #[cold]
    fn order(self: &Arc<Sieve>, feeds: &[ServedFeed]) {
        if !self.is_ordered.swap(true, Ordering::Relaxed) {
            *self.feeds.lock() = feeds.to_vec();
            let _ = MAKER.send(Arc::downgrade(self));
        }
    }

    /// It stops once no view has the sieve any more.
    fn fill(self: Arc<Sieve>) {
        let feeds = std::mem::take(&mut *self.feeds.lock());
        let mut by_type = BTreeMap::<IdType, Vec<Mesh>>::new();
        for (feed, served) in (0..).zip(feeds).take_while(|_| Arc::strong_count(&self) > 1) {
            for (dataset, stored) in (0..).zip(&served.datasets) {
                let Some(filter) = stored.filter() else { return };
                by_type.entry(stored.id_type.clone()).or_default().push(Mesh { filter, feed, dataset });
            }
        }
        let _ = self.by_type.set(Vec::from_iter(by_type));
    }
}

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
    is_requested: AtomicBool,
    /// The feeds, while the sieve waits to be filled. They are kept here and not in the maker's queue, so that their
    /// tables are let go as soon as no view has the sieve.
    feeds: Mutex<Vec<ServedFeed>>,
    /// It is set once every filter has been made.
    by_type: OnceLock<Vec<(IdType, Vec<DatasetFilter>)>>,
}

/// One dataset's filter, with the place of its feed in the list and its own in the feed.
struct DatasetFilter {
    filter: Filter,
    feed: u32,
    dataset: u32,
}

/// The queue of the one thread that fills sieves.
static MAKER: LazyLock<Sender<Weak<Sieve>>> = LazyLock::new(|| {
    let (sender, requests) = channel::<Weak<Sieve>>();
    // Without the thread no sieve is made, and lookups are only slower.
    let _ = std::thread::Builder::new().name("sieves".into()).spawn(move || {
        lower_priority();
        for sieve in requests.iter().filter_map(|sieve| sieve.upgrade()) {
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
            self.request(feeds);
            return false;
        };
        let key = FilterKey::of(id.key);
        for (_, filters) in by_type.iter().filter(|(stored, _)| id.id_type.finds(stored)) {
            // With no branch on what is loaded, the cache misses of a whole block overlap.
            for block in filters.chunks(64) {
                let test =
                    |passed, (at, next): (usize, &DatasetFilter)| passed | u64::from(next.filter.may_have(key)) << at;
                let mut passed = block.iter().enumerate().fold(0, test);
                while passed != 0 {
                    let found = &block[passed.trailing_zeros() as usize];
                    visit(found.feed as usize, found.dataset as usize);
                    passed &= passed - 1;
                }
            }
        }
        true
    }

    /// Asks the maker's thread to fill the sieve, unless it has been asked already.
    #[cold]
    fn request(self: &Arc<Sieve>, feeds: &[ServedFeed]) {
        if !self.is_requested.swap(true, Ordering::Relaxed) {
            *self.feeds.lock() = feeds.to_vec();
            let _ = MAKER.send(Arc::downgrade(self));
        }
    }

    /// Makes a filter for each dataset. It gives up if no view has the sieve any more, or a filter cannot be allocated.
    fn fill(self: Arc<Sieve>) {
        let feeds = std::mem::take(&mut *self.feeds.lock());
        let mut by_type = BTreeMap::<IdType, Vec<DatasetFilter>>::new();
        for (feed, served) in (0..).zip(feeds) {
            if Arc::strong_count(&self) == 1 {
                return;
            }
            for (dataset, stored) in (0..).zip(&served.datasets) {
                let Some(filter) = stored.filter() else { return };
                by_type.entry(stored.id_type.clone()).or_default().push(DatasetFilter { filter, feed, dataset });
            }
        }
        let _ = self.by_type.set(Vec::from_iter(by_type));
    }
}

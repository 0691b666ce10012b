//! Remembers something costly about each feed for as long as the feed does not change.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::store::{Feed, View};

/// `K` is whatever else the values depend on. A feed is held weakly, so that its old tables can be unmapped.
pub(super) struct Memo<K, V>(Mutex<BTreeMap<String, Known<K, V>>>);

struct Known<K, V> {
    feed: Weak<Feed>,
    key: K,
    value: Arc<V>,
}

impl<K: Copy + PartialEq, V> Memo<K, V> {
    /// Each of a view's feeds with its value. `make` is called for each feed that has none remembered. If it gives
    /// `None`, the feed has no value this time, and the next call tries again.
    pub fn of<'a>(&self, view: &'a View, key: K, make: impl Fn(&Feed) -> Option<V>) -> Vec<(&'a Feed, Option<Arc<V>>)> {
        let mut all = self.0.lock();
        all.retain(|name, known| {
            known.key == key && view.feeds.get(name).is_some_and(|feed| Arc::as_ptr(feed) == known.feed.as_ptr())
        });
        let mut values = vec![];
        for (name, feed) in &view.feeds {
            if !all.contains_key(name)
                && let Some(value) = make(feed)
            {
                all.insert(name.clone(), Known { feed: Arc::downgrade(feed), key, value: Arc::new(value) });
            }
            values.push((&**feed, all.get(name).map(|known| known.value.clone())));
        }
        values
    }
}

impl<K, V> Default for Memo<K, V> {
    fn default() -> Memo<K, V> {
        Memo(Mutex::default())
    }
}

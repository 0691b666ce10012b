//! Which feeds and layers a replica holds, if it serves only some accounts.

use std::path::Path;
use std::sync::Arc;

use super::notes::{self, PARTIAL};

type Wants = dyn Fn(&str) -> bool + Send + Sync;

/// By default it has everything.
#[derive(Clone, Default)]
pub struct Scope(Option<Arc<Wants>>);

impl Scope {
    /// `wants` is asked about the name of each feed and layer.
    pub fn only(wants: impl Fn(&str) -> bool + Send + Sync + 'static) -> Scope {
        Scope(Some(Arc::new(wants)))
    }

    pub(super) fn is_whole(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|wants| wants(name))
    }
}

/// Whether a data folder may lack feeds and layers because they were out of its scope.
pub(super) fn is_partial(data: &Path) -> bool {
    notes::read::<bool>(&data.join(PARTIAL)).is_some()
}

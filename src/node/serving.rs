//! All that one call needs, in one value that is swapped whole.

use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::ServerConfig;

use crate::access::{Exposure, Policy, read_tls};
use crate::ingest::Config;
use crate::metrics::{Hits, Metrics};
use crate::query::campaigns::Book;
use crate::query::{Account, Directory};
use crate::settings::SettingsError;
use crate::store::View;

pub struct Serving {
    pub directory: Directory,
    pub campaigns: Book,
    pub setup: Arc<Setup>,
    /// Whether lookups are right to answer.
    pub ready: bool,
    /// By account index.
    hits: Vec<Arc<Hits>>,
}

/// The settings, and all that is read because of them.
pub struct Setup {
    pub config: Config,
    pub policy: Policy,
    pub tls: Option<Arc<ServerConfig>>,
}

impl Serving {
    pub(super) fn new(
        view: Arc<View>,
        setup: Arc<Setup>,
        ready: bool,
        metrics: &Metrics,
        earlier: Option<&Serving>,
    ) -> Serving {
        let directory = Directory::new(view, &setup.config.settings);
        let hits = directory.accounts().iter().map(|account| metrics.hits(&account.name)).collect();
        let campaigns = Book::new(&directory, earlier.map(|earlier| &earlier.campaigns));
        Serving { directory, campaigns, setup, ready, hits }
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.directory.view.version()
    }

    #[inline]
    pub fn hits(&self, account: &Account) -> &Hits {
        &self.hits[account.index]
    }
}

impl Setup {
    pub fn new(config: Config, exposure: Exposure) -> Result<Setup, SettingsError> {
        let policy = Policy::new(&config.settings, exposure)?;
        Ok(Setup { tls: config.settings.tls.as_ref().map(read_tls).transpose()?, policy, config })
    }
}

/// Waits a moment for calls to finish with an old value, so that a lookup is not the one to unmap its tables.
pub(super) fn retire(old: Arc<Serving>) {
    for _ in 0..20 {
        if Arc::strong_count(&old) == 1 {
            return;
        }
        std::thread::sleep(Duration::from_micros(250));
    }
}

//! All that one call needs, in one value that is swapped whole.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio_rustls::rustls::ServerConfig;

use super::accounts::Accounts;
use crate::access::{Exposure, Policy, read_tls};
use crate::ingest::Config;
use crate::metrics::Metrics;
use crate::query::Directory;
use crate::query::campaigns::Book;
use crate::replica::Confirmation;
use crate::settings::SettingsError;
use crate::store::{Revision, Store};

#[derive(Clone)]
pub struct Serving {
    pub directory: Directory,
    pub campaigns: Book,
    pub setup: Arc<Setup>,
    /// The store's version, as answers give it.
    pub version: u64,
    /// Whether the data is whole enough for lookups.
    pub ready: bool,
    /// Lookups are also refused while this does not hold.
    pub confirmation: Arc<Confirmation>,
    /// Questions about any other account are refused.
    pub accounts: Accounts,
}

/// The settings, and all that is read because of them.
pub struct Setup {
    pub config: Config,
    pub policy: Policy,
    pub tls: Option<Arc<ServerConfig>>,
}

/// Keeps a [`Serving`] up to date with a store.
pub(super) struct Current {
    store: Arc<Store>,
    metrics: Arc<Metrics>,
    serving: ArcSwap<Serving>,
    /// Held while a directory and its campaigns are made, which may take long. It has the revision of the opt-outs when
    /// the campaigns were last reviewed.
    building: Mutex<Revision>,
    /// Held only for the swap itself, so that an opt-out or a write never waits for `building`.
    swapping: Mutex<()>,
    /// `memory.lock`, as it was at the start.
    locks_tables: bool,
}

impl Setup {
    pub fn new(config: Config, exposure: Exposure) -> Result<Setup, SettingsError> {
        let policy = Policy::new(&config.settings, exposure)?;
        Ok(Setup { tls: config.settings.tls.as_ref().map(read_tls).transpose()?, policy, config })
    }
}

impl Current {
    pub fn new(
        store: Arc<Store>,
        setup: Setup,
        confirmation: Arc<Confirmation>,
        accounts: Accounts,
        metrics: Arc<Metrics>,
    ) -> Current {
        let directory = Directory::new(store.view(), store.log().state(), &setup.config.settings, &metrics);
        let campaigns = Book::default().with_all(&directory, &setup.config.settings, store.clock().today());
        let locks_tables = setup.config.settings.memory.lock;
        let setup = Arc::new(setup);
        let version = directory.version();
        let building = Mutex::new(directory.log.opt_outs.revision());
        let serving = ArcSwap::from_pointee(Serving {
            directory,
            campaigns,
            setup,
            version,
            ready: false,
            confirmation,
            accounts,
        });
        let current = Current { store, metrics, serving, building, swapping: Mutex::default(), locks_tables };
        current.keep_resident();
        current
    }

    /// Readies every table that answers are made from. One that could not be locked in memory before is tried again,
    /// since there may be room for it now.
    pub fn keep_resident(&self) {
        let directory = &self.get().clone().directory;
        directory.keep_resident(directory.feeds().map(|feed| &feed.state.name), self.locks_tables);
        directory.log.opt_outs.keep_resident(self.locks_tables);
    }

    #[inline]
    pub fn get(&self) -> Guard<Arc<Serving>> {
        self.serving.load()
    }

    /// Serves the store's newest log, which every swap takes.
    pub fn take_log(&self) {
        self.swap(|_| {});
    }

    /// Serves the store's newest view.
    pub fn take_view(&self) {
        let building = self.building.lock();
        let Serving { mut directory, campaigns, setup, .. } = Serving::clone(&self.get());
        let view = self.store.view();
        let changes = view.changes_since(&directory.view);
        directory.view = view;
        let accounts = directory.update(&changes.feeds, &setup.config.settings, &self.metrics);
        let today = self.store.clock().today();
        let campaigns = campaigns.with_changes(&directory, &setup.config.settings, today, accounts, &changes.layers);
        let old = self.swap(|serving| {
            serving.directory = directory;
            serving.campaigns = campaigns;
        });
        drop(building);
        retire(old);
        // Only now, so that the old tables and the new need not fit in memory together.
        self.get().clone().directory.keep_resident(&changes.feeds, self.locks_tables);
    }

    pub fn take_setup(&self, setup: Setup) {
        let _building = self.building.lock();
        let Serving { mut directory, mut campaigns, setup: old, .. } = Serving::clone(&self.get());
        if !Arc::ptr_eq(&setup.config.settings, &old.config.settings) {
            directory = directory.with_contracts(&setup.config.settings, &self.metrics);
            campaigns = campaigns.with_all(&directory, &setup.config.settings, self.store.clock().today());
        }
        self.swap(|serving| {
            serving.directory = directory;
            serving.campaigns = campaigns;
            serving.setup = Arc::new(setup);
        });
    }

    /// Pauses or resumes campaigns for a new day, for opt-outs that may have emptied an excluded segment, and for
    /// unerases that may have filled one.
    pub fn review_campaigns(&self) {
        let mut reviewed = self.building.lock();
        let serving = self.get().clone();
        let today = self.store.clock().today();
        let Serving { directory, campaigns, setup, .. } = &*serving;
        let opt_outs = &directory.log.opt_outs;
        let before = std::mem::replace(&mut *reviewed, opt_outs.revision());
        let is_undermined = before.marks != reviewed.marks && campaigns.is_undermined(opt_outs);
        if campaigns.day() != today || before.lifts != reviewed.lifts || is_undermined {
            let campaigns = campaigns.clone().with_all(directory, &setup.config.settings, today);
            // The swap binds them again for any events feed that has changed since this directory.
            self.swap(|serving| {
                serving.directory = directory.clone();
                serving.campaigns = campaigns;
            });
        }
    }

    pub fn become_ready(&self) {
        self.swap(|serving| serving.ready = true);
    }

    /// Serves a changed copy of the current value, and returns the old one. The copy also gets the store's newest log.
    fn swap(&self, change: impl FnOnce(&mut Serving)) -> Arc<Serving> {
        let _swapping = self.swapping.lock();
        let mut serving = Serving::clone(&self.get());
        change(&mut serving);
        let Serving { directory, campaigns, setup, .. } = &mut serving;
        let events = directory.take_log(self.store.log().state(), &setup.config.settings, &self.metrics);
        campaigns.take_events(directory, &setup.config.settings, &events);
        directory.keep_resident(&events, self.locks_tables);
        serving.directory.log.opt_outs.keep_resident(self.locks_tables);
        serving.version = serving.directory.version();
        self.serving.swap(Arc::new(serving))
    }
}

/// Waits a moment for calls to finish with an old value, so that a lookup is not the one to unmap its tables.
fn retire(old: Arc<Serving>) {
    for _ in 0..20 {
        if Arc::strong_count(&old) == 1 {
            return;
        }
        std::thread::sleep(Duration::from_micros(250));
    }
}

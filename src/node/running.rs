//! A running server: its phase, its settings and its scans.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::Guard;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::role::Role;
use super::serving::{Current, Serving, Setup};
use crate::access::Exposure;
use crate::ingest::{Config, Loader, Refusal};
use crate::metrics::Metrics;
use crate::model::{Clock, Report};
use crate::replica::{FleetError, FleetStatus, Publisher};
use crate::settings::SettingsError;
use crate::store::Store;

pub struct Node {
    pub clock: Clock,
    pub metrics: Arc<Metrics>,
    /// Held from when an account's campaigns are read for a change until that is saved.
    pub editing_campaigns: Mutex<()>,
    /// The wait between timed scans, once they have begun.
    pub scan_interval: OnceLock<Duration>,
    pub(super) role: Role,
    config_path: Option<PathBuf>,
    exposure: Exposure,
    current: Current,
    /// Held while the settings are reread. It has why the last try was refused.
    settings_error: Mutex<Option<String>>,
    /// Where a server that now runs alone has published before.
    pub(super) left_location: Option<String>,
    /// Held from when writes are appended until they are published.
    pub(super) writing: Mutex<()>,
    /// What must come before the first answer has been done.
    has_started: AtomicBool,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// An answer could be wrong, so lookups are refused.
    Starting,
    /// It has not confirmed its opt-outs within `--max-lag`, so lookups are refused until it has.
    Lagging,
    Ready,
    /// It still answers, but tells balancers to go elsewhere.
    Draining,
    /// Connections and streams are being closed.
    Closing,
}

impl Node {
    pub fn new(role: impl Into<Role>, setup: Setup, config_path: Option<PathBuf>, exposure: Exposure) -> Arc<Node> {
        let role = role.into();
        let (store, metrics) = (role.store().clone(), Arc::<Metrics>::default());
        let node = Arc::new(Node {
            clock: store.clock().clone(),
            current: Current::new(store.clone(), setup, role.confirmation(), role.accounts(), metrics.clone()),
            metrics,
            left_location: store.location().filter(|_| matches!(role, Role::Alone(_))),
            role,
            config_path,
            exposure,
            settings_error: Mutex::default(),
            writing: Mutex::default(),
            editing_campaigns: Mutex::default(),
            scan_interval: OnceLock::new(),
            has_started: AtomicBool::new(false),
            phase: watch::Sender::new(Phase::Starting),
        });
        let (for_view, for_log) = (Arc::downgrade(&node), Arc::downgrade(&node));
        store.watch(move || {
            if let Some(node) = for_view.upgrade() {
                node.current.take_view();
            }
        });
        store.log().watch(move || {
            if let Some(node) = for_log.upgrade() {
                node.current.take_log();
            }
        });
        node
    }

    #[inline]
    pub fn serving(&self) -> Guard<Arc<Serving>> {
        self.current.get()
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.serving().setup.clone()
    }

    pub fn role(&self) -> &Role {
        &self.role
    }

    /// It is refused on a replica, and on a loader that has yet to catch up with what is published.
    pub fn loader(&self) -> Result<&Loader, Refusal> {
        self.role.loader(Publisher::has_feeds)
    }

    /// For reading. Changes go through [`Node::change`], [`Node::erase`] and [`Node::write`].
    pub fn store(&self) -> &Arc<Store> {
        self.role.store()
    }

    /// It is `None` for a server that neither publishes nor follows.
    pub fn fleet(&self) -> Option<FleetStatus> {
        let (mut fleet, serving) = (self.role.fleet()?, self.serving());
        for account in
            serving.accounts.names().filter(|name| serving.ready && serving.directory.account(name).is_none())
        {
            fleet
                .errors
                .push(format!("--accounts names {account}, which sees no feed; check the name and its contracts"));
        }
        Some(fleet)
    }

    /// Publishes or follows the log. It returns at once for a server in no fleet, and otherwise only if it must stop.
    pub fn keep_log_in_step(&self) -> Result<(), FleetError> {
        match &self.role {
            Role::Alone(_) => Ok(()),
            Role::Publishing(_, publisher) => Err(publisher.keep_publishing_log()),
            Role::Replica(follower, _) => follower.keep_following_log(|| self.review_phase()),
        }
    }

    /// Publishes or follows the feeds, and returns as [`Node::keep_log_in_step`] does.
    pub fn keep_feeds_in_step(&self) -> Result<(), FleetError> {
        match &self.role {
            Role::Alone(_) => Ok(()),
            Role::Publishing(_, publisher) => Err(publisher.keep_publishing_feeds()),
            Role::Replica(follower, _) => follower.keep_following_feeds(|| self.review_phase()),
        }
    }

    pub fn phase(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    /// Moves on to draining or closing.
    pub fn enter(&self, phase: Phase) {
        self.phase.send_if_modified(|now| move_to(now, phase.max(*now)));
    }

    /// Becomes ready once the stored data is enough to answer from, and lagging while that is too old.
    pub fn review_phase(&self) {
        let is_whole = || {
            self.has_started.load(Ordering::SeqCst)
                && self.role.may_serve()
                && self.serving().directory.view.manifest.scanned
        };
        if !self.serving().ready && is_whole() {
            self.current.become_ready();
        }
        self.phase.send_if_modified(|phase| {
            let serving = self.serving();
            if !serving.ready || *phase > Phase::Ready {
                return false;
            }
            if let Role::Alone(loader) | Role::Publishing(loader, _) = &self.role {
                loader.give_way();
            }
            let now = if serving.confirmation.holds(self.clock.unix_s()) { Phase::Ready } else { Phase::Lagging };
            move_to(phase, now)
        });
    }

    /// It must be called often, since time and opt-outs change which campaigns are paused. It may scan a table.
    pub fn review_campaigns(&self) {
        self.current.review_campaigns();
    }

    /// Why the settings on disk are not those in force.
    pub fn settings_error(&self) -> Option<String> {
        self.settings_error.lock().clone()
    }

    /// Becomes ready if the stored data is enough to answer from.
    pub fn start(&self) {
        if self.role.start(&self.setup().config) {
            self.has_started.store(true, Ordering::SeqCst);
            self.review_phase();
        }
    }

    /// Rereads the settings, scans the inboxes, and publishes.
    pub fn scan(&self) -> Report {
        self.scan_every(None)
    }

    /// Like [`Node::scan`]. If it is one of the scans that come at an `interval`, files that may still be being written wait.
    pub fn scan_every(&self, interval: Option<Duration>) -> Report {
        let mut report = self.role.scan(&self.reread().config, interval, || {
            self.review_campaigns();
            self.current.keep_resident();
            self.has_started.store(true, Ordering::SeqCst);
            self.review_phase();
        });
        report.errors.extend(self.settings_error());
        report
    }

    /// Takes new tokens, contracts, places and certificates, unless any of them is faulty.
    pub fn reread(&self) -> Arc<Setup> {
        let mut last_error = self.settings_error.lock();
        let old = self.setup();
        let Some(path) = self.config_path.as_deref() else { return old };
        let read = Config::read(Some(path), &old.config).and_then(|config| self.setup_after(&old, config));
        match read.and_then(|setup| self.take_setup(&old, setup)) {
            Ok(()) => *last_error = None,
            Err(error) => {
                let error = format!("the new settings are faulty, so the old ones stay: {error}");
                if last_error.as_ref() != Some(&error) {
                    tracing::error!(error, "settings not reread");
                }
                *last_error = Some(error);
            }
        }
        self.setup()
    }

    /// While contracts change, a replica for some accounts holds the feeds of the old ones and of the new. No answer then
    /// lacks a feed without listing it as unavailable.
    fn take_setup(&self, old: &Setup, new: Setup) -> Result<(), SettingsError> {
        let (accounts, settings) = (self.role.accounts(), new.config.settings.clone());
        if Arc::ptr_eq(&settings, &old.config.settings) {
            self.current.take_setup(new);
            return Ok(());
        }
        let both = accounts.scope(&[old.config.settings.clone(), settings.clone()]);
        self.store().set_scope(both).map_err(|error| SettingsError(error.to_string()))?;
        self.current.take_setup(new);
        if let Err(error) = self.store().set_scope(accounts.scope(&[settings])) {
            tracing::warn!(%error, "feeds that are out of contract stay on this replica");
        }
        Ok(())
    }

    fn setup_after(&self, old: &Setup, config: Config) -> Result<Setup, SettingsError> {
        let new = Setup::new(config, self.exposure)?;
        let fixed = |setup: &Setup| (setup.config.settings.environment, setup.tls.is_some());
        if fixed(&new) != fixed(old) {
            return Err(SettingsError("environment, and whether TLS is on, change only with a restart".into()));
        }
        Ok(new)
    }
}

/// Returns whether the phase has changed.
fn move_to(phase: &mut Phase, next: Phase) -> bool {
    std::mem::replace(phase, next) != next
}

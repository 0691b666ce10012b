//! One running server's shared state, as both edges see it: what it serves now, and where its data comes from.

mod role;
mod serving;

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::access::Exposure;
use crate::ingest::{Config, Loader, Refusal};
use crate::metrics::Metrics;
use crate::model::{Clock, Report};
use crate::replica::{FleetError, FleetStatus};
use crate::settings::SettingsError;
use crate::store::{Store, View};
pub use role::Role;
pub use serving::{Serving, Setup};

pub struct Node {
    pub clock: Clock,
    pub metrics: Metrics,
    role: Role,
    config_path: Option<PathBuf>,
    exposure: Exposure,
    serving: ArcSwap<Serving>,
    /// Held while `serving` is replaced, so that a new view and new settings do not undo each other.
    replacing: Mutex<()>,
    /// Held while the settings are reread. It has why the last try was refused.
    settings_error: Mutex<Option<String>>,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// An answer could be wrong, so lookups are refused.
    Starting,
    Ready,
    /// It still answers, but tells balancers to go elsewhere.
    Draining,
    /// Connections and streams are being closed.
    Closing,
}

impl Node {
    pub fn new(role: impl Into<Role>, setup: Setup, config_path: Option<PathBuf>, exposure: Exposure) -> Arc<Node> {
        let role = role.into();
        let (store, metrics) = (role.store().clone(), Metrics::default());
        let node = Arc::new(Node {
            clock: store.clock().clone(),
            serving: ArcSwap::from_pointee(Serving::new(store.view(), Arc::new(setup), false, &metrics, None)),
            metrics,
            role,
            config_path,
            exposure,
            replacing: Mutex::default(),
            settings_error: Mutex::default(),
            phase: watch::Sender::new(Phase::Starting),
        });
        let weak = Arc::downgrade(&node);
        store.watch(Box::new(move |view| weak.upgrade().iter().for_each(|node| node.replace(Some(view), None, false))));
        node
    }

    #[inline]
    pub fn serving(&self) -> Guard<Arc<Serving>> {
        self.serving.load()
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.serving().setup.clone()
    }

    /// Every change goes through the loader, so a replica refuses here.
    pub fn loader(&self) -> Result<&Loader, Refusal> {
        self.role.loader()
    }

    /// For reading. What writes to the store gets it from [`Node::loader`].
    pub fn store(&self) -> &Arc<Store> {
        self.role.store()
    }

    /// It is `None` for a server that neither publishes nor follows.
    pub fn fleet(&self) -> Option<FleetStatus> {
        self.role.fleet()
    }

    /// Returns once every earlier commit is published, if this server publishes.
    pub fn publish(&self) -> Result<(), FleetError> {
        match &self.role {
            Role::Publishing(_, publisher) if publisher.has_joined() => publisher.publish(),
            _ => Ok(()),
        }
    }

    /// Publishes or follows. It returns at once for a server that does neither, and otherwise only if it must stop.
    pub fn keep_in_step(&self) -> Result<(), FleetError> {
        match &self.role {
            Role::Alone(_) => Ok(()),
            Role::Publishing(_, publisher) => Err(publisher.keep_publishing()),
            Role::Replica(follower) => follower.keep_polling(|| self.become_ready()),
        }
    }

    pub fn phase(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    /// A phase never goes back.
    pub fn enter(&self, phase: Phase) {
        if phase == Phase::Ready {
            self.replace(None, None, true);
            self.loader().into_iter().for_each(Loader::give_way);
        }
        self.phase.send_if_modified(|now| std::mem::replace(now, phase.max(*now)) != *now);
    }

    /// Why the settings on disk are not those in force.
    pub fn settings_error(&self) -> Option<String> {
        self.settings_error.lock().clone()
    }

    /// Becomes ready if the stored data is enough to answer from.
    pub fn start(&self) {
        if self.role.start(&self.setup().config) {
            self.become_ready();
        }
    }

    /// Rereads the settings, scans the inboxes, and publishes.
    pub fn scan(&self) -> Report {
        let setup = self.reread();
        let mut report = self.role.scan(&setup.config);
        report.errors.extend(self.settings_error());
        self.become_ready();
        report.errors.extend(self.publish().err().map(|error| format!("not yet published: {error}")));
        report
    }

    /// Takes new tokens, contracts, places and certificates, unless any of them is faulty.
    pub fn reread(&self) -> Arc<Setup> {
        let (mut last_error, old) = (self.settings_error.lock(), self.setup());
        let Some(path) = self.config_path.as_deref() else { return old };
        let new = Config::read(Some(path), &old.config).and_then(|config| Setup::new(config, self.exposure)).and_then(
            |new| {
                let fixed = |setup: &Setup| (setup.config.settings.environment, setup.tls.is_some());
                let changed = || SettingsError("environment, and whether TLS is on, change only with a restart".into());
                if fixed(&new) == fixed(&old) { Ok(new) } else { Err(changed()) }
            },
        );
        let error =
            new.as_ref().err().map(|error| format!("the new settings are faulty, so the old ones stay: {error}"));
        error.iter().filter(|_| error != *last_error).for_each(|error| tracing::error!(error, "settings not reread"));
        *last_error = error;
        new.into_iter().for_each(|new| self.replace(None, Some(Arc::new(new)), false));
        self.setup()
    }

    fn become_ready(&self) {
        if *self.phase.borrow() == Phase::Starting && self.role.may_serve() && self.store().view().manifest.scanned {
            self.enter(Phase::Ready);
        }
    }

    fn replace(&self, view: Option<&Arc<View>>, setup: Option<Arc<Setup>>, ready: bool) {
        let (_replacing, old) = (self.replacing.lock(), self.serving.load_full());
        let (view, setup) = (view.unwrap_or(&old.directory.view).clone(), setup.unwrap_or_else(|| old.setup.clone()));
        self.serving.store(Arc::new(Serving::new(view, setup, ready || old.ready, &self.metrics, Some(&old))));
        serving::retire(old);
    }
}

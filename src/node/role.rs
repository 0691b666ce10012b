//! Where a server's data comes from: its own inboxes, or what a loader has published.

use std::sync::Arc;
use std::time::Duration;

use super::accounts::Accounts;
use crate::ingest::{Config, Loader, Refusal};
use crate::model::Report;
use crate::replica::{Confirmation, FleetError, FleetStatus, Follower, Publisher};
use crate::store::Store;

/// A bucket charges for each request, and each chunk of writes costs one put, and one get for each replica.
const TIME_BETWEEN_PUBLISHED_WRITES: Duration = Duration::from_millis(125);

pub enum Role {
    Alone(Loader),
    Publishing(Loader, Box<Publisher>),
    Replica(Box<Follower>, Accounts),
}

impl Role {
    /// The least time from one chunk of writes to the next.
    pub fn time_between_writes(&self) -> Duration {
        if matches!(self, Role::Publishing(..)) { TIME_BETWEEN_PUBLISHED_WRITES } else { Duration::ZERO }
    }

    /// How long a replaced file stays where it is published.
    pub(super) fn grace(&self) -> Duration {
        if let Role::Publishing(_, publisher) = self { publisher.grace() } else { Duration::ZERO }
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        match self {
            Role::Alone(loader) | Role::Publishing(loader, _) => loader.store(),
            Role::Replica(follower, _) => follower.store(),
        }
    }

    pub(super) fn accounts(&self) -> Accounts {
        if let Role::Replica(_, accounts) = self { accounts.clone() } else { Accounts::default() }
    }

    pub(super) fn confirmation(&self) -> Arc<Confirmation> {
        match self {
            Role::Alone(_) => Arc::new(Confirmation::needless()),
            Role::Publishing(_, publisher) => publisher.confirmation().clone(),
            Role::Replica(follower, _) => follower.confirmation().clone(),
        }
    }

    pub(super) fn fleet(&self) -> Option<FleetStatus> {
        match self {
            Role::Alone(_) => None,
            Role::Publishing(_, publisher) => Some(publisher.status()),
            Role::Replica(follower, _) => Some(follower.status()),
        }
    }

    pub(super) fn finish_joining(&self) {
        if let Role::Publishing(_, publisher) = self {
            publisher.finish_joining();
        }
    }

    /// The loader, if this server has one and, where it publishes, `has_caught_up` with what is there.
    pub(super) fn loader(&self, has_caught_up: fn(&Publisher) -> bool) -> Result<&Loader, Refusal> {
        match self {
            Role::Publishing(_, publisher) if !has_caught_up(publisher) => {
                let FleetStatus { location, errors, .. } = publisher.status();
                let why = errors.first().map(|error| format!(": {error}")).unwrap_or_default();
                Err(Refusal::Failed(format!("nothing changes until this loader has caught up with {location}{why}")))
            }
            Role::Alone(loader) | Role::Publishing(loader, _) => Ok(loader),
            Role::Replica(follower, _) => Err(Refusal::NotNow(format!(
                "this is a read-only replica; send the call to the loader that publishes to {}",
                follower.status().location
            ))),
        }
    }

    /// Does something with the publisher, if there is one.
    pub(super) fn publish(&self, how: fn(&Publisher) -> Result<(), FleetError>) -> Result<(), FleetError> {
        if let Role::Publishing(_, publisher) = self { how(publisher) } else { Ok(()) }
    }

    pub(super) fn may_serve(&self) -> bool {
        match self {
            Role::Alone(_) => true,
            Role::Publishing(_, publisher) => publisher.may_serve(),
            Role::Replica(follower, _) => follower.may_serve(),
        }
    }

    /// Does what must come before the first answer. It returns `false` if a loader's upkeep failed. Trouble with the
    /// bucket does not count, since [`Role::may_serve`] decides what follows from that.
    pub(super) fn start(&self, config: &Config) -> bool {
        match self {
            Role::Publishing(_, publisher) if publisher.join().is_err() => true,
            Role::Alone(loader) | Role::Publishing(loader, _) => {
                self.mend();
                loader.keep_up(config).errors.is_empty()
            }
            Role::Replica(follower, _) => {
                // The status has whatever goes wrong here.
                let _ = follower.poll_log();
                if follower.store().view().has_damage() || follower.store().log().state().events.lacks_tables() {
                    let _ = follower.poll_feeds();
                }
                true
            }
        }
    }

    /// Takes in what is new: in the inboxes, or for a replica in the bucket. `taken` is called before that is published.
    pub(super) fn scan(&self, config: &Config, interval: Option<Duration>, taken: impl FnOnce()) -> Report {
        let errors = match self {
            Role::Publishing(_, publisher) if let Err(error) = publisher.join() => vec![error.to_string()],
            Role::Alone(loader) | Role::Publishing(loader, _) => {
                self.mend();
                let mut report = loader.scan_every(config, interval);
                taken();
                if let Err(error) = self.publish(Publisher::publish_and_tidy) {
                    report.errors.push(format!("not yet published: {error}"));
                }
                return report;
            }
            Role::Replica(follower, _) => {
                follower.store().fill_reserve();
                let outcomes = [follower.poll_log(), follower.poll_feeds()];
                taken();
                outcomes.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect()
            }
        };
        Report { errors, version: self.store().version(), ..Report::default() }
    }

    /// A loader that publishes takes back from the bucket what its own disk has spoiled.
    fn mend(&self) {
        let Role::Publishing(loader, publisher) = self else { return };
        let _ = publisher.mend_events();
        let mut feeds = loader.last_scan().unfolded;
        let view = loader.store().view();
        feeds.extend(view.feeds.values().filter(|feed| feed.damage.is_some()).map(|feed| feed.name().to_owned()));
        drop(view);
        for feed in std::collections::BTreeSet::from_iter(feeds) {
            if let Err(error) = publisher.mend(&feed) {
                tracing::warn!(feed, %error, "the feed cannot be mended from what is published");
            }
        }
    }
}

impl From<Loader> for Role {
    fn from(loader: Loader) -> Role {
        Role::Alone(loader)
    }
}

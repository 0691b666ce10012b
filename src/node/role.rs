//! Where a server's data comes from: its own inboxes, or what a loader has published.

use std::sync::Arc;

use crate::ingest::{Config, Loader, Refusal};
use crate::model::Report;
use crate::replica::{FleetStatus, Follower, Publisher};
use crate::store::Store;

pub enum Role {
    Alone(Loader),
    Publishing(Loader, Box<Publisher>),
    Replica(Follower),
}

impl Role {
    pub(super) fn store(&self) -> &Arc<Store> {
        match self {
            Role::Alone(loader) | Role::Publishing(loader, _) => loader.store(),
            Role::Replica(follower) => follower.store(),
        }
    }

    pub(super) fn fleet(&self) -> Option<FleetStatus> {
        match self {
            Role::Alone(_) => None,
            Role::Publishing(_, publisher) => Some(publisher.status()),
            Role::Replica(follower) => Some(follower.status()),
        }
    }

    pub(super) fn loader(&self) -> Result<&Loader, Refusal> {
        match self {
            Role::Publishing(_, publisher) if !publisher.has_joined() => {
                let FleetStatus { location, error, .. } = publisher.status();
                let why = error.map(|error| format!(": {error}")).unwrap_or_default();
                Err(Refusal::Failed(format!("nothing changes until this loader has caught up with {location}{why}")))
            }
            Role::Alone(loader) | Role::Publishing(loader, _) => Ok(loader),
            Role::Replica(follower) => Err(Refusal::NotNow(format!(
                "this is a read-only replica; send the call to the loader that publishes to {}",
                follower.status().location
            ))),
        }
    }

    pub(super) fn may_serve(&self) -> bool {
        !matches!(self, Role::Publishing(_, publisher) if !publisher.may_serve())
    }

    /// Does what must come before the first answer, and returns whether the stored data may be served.
    pub(super) fn start(&self, config: &Config) -> bool {
        match self {
            Role::Publishing(_, publisher) if publisher.join().is_err() => publisher.may_serve(),
            Role::Alone(loader) | Role::Publishing(loader, _) => loader.keep_up(config).errors.is_empty(),
            Role::Replica(follower) => {
                if follower.store().view().damage().is_some() {
                    let _ = follower.poll();
                }
                true
            }
        }
    }

    /// Takes in what is new: in the inboxes, or for a replica in the bucket.
    pub(super) fn scan(&self, config: &Config) -> Report {
        let outcome = match self {
            Role::Publishing(_, publisher) if let Err(error) = publisher.join() => Err(error),
            Role::Alone(loader) | Role::Publishing(loader, _) => return loader.scan(config),
            Role::Replica(follower) => follower.poll(),
        };
        let errors = outcome.err().iter().map(ToString::to_string).collect();
        Report { errors, version: self.store().view().version(), ..Report::default() }
    }
}

impl From<Loader> for Role {
    fn from(loader: Loader) -> Role {
        Role::Alone(loader)
    }
}

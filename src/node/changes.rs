//! The changes that admins and writers ask of a running server, and when each is acknowledged.

use super::role::Role;
use super::running::Node;
use crate::ingest::{Config, Loader, Refusal};
use crate::model::{Day, DeliveryState, Key, Report};
use crate::replica::{FleetError, Publisher};
use crate::store::{Act, AuditId, Log, StoreError, Write, Wrote};

impl Node {
    /// Makes an operator's change, and returns once it would survive the loss of this server's disk.
    pub fn change<T, E: From<Refusal>>(&self, work: impl FnOnce(&Loader, &Config) -> Result<T, E>) -> Result<T, E> {
        self.role.finish_joining();
        let result = work(self.loader()?, &self.reread().config)?;
        self.role.publish(Publisher::publish).map_err(|error| unpublished("done", error))?;
        Ok(result)
    }

    /// Scans now. A timed scan would do the same, so the audit is told only afterwards, if a delivery was applied.
    pub fn reload(&self, act: Act) -> Result<Report, Refusal> {
        self.loader()?;
        let mut report = self.scan();
        if report.deliveries.iter().any(|delivery| delivery.state == DeliveryState::Applied) {
            let published = |_| self.role.publish(Publisher::publish_log).map_err(|error| error.to_string());
            let recorded = self.record(act).map_err(|error| error.to_string()).and_then(published);
            // Whatever has kept the scan from being saved or published is among its errors already.
            if let Err(error) = recorded
                && report.errors.is_empty()
            {
                report.errors.push(error);
            }
        }
        Ok(report)
    }

    /// Adds an entry to the audit. It is published with the next change, or sooner.
    pub fn record(&self, act: Act) -> Result<AuditId, Refusal> {
        self.own_log()?.record(act).map_err(failed)
    }

    /// Takes back the entry of a change that was refused.
    pub fn retract(&self, entry: AuditId) {
        if let Err(error) = self.store().log().retract(entry) {
            tracing::warn!(%error, "the audit lists a change that was refused");
        }
    }

    /// Fetches what earlier loaders have published of the audit. It returns why any of that cannot be read.
    pub fn gather_audit(&self) -> Result<Vec<String>, Refusal> {
        self.own_log()?;
        let Role::Publishing(_, publisher) = &self.role else { return Ok(vec![]) };
        Ok(publisher.fetch_audit().unwrap_or_else(|error| vec![error.to_string()]))
    }

    /// Opts listeners out, without waiting for any feed. It returns the version from which that holds.
    pub fn erase(&self, keys: &[Key], act: Option<Act>) -> Result<u64, Refusal> {
        let log = self.own_log()?;
        if self.left_location.is_some() && !keys.is_empty() {
            log.note_erased_alone(keys).map_err(failed)?;
        }
        log.erase(keys, act).map_err(failed)?;
        let version = self.store().version().max(log.state().version());
        self.role.publish(Publisher::publish_log).map_err(|error| unpublished("erased", error))?;
        Ok(version)
    }

    /// Lifts the opt-outs among these keys, in the way that a write is made. It returns those keys, and the version.
    pub fn unerase(&self, keys: &[Key], act: Option<Act>) -> Result<(Vec<Key>, u64), Refusal> {
        let unerased = self.change_events(|log| log.unerase(keys, act))?;
        self.review_campaigns();
        Ok(unerased)
    }

    /// The day by whose end no file has the listeners who opt out today. Tomorrow's first scan rewrites the files, and
    /// the first scan after the grace removes the published ones. An hour is allowed for the work itself.
    pub fn clears_by(&self, today: Day) -> Day {
        let scan_s = self.scan_interval.get().map_or(0, |interval| interval.as_secs());
        let removal_s =
            if matches!(self.role, Role::Publishing(..)) { self.role.grace().as_secs() + scan_s } else { 0 };
        today.plus(1).plus(((scan_s + removal_s + 3600) / 86_400).try_into().unwrap_or(u16::MAX))
    }

    /// Makes these calls in order, and returns once they would survive the loss of this server's disk.
    pub fn write(&self, calls: &[Write]) -> Result<Wrote, Refusal> {
        self.change_events(|log| log.write(calls))
    }

    /// Deletes an events feed in the same way, and returns the version.
    pub fn drop_events_feed(&self, name: &str) -> Result<u64, Refusal> {
        let dropped = self.change_events(|log| {
            if log.state().events.feeds.contains_key(name) { log.drop_feed(name).map(Some) } else { Ok(None) }
        });
        dropped?.ok_or_else(|| Refusal::Unknown(format!("there is no feed {name}; `segmentd status` lists them")))
    }

    /// The log, if this server may add to it.
    fn own_log(&self) -> Result<&Log, Refusal> {
        self.role.finish_joining();
        Ok(self.role.loader(Publisher::has_log)?.store().log())
    }

    fn change_events<T>(&self, change: impl FnOnce(&Log) -> Result<T, StoreError>) -> Result<T, Refusal> {
        let log = self.own_log()?;
        if let Some(location) = &self.left_location {
            return Err(Refusal::NotNow(format!(
                "this data folder has published to {location}, and would lose this change if it did so again; start the \
                 server with --publish, or to leave that fleet for good, delete the folder's file publishes-to and restart"
            )));
        }
        let _writing = self.writing.lock();
        if log.state().withholds() {
            let unwritten =
                |error| Refusal::Failed(format!("nothing is written until the log can be published: {error}"));
            self.role.publish(Publisher::publish_log).map_err(unwritten)?;
        }
        let result = change(log).map_err(failed)?;
        let unknown = |error| Refusal::Failed(format!("not yet published, so it may or may not take effect: {error}"));
        self.role.publish(Publisher::publish_log).map_err(unknown)?;
        Ok(result)
    }
}

fn failed(error: StoreError) -> Refusal {
    Refusal::Failed(error.to_string())
}

fn unpublished(done: &str, error: FleetError) -> Refusal {
    Refusal::Failed(format!("{done} on the loader but not yet published, so a lost disk would undo it: {error}"))
}

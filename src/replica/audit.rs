//! The audit's files in the bucket. A loader sends its own before each base, and fetches those of earlier loaders.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::error::{FleetError, Result};
use super::link::Link;
use super::transfer::transfer;
use crate::bucket::Object;
use crate::store::{AUDIT, Audit};

impl Link {
    /// Sends each of the store's files that is longer than its copy among `listed`, or has none. A copy whose path is
    /// among `changed` is read, and replaced if it is damaged.
    pub fn send_audit<'a>(
        &self,
        listed: impl IntoIterator<Item = &'a Object>,
        changed: &HashSet<String>,
    ) -> Result<()> {
        let (audit, mut published) = (self.store.log().audit(), among(listed));
        let expired = self.expired_audit(published.values().copied());
        for (name, object) in published.clone().into_iter().filter(|(_, object)| changed.contains(&object.path)) {
            if Audit::check(&self.download(object)?, &self.source(&object.path)).is_err() {
                published.remove(name);
            }
        }
        let mut newer = audit.files();
        newer.retain(|name, size| published.get(&**name).is_none_or(|object| object.size < *size));
        newer.retain(|name, _| !expired.contains(name));
        transfer(Vec::from_iter(newer.keys()), |name| {
            match audit.open_file(name) {
                Ok(file) => self.bucket.upload(&format!("{AUDIT}/{name}"), &file)?,
                // The opt-outs and the writes must still be published.
                Err(error) if error.is_loss() => tracing::error!(%error, "a file of the audit cannot be published"),
                Err(error) => return Err(error.into()),
            }
            Ok(())
        })
    }

    /// Fetches each published file that the store lacks, or has only an older or a damaged copy of. It returns why any
    /// of them cannot be read.
    pub fn fetch_audit(&self) -> Result<Vec<String>> {
        let listed = self.bucket.list_folder(AUDIT)?;
        let expired = self.expired_audit(&listed);
        let (audit, mut newer) = (self.store.log().audit(), among(&listed));
        audit.discard_damaged(|name| newer.contains_key(name));
        let own = audit.files();
        newer.retain(|name, object| own.get(*name).is_none_or(|size| *size < object.size) && !expired.contains(*name));
        let faults = parking_lot::Mutex::new(vec![]);
        transfer(Vec::from_iter(newer), |(name, object)| {
            let taken = audit.take_file(name, &self.download(object)?, &self.source(&object.path));
            match taken.map_err(FleetError::of_published) {
                Err(damage @ FleetError::Damaged { .. }) => faults.lock().push(damage.to_string()),
                other => other?,
            }
            Ok(())
        })?;
        Ok(faults.into_inner())
    }

    /// The names of the files, here or among `listed`, that need not be kept any longer.
    pub fn expired_audit<'a>(&self, listed: impl IntoIterator<Item = &'a Object>) -> BTreeSet<String> {
        let (audit, published) = (self.store.log().audit(), among(listed));
        let own = audit.files();
        let names = own.keys().map(String::as_str).chain(published.keys().copied());
        audit.expired(names).into_iter().map(str::to_owned).collect()
    }
}

/// The audit's files among some listed objects, by name.
fn among<'a>(listed: impl IntoIterator<Item = &'a Object>) -> BTreeMap<&'a str, &'a Object> {
    listed.into_iter().filter_map(|object| Some((Audit::file_at(&object.path)?, object))).collect()
}

//! A store and the bucket that it publishes to or follows: what a loader and a replica have in common.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::confirmation::Confirmation;
use super::error::{FleetError, Result};
use super::standing::{FleetStatus, Lane};
use super::transfer::transfer;
use crate::bucket::{Bucket, Object};
use crate::store::{Manifest, Part, Store, StoreError};

pub(super) struct Link {
    pub store: Arc<Store>,
    pub bucket: Bucket,
    pub confirmation: Arc<Confirmation>,
    pub log_lane: Lane,
    pub feeds_lane: Lane,
    pub published_version: Mutex<Option<u64>>,
    /// The published tables of opt-outs that the store has taken in, and may since have merged into its own.
    pub tables_taken: Mutex<HashSet<String>>,
}

impl Link {
    pub fn new(store: Arc<Store>, bucket: Bucket, max_lag: Option<Duration>) -> Link {
        Link {
            confirmation: Arc::new(Confirmation::new(&store, max_lag)),
            store,
            bucket,
            log_lane: Lane::default(),
            feeds_lane: Lane::default(),
            published_version: Mutex::default(),
            tables_taken: Mutex::default(),
        }
    }

    pub fn status(&self, role: &'static str) -> FleetStatus {
        let mut errors = Vec::from_iter(self.log_lane.error().into_iter().chain(self.feeds_lane.error()));
        errors.dedup();
        if !self.store.log().is_saved() {
            errors.push("the disk lacks some opt-outs, which are applied only in memory; is it full?".into());
        }
        if self.confirmation.unix_s().is_some() && !self.confirmation.holds(self.store.clock().unix_s()) {
            let bucket = &self.bucket;
            errors.push(format!(
                "lookups are refused: the opt-outs have not been confirmed at {bucket} within --max-lag"
            ));
        }
        FleetStatus {
            role,
            location: self.bucket.to_string(),
            published_version: *self.published_version.lock(),
            lag_s: self.log_lane.lag_s().max(self.feeds_lane.lag_s()),
            confirmed_unix_s: self.confirmation.unix_s(),
            max_lag_s: self.confirmation.max_lag_s(),
            loader_seen_unix_s: None,
            errors,
        }
    }

    /// Fails if what is published belongs to another store. A store that has never had a change has nothing to mix up,
    /// and takes the published id.
    pub fn check_identity(&self, published: &Manifest) -> Result<()> {
        let Link { store, bucket, .. } = self;
        let own = store.view();
        if own.manifest.environment != published.environment {
            let (theirs, ours) = (published.environment.name(), own.manifest.environment.name());
            return Err(FleetError::Foreign(format!("{bucket} holds {theirs} data, but the settings say {ours}")));
        }
        if own.manifest.store_id == published.store_id {
            return Ok(());
        }
        if store.is_blank() {
            return Ok(store.take_id(&published.store_id)?);
        }
        Err(FleetError::Foreign(format!(
            "{bucket} holds another store ({}) than {} does ({}); check the location, or use an empty data folder",
            published.store_id,
            store.data().display(),
            own.manifest.store_id
        )))
    }

    /// Brings into the data folder each of these parts that it does not hold whole.
    pub fn fetch(&self, parts: Vec<Part>) -> Result<()> {
        transfer(parts, |part| {
            if self.store.holds(&part)? {
                return Ok(());
            }
            let object = self.find(&part)?;
            let source = self.source(&part.path());
            let bytes = self.bucket.read(&object).map_err(|cause| unread(&source, cause))?;
            self.store.take_part(&part, bytes, &source).map_err(FleetError::of_published)
        })
    }

    /// The published copy of a part, if it has the right size.
    pub fn find(&self, part: &Part) -> Result<Object> {
        let path = part.path();
        match self.bucket.find(&path)? {
            Some(object) if object.size == part.bytes() => Ok(object),
            Some(object) => Err(self.damaged(&path, format!("it has {} bytes, not {}", object.size, part.bytes()))),
            None => Err(self.damaged(&path, "it is missing")),
        }
    }

    /// Reads an object into memory, which a full disk cannot hinder.
    pub fn download(&self, object: &Object) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(object.size as usize);
        let read = self.bucket.read(object).and_then(|mut reader| reader.read_to_end(&mut bytes));
        read.map_err(|cause| unread(&self.source(&object.path), cause))?;
        Ok(bytes)
    }

    /// How errors name a path in the bucket.
    pub fn source(&self, path: &str) -> PathBuf {
        format!("{}/{path}", self.bucket).into()
    }

    pub fn damaged(&self, path: &str, why: impl Into<String>) -> FleetError {
        FleetError::Damaged { path: self.source(path).display().to_string(), why: why.into() }
    }
}

fn unread(source: &Path, cause: std::io::Error) -> FleetError {
    StoreError::Io { action: "fetch", path: source.to_owned(), cause }.into()
}

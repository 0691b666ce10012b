//! Makes a store a copy of what is published. A replica and a loader that is behind both do it this way.

use std::collections::BTreeMap;
use std::path::Path;

use super::{FleetError, Result, transfer};
use crate::bucket::Bucket;
use crate::store::{Extent, Manifest, OPT_OUTS, Part, Store, StoreError};

/// Fetches what the store lacks of `manifest`, and swaps to it. If it fails, the store serves what it did.
pub fn copy(bucket: &Bucket, store: &Store, manifest: Manifest, extent: Extent) -> Result<()> {
    let view = store.view();
    check_identity(bucket, store, &view.manifest, &manifest)?;
    // What is being served was checked when it was opened. Any other file on the disk is checked before it is used.
    let served = if view.damage().is_none() { view.parts(Extent::Served) } else { BTreeMap::new() };
    let is_new = |name: &String| {
        extent == Extent::Whole || served.is_empty() || view.manifest.feeds.get(name) != manifest.feeds.get(name)
    };
    let feeds = manifest.feeds.iter().filter(|(name, _)| is_new(name));
    let states: Vec<Part> = feeds.map(|(name, file)| Part::of_feed(name, file)).collect();
    let opt_outs = manifest.feeds.get(OPT_OUTS).map(|file| Part::of_feed(OPT_OUTS, file));
    // The old tables must be free to go as soon as the new ones are in.
    drop(view);

    let fetch_all = |parts: Vec<Part>| {
        let mut wanted: BTreeMap<_, _> = parts.into_iter().map(|part| (part.path(), part)).collect();
        wanted.retain(|path, _| !served.contains_key(path));
        transfer(wanted.into_values().collect(), |part| fetch(bucket, store, &part))
    };
    fetch_all(states.clone())?;
    // A loader adds its own opt-outs back afterwards. A replica cannot, so it refuses before it fetches any table.
    if extent == Extent::Served {
        if let Some(state) = opt_outs {
            fetch_all(Part::named_by(&store.read_state(&state)?, extent).collect())?;
        }
        check_opt_outs(bucket, store, &manifest)?;
    }
    let mut parts: Vec<Part> = manifest.layers.values().map(Part::of_layer).collect();
    for state in &states {
        parts.extend(Part::named_by(&store.read_state(state)?, extent));
    }
    fetch_all(parts)?;
    Ok(store.install(manifest, extent)?)
}

/// A store that has never had a change has nothing to mix up, and takes the published id.
fn check_identity(bucket: &Bucket, store: &Store, own: &Manifest, published: &Manifest) -> Result<()> {
    if own.environment != published.environment {
        let (theirs, ours) = (published.environment.name(), own.environment.name());
        return Err(FleetError::Foreign(format!("{bucket} holds {theirs} data, but the settings say {ours}")));
    }
    if own.version > 0 && own.store_id != published.store_id {
        return Err(FleetError::Foreign(format!(
            "{bucket} holds another store ({}) than {} does ({}); check the location, or use an empty data folder",
            published.store_id,
            store.data().display(),
            own.store_id
        )));
    }
    Ok(())
}

fn check_opt_outs(bucket: &Bucket, store: &Store, published: &Manifest) -> Result<()> {
    match store.opt_outs_lost_by(published)? {
        0 => Ok(()),
        lost => Err(FleetError::Foreign(format!(
            "version {} at {bucket} lacks {lost} of this replica's opt-outs, so it is not served; erase those \
             listeners again on the loader",
            published.version
        ))),
    }
}

fn fetch(bucket: &Bucket, store: &Store, part: &Part) -> Result<()> {
    let source = format!("{bucket}/{}", part.path());
    let damaged = |why: &str| FleetError::Damaged { path: source.clone(), why: why.into() };
    let kind = part.kind().ok_or_else(|| damaged("no stored file has such a name"))?;
    if store.holds(part) {
        return Ok(());
    }
    let object = bucket.find(&part.path())?.ok_or_else(|| damaged("it is missing"))?;
    if object.size != part.bytes() {
        return Err(damaged(&format!("it has {} bytes, not {}", object.size, part.bytes())));
    }
    let unread = |cause| StoreError::Io { action: "fetch", path: source.clone().into(), cause };
    let is_right = store.take_part(part, kind, bucket.read(&object).map_err(unread)?, Path::new(&source))?;
    if is_right { Ok(()) } else { Err(damaged("its checksum does not match")) }
}

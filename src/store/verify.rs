//! Checks every file that a data folder's manifest and log name. It changes nothing, and needs no lock.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::audit;
use super::disk::Folder;
use super::envelope::Stored;
use super::error::{Result, StoreError};
use super::events::EventsFeed;
use super::feed::{Extent, Feed};
use super::index::Index;
use super::log::{Base, Contents};
use super::manifest::Manifest;
use super::opening::OnDisk;
use super::paths::{AUDIT, LAYERS, MANIFEST, OPT_OUTS, PAGES, feed_folder};
use super::scope;
use crate::model::Clock;

/// A running server removes pages and the log's tables as it replaces them, so a read that fails is made again.
const TRIES: usize = 3;

#[derive(Debug, Default, Serialize)]
pub struct Verified {
    pub version: u64,
    pub files: u64,
    pub bytes: u64,
    pub faults: Vec<Fault>,
}

#[derive(Debug, Serialize)]
pub struct Fault {
    /// The feed or layer that the file belongs to, or the opt-outs, or the audit.
    pub owner: String,
    pub error: String,
}

type Entries = BTreeMap<String, Stored>;

pub fn verify(data: &Path) -> Result<Verified> {
    let (on_disk, mut feeds, mut layers) = entries(data)?;
    if scope::is_partial(data) {
        feeds.retain(|name, _| Folder::new(data.join(feed_folder(name))).names().next().is_some());
        layers.retain(|_, file| data.join(LAYERS).join(&file.name).exists());
    }
    let manifest = on_disk.manifest();
    let mut verified = Verified { version: manifest.version, ..Verified::default() };
    manifest.pages().for_each(|page| verified.count(page));
    verified.check_log(data, &on_disk, &manifest)?;
    for (name, bytes) in audit::files(data) {
        verified.count(&Stored { bytes, ..Stored::default() });
        let path = data.join(AUDIT).join(name);
        // A running server may just have removed a file that had expired.
        verified.blame(AUDIT, Vec::from_iter(audit::read(&path).err().filter(|_| path.exists())))?;
    }
    for (name, root) in &feeds {
        let folder = Folder::new(data.join(feed_folder(name)));
        let errors = match Feed::read(&folder, root, |_| Ok(())) {
            Ok(feed) => verified.check(&folder, feed.files(Extent::of(data))),
            Err(error) => vec![error],
        };
        if !errors.is_empty() && entries(data)?.1.get(name) == Some(root) {
            verified.blame(name, errors)?;
        }
    }
    for (name, file) in &layers {
        let errors = verified.check(&Folder::new(data.join(LAYERS)), [file]);
        if !errors.is_empty() && entries(data)?.2.get(name) == Some(file) {
            verified.blame(name, errors)?;
        }
    }
    Ok(verified)
}

/// The manifest, with its feeds and its layers.
fn entries(data: &Path) -> Result<(OnDisk, Entries, Entries)> {
    let missing = || StoreError::damaged(&data.join(MANIFEST), "it is missing; is this a data folder?");
    let read = || {
        let on_disk = OnDisk::read(data)?.ok_or_else(missing)?;
        let (manifest, read) = (on_disk.manifest(), |index: &Index| index.read(&Folder::new(data.join(PAGES))));
        Ok((on_disk, read(&manifest.feeds)?, read(&manifest.layers)?))
    };
    (1..TRIES).fold(read(), |found, _| found.or_else(|_| read()))
}

impl Verified {
    fn check_log(&mut self, data: &Path, on_disk: &OnDisk, manifest: &Manifest) -> Result<()> {
        let read = || match on_disk {
            OnDisk::Format1(old) => Ok((old.stored_base(data)?, manifest.version, vec![])),
            OnDisk::Current(_) => {
                let contents = Contents::read(data)?;
                let state = contents.state(data, manifest.log_version, &Clock::default())?;
                let fault =
                    |feed: &Arc<EventsFeed>| Some(Fault { owner: feed.name.clone(), error: feed.fault()?.into() });
                let is_held = |feed: &&Arc<EventsFeed>| feed.table_bytes() > 0 || !scope::is_partial(data);
                let faults = state.events.feeds.values().filter(is_held).filter_map(fault).collect();
                Ok((contents.base().clone(), state.version_with(manifest.version), faults))
            }
        };
        let is_whole = |found: &Result<(Base, u64, Vec<Fault>)>| found.as_ref().is_ok_and(|found| found.2.is_empty());
        let (base, version, faults) =
            match (1..TRIES).fold(read(), |found, _| if is_whole(&found) { found } else { read() }) {
                Ok(found) => found,
                Err(error) => return self.blame(OPT_OUTS, vec![error]),
            };
        self.version = version;
        self.faults.extend(faults);
        if matches!(on_disk, OnDisk::Format1(_)) {
            let errors = self.check(&Folder::new(data.join(OPT_OUTS)), &base.tables);
            return self.blame(OPT_OUTS, errors);
        }
        base.opt_out_files().chain(base.events.files()).for_each(|file| self.count(file));
        Ok(())
    }

    fn check<'a>(&mut self, folder: &Folder, files: impl IntoIterator<Item = &'a Stored>) -> Vec<StoreError> {
        let distinct: BTreeMap<_, _> = files.into_iter().map(|file| (&file.name, file)).collect();
        distinct.values().for_each(|file| self.count(file));
        distinct.values().filter_map(|file| folder.read(file).err()).collect()
    }

    fn count(&mut self, file: &Stored) {
        self.files += 1;
        self.bytes += file.bytes;
    }

    /// A lack of memory is no file's fault, and ends the check.
    fn blame(&mut self, owner: &str, errors: Vec<StoreError>) -> Result<()> {
        for error in errors {
            self.faults.push(Fault { owner: owner.to_owned(), error: error.blame_file()?.to_string() });
        }
        Ok(())
    }
}

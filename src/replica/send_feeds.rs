//! Sends the files of feeds and layers to the bucket, at a cost that follows what has changed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::error::{FleetError, Result};
use super::link::Link;
use super::upload::Inventory;
use crate::store::{Extent, Manifest, View, feed_folder};

#[derive(Default)]
pub(super) struct SentFeeds {
    /// Whether `inventory` and `roots` can be trusted. If not, the bucket must be listed before anything is sent.
    pub is_listed: bool,
    inventory: Inventory,
    /// The roots of the feeds that the bucket is known to have whole.
    roots: HashSet<String>,
}

/// The published files that a view needs.
pub(super) struct Used {
    paths: HashSet<String>,
    /// The folders of feeds whose state cannot be read. Any file in them may be in use.
    folders: Vec<PathBuf>,
}

impl SentFeeds {
    pub fn list(&mut self, link: &Link) -> Result<()> {
        self.inventory.take_listing(&link.list_feeds()?);
        self.roots.clear();
        self.is_listed = true;
        Ok(())
    }

    /// Sends what the bucket lacks of the current view, and returns its manifest. If asked, it also returns what the
    /// view uses.
    pub fn send(&mut self, link: &Link, with_used: bool) -> Result<(Manifest, Option<Used>)> {
        loop {
            let view = link.store.view();
            let changed = Vec::from_iter(view.feeds.values().filter(|feed| !self.roots.contains(feed.root_name())));
            // Without its state a feed's files cannot be sent, so it must be published already.
            if let Some(feed) = changed.iter().find(|feed| feed.state_lost && !self.inventory.has(&feed.root())) {
                let (name, damage) = (feed.name(), feed.damage.as_deref().unwrap_or_default());
                return Err(FleetError::NotYet(format!("no feed is published while {name} is damaged: {damage}")));
            }
            let parts = changed.iter().flat_map(|feed| feed.parts(Extent::Whole)).chain(view.parts_outside_feeds());
            let parts = Vec::from_iter(parts);
            parts.iter().for_each(|part| self.inventory.mark_used(part));
            let files = match self.inventory.open_lacking(link, parts.into_iter()) {
                Ok(files) => files,
                // A commit has come between, and has removed a file.
                Err(_) if !Arc::ptr_eq(&view, &link.store.view()) => continue,
                Err(error) => return Err(error),
            };
            let root_paths: HashSet<_> = changed.iter().map(|feed| feed.root().path()).collect();
            let root_names = Vec::from_iter(changed.iter().map(|feed| feed.root_name().to_owned()));
            let manifest = view.manifest.clone();
            let used = with_used.then(|| Used::by(&view));
            // The old tables must be free to go while these files are sent.
            drop(view);

            // Roots go last, so that one which is in the bucket has had all of its files sent.
            let (roots, others) = files.into_iter().partition(|(part, _)| root_paths.contains(&part.path()));
            self.inventory.send(link, others)?;
            self.inventory.send(link, roots)?;
            self.roots.extend(root_names);
            return Ok((manifest, used));
        }
    }

    /// `used` is that of the view which the pointer now names.
    pub fn remove_unused(&mut self, link: &Link, grace: Duration, used: &Used) {
        self.inventory.remove_unused(link, grace, |path| {
            used.paths.contains(path) || used.folders.iter().any(|folder| Path::new(path).starts_with(folder))
        });
    }
}

impl Used {
    fn by(view: &View) -> Used {
        let parts = view.feeds.values().flat_map(|feed| feed.parts(Extent::Whole)).chain(view.parts_outside_feeds());
        let lost = view.feeds.values().filter(|feed| feed.state_lost);
        Used {
            paths: parts.map(|part| part.path()).collect(),
            folders: lost.map(|feed| feed_folder(feed.name())).collect(),
        }
    }
}

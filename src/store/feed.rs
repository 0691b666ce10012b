//! One feed at one commit, opened for reading.

use std::path::Path;
use std::sync::Arc;

use super::catalog::Catalog;
use super::dataset::Dataset;
use super::disk::Folder;
use super::document::{Document, Text};
use super::envelope::{self, Stored};
use super::error::{Result, StoreError};
use super::events::EventsFeed;
use super::format1;
use super::part::Part;
use super::paths::{REPLICA_MARK, feed_folder};
use super::state::FeedState;
use crate::model::{Day, IdType, Second};

#[derive(Default)]
pub struct Feed {
    pub state: Arc<FeedState>,
    pub catalog: Arc<Catalog>,
    pub datasets: Vec<Dataset>,
    /// An events feed has this, and no datasets or files.
    pub events: Option<Arc<EventsFeed>>,
    /// Why it is not served. It then has no dataset.
    pub damage: Option<String>,
    /// Its state could not be read, so `state` is empty and any file in its folder may be in use.
    pub state_lost: bool,
    /// The files that hold its state.
    pub(super) document: Document,
}

/// How much of a store a data folder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// Only what answers are made from.
    Served,
}

impl Extent {
    pub fn of(data: &Path) -> Extent {
        if data.join(REPLICA_MARK).exists() { Extent::Served } else { Extent::Whole }
    }
}

impl Feed {
    pub fn of_events(events: &Arc<EventsFeed>) -> Feed {
        Feed {
            state: Arc::new(FeedState { name: events.name.clone(), exists: true, ..FeedState::default() }),
            catalog: events.catalog.clone(),
            damage: events.fault().map(str::to_owned),
            events: Some(events.clone()),
            ..Feed::default()
        }
    }

    /// The feed as counts scan it. An events feed gets a dataset for each id type, with a copy of its map as it is now.
    pub fn for_counting(self: &Arc<Feed>, now: Second) -> Arc<Feed> {
        let Some(events) = self.events.as_ref().filter(|_| self.damage.is_none()) else { return self.clone() };
        let datasets = events.counted(now).map(|(id_type, counted)| Dataset::of_events(id_type, counted)).collect();
        Arc::new(Feed { datasets, ..Feed::of_events(events) })
    }

    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// What is dated before this is expired today.
    #[inline]
    pub fn cutoff(&self, today: Day) -> Day {
        today.minus(self.state.ttl_days)
    }

    /// The moment from which what is dated `day` is no longer served.
    pub fn expiry(&self, day: Day) -> Second {
        Second::of_unix_s(day.plus(self.state.ttl_days).plus(1).start_unix_s())
    }

    pub fn dataset(&self, id_type: &IdType) -> Option<&Dataset> {
        self.datasets.iter().find(|dataset| dataset.id_type == *id_type)
    }

    /// The last day on which any of its listeners is served.
    pub fn served_through(&self) -> Option<Day> {
        self.datasets.iter().filter_map(|dataset| self.last_day_of(dataset)).max()
    }

    /// The last day on which any listener of one of its datasets is served.
    pub fn last_day_of(&self, dataset: &Dataset) -> Option<Day> {
        dataset.days().into_keys().next_back().map(|day| day.plus(self.state.ttl_days))
    }

    /// The file that the manifest names, and that leads to all the others.
    pub fn root(&self) -> Part {
        Part::new(feed_folder(self.name()), &self.document.root)
    }

    /// Tells this commit of this feed from any other.
    pub fn root_name(&self) -> &str {
        &self.document.root.name
    }

    pub fn parts(&self, extent: Extent) -> impl Iterator<Item = Part> {
        let folder = feed_folder(self.name());
        self.files(extent).into_iter().map(move |file| Part::new(&folder, file))
    }

    /// The files that a data folder of this extent needs for the feed. One that is both a checkpoint and a table may
    /// come twice.
    pub(super) fn files(&self, extent: Extent) -> Vec<&Stored> {
        match extent {
            Extent::Whole => self.state.files().chain(self.document.files()).collect(),
            Extent::Served => self.state.served_files().chain(self.document.files()).collect(),
        }
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.datasets.iter().map(Dataset::live_bytes).sum()
    }

    pub(super) fn empty(name: &str) -> Feed {
        Feed { state: Arc::new(FeedState { name: name.to_owned(), ..FeedState::default() }), ..Feed::default() }
    }

    /// Reads a feed's state, and opens none of the files that it names. `provide` is as for [`Document::read`].
    pub(super) fn read<E: From<StoreError>>(
        folder: &Folder,
        root: &Stored,
        provide: impl Fn(&[Stored]) -> Result<(), E>,
    ) -> Result<Feed, E> {
        let Text { document, bytes, format } = Document::read(folder, root, provide)?;
        let path = folder.path().join(&root.name);
        let state = if format == 1 { format1::state(&bytes, &path) } else { envelope::from_json(&bytes, &path) };
        Ok(Feed { state: Arc::new(state?), document, ..Feed::default() })
    }

    /// Opens the files that a feed's state names, reusing what `earlier` has open.
    pub(super) fn opened(&self, folder: &Folder, earlier: Option<&Feed>) -> Result<Feed> {
        let (state, mut datasets) = (self.state.clone(), vec![]);
        for (id_type, history) in &state.datasets {
            let earlier = earlier.and_then(|feed| feed.dataset(id_type));
            if let Some((dataset, _)) = Dataset::open(folder, id_type, history, state.ttl_days, earlier, u64::MAX)? {
                datasets.push(dataset);
            }
        }
        let catalog = Catalog::open(folder, &state, &earlier.map(|feed| feed.catalog.clone()).unwrap_or_default())?;
        Ok(Feed { state, catalog, datasets, document: self.document.clone(), ..Feed::default() })
    }

    /// A feed of which only the manifest's entry is known.
    pub(super) fn unfetched(name: &str, root: &Stored) -> Feed {
        Feed {
            state: Arc::new(FeedState { name: name.to_owned(), exists: true, ..FeedState::default() }),
            document: Document { root: root.clone(), pieces: vec![] },
            damage: Some("its files have yet to be fetched".into()),
            state_lost: true,
            ..Feed::default()
        }
    }

    /// Opens a feed of a data folder. One that cannot be opened is marked as damaged.
    pub(super) fn open(data: &Path, name: &str, root: &Stored) -> Result<Feed> {
        let folder = Folder::new(data.join(feed_folder(name)));
        let (error, known) = match Feed::read(&folder, root, |_| Ok::<_, StoreError>(())) {
            Ok(read) => match read.opened(&folder, None) {
                Ok(feed) => return Ok(feed),
                Err(error) => (error, read),
            },
            Err(error) => (error, Feed::unfetched(name, root)),
        };
        let error = error.blame_file()?;
        tracing::error!(feed = name, %error, "the feed is not served");
        Ok(Feed { damage: Some(format!("{error}; restore the feed's files and restart, or rebuild it")), ..known })
    }
}

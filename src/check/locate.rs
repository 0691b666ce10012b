//! Finds the deliveries at the paths that a user gives. A path may be an inbox, something inside one, or loose files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::bucket::{Bucket, BucketError, Location, Object};
use crate::formats::groundtruth::names_pings;
use crate::formats::layout::{Content, Layout, recognize, recognize_alone};
use crate::formats::text::{Chunk, Text};
use crate::ingest::Arrivals;
use crate::model::{Day, Environment};
use crate::settings::SettingsError;

/// The most folders that any layout has above a file, with room for a team's own partitions.
const DEEPEST: usize = 7;
/// A folder this close to the root has whole feeds under it, taxonomies included.
const FEED_DEPTH: usize = 3;

#[derive(Default)]
pub struct Located {
    pub arrivals: Arrivals,
    /// The deliveries found by listing a folder. Of any other, only the files that the user named are known.
    pub listed: BTreeSet<String>,
    /// The feeds of which every file was listed.
    pub whole_feeds: BTreeSet<String>,
    pub notes: Vec<String>,
    /// Why locations, or folders in them, gave no files.
    pub errors: Vec<String>,
}

/// The files at one of the user's paths.
struct Source {
    bucket: Bucket,
    objects: Vec<Object>,
    is_folder: bool,
    /// The folder as the user wrote it, empty or with a `/` at its end.
    given: String,
    /// The names of the folder and those above it, outermost first.
    above: Vec<String>,
}

impl Located {
    pub fn find(locations: &[String], environment: Environment, today: Day) -> Result<Located, SettingsError> {
        let (mut located, mut files) = (Located::default(), BTreeMap::new());
        for location in locations {
            let Some(source) = Source::open(location, &mut located.errors)? else { continue };
            let mut found = located.recognize(location, &source, environment, today);
            found.retain(|(_, layout, _)| *layout != Layout::PassedOver);
            if found.is_empty() {
                located.errors.push(format!("{location}: there is no file to check"));
            }
            for (path, layout, object) in found {
                files.entry(path).or_insert((layout, (source.bucket.clone(), object)));
            }
        }
        for (path, (layout, file)) in files {
            located.arrivals.add(layout, 0, path, file);
        }
        located.arrivals.sort();
        Ok(located)
    }

    /// Each file's path from the inbox's root, and what that makes it. `at` is the location as the user gave it, and
    /// `set` the environment in the settings.
    fn recognize(&mut self, at: &str, source: &Source, set: Environment, today: Day) -> Vec<(String, Layout, Object)> {
        let other = if set == Environment::Prod { Environment::Preprod } else { Environment::Prod };
        let root = [set, other].into_iter().find_map(|tree| Some((source.depth(tree)?, tree)));
        let (depth, tree) = root.unwrap_or((0, set));
        if tree != set {
            self.note(format!("{at} was read as {}, though the environment is {}.", tree.name(), set.name()));
        } else if source.has_triton_files(depth, other) {
            self.note(format!("The {0} tree was passed over. To check it, give {at}/{0}.", other.name()));
        }
        let mut found = vec![];
        for object in &source.objects {
            let mut path = source.path(depth, object);
            let mut layout = recognize(&path, tree);
            if root.is_none() && !path.contains('/') && layout != Layout::PassedOver {
                path.insert_str(0, &source.given);
                layout = recognize_alone(&path, today, || source.has_pings(object)).map_or(layout, Layout::Delivery);
            }
            if let Layout::Delivery(named) = &layout {
                if source.is_folder {
                    self.listed.insert(named.order.path.clone());
                }
                if root.is_some() && source.is_folder && depth <= FEED_DEPTH {
                    self.whole_feeds.insert(named.feed.clone());
                }
                if root.is_none() {
                    self.note(
                        "Files outside an inbox's layout go by their names; their folders were not checked.".into(),
                    );
                }
                if root.is_none() && named.content == Content::Pings {
                    self.note(format!(
                        "Pings outside a day's folder were taken for {today}'s. --now gives another day."
                    ));
                }
                if root.is_none() && named.content == Content::Own {
                    self.note("A team's own files outside own/NAME/DAY are read with the settings for own/*.".into());
                }
            }
            found.push((path, layout, object.clone()));
        }
        found
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Source {
    /// Lists the files at a location. One that is malformed, or a local path that is not there, is wrong usage and an
    /// error. One that cannot be read now adds to `errors`, and gives `None`.
    fn open(location: &str, errors: &mut Vec<String>) -> Result<Option<Source>, SettingsError> {
        let usage = |error: BucketError| SettingsError(error.to_string());
        let bucket = Bucket::open(location).map_err(usage)?;
        let (location, options) = location.split_at(Location::parse(location).map_err(SettingsError)?.place.len());
        let key = location.split_once("://").map(|split| split.1);
        let is_file = match key {
            Some(_) => false,
            None => {
                std::fs::metadata(location).map_err(|error| SettingsError(format!("{location}: {error}")))?.is_file()
            }
        };
        if !is_file {
            let listing = match bucket.list() {
                Ok(listing) => listing,
                Err(error) => {
                    errors.push(error.to_string());
                    return Ok(None);
                }
            };
            // S3 cannot say whether a key is a file but by having nothing under it.
            let may_be_file = key.is_some_and(|key| key.contains('/') && !key.ends_with('/'));
            if !listing.objects.is_empty() || !may_be_file {
                errors.extend(listing.unreadable);
                let given = format!("{}/", location.trim_end_matches('/'));
                return Ok(Some(Source {
                    bucket,
                    objects: listing.objects,
                    is_folder: true,
                    above: above(&given),
                    given,
                }));
            }
        }
        let (given, name) = location.split_at(location.rfind('/').map_or(0, |slash| slash + 1));
        let folder = if given.is_empty() { "." } else { given };
        let bucket = Bucket::open(&format!("{folder}{options}")).map_err(usage)?;
        let objects = match bucket.find(name) {
            Ok(object) => Vec::from_iter(object),
            Err(error) => {
                errors.push(error.to_string());
                return Ok(None);
            }
        };
        Ok(Some(Source { bucket, objects, is_folder: false, given: given.into(), above: above(folder) }))
    }

    /// How far below an inbox's root the folder is: the least that makes some file a delivery.
    fn depth(&self, tree: Environment) -> Option<usize> {
        let is_delivery = |path: String| matches!(recognize(&path, tree), Layout::Delivery(_));
        (0..=DEEPEST.min(self.above.len()))
            .find(|&depth| self.objects.iter().any(|object| is_delivery(self.path(depth, object))))
    }

    /// Whether a loose file starts as GroundTruth's pings do. One that cannot be read is taken for a team's own, and
    /// reading it as that says what is wrong.
    fn has_pings(&self, object: &Object) -> bool {
        let mut chunk = Chunk::default();
        let text = self.bucket.read(object).ok().and_then(|bytes| Text::open(&object.path, bytes, u64::MAX).ok());
        text.is_some_and(|mut text| text.next_chunk(&mut chunk).is_ok() && names_pings(chunk.text()))
    }

    fn has_triton_files(&self, depth: usize, tree: Environment) -> bool {
        let is_under =
            |path: String| path.split_once('/').is_some_and(|(top, _)| top.eq_ignore_ascii_case(tree.name()));
        self.objects.iter().any(|object| is_under(self.path(depth, object)))
    }

    fn path(&self, depth: usize, object: &Object) -> String {
        let folders = self.above[self.above.len() - depth..].iter().map(|folder| format!("{folder}/"));
        folders.chain([object.path.clone()]).collect()
    }
}

/// The names of a folder and those above it, outermost first. A bucket's own name is not among them.
fn above(folder: &str) -> Vec<String> {
    let (path, not_folders) = match folder.split_once("://") {
        Some((_, bucket_and_prefix)) => (bucket_and_prefix.to_owned(), 1),
        None => (Path::new(folder).canonicalize().unwrap_or_default().to_string_lossy().into_owned(), 0),
    };
    path.split('/').filter(|name| !name.is_empty()).skip(not_folders).map(str::to_owned).collect()
}

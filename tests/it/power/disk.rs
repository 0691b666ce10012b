//! A record of a folder at every step, from which to work out what a power cut could leave of it.
//!
//! A file keeps the content that it had when it was last synced. Each name that has changed since its folder was last
//! synced may be the old one or the new, whatever became of the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use segmentd::system::Step;

/// With more changed names than this, only a few of them are tried one by one.
const MOST_SINGLED_OUT: usize = 12;

/// Each path, with its content if it is a file.
pub type Image = BTreeMap<PathBuf, Option<Arc<[u8]>>>;
/// A place in the source that syncs.
pub type SyncSite = (&'static str, u32);

type Inode = u64;
type Names = BTreeMap<String, Inode>;

#[derive(Clone, Default)]
struct Tree {
    folders: HashMap<Inode, Names>,
    files: HashMap<Inode, Arc<[u8]>>,
}

/// The folder just before one step.
pub struct Moment {
    tree: Tree,
    /// The site of a sync, and its inode unless it syncs everything.
    sync: Option<(SyncSite, Option<Inode>)>,
    /// Which operation of the story was under way. Once it has returned, the next one is.
    pub operation: usize,
}

pub struct Recording {
    root: PathBuf,
    pub moments: Vec<Moment>,
    pub operation: usize,
    /// Only syncs and marks are recorded, for a story with very many files.
    pub skips_writes: bool,
    /// Open, so that no inode's number is used twice.
    held: HashMap<Inode, File>,
}

/// What has been synced, as a recording is played back.
pub struct Durable {
    root: Inode,
    tree: Tree,
}

impl Recording {
    /// What the folder has now counts as durable.
    pub fn new(root: &Path) -> Recording {
        let mut recording = Recording {
            root: root.to_owned(),
            moments: vec![],
            operation: 0,
            skips_writes: false,
            held: HashMap::new(),
        };
        recording.mark();
        recording
    }

    pub fn record(&mut self, step: Step, path: &Path) {
        let sync = match step {
            Step::Sync(site) => Some(((site.file(), site.line()), Some(fs::metadata(path).unwrap().ino()))),
            Step::SyncAll(site) => Some(((site.file(), site.line()), None)),
            Step::Change | Step::Grow(_) if !self.skips_writes => None,
            _ => return,
        };
        self.push(sync);
    }

    /// Records a moment between steps.
    pub fn mark(&mut self) {
        self.push(None);
    }

    fn push(&mut self, sync: Option<(SyncSite, Option<Inode>)>) {
        let mut tree = Tree::default();
        self.read(&self.root.clone(), &mut tree);
        self.moments.push(Moment { tree, sync, operation: self.operation });
    }

    pub fn sync_sites(&self) -> BTreeSet<SyncSite> {
        self.moments.iter().filter_map(|moment| Some(moment.sync?.0)).collect()
    }

    pub fn start(&self) -> Durable {
        Durable { root: fs::metadata(&self.root).unwrap().ino(), tree: self.moments[0].tree.clone() }
    }

    /// It gives `None` for a path that another thread has just removed.
    fn read(&mut self, path: &Path, tree: &mut Tree) -> Option<Inode> {
        let file = File::open(path).ok()?;
        let (metadata, mut names) = (file.metadata().ok()?, Names::new());
        if metadata.is_dir() {
            for entry in fs::read_dir(path).ok()?.flatten() {
                let name = entry.file_name().into_string().unwrap();
                names.extend(self.read(&entry.path(), tree).map(|inode| (name, inode)));
            }
            tree.folders.insert(metadata.ino(), names);
        } else {
            tree.files.insert(metadata.ino(), fs::read(path).ok()?.into());
        }
        self.held.entry(metadata.ino()).or_insert(file);
        Some(metadata.ino())
    }
}

impl Durable {
    /// Takes the step that follows a moment, unless it is the sync that is left out.
    pub fn take_step(&mut self, moment: &Moment, left_out: Option<SyncSite>) {
        let Some((_, inode)) = moment.sync.filter(|(site, _)| Some(*site) != left_out) else { return };
        let is_synced = |candidate: &Inode| inode.is_none_or(|inode| inode == *candidate);
        let Tree { folders, files } = &moment.tree;
        self.tree
            .folders
            .extend(folders.iter().filter(|(at, _)| is_synced(at)).map(|(at, names)| (*at, names.clone())));
        self.tree.files.extend(files.iter().filter(|(at, _)| is_synced(at)).map(|(at, bytes)| (*at, bytes.clone())));
    }

    /// What a cut at this moment could leave: none of the changed names, all, only one, or all but one. With all of
    /// them, a file that has grown may also have half of its new bytes.
    pub fn images(&self, moment: &Moment) -> Vec<Image> {
        let (mut changed, none) = (vec![], Names::new());
        for (folder, now) in &moment.tree.folders {
            let synced = self.tree.folders.get(folder).unwrap_or(&none);
            let names = BTreeSet::from_iter(now.keys().chain(synced.keys()).filter(|name| !name.starts_with('.')));
            changed.extend(
                names.into_iter().filter(|name| now.get(*name) != synced.get(*name)).map(|name| (*folder, name)),
            );
        }
        // The names that are not checksums come first.
        changed.sort_by_key(|(_, name)| (name.len(), *name));
        let mut images = vec![self.image(moment, &|_| false, false), self.image(moment, &|_| true, false)];
        images.push(self.image(moment, &|_| true, true));
        for one in changed.iter().take(if changed.len() > MOST_SINGLED_OUT { 2 } else { MOST_SINGLED_OUT }) {
            images.push(self.image(moment, &|name| name == *one, false));
            images.push(self.image(moment, &|name| name != *one, false));
        }
        images
    }

    fn image(&self, moment: &Moment, is_kept: &dyn Fn((Inode, &String)) -> bool, is_torn: bool) -> Image {
        let (mut image, mut folders, none) = (Image::new(), vec![(PathBuf::new(), self.root)], Names::new());
        while let Some((path, folder)) = folders.pop() {
            let synced = self.tree.folders.get(&folder).unwrap_or(&none);
            let now = moment.tree.folders.get(&folder).unwrap_or(synced);
            for name in BTreeSet::from_iter(now.keys().chain(synced.keys()).filter(|name| !name.starts_with('.'))) {
                let Some(inode) = if is_kept((folder, name)) { now } else { synced }.get(name) else { continue };
                if moment.tree.folders.contains_key(inode) || self.tree.folders.contains_key(inode) {
                    image.insert(path.join(name), None);
                    folders.push((path.join(name), *inode));
                    continue;
                }
                let mut bytes = self.tree.files.get(inode).cloned().unwrap_or_default();
                if let Some(grown) = moment.tree.files.get(inode).filter(|now| is_torn && now.len() > bytes.len()) {
                    bytes = [&bytes[..], &grown[bytes.len()..bytes.len().midpoint(grown.len())]].concat().into();
                }
                image.insert(path.join(name), Some(bytes));
            }
        }
        image
    }
}

pub fn lay_out(image: &Image, folder: &Path) {
    for (path, bytes) in image {
        match bytes {
            Some(bytes) => fs::write(folder.join(path), bytes).unwrap(),
            None => fs::create_dir(folder.join(path)).unwrap(),
        }
    }
}

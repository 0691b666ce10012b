//! One server of the fleet, in this process, with a disk and a way to the bucket that can be made to fail.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{fs, os};

use segmentd::access::Exposure;
use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader};
use segmentd::model::{Clock, Environment};
use segmentd::node::{Node, Role, Setup};
use segmentd::replica::{Follower, Publisher};
use segmentd::settings::Settings;
use segmentd::store::{Store, Tuning};
use segmentd::system::Step;

use crate::harness::{bytes_in, copy_folder};
use crate::steps::{Watch, watch};

pub const MAX_LAG_S: i64 = 24 * 3600;
const SETTINGS: &str =
    "history_days = 2\n[accounts.all]\nfeeds = ['liveramp/*', 'events/*']\n[feeds.'liveramp/*']\nttl_days = 900";

pub struct Machine {
    folder: PathBuf,
    events_bytes: u64,
    pub node: Option<Arc<Node>>,
    pub wiring: Arc<Wiring>,
    /// The listeners whose opt-outs this machine's disk has been seen to have.
    pub has_read: BTreeSet<usize>,
    /// How many erases and unerases, and how many writes, it has been seen to have.
    pub known_erases: usize,
    pub known_writes: usize,
    /// The test has spoiled a file of this disk. Nothing else may damage one.
    pub is_spoiled: bool,
    is_backup_spoiled: bool,
    _watch: Watch,
}

#[derive(Default)]
pub struct Wiring {
    pub faults: Mutex<Faults>,
    pub changed: Condvar,
}

/// Each `_after` counts down steps of its kind.
#[derive(Default)]
pub struct Faults {
    pub dies_after: Option<u32>,
    pub is_dead: bool,
    /// One call fails, or its answer is lost.
    pub call_fails_after: Option<u32>,
    pub cut_off_after: Option<u32>,
    pub is_cut_off: bool,
    pub stalls_after: Option<u32>,
    pub is_stalled: bool,
    pub disk_bytes: Option<u64>,
}

impl Machine {
    /// It reaches `root/bucket` through a link of its own, which tells its calls from other machines'.
    pub fn new(root: &Path, name: &str, events_bytes: u64) -> Machine {
        let (folder, wiring) = (root.join(name), Arc::<Wiring>::default());
        fs::create_dir(&folder).unwrap();
        os::unix::fs::symlink("../bucket", folder.join("bucket")).unwrap();
        let (watched, data) = (wiring.clone(), folder.join("data"));
        let _watch = watch(&folder, move |step, _| watched.step(step, &data));
        Machine {
            folder,
            events_bytes,
            node: None,
            wiring,
            has_read: BTreeSet::new(),
            known_erases: 0,
            known_writes: 0,
            is_spoiled: false,
            is_backup_spoiled: false,
            _watch,
        }
    }

    pub fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    pub fn faults(&self) -> std::sync::MutexGuard<'_, Faults> {
        self.wiring.faults.lock().unwrap()
    }

    /// A loader has an inbox. It fails if the data folder cannot be opened.
    pub fn start(&mut self, inbox: Option<&Path>, clock: &Clock, grace: Duration) -> Result<(), String> {
        self.node = None;
        let tuning =
            Tuning { reserve_bytes: 256 << 10, live_share: 1.0, events_bytes: self.events_bytes, ..Tuning::default() };
        let store =
            Store::open(&self.data(), Environment::Prod, clock.clone(), tuning).map_err(|error| error.to_string())?;
        let open = |folder: &Path| Bucket::open(folder.to_str().unwrap()).unwrap();
        let (store, bucket) = (Arc::new(store), open(&self.folder.join("bucket")));
        let max_lag = Some(Duration::from_secs(MAX_LAG_S as u64));
        let role = match inbox {
            Some(inbox) => Role::Publishing(
                Loader::new(store.clone(), vec![open(inbox)], Default::default()),
                Box::new(Publisher::new(store, bucket, grace, max_lag)),
            ),
            None => {
                let follower = Follower::new(store, bucket, Duration::from_secs(1), max_lag);
                Role::Replica(Box::new(follower.map_err(|error| error.to_string())?), Default::default())
            }
        };
        let config = Config::new(Settings::parse(SETTINGS).unwrap(), &Config::default()).unwrap();
        let node = Node::new(role, Setup::new(config, Exposure::default()).unwrap(), None, Exposure::default());
        node.start();
        self.node = Some(node);
        Ok(())
    }

    pub fn lose_disk(&mut self) {
        self.node = None;
        self.has_read.clear();
        self.known_erases = 0;
        self.known_writes = 0;
        self.is_spoiled = false;
        self.faults().disk_bytes = None;
        let _ = fs::remove_dir_all(self.data());
    }

    pub fn back_up(&mut self) {
        self.is_backup_spoiled = self.is_spoiled;
        let _ = fs::remove_dir_all(self.folder.join("backup"));
        copy_folder(&self.data(), &self.folder.join("backup"));
    }

    pub fn restore(&mut self) {
        self.lose_disk();
        self.is_spoiled = self.is_backup_spoiled;
        copy_folder(&self.folder.join("backup"), &self.data());
    }

    pub fn fill_disk(&self, spare_bytes: u64) {
        self.faults().disk_bytes = Some(bytes_in(&self.data()) + spare_bytes);
    }
}

impl Wiring {
    fn step(&self, step: Step, data: &Path) -> io::Result<()> {
        let (mut faults, is_call) = (self.faults.lock().unwrap(), matches!(step, Step::Call | Step::Answer));
        if is_call && is_due(&mut faults.stalls_after) {
            faults.is_stalled = true;
            self.changed.notify_all();
        }
        faults = self.changed.wait_while(faults, |faults| faults.is_stalled).unwrap();
        faults.is_dead |= is_due(&mut faults.dies_after);
        faults.is_cut_off |= is_call && is_due(&mut faults.cut_off_after);
        match step {
            _ if faults.is_dead => Err(io::Error::other("the process is dead")),
            _ if is_call && (faults.is_cut_off || is_due(&mut faults.call_fails_after)) => {
                Err(ErrorKind::TimedOut.into())
            }
            Step::Grow(bytes) if faults.disk_bytes.is_some_and(|disk| bytes_in(data) + bytes > disk) => {
                Err(ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }
}

fn is_due(countdown: &mut Option<u32>) -> bool {
    let is_due = *countdown == Some(0);
    *countdown = countdown.and_then(|left| left.checked_sub(1));
    is_due
}

//! Drives two loaders and two replicas with random operations and faults, and holds every answer to a plain model.
//!
//! `SEGMENTD_FLEET_SEEDS=FROM..TO` chooses the seeds. A failure prints its seed and what led up to it.

mod erased;
mod machine;
mod operation;
mod plain;
mod written;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use segmentd::model::Clock;
use segmentd::node::Node;
use segmentd::store::{AuditId, verify};

use crate::harness::{copy_folder, files, flip_a_bit, gzip, uuid, write_once_files};
use crate::steps::scratch;
use machine::Machine;
use operation::{Operation, Outcome, call, start};
use plain::{FEEDS, File, LISTENERS, Promises, Shown, State};
use written::{Call, Effect};

const STEPS: usize = 90;
const LOADERS: [usize; 2] = [0, 1];
const REPLICAS: [usize; 2] = [2, 3];

struct World {
    machines: Vec<Option<Machine>>,
    root: tempfile::TempDir,
    random: Rng,
    clock: Clock,
    grace: Duration,
    promises: Promises,
    /// The loader that most calls go to.
    loader: usize,
    /// A published file that was spoiled. Until it is mended, the loader's disk has the only copy, and is left alone.
    spoiled: Option<PathBuf>,
    has_had_two_loaders: bool,
}

#[test]
fn no_acknowledged_change_is_undone_and_no_known_opt_out_is_served() {
    let seeds = std::env::var("SEGMENTD_FLEET_SEEDS").unwrap_or("0..40".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..STEPS).for_each(|_| world.undergo());
        world.settle();
        for replica in REPLICAS {
            world.must(replica, Operation::Start);
            world.must(replica, Operation::Scan);
            let [own, loaders] = [replica, world.loader].map(|at| world.node(at).unwrap().serving().version);
            assert_eq!(own, loaders, "the versions of a replica and its loader");
            assert!(Shown::by(&world.node(replica).unwrap()).unwrap().unavailable.is_empty());
        }
        world.check_all();
        world.check_audit();
    }
}

fn path(file: usize, feed: &str) -> String {
    format!("{}/lr_aaid_segments_20270102_{file:06}_1_part1.gz", feed.replace('/', "/onboarding/"))
}

impl World {
    fn new(seed: u64) -> World {
        let (root, mut random) = (scratch(), Rng::with_seed(seed));
        ["inbox", "bucket"].iter().for_each(|folder| fs::create_dir(root.path().join(folder)).unwrap());
        // With so little, a few writes already have to wait for a snapshot.
        let events_bytes = if seed.is_multiple_of(2) { 1500 } else { 256 << 20 };
        let machines = ["a", "b", "c", "d"].map(|name| Some(Machine::new(root.path(), name, events_bytes))).into();
        let grace = Duration::from_secs(if random.u8(..4) == 0 { 3600 } else { 0 });
        let promises = Promises { layer: [String::new()].into(), ..Promises::default() };
        let clock = Clock::fixed(1_798_891_200);
        let mut world = World {
            machines,
            root,
            random,
            clock,
            grace,
            promises,
            loader: 0,
            spoiled: None,
            has_had_two_loaders: false,
        };
        world.deliver();
        world.must(0, Operation::Start);
        world
    }

    fn undergo(&mut self) {
        let (replica, any) = (self.pick(&REPLICAS), self.random.usize(..4));
        match self.random.u32(..100) {
            0..42 => {
                let operation = self.operation();
                let at = if self.random.u8(..6) == 0 && self.node(1 - self.loader).is_some() {
                    1 - self.loader
                } else {
                    self.loader
                };
                self.with_faults(at, operation);
            }
            42..62 => {
                let operation = self.pick(&[Operation::Scan, Operation::Scan, Operation::Scan, Operation::Snapshot]);
                self.with_faults(replica, operation);
            }
            62..68 => self.deliver(),
            68..74 => {
                let at = self.pick(&[self.loader, replica]);
                self.with_faults(at, Operation::Start);
            }
            74..79 => self.pass_time(),
            79..82 => self.machine(any).back_up(),
            82..84 => self.machine(any).faults().is_cut_off ^= true,
            84..87 => {
                let spare_bytes = self.pick(&[0, 0, 1500]);
                println!("the disk of {any} fills");
                self.machine(any).fill_disk(spare_bytes);
            }
            87..89 => self.mend_wiring(),
            89..96 => self.replace_disk(any),
            96..98 => self.spoil_own_file(any),
            _ => self.spoil_published_file(),
        }
        self.check_all();
    }

    fn operation(&mut self) -> Operation {
        let (file, feed) = (self.random.usize(..self.promises.files.len()), self.pick(&FEEDS));
        match self.random.u32(..45) {
            0..6 => Operation::Erase(self.random.usize(1..LISTENERS)),
            // Few listeners are unerased, so that their erases and unerases meet.
            36..40 => Operation::Erase(self.random.usize(1..3)),
            40..45 => Operation::Unerase(self.random.usize(1..3)),
            6..11 => Operation::Scan,
            11..13 => Operation::Snapshot,
            13..15 => Operation::Withdraw(file),
            15..17 => Operation::Release(file),
            17 => Operation::Rebuild(feed),
            18 => Operation::Drop(feed),
            19 => Operation::SetLayer(self.random.u32(..)),
            20 => Operation::DropEvents,
            21..24 => Operation::Snapshot,
            _ => Operation::Write(Call::draw(&mut self.random)),
        }
    }

    fn deliver(&mut self) {
        let (number, feed) = (self.promises.files.len(), self.pick(&FEEDS));
        let listeners: BTreeSet<_> = (0..LISTENERS).filter(|listener| *listener == 0 || self.random.bool()).collect();
        println!("file {number} of {feed} arrives");
        let file = self.root.path().join("inbox").join(path(number, feed));
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, gzip(String::from_iter(listeners.iter().map(|at| format!("{}\t{number}\n", uuid(*at))))))
            .unwrap();
        self.promises.files.push(File { feed, listeners, state: State::Arrived });
    }

    fn pass_time(&mut self) {
        let hours = self.pick(&[1, 13, 25]);
        println!("{hours} hours pass");
        self.clock.pass(hours * 3600);
    }

    fn mend_wiring(&mut self) {
        self.machines.iter().flatten().for_each(|machine| *machine.faults() = Default::default());
    }

    /// A machine starts on an empty disk, on its backup, or as a second loader on what it has or on a replica's disk.
    fn replace_disk(&mut self, at: usize) {
        if LOADERS.contains(&at) && self.spoiled.is_some() {
            self.settle();
        }
        let (choice, replicas_disk) = (self.random.u8(..4), self.machine(REPLICAS[0]).data());
        let is_replicas_spoiled = self.machine(REPLICAS[0]).is_spoiled;
        println!("{at} gets disk {choice}");
        let machine = self.machine(at);
        match choice {
            0 => machine.lose_disk(),
            1 if LOADERS.contains(&at) => {
                machine.lose_disk();
                machine.is_spoiled = is_replicas_spoiled;
                copy_folder(&replicas_disk, &machine.data());
            }
            2 if LOADERS.contains(&at) => {}
            _ => machine.restore(),
        }
        if LOADERS.contains(&at) {
            self.loader = at;
        }
        self.with_faults(at, Operation::Start);
    }

    fn spoil_own_file(&mut self, at: usize) {
        if LOADERS.contains(&at) {
            self.settle();
        }
        let data = self.machine(at).data();
        self.machine(at).node = None;
        self.machine(at).is_spoiled = true;
        let candidates = [write_once_files(&data), vec![data.join("log"), data.join("manifest")]].concat();
        let file = self.pick(&candidates);
        println!("{file:?} is spoiled");
        if file.metadata().is_ok_and(|file| file.len() > 0) {
            flip_a_bit(&file, self.random.usize(..));
        }
    }

    fn spoil_published_file(&mut self) {
        self.settle();
        let mut candidates = files(&self.root.path().join("bucket"));
        let wanted = self.pick(&["chunks", "current", "feeds", "opt-outs", "events", "chunks"]);
        candidates.retain(|file| file.iter().any(|part| part == wanted));
        let Some(file) = self.random.choice(candidates) else { return };
        println!("{file:?} is spoiled");
        if self.random.bool() && !file.ends_with("current") {
            fs::remove_file(&file).unwrap();
        } else {
            flip_a_bit(&file, self.random.usize(20..));
        }
        self.spoiled = Some(file);
    }

    /// Ends every fault and does what the manual tells an operator to, after which one loader must be in step.
    fn settle(&mut self) {
        println!("settling");
        let at = self.loader;
        self.mend_wiring();
        self.machine(1 - at).node = None;
        if self.node(at).is_none() || self.perform(at, Operation::Scan) != Outcome::Acknowledged {
            self.must(at, Operation::Start);
        }
        // A loader that has started since the damage cannot see it in a pointer or a file of the right size.
        let is_chunk = |file: &PathBuf| file.parent().unwrap().ends_with("chunks");
        if let Some(file) = self.spoiled.take().filter(|file| !is_chunk(file)) {
            let _ = fs::remove_file(file);
        }
        if verify(&self.machine(at).data()).is_ok_and(|verified| !verified.faults.is_empty()) {
            assert!(self.machine(at).is_spoiled, "the loader has damaged its own disk");
            self.machine(at).lose_disk();
            self.must(at, Operation::Start);
        }
        self.must(at, Operation::Scan);
    }

    fn with_faults(&mut self, at: usize, operation: Operation) {
        let (choice, count) = (self.random.u32(..10), Some(self.random.u32(..60) >> self.random.u32(..3)));
        let mut faults = self.machine(at).faults();
        match choice {
            0 => faults.dies_after = count.map(|count| 2 * count),
            1 => faults.call_fails_after = count,
            2 => faults.cut_off_after = count,
            3 => faults.stalls_after = count,
            _ => {}
        }
        let was_cut_off = faults.is_cut_off;
        drop(faults);
        println!("fault {choice} after {count:?}");
        self.perform(at, operation);

        let machine = self.machine(at);
        let mut faults = machine.faults();
        let is_dead = faults.is_dead;
        *faults = machine::Faults { disk_bytes: faults.disk_bytes, is_cut_off: was_cut_off, ..Default::default() };
        drop(faults);
        if is_dead {
            machine.node = None;
        }
    }

    #[track_caller]
    fn must(&mut self, at: usize, operation: Operation) {
        assert_eq!(self.perform(at, operation), Outcome::Acknowledged, "{operation:?} on {at}, with no fault");
    }

    /// A machine that is down is started in place of the operation. While it is stalled, the others go on.
    fn perform(&mut self, at: usize, operation: Operation) -> Outcome {
        let mut machine = self.machines[at].take().unwrap();
        self.has_had_two_loaders |= at == LOADERS[1];
        let operation = if machine.node.is_none() { Operation::Start } else { operation };
        let (erases_before, files_before) = (self.promises.erased.count(), self.promises.files.len());
        let erase_number = match operation {
            Operation::Erase(listener) => Some(self.promises.erased.begin(listener, true)),
            Operation::Unerase(listener) => Some(self.promises.erased.begin(listener, false)),
            _ => None,
        };
        if let Operation::SetLayer(body) = operation {
            self.promises.layer.insert(body.to_string());
        }
        let (written, unix_s) = (&mut self.promises.written, self.clock.unix_s());
        let write_number = match operation {
            Operation::Write(call) => Some(written.begin(Effect::Write(call), unix_s)),
            Operation::DropEvents => Some(written.begin(Effect::Drop, unix_s)),
            Operation::Erase(listener) => Some(written.begin(Effect::Erase(listener), unix_s)),
            _ => None,
        };
        let paths =
            Vec::from_iter(self.promises.files.iter().enumerate().map(|(number, file)| path(number, file.feed)));
        let inbox = LOADERS.contains(&at).then(|| self.root.path().join("inbox"));
        let (clock, grace, wiring, mut has_stalled) = (self.clock.clone(), self.grace, machine.wiring.clone(), false);
        let outcome = std::thread::scope(|scope| {
            let work = scope.spawn(|| match (operation, &machine.node) {
                (Operation::Start, _) | (_, None) => start(&mut machine, inbox.as_deref(), &clock, grace),
                (_, Some(node)) => call(node, operation, &paths, erases_before),
            });
            while !work.is_finished() {
                let faults = wiring.faults.lock().unwrap();
                if wiring.changed.wait_timeout(faults, Duration::from_millis(1)).unwrap().0.is_stalled {
                    has_stalled = true;
                    // The change may be published already, though its caller has yet to hear so.
                    println!("{at} stalls in {operation:?}");
                    self.record(operation, &Outcome::Unknown(String::new()), inbox.is_some().then_some(files_before));
                    let others = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.go_on_without(at)));
                    wiring.faults.lock().unwrap().is_stalled = false;
                    wiring.changed.notify_all();
                    others.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                }
            }
            work.join().unwrap()
        });
        println!("{at}: {operation:?}: {outcome:?}");
        self.record(operation, &outcome, inbox.is_some().then_some(files_before));
        if let Some(number) = write_number.filter(|_| outcome == Outcome::Acknowledged) {
            self.promises.written.acknowledge(number, self.clock.unix_s());
        }

        if let Some(number) = erase_number.filter(|_| outcome == Outcome::Acknowledged) {
            self.promises.erased.acknowledge(number, self.clock.unix_s());
        }

        let shown = machine.node.as_deref().and_then(Shown::by).filter(|_| outcome == Outcome::Acknowledged);
        if let Some(shown) = shown.filter(|_| !matches!(operation, Operation::Snapshot | Operation::Start)) {
            machine.known_erases = if has_stalled { erases_before } else { self.promises.erased.count() };
            self.promises.check_log(&shown, machine.known_erases, unix_s);
            if !has_stalled {
                machine.known_writes = self.promises.written.acknowledged();
            }
            if !has_stalled && write_number.is_none() && erase_number.is_none() {
                self.promises.check_feeds(&shown);
            }
        }
        if matches!(&outcome, Outcome::Unknown(why) if why.contains("so this one stops")) {
            assert!(self.has_had_two_loaders, "a loader that was never replaced stopped");
            machine.node = None;
        }
        self.machines[at] = Some(machine);
        outcome
    }

    /// Enough happens for the chunk that the stalled machine waits for, or means to write, to come and go.
    fn go_on_without(&mut self, stalled: usize) {
        if self.spoiled.is_some() && LOADERS.contains(&stalled) {
            return;
        }
        if stalled == self.loader {
            self.loader = 1 - stalled;
            self.perform(self.loader, Operation::Start);
        }
        for _ in 0..self.random.usize(1..3) {
            let listener = if self.random.bool() { self.random.usize(1..LISTENERS) } else { 1 };
            let write = Operation::Write(Call::draw(&mut self.random));
            for operation in [Operation::Erase(listener), write, Operation::Snapshot, Operation::Scan] {
                self.perform(self.loader, operation);
            }
        }
        if self.random.u8(..3) == 0 {
            self.pass_time();
        }
    }

    /// For a loader, `files` is how many had arrived when the operation began.
    fn record(&mut self, operation: Operation, outcome: &Outcome, files: Option<usize>) {
        let (promises, is_done) = (&mut self.promises, *outcome == Outcome::Acknowledged);
        let Some(files) = files.filter(|_| *outcome != Outcome::Refused) else { return };
        let change = |file: &mut File, to| file.state = if is_done || file.state == to { to } else { State::Unsure };
        match operation {
            Operation::Scan if is_done => {
                let arrived = promises.files[..files].iter_mut().filter(|file| file.state == State::Arrived);
                arrived.for_each(|file| file.state = State::In);
            }
            Operation::Withdraw(file) => change(&mut promises.files[file], State::Out),
            Operation::Release(file) => change(&mut promises.files[file], State::In),
            Operation::Drop(feed) => {
                promises.files.iter_mut().filter(|file| file.feed == feed).for_each(|file| change(file, State::Out));
            }
            Operation::SetLayer(body) if is_done => promises.layer = [body.to_string()].into(),
            _ => {}
        }
    }

    fn check_all(&mut self) {
        for machine in self.machines.iter_mut().flatten() {
            if let Some(shown) = machine.node.as_deref().and_then(Shown::by) {
                self.promises.check_any(&shown, &machine.has_read, machine.known_erases, self.clock.unix_s());
                self.promises.check_events(&shown, machine.known_writes, self.clock.unix_s());
                machine.has_read = shown.erased;
            }
        }
    }

    fn check_audit(&self) {
        let (loader, mut missing) = (self.node(self.loader).unwrap(), self.promises.erased.acknowledged());
        assert_eq!(loader.gather_audit().unwrap(), [""; 0]);
        loader.store().log().audit().list(&AuditId::default(), |_, act| {
            missing.remove(&act.subject.parse().unwrap());
            true
        });
        assert!(missing.is_empty(), "the audit lacks {missing:?}");
    }

    fn machine(&mut self, at: usize) -> &mut Machine {
        self.machines[at].as_mut().unwrap()
    }

    fn node(&self, at: usize) -> Option<std::sync::Arc<Node>> {
        self.machines[at].as_ref()?.node.clone()
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.random.choice(choices).unwrap().clone()
    }
}

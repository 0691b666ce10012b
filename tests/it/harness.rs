//! A scratch site with an inbox and a data folder, and the real binary run against it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::{Pid, Resource, Signal, kill_process};
use segmentd::grpc::client::{Client, Target};
use serde_json::Value;
use tempfile::TempDir;

pub const ACCOUNT: &str = "12345";
pub const FEED: &str = "triton/Acme/12345";
pub const ANN: &str = "90468516-427e-453b-b8f7-fee93c539f76";
pub const BOB: &str = "46ab0a92-8497-46dd-b70a-d640a225ec24";
pub const CAT: &str = "2792c5ca-b8fa-11e2-99a7-14109fd63bf9";
pub const TAXONOMY: &str = "prod/Acme/12345/taxonomy/20270101/20270101.001.taxonomy.tsv.gz";

pub struct Site {
    folder: TempDir,
    /// What `load` and `serve` get as `--now`.
    pub now: String,
}

/// A child process that is killed when the test ends, however it ends.
pub struct Server {
    child: Child,
    pub grpc: String,
    pub http: String,
    /// What `run` and `client` send.
    pub token: String,
    /// What it printed once it listened.
    pub printed: Value,
    log: PathBuf,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// The path of a Triton listener file of [`FEED`], from its name without the endings: `full.20270101.001.gaid`.
pub fn triton(name: &str) -> String {
    format!("prod/Acme/12345/segments/{}/{name}.tsv.gz", name.split('.').nth(1).unwrap())
}

/// A distinct mobile id's value.
pub fn uuid(number: usize) -> String {
    format!("{number:08x}-0000-4000-8000-00000000cafe")
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(vec![], Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn segmentd() -> Command {
    // The heavy tests are run against an optimised build.
    isolated(std::env::var_os("SEGMENTD_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_segmentd").into()))
}

/// A program that is kept from the machine's own settings and from any address but loopback.
pub fn isolated(binary: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(binary);
    command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").stdin(Stdio::null());
    command
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The first of these programs that is installed. Outside CI, a test goes without one that is not.
pub fn on_path(names: &[&str]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = names.iter().flat_map(|name| std::env::split_paths(&path).map(move |folder| folder.join(name)));
    places.find(|place| place.is_file()).or_else(|| go_without(&format!("{} on PATH", names[0])))
}

/// Python, if it has these modules.
pub fn python_with(modules: &str) -> Option<PathBuf> {
    let python = on_path(&["python3"])?;
    let has_them = run(Command::new(&python).args(["-c", &format!("import {modules}")])).code == 0;
    has_them.then_some(python).or_else(|| go_without(&format!("Python with {modules}")))
}

fn go_without(what: &str) -> Option<PathBuf> {
    assert!(std::env::var_os("CI").is_none(), "CI needs {what}");
    // Not `eprintln!`, which a passing test hides.
    let _ = writeln!(std::io::stderr(), "skipped a test that needs {what}");
    None
}

/// Every file under a folder.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
}

pub fn with_ending(folder: &Path, ending: &str) -> Vec<PathBuf> {
    files(folder).into_iter().filter(|path| path.to_str().unwrap().ends_with(ending)).collect()
}

pub fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

/// Copies a folder's files, but for a data folder's lock and reserve.
pub fn copy_folder(from: &Path, to: &Path) {
    for file in files(from).into_iter().filter(|file| !file.ends_with("lock") && !file.ends_with("reserve")) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, fs::read(file).unwrap()).unwrap();
    }
}

/// Spoils the byte at `at`, counted round and round the file.
pub fn flip_a_bit(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = at % bytes.len();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// A data folder's files but for the few that have names of their own, such as the manifest and the log.
pub fn write_once_files(data: &Path) -> Vec<PathBuf> {
    let own_names =
        ["lock", "manifest", "log", "reserve", "replica", "confirmed", "publishes-to"].map(|name| data.join(name));
    files(data).into_iter().filter(|file| !own_names.contains(file)).collect()
}

impl Site {
    /// An empty inbox, on 2027-01-02.
    pub fn new() -> Site {
        let site = Site { folder: TempDir::new().unwrap(), now: "2027-01-02T12:00:00Z".into() };
        fs::create_dir(site.inbox()).unwrap();
        site.settings("");
        site
    }

    /// With a taxonomy in which segments 1 to 9 are active.
    pub fn with_taxonomy() -> Site {
        let site = Site::new();
        site.deliver(TAXONOMY, (1..=9).map(|id| format!("{id}\tSegment {id}\t1.{id}0\tActive\n")).collect::<String>());
        site
    }

    /// Moves a site that has loaded nothing yet to memory, if the system can, for tests that sync thousands of times.
    pub fn in_memory(self) -> Site {
        let Ok(folder) = TempDir::new_in("/dev/shm") else { return self };
        let site = Site { folder, now: self.now.clone() };
        fs::create_dir(site.inbox()).unwrap();
        for file in files(self.folder.path()) {
            site.write(file.strip_prefix(self.folder.path()).unwrap().to_str().unwrap(), fs::read(&file).unwrap());
        }
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn inbox(&self) -> PathBuf {
        self.path("inbox")
    }

    pub fn data(&self) -> PathBuf {
        self.path("data")
    }

    pub fn settings(&self, toml: &str) {
        self.write("segmentd.toml", toml);
    }

    /// Writes a file of the site at once, and returns its whole path.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let (path, partial) = (self.path(name), self.path(".partial"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&partial, bytes).unwrap();
        fs::rename(partial, &path).unwrap();
        path
    }

    /// Drops a file in the inbox, gzipped if its name says so.
    pub fn deliver(&self, path: &str, text: impl AsRef<[u8]>) {
        self.deliver_bytes(path, if path.ends_with(".gz") { gzip(text) } else { text.as_ref().to_vec() });
    }

    pub fn deliver_bytes(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.write(&format!("inbox/{path}"), bytes);
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.inbox().join(path)).unwrap();
    }

    /// `load` or `serve`, with this site's folders, settings and clock.
    pub fn command(&self, name: &str) -> Command {
        let mut command = segmentd();
        command.arg(name).arg("--inbox").arg(self.inbox()).arg("--data").arg(self.data());
        command.arg("--config").arg(self.path("segmentd.toml")).args(["--now", &self.now]);
        command
    }

    pub fn load(&self) -> Ran {
        run(self.command("load").arg("--json"))
    }

    /// A server that is ready, and has scanned all that is in the inbox.
    pub fn serve(&self) -> Server {
        let server = Server::start(self.command("serve").args(["--scan-interval", "1h"]), self);
        server.wait_ready();
        let _ = server.client().reload();
        server
    }
}

impl Server {
    /// Starts `serve` or `demo` on free ports, and returns once it listens. Its log is kept in `site`.
    pub fn start(command: &mut Command, site: &Site) -> Server {
        Server::start_at(command, site, "127.0.0.1:0")
    }

    pub fn start_at(command: &mut Command, site: &Site, grpc: &str) -> Server {
        Server::try_start(command, site, grpc).unwrap_or_else(|ended| panic!("it did not start: {}", ended.stderr))
    }

    /// Like `start_at`, for a server that may end before it listens.
    pub fn try_start(command: &mut Command, site: &Site, grpc: &str) -> Result<Server, Ran> {
        let (log_file, log) = tempfile::NamedTempFile::with_suffix_in(".log", site.path("")).unwrap().keep().unwrap();
        command.args(["--listen", grpc, "--http-listen", "127.0.0.1:0", "--json"]);
        let mut child = command.stdout(Stdio::piped()).stderr(log_file).spawn().unwrap();
        let printed = serde_json::Deserializer::from_reader(child.stdout.as_mut().unwrap()).into_iter::<Value>().next();
        let mut server =
            Server { child, grpc: String::new(), http: String::new(), token: String::new(), printed: Value::Null, log };
        let Some(Ok(addresses)) = printed else {
            return Err(Ran { code: server.wait_exit().unwrap_or(-1), stdout: String::new(), stderr: server.log() });
        };
        (server.grpc, server.http) =
            (addresses["grpc"].as_str().unwrap().into(), addresses["http"].as_str().unwrap().into());
        server.printed = addresses;
        Ok(server)
    }

    pub fn wait_ready(&self) {
        wait_until("the server is ready", || self.get("/health/ready", &[]).0 == 200);
    }

    /// Waits for one or the other, and returns whether it is ready.
    pub fn is_ready_or_ends(&mut self) -> bool {
        let is_ready = |server: &Server| server.run(&["status", "--json"]).stdout.contains(r#""ready": true"#);
        wait_until("the server is ready or ends", || self.child.try_wait().unwrap().is_some() || is_ready(self));
        self.child.try_wait().unwrap().is_none()
    }

    pub fn client(&self) -> Client {
        Target::plain(&self.grpc).with_token(&self.token).connect().unwrap()
    }

    /// Runs a command that asks this server.
    pub fn run(&self, args: &[&str]) -> Ran {
        run(segmentd().args(args).args(["--server", &self.grpc]).env("SEGMENTD_TOKEN", &self.token))
    }

    pub fn reload(&self) -> Ran {
        self.run(&["reload", "--json"])
    }

    /// A listener's segments as `FEED:SEGMENT_ID`, sorted.
    pub fn lookup(&self, account: &str, ids: &[&str]) -> Vec<String> {
        let answer = self.client().lookup(account, &ids.iter().map(|id| id.to_string()).collect::<Vec<_>>()).unwrap();
        let feeds = answer.feeds.iter();
        let mut found: Vec<_> =
            feeds.flat_map(|feed| feed.segment_ids.iter().map(|id| format!("{}:{id}", feed.feed))).collect();
        found.sort();
        found
    }

    /// What [`ACCOUNT`] gets for a gaid, as `1,2,3`. Only feeds other than [`FEED`] are named.
    pub fn segments(&self, gaid: &str) -> String {
        self.lookup(ACCOUNT, &[&format!("gaid:{gaid}")]).join(",").replace(&format!("{FEED}:"), "")
    }

    /// An HTTP GET's status, and the whole response.
    pub fn get(&self, path: &str, headers: &[&str]) -> (u16, String) {
        let mut socket = TcpStream::connect(&self.http).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        write!(socket, "GET {path} HTTP/1.0\r\nHost: {}\r\n{headers}\r\n", self.http).unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response)
    }

    pub fn log(&self) -> String {
        BufReader::new(File::open(&self.log).unwrap()).lines().map(|line| line.unwrap() + "\n").collect()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn peak_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
    }

    /// Only Linux can limit another process. Elsewhere this does nothing.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn limit(&self, resource: Resource, current: Option<u64>) {
        #[cfg(target_os = "linux")]
        {
            let limit = rustix::process::Rlimit { current, maximum: None };
            rustix::process::prlimit(Some(Pid::from_child(&self.child)), resource, limit).unwrap();
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Its exit status, once it has ended.
    pub fn wait_exit(&mut self) -> Option<i32> {
        wait_until("the server ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON: {self:?}"))
    }

    /// The report on one delivery.
    #[track_caller]
    pub fn delivery(&self, path: &str) -> Value {
        let found =
            self.json()["deliveries"].as_array().unwrap().iter().find(|delivery| delivery["path"] == path).cloned();
        found.unwrap_or_else(|| panic!("no {path} in {self:?}"))
    }

    /// Asserts a delivery's state, and words that its reason must have.
    #[track_caller]
    pub fn assert_state(&self, path: &str, state: &str, words: &str) -> &Ran {
        let delivery = self.delivery(path);
        assert!(delivery["state"] == state && delivery["reason"].as_str().unwrap().contains(words), "{delivery:#}");
        self
    }

    /// Asserts the exit status, and words that stdout or stderr must have.
    #[track_caller]
    pub fn assert(&self, code: i32, words: &str) -> &Ran {
        assert!(self.code == code && (self.stdout.contains(words) || self.stderr.contains(words)), "{self:#?}");
        self
    }
}

//! A loader and replicas as real processes, and what the stories ask of them.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use http::Method;
use serde_json::Value;

use crate::harness::*;
use crate::s3_server::{S3Server, Seen};

pub const FULL: &str = "full.20270101.001.gaid";
pub const NEXT_FULL: &str = "full.20270102.001.gaid";

pub struct Fleet {
    pub site: Site,
    pub s3: S3Server,
    pub published: String,
    /// The program that the next servers run, if it is not this build.
    pub binary: Option<PathBuf>,
}

impl Fleet {
    pub fn in_s3() -> Fleet {
        let (site, s3) = (Site::with_taxonomy(), S3Server::start());
        let fleet = Fleet { published: s3.location("out"), site, s3, binary: None };
        fleet.deliver_full(FULL, "1,2");
        fleet
    }

    /// Replicas follow it through a link, which a test can take away.
    pub fn in_folder() -> Fleet {
        let fleet = Fleet::in_s3();
        std::os::unix::fs::symlink("out", fleet.site.path("out.link")).unwrap();
        Fleet { published: fleet.site.path("out").to_str().unwrap().into(), ..fleet }
    }

    /// With enough other listeners that one more row is a small delivery.
    pub fn deliver_full(&self, name: &str, segments: &str) {
        let listeners = (0..100).map(uuid).chain([ANN.into(), BOB.into()]);
        self.site.deliver(&triton(name), listeners.map(|id| format!("{id}\t{segments}\n")).collect::<String>());
    }

    pub fn back_up(&self, data: &str, copy: &str) {
        assert_eq!(run(Command::new("cp").arg("-a").arg(self.site.path(data)).arg(self.site.path(copy))).code, 0);
    }

    pub fn command(&self, data: &str) -> Command {
        let mut command = self.binary.as_ref().map_or_else(segmentd, isolated);
        command.args(["serve", "--scan-interval", "1h", "--now", &self.site.now, "--data"]).arg(self.site.path(data));
        self.s3.configure(&mut command);
        command
    }

    pub fn loader_command(&self, data: &str) -> Command {
        let mut command = self.command(data);
        command.args(["--publish", &self.published, "--inbox"]).arg(self.site.inbox());
        command
    }

    pub fn replica_command(&self, data: &str) -> Command {
        let link = if self.published.starts_with("s3://") { "" } else { ".link" };
        let mut command = self.command(data);
        command.args(["--follow", &format!("{}{link}", self.published), "--poll-interval", "30ms"]);
        command
    }

    /// While it is cut, a replica of a folder finds nothing published.
    pub fn set_link(&self, is_whole: bool) {
        let [link, away] = ["out.link", "out.away"].map(|name| self.site.path(name));
        if is_whole { std::fs::rename(away, link) } else { std::fs::rename(link, away) }.unwrap();
    }

    pub fn start_loader(&self, data: &str) -> Server {
        Server::start(&mut self.loader_command(data), &self.site)
    }

    pub fn start_replica(&self, data: &str) -> Server {
        Server::start(&mut self.replica_command(data), &self.site)
    }

    /// One that has scanned and published.
    pub fn loader(&self, data: &str) -> Server {
        let loader = self.start_loader(data);
        loader.wait_ready();
        assert_eq!(loader.client().reload().unwrap().errors, [""; 0]);
        loader
    }

    pub fn replica(&self, data: &str) -> Server {
        let replica = self.start_replica(data);
        replica.wait_ready();
        replica
    }
}

/// Tells a story while each replica is asked for a listener, who must always have segments, in versions that never
/// go back.
pub fn under_lookups(replicas: &[&Server], story: impl FnOnce()) {
    let ended = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        for &replica in replicas {
            scope.spawn(move || {
                let (client, mut version) = (replica.client(), 0);
                while !ended.load(Ordering::Relaxed) {
                    let answer = client.lookup(ACCOUNT, &[format!("gaid:{ANN}")]).unwrap();
                    assert!(answer.version >= version && answer.feeds.len() == 1, "after {version}: {answer:?}");
                    version = answer.version;
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            });
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(story));
        ended.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// Asserts the segments of Ann and Bob on every server, once the replicas have the loader's version.
#[track_caller]
pub fn assert_in_step(loader: &Server, replicas: &[&Server], segments: [&str; 2]) {
    for server in [&loader].into_iter().chain(replicas) {
        wait_until("a replica has the loader's version", || version(server) == version(loader));
        assert_eq!([server.segments(ANN), server.segments(BOB)], segments);
    }
}

#[track_caller]
pub fn assert_stops(mut loader: Server, words: &str) {
    assert_eq!(loader.wait_exit(), Some(1));
    assert!(loader.log().contains(words), "{}", loader.log());
}

#[track_caller]
pub fn erase(loader: &Server, gaid: &str) {
    loader.client().erase(vec![format!("gaid:{gaid}")]).unwrap();
}

#[track_caller]
pub fn wait_erased(server: &Server, gaid: &str) {
    wait_until("the opt-out has arrived", || server.segments(gaid).is_empty());
}

pub fn status(server: &Server) -> Value {
    server.run(&["status", "--json"]).json()
}

pub fn standing(server: &Server) -> Value {
    status(server)["fleet"].take()
}

pub fn version(server: &Server) -> u64 {
    status(server)["version"].as_u64().unwrap()
}

#[track_caller]
pub fn wait_error(server: &Server, words: &str) {
    wait_until(words, || status(server)["errors"].to_string().contains(words));
}

pub fn is_pointer_write(seen: &Seen) -> bool {
    seen.method == Method::PUT && seen.key == "out/current"
}

/// The endings of the files downloaded since the requests were last taken.
pub fn downloads(s3: &S3Server) -> Vec<String> {
    let requests = s3.take_requests().into_iter().filter(Seen::is_download);
    requests.filter_map(|seen| Some(seen.key.rsplit_once('.')?.1.to_owned())).collect()
}

//! The steady clients in `tests/`, which keep calling Lookup through the examples' own code and settings.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use super::pair::{NAME, Pair};
use crate::harness::{ACCOUNT, ANN, isolated, on_path, python_with};

pub const CALLERS: usize = 8;

/// A steady client that is installed.
pub struct Library {
    command: Command,
    is_java: bool,
}

/// A steady client that is asking for Ann. It is killed when the test ends.
pub struct Steady {
    child: Child,
    outcomes: Receiver<String>,
}

impl Library {
    pub fn grpc_go() -> Option<Library> {
        Some(Library { command: isolated(on_path(&["segmentd-steady-go"])?), is_java: false })
    }

    pub fn grpc_java() -> Option<Library> {
        let (mut command, jar) = (isolated(on_path(&["java"])?), on_path(&["segmentd-example.jar"])?);
        command
            .args(["--enable-native-access=ALL-UNNAMED", "-cp"])
            .arg(std::env::join_paths([&jar, jar.parent()?]).unwrap());
        Some(Library { command, is_java: true })
    }

    pub fn grpcio() -> Option<Library> {
        let (mut command, root) = (isolated(python_with("grpc, grpc_tools")?), env!("CARGO_MANIFEST_DIR"));
        command.arg(format!("{root}/tests/steady_client.py")).env("PYTHONPATH", format!("{root}/examples"));
        Some(Library { command, is_java: false })
    }

    pub fn call(mut self, pair: &Pair, deadline: Duration) -> Steady {
        if self.is_java {
            // grpc-java takes no DNS server from a target, but the JVM can look names up in a file.
            let hosts = pair.fleet.site.write("hosts", pair.hosts.map(|host| format!("{host} {NAME}\n")).concat());
            self.command.arg(format!("-Djdk.net.hosts.file={}", hosts.display()));
            self.command.args(["SteadyClient", &format!("dns:///{NAME}:{}", pair.port)]);
        } else {
            self.command.arg(pair.dns_target());
        }
        self.command.args([ACCOUNT, &format!("gaid:{ANN}"), &deadline.as_millis().to_string()]);
        let mut child = self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, outcomes) = channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Steady { child, outcomes }
    }
}

impl Steady {
    /// The outcome of the next call to end: its segments, or "failed:" and why.
    pub fn next(&self) -> String {
        self.outcomes.recv_timeout(Duration::from_secs(120)).expect("the client has stopped calling")
    }

    /// The outcomes that have not been taken yet.
    pub fn take(&self) -> Vec<String> {
        self.outcomes.try_iter().collect()
    }
}

impl Drop for Steady {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

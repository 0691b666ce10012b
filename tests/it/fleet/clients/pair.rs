//! Two replicas behind one DNS name, as a headless service gives them.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use crate::fleet::rig::Fleet;
use crate::harness::{Server, wait_until};

pub const NAME: &str = "segmentd.test";

pub struct Pair {
    pub replicas: [Server; 2],
    pub loader: Server,
    pub fleet: Fleet,
    /// One for each replica. Both listen on `port`.
    pub hosts: [Ipv4Addr; 2],
    pub port: u16,
    max_connection_age: &'static str,
}

impl Pair {
    pub fn start(max_connection_age: &'static str) -> Pair {
        // A replica keeps its port across a restart, so it has a loopback address that no other test binds.
        static PAIRS: AtomicU8 = AtomicU8::new(0);
        let network = PAIRS.fetch_add(1, Ordering::Relaxed);
        let hosts = [1, 2].map(|host| Ipv4Addr::new(127, 7, network, host));
        let fleet = Fleet::in_folder();
        let loader = fleet.loader("data");
        let first = start_replica(&fleet, hosts[0], 0, max_connection_age);
        let port = first.grpc.parse::<SocketAddr>().unwrap().port();
        let second = start_replica(&fleet, hosts[1], port, max_connection_age);
        Pair { replicas: [first, second], loader, fleet, hosts, port, max_connection_age }
    }

    /// A gRPC target that names a DNS server of its own, on loopback.
    pub fn dns_target(&self) -> String {
        let (socket, hosts) = (UdpSocket::bind("127.0.0.1:0").unwrap(), self.hosts);
        let target = format!("dns://{}/{NAME}:{}", socket.local_addr().unwrap(), self.port);
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        std::thread::spawn(move || {
            let mut query = [0; 1500];
            while let Ok((length, asker)) = socket.recv_from(&mut query) {
                let _ = socket.send_to(&dns_answer(&query[..length], hosts), asker);
            }
        });
        target
    }

    pub fn stop(&mut self, index: usize) {
        self.replicas[index].signal(Signal::TERM);
        assert_eq!(self.replicas[index].wait_exit(), Some(0));
    }

    pub fn start_again(&mut self, index: usize) {
        self.replicas[index] = start_replica(&self.fleet, self.hosts[index], self.port, self.max_connection_age);
    }

    /// Restarts each replica in turn, under a client's calls. As a rollout does, it leaves the client time to find the
    /// new replica before it stops the next.
    pub fn roll(&mut self) {
        self.wait_for_steady_calls();
        for index in [0, 1] {
            self.stop(index);
            self.start_again(index);
            self.wait_for_steady_calls();
        }
    }

    /// Waits until each replica has answered 500 more lookups. At the clients' pace, several connections age meanwhile.
    pub fn wait_for_steady_calls(&self) {
        for replica in &self.replicas {
            let before = answered(replica, "Lookup");
            wait_until("the client calls a replica", || {
                std::thread::sleep(Duration::from_millis(50));
                answered(replica, "Lookup") >= before + 500
            });
        }
    }
}

/// How many calls of a method the server has answered with OK.
pub fn answered(server: &Server, method: &str) -> u64 {
    let (_, metrics) = server.get("/metrics", &[]);
    let labels = [format!("method=\"{method}\""), "code=\"OK\"".into()];
    let counts = metrics.lines().filter(|line| line.starts_with("segmentd_calls_total"));
    let wanted = counts.filter(|line| labels.iter().all(|label| line.contains(label)));
    wanted.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

fn start_replica(fleet: &Fleet, host: Ipv4Addr, port: u16, max_connection_age: &str) -> Server {
    let mut command = fleet.replica_command(&format!("replica-{host}"));
    command.args(["--max-connection-age", max_connection_age]);
    let replica = Server::start_at(&mut command, &fleet.site, &format!("{host}:{port}"));
    replica.wait_ready();
    replica
}

/// Answers a question for A records with the hosts, and any other with no record.
fn dns_answer(query: &[u8], hosts: [Ipv4Addr; 2]) -> Vec<u8> {
    const HEADER_BYTES: usize = 12;
    // A question is a name that ends in a zero, then two bytes of type and two of class.
    let type_at = HEADER_BYTES + query[HEADER_BYTES..].iter().position(|&byte| byte == 0).unwrap() + 1;
    let hosts = if query[type_at..type_at + 2] == [0, 1] { &hosts[..] } else { &[] };
    let mut answer = vec![query[0], query[1], 0x85, 0x80, 0, 1, 0, hosts.len() as u8, 0, 0, 0, 0];
    answer.extend(&query[HEADER_BYTES..type_at + 4]);
    for host in hosts {
        // The question's name, type A, class IN, 60 seconds to live, and four bytes of address.
        answer.extend([0xc0, HEADER_BYTES as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
        answer.extend(host.octets());
    }
    answer
}

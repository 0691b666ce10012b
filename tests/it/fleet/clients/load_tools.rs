//! ghz and h2load while connections age and replicas restart. Neither takes the shipped service config.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::thread::JoinHandle;

use prost::Message;
use segmentd::grpc::proto::LookupRequest;
use serde_json::json;

use super::pair::{Pair, answered};
use crate::harness::{ACCOUNT, ANN, FEED, isolated, on_path, run, wait_until};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const GOAWAY: u8 = 7;

/// One frame of HTTP/2.
struct Frame {
    kind: u8,
    stream: u32,
    payload: Vec<u8>,
}

#[test]
fn ghz_loses_no_call_to_ageing_or_a_rolling_restart() {
    const CALLS: u32 = 8_000;
    let Some(ghz) = on_path(&["ghz"]) else { return };
    let mut pair = Pair::start("300ms");
    let mut command = isolated(ghz);
    command.args(["--insecure", "--call", "segmentd.v1.LookupService.Lookup", "--lb-strategy", "round_robin"]);
    command.args(["--proto", concat!(env!("CARGO_MANIFEST_DIR"), "/proto/segmentd.proto")]);
    command.args(["--data", &json!({"account": ACCOUNT, "ids": [format!("gaid:{ANN}")]}).to_string()]);
    command.args(["--rps", "1000", "--concurrency", "8", "--total", &CALLS.to_string(), "--format", "json"]);
    command.arg(pair.dns_target());
    let mut reports = Vec::new();
    std::thread::scope(|scope| {
        // One run outlasts the restarts, unless the machine is busy.
        let restarts = scope.spawn(|| pair.roll());
        while !restarts.is_finished() {
            reports.push(run(&mut command).json());
        }
    });
    // ghz counts attempts. One that meets a GOAWAY is Unavailable in its report, though gRPC then makes the call on
    // another connection. A call has at most one attempt that is OK, so that count is the one to trust.
    for report in reports {
        assert_eq!(report["statusCodeDistribution"]["OK"], CALLS, "{}", report["errorDistribution"]);
    }
}

/// h2load never connects again, so each of its runs ends with its connection.
#[test]
fn h2load_has_an_answer_to_every_call_that_it_sent_before_ageing_or_a_restart() {
    let Some(h2load) = on_path(&["h2load"]) else { return };
    let ageing = Pair::start("300ms");
    for _ in 0..5 {
        H2load::start(&h2load, &ageing, 0).assert_all_answered();
    }

    let mut restarting = Pair::start("1h");
    for index in [0, 1, 0] {
        let h2load_run = H2load::start(&h2load, &restarting, index);
        wait_until("h2load is calling", || answered(&restarting.replicas[index], "Lookup") >= 500);
        restarting.stop(index);
        h2load_run.assert_all_answered();
        restarting.start_again(index);
    }
}

/// A run with 50 calls in flight on one connection, through a relay that keeps what each side sent.
struct H2load {
    printed: JoinHandle<String>,
    from_client: JoinHandle<Vec<u8>>,
    from_server: JoinHandle<Vec<u8>>,
}

impl H2load {
    fn start(program: &Path, pair: &Pair, index: usize) -> H2load {
        let request = LookupRequest { account: ACCOUNT.into(), ids: vec![format!("gaid:{ANN}")], ..Default::default() };
        let prefix = [0, 0, 0, 0, request.encoded_len() as u8];
        let body = pair.fleet.site.write("request", [&prefix[..], &request.encode_to_vec()].concat());
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut command = isolated(program);
        command.args(["--requests=200000", "--max-concurrent-streams=50", "--data"]).arg(body);
        command.args(["--connection-active-timeout=60", "-H", "content-type: application/grpc", "-H", "te: trailers"]);
        command.arg(format!("http://{}/segmentd.v1.LookupService/Lookup", relay.local_addr().unwrap()));
        let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let printed = std::thread::spawn(|| String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap());

        relay.set_nonblocking(true).unwrap();
        let mut client = None;
        wait_until("h2load connects", || {
            client = relay.accept().ok();
            client.is_some()
        });
        let (client, server) = (client.unwrap().0, TcpStream::connect(&pair.replicas[index].grpc).unwrap());
        H2load { printed, from_client: pass_on(&client, &server), from_server: pass_on(&server, &client) }
    }

    fn assert_all_answered(self) {
        let printed = self.printed.join().unwrap();
        let from_client = self.from_client.join().unwrap();
        let sent = frames(from_client.strip_prefix(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap());
        let calls: Vec<u32> = sent.iter().filter(|frame| frame.kind == HEADERS).map(|frame| frame.stream).collect();
        let received = frames(&self.from_server.join().unwrap());
        let goaway = received.iter().rfind(|frame| frame.kind == GOAWAY).expect("the server sent no GOAWAY");
        let (last_accepted, error) = (number(&goaway.payload[..4]), number(&goaway.payload[4..8]));
        assert_eq!(error, 0);
        assert!(calls.iter().all(|&stream| stream <= last_accepted), "the server turned calls away");

        // h2load knows only HTTP's status, which is 200 for a gRPC error too. So the answers are looked for here.
        let is_answer = |frame: &&Frame| frame.kind == DATA && String::from_utf8_lossy(&frame.payload).contains(FEED);
        assert_eq!(received.iter().filter(is_answer).count(), calls.len());
        assert!(printed.contains(&format!(" {} succeeded", calls.len())), "of {} calls: {printed}", calls.len());
    }
}

/// Copies one direction of a connection until it ends, and returns its bytes.
fn pass_on(from: &TcpStream, to: &TcpStream) -> JoinHandle<Vec<u8>> {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let (mut all, mut buffer) = (Vec::new(), [0; 16 << 10]);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            all.extend(&buffer[..length]);
            let _ = to.write_all(&buffer[..length]);
        }
        let _ = to.shutdown(Shutdown::Write);
        all
    })
}

fn frames(mut bytes: &[u8]) -> Vec<Frame> {
    let mut frames = Vec::new();
    while let Some((header, rest)) = bytes.split_first_chunk::<9>() {
        let (payload, rest) = rest.split_at(number(&header[..3]) as usize);
        frames.push(Frame { kind: header[3], stream: number(&header[5..]), payload: payload.to_vec() });
        bytes = rest;
    }
    frames
}

fn number(big_endian: &[u8]) -> u32 {
    big_endian.iter().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

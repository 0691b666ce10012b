//! What the server does for clients that compress, set deadlines, fall behind, or meet a connection's end.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use prost::Message;
use segmentd::grpc::client::Target;
use segmentd::grpc::load_client::{LoadClient, LoadRequest};
use segmentd::grpc::proto::{BatchLookupRequest, LookupResponse, ReachRequest};
use tonic::{Code, Status};

use crate::asking::*;
use crate::frames::*;
use crate::harness::*;
use crate::limits::{assert_goes_on, capped};

const LOOKUP: &str = "/segmentd.v1.LookupService/Lookup";
const STREAM: &str = "/segmentd.v1.LookupService/StreamLookup";
const BATCH: &str = "/segmentd.v1.LookupService/BatchLookup";
const REACH: &str = "/segmentd.v1.AudienceService/Reach";

/// Returns once the server has opened its windows.
fn connect(server: &Server) -> TcpStream {
    let mut socket = TcpStream::connect(&server.grpc).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(&preface()).unwrap();
    while Frame::read(&mut socket).unwrap().kind != WINDOW_UPDATE {}
    socket.write_all(&frame(SETTINGS, END, 0, &[])).unwrap();
    socket
}

fn about_ann() -> Vec<u8> {
    question(ACCOUNT, &[gaid(ANN)]).encode_to_vec()
}

/// Sends this many batches on a new connection, and reads no answer. The server may close it meanwhile.
fn stall(server: &Server, batches: u32, ids: Vec<String>) -> TcpStream {
    let request = BatchLookupRequest { account: SHOES.into(), ids, ..Default::default() }.encode_to_vec();
    let (mut socket, request) = (connect(server), message(false, &request));
    let call = |stream| [headers(stream, BATCH, &[]), data(stream, &request, true)].concat();
    _ = (0..batches).try_for_each(|number| socket.write_all(&call(2 * number + 1)));
    socket
}

/// Makes one call with any headers and bytes. With `ends` false the request is left unfinished.
fn call(server: &Server, path: &str, more: &[(&str, &str)], body: Vec<u8>, ends: bool) -> (Status, Vec<Vec<u8>>) {
    server.client().block_on(async {
        let socket = tokio::net::TcpStream::connect(&server.grpc).await.unwrap();
        let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::post(format!("http://segmentd{path}"));
        let request = more.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let (response, mut sending) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        sending.send_data(Bytes::from(body), ends).unwrap();
        let ((head, mut body), mut bytes) = (response.await.unwrap().into_parts(), vec![]);
        if let Some(status) = Status::from_header_map(&head.headers) {
            return (status, vec![]);
        }
        while let Some(data) = body.data().await {
            bytes.extend(data.unwrap());
        }
        (Status::from_header_map(&body.trailers().await.unwrap().unwrap()).unwrap(), take_messages(&mut &bytes[..]))
    })
}

fn count(server: &Server, method: &str, code: &str) -> u64 {
    let (metrics, labels) = (server.get("/metrics", &[]).1, format!("_count{{method=\"{method}\",code=\"{code}\"}} "));
    metrics.lines().find_map(|line| line.split_once(&labels)?.1.parse().ok()).unwrap_or(0)
}

#[test]
fn many_connections_that_never_read_stay_within_the_one_bound() {
    let (_site, server) = capped();
    // All of their answers would take 8 GB, and their requests alone take 344 MB.
    let _stalled = Vec::from_iter((0..40).map(|_| stall(&server, 1000, vec![gaid(CAT); 200])));
    wait_until("one is closed", || server.log().contains("closing a connection that is behind"));
    assert_goes_on(&server, 256 + 160);
}

#[test]
fn connections_that_have_stalled_make_room_for_a_large_answer() {
    let (_site, server) = capped();
    let ids = vec![gaid(BOB); 360];
    let _stalled = Vec::from_iter((1..=5).map(|held| {
        let socket = stall(&server, 1, ids.clone());
        wait_until("its answer is made", || count(&server, "BatchLookup", "OK") == held);
        socket
    }));
    wait_until("a large batch is answered", || batch(&server.client(), SHOES, &ids).is_ok());
    assert_eq!(server.log().matches("closing a connection that is behind").count(), 1);
    assert_goes_on(&server, 768);
}

#[test]
fn behind_an_unread_answer_a_lookup_is_answered_and_a_batch_keeps_its_deadline() {
    let (_site, server) = capped();
    let mut socket = stall(&server, 1, vec![gaid(BOB); 50]);
    wait_until("its answer is made", || count(&server, "BatchLookup", "OK") == 1);
    let call = |stream, path, more| [headers(stream, path, more), data(stream, &message(false, &about_ann()), true)];
    let calls = [call(3, BATCH, &[("grpc-timeout", "50m")]), call(5, BATCH, &[]), call(7, LOOKUP, &[])];
    socket.write_all(&calls.concat().concat()).unwrap();
    wait_until("the deadline passes", || count(&server, "BatchLookup", "DEADLINE_EXCEEDED") == 1);
    assert_eq!(["BatchLookup", "Lookup"].map(|method| count(&server, method, "OK")), [1, 1]);

    let open = |stream| frame(WINDOW_UPDATE, 0, stream, &(1_u32 << 30).to_be_bytes());
    socket.write_all(&[open(0), open(1)].concat()).unwrap();
    while !matches!(Frame::read(&mut socket).unwrap(), Frame { kind: DATA, stream: 5, .. }) {}
}

#[test]
fn unread_lists_of_segments_are_within_the_bound() {
    let (_site, server) = capped();
    let (mut socket, request) = (connect(&server), message(false, &question(SHOES, &[]).encode_to_vec()));
    let call =
        |stream| [headers(stream, "/segmentd.v1.AudienceService/ListSegments", &[]), data(stream, &request, true)];
    // Each answer has about 150 kB, so one connection's calls cannot reach its share by themselves.
    socket.write_all(&Vec::from_iter((1..60).step_by(2).flat_map(call)).concat()).unwrap();
    wait_until("they are answered", || count(&server, "ListSegments", "OK") == 30);
    socket.write_all(&[headers(61, BATCH, &[("grpc-timeout", "50m")]), data(61, &request, true)].concat()).unwrap();
    wait_until("they count as unread", || count(&server, "BatchLookup", "DEADLINE_EXCEEDED") == 1);
}

#[test]
fn open_calls_do_not_keep_their_headers() {
    let (_site, server) = capped();
    let names = Vec::from_iter((0..400).map(|number| format!("h{number}")));
    let many = Vec::from_iter(names.iter().map(|name| (name.as_str(), "")));
    let _open = [(); 3].map(|()| {
        let mut socket = connect(&server);
        let calls = (1..2000).step_by(2).flat_map(|stream| headers(stream, "/grpc.health.v1.Health/Check", &many));
        socket.write_all(&Vec::from_iter(calls.chain(frame(PING, 0, 0, &[0; 8])))).unwrap();
        while Frame::read(&mut socket).unwrap().kind != PING {}
        socket
    });
    assert_goes_on(&server, 130);
}

#[test]
fn counts_that_wait_their_turn_are_within_the_bound_and_have_deadlines() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), rows(50_000, "1,2"));
    let (server, expression) = (site.serve(), format!("{FEED}:1"));
    let request = ReachRequest { account: ACCOUNT.into(), expression, exact: true };
    let (mut backlog, small) = (connect(&server), message(false, &request.encode_to_vec()));
    for stream in (1..2000).step_by(2) {
        backlog.write_all(&[headers(stream, REACH, &[]), data(stream, &small, true)].concat()).unwrap();
    }

    assert_eq!(call(&server, REACH, &[("grpc-timeout", "20m")], small, true).0.code(), Code::DeadlineExceeded);
    assert_eq!(count(&server, "Reach", "DEADLINE_EXCEEDED"), 1);
    let (client, large) = (server.client(), ReachRequest { expression: "x".repeat(4_000_000), ..request });
    let calls = (0..60).map(|_| async { client.audiences().reach(large.clone()).await });
    let first = client.block_on(FuturesUnordered::from_iter(calls).next()).unwrap();
    assert_eq!(first.unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn a_deadline_that_passes_in_the_server_is_named_and_counted() {
    let (_site, server) = capped();
    let request = message(false, &about_ann());
    let code = |path, timeout, ends| call(&server, path, &[("grpc-timeout", timeout)], request.clone(), ends).0.code();
    assert_eq!([code(LOOKUP, "1n", true), code(LOOKUP, "20m", false)], [Code::DeadlineExceeded; 2]);
    assert_eq!(code(STREAM, "20m", false), Code::DeadlineExceeded);
    assert_eq!([code(LOOKUP, "99999999H", true), code(LOOKUP, "soon", true)], [Code::Ok; 2]);
    assert_eq!(["Lookup", "StreamLookup"].map(|method| count(&server, method, "DEADLINE_EXCEEDED")), [2, 1]);
}

#[test]
fn compressed_requests_are_answered_within_the_limit_on_size() {
    let (_site, server) = capped();
    let ask = |path, encoding, body: Vec<u8>| call(&server, path, &[("grpc-encoding", encoding)], body, true);
    let (packed, plain) = (message(true, &gzip(about_ann())), message(false, &about_ann()));
    for (path, body, answers) in [(LOOKUP, packed.clone(), 1), (STREAM, [&packed[..], &plain, &packed].concat(), 3)] {
        let (status, messages) = ask(path, "gzip", body);
        let segments = messages.iter().map(|bytes| joined(&LookupResponse::decode(&bytes[..]).unwrap().feeds));
        assert_eq!((status.code(), Vec::from_iter(segments)), (Code::Ok, vec!["1".to_owned(); answers]));
    }
    assert_eq!(ask("/grpc.health.v1.Health/Check", "gzip", message(true, &gzip(""))).1, [[8, 1]]);
    for (encoding, body, code) in [
        ("gzip", message(true, &gzip(vec![0; (4 << 20) + 1])), Code::OutOfRange),
        ("gzip", message(true, &about_ann()), Code::InvalidArgument),
        ("br", packed.clone(), Code::Unimplemented),
        ("identity", packed, Code::Internal),
        ("identity", plain.repeat(2), Code::Internal),
        ("identity", plain[..9].to_vec(), Code::Internal),
    ] {
        assert_eq!(ask(LOOKUP, encoding, body).0.code(), code, "{encoding}");
    }
}

#[test]
fn streams_that_back_up_on_one_connection_wait_and_lose_nothing() {
    const REQUESTS: usize = 4_500;
    let (_site, server) = capped();
    let (mut socket, request) = (connect(&server), message(false, &about_ann()));
    let streams = Vec::from_iter((1..24).step_by(2));
    for &stream in &streams {
        let requests = data(stream, &request, false).repeat(REQUESTS);
        socket.write_all(&[headers(stream, STREAM, &[]), requests, data(stream, &[], true)].concat()).unwrap();
    }
    for &stream in [0].iter().chain(&streams) {
        socket.write_all(&frame(WINDOW_UPDATE, 0, stream, &(1_u32 << 30).to_be_bytes())).unwrap();
    }
    let (mut answers, mut ended) = (vec![vec![]; 24], 0);
    while ended < streams.len() {
        let Frame { kind, flags, stream, payload } = Frame::read(&mut socket).unwrap();
        assert_ne!(kind, GOAWAY);
        answers[stream as usize].extend(payload.into_iter().filter(|_| kind == DATA));
        ended += usize::from(kind == HEADERS && flags & END != 0);
    }
    assert!(streams.iter().all(|&stream| take_messages(&mut &answers[stream as usize][..]).len() == REQUESTS));
}

fn ageing(age: &str) -> (Site, Server) {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    let server = Server::start(site.command("serve").args(["--max-connection-age", age]), &site);
    server.wait_ready();
    (site, server)
}

#[test]
fn a_call_that_crosses_the_goaway_costs_no_other_call_its_answer() {
    // With 200 ids the answer is still being sent when the connection ages out.
    [1, 200].into_iter().for_each(cross_the_goaway);
}

fn cross_the_goaway(batch_ids: usize) {
    let (site, server) = capped();
    drop(server);
    let server = Server::start(site.command("serve").args(["--max-connection-age", "2s"]), &site);
    server.wait_ready();
    let (mut socket, request) = (stall(&server, 1, vec![gaid(BOB); batch_ids]), message(false, &about_ann()));
    let open = |stream| frame(WINDOW_UPDATE, 0, stream, &(1_u32 << 30).to_be_bytes());
    socket.write_all(&[open(0), open(1), headers(3, LOOKUP, &[])].concat()).unwrap();
    // A younger connection's GOAWAY shows that this one has had its own.
    std::thread::sleep(Duration::from_millis(200));
    let mut younger = connect(&server);
    while Frame::read(&mut younger).unwrap().kind != GOAWAY {}
    while Frame::read(&mut socket).unwrap().kind != GOAWAY {}

    // As grpcio does: it answers a PING that came with the GOAWAY, and then sends the call that it had queued.
    socket.set_nonblocking(true).unwrap();
    let mut next = [0; 4];
    let has_ping = socket.peek(&mut next).is_ok() && next[3] == PING;
    socket.set_nonblocking(false).unwrap();
    let pong = if has_ping { frame(PING, END, 0, &Frame::read(&mut socket).unwrap().payload) } else { vec![] };
    let queued = [headers(5, LOOKUP, &[]), frame(WINDOW_UPDATE, 0, 5, &[0, 0, 0, 5]), data(5, &request, true)];
    socket.write_all(&[pong, queued.concat(), data(3, &request, true)].concat()).unwrap();

    let (mut answered, mut farewells) = (BTreeSet::from([1]), vec![]);
    while let Some(Frame { kind, stream, payload, .. }) = Frame::read(&mut socket) {
        match kind {
            DATA => _ = answered.insert(stream),
            PING => socket.write_all(&frame(PING, END, 0, &payload)).unwrap(),
            GOAWAY => farewells.push(payload),
            _ => {}
        }
    }
    // The last GOAWAY names stream 5, and no error.
    assert_eq!((answered, farewells), ([1, 3, 5].into(), vec![vec![0, 0, 0, 5, 0, 0, 0, 0]]));
}

#[test]
fn an_aged_stream_ends_as_unavailable_and_the_load_tester_opens_another() {
    let (_site, server) = ageing("200ms");
    let (mut stream, client) = (Stream::open(&server), server.client());
    assert_eq!(joined(&stream.ask(ACCOUNT, &gaid(ANN)).unwrap().feeds), "1");
    assert_eq!(stream.receive().unwrap_err().code(), Code::Unavailable);

    let (caller, started) =
        (client.block_on(LoadClient::connect(&Target::plain(&server.grpc))).unwrap(), Instant::now());
    while started.elapsed() < Duration::from_secs(3) {
        let asks = (0..20).map(|_| caller.ask(LoadRequest::StreamLookup(question(ACCOUNT, &[gaid(ANN)]))));
        assert_eq!(client.block_on(futures_util::future::try_join_all(asks)).unwrap(), [1; 20]);
    }
}

#[test]
fn whatever_a_client_sends_gets_sound_answers_or_none() {
    let mut random = fastrand::Rng::with_seed(1);
    let answers = (0..300).map(|_| crate::played::play(&Vec::from_iter((0..600).map(|_| random.u8(..)))));
    assert!(answers.sum::<usize>() > 100);
}

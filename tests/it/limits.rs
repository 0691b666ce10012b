//! Each stated limit, against a server that may have 2 GiB: a clear refusal, and then answers as before.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Resource;
use segmentd::grpc::client::Client;
use tokio_stream::StreamExt;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::asking::*;
use crate::harness::*;

/// In [`SHOES`], Bob has an answer of about 120 kB, and Cat one of 1 kB.
pub fn capped() -> (Site, Server) {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    let segments = |count| (0..count).map(|number| format!("{number:0120},")).collect::<String>();
    site.deliver(&shoes("aaid", 1), format!("{BOB}\t{}\n{CAT}\t{}", segments(1000), segments(8)));
    let server = site.serve();
    server.limit(Resource::Data, Some(2 << 30));
    (site, server)
}

#[track_caller]
pub fn assert_goes_on(server: &Server, within_mib: u64) {
    assert_eq!(server.segments(ANN), "1");
    assert!(server.peak_mib() < within_mib, "its peak was {} MiB", server.peak_mib());
}

fn assert_rejected(bytes: Vec<u8>, words: &str) {
    let ((site, server), path) = (capped(), triton("full.20270102.001.gaid"));
    site.deliver_bytes(&path, [gzip(format!("{ANN}\t2\n")), bytes].concat());
    server.reload().assert_state(&path, "REJECTED", words);
    site.deliver(&path, format!("{BOB}\t3"));
    assert_eq!((server.reload().code, &*server.segments(BOB)), (0, "3"));
    assert_goes_on(&server, 512);
}

#[test]
fn a_line_of_gigabytes_is_rejected() {
    assert_rejected(gzip(vec![b'7'; 1 << 20]).repeat(3000), "longer than 1 MiB");
}

#[test]
fn more_than_a_million_segment_ids_are_rejected() {
    let row = |row: usize| format!("{}\t{}\n", uuid(row), (0..1000).map(|n| format!("{row}-{n},")).collect::<String>());
    assert_rejected(gzip((0..1001).map(row).collect::<String>()), "million");
}

#[test]
#[ignore = "it inflates 1 GiB: set SEGMENTD_TEST_BINARY to an optimised build"]
fn a_file_that_inflates_without_end_is_rejected() {
    let mut encoder = flate2::write::GzEncoder::new(vec![], flate2::Compression::best());
    std::io::Write::write_all(&mut encoder, format!("{ANN}\t2,3,4\n").repeat(100_000).as_bytes()).unwrap();
    assert_rejected(encoder.finish().unwrap().repeat(2000), "200 times");
}

#[test]
fn calls_are_answered_up_to_their_limits_and_refused_past_them() {
    let (_site, server) = capped();
    let (client, ids, segments) = (server.client(), gaids(10_001), vec![format!("{FEED}:1"); 10_001]);
    assert!(client.lookup(ACCOUNT, &ids[..64]).is_ok());
    assert_eq!(batch(&client, ACCOUNT, &ids[1..]).unwrap().listeners.len(), 10_000);
    assert_eq!(is_member(&client, &[gaid(ANN)], &segments[1..]).unwrap().members, [true; 10_000]);
    let past = |limit| format!("INVALID_ARGUMENT: this call takes at most {limit}");
    assert_fails(client.lookup(ACCOUNT, &ids[..65]), &past("64 ids"));
    assert_fails(client.explain(ACCOUNT, &ids[..65]), &past("64 ids"));
    assert_fails(is_member(&client, &ids[..65], &[]), &past("64 ids"));
    assert_fails(batch(&client, ACCOUNT, &ids), &past("10000 ids"));
    assert_fails(is_member(&client, &[], &segments), &past("10000 segments"));
    assert_fails(client.erase(vec![gaid(ANN); 100_001]), &past("100000 ids"));
    assert_fails(client.lookup(ACCOUNT, &["x".repeat(4 << 20)]), "OUT_OF_RANGE");
    assert_fails(client.withdraw(&"x".repeat(64 << 20)), "OUT_OF_RANGE");
    let health = HealthCheckRequest { service: "x".repeat(5000) };
    assert_fails(client.wait(HealthClient::new(client.channel()).check(health)), "OUT_OF_RANGE");
    assert_fails(batch(&client, SHOES, &vec![gaid(BOB); 10_000]), "RESOURCE_EXHAUSTED: the answer would pass 64 MiB");
    assert_goes_on(&server, 512);
}

#[test]
fn streams_whose_clients_never_read_stall_and_hold_bounded_memory() {
    let (_site, server) = capped();
    let (client, sent) = (server.client(), Arc::new(AtomicUsize::new(0)));
    let open = |_| {
        let (sent, request) = (sent.clone(), question(SHOES, &[gaid(BOB), "x".repeat(1000)]));
        let endless = tokio_stream::iter(0..).map(move |_: u64| {
            sent.fetch_add(1, Ordering::SeqCst);
            request.clone()
        });
        client.wait(client.lookups().stream_lookup(endless)).unwrap()
    };
    let _unread: Vec<_> = (0..20).map(open).collect();
    wait_until("the server stops reading", || {
        let before = sent.load(Ordering::SeqCst);
        client.block_on(async { tokio::time::sleep(Duration::from_millis(300)).await });
        sent.load(Ordering::SeqCst) == before
    });
    // To answer all that was sent would have taken gigabytes.
    assert!(sent.load(Ordering::SeqCst) > 2000);
    assert_goes_on(&server, 256);
}

#[test]
fn streams_past_the_bound_are_refused_until_one_closes() {
    let (_site, server) = capped();
    let open = |client: &Client| {
        let requests = tokio_stream::once(question(SHOES, &[gaid(CAT)])).chain(tokio_stream::pending());
        client.wait(client.lookups().stream_lookup(requests))
    };
    let (first, second) = (server.client(), server.client());
    let streams: Vec<_> = (0..512).flat_map(|_| [open(&first).unwrap(), open(&second).unwrap()]).collect();
    assert_fails(open(&second), "RESOURCE_EXHAUSTED: 1024 streams are open");
    assert_goes_on(&server, 256);
    drop((streams, first));
    wait_until("there is room", || open(&second).is_ok());
}

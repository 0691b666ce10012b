//! gRPC's own libraries, with the shipped settings, while connections age and replicas restart or freeze.
//! `.ci/run clients` builds the Go and Java ones.

// Other systems have only one loopback address.
#![cfg(target_os = "linux")]

mod load_tools;
mod pair;
mod steady;

use std::time::Duration;

use rustix::process::Signal;

use super::rig::NEXT_FULL;
use crate::harness::{TAXONOMY, wait_until};
use pair::{Pair, answered};
use steady::{CALLERS, Library};

const ANNS_SEGMENTS: &str = "triton/Acme/12345:1 triton/Acme/12345:2";
/// A deadline that no busy machine misses.
const PATIENT: Duration = Duration::from_secs(30);

#[test]
fn grpc_go_loses_no_call_to_ageing_or_a_rolling_restart() {
    let Some(library) = Library::grpc_go() else { return };
    loses_no_call(library);
}

#[test]
fn grpc_java_loses_no_call_to_ageing_or_a_rolling_restart() {
    let Some(library) = Library::grpc_java() else { return };
    loses_no_call(library);
}

#[test]
fn grpcio_loses_no_call_to_ageing_or_a_rolling_restart() {
    let Some(library) = Library::grpcio() else { return };
    loses_no_call(library);
}

#[test]
fn grpc_go_leaves_a_frozen_replica() {
    let Some(library) = Library::grpc_go() else { return };
    leaves_a_frozen_replica(library);
}

#[test]
fn grpc_java_leaves_a_frozen_replica() {
    let Some(library) = Library::grpc_java() else { return };
    leaves_a_frozen_replica(library);
}

#[test]
fn grpcio_leaves_a_frozen_replica() {
    let Some(library) = Library::grpcio() else { return };
    leaves_a_frozen_replica(library);
}

#[test]
fn the_go_example_reads_whole_answers_while_its_dictionary_changes() {
    let Some(library) = Library::grpc_go() else { return };
    let pair = Pair::start("1h");
    let client = library.call(&pair, PATIENT);
    let fetches = || pair.replicas.iter().map(|replica| answered(replica, "GetDictionary")).sum::<u64>();
    wait_until("the client has fetched the dictionary", || fetches() > 0);
    pair.wait_for_steady_calls();
    let before = fetches();

    // Segment 10 is new. It comes as text beside the numbers, until the client has the next dictionary.
    let taxonomy = [10, 2, 1].map(|id| format!("{id}\tSegment {id}\t1.00\tActive\n")).concat();
    pair.fleet.site.deliver(&TAXONOMY.replace("20270101", "20270102"), taxonomy);
    pair.fleet.deliver_full(NEXT_FULL, "2,10");
    pair.loader.reload().assert(0, "APPLIED");
    wait_until("the client fetches the dictionary again", || fetches() > before);
    let changed = "triton/Acme/12345:10 triton/Acme/12345:2";
    let mut changed_in_a_row = 0;
    wait_until("both replicas give the new segments", || {
        for outcome in client.take() {
            assert!(outcome == ANNS_SEGMENTS || outcome == changed, "{outcome}");
            changed_in_a_row = if outcome == changed { changed_in_a_row + 1 } else { 0 };
        }
        changed_in_a_row >= 500
    });
}

fn loses_no_call(library: Library) {
    let mut pair = Pair::start("300ms");
    let client = library.call(&pair, PATIENT);
    pair.roll();
    let mut outcomes = client.take();
    outcomes.retain(|outcome| outcome != ANNS_SEGMENTS);
    assert_eq!(outcomes, [""; 0]);
}

/// A call to the frozen replica takes its whole deadline. So the number of failures tells how long the client kept
/// trying it, and a busy machine makes no more of them.
fn leaves_a_frozen_replica(library: Library) {
    const DEADLINE_MS: usize = 500;
    // Keepalive alone would take 12 seconds.
    const MAX_FAILURES: usize = CALLERS * 8_000 / DEADLINE_MS;
    let pair = Pair::start("1h");
    let client = library.call(&pair, Duration::from_millis(DEADLINE_MS as u64));
    pair.wait_for_steady_calls();
    client.take();

    pair.replicas[0].signal(Signal::STOP);
    let (mut failures, mut answers_in_a_row) = (0, 0);
    while failures == 0 || answers_in_a_row < 500 {
        let outcome = client.next();
        if outcome == ANNS_SEGMENTS {
            answers_in_a_row += 1;
        } else {
            failures += 1;
            answers_in_a_row = 0;
            assert!(failures < MAX_FAILURES, "it still calls the frozen replica: {outcome}");
        }
    }
}

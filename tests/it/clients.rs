//! Other people's clients, on the examples in Triton's spec: grpcurl with no proto file, and those in `examples/`.

use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::{ACCOUNT, ANN, FEED, Server, Site, TAXONOMY, on_path, python_with, run, triton};

#[path = "../../examples/lookup.rs"]
#[expect(dead_code, reason = "its main reads the command line")]
mod rust_example;

const TOKEN: &str = "a-token-for-the-clients";

/// Of Ann's four segments, the taxonomy has only 111.
fn serve() -> (Site, Server) {
    let site = Site::new();
    site.settings(&format!("[clients.all]\ntoken_sha256 = ['{}']\nadmin = true", hex::encode(Sha256::digest(TOKEN))));
    let header = "Segment ID\tSegment Name\tPrice\tCompany\tSegment Category\tStatus";
    site.deliver(TAXONOMY, format!("{header}\n111\tAge > 25-30\t1.40\tTriton Digital\tAge\tActive\n"));
    site.deliver(&triton("full.20270101.001.gaid"), format!("listener-id   segment-ids\n{ANN}   111,222,333,444\n"));
    let added = format!("listener-id   segment-ids\n+{ANN}   222,333\n+6158409-e724-b35b-7f8b-76f935c39eef   111\n");
    site.deliver(&triton("inc.20270101.001.gaid"), added);
    let server = site.serve();
    (site, server)
}

#[test]
fn grpcurl_finds_the_calls_by_reflection() {
    let Some(grpcurl) = on_path(&["grpcurl"]) else { return };
    let (_site, server) = serve();
    let header = format!("authorization: Bearer {TOKEN}");
    let ask = |data: &str, method| {
        run(Command::new(&grpcurl).args(["-plaintext", "-H", &header, "-d", data, &server.grpc, method]))
    };
    ask("", "list").assert(0, "segmentd.v1.LookupService");
    ask("", "grpc.health.v1.Health/Check").assert(0, "\"SERVING\"");

    let request = json!({"account": ACCOUNT, "ids": ["gaid:6158409-e724-b35b-7f8b-76f935c39eef"]}).to_string();
    let feeds = json!([{"feed": FEED, "segmentIds": ["111"]}]);
    assert_eq!(ask(&request, "segmentd.v1.LookupService/Lookup").json()["feeds"], feeds);
    assert_eq!(ask(&request, "segmentd.v1.LookupService/StreamLookup").json()["feeds"], feeds);
    assert_eq!(ask(&request, "segmentd.v1.LookupService/BatchLookup").json()["listeners"], json!([{"feeds": feeds}]));
}

#[test]
fn the_python_example_prints_a_listeners_segments() {
    let Some(python) = python_with("grpc, grpc_tools") else { return };
    let (_site, server) = serve();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/lookup.py");
    let id = format!("gaid:{ANN}");
    let ask =
        |token| run(Command::new(&python).args([example, &server.grpc, ACCOUNT, &id]).env("SEGMENTD_TOKEN", token));
    assert_eq!(ask(TOKEN).assert(0, "").stdout, "triton/Acme/12345:111\n");
    ask("").assert(1, "UNAUTHENTICATED");
}

#[tokio::test]
async fn the_rust_example_returns_a_listeners_segments() {
    let (_site, server) = tokio::task::spawn_blocking(serve).await.unwrap();
    let found = rust_example::lookup(&server.grpc, Some(TOKEN.into()), ACCOUNT, &[format!("gaid:{ANN}")]).await;
    assert_eq!(found.unwrap(), ["triton/Acme/12345:111"]);
}

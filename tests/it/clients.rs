//! Other people's clients, on the examples in Triton's spec: grpcurl with no proto file, and those in `examples/`.
//! `.ci/run clients` builds the Go and Java ones.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::*;
use crate::writes::{SITE, events_of};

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
fn buf_curl_calls_over_connect_with_reflection_or_the_proto_file() {
    let Some(buf) = on_path(&["buf"]) else { return };
    let (site, server) = serve();
    let (request, header) = (
        json!({"account": ACCOUNT, "ids": [format!("gaid:{ANN}")]}).to_string(),
        format!("Authorization: Bearer {TOKEN}"),
    );
    let url = format!("http://{}/segmentd.v1.LookupService/Lookup", server.grpc);
    for way in [&["--http2-prior-knowledge"][..], &["--schema", concat!(env!("CARGO_MANIFEST_DIR"), "/proto")]] {
        let ask = |more: &[&str]| {
            run(isolated(&buf).env("HOME", site.path("")).arg("curl").args(way).args(more).args(["-d", &request, &url]))
        };
        assert_eq!(ask(&["-H", &header]).json()["feeds"], json!([{"feed": FEED, "segmentIds": ["111"]}]));
        assert!(ask(&[]).stderr.contains("unauthenticated"));
    }
}

#[test]
fn the_node_example_prints_a_bids_segments_or_serves_an_untargeted_ad() {
    let Some(node) = on_path(&["node"]) else { return };
    try_example(|| {
        let mut command = isolated(&node);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/bid.mjs"));
        command.stdin(std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/bid_time/bid.json")).unwrap());
        command
    });
}

#[test]
fn the_python_example_prints_a_listeners_segments_or_serves_an_untargeted_ad() {
    let Some(python) = python_with("grpc, grpc_tools") else { return };
    try_example(|| {
        let mut command = isolated(&python);
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/lookup.py"));
        command
    });
}

#[test]
fn the_go_example_prints_a_listeners_segments_or_serves_an_untargeted_ad() {
    let Some(program) = on_path(&["segmentd-example-go"]) else { return };
    try_example(|| isolated(&program));
}

#[test]
fn the_java_example_prints_a_listeners_segments_or_serves_an_untargeted_ad() {
    let Some((java, jar)) = on_path(&["java"]).zip(on_path(&["segmentd-example.jar"])) else { return };
    try_example(|| {
        let mut command = isolated(&java);
        command.arg("-jar").arg(&jar);
        command
    });
}

#[test]
fn the_examples_of_writing_add_a_listener_or_say_why_not() {
    let python = python_with("grpc, grpc_tools")
        .map(|python| (python, vec![concat!(env!("CARGO_MANIFEST_DIR"), "/examples/write.py").into()]));
    let go = on_path(&["segmentd-write-go"]).map(|program| (program, vec![]));
    let jar = on_path(&["segmentd-example.jar"]).map(|jar| vec!["-cp".into(), jar, "segmentd.example.Write".into()]);
    let (_site, mut server) = serve();
    server.token = TOKEN.into();
    for (number, (program, args)) in [python, go, on_path(&["java"]).zip(jar)].into_iter().flatten().enumerate() {
        let id = format!("cookie:listener-{number}");
        let write = |token, id: &str| {
            run(isolated(&program).args(&args).args([&server.grpc, SITE, id, "visited"]).env("SEGMENTD_TOKEN", token))
        };
        write("wrong", &id).assert(1, "the token is missing or wrong");
        write(TOKEN, "gaid:nonsense").assert(1, "not written: the id is not");
        write(TOKEN, &id).assert(0, "written at version");
        assert_eq!(events_of(&server.client(), &id), "visited");
    }
}

fn try_example(example: impl Fn() -> Command) {
    let (site, server) = serve();
    let ask_of = |server: &Server, token: &str, deadline_ms: &str| {
        let settings = [("SEGMENTD_TOKEN", token), ("SEGMENTD_DEADLINE_MS", deadline_ms)];
        run(example().args([&server.grpc, ACCOUNT, &format!("gaid:{ANN}")]).envs(settings))
    };
    let ask = |token, deadline_ms| ask_of(&server, token, deadline_ms);
    assert_eq!(ask(TOKEN, "60000").assert(0, "").stdout, "triton/Acme/12345:111\n");

    let assert_untargeted = |ran: Ran, cause: &str| {
        let said = ran.stderr.split_once("serving an untargeted ad: ").map(|(_, said)| said.to_lowercase());
        assert!(ran.code == 0 && ran.stdout.is_empty() && said.is_some_and(|said| said.contains(cause)), "{ran:#?}");
    };
    assert_untargeted(ask("", "60000"), "unauthenticated");
    server.signal(Signal::STOP);
    assert_untargeted(ask(TOKEN, "100"), "deadline");

    drop(server);
    let tables = files(&site.data()).into_iter().filter(|file| file.extension().is_some_and(|end| end == "table"));
    tables.for_each(|table| flip_a_bit(&table, 200));
    assert_untargeted(ask_of(&site.serve(), TOKEN, "60000"), "feeds are unavailable");
}

#[tokio::test]
async fn the_rust_example_returns_a_listeners_segments() {
    let (_site, server) = tokio::task::spawn_blocking(serve).await.unwrap();
    let found = rust_example::lookup(&server.grpc, Some(TOKEN.into()), ACCOUNT, &[format!("gaid:{ANN}")]).await;
    assert_eq!(found.unwrap(), ["triton/Acme/12345:111"]);
}

//! Replays each ghz config's call and data against the server, as ghz would send them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use segmentd::grpc::caller::{Caller, Question};
use segmentd::grpc::client::Target;
use segmentd::grpc::proto::{BatchLookupRequest, IsMemberRequest, LookupRequest, MatchRequest};
use serde::Deserialize;

use crate::harness::files;
use crate::tools::{LISTENERS, serve_generated};

/// The keys that the configs use, each as ghz 0.121 spells it. ghz passes over a misspelt one in silence.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Config {
    call: String,
    host: String,
    insecure: bool,
    data_file: String,
    rps: u32,
    concurrency: u32,
    connections: u32,
    duration: String,
    duration_stop: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    account: String,
    ids: Vec<String>,
    segments: Option<Vec<String>>,
}

#[test]
fn every_config_names_a_call_whose_data_finds_the_generated_listeners() {
    let (site, server) = serve_generated();
    let client = server.client();
    let caller = client.block_on(Caller::connect(&Target::plain(&server.grpc))).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("loadtest");
    let is_config = |path: &Path| path.parent() == Some(&folder) && path.extension() == Some("json".as_ref());
    let mut calls = BTreeSet::new();
    for path in files(&folder).into_iter().filter(|path| is_config(path)) {
        let config: Config = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_eq!((&*config.host, config.insecure, &*config.duration_stop), ("127.0.0.1:50051", true, "wait"));
        assert!(config.rps > 0 && config.connections <= config.concurrency && config.duration.ends_with('s'));
        let call = config.call.strip_prefix("segmentd.v1.LookupService.").unwrap();

        let data = fs::read(site.path("ghz").join(&config.data_file)).unwrap();
        assert_eq!(data[0], b'[', "ghz tells a list by its first byte");
        let (mut asked, mut found) = (0, 0);
        for request in serde_json::from_slice::<Vec<Request>>(&data).unwrap() {
            asked += request.ids.len() as u64;
            found += client.block_on(caller.ask(question(call, request))).unwrap();
        }
        assert_eq!(asked, if call == "StreamLookup" { 100 } else { LISTENERS });
        assert!(found == asked || (call == "Match" && found > 0), "{call} found {found} of {asked}");
        calls.insert(call.to_owned());
    }
    assert_eq!(Vec::from_iter(calls), ["BatchLookup", "IsMember", "Lookup", "Match", "StreamLookup"]);
}

fn question(call: &str, Request { account, ids, segments }: Request) -> Question {
    match (call, segments) {
        ("Lookup", None) => Question::Lookup(LookupRequest { account, ids, ..Default::default() }),
        ("StreamLookup", None) => Question::StreamLookup(LookupRequest { account, ids, ..Default::default() }),
        ("BatchLookup", None) => Question::BatchLookup(BatchLookupRequest { account, ids, ..Default::default() }),
        ("Match", None) => Question::Match(MatchRequest { account, ids }),
        ("IsMember", Some(segments)) => Question::IsMember(IsMemberRequest { account, ids, segments }),
        _ => panic!("the data does not fit {call}"),
    }
}

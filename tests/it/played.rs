//! Plays any bytes as a client's part in one connection, in memory, and checks what comes back. `fuzz/run` feeds it by
//! coverage, and the tests with a few seeded inputs.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt;
use prost::Message;
use segmentd::access::Exposure;
use segmentd::bucket::Bucket;
use segmentd::grpc::proto::*;
use segmentd::grpc::{Services, serve_connection};
use segmentd::ingest::{Config, Loader};
use segmentd::model::{Clock, Day, Environment};
use segmentd::node::{Node, Setup};
use segmentd::query::Dictionary;
use segmentd::store::{Store, Tuning};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::service::Routes;

use crate::frames::*;

const ACCOUNT: &str = "liveramp/shoes";
const IDS: [&str; 4] = ["gaid:90468516-427e-453b-b8f7-fee93c539f76", "cookie:a", "ip:10.0.0.1", "nonsense"];
const HEADER_LISTS: [&[(&str, &str)]; 4] = [
    &[],
    &[("grpc-encoding", "gzip")],
    &[("grpc-timeout", "1n")],
    &[("authorization", "Bearer x"), ("grpc-timeout", "9H")],
];
/// Each call's path, and whether some bytes are an answer of its type.
type Call = (&'static str, fn(&[u8]) -> bool);
const CALLS: [Call; 9] = [
    ("/segmentd.v1.LookupService/Lookup", is::<LookupResponse>),
    ("/segmentd.v1.LookupService/StreamLookup", is::<LookupResponse>),
    ("/segmentd.v1.LookupService/BatchLookup", is::<BatchLookupResponse>),
    ("/segmentd.v1.LookupService/IsMember", is::<IsMemberResponse>),
    ("/segmentd.v1.LookupService/Match", is::<MatchResponse>),
    ("/segmentd.v1.LookupService/Explain", is::<ExplainResponse>),
    ("/segmentd.v1.LookupService/GetDictionary", is::<GetDictionaryResponse>),
    ("/grpc.health.v1.Health/Watch", is::<()>),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", is::<()>),
];

/// A server with one listener, and its dictionary's name. Its folder is gone, since all that it needs is in memory.
static SERVER: LazyLock<(Arc<Node>, Routes, Vec<u8>)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (inbox, clock) =
        (folder.path().join("inbox"), Clock::fixed(Day::parse_compact("20270102").unwrap().start_unix_s()));
    let file = inbox.join("liveramp/onboarding/shoes/lr_aaid_segments_20270101_120000_1_part1.gz");
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(file, gzip(format!("{}\t1,boots\n", &IDS[0][5..]).as_bytes())).unwrap();
    let store = Store::open(&folder.path().join("data"), Environment::Prod, clock, Tuning::default()).unwrap();
    let loader = Loader::new(Arc::new(store), vec![Bucket::open(inbox.to_str().unwrap()).unwrap()], Default::default());
    let node =
        Node::new(loader, Setup::new(Config::default(), Exposure::default()).unwrap(), None, Exposure::default());
    node.start();
    node.scan();
    let name = Dictionary::latest_name(&node.serving().directory.account(ACCOUNT).unwrap());
    let reflection = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    (node, Routes::new(tonic_health::server::health_reporter().1).add_service(reflection.build_v1().unwrap()), name)
});

/// It panics if the server does, writes an answer that cannot be read, outstays its client, or keeps any room. It
/// returns how many answers came.
pub fn play(mut script: &[u8]) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let services = Services::new(SERVER.0.clone(), SERVER.1.clone());
    let setup = script.split_off_first().copied().unwrap_or(0);
    let (mut client, server) = tokio::io::duplex(if setup & 1 == 0 { 1 << 20 } else { 100 });
    let age = if setup & 6 == 6 { Duration::ZERO } else { Duration::from_secs(3600) };
    let (mut calls, mut received) = (vec![], vec![]);
    let act = async {
        let mut unsent = [preface(), frame(SETTINGS, END, 0, &[])].concat();
        while let Some(step) = script.split_off(..2) {
            let bytes = script.split_off(..script.len().min(usize::from(step[1]) / 4)).unwrap_or_default();
            unsent.extend(frames(step[0], step[1], bytes, &mut calls));
            for _ in 0..if step[0] & 0x80 == 0 { 4 } else { 0 } {
                let sent = client.write(&unsent).now_or_never().and_then(Result::ok);
                unsent.drain(..sent.unwrap_or(0));
                tokio::task::yield_now().await;
                _ = client.read_buf(&mut received).now_or_never();
            }
        }
        _ = client.shutdown().await;
        _ = client.read_to_end(&mut received).await;
    };
    let both = async { tokio::join!(serve_connection(Box::pin(server), &services, age), act) };
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), both).await }).expect("the server hangs");
    assert_eq!(services.held_bytes(), 0);

    let (mut answers, mut rest) = (BTreeMap::<u32, Vec<u8>>::new(), &received[..]);
    for frame in std::iter::from_fn(|| Frame::read(&mut rest)).filter(|frame| frame.kind == DATA) {
        answers.entry(frame.stream).or_default().extend(frame.payload);
    }
    let check = |(stream, bytes): (u32, Vec<u8>)| {
        let messages = take_messages(&mut &bytes[..]);
        assert!(calls.get(stream as usize / 2).is_none_or(|call| messages.iter().all(|message| call.1(message))));
        messages.len()
    };
    answers.into_iter().map(check).sum()
}

/// One step's frames. Most steps go to one of the last two calls.
fn frames(step: u8, choice: u8, bytes: &[u8], calls: &mut Vec<Call>) -> Vec<u8> {
    let (stream, ends) =
        ((2 * calls.len().saturating_sub(usize::from(step >> 6 & 1))).max(2) as u32 - 1, step & 0x20 != 0);
    let sound = || {
        let ids = Vec::from_iter(bytes.iter().map(|byte| IDS[usize::from(byte % 4)].to_owned()));
        let dictionary = if choice.is_multiple_of(2) { SERVER.2.clone() } else { vec![] };
        let segments = IsMemberRequest { segments: vec![format!("{ACCOUNT}:{}", choice % 4)], ..Default::default() };
        [
            LookupRequest { account: ACCOUNT.into(), ids, dictionary, privacy: None }.encode_to_vec(),
            segments.encode_to_vec(),
        ]
        .concat()
    };
    match step % 16 {
        0..=3 => {
            calls.push(CALLS[usize::from(choice / 4) % CALLS.len()]);
            headers(2 * calls.len() as u32 - 1, calls[calls.len() - 1].0, HEADER_LISTS[usize::from(choice % 4)])
        }
        4..=6 => data(stream, &message(false, &sound()), ends),
        7 => data(stream, &message(false, &sound()).repeat(choice.into()), ends),
        8 => data(stream, &message(true, &gzip(&sound())), ends),
        9 => data(stream, &message(choice % 2 == 1, bytes), ends),
        10 | 11 => data(stream, &message(false, &[&sound(), bytes].concat()), ends),
        12 => data(stream, bytes, ends),
        13 => frame(WINDOW_UPDATE, 0, if ends { 0 } else { stream }, &[0, choice, 0, 1]),
        14 if ends => frame(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, choice]),
        14 => frame(3, 0, stream, &[0, 0, 0, 8]),
        _ => frame(choice % 4 + if ends { 6 } else { 2 }, 0, 0, bytes),
    }
}

fn is<M: Message + Default>(bytes: &[u8]) -> bool {
    M::decode(bytes).is_ok()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

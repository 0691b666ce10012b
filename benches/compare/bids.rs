//! Measures what privacy signals, JSON and OpenRTB cost beside plain gRPC, and what putting one campaign does. The
//! server has one core, and the client another.

use std::collections::VecDeque;
use std::future::pending;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use fastrand::Rng;
use prost::Message;
use segmentd::generate::{self, Feed, Workload};
use segmentd::grpc::proto::{self, FeedSegments, LookupRequest, LookupResponse, MatchResponse, Privacy};
use segmentd::loadtest::open_loop;
use segmentd::model::Clock;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::campaigns::{CAMPAIGNS, set_campaigns};
use crate::grpc_client::{Connection, Messages, frame, only_message, whole_body};
use crate::grpc_load::{BATCH_IDS, CALLS_IN_FLIGHT, CHECK_EVERY, PACED_RATE};
use crate::machine::{Cores, pin};
use crate::reference::Reference;
use crate::report::{self, Figures};
use crate::server::{Server, Site};
use crate::truth::Truth;
use crate::{Options, plain_client};

#[path = "../../tests/it/bid_time/strings.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod strings;

/// 2 kB, with a device id, an IP address, a cookie, a US Privacy string and a GPP string.
const BID: &str = include_str!("../../tests/it/bid_time/bid.json");
const BID_IFA: &str = "90468516-427e-453b-b8f7-fee93c539f76";
const PUTS: u32 = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Door {
    Lookup,
    Match,
    JsonLookup,
    Bid,
}

/// Makes one door's requests, each about one listener, and checks its answers.
#[derive(Clone)]
struct Asker {
    truth: Truth,
    door: Door,
    /// What comes before and after a listener's id in JSON. For gRPC, the last is the request's other fields.
    around: Arc<[Vec<u8>; 2]>,
    answered: u64,
}

pub async fn run(options: &Options, cores: &Cores) -> Result<(String, Value)> {
    let reference = Reference::new(options, options.listeners)?;
    let (truth, mut site, time) = (&reference.truth, Site::new(options, Vec::new())?, options.round_time());
    site.settings = format!("privacy.tcf_vendor_id = {}", strings::VENDOR);
    site.deliver(&reference.full, Clock::default().today())?;
    let server = site.start(&cores.server).await?;
    let (_pinned, mut figures) = (pin(&cores.client)?, Figures::default());
    for _ in 0..options.rounds {
        signals(&mut figures, &server, truth, time).await?;
        puts(&mut figures, &server, &truth.workload).await?;
        doors(&mut figures, &server, truth, time).await?;
    }
    figures.report()
}

/// A stream has so little other cost that a string's shows clearly. That includes receiving it.
async fn signals(figures: &mut Figures, server: &Server, truth: &Truth, time: Duration) -> Result<()> {
    let cost = async |privacy| {
        let rate = server.process.rate(Asker::new(truth, Door::Lookup, privacy).stream(server, time)).await?;
        anyhow::Ok(1e9 / rate.ids_a_cpu_second)
    };
    cost(None).await?;
    let plain = cost(None).await?;
    figures.add("A streamed lookup with no privacy, CPU ns", plain);
    let gpp = Privacy { gpp: strings::GPP_ALLOWS.into(), gpp_sid: vec![7], ..Privacy::default() };
    figures.add(report::GPP_COST, cost(Some(gpp)).await? - plain);
    let tcf = Privacy { gdpr: Some(true), tcf: strings::TC_FOR_MANY.into(), ..Privacy::default() };
    figures.add(report::TC_COST, cost(Some(tcf)).await? - plain);
    Ok(())
}

/// It leaves the account with the usual number of campaigns.
async fn puts(figures: &mut Figures, server: &Server, workload: &Workload) -> Result<()> {
    let (all, mut admin) = (generate::campaigns(workload, &Feed::triton(), 10 * CAMPAIGNS), server.admin().await?);
    for count in [100, 10 * CAMPAIGNS, CAMPAIGNS] {
        let started = Instant::now();
        set_campaigns(server, &all[..count]).await?;
        figures.add(&format!("Setting {count} campaigns, ms"), started.elapsed().as_secs_f64() * 1e3);
        let started = Instant::now();
        for campaign in all[..count].iter().cycle().take(PUTS as usize) {
            let campaigns = vec![campaign.clone().into()];
            let put = admin.put_campaigns(proto::PutCampaignsRequest {
                account: Feed::triton().owner(),
                campaigns,
                ..Default::default()
            });
            ensure!(put.await?.get_ref().count as usize == count, "a put changed the number of campaigns");
        }
        figures.add(&format!("Putting one of {count}, mean ms"), (started.elapsed() / PUTS).as_secs_f64() * 1e3);
    }
    Ok(())
}

async fn doors(figures: &mut Figures, server: &Server, truth: &Truth, time: Duration) -> Result<()> {
    let pairs = [
        ([("gRPC Lookup", Door::Lookup), ("JSON Lookup", Door::JsonLookup)], report::JSON_SHARE),
        ([("Match", Door::Match), ("Bids", Door::Bid)], report::BID_SHARE),
    ];
    for (pair, share) in pairs {
        let mut rates = vec![];
        for (name, door) in pair {
            let asker = Asker::new(truth, door, None);
            let rate = server.process.rate(asker.clone().http2(server, CALLS_IN_FLIGHT, time).await?).await?;
            figures.add(&format!("{name}, 50 in flight, calls a CPU second"), rate.ids_a_cpu_second);
            let mut apart = JoinSet::new();
            for _ in 0..CALLS_IN_FLIGHT {
                match asker.path() {
                    Some(path) => apart.spawn(asker.clone().http1(server.address.clone(), path, time)),
                    None => apart.spawn(asker.clone().http2(server, 1, time).await?),
                };
            }
            let apart = server.process.rate(async { apart.join_all().await.into_iter().sum() }).await?;
            let how = if asker.path().is_some() { "50 HTTP/1.1 connections" } else { "50 connections" };
            figures.add(&format!("{name}, {how}, calls a CPU second"), apart.ids_a_cpu_second);
            rates.push(rate.ids_a_cpu_second);
        }
        figures.add(share, rates[1] / rates[0]);
    }

    let (asker, mut rng) = (Asker::new(truth, Door::Bid, None), Rng::new());
    let connection = asker.connect(server).await?;
    let ask = |_| {
        let (mut connection, bid) = (connection.clone(), asker.request(truth.workload.draw(&mut rng, 1.0)));
        async move { Ok(u64::from(!whole_body(connection.send(bid).await?).await?.starts_with(br#"{"user":{"data":[]"#))) }
    };
    let outcome = open_loop::run(PACED_RATE, time, pending(), ask).await;
    ensure!(outcome.errors.is_empty() && outcome.found > 0, "bids failed: {outcome:?}");
    figures.add(report::BID_P99, outcome.latency_us.p99 as f64);
    figures.add(&report::client_lag(report::BID_P99), outcome.client_lag_us.p99 as f64);
    Ok(())
}

impl Asker {
    fn new(truth: &Truth, door: Door, privacy: Option<Privacy>) -> Asker {
        let (account, (before_ifa, after_ifa)) = (truth.account(), BID.split_once(BID_IFA).expect("the bid has it"));
        let around = match door {
            Door::JsonLookup => [format!(r#"{{"account":"{account}","ids":["gaid:"#).into(), r#""]}"#.into()],
            Door::Bid => [before_ifa.into(), after_ifa.into()],
            _ => [vec![], LookupRequest { account, privacy, ..Default::default() }.encode_to_vec()],
        };
        Asker { truth: truth.clone(), door, around: around.into(), answered: 0 }
    }

    /// Where it sends JSON, if it does.
    fn path(&self) -> Option<String> {
        match self.door {
            Door::JsonLookup => Some("/segmentd.v1.LookupService/Lookup".into()),
            Door::Bid => Some(format!("/openrtb/{}", self.truth.account())),
            _ => None,
        }
    }

    async fn connect(&self, server: &Server) -> Result<Connection> {
        let connection = Connection::open(server, if self.door == Door::Match { "Match" } else { "Lookup" }).await?;
        self.path().map_or(Ok(connection.clone()), |path| connection.for_json(&path))
    }

    fn request(&self, listener: u64) -> Bytes {
        let ([before, after], workload, mut out) = (&*self.around, &self.truth.workload, vec![]);
        match self.door {
            Door::JsonLookup | Door::Bid => out = [before, workload.id_value(listener).as_bytes(), after].concat(),
            _ => frame(&mut out, |out| {
                out.extend(LookupRequest { ids: vec![workload.id(listener)], ..Default::default() }.encode_to_vec());
                out.extend_from_slice(after);
            }),
        }
        out.into()
    }

    /// It connects, and returns the asking itself.
    async fn http2(
        mut self,
        server: &Server,
        depth: usize,
        time: Duration,
    ) -> Result<impl Future<Output = Result<u64>> + use<>> {
        let (mut connection, is_json) = (self.connect(server).await?, self.path().is_some());
        Ok(async move {
            let (mut waiting, mut rng, end) = (VecDeque::new(), Rng::new(), Instant::now() + time);
            loop {
                while waiting.len() < depth && Instant::now() < end {
                    let listener = self.truth.workload.draw(&mut rng, 1.0);
                    waiting.push_back((connection.send(self.request(listener)).await?, listener));
                }
                let Some((response, listener)) = waiting.pop_front() else { return Ok(self.answered) };
                self.take(listener, if is_json { whole_body(response).await? } else { only_message(response).await? })?;
            }
        })
    }

    async fn http1(mut self, address: String, path: String, time: Duration) -> Result<u64> {
        let mut connection = plain_client::Connection::open(address.parse()?).await?;
        let head = format!("POST {path} HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/json");
        let (mut rng, end) = (Rng::new(), Instant::now() + time);
        while Instant::now() < end {
            let listener = self.truth.workload.draw(&mut rng, 1.0);
            let (body, mut length) = (self.request(listener), None);
            write!(connection.unsent, "{head}\r\nContent-Length: {}\r\n\r\n", body.len())?;
            connection.unsent.extend_from_slice(&body);
            connection.send().await?;
            ensure!(connection.line(|line| Ok(line.starts_with(b"HTTP/1.1 200"))).await?, "a call failed");
            let mut read_header = |line: &[u8]| {
                if let Some(digits) = line.strip_prefix(b"content-length: ") {
                    length = Some(str::from_utf8(digits)?.parse()?);
                }
                Ok(!line.is_empty())
            };
            while connection.line(&mut read_header).await? {}
            self.take(listener, connection.bytes(length.context("an answer has no length")?).await?)?;
        }
        Ok(self.answered)
    }

    async fn stream(mut self, server: &Server, time: Duration) -> Result<u64> {
        let (response, mut requests) = Connection::open(server, "StreamLookup").await?.begin().await?;
        let (mut answers, mut rng, end) = (Messages::of(response).await?, Rng::new(), Instant::now() + time);
        while Instant::now() < end {
            let listeners = [(); BATCH_IDS].map(|()| self.truth.workload.draw(&mut rng, 1.0));
            requests.send_data(listeners.map(|listener| self.request(listener)).concat().into(), false)?;
            for listener in listeners {
                self.take(listener, answers.next().await?.context("the stream ended early")?)?;
            }
        }
        Ok(self.answered)
    }

    fn take(&mut self, listener: u64, answer: BytesMut) -> Result<()> {
        self.answered += 1;
        if !self.answered.is_multiple_of(CHECK_EVERY) {
            return Ok(());
        }
        let json = || serde_json::from_slice::<Value>(&answer);
        let feed = match self.door {
            Door::Lookup => return self.truth.check(listener, &answer),
            Door::Match => {
                let answer = MatchResponse::decode(&answer[..])?;
                ensure!(answer.ignored_ids == 0 && answer.restricted.is_empty(), "not a whole answer: {answer:?}");
                return Ok(());
            }
            Door::JsonLookup => feed_of(&json()?["feeds"][0], "feed", "segmentIds", ""),
            Door::Bid => feed_of(&json()?["user"]["data"][0], "id", "segment", "/id"),
        };
        let feeds = vec![feed.context("an answer has no segments")?];
        self.truth.check(listener, &LookupResponse { feeds, ..Default::default() }.encode_to_vec())
    }
}

/// `id` points from an item of the list to its segment id.
fn feed_of(feed: &Value, name: &str, list: &str, id: &str) -> Option<FeedSegments> {
    let ids = feed[list].as_array()?.iter().map(|item| Some(item.pointer(id)?.as_str()?.to_owned()));
    Some(FeedSegments { feed: feed[name].as_str()?.into(), segment_ids: ids.collect::<Option<_>>()? })
}

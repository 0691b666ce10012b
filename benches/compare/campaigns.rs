//! Measures Match and reach on the reference workload. The server has one core, and the client another.

use std::future::pending;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use segmentd::generate::{self, Feed, Workload};
use segmentd::grpc::proto::admin_service_client::AdminServiceClient;
use segmentd::grpc::proto::audience_service_client::AudienceServiceClient;
use segmentd::grpc::proto::{self, ReachRequest, SetCampaignsRequest};
use segmentd::model::{Clock, Day, SegmentNo};
use segmentd::query::binding::{Binding, Offer};
use segmentd::query::campaigns::{Campaign, CampaignSet, Match, Matcher, Scratch};
use serde_json::Value;

use crate::Options;
use crate::grpc_load::{self, Method};
use crate::machine::{Cores, pin};
use crate::reference::Reference;
use crate::report::{self, Figures};
use crate::server::{Server, Site};
use crate::truth::Truth;

pub const CAMPAIGNS: usize = 10_000;
const LISTENERS_MATCHED: u64 = 2_000;

pub async fn run(options: &Options, cores: &Cores) -> Result<(String, Value)> {
    let reference = Reference::new(options, options.listeners)?;
    let workload = &*reference.truth.workload;
    let campaigns = generate::campaigns(workload, &Feed::triton(), CAMPAIGNS);
    let site = Site::new(options, Vec::new())?;
    site.deliver(&reference.full, Clock::default().today())?;
    let server = site.start(&cores.server).await?;
    let popular = with_popular_terms(workload, &campaigns);

    let (_pinned, mut figures) = (pin(&cores.client)?, Figures::default());
    for _ in 0..options.rounds {
        in_process(&mut figures, "In process", workload, campaigns.clone())?;
        in_process(&mut figures, "In process, popular terms", workload, popular.clone())?;
        for (measure, campaigns) in [(report::POPULAR_MATCH_P99, &popular), (report::MATCH_P99, &campaigns)] {
            set_campaigns(&server, campaigns).await?;
            let outcome =
                grpc_load::paced(&server, &reference.truth, Method::Match, options.round_time(), pending()).await?;
            figures.add(measure, outcome.latency_us.p99 as f64);
            figures.add(&report::client_lag(measure), outcome.client_lag_us.p99 as f64);
        }
        through_grpc(&mut figures, &server, &reference.truth, options.round_time()).await?;
    }
    figures.report()
}

/// The same campaigns, with segments as likely to be named as listeners are to have them. Far more of these match.
fn with_popular_terms(workload: &Workload, campaigns: &[Campaign]) -> Vec<Campaign> {
    let (mut rng, feed) = (Rng::with_seed(1), Feed::triton().to_string());
    let held: Vec<u32> = (0..LISTENERS_MATCHED * 10).flat_map(|listener| workload.segments(listener)).collect();
    let mut redraw = |word: &str| match word.trim_matches(['(', ')']) {
        term if term.starts_with(&feed) => {
            word.replace(term, &workload.segment_name(&Feed::triton(), held[rng.usize(..held.len())]))
        }
        _ => word.to_owned(),
    };
    let redrawn = campaigns.iter().map(|campaign| {
        let words: Vec<_> = campaign.target.split(' ').map(&mut redraw).collect();
        Campaign { target: words.join(" "), ..campaign.clone() }
    });
    redrawn.collect()
}

fn in_process(figures: &mut Figures, name: &str, workload: &Workload, campaigns: Vec<Campaign>) -> Result<()> {
    let set = Arc::new(CampaignSet::compile(campaigns, |_| true)?);
    let number = |id: &str| SegmentNo(id.parse().expect("the reference workload's segment ids are numbers"));
    let offer = |id| Offer { segment: Some(id), cpm_micros: u64::from(id.0 % 16) * 250_000, feed_expires: Day(1) };
    let matcher = Matcher::new(set.clone(), Binding::new(set.terms(), |_, id| Ok(offer(number(id)))));
    let terms_of = |listener| {
        let held = workload.segments(listener).into_iter().map(|rank| number(workload.segment_id(rank)));
        let mut terms = vec![];
        matcher.find_terms(&Feed::triton().to_string(), &held.collect::<Vec<_>>(), &mut terms);
        terms
    };
    let listeners: Vec<_> = (0..LISTENERS_MATCHED).map(terms_of).collect();
    let [indexed, in_turn] = [true, false].map(|indexed| {
        let (mut scratch, mut matches, mut fees, started) = (Scratch::default(), 0, 0, Instant::now());
        for terms in &listeners {
            let sink = |found: Match| (matches, fees) = (matches + 1, fees + black_box(found).cpm_micros);
            if indexed {
                matcher.matches(terms, Day(0), &mut scratch, sink);
            } else {
                matcher.matches_in_turn(terms, Day(0), &mut scratch, sink);
            }
        }
        (started.elapsed().as_secs_f64() * 1e6 / listeners.len() as f64, (matches, fees))
    });
    ensure!(indexed.1 == in_turn.1, "the index found other matches or fees");
    figures.add(&format!("{name}: matches a listener"), f64::from(indexed.1.0) / listeners.len() as f64);
    figures.add(&format!("{name}: with the index, µs"), indexed.0);
    figures.add(&format!("{name}: each campaign in turn, µs"), in_turn.0);
    figures.add(&format!("{name}: times as fast"), in_turn.0 / indexed.0);
    Ok(())
}

pub async fn set_campaigns(server: &Server, campaigns: &[Campaign]) -> Result<()> {
    let campaigns = campaigns.iter().cloned().map(proto::Campaign::from).collect();
    let request = SetCampaignsRequest { account: Feed::triton().owner(), campaigns, ..Default::default() };
    let set = AdminServiceClient::new(server.target.channel().await?).set_campaigns(request).await?.into_inner();
    ensure!(set.hindered == 0, "some campaigns name segments that are not served");
    Ok(())
}

async fn through_grpc(figures: &mut Figures, server: &Server, truth: &Truth, duration: Duration) -> Result<()> {
    let (feed, workload, listeners) = (Feed::triton(), &truth.workload, truth.listeners());
    let p99 = async || {
        let outcome = grpc_load::paced(server, truth, Method::Lookup, duration, pending()).await?;
        anyhow::Ok(outcome.latency_us.p99 as f64)
    };
    let audiences = AudienceServiceClient::new(server.target.channel().await?);
    let reach = async |exact, first_rank: u32| {
        let [a, b, c] = [0, 1, 2].map(|rank| workload.segment_name(&feed, first_rank + rank));
        let request = ReachRequest { account: feed.owner(), expression: format!("({a} OR {b}) AND NOT {c}"), exact };
        let started = Instant::now();
        let count = audiences.clone().reach(request).await?.into_inner().counts.remove(0);
        ensure!(count.ids > 0 && (!exact || count.known_ids == listeners), "reach is wrong: {count:?}");
        Ok(started.elapsed().as_secs_f64())
    };
    figures.add(report::EXACT_REACH, listeners as f64 / reach(true, 0).await?);
    // A scan stops reading a listener after the expression's last segment, and the rarest are numbered last.
    let rarest = workload.shape().segment_ids as u32 - 3;
    figures.add("The same for the rarest segments", listeners as f64 / reach(true, rarest).await?);
    figures.add("Sampled reach, ms", reach(false, 0).await? * 1e3);
    figures.add("Lookup at 10,000 a second, p99 µs", p99().await?);
    let scanning = async {
        loop {
            reach(true, 0).await?;
        }
    };
    let during = tokio::select! { failed = scanning => failed, p99 = p99() => p99 };
    figures.add("The same during exact reach, p99 µs", during?);
    Ok(())
}

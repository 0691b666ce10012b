//! 50,000 changes a second for a long time, with lookups beside them: latency, memory, and in a fleet the delay to a
//! replica and the puts. Memberships last about two minutes, so that as many expire as come.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use prost::Message;
use segmentd::generate::events::FEED;
use segmentd::grpc::proto::{Change, LookupRequest, LookupResponse, WriteRequest};
use segmentd::loadtest::open_loop;

use super::changes::{Changes, write};
use crate::Options;
use crate::grpc_client::{Connection, frame, only_message};
use crate::grpc_load::PACED_RATE;
use crate::machine::{Cores, pin};
use crate::report::{Figures, MIB};
use crate::s3_server::S3Server;
use crate::samples::{median, percentile};
use crate::server::Site;

const CALLS_A_SECOND: u32 = 500;
const CHANGES_A_CALL: u64 = 100;
/// Each p99 is of this long a window.
const WINDOW: Duration = Duration::from_secs(5);
const QUIET_WINDOWS: usize = 6;
const PROBES_A_SECOND: u32 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(
    options: &Options,
    is_fleet: bool,
    time: Duration,
    cores: &Cores,
    figures: &mut Figures,
) -> Result<()> {
    // The S3 server shares the client's core, and gives way to it.
    let s3 = is_fleet.then(|| Arc::new(segmentd::system::in_background(S3Server::start)));
    let publish = s3.iter().map(|s3| format!("--publish={}", s3.location("out")));
    let (mut loader_site, mut replica_site) = (Site::new(options, publish.collect())?, Site::new(options, vec![])?);
    (loader_site.s3, replica_site.s3) = (s3.clone(), s3.clone());
    replica_site.follows = s3.as_ref().map(|s3| s3.location("out").into());
    let (loader, changes) = (loader_site.start(&cores.server).await?, Changes::new(options.listeners, 90..150)?);
    loader.reload().await?;
    let mut writer = Connection::open(&loader, "Write").await?;
    write(&mut writer, changes.request(0..CHANGES_A_CALL)).await?;
    let replica = if is_fleet { Some(replica_site.start(&cores.server).await?) } else { None };
    let asked = replica.as_ref().unwrap_or(&loader);
    let (_pinned, lookups) = (pin(&cores.client)?, Connection::open(asked, "Lookup").await?);
    s3.iter().for_each(|s3| drop(s3.take_requests()));

    let writing = open_loop::run(CALLS_A_SECOND, time, pending(), |nth| {
        let (mut writer, request) = (writer.clone(), changes.request(nth * CHANGES_A_CALL..(nth + 1) * CHANGES_A_CALL));
        async move { write(&mut writer, request).await.map(|()| CHANGES_A_CALL) }
    });
    let probing = open_loop::run(PROBES_A_SECOND, time, pending(), |nth| probe(writer.clone(), lookups.clone(), nth));
    let asking = async {
        let (started, mut windows) = (Instant::now(), vec![]);
        while started.elapsed() + WINDOW < time {
            windows.push([
                p99_us(&lookups, &changes).await?,
                loader.process.resident_bytes()?,
                asked.process.resident_bytes()?,
            ]);
        }
        anyhow::Ok(windows)
    };
    let (written, probed, windows) = tokio::join!(writing, probing, asking);
    ensure!(written.errors.is_empty() && probed.errors.is_empty(), "calls failed: {written:?} {probed:?}");
    let (windows, requests) = (windows?, s3.as_ref().map(|s3| s3.take_requests()));
    let mut quiet = vec![];
    for _ in 0..QUIET_WINDOWS {
        quiet.push(p99_us(&lookups, &changes).await?);
    }

    let mut add = |measure: &str, figure| {
        figures.add(&format!("{}: {measure}", if is_fleet { "Fleet" } else { "One server" }), figure)
    };
    let busy = Vec::from_iter(windows.iter().map(|[p99_us, ..]| *p99_us));
    add("changes a second", written.found as f64 / written.seconds);
    add("a write's p99, ms", written.latency_us.p99 as f64 / 1e3);
    add("from the start of a write until a lookup shows it, p99, ms", probed.latency_us.p99 as f64 / 1e3);
    add("Lookup's p99 with no writes, median window, µs", median(&quiet));
    add("Lookup's p99 under writes, median window, µs", median(&busy));
    add("the same in the worst tenth of the windows, at least, µs", percentile(&busy, 90));
    add("the same in the worst window, µs", percentile(&busy, 100));
    for (column, whose) in [(1, "the loader's"), (2, "the replica's")].into_iter().take(1 + usize::from(is_fleet)) {
        for (fifth, windows) in (1..).zip(windows.chunks(windows.len().div_ceil(5))) {
            let most_bytes = windows.iter().map(|window| window[column]).fold(0.0, f64::max);
            add(&format!("{whose} most resident MiB in fifth {fifth} of the time"), most_bytes / MIB);
        }
    }
    if let Some(requests) = requests {
        let a_second = |is_counted: &dyn Fn(&http::Method, bool) -> bool| {
            requests.iter().filter(|seen| is_counted(&seen.method, seen.key.is_empty())).count() as f64
                / written.seconds
        };
        add(
            "puts a second, parts included",
            a_second(&|method, _| [http::Method::PUT, http::Method::POST].contains(method)),
        );
        add("listings a second", a_second(&|_, is_listing| is_listing));
        add(
            "gets a second",
            a_second(&|method, is_listing| !is_listing && [http::Method::GET, http::Method::HEAD].contains(method)),
        );
    }
    Ok(())
}

async fn p99_us(lookups: &Connection, changes: &Changes) -> Result<f64> {
    let outcome = open_loop::run(PACED_RATE, WINDOW, pending(), |_| {
        let id = changes.workload.id(fastrand::u64(..changes.workload.shape().listeners));
        is_found(lookups.clone(), id)
    });
    let outcome = outcome.await;
    ensure!(outcome.errors.is_empty(), "lookups failed: {outcome:?}");
    Ok(outcome.latency_us.p99 as f64)
}

/// Writes a new listener, and returns once a lookup shows it.
async fn probe(mut writer: Connection, lookups: Connection, nth: u64) -> Result<u64> {
    let id = format!("cookie:probe-{nth}");
    let changes = vec![Change { id: id.clone(), add: vec!["probe".into()], remove: vec![], ttl_s: 60 }];
    write(&mut writer, framed(&WriteRequest { feed: FEED.into(), changes })).await?;
    while is_found(lookups.clone(), id.clone()).await? == 0 {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(1)
}

async fn is_found(mut lookups: Connection, id: String) -> Result<u64> {
    let request = framed(&LookupRequest { account: FEED.into(), ids: vec![id], ..Default::default() });
    let answer = LookupResponse::decode(only_message(lookups.send(request).await?).await?)?;
    ensure!(answer.unavailable_feeds.is_empty() && answer.ignored_ids == 0, "not a whole answer: {answer:?}");
    Ok((!answer.feeds.is_empty()).into())
}

fn framed(message: &impl Message) -> bytes::Bytes {
    let mut out = vec![];
    frame(&mut out, |out| out.extend(message.encode_to_vec()));
    out.into()
}

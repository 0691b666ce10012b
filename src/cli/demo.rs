//! `segmentd demo`: serves a small inbox of made-up files from all three partners and a team's own, and prints calls to try.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::options::Configured;
use super::output::Output;
use super::serve::Listening;
use crate::access::Exposure;
use crate::generate::{Deliveries, Feed, Shape, Workload, events, groundtruth};
use crate::model::{Day, Id};
use crate::node::{Node, Setup};
use crate::query::campaigns::{Book, Campaign};
use crate::server::{self, Addresses};
use crate::store::Write;

const LISTENERS: u64 = 10_000;
const PLACES: u32 = 200;
/// The segments of the events feed.
const VISITED: &str = "visited";
const BOUGHT: &str = "just-bought";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    listening: Listening,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Tour {
    #[serde(flatten)]
    addresses: Addresses,
    inbox: PathBuf,
    account: String,
    id: String,
    commands: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let folder = tempfile::Builder::new().prefix("segmentd-demo-").tempdir()?;
    let inbox = folder.path().join("inbox");
    let configured = Configured { config: Some(folder.path().join("segmentd.toml")), now: None };
    let workload = Workload::new(Shape { listeners: LISTENERS, segment_ids: 200, ..Shape::default() })?;
    write_files(folder.path(), &inbox, &workload, configured.clock().today())
        .with_context(|| format!("cannot write the demo's files in {}", folder.path().display()))?;

    let exposure = Exposure { public: args.listening.is_public(), allow_anonymous: false };
    let setup = Setup::new(configured.read()?, exposure)?;
    let loader = configured.open_loader(&setup.config, &[inbox.display().to_string()], &folder.path().join("data"))?;
    let node = Node::new(loader, setup, configured.config, exposure);
    let report = node.scan();
    ensure!(report.errors.is_empty(), "{}", report.errors.join("; "));
    node.write(&[first_events(&workload)?])?;
    Book::save(node.store(), &Feed::triton().owner(), &campaigns(&workload))?;
    server::run(node, args.listening.addresses(), args.listening.timing(), |addresses| {
        args.output.print(&Tour::new(addresses, inbox, &workload), Tour::text)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn write_files(folder: &Path, inbox: &Path, workload: &Workload, today: Day) -> Result<()> {
    let (triton, seed) = (Feed::triton(), workload.shape().seed);
    Deliveries::new(workload, inbox, &triton, today).full(2)?;
    Deliveries::new(workload, inbox, &triton, today).incremental(0.01, 1)?;
    Deliveries::new(workload, inbox, &Feed::liveramp(), today).full(1)?;
    let customers = inbox.join(Feed::own().to_string()).join(today.to_string());
    let rows =
        (0..LISTENERS).step_by(20).map(|listener| format!("{},{}\n", address(listener), workload.id_value(listener)));
    fs::create_dir_all(&customers)?;
    fs::write(customers.join("subscribers.csv"), "email,gaid\n".to_owned() + &rows.collect::<String>())?;
    fs::write(customers.join("_SUCCESS"), "")?;
    groundtruth::write(
        inbox,
        "acme",
        today,
        2 * LISTENERS,
        PLACES,
        seed,
        &|listener| workload.id_value(listener),
        LISTENERS,
    )?;
    fs::write(folder.join("places.geojson"), groundtruth::places_geojson(PLACES, seed))?;
    let contracts = format!(
        "[accounts.{}]\nfeeds = ['{triton}', '{}', '{}', '{}', '{}']",
        triton.owner(),
        Feed::liveramp(),
        Feed::groundtruth(),
        Feed::own(),
        events::FEED
    );
    Ok(fs::write(folder.join("segmentd.toml"), format!("{contracts}\n\n[groundtruth]\nplaces = 'places.geojson'\n"))?)
}

fn address(listener: u64) -> String {
    format!("listener{listener}@example.com")
}

/// One listener in ten has visited the site, the first among them, and one in a hundred has just bought.
fn first_events(workload: &Workload) -> Result<Write> {
    let mut write = Write::to(events::FEED);
    for listener in (0..LISTENERS).step_by(10) {
        let segments = if listener % 100 == 50 { &[VISITED, BOUGHT][..] } else { &[VISITED] };
        write.push(Id::parse(workload.id(listener).as_bytes())?, 86_400, segments, &[])?;
    }
    Ok(write)
}

/// The first four match the first listener, and the last shows what a paused campaign looks like.
fn campaigns(workload: &Workload) -> Vec<Campaign> {
    let segments = workload.segments(0);
    let held = segments[0];
    let lacked = (0..).find(|rank| !segments.contains(rank)).unwrap_or_default();
    let [held, customers, lacked] = [(Feed::triton(), held), (Feed::liveramp(), held), (Feed::triton(), lacked)]
        .map(|(feed, rank)| workload.segment_name(&feed, rank));
    let targets = [
        ("either-audience", format!("{held} OR {lacked}")),
        ("returning-customers", format!("{held} AND {customers}")),
        ("everybody-else", format!("NOT {lacked}")),
        ("come-back", format!("{0}:{VISITED} AND NOT {0}:{BOUGHT}", events::FEED)),
        ("new-customers", format!("{held} AND NOT {customers}")),
        ("lapsed-exclusion", format!("{held} AND NOT {}:retired", Feed::triton())),
    ];
    targets.map(|(id, target)| Campaign { id: id.into(), target, match_anonymous: id == "everybody-else" }).into()
}

impl Tour {
    fn new(addresses: Addresses, inbox: PathBuf, workload: &Workload) -> Tour {
        let (account, id, grpc) = (Feed::triton().owner(), workload.id(0), addresses.grpc);
        let program = std::env::args().next().unwrap_or("segmentd".into());
        let server = if grpc.to_string() == "127.0.0.1:50051" { String::new() } else { format!(" --server {grpc}") };
        let commands = vec![
            format!("{program} lookup{server} --account {account} {id}"),
            format!("{program} lookup{server} --account {account} --explain {id}"),
            format!("{program} lookup{server} --account {account} email:{}", address(0)),
            format!("{program} match{server} --account {account} {id}"),
            format!("{program} write{server} {} {id} --add {BOUGHT} --ttl 1m", events::FEED),
            format!("{program} campaigns list{server} --account {account}"),
            format!("{program} reach{server} --account {account} '{}'", campaigns(workload)[0].target),
            format!("{program} status{server}"),
            format!(
                r#"curl -H 'Content-Type: application/json' -d '{{"account": "{account}", "ids": ["{id}"]}}' http://{grpc}/segmentd.v1.LookupService/Lookup"#
            ),
            format!(
                r#"curl -H 'Content-Type: application/json' -d '{{"id": "1", "device": {{"os": "Android", "ifa": "{ifa}"}}, "regs": {{"us_privacy": "1YNN"}}}}' http://{grpc}/openrtb/{account}"#,
                ifa = workload.id_value(0)
            ),
            format!(
                r#"grpcurl -plaintext -d '{{"account": "{account}", "ids": ["{id}"]}}' {grpc} segmentd.v1.LookupService/Lookup"#
            ),
        ];
        Tour { addresses, inbox, account, id, commands }
    }

    fn text(&self) -> Vec<String> {
        let heading = format!(
            "Serving {LISTENERS} made-up listeners from Triton, LiveRamp, GroundTruth and a customer list. In another \
             terminal, try:"
        );
        let ending = [
            String::new(),
            format!("The status page is at http://{}/", self.addresses.http),
            format!("The partners' files are in {}, until Ctrl-C ends the demo.", self.inbox.display()),
        ];
        [heading, String::new()]
            .into_iter()
            .chain(self.commands.iter().map(|command| format!("  {command}")))
            .chain(ending)
            .collect()
    }
}

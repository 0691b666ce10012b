//! `segmentd serve`: loads and serves, or serves what a loader has published.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::logging::PROGRESS;
use super::options::{Configured, buckets, positive_duration, published};
use crate::access::Exposure;
use crate::ingest::{Config, Loader};
use crate::node::{Accounts, Node, Role, Setup};
use crate::replica::{Follower, Publisher};
use crate::server::{self, Addresses, Timing};
use crate::settings::{SettingsError, parse_duration};

#[derive(clap::Args)]
pub struct Args {
    /// Where partners drop their files, if any do. It may repeat, and take options: ?at=prod/Acme&role=ARN
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX")]
    inbox: Vec<String>,
    /// Where the store is kept. It is made if need be
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Publish each commit here, for replicas to follow
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX", help_heading = "Fleet")]
    publish: Option<String>,
    /// How long a published file stays once it is no longer needed
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration, help_heading = "Fleet", requires = "publish")]
    publish_grace: Duration,
    /// Be a read-only replica of what a loader publishes here
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX", help_heading = "Fleet", conflicts_with_all = ["inbox", "publish"])]
    follow: Option<String>,
    /// How long a replica waits between looks for new feeds. It looks for opt-outs and writes four times a second
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = positive_duration, help_heading = "Fleet", requires = "follow", conflicts_with_all = ["inbox", "publish"])]
    poll_interval: Duration,
    /// Fetch and serve only these accounts' feeds and campaigns
    #[arg(long, value_name = "ACCOUNT,…", value_delimiter = ',', value_parser = account, help_heading = "Fleet", requires = "follow", conflicts_with_all = ["inbox", "publish"])]
    accounts: Vec<String>,
    /// Refuse lookups after this long without confirming that no published opt-out is missing
    #[arg(long, value_name = "TIME|off", default_value = "24h", value_parser = max_lag, help_heading = "Fleet")]
    max_lag: MaxLag,
    #[command(flatten)]
    configured: Configured,
    /// Let lookups in without a token, because a mesh guards the port. It never opens admin calls or the page
    #[arg(long)]
    allow_anonymous: bool,
    #[command(flatten)]
    listening: Listening,
    /// Once listening, print the addresses as one line of JSON
    #[arg(long)]
    json: bool,
}

/// `None` is no limit.
#[derive(Clone, Copy)]
struct MaxLag(Option<Duration>);

#[derive(Clone, Copy, clap::Args)]
pub struct Listening {
    /// The address for gRPC
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051", value_parser = address)]
    listen: SocketAddr,
    /// The address for the status page, metrics and probes
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080", value_parser = address)]
    http_listen: SocketAddr,
    /// How long to wait between scans
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = positive_duration)]
    scan_interval: Duration,
    /// On SIGTERM, how long to go on taking calls after turning readiness off
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = parse_duration)]
    drain_delay: Duration,
    /// How long calls then have to finish
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    drain_deadline: Duration,
    /// Ask clients to reconnect after this long, so that new replicas get traffic
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = positive_duration)]
    max_connection_age: Duration,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let exposure = Exposure { public: args.listening.is_public(), allow_anonymous: args.allow_anonymous };
    let setup = Setup::new(args.configured.read()?, exposure)?;
    let role = args.role(&setup.config)?;
    let node = Node::new(role, setup, args.configured.config, exposure);
    let has_files = node.store().view().feeds.values().any(|feed| feed.state.exists);
    if has_files && args.inbox.is_empty() && args.follow.is_none() {
        let why = "has feeds of partners' files, which would get no more; give --inbox";
        return Err(SettingsError(format!("{} {why}", args.data.display())).into());
    }
    server::run(node, args.listening.addresses(), args.listening.timing(), |addresses| {
        if args.json {
            writeln!(std::io::stdout(), "{}", serde_json::to_string(&addresses)?)?;
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn role(&self, config: &Config) -> Result<Role> {
        if let Some(location) = &self.follow {
            let followed = published(location)?;
            let accounts = Accounts::new(self.accounts.iter().cloned());
            let store = self.configured.open_replica(config, &self.data, &accounts)?;
            let follower = Follower::new(store, followed, self.poll_interval, self.max_lag.0)?;
            return Ok(Role::Replica(Box::new(follower), accounts));
        }
        let Some(published) = self.publish.as_deref().map(published).transpose()? else {
            return Ok(Role::Alone(self.configured.open_loader(config, &self.inbox, &self.data)?));
        };
        let inboxes = buckets(&self.inbox)?;
        let store = self.configured.open_store(config, &self.data)?;
        let publisher = Publisher::new(store.clone(), published, self.publish_grace, self.max_lag.0);
        Ok(Role::Publishing(Loader::new(store, inboxes, PROGRESS.clone()), Box::new(publisher)))
    }
}

impl Listening {
    pub fn is_public(self) -> bool {
        [self.listen, self.http_listen].iter().any(|address| !address.ip().to_canonical().is_loopback())
    }

    pub fn addresses(self) -> Addresses {
        Addresses { grpc: self.listen, http: self.http_listen }
    }

    pub fn timing(self) -> Timing {
        let Listening { scan_interval, drain_delay, drain_deadline, max_connection_age, .. } = self;
        Timing { scan_interval, drain_delay, drain_deadline, max_connection_age }
    }
}

fn account(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("an account's name is empty") } else { Ok(text.trim().to_owned()) }
}

fn max_lag(text: &str) -> Result<MaxLag, String> {
    if text == "off" { Ok(MaxLag(None)) } else { positive_duration(text).map(|lag| MaxLag(Some(lag))) }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; write it as 127.0.0.1:50051"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or("the host has no address".into())
}

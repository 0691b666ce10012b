//! Prints a listener's segments, using the tonic client that is generated from `proto/segmentd.proto`.
//!
//! ```text
//! cargo run --example lookup -- 127.0.0.1:50051 12345 gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20
//! ```

use std::time::Duration;

use anyhow::{Result, bail};
use segmentd::grpc::proto::LookupRequest;
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;

/// An ad server would allow far less, and serve an untargeted ad on any error.
const DEADLINE: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [server, account, ids @ ..] = &arguments[..] else { bail!("usage: lookup HOST:PORT ACCOUNT ID...") };
    for segment in lookup(server, std::env::var("SEGMENTD_TOKEN").ok(), account, ids).await? {
        println!("{}", segment.escape_debug());
    }
    Ok(())
}

/// Returns each segment as `FEED:SEGMENT_ID`.
pub async fn lookup(server: &str, token: Option<String>, account: &str, ids: &[String]) -> Result<Vec<String>> {
    // An ad server would connect once, and clone the client for each call.
    let mut client = LookupServiceClient::connect(format!("http://{server}")).await?;
    let mut request =
        tonic::Request::new(LookupRequest { account: account.into(), ids: ids.into(), ..Default::default() });
    request.set_timeout(DEADLINE);
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
    }
    let feeds = client.lookup(request).await?.into_inner().feeds;
    Ok(feeds.iter().flat_map(|feed| feed.segment_ids.iter().map(|id| format!("{}:{id}", feed.feed))).collect())
}

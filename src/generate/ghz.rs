//! Data files for ghz: for each call, a JSON array of requests about a workload's listeners.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};

use super::campaigns::campaigns;
use super::events;
use super::feed::Feed;
use super::workload::Workload;

const BATCH_IDS: usize = 100;
/// ghz sends the whole file on each stream, and times the stream as one call.
const STREAM_REQUESTS: usize = 100;

/// Writes `lookup.json`, `is-member.json`, `batch-lookup.json`, `stream-lookup.json`, `match.json` and `write.json`.
/// Each but the stream's asks about `ids` listeners. `campaigns.json` has campaigns for Match to find.
pub fn write(
    folder: &Path,
    workload: &Workload,
    feed: &Feed,
    ids: usize,
    hit_ratio: f64,
    campaign_count: usize,
) -> Result<Vec<PathBuf>> {
    let mut rng = Rng::with_seed(workload.shape().seed);
    let listeners: Vec<u64> = (0..ids).map(|_| workload.draw(&mut rng, hit_ratio)).collect();
    let account = feed.owner();
    let ask = |listeners: &[u64]| {
        let ids = Vec::from_iter(listeners.iter().map(|&listener| workload.id(listener)));
        json!({ "account": account, "ids": ids })
    };
    let is_member = |listener: &[u64]| {
        let mut request = ask(listener);
        let segments = workload.questions(listener[0]).map(|(rank, _)| workload.segment_name(feed, rank));
        request["segments"] = json!(segments);
        request
    };
    let mut write_request = |listeners: &[u64]| {
        let change = |&listener: &u64| {
            let (segment, ttl_s) = events::draw(workload, listener, &mut rng);
            json!({ "id": workload.id(listener), "add": [segment], "ttl_s": ttl_s })
        };
        json!({ "feed": events::FEED, "changes": Vec::from_iter(listeners.iter().map(change)) })
    };
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let write = |name: &str, requests: &mut dyn Iterator<Item = Value>| {
        let path = folder.join(name);
        let lines: Vec<String> = requests.map(|request| request.to_string()).collect();
        fs::write(&path, format!("[{}]\n", lines.join(",\n")))
            .with_context(|| format!("cannot write {}", path.display()))?;
        anyhow::Ok(path)
    };
    Ok(vec![
        write("lookup.json", &mut listeners.chunks(1).map(ask))?,
        write("is-member.json", &mut listeners.chunks(1).map(is_member))?,
        write("batch-lookup.json", &mut listeners.chunks(BATCH_IDS).map(ask))?,
        write("stream-lookup.json", &mut listeners.chunks(1).take(STREAM_REQUESTS).map(ask))?,
        write("match.json", &mut listeners.chunks(1).map(ask))?,
        write("write.json", &mut listeners.chunks(BATCH_IDS).map(&mut write_request))?,
        write("campaigns.json", &mut campaigns(workload, feed, campaign_count).iter().map(|campaign| json!(campaign)))?,
    ])
}

//! `/metrics`, in Prometheus's text format. No label comes from a caller, and those from partners are capped.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::failure::failed;
use crate::metrics::{CODES, LATENCY_BOUNDS_US, Latency, Metrics};
use crate::status::{FeedStatus, Freshness, MAX_LISTED, Monitor, Summary};

/// The label of all accounts past the cap. No folder, and so no unlisted account, has this name.
const OTHER_ACCOUNTS: &str = "/other";

/// Everything that one scrape shows.
#[derive(Debug)]
struct Scrape {
    summary: Summary,
    feeds: Vec<FeedStatus>,
    changes: u64,
    restrictions: Vec<(&'static str, u64)>,
    /// By method and code.
    calls: Vec<([(&'static str, &'static str); 2], Latency)>,
    /// By account, id type and result.
    ids: BTreeMap<(String, &'static str, &'static str), u64>,
}

pub async fn metrics(State(monitor): State<Arc<Monitor>>) -> Result<Response, Response> {
    let node = monitor.node().clone();
    let text = monitor.summary(move |summary, feeds| {
        let (mut registry, mut text) = (Registry::with_prefix("segmentd"), String::new());
        let (calls, ids) = (calls(&node.metrics), ids(&node.metrics));
        let (changes, restrictions) = (node.metrics.changes(), node.metrics.restrictions());
        registry.register_collector(Box::new(Scrape { summary, feeds, changes, restrictions, calls, ids }));
        encode(&mut text, &registry).map(|()| text)
    });
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text.await.map_err(failed)?.map_err(failed)?).into_response())
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.server(&mut out)?;
        self.feeds(&mut out)?;
        self.traffic(&mut out)
    }
}

impl Scrape {
    fn server(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let summary = &self.summary;
        let scan_age = summary.last_scan.map(|ended| summary.now.duration_since(ended).as_secs_f64());
        let lag = summary.fleet.as_ref().map_or(0.0, |fleet| fleet.lag_s);
        let confirmed = summary.fleet.as_ref().and_then(|fleet| fleet.opt_outs_confirmed);
        let unconfirmed = confirmed.map(|at| summary.now.duration_since(at).as_secs_f64().abs());
        let max_lag = summary.fleet.as_ref().and_then(|fleet| fleet.max_lag_s).map(|seconds| seconds as f64);
        for (name, help, value) in [
            ("ready", "Whether it is ready for lookups.", Some(f64::from(summary.ready))),
            ("store_version", "The version of the store that it serves.", Some(summary.version as f64)),
            ("errors", "How many errors its status shows.", Some(summary.errors.len() as f64)),
            ("opt_outs", "Ids that have opted out.", Some(summary.opt_outs as f64)),
            ("table_bytes", "The size of the tables that lookups read.", Some(summary.tables.bytes as f64)),
            ("table_resident_bytes", "How much of them is in memory.", Some(summary.tables.resident_bytes as f64)),
            ("table_locked_bytes", "How much of them is locked there.", Some(summary.tables.locked_bytes as f64)),
            ("campaigns", "Campaigns of all accounts.", Some(summary.campaign_count as f64)),
            ("paused_campaigns", "Campaigns that are paused.", Some(summary.paused_campaign_count as f64)),
            ("scan_age_seconds", "Time since a scan of the inboxes ended.", scan_age),
            ("replica_lag_seconds", "Time since it was known to agree with what is published.", Some(lag)),
            ("opt_outs_unconfirmed_seconds", "Time since it was known to have every published opt-out.", unconfirmed),
            ("max_lag_seconds", "How long that may be before it refuses lookups.", max_lag),
        ] {
            gauges(out, name, help, value.map(|value| ([], value)))?;
        }
        let concerns = summary.concern_counts.iter().map(|(kind, count)| ([("kind", kind.as_str())], *count as f64));
        gauges(out, "concerns", "What needs attention, by kind.", concerns)?;
        let feeds = summary.feed_counts.iter().map(|(state, count)| ([("state", state.name())], *count as f64));
        gauges(out, "feeds", "Feeds by state.", feeds)?;
        let deliveries =
            summary.delivery_counts.iter().map(|(state, count)| ([("state", state.name())], *count as f64));
        gauges(out, "deliveries", "Deliveries by state.", deliveries)
    }

    fn feeds(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let mut by_feed = |name, help, value: &dyn Fn(&FeedStatus) -> Option<f64>| {
            gauges(out, name, help, self.feeds.iter().filter_map(|feed| Some(([("feed", &*feed.name)], value(feed)?))))
        };
        by_feed("feed_listeners", "Unexpired ids.", &|feed| Some(feed.listeners as f64))?;
        by_feed("feed_bytes", "The size of its tables and live maps.", &|feed| Some(feed.bytes() as f64))?;
        by_feed("feed_age_seconds", "Time since the start of the day that its newest delivery is dated.", &|feed| {
            Some((self.summary.now.as_second() - feed.newest_delivery?.start_unix_s()).max(0) as f64)
        })?;
        by_feed("feed_stale", "Whether it is overdue, or has no listener delivery in effect.", &|feed| {
            feed.writes.is_none().then_some(matches!(feed.state, Freshness::Stale | Freshness::Empty).into())
        })?;
        by_feed("feed_write_age_seconds", "Time since an events feed's last write.", &|feed| {
            Some(feed.writes.as_ref()?.age_s as f64)
        })?;
        by_feed("feed_quiet", "Whether an events feed has had no write for its quiet_after.", &|feed| {
            feed.writes.as_ref().map(|writes| (writes.age_s > writes.quiet_after_s).into())
        })?;
        by_feed("feed_damaged", "Whether damage keeps it from being served.", &|feed| {
            Some(feed.damage.is_some().into())
        })
    }

    fn traffic(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let mut family = out.encode_descriptor("calls", "Calls that ended.", None, MetricType::Counter)?;
        for (labels, latency) in &self.calls {
            family.encode_family(labels)?.encode_counter::<NoLabelSet, u64, u64>(&latency.count(), None)?;
        }
        let help = "Time from a call's headers to its answer, in the server.";
        let mut family = out.encode_descriptor("call_duration_seconds", help, None, MetricType::Histogram)?;
        for (labels, latency) in &self.calls {
            let bounds = LATENCY_BOUNDS_US.iter().map(|bound| *bound as f64 / 1e6);
            let (buckets, sum): (Vec<_>, _) = (bounds.zip(latency.buckets).collect(), latency.sum.as_secs_f64());
            family.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, latency.count(), &buckets, None)?;
        }
        let help = "Changes in writes that were acknowledged.";
        out.encode_descriptor("changes", help, None, MetricType::Counter)?
            .encode_counter::<NoLabelSet, u64, u64>(&self.changes, None)?;
        let help = "Answers about a listener who is not to be targeted, by cause.";
        let mut family = out.encode_descriptor("restrictions", help, None, MetricType::Counter)?;
        for (cause, count) in &self.restrictions {
            family.encode_family(&[("cause", *cause)])?.encode_counter::<NoLabelSet, u64, u64>(count, None)?;
        }
        let help = "Ids looked up, by whether their listener had a segment.";
        let mut family = out.encode_descriptor("ids", help, None, MetricType::Counter)?;
        for ((account, id_type, result), count) in &self.ids {
            let labels = [("account", account.as_str()), ("id_type", *id_type), ("result", *result)];
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, u64, u64>(count, None)?;
        }
        Ok(())
    }
}

/// Each method's latencies by code. OK is always listed, and another code only once a call has ended with it.
fn calls(metrics: &Metrics) -> Vec<([(&'static str, &'static str); 2], Latency)> {
    let mut all = vec![];
    for (method, calls) in metrics.all_calls() {
        let by_code = CODES.into_iter().enumerate().map(|(number, code)| (code, calls.latency(number)));
        let seen = by_code.filter(|(code, latency)| *code == "OK" || latency.count() > 0);
        all.extend(seen.map(|(code, latency)| ([("method", method), ("code", code)], latency)));
    }
    all
}

/// Hits and misses by account and id type. Accounts past [`MAX_LISTED`] share one label. Only accounts that have been
/// asked for count towards that cap, so a partner's new folders take no place under it.
fn ids(metrics: &Metrics) -> BTreeMap<(String, &'static str, &'static str), u64> {
    let mut ids = BTreeMap::new();
    let accounts = metrics.all_hits().into_iter().map(|(account, hits)| {
        (account, hits.by_id_type().filter(|(_, misses, hits)| misses + hits > 0).collect::<Vec<_>>())
    });
    for (place, (account, id_types)) in accounts.filter(|(_, id_types)| !id_types.is_empty()).enumerate() {
        let account = if place < MAX_LISTED { &account } else { OTHER_ACCOUNTS };
        for (id_type, misses, hits) in id_types {
            for (result, count) in [("miss", misses), ("hit", hits)] {
                *ids.entry((account.to_owned(), id_type, result)).or_default() += count;
            }
        }
    }
    ids
}

fn gauges<'a, const N: usize>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    rows: impl IntoIterator<Item = ([(&'a str, &'a str); N], f64)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    rows.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::IdType;

    #[test]
    fn accounts_past_the_cap_share_a_label() {
        let metrics = Metrics::default();
        metrics.hits("idle");
        (0..MAX_LISTED + 7).for_each(|account| metrics.hits(&account.to_string()).count(&IdType::Ip, true));
        let ids = ids(&metrics);
        assert_eq!((ids.len(), ids[&(OTHER_ACCOUNTS.into(), "ip", "hit")]), (2 * (MAX_LISTED + 1), 7));
    }
}

//! Campaigns that target a workload's segments.

use fastrand::Rng;

use super::feed::Feed;
use super::workload::Workload;
use crate::query::campaigns::Campaign;

/// Campaigns of 2 to 10 terms, shaped as buyers write them: one of these, and one of those, and perhaps not that.
pub fn campaigns(workload: &Workload, feed: &Feed, count: usize) -> Vec<Campaign> {
    let mut rng = Rng::with_seed(workload.shape().seed);
    let ranks = workload.shape().segment_ids as u32;
    let campaign = |number| {
        let term_count = rng.u32(2..=10);
        let mut terms: Vec<_> = (0..term_count).map(|_| workload.segment_name(feed, rng.u32(..ranks))).collect();
        let excluded = terms.pop_if(|_| term_count > 2 && rng.u8(..4) == 0);
        let (these, those) = terms.split_at(rng.u32(1..terms.len() as u32) as usize);
        let exclusion = excluded.map(|term| format!(" AND NOT {term}")).unwrap_or_default();
        Campaign {
            id: format!("c{number}"),
            target: format!("({}) AND ({}){exclusion}", these.join(" OR "), those.join(" OR ")),
            match_anonymous: false,
        }
    };
    (1..=count).map(campaign).collect()
}

//! The admins' calls that opt listeners out, and that lift opt-outs. Both block.

use std::collections::BTreeSet;

use tonic::{Request, Status};

use super::audit::{act, without_ids};
use super::explain::ignored;
use super::proto::{EraseReceipt, EraseRequest, EraseResponse, IgnoredId, UneraseRequest, UneraseResponse};
use crate::answer::{erasure, keys_ever_erased};
use crate::node::Node;
use crate::query::erasure::Erasure;
use crate::store::Act;

pub const MAX_ERASE_IDS: usize = 100_000;
/// An unerase looks for each of its keys in every events feed while the log waits, so it takes fewer.
pub const MAX_UNERASE_IDS: usize = 1_000;

pub fn erase(node: &Node, request: &Request<EraseRequest>) -> Result<EraseResponse, Status> {
    let EraseRequest { ids, reason } = request.get_ref();
    check_count(ids, MAX_ERASE_IDS)?;
    let act = act(node, request, "erase", "", reason)?;
    let Erasure { keys, ids: erased, found, found_by_feed, ip_addresses, doubts } =
        erasure(&node.serving().clone(), ids);
    let caller = act.caller.clone();
    let version = node.erase(&keys, (erased > 0).then(|| about_ids(act, reason, erased, ids)))?;
    let now = node.clock.now();
    let gone_by = node.clears_by(now.day()).to_string();
    let doubtful = doubts.into_iter().map(|(index, cause)| IgnoredId { index: index as u32, cause: cause.into() });
    Ok(EraseResponse {
        receipt: Some(EraseReceipt { time: now.to_string(), caller, found: found_by_feed, gone_by, ip_addresses }),
        erased,
        version,
        ignored: ignored(ids),
        found: Some(found),
        doubtful: doubtful.collect(),
    })
}

pub fn unerase(node: &Node, request: &Request<UneraseRequest>) -> Result<UneraseResponse, Status> {
    let UneraseRequest { ids, reason } = request.get_ref();
    check_count(ids, MAX_UNERASE_IDS)?;
    let act = act(node, request, "unerase", "", reason)?;
    if act.reason.is_empty() {
        return Err(Status::invalid_argument("the reason is missing; say why these listeners may be served again"));
    }
    let keys_by_id = keys_ever_erased(&node.serving().clone(), ids);
    let keys = Vec::from_iter(BTreeSet::from_iter(keys_by_id.iter().flat_map(|(_, keys)| keys).copied()));
    let act = (!keys_by_id.is_empty()).then(|| about_ids(act, reason, keys_by_id.len() as u64, ids));
    let (lifted, version) = node.unerase(&keys, act)?;
    let lifted = BTreeSet::from_iter(lifted);
    let (unerased, others): (Vec<_>, Vec<_>) =
        keys_by_id.iter().partition(|(_, keys)| keys.iter().any(|key| lifted.contains(key)));
    Ok(UneraseResponse {
        unerased: unerased.len() as u64,
        version,
        ignored: ignored(ids),
        not_erased_ids: others.into_iter().map(|(index, _)| *index as u32).collect(),
    })
}

fn check_count(ids: &[String], most: usize) -> Result<(), Status> {
    if ids.len() > most { Err(Status::invalid_argument(format!("this call takes at most {most} ids"))) } else { Ok(()) }
}

/// The audit says only how many ids a call had. `reason` is as the call gave it, with its ids whole.
fn about_ids(act: Act, reason: &str, count: u64, ids: &[String]) -> Act {
    let subject = format!("{count} {}", if count == 1 { "id" } else { "ids" });
    let reason = if reason.is_empty() { String::new() } else { without_ids(reason.trim(), ids) };
    Act { subject, reason, ..act }
}

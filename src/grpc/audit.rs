//! How an admin's call gets its entry in the audit, and the call that lists the entries. All of it blocks.

use prost::Message;
use tonic::{Code, Request, Status};

use super::proto::{AuditRecord, AuditRequest, AuditResponse};
use crate::formats::exported::unquoted;
use crate::model::{Day, Second};
use crate::node::Node;
use crate::store::{Act, AuditId};

const MAX_REASON_BYTES: usize = 1000;
/// A longer subject is no real path or name, and is cut short.
const SUBJECT_CHARS: usize = 1000;
/// An answer stays well below the 4 MiB that clients take by default.
const PAGE_BYTES: usize = 2 << 20;
/// An id's value that is shorter than this is hidden only with its type before it, since it may be any word.
const SHORTEST_BARE_ID: usize = 6;

/// The entry for a call. `action` is the command that makes the call.
pub fn act<T>(node: &Node, request: &Request<T>, action: &str, subject: &str, reason: &str) -> Result<Act, Status> {
    if reason.len() > MAX_REASON_BYTES {
        return Err(Status::invalid_argument(format!("the reason may have at most {MAX_REASON_BYTES} bytes")));
    }
    Ok(Act {
        caller: node.setup().policy.identify(request.extensions().get().copied()).name().into(),
        action: action.into(),
        subject: subject.chars().take(SUBJECT_CHARS).collect(),
        reason: reason.trim().into(),
    })
}

/// Makes a change. Its entry is recorded first, so that no crash leaves a change without one. A change that is refused
/// has its entry taken back, and one whose outcome is unknown keeps it.
pub fn audited<T>(node: &Node, act: Act, change: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    let entry = node.record(act)?;
    let outcome = change();
    if outcome.as_ref().is_err_and(|status| status.code() != Code::Unavailable) {
        node.retract(&entry);
    }
    outcome
}

/// A reason without any of these ids, which the audit must not hold.
pub fn without_ids(reason: &str, ids: &[String]) -> String {
    let (mut reason, mut lower) = (reason.to_owned(), reason.to_ascii_lowercase());
    for id in ids.iter().map(|id| id.trim().to_ascii_lowercase()) {
        let Some((_, value)) = id.split_once(':') else { continue };
        let bare = Some(unquoted(value)).filter(|value| value.len() >= SHORTEST_BARE_ID);
        for spelling in [id.as_str()].into_iter().chain(bare) {
            let starts = Vec::from_iter(lower.match_indices(spelling).map(|(start, _)| start));
            for start in starts.into_iter().rev() {
                reason.replace_range(start..start + spelling.len(), "[id]");
                lower.replace_range(start..start + spelling.len(), "[id]");
            }
        }
    }
    reason
}

pub fn list(node: &Node, AuditRequest { since, page_token }: AuditRequest) -> Result<AuditResponse, Status> {
    let after = if !page_token.is_empty() {
        serde_json::from_str(&page_token).map_err(|_| Status::invalid_argument("page_token is not from an answer"))?
    } else if !since.is_empty() {
        let day = since.parse::<jiff::civil::Date>().ok().and_then(|date| Day::try_from(date).ok());
        let day = day.ok_or_else(|| Status::invalid_argument("since must be a day, written YYYY-MM-DD"))?;
        AuditId(Second::of_unix_s(day.start_unix_s()), String::new(), 0)
    } else {
        AuditId::default()
    };
    let mut answer = AuditResponse { faults: node.gather_audit()?, ..AuditResponse::default() };
    let mut bytes = 0;
    let faults = node.store().log().audit().list(&after, |id, Act { caller, action, subject, reason }| {
        let record = AuditRecord { time: id.0.to_string(), caller, action, subject, reason };
        bytes += record.encoded_len();
        answer.records.push(record);
        if bytes >= PAGE_BYTES {
            answer.next_page_token = serde_json::to_string(&id).expect("an id is numbers and text");
        }
        bytes < PAGE_BYTES
    });
    answer.faults.extend(faults);
    Ok(answer)
}

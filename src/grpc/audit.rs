//! How an admin's call gets its entry in the audit, and the call that lists the entries. All of it blocks.

use std::net::{IpAddr, SocketAddr};

use prost::Message;
use tonic::{Code, Request, Status};

use super::proto::{AuditRecord, AuditRequest, AuditResponse};
use crate::formats::exported::unquoted;
use crate::formats::id_shape::{is_uuid_or_hash, looks_like_email};
use crate::model::{Day, IdType, Second};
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
        reason: without_id_shapes(reason.trim()),
    })
}

/// Makes a change. Its entry is recorded first, so that no crash leaves a change without one. The entry is taken back if
/// the call is refused or its answer is no change, and is kept if the outcome is unknown.
pub fn audited<T>(
    node: &Node,
    act: Act,
    change: impl FnOnce() -> Result<T, Status>,
    is_change: fn(&T) -> bool,
) -> Result<T, Status> {
    let entry = node.record(act)?;
    let outcome = change();
    if !outcome.as_ref().map_or_else(|status| status.code() == Code::Unavailable, is_change) {
        node.retract(entry);
    }
    outcome
}

/// A reason without the words that look like a listener's id, whether or not they are among its call's.
fn without_id_shapes(reason: &str) -> String {
    let is_id = |word: &str| {
        let has_type = word.split_once(':').is_some_and(|(name, value)| {
            !value.is_empty() && IdType::parse(name.as_bytes()).is_some_and(|id_type| id_type.is_well_known())
        });
        let has_hash = [32, 36].into_iter().any(|length| word.as_bytes().windows(length).any(is_uuid_or_hash));
        let is_address = word.parse::<IpAddr>().is_ok() || word.parse::<SocketAddr>().is_ok();
        has_type || has_hash || looks_like_email(word) || is_address
    };
    let mut cleaned = String::with_capacity(reason.len());
    for piece in reason.split_inclusive(|c: char| !c.is_alphanumeric() && !"-_.:@+".contains(c)) {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
        cleaned += if is_id(word) { "[id]" } else { word };
        cleaned += &piece[word.len()..];
    }
    cleaned
}

/// A reason without any of these ids, or whatever else looks like one.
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
    without_id_shapes(&reason)
}

pub fn list(node: &Node, AuditRequest { since, page_token }: AuditRequest) -> Result<AuditResponse, Status> {
    let after = if !page_token.is_empty() {
        serde_json::from_str(&page_token).map_err(|_| Status::invalid_argument("page_token is not from an answer"))?
    } else if !since.is_empty() {
        let day = since.parse::<jiff::civil::Date>().ok().and_then(|date| Day::try_from(date).ok());
        let day = day.ok_or_else(|| Status::invalid_argument("since must be a day, written YYYY-MM-DD"))?;
        AuditId { time: Second::of_unix_s(day.start_unix_s()), ..AuditId::default() }
    } else {
        AuditId::default()
    };
    let mut answer = AuditResponse::default();
    if page_token.is_empty() {
        answer.faults = node.gather_audit()?;
    }
    let mut bytes = 0;
    let faults = node.store().log().audit().list(&after, |id, Act { caller, action, subject, reason }| {
        let record = AuditRecord { time: id.time.to_string(), caller, action, subject, reason };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_keeps_its_words_and_loses_whatever_may_be_an_id() {
        let reason = "Ticket 4711: (90468516-427e-453b-b8f7-fee93c539f76), id=90468516427E453BB8F7FEE93C539F76 \
                      cookie:aB3 of ann@example.com at 10.1.2.3. See 1.2, é.";
        assert_eq!(without_id_shapes(reason), "Ticket 4711: ([id]), id=[id] [id] of [id] at [id]. See 1.2, é.");
        assert_eq!(without_ids("X9-plain, or a", &["sid:x9-PLAIN".into(), "sid:a".into()]), "[id], or a");
        let reason = "cookie:Zm9v/YmFy== user-90468516-427e-453b-b8f7-fee93c539f76 10.1.2.3:443";
        assert_eq!(without_ids(reason, &["cookie:Zm9v/YmFy==".into()]), "[id] [id] [id]");
    }
}

//! The calls that describe one listener to a person: Explain and Export. Both may wait for the disk.

use std::future::poll_fn;
use std::sync::Arc;

use prost::Message;
use tokio::sync::Semaphore;
use tonic::Status;

use super::proto::*;
use super::reply::Reply;
use super::requests::Requests;
use super::wire::{Question, fields, malformed, signals, write_framed};
use crate::answer::{Explained, Explanation, Export, Hidden, Inquiry, Limit, Verdict};
use crate::model::Id;
use crate::node::Node;
use crate::settings::TokenHash;

/// The field of `ExplainRequest` that no other lookup has.
const CAMPAIGN_ID: u32 = 7;
/// So that many callers cannot take all the threads that admin calls run on.
static PERMITS: Semaphore = Semaphore::const_new(4);

pub async fn serve(
    node: &Arc<Node>,
    token: Option<TokenHash>,
    mut requests: Requests,
    reply: &mut Reply<'_>,
) -> Result<(), Status> {
    reply.wait(poll_fn(|context| requests.poll_only(context))).await?;
    let (node, messages) = (node.clone(), requests.into_messages());
    let work = async {
        let permit = PERMITS.acquire().await;
        let explained = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            explain(&node, token, messages.ready().next().unwrap_or_default())
        });
        explained.await.map_err(|error| Status::internal(error.to_string()))?
    };
    let answer = reply.wait(work).await?;
    let mut framed = vec![];
    write_framed(&mut framed, |out| out.extend(answer.encode_to_vec()));
    reply.send_only(framed)
}

pub fn export(node: &Node, ids: &[String]) -> Result<ExportResponse, Status> {
    let Export { segments, erased_ids, unavailable_feeds, lacks_history, version } = Export::of(node, ids)?;
    let segments = segments.into_iter().map(|(id_type, segment)| ExplainedSegment { id_type, ..segment.into() });
    Ok(ExportResponse {
        segments: segments.collect(),
        version,
        ignored: ignored(ids),
        unavailable_feeds,
        erased_ids: erased_ids.into_iter().map(|index| index as u32).collect(),
        lacks_history,
    })
}

/// Those of a request's ids that cannot be read, with why.
pub fn ignored(ids: &[impl AsRef<[u8]>]) -> Vec<IgnoredId> {
    Id::unreadable(ids).map(|(index, cause)| IgnoredId { index: index as u32, cause: cause.to_string() }).collect()
}

fn explain(node: &Node, token: Option<TokenHash>, request: &[u8]) -> Result<ExplainResponse, Status> {
    let mut question = Question::default();
    question.read(request, Limit::LISTENER_IDS)?;
    let (_, campaign_id) = fields(request).filter(|(key, _)| *key == CAMPAIGN_ID).last().unwrap_or_default();
    let inquiry = Inquiry {
        token,
        account: question.account,
        ids: &question.ids,
        signals: &question.privacy.iter().map(|privacy| signals(privacy)).collect::<Result<Vec<_>, _>>()?,
        campaign_id: str::from_utf8(campaign_id).map_err(|_| malformed())?,
    };
    let Explanation { segments, is_erased, restriction, verdict, unavailable_feeds, version } =
        inquiry.explain(node)?;
    Ok(ExplainResponse {
        segments: segments.into_iter().map(Into::into).collect(),
        version,
        ignored: ignored(&question.ids),
        unavailable_feeds,
        erased: is_erased,
        campaign: verdict.map(Into::into),
        restricted: restriction.map(|cause| cause.name().into()).unwrap_or_default(),
    })
}

impl From<Explained> for ExplainedSegment {
    fn from(Explained { feed, segment_id, name, cpm_micros, expiry, hidden, delivery }: Explained) -> ExplainedSegment {
        let (served_through, expires) = (expiry.day_before().to_string(), expiry.to_string());
        let [served_through, expires] =
            [served_through, expires].map(|time| if hidden == Some(Hidden::Removed) { String::new() } else { time });
        let hidden = hidden.map(|why| why.to_string()).unwrap_or_default();
        ExplainedSegment {
            feed,
            segment_id,
            name,
            cpm_micros,
            served_through,
            hidden,
            expires,
            delivery,
            id_type: String::new(),
        }
    }
}

impl From<Verdict> for CampaignVerdict {
    fn from(Verdict { campaign_id, target, matches, cpm_micros, reason, terms }: Verdict) -> CampaignVerdict {
        let terms =
            terms.into_iter().map(|term| TermValue { segment: term.segment, member: term.is_member, note: term.note });
        CampaignVerdict { campaign_id, target, matches, cpm_micros, reason, terms: terms.collect() }
    }
}

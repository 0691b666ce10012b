//! The operators' calls that replace and list an account's campaigns. Both block.

use tonic::Status;

use super::proto::{self, CampaignState, ListCampaignsResponse, SetCampaignsRequest, SetCampaignsResponse};
use crate::model::Day;
use crate::node::Node;
use crate::query::campaigns::{Book, Campaign, CampaignSet, Matcher};

/// With more, the answer to a set that was saved could be too large for its caller to take.
const HINDERED_SHOWN: usize = 20;

pub fn set(node: &Node, request: SetCampaignsRequest) -> Result<SetCampaignsResponse, Status> {
    let SetCampaignsRequest { account, campaigns } = request;
    if account.is_empty() {
        return Err(Status::invalid_argument("the account is missing"));
    }
    let campaigns = campaigns.into_iter().map(|proto::Campaign { id, target }| Campaign { id, target }).collect();
    node.change(|loader, config| {
        let set = CampaignSet::compile(campaigns, |feed| config.settings.sees(&account, feed))
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        Book::save(loader.store(), &account, set.campaigns()).map_err(|error| Status::unavailable(error.to_string()))
    })?;
    let ListCampaignsResponse { mut campaigns, version } = list(node, &account)?;
    let count = campaigns.len() as u32;
    campaigns.retain(|campaign| !campaign.unavailable_segments.is_empty() || !campaign.paused.is_empty());
    let paused = campaigns.iter().filter(|campaign| !campaign.paused.is_empty()).count() as u32;
    let hindered = campaigns.len() as u32;
    campaigns.truncate(HINDERED_SHOWN);
    Ok(SetCampaignsResponse { count, version, paused, hindered, first_hindered: campaigns })
}

pub fn list(node: &Node, account: &str) -> Result<ListCampaignsResponse, Status> {
    let (serving, today) = (node.serving().clone(), node.clock.today());
    let matcher = serving.campaigns.matcher(account).map_err(Status::data_loss)?;
    let campaigns = matcher.into_iter().flat_map(|matcher| states(matcher, today)).collect();
    Ok(ListCampaignsResponse { campaigns, version: serving.version })
}

fn states(matcher: &Matcher, today: Day) -> impl Iterator<Item = CampaignState> {
    matcher.set().campaigns().iter().enumerate().map(move |(at, campaign)| CampaignState {
        id: campaign.id.clone(),
        target: campaign.target.clone(),
        paused: matcher.why_paused(at, today).unwrap_or_default(),
        unavailable_segments: matcher.unavailable(at, today),
    })
}

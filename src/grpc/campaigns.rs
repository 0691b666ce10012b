//! The operators' calls that replace and list an account's campaigns. Both block.

use tonic::Status;

use super::proto::{self, CampaignState, ListCampaignsResponse, SetCampaignsRequest, SetCampaignsResponse};
use crate::model::Day;
use crate::node::Node;
use crate::query::campaigns::{Book, Campaign, CampaignSet, Matcher};
use crate::store::Store;

pub fn set(node: &Node, store: &Store, request: SetCampaignsRequest) -> Result<SetCampaignsResponse, Status> {
    let SetCampaignsRequest { account, campaigns } = request;
    if account.is_empty() {
        return Err(Status::invalid_argument("the account is missing"));
    }
    let campaigns = campaigns.into_iter().map(|proto::Campaign { id, target }| Campaign { id, target }).collect();
    let setup = node.reread();
    let set = CampaignSet::compile(campaigns, |feed| setup.config.settings.sees(&account, feed))
        .map_err(|error| Status::invalid_argument(error.to_string()))?;
    Book::save(store, &account, set.campaigns()).map_err(|error| Status::unavailable(error.to_string()))?;
    let ListCampaignsResponse { campaigns, version } = list(node, &account, CampaignState::is_hindered)?;
    Ok(SetCampaignsResponse { count: set.campaigns().len() as u32, version, hindered: campaigns })
}

pub fn list(node: &Node, account: &str, keep: fn(&CampaignState) -> bool) -> Result<ListCampaignsResponse, Status> {
    let (serving, today) = (node.serving().clone(), node.clock.today());
    let matcher = serving.campaigns.matcher(account).map_err(Status::data_loss)?;
    let campaigns = matcher.into_iter().flat_map(|matcher| states(matcher, today)).filter(keep).collect();
    Ok(ListCampaignsResponse { campaigns, version: serving.version() })
}

impl CampaignState {
    fn is_hindered(&self) -> bool {
        !self.unavailable_segments.is_empty()
    }
}

fn states(matcher: &Matcher, today: Day) -> impl Iterator<Item = CampaignState> {
    matcher.set().campaigns().iter().enumerate().map(move |(at, campaign)| CampaignState {
        id: campaign.id.clone(),
        target: campaign.target.clone(),
        paused: matcher.why_paused(at, today).unwrap_or_default(),
        unavailable_segments: matcher.unavailable(at, today),
    })
}

//! The operators' calls. Their tokens have been checked. Each runs to its end even if its caller goes away.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::audit::{self, act, audited};
use super::convert::deliveries;
use super::explain::export;
use super::proto::admin_service_server::AdminService;
use super::proto::*;
use super::{campaigns, erases};
use crate::ingest::{Config, Loader, Refusal};
use crate::model::{IdType, Report, is_events_feed};
use crate::node::Node;
use crate::status::Monitor;
use crate::store::Act;

type Outcome<T> = Result<Response<T>, Status>;

pub struct Admin {
    pub node: Arc<Node>,
    pub monitor: Arc<Monitor>,
}

#[tonic::async_trait]
impl AdminService for Admin {
    async fn reload(&self, request: Request<ReloadRequest>) -> Outcome<ReloadResponse> {
        let act = act(&self.node, &request, "reload", "", "")?;
        let Report { deliveries: found, version, errors } = self.blocking(|node| Ok(node.reload(act)?)).await?;
        Ok(Response::new(ReloadResponse { deliveries: deliveries(found), version, errors }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Outcome<StatusResponse> {
        let json = self.monitor.status(request.into_inner().search, |status| serde_json::to_string(&status)).await;
        let json = json.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(StatusResponse { json: json.map_err(|error| Status::internal(error.to_string()))? }))
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Outcome<WithdrawResponse> {
        let WithdrawRequest { path, reason } = request.get_ref().clone();
        let act = act(&self.node, &request, "withdraw", &path, &reason)?;
        let (deliveries, version) = self.undo(act, move |loader, config| loader.withdraw(config, &path)).await?;
        Ok(Response::new(WithdrawResponse { deliveries, version }))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Outcome<ReleaseResponse> {
        let ReleaseRequest { path, reason } = request.get_ref().clone();
        let act = act(&self.node, &request, "release", &path, &reason)?;
        let (deliveries, version) = self.undo(act, move |loader, config| loader.release(config, &path)).await?;
        Ok(Response::new(ReleaseResponse { deliveries, version }))
    }

    async fn rebuild(&self, request: Request<RebuildRequest>) -> Outcome<RebuildResponse> {
        let RebuildRequest { feed, force, reason } = request.get_ref().clone();
        let act = act(&self.node, &request, if force { "rebuild --force" } else { "rebuild" }, &feed, &reason)?;
        let (deliveries, version) = self.undo(act, move |loader, config| loader.rebuild(config, &feed, force)).await?;
        Ok(Response::new(RebuildResponse { deliveries, version }))
    }

    async fn drop_feed(&self, request: Request<DropFeedRequest>) -> Outcome<DropFeedResponse> {
        let DropFeedRequest { feed, reason } = request.get_ref().clone();
        let act = act(&self.node, &request, "drop", &feed, &reason)?;
        let (deliveries, version) = if is_events_feed(&feed) {
            (vec![], self.change(act, move |node| Ok(node.drop_events_feed(&feed)?)).await?)
        } else {
            self.undo(act, move |loader, config| loader.drop_feed(config, &feed)).await?
        };
        Ok(Response::new(DropFeedResponse { deliveries, version }))
    }

    async fn drop_id_type(&self, request: Request<DropIdTypeRequest>) -> Outcome<DropIdTypeResponse> {
        let DropIdTypeRequest { feed, id_type, reason } = request.get_ref().clone();
        let id_type = IdType::parse(id_type.as_bytes())
            .ok_or(Status::invalid_argument("id_type must be the name of a type, such as gaid"))?;
        let act = act(&self.node, &request, "drop", &format!("{feed}, id type {}", id_type.name()), &reason)?;
        let (deliveries, version) =
            self.undo(act, move |loader, config| loader.drop_id_type(config, &feed, &id_type)).await?;
        Ok(Response::new(DropIdTypeResponse { deliveries, version }))
    }

    async fn set_campaigns(&self, request: Request<SetCampaignsRequest>) -> Outcome<SetCampaignsResponse> {
        let SetCampaignsRequest { account, campaigns, reason } = request.get_ref();
        let subject = campaigns::named(account, campaigns.iter().map(|campaign| &campaign.id));
        let act = act(&self.node, &request, "campaigns set", &subject, reason)?;
        self.change(act, |node| campaigns::set(node, request.into_inner())).await.map(Response::new)
    }

    async fn put_campaigns(&self, request: Request<PutCampaignsRequest>) -> Outcome<PutCampaignsResponse> {
        let PutCampaignsRequest { account, campaigns, reason } = request.get_ref();
        let subject = campaigns::named(account, campaigns.iter().map(|campaign| &campaign.id));
        let act = act(&self.node, &request, "campaigns put", &subject, reason)?;
        self.change(act, |node| campaigns::put(node, request.into_inner())).await.map(Response::new)
    }

    async fn delete_campaigns(&self, request: Request<DeleteCampaignsRequest>) -> Outcome<DeleteCampaignsResponse> {
        let DeleteCampaignsRequest { account, ids, reason } = request.get_ref();
        let act = act(&self.node, &request, "campaigns delete", &campaigns::named(account, ids.iter()), reason)?;
        let is_change = |answer: &DeleteCampaignsResponse| answer.deleted > 0;
        let delete = move |node: &Node| audited(node, act, || campaigns::delete(node, request.into_inner()), is_change);
        self.blocking(delete).await.map(Response::new)
    }

    async fn list_campaigns(&self, request: Request<ListCampaignsRequest>) -> Outcome<ListCampaignsResponse> {
        self.blocking(move |node| campaigns::list(node, &request.get_ref().account)).await.map(Response::new)
    }

    async fn erase(&self, request: Request<EraseRequest>) -> Outcome<EraseResponse> {
        self.blocking(move |node| erases::erase(node, &request)).await.map(Response::new)
    }

    async fn unerase(&self, request: Request<UneraseRequest>) -> Outcome<UneraseResponse> {
        self.blocking(move |node| erases::unerase(node, &request)).await.map(Response::new)
    }

    async fn audit(&self, request: Request<AuditRequest>) -> Outcome<AuditResponse> {
        self.blocking(|node| audit::list(node, request.into_inner())).await.map(Response::new)
    }

    async fn export(&self, request: Request<ExportRequest>) -> Outcome<ExportResponse> {
        self.blocking(move |node| export(node, &request.get_ref().ids)).await.map(Response::new)
    }
}

impl Admin {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Node) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let node = self.node.clone();
        tokio::task::spawn_blocking(move || work(&node)).await.map_err(|error| Status::internal(error.to_string()))?
    }

    async fn change<T: Send + 'static>(
        &self,
        act: Act,
        work: impl FnOnce(&Node) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.blocking(|node| audited(node, act, || work(node), |_| true)).await
    }

    async fn undo(
        &self,
        act: Act,
        work: impl FnOnce(&Loader, &Config) -> Result<Report, Refusal> + Send + 'static,
    ) -> Result<(Vec<Delivery>, u64), Status> {
        let report = self.change(act, |node| Ok(node.change(work)?)).await?;
        Ok((deliveries(report.deliveries), report.version))
    }
}

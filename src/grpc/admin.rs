//! The operators' calls. Their tokens have been checked. Each runs to its end even if its caller goes away.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::campaigns;
use super::convert::deliveries;
use super::explain::{export, ignored};
use super::proto::admin_service_server::AdminService;
use super::proto::*;
use crate::answer::erasure;
use crate::ingest::{Config, Loader, Refusal};
use crate::model::{IdType, Report, is_events_feed};
use crate::node::Node;
use crate::query::erasure::Erasure;
use crate::status::Monitor;

pub const MAX_ERASE_IDS: usize = 100_000;

type Reply<T> = Result<Response<T>, Status>;

pub struct Admin(pub Arc<Node>, pub Arc<Monitor>);

#[tonic::async_trait]
impl AdminService for Admin {
    async fn reload(&self, _: Request<ReloadRequest>) -> Reply<ReloadResponse> {
        let Report { deliveries: found, version, errors } =
            self.blocking(|node| Ok(node.loader().map(|_| node.scan())?)).await?;
        Ok(Response::new(ReloadResponse { deliveries: deliveries(found), version, errors }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Reply<StatusResponse> {
        let json = self.1.status(request.into_inner().search, |status| serde_json::to_string(&status)).await;
        let json = json.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(StatusResponse { json: json.map_err(|error| Status::internal(error.to_string()))? }))
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Reply<WithdrawResponse> {
        let (deliveries, version) =
            self.undo(move |loader, config| loader.withdraw(config, &request.get_ref().path)).await?;
        Ok(Response::new(WithdrawResponse { deliveries, version }))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<ReleaseResponse> {
        let (deliveries, version) =
            self.undo(move |loader, config| loader.release(config, &request.get_ref().path)).await?;
        Ok(Response::new(ReleaseResponse { deliveries, version }))
    }

    async fn rebuild(&self, request: Request<RebuildRequest>) -> Reply<RebuildResponse> {
        let RebuildRequest { feed, force } = request.into_inner();
        let (deliveries, version) = self.undo(move |loader, config| loader.rebuild(config, &feed, force)).await?;
        Ok(Response::new(RebuildResponse { deliveries, version }))
    }

    async fn drop_feed(&self, request: Request<DropFeedRequest>) -> Reply<DropFeedResponse> {
        if is_events_feed(&request.get_ref().feed) {
            let version = self.blocking(move |node| Ok(node.drop_events_feed(&request.get_ref().feed)?)).await?;
            return Ok(Response::new(DropFeedResponse { deliveries: vec![], version }));
        }
        let (deliveries, version) =
            self.undo(move |loader, config| loader.drop_feed(config, &request.get_ref().feed)).await?;
        Ok(Response::new(DropFeedResponse { deliveries, version }))
    }

    async fn drop_id_type(&self, request: Request<DropIdTypeRequest>) -> Reply<DropIdTypeResponse> {
        let DropIdTypeRequest { feed, id_type } = request.into_inner();
        let id_type = IdType::parse(id_type.as_bytes()).ok_or(Status::invalid_argument("id_type is no type's name"))?;
        let (deliveries, version) =
            self.undo(move |loader, config| loader.drop_id_type(config, &feed, &id_type)).await?;
        Ok(Response::new(DropIdTypeResponse { deliveries, version }))
    }

    async fn set_campaigns(&self, request: Request<SetCampaignsRequest>) -> Reply<SetCampaignsResponse> {
        let set = |node: &Node| campaigns::set(node, request.into_inner());
        self.blocking(set).await.map(Response::new)
    }

    async fn put_campaigns(&self, request: Request<PutCampaignsRequest>) -> Reply<PutCampaignsResponse> {
        self.blocking(|node| campaigns::put(node, request.into_inner())).await.map(Response::new)
    }

    async fn delete_campaigns(&self, request: Request<DeleteCampaignsRequest>) -> Reply<DeleteCampaignsResponse> {
        self.blocking(|node| campaigns::delete(node, request.into_inner())).await.map(Response::new)
    }

    async fn list_campaigns(&self, request: Request<ListCampaignsRequest>) -> Reply<ListCampaignsResponse> {
        self.blocking(move |node| campaigns::list(node, &request.get_ref().account)).await.map(Response::new)
    }

    async fn erase(&self, request: Request<EraseRequest>) -> Reply<EraseResponse> {
        let (token, EraseRequest { ids }) = (request.extensions().get().copied(), request.into_inner());
        if ids.len() > MAX_ERASE_IDS {
            return Err(Status::invalid_argument(format!("this call takes at most {MAX_ERASE_IDS} ids")));
        }
        let erase = move |node: &Node| {
            let Erasure { keys, ids: erased, found, found_by_feed, ip_addresses, doubts, .. } =
                erasure(&node.serving().clone(), &ids);
            let doubtful =
                doubts.into_iter().map(|(index, cause)| IgnoredId { index: index as u32, cause: cause.into() });
            let version = node.erase(&keys)?;
            let (now, setup) = (node.clock.now(), node.setup());
            let receipt = EraseReceipt {
                time: now.to_string(),
                caller: setup.policy.identify(token).name().into(),
                found: found_by_feed,
                gone_by: node.clears_by(now.day()).to_string(),
                ip_addresses,
            };
            Ok(EraseResponse {
                receipt: Some(receipt),
                erased,
                version,
                ignored: ignored(&ids),
                found: Some(found),
                doubtful: doubtful.collect(),
            })
        };
        self.blocking(erase).await.map(Response::new)
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<ExportResponse> {
        self.blocking(move |node| export(node, &request.get_ref().ids)).await.map(Response::new)
    }
}

impl Admin {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Node) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let node = self.0.clone();
        tokio::task::spawn_blocking(move || work(&node)).await.map_err(|error| Status::internal(error.to_string()))?
    }

    async fn undo(
        &self,
        work: impl FnOnce(&Loader, &Config) -> Result<Report, Refusal> + Send + 'static,
    ) -> Result<(Vec<Delivery>, u64), Status> {
        let report = self.blocking(|node| Ok(node.change(work)?)).await?;
        Ok((deliveries(report.deliveries), report.version))
    }
}

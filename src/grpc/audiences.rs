//! The planners' calls, as gRPC has them.

use tonic::{Request, Response, Status};

use super::proto::audience_service_server::AudienceService;
use super::proto::*;
use crate::answer::{AudienceSize, Audiences, Listing};
use crate::query::ServedFeed;
use crate::query::sizes::Sizes;

#[tonic::async_trait]
impl AudienceService for Audiences {
    async fn reach(&self, request: Request<ReachRequest>) -> Result<Response<ReachResponse>, Status> {
        let token = request.extensions().get().copied();
        let ReachRequest { account, expression, exact } = request.into_inner();
        let AudienceSize { counts, unavailable_segments, unavailable_feeds, paused, version, .. } =
            Audiences::reach(self, token, account, expression, exact).await?;
        let counts = counts.into_iter().map(|reach| ReachCount {
            id_type: reach.id_type.into(),
            ids: reach.matching.count,
            low: reach.matching.low,
            high: reach.matching.high,
            known_ids: reach.known,
            sampled: reach.sampled,
        });
        let (counts, paused) = (counts.collect(), paused.unwrap_or_default());
        Ok(Response::new(ReachResponse { counts, version, unavailable_segments, unavailable_feeds, paused }))
    }

    async fn list_segments(
        &self,
        request: Request<ListSegmentsRequest>,
    ) -> Result<Response<ListSegmentsResponse>, Status> {
        let token = request.extensions().get().copied();
        let ListSegmentsRequest { account, exact } = request.into_inner();
        let Listing { segments, unavailable_feeds, version } = self.list(token, account, exact, listed).await?;
        Ok(Response::new(ListSegmentsResponse { segments, version, unavailable_feeds }))
    }
}

fn listed(feed: &ServedFeed, id: &str, sizes: &Sizes) -> ListedSegment {
    let (record, number) = (feed.catalog.taxonomy.get(id), feed.catalog.ids.number(id));
    let size = number.map(|number| sizes.of(number)).unwrap_or_default();
    let status = match (feed.served.serves_id(id), record) {
        (true, _) => "active",
        (false, Some(_)) => "inactive",
        (false, None) => "unknown",
    };
    ListedSegment {
        feed: feed.name().into(),
        segment_id: id.into(),
        name: record.map(|record| record.name.clone()).unwrap_or_default(),
        cpm_micros: feed.pricing.cpm_micros(record),
        status: status.into(),
        ids: size.count,
        low: size.low,
        high: size.high,
        sampled: number.is_some() && sizes.is_sampled(),
    }
}

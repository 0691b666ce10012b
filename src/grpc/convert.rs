//! Reports and refusals, to and from their gRPC forms.

use tonic::{Code, Status};

use super::proto;
use crate::access::Denied;
use crate::answer::Unanswered;
use crate::ingest::Refusal;
use crate::model::{Delivery, DeliveryState, Finding, Kind, Place, Report};
use crate::store::Refused;

pub fn deliveries(deliveries: Vec<Delivery>) -> Vec<proto::Delivery> {
    deliveries.into_iter().map(Into::into).collect()
}

pub fn report(deliveries: Vec<proto::Delivery>, version: u64, errors: Vec<String>) -> Report {
    Report { deliveries: deliveries.into_iter().map(Into::into).collect(), version, errors }
}

/// The two types name their fields alike, so one list serves both ways.
macro_rules! delivery {
    ($to:path, $from:ident, $state:expr) => {{
        use $to as To;
        To {
            state: $state,
            findings: $from.findings.into_iter().map(Into::into).collect(),
            path: $from.path,
            feed: $from.feed,
            reason: $from.reason,
            rows: $from.rows,
            bad_rows: $from.bad_rows,
            listeners_added: $from.listeners_added,
            listeners_changed: $from.listeners_changed,
            unknown_segments: $from.unknown_segments,
            unknown_segment_ids: $from.unknown_segment_ids,
            visits: $from.visits,
            notes: $from.notes,
        }
    }};
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Status {
        match refusal {
            Refusal::Unknown(message) => Status::not_found(message),
            Refusal::NotNow(message) => Status::failed_precondition(message),
            Refusal::Failed(message) => Status::unavailable(message),
        }
    }
}

impl From<Unanswered> for Status {
    #[cold]
    fn from(why: Unanswered) -> Status {
        let code = match why {
            Unanswered::Denied(Denied::Unauthenticated) => Code::Unauthenticated,
            Unanswered::Denied(_) => Code::PermissionDenied,
            Unanswered::Loading | Unanswered::Unconfirmed => Code::Unavailable,
            Unanswered::NoAccount | Unanswered::NoCampaign => Code::NotFound,
            Unanswered::GivenUp => Code::Cancelled,
            Unanswered::Uncounted => Code::Internal,
            Unanswered::Unwritten(refusal) => return refusal.into(),
            Unanswered::Refused(Refused::Damaged(_)) => Code::Unavailable,
            Unanswered::Refused(_) | Unanswered::OtherReplicas => Code::FailedPrecondition,
            Unanswered::Busy | Unanswered::NoThread(_) => Code::ResourceExhausted,
            Unanswered::TooMany(_) | Unanswered::Invalid(_) => Code::InvalidArgument,
            Unanswered::DamagedCampaigns(_) => Code::DataLoss,
        };
        Status::new(code, why.to_string())
    }
}

impl From<Delivery> for proto::Delivery {
    fn from(delivery: Delivery) -> proto::Delivery {
        delivery!(proto::Delivery, delivery, state_number(delivery.state))
    }
}

impl From<proto::Delivery> for Delivery {
    fn from(delivery: proto::Delivery) -> Delivery {
        let state = DeliveryState::ALL.into_iter().find(|state| state_number(*state) == delivery.state);
        delivery!(Delivery, delivery, state.unwrap_or_default())
    }
}

impl From<Finding> for proto::Finding {
    fn from(Finding { kind, cause, remedy, count, places }: Finding) -> proto::Finding {
        let places = places.into_iter().map(|Place { part, line, .. }| proto::Place { part, line }).collect();
        proto::Finding { kind: kind.name().into(), cause, remedy, count, places }
    }
}

impl From<proto::Finding> for Finding {
    fn from(proto::Finding { kind, cause, remedy, count, places }: proto::Finding) -> Finding {
        let places =
            places.into_iter().map(|proto::Place { part, line }| Place { part, line, text: String::new() }).collect();
        let kind = [Kind::Bad, Kind::Skipped, Kind::Dropped].into_iter().find(|known| known.name() == kind);
        Finding { kind: kind.unwrap_or(Kind::Warning), cause, remedy, count, places }
    }
}

fn state_number(state: DeliveryState) -> i32 {
    proto::DeliveryState::from_str_name(&format!("DELIVERY_STATE_{}", state.name())).unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_gets_no_thread_may_be_tried_again_unlike_one_that_fails() {
        assert_eq!(Status::from(Unanswered::NoThread("none left".into())).code(), Code::ResourceExhausted);
        assert_eq!(Status::from(Unanswered::Uncounted).code(), Code::Internal);
    }
}

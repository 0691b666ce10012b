//! One value that describes the server. The status page, `segmentd status` and the metrics all show parts of it.

mod campaigns;
mod concern;
mod concerns;
mod deliveries;
mod feeds;
mod memo;
mod monitor;
mod search;
mod segments;
mod summary;
mod traffic;

pub use campaigns::{AccountCampaigns, PausedCampaign, RunningCampaign};
pub use concern::{Concern, KINDS};
pub use feeds::{Expiry, FeedStatus, Freshness, IdTypeStatus};
pub use monitor::Monitor;
pub use search::MAX_LISTED;
pub use segments::SegmentStatus;
pub use summary::{Fleet, Omitted, Status, Summary};
pub use traffic::Traffic;

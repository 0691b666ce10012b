//! Seeded synthetic deliveries of each partner and of a team's own, for the demo, tests, load tests and benchmarks.

mod campaigns;
pub mod events;
mod feed;
pub mod ghz;
pub mod groundtruth;
mod listener_files;
mod own;
mod workload;

pub use campaigns::campaigns;
pub use feed::Feed;
pub use listener_files::Deliveries;
pub use own::Export;
pub use workload::{SegmentsEach, Shape, Workload};

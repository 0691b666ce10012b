//! Events feeds: memberships that writers add and remove at any moment, each with its own expiry.
//!
//! ```text
//! Write ─▶ a record of the log ─▶ map ──snapshot──▶ a new table, merged with the newest of those before it
//! ```
//! The map and each table hold only what changed in their time, and a listener is all of them laid over one another.
//! So a change is applied without reading any table, even one that this server has yet to fetch.

mod feed;
mod map;
mod memberships;
mod plan;
mod reading;
mod record;
mod snapshot;
mod state;
mod table;
mod write;

pub use feed::EventsFeed;
pub use memberships::{Memberships, Timed};
pub(super) use plan::plan;
pub use reading::Census;
pub(super) use reading::Counted;
pub(super) use record::Record;
pub use state::{Events, EventsBase};
pub(super) use table::Table;
pub use write::{MAX_FEEDS, MAX_MEMBERSHIPS, Refused, Write};

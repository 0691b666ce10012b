//! Scans the inboxes and loads what is new. It keeps each feed's ledger, and gives the store runs.

mod arrival;
mod backlog;
mod config;
mod decide;
mod departed;
mod format1;
mod ledger;
mod load;
mod loader;
mod own;
mod own_pieces;
mod pings;
mod read;
mod reader;
mod rebuild;
mod relevance;
mod replacing;
mod row;
mod suspicion;
mod undo;
mod unit;
mod waiting;

pub use arrival::{Arrival, Arrivals, first_skipped};
pub use config::Config;
pub use decide::why_day_is_incomplete;
pub use ledger::Ledger;
pub use loader::{LastScan, Loader};
pub use reader::{Contents, FileColumns, Reader, Verdict};
pub use rebuild::Refusal;
pub use row::Row;
pub use waiting::is_brief_wait;

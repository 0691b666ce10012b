//! An account's campaigns: which of them target a listener, and at what data fee.

mod book;
mod changes;
mod fee;
mod index;
mod matcher;
mod page;
mod roster;
mod set;
#[cfg(test)]
mod tests;

pub use book::{Book, EditError};
pub use matcher::{Match, Matcher, Scratch};
pub use roster::{Candidate, Listed, Roster, Targeting};
pub use set::{Campaign, CampaignError, CampaignSet, MAX_CAMPAIGNS, read_campaigns};

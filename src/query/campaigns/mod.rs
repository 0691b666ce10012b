//! An account's campaigns: which of them target a listener, and at what data fee.

mod book;
mod fee;
mod index;
mod matcher;
mod set;
#[cfg(test)]
mod tests;

pub use book::Book;
pub use matcher::{Match, Matcher, Scratch};
pub use set::{Campaign, CampaignError, CampaignSet, MAX_CAMPAIGNS, read_campaigns};

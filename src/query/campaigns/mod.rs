//! An account's campaigns: which of them target a listener, and at what data fee.

mod fee;
mod index;
mod matcher;
mod set;
#[cfg(test)]
mod tests;

pub use matcher::{Match, Matcher, Scratch};
pub use set::{Campaign, CampaignError, CampaignSet, MAX_CAMPAIGNS, read_campaigns};

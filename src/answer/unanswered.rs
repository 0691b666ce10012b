//! Why a question gets no answer, and the limits on a question's size.

use crate::access::Denied;
use crate::ingest::Refusal;
use crate::model::MAX_LISTENER_IDS;
use crate::store::Refused;

pub const MAX_CHANGES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unanswered {
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("segmentd is still loading its data")]
    Loading,
    #[error("this server has not confirmed its opt-outs within --max-lag")]
    Unconfirmed,
    #[error("the account sees no feed: it owns none that has been loaded, and has no contract for one")]
    NoAccount,
    #[error("this replica serves only the accounts that its --accounts names, and this is not one; ask another")]
    OtherReplicas,
    #[error("the account has no campaign of that id")]
    NoCampaign,
    #[error("the caller has gone")]
    GivenUp,
    #[error("cannot start a thread: {0}")]
    NoThread(String),
    #[error("the count failed, since its thread ended without an answer; see the log")]
    Uncounted,
    #[error("this call takes at most {} {}", .0.most, .0.what)]
    TooMany(Limit),
    #[error("{0}")]
    DamagedCampaigns(String),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Refused(#[from] Refused),
    /// This server cannot take writes, or not now.
    #[error(transparent)]
    Unwritten(#[from] Refusal),
    #[error("too many writes are waiting, and this one changed nothing; send fewer at once, and try again")]
    Busy,
}

/// How many of something one question may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    most: usize,
    what: &'static str,
}

impl Limit {
    pub const LISTENER_IDS: Limit = Limit { most: MAX_LISTENER_IDS, what: "ids" };
    pub const BATCH_IDS: Limit = Limit { most: 10_000, what: "ids" };
    pub const CHANGES: Limit = Limit { most: MAX_CHANGES, what: "changes" };
    pub const SEGMENTS: Limit = Limit { most: 10_000, what: "segments" };

    /// A door may call this as it reads, to stop early.
    #[inline(always)]
    pub fn check(self, count: usize) -> Result<(), Unanswered> {
        if count > self.most { Err(Unanswered::TooMany(self)) } else { Ok(()) }
    }
}

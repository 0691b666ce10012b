//! The answering layer: every rule on who is told what about a listener. That is tokens, readiness, contracts, limits,
//! privacy signals, opt-outs, hidden segments, exclusions and the counts of hits. It also says who may write what.
//!
//! It knows no wire format. A door reads a request, asks a [`Round`] or fills a [`Writing`], and writes down what it is handed.

mod audiences;
mod explain;
mod explained;
mod export;
mod membership;
mod privacy;
mod round;
mod unanswered;
mod verdict;
mod write_queue;
mod writing;

pub use audiences::{AudienceSize, Audiences, Listing};
pub use explain::{Explanation, Inquiry};
pub use explained::{Explained, Hidden};
pub use export::{Export, erasure, keys_ever_erased};
pub use membership::Membership;
pub use privacy::Signals;
pub use round::{Asked, Matched, Numbering, Round, Segments, admit};
pub use unanswered::{Limit, MAX_CHANGES, Unanswered};
pub use verdict::Verdict;
pub use write_queue::WriteQueue;
pub use writing::{MAX_TTL_S, Writing};

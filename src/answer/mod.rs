//! The answering layer: every rule on who is told what about a listener. That is tokens, readiness, contracts, limits,
//! opt-outs, hidden segments, exclusions and the counts of hits.
//!
//! It knows no wire format. A door reads a request, asks a [`Round`], and writes down what it is handed.

mod explain;
mod membership;
mod round;
mod unanswered;

pub use explain::{Explained, Explanation, Hidden};
pub use membership::Membership;
pub use round::{Asked, Numbering, Round, Segments, admit};
pub use unanswered::{Limit, Unanswered};

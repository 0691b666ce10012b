//! The IAB's consent strings. These readers say what a string holds, and their callers say what follows from it.

mod bits;
pub mod gpp;
pub mod tcf;

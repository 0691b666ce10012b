//! Partners' paths and files. It is synchronous, and knows nothing of where bytes come from or go to.

pub mod cells;
pub mod groundtruth;
pub mod layout;
pub mod listeners;
pub mod price;
mod segment_cache;
pub mod taxonomy;
pub mod text;

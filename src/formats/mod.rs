//! Parsers of partners' paths and files, of bids and of consent strings. They are synchronous, and know nothing of where
//! bytes come from or go to.

pub mod bid;
pub mod cells;
pub mod change_rows;
pub mod container;
pub mod exported;
pub mod first_lines;
pub mod groundtruth;
pub mod id_shape;
mod json_members;
pub mod layout;
pub mod listeners;
pub mod own;
pub mod price;
pub mod privacy;
mod segment_cache;
pub mod segment_list;
pub mod taxonomy;
pub mod text;

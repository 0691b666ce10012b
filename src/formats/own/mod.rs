//! A team's own audiences, as its warehouse exports them: CSV, JSON Lines or Parquet.
//!
//! `plan` says what each column holds. Each format then hands its cells to `rows`, which has every rule about a value.

mod delimited;
mod json_lines;
mod names;
mod parquet;
mod plan;
mod records;
mod rows;
pub mod taxonomy;

pub use delimited::Delimited;
pub use json_lines::JsonLines;
pub use names::{Format, is_made_by_machine};
pub use parquet::{ParquetFile, Ranges};
pub use plan::{ColumnUse, Naming, Plan};
pub use rows::{Context, MAX_ID_TYPES, Record, RowReader, too_many_id_types};

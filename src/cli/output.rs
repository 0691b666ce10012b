//! How a result is printed: as JSON, or as text in which a partner's words cannot drive the terminal.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use serde::Serialize;

use crate::model::printable;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Output {
    /// Print the result as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,
}

impl Output {
    /// Prints `value`, or the lines that `text` makes of it.
    pub fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> Vec<String>) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(value)?)?;
        } else {
            text(value).iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        }
        Ok(out.flush()?)
    }
}

/// The lines of a table. A heading that starts with `>` aligns its column to the right.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell).into_owned()).collect::<Vec<_>>()));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// The line for an error, in a list whose first column has states.
pub fn error_line(error: &str) -> String {
    format!("{:<13}{error}", "ERROR")
}

/// `1 row`, `2,000 rows`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

pub fn exit(has_problem: bool) -> ExitCode {
    if has_problem { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

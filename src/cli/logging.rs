//! Logs and progress bars, which share stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The progress bars. They draw nothing unless stderr is a terminal.
pub static PROGRESS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// `level` is for segmentd's own messages. SEGMENTD_LOG overrides it.
pub fn start(format: Format, level: Level) {
    let asked = std::env::var("SEGMENTD_LOG").ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let filter = asked.unwrap_or_else(|| Targets::new().with_default(Level::ERROR).with_target("segmentd", level));
    let filtered = tracing_subscriber::registry().with(filter);
    let logs = tracing_subscriber::fmt::layer().with_writer(|| AboveBars).with_target(false);
    match format {
        Format::Text => filtered.with(logs.with_ansi(io::stderr().is_terminal())).init(),
        Format::Json => filtered.with(logs.json().flatten_event(true)).init(),
    }
}

/// Writes to stderr with the progress bars out of the way.
struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A failure would be reported on stderr too, which panics. A log on a full disk must not stop the work.
        let _ = PROGRESS.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

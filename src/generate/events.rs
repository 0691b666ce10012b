//! Made-up real-time events about a workload's listeners.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result};
use fastrand::Rng;

use super::workload::Workload;

pub const FEED: &str = "events/site";
/// How long a made-up membership lasts.
const TTL_S: RangeInclusive<u32> = 3600..=30 * 86_400;

/// A segment to add to a listener, and for how many seconds.
pub fn draw<'a>(workload: &'a Workload, listener: u64, rng: &mut Rng) -> (&'a str, u32) {
    let segments = workload.segments(listener);
    let rank = rng.choice(segments).unwrap_or_default();
    (workload.segment_id(rank), rng.u32(TTL_S))
}

/// Writes a row for each listener, as `segmentd write --file` takes them.
pub fn write_rows(path: &Path, workload: &Workload) -> Result<()> {
    let write = || {
        let (mut file, mut rng) = (BufWriter::new(File::create(path)?), Rng::with_seed(workload.shape().seed));
        writeln!(file, "id\tsegments\tttl")?;
        for listener in 0..workload.shape().listeners {
            let segments =
                Vec::from_iter(workload.segments(listener).into_iter().map(|rank| workload.segment_id(rank)));
            writeln!(file, "{}\t{}\t{}", workload.id(listener), segments.join(","), rng.u32(TTL_S))?;
        }
        file.flush()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

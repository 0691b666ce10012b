//! Writes a workload as Triton's or LiveRamp's files, which have the same rows under other names, or as a team's own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::feed::Feed;
use super::own::{Export, Part};
use super::workload::Workload;
use crate::model::Day;

const CHUNK_BYTES: usize = 256 << 10;
const CATEGORIES: [&str; 5] = ["Age", "Income", "Interest", "Intent", "Household"];

/// One day's files of one feed. Each method returns the paths that it wrote.
#[derive(Clone, Copy)]
pub struct Deliveries<'a> {
    pub workload: &'a Workload,
    pub inbox: &'a Path,
    pub feed: &'a Feed,
    pub day: Day,
    /// The format of a team's own files.
    pub export: Export,
    /// Told of each further number of listener rows written.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

impl<'a> Deliveries<'a> {
    pub fn new(workload: &'a Workload, inbox: &'a Path, feed: &'a Feed, day: Day) -> Deliveries<'a> {
        Deliveries { workload, inbox, feed, day, export: Export::default(), progress: &|_| {} }
    }

    /// Writes the taxonomy, and every listener in this many volumes.
    pub fn full(&self, volumes: u32) -> Result<Vec<PathBuf>> {
        Ok([vec![self.taxonomy()?], self.listeners(volumes)?].concat())
    }

    /// Writes a taxonomy in which every segment is active.
    pub fn taxonomy(&self) -> Result<PathBuf> {
        let day = self.day.compact();
        let (path, header) = match self.feed {
            Feed::Triton { .. } => (
                format!("taxonomy/{day}/{day}.001.taxonomy.tsv.gz"),
                "Segment ID\tSegment Name\tPrice\tCompany\tSegment Category\tStatus\n",
            ),
            Feed::Own { .. } => ("taxonomy.csv".into(), "id,name,price\n"),
            _ => (format!("lr_onboarding_taxonomy_{day}_000000_1.csv"), "Segment ID,Field Label,Value Label\n"),
        };
        let mut text = String::from(header);
        for rank in self.workload.taxonomy() {
            let (id, category) = (self.workload.segment_id(rank), CATEGORIES[rank as usize % CATEGORIES.len()]);
            let cents = 25 + rank % 12 * 25;
            let price = format!("{}.{:02}", cents / 100, cents % 100);
            text += &match self.feed {
                Feed::Triton { .. } => format!("{id}\t{category} > Group {rank}\t{price}\tAcme\t{category}\tActive\n"),
                Feed::Own { .. } => format!("{id},{category} > Group {rank},{price}\n"),
                _ => format!("{id},{category},Group {rank}\n"),
            };
        }
        write_file(self.folder()?.join(path), |out| out.write_all(text.as_bytes()))
    }

    /// Writes every listener in this many volumes, on all cores.
    pub fn listeners(&self, volumes: u32) -> Result<Vec<PathBuf>> {
        let listeners = u128::from(self.workload.shape().listeners);
        let start = |volume: u32| (listeners * u128::from(volume) / u128::from(volumes)) as u64;
        let own_day = match self.feed {
            Feed::Own { .. } => Some(self.folder()?.join(self.day.compact())),
            _ => None,
        };
        let write = |volume: u32| {
            if let Some(folder) = &own_day {
                let (index, count, listeners) = (volume as usize, volumes as usize, start(volume)..start(volume + 1));
                let part = Part { workload: self.workload, index, count, listeners, progress: self.progress };
                let path = folder.join(format!("part-{volume:05}.{}", self.export.ending()));
                return write_file(path, |out| self.export.write(&part, out));
            }
            let rows = (start(volume)..start(volume + 1)).map(|listener| (listener, self.workload.segments(listener)));
            self.write_rows(self.listener_path("full", volume + 1)?, "", rows)
        };
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let mut paths = Vec::new();
        for first in (0..volumes).step_by(threads) {
            thread::scope(|scope| {
                let wave = (first..volumes).take(threads).map(|volume| scope.spawn(move || write(volume)));
                for writer in wave.collect::<Vec<_>>() {
                    paths.push(writer.join().expect("a writer does not panic")?);
                }
                anyhow::Ok(())
            })?;
        }
        if let Some(folder) = own_day {
            paths.push(write_file(folder.join("_SUCCESS"), |_| Ok(()))?);
        }
        Ok(paths)
    }

    /// Writes a file that gives each of [`Workload::changed`] its [`Workload::added_segment`].
    pub fn incremental(&self, share: f64, volume: u32) -> Result<PathBuf> {
        let rows = self.workload.changed(share).map(|listener| (listener, vec![self.workload.added_segment(listener)]));
        self.additions(volume, rows)
    }

    /// Writes a file that adds to each of these listeners the segments of these ranks.
    pub fn additions(&self, volume: u32, rows: impl Iterator<Item = (u64, Vec<u32>)>) -> Result<PathBuf> {
        let sign = if matches!(self.feed, Feed::Triton { .. }) { "+" } else { "" };
        self.write_rows(self.listener_path("inc", volume)?, sign, rows)
    }

    fn folder(&self) -> Result<PathBuf> {
        Ok(self.inbox.join(match self.feed {
            Feed::Triton { provider, publisher } => format!("prod/{provider}/{publisher}"),
            Feed::LiveRamp { advertiser } => format!("liveramp/onboarding/{advertiser}"),
            Feed::Own { .. } => self.feed.to_string(),
            Feed::GroundTruth { .. } => bail!("{} takes pings, not listener files", self.feed),
        }))
    }

    fn listener_path(&self, kind: &str, volume: u32) -> Result<PathBuf> {
        let (day, id_type) = (self.day.compact(), &self.workload.shape().id_type);
        self.feed.takes(id_type).map_err(anyhow::Error::msg)?;
        Ok(self.folder()?.join(if matches!(self.feed, Feed::Triton { .. }) {
            format!("segments/{day}/{kind}.{day}.{volume:03}.{id_type}.tsv.gz")
        } else {
            let time = if kind == "full" { "000000" } else { "120000" };
            format!("lr_{id_type}_segments_{day}_{time}_1_part{volume:02}.gz")
        }))
    }

    fn write_rows(&self, path: PathBuf, sign: &str, rows: impl Iterator<Item = (u64, Vec<u32>)>) -> Result<PathBuf> {
        write_file(path, |out| {
            let mut chunk = Vec::with_capacity(2 * CHUNK_BYTES);
            let mut unreported = 0;
            for (listener, ranks) in rows {
                chunk.extend_from_slice(sign.as_bytes());
                self.workload.write_id_value(listener, &mut chunk);
                for (nth, &rank) in ranks.iter().enumerate() {
                    chunk.push(if nth == 0 { b'\t' } else { b',' });
                    chunk.extend_from_slice(self.workload.segment_id(rank).as_bytes());
                }
                chunk.push(b'\n');
                unreported += 1;
                if chunk.len() >= CHUNK_BYTES {
                    out.write_all(&chunk)?;
                    chunk.clear();
                    (self.progress)(std::mem::take(&mut unreported));
                }
            }
            (self.progress)(unreported);
            out.write_all(&chunk)
        })
    }
}

/// Compresses if the name ends in `.gz`. The file is a dot file until it is whole, so a scan never sees half of it.
fn write_file(path: PathBuf, fill: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>) -> Result<PathBuf> {
    let write = || {
        let partial = path.with_file_name(format!(".{}", path.file_name().unwrap_or_default().display()));
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let mut file = File::create(&partial)?;
        if path.extension().is_some_and(|extension| extension == "gz") {
            let mut gzip = GzEncoder::new(file, Compression::default());
            fill(&mut gzip)?;
            gzip.finish()?;
        } else {
            fill(&mut file)?;
        }
        fs::rename(partial, &path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use flate2::read::GzDecoder;

    use super::*;
    use crate::generate::Shape;

    #[test]
    fn the_volumes_hold_every_listener_once_and_both_partners_have_the_same_rows() {
        let inbox = tempfile::tempdir().unwrap();
        let workload = Workload::new(Shape { listeners: 10, ..Shape::default() }).unwrap();
        let write = |feed| Deliveries::new(&workload, inbox.path(), &feed, Day(20_820)).full(4).unwrap();
        let rows = |paths: &[PathBuf]| -> String {
            paths.iter().map(|path| io::read_to_string(GzDecoder::new(File::open(path).unwrap())).unwrap()).collect()
        };
        let (triton, liveramp) = (write(Feed::triton()), write(Feed::liveramp()));
        assert!(triton[4].ends_with("prod/Acme/12345/segments/20270102/full.20270102.004.gaid.tsv.gz"));
        assert!(liveramp[1].ends_with("liveramp/onboarding/shoes/lr_gaid_segments_20270102_000000_1_part01.gz"));

        let row = |listener| {
            let ids: Vec<_> = workload.segments(listener).into_iter().map(|rank| workload.segment_id(rank)).collect();
            format!("{}\t{}\n", workload.id_value(listener), ids.join(","))
        };
        assert_eq!(rows(&triton[1..]), (0..10).map(row).collect::<String>());
        assert_eq!(rows(&triton[1..]), rows(&liveramp[1..]));
    }
}

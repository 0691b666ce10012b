//! Reads a GroundTruth day: its parts, zipped or not, and its `_SUCCESS`. Sightings are sorted by listener like any
//! other records, and become visits when a listener's are all together.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};
use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::ProgressBar;
use xxhash_rust::xxh3::Xxh3Default;
use zip::ZipArchive;
use zip::result::ZipError;

use super::arrival::Arrival;
use super::reader::{Contents, Reader, Stop, Verdict, fetch, judge};
use crate::formats::groundtruth::{Columns, REPEATED_HEADER, Rules, last_record_start, read_pings, success_count};
use crate::formats::layout::{is_clutter, is_success};
use crate::formats::text::{Chunk, Text, TextError, allowance, peek};
use crate::model::{
    Coded, Day, IdType, Kind, Op, Segment, SegmentNo, Tally, coalesce, decoded, printable, write_group,
};
use crate::store::{BatchBuilder, Payload, Sorter};
use crate::system::in_order;

const TYPES: [IdType; 3] = [IdType::Gaid, IdType::Idfa, IdType::Maid];
const MAX_SUCCESS_BYTES: u64 = 1 << 10;

/// A day's parts so far.
struct Parts<'a> {
    rules: &'a Rules,
    day: Day,
    sorters: [Sorter<'a>; 3],
    tally: Tally,
    headers: u64,
    id_types: BTreeSet<IdType>,
    hash: Xxh3Default,
}

impl Reader<'_> {
    pub(super) fn pings(&self, arrival: &Arrival, bar: &ProgressBar) -> Result<Contents, Stop> {
        let rules = self.rules.ok_or_else(|| Stop::Retry("no places are set".into()))?;
        let intern = |segment: &Segment| self.segment_ids.lock().intern(&segment.id);
        let numbers = rules.segments().iter().map(intern).collect::<Result<Vec<SegmentNo>, _>>()?;
        let visits: Vec<AtomicU64> = numbers.iter().map(|_| AtomicU64::default()).collect();
        let to_visits = |sightings: &[u8], out: &mut Vec<u8>| {
            let mut sightings: Vec<_> = sightings.as_chunks().0.iter().map(unpack_sighting).collect();
            let mut groups = vec![];
            rules.visits(&mut sightings, |segment, day| {
                visits[segment as usize].fetch_add(1, Ordering::Relaxed);
                write_group(&mut groups, Op::Stamp, day, &[numbers[segment as usize]]);
            });
            coalesce(Coded::new(&groups), out);
        };
        let sorters = TYPES.map(|_| Sorter::new(self.folder, self.opt_outs, self.sort_bytes / 3, Some(&to_visits)));
        let day = arrival.order().day;
        let mut parts = Parts {
            rules,
            day,
            sorters,
            tally: Tally::default(),
            headers: 0,
            id_types: BTreeSet::new(),
            hash: Xxh3Default::new(),
        };
        let mut promised = None;
        for file in &arrival.files {
            let (name, bytes) = (file.1.path.rsplit('/').next().unwrap_or_default(), fetch(file, bar)?);
            let read = if is_success(name) {
                let mut text = vec![];
                decoded(bytes).take(MAX_SUCCESS_BYTES).read_to_end(&mut text).map_err(TextError::from)?;
                promised = success_count(&String::from_utf8_lossy(&text));
                Ok(())
            } else {
                self.part(&mut parts, name, bytes, allowance(file.1.size))
            };
            read.map_err(|stop| stop.within(name))?;
        }

        // Only `check` reads parts that have no `_SUCCESS` beside them.
        let verdict = parts.verdict(if arrival.lacks().is_some() { Some(parts.tally.rows) } else { promised });
        let Parts { sorters, tally, mut hash, id_types, .. } = parts;
        hash.update(format!("{promised:?}").as_bytes());
        let mut payload = Payload { named: numbers.iter().map(|number| number.0).collect(), ..Payload::default() };
        for (id_type, sorter) in TYPES.into_iter().zip(sorters).filter(|(_, sorter)| !sorter.is_empty()) {
            payload.runs.push((id_type, sorter.finish()?));
        }
        let counted =
            rules.segments().iter().zip(&visits).map(|(segment, count)| (segment, count.load(Ordering::Relaxed)));
        let visits: BTreeMap<_, _> =
            counted.filter(|(_, count)| *count > 0).map(|(segment, count)| (segment.id.clone(), count)).collect();
        Ok(Contents {
            hash: format!("{:032x}", hash.digest128()),
            tally,
            payload,
            visits,
            id_types: Vec::from_iter(id_types),
            verdict,
            ..Contents::default()
        })
    }

    fn part(&self, parts: &mut Parts, name: &str, bytes: impl Read + Send, mut allowance: u64) -> Result<(), Stop> {
        let (first, mut bytes) = peek(bytes)?;
        if !matches!(&first[..], b"PK\x03\x04" | b"PK\x05\x06") {
            return parts.read(name, &mut Text::open(name, bytes, allowance)?);
        }
        // A zip's directory is at its end, so it is spooled. The file has no name, since it holds raw ids.
        let mut spool = self.folder.scratch()?;
        io::copy(&mut bytes, &mut spool).map_err(|error| Stop::Retry(format!("{name} cannot be spooled: {error}")))?;
        let faulty = |error: ZipError| Stop::Faulty(format!("the zip cannot be read ({error}); send it again"));
        let mut archive = ZipArchive::new(BufReader::new(spool)).map_err(faulty)?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index).map_err(faulty)?;
            let inner = String::from_utf8_lossy(entry.name_raw()).into_owned();
            if !entry.is_dir() && !is_clutter(inner.trim_start_matches("./")) && !is_success(&inner) {
                let read = || {
                    let mut text = Text::open(&inner, entry, allowance)?;
                    parts.read(&format!("{name}/{inner}"), &mut text).map(|()| text.allowance_left())
                };
                allowance = read().map_err(|stop| stop.within(&format!("its member {}", printable(&inner))))?;
            }
        }
        Ok(())
    }
}

impl Parts<'_> {
    fn read(&mut self, name: &str, text: &mut Text) -> Result<(), Stop> {
        let Parts { rules, day, sorters, tally, id_types, .. } = self;
        let (mut first, mut lines) = (Chunk::default(), 0);
        let header = loop {
            if !text.next_chunk(&mut first)? {
                return Ok(());
            }
            match Columns::find(first.text(), tally).map_err(Stop::Faulty)? {
                Some(header) => break header,
                None => lines += crate::formats::cells::lines(first.text()).count() as u64,
            }
        };
        lines += header.lines;
        let mut first = Some(first);
        in_order(
            |(chunk, _): &mut (Chunk, [BatchBuilder; 3])| {
                let start = match first.take() {
                    Some(first) => {
                        *chunk = first;
                        header.bytes
                    }
                    None if text.next_chunk(chunk)? => 0,
                    None => return Ok::<_, Stop>(None),
                };
                if let Some(end) = last_record_start(&chunk.text()[start..], &header.columns) {
                    text.give_back(chunk, start + end);
                }
                Ok(Some(start))
            },
            |(chunk, batches), start| {
                let pings = read_pings(&chunk.text()[start..], &header.columns, rules, *day);
                for sighting in pings.sightings {
                    let index = TYPES.iter().position(|known| *known == sighting.id_type);
                    let batch = &mut batches[index.expect("a ping's id is mobile")];
                    batch.push_bytes(sighting.key, *day, &pack_sighting(sighting.place, sighting.unix_s));
                }
                Ok((pings.tally, pings.lines, pings.id_types, batches.each_mut().map(BatchBuilder::take)))
            },
            |(found, count, types, batches)| {
                id_types.extend(types);
                tally.append(found, name, lines);
                lines += count;
                Ok(sorters.iter_mut().zip(batches).try_for_each(|(sorter, batch)| sorter.push(batch))?)
            },
        )?;
        self.headers += 1;
        self.hash.update(&text.content().to_le_bytes());
        Ok(())
    }

    /// `promised` is the number of rows that `_SUCCESS` gives, which may or may not count the headers.
    fn verdict(&self, promised: Option<u64>) -> Verdict {
        let tally = &self.tally;
        let repeated = tally.findings.iter().filter(|finding| finding.cause == REPEATED_HEADER.cause);
        let with_headers = tally.rows + self.headers + repeated.map(|finding| finding.count).sum::<u64>();
        let counts = format!("the parts have {} rows, or {with_headers} with their headers", tally.rows);
        let kept =
            tally.rows - [Kind::Bad, Kind::Skipped, Kind::Dropped].iter().map(|kind| tally.count(*kind)).sum::<u64>();
        match (judge(tally), promised, tally.commonest(Kind::Dropped)) {
            (faulty @ Verdict::Faulty(_), _, _) => faulty,
            (_, None, _) => {
                Verdict::Suspect(format!("_SUCCESS holds no number, and {counts}; write the number of rows in it"))
            }
            (_, Some(promised), _) if promised != tally.rows && promised != with_headers => Verdict::Suspect(format!(
                "_SUCCESS says {promised} rows, but {counts}; send the missing parts, or mend the count"
            )),
            (Verdict::Good, _, Some(commonest)) if kept == 0 => Verdict::Suspect(format!(
                "every ping is dropped, most because {}; {}",
                commonest.cause, commonest.remedy
            )),
            (verdict, _, _) => verdict,
        }
    }
}

/// A sighting as it is sorted under its listener's key: the place's number and the time.
#[inline]
fn pack_sighting(place: u32, unix_s: u32) -> [u8; 8] {
    (u64::from(place) << 32 | u64::from(unix_s)).to_le_bytes()
}

#[inline]
fn unpack_sighting(bytes: &[u8; 8]) -> (u32, u32) {
    let both = u64::from_le_bytes(*bytes);
    ((both >> 32) as u32, both as u32)
}

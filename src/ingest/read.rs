//! Reads one delivery into files of the store, and judges it. Nothing here changes a feed.

use super::arrival::Arrival;
use super::reader::{Contents, Reader, Stop, Verdict, fetch, judge};
use crate::formats::layout::{Content, Rows};
use crate::formats::listeners::{ListenerFile, Parser, check_column_order, looks_swapped};
use crate::formats::taxonomy::{self, Dialect};
use crate::formats::text::{Chunk, Text, allowance};
use crate::model::{IdType, Tally};
use crate::store::{BatchBuilder, Payload, Sorter, Taxonomy};
use crate::system::{in_order, vectorized};

impl Reader<'_> {
    /// An error is no fault of the delivery's: the inbox or the disk failed, and another try may work.
    pub fn read(&self, arrival: &Arrival) -> Result<Contents, String> {
        let bar = self.bar(arrival);
        let text = || {
            let file = &arrival.files[0];
            Ok::<_, Stop>(Text::open(arrival.path(), fetch(file, &bar)?, allowance(file.1.size))?)
        };
        let contents = match &arrival.named.content {
            Content::Listeners(rows, id_type) => text().and_then(|text| self.listeners(arrival, *rows, id_type, text)),
            Content::TritonTaxonomy => text().and_then(|text| self.taxonomy(arrival, Dialect::Triton, text)),
            Content::LiveRampTaxonomy => text().and_then(|text| self.taxonomy(arrival, Dialect::LiveRamp, text)),
            Content::Pings => self.pings(arrival, &bar),
        };
        match contents {
            Ok(contents) => Ok(contents),
            Err(Stop::Faulty(reason)) => Ok(Contents { verdict: Verdict::Faulty(reason), ..Contents::default() }),
            Err(Stop::Retry(reason)) => Err(reason),
        }
    }

    fn listeners(&self, arrival: &Arrival, rows: Rows, id_type: &IdType, mut text: Text) -> Result<Contents, Stop> {
        let file = ListenerFile { rows, id_type, segment_ids: self.segment_ids };
        let mut sorter = Sorter::new(self.folder, self.opt_outs, self.sort_bytes, None);
        let (mut tally, mut lines, mut signed, mut is_first, day) = (Tally::default(), 0, 0, true, arrival.order().day);
        let mut is_swapped = false;
        let threads = in_order(
            |(chunk, _, _): &mut (Chunk, Parser, BatchBuilder)| {
                let has_text = text.next_chunk(chunk)?;
                if !std::mem::take(&mut is_first) {
                    return Ok::<_, Stop>(has_text.then_some(0));
                }
                check_column_order(chunk.text()).map_err(|cause| Stop::Faulty(cause.into()))?;
                is_swapped = looks_swapped(chunk.text());
                Ok(has_text.then(|| file.title_lines(chunk.text())))
            },
            |(chunk, parser, batch), titles| {
                let counts = vectorized(
                    #[inline(always)]
                    || {
                        parser.parse(
                            &file,
                            chunk.text(),
                            titles,
                            #[inline(always)]
                            |key, op, numbers| batch.push(key, op, day, numbers),
                        )
                    },
                )?;
                Ok((counts, batch.take()))
            },
            |(counts, batch)| {
                tally.append(counts.tally, "", lines);
                (lines, signed) = (lines + counts.lines, signed + counts.signed);
                Ok(sorter.push(batch)?)
            },
        )?;
        let verdict = match judge(&tally) {
            _ if rows == Rows::Full && signed == tally.rows && signed > 0 => Verdict::Faulty(
                "every row starts with + or -, so the file is misnamed; if it is incremental, name it inc.…".into(),
            ),
            Verdict::Good if is_swapped => Verdict::Suspect(
                "its rows look like segment ids followed by a listener id; swap the two columns".into(),
            ),
            verdict => verdict,
        };
        let mut payload = Payload::default();
        payload.named.extend(threads.iter().flat_map(|(_, parser, _)| parser.named()).map(|number| number.0));
        drop(threads);
        if !sorter.is_empty() && !matches!(verdict, Verdict::Faulty(_)) {
            payload.runs.push((id_type.clone(), sorter.finish()?));
        }
        Ok(Contents { hash: format!("{:032x}", text.content()), tally, payload, verdict, ..Contents::default() })
    }

    fn taxonomy(&self, arrival: &Arrival, dialect: Dialect, mut text: Text) -> Result<Contents, Stop> {
        let (segments, tally) = taxonomy::read(dialect, &mut text)?;
        let file =
            (!segments.is_empty()).then(|| Taxonomy::write(self.folder, arrival.order(), segments)).transpose()?;
        let payload = Payload { taxonomy: file, ..Payload::default() };
        Ok(Contents {
            hash: format!("{:032x}", text.content()),
            verdict: judge(&tally),
            tally,
            payload,
            ..Contents::default()
        })
    }
}

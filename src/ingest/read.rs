//! Reads one delivery into files of the store, and judges it. Nothing here changes a feed.

use super::arrival::Arrival;
use super::reader::{Contents, Reader, Stop, Verdict, fetch, judge};
use crate::formats::first_lines::{check_column_order, looks_swapped, title_lines};
use crate::formats::layout::{Content, Rows};
use crate::formats::listeners::{ListenerFile, Parser};
use crate::formats::own;
use crate::formats::taxonomy::{self, Dialect};
use crate::formats::text::{Chunk, Text, allowance};
use crate::model::{IdType, Op, Tally};
use crate::store::{BatchBuilder, Payload, Sorter, Taxonomy};
use crate::system::{in_order, vectorized};

impl Reader<'_> {
    /// Reads a delivery. What is wrong with it is in the verdict, so an error means that the inbox or the disk failed,
    /// and another try may work.
    pub fn read(&self, arrival: &Arrival) -> Result<Contents, String> {
        let bar = self.bar(arrival);
        let text = || {
            let file = &arrival.files[0];
            Ok::<_, Stop>(Text::open(arrival.path(), fetch(file, &bar)?, allowance(file.1.size))?)
        };
        let contents = match &arrival.named.content {
            Content::Listeners(rows, id_type) => text().and_then(|text| self.listeners(arrival, *rows, id_type, text)),
            Content::Pings => self.pings(arrival, &bar),
            Content::Own => self.own_day(arrival, &bar),
            Content::TritonTaxonomy | Content::LiveRampTaxonomy | Content::OwnTaxonomy => {
                text().and_then(|text| self.taxonomy(arrival, text))
            }
        };
        match contents {
            Ok(contents) => Ok(contents),
            Err(Stop::Faulty(reason)) => Ok(Contents { verdict: Verdict::Faulty(reason), ..Contents::default() }),
            Err(Stop::CutShort(reason)) => {
                Ok(Contents { verdict: Verdict::Faulty(reason), stops_short: true, ..Contents::default() })
            }
            Err(Stop::Archived(reason)) => Ok(Contents { verdict: Verdict::Archived(reason), ..Contents::default() }),
            Err(Stop::Retry(reason)) => Err(reason),
        }
    }

    fn listeners(&self, arrival: &Arrival, rows: Rows, named_type: &IdType, mut text: Text) -> Result<Contents, Stop> {
        let id_type = self.settings.id_type(named_type);
        let (taxonomy, is_erased_otherwise) = (self.taxonomy, |id: &[u8]| self.is_erased_otherwise(named_type, id));
        let file = ListenerFile {
            rows,
            full: self.full_op(),
            id_type,
            segment_ids: self.segment_ids,
            is_listed: &|id| taxonomy.contains(id),
            is_erased_otherwise: if matches!(named_type, IdType::Other(_)) { Some(&is_erased_otherwise) } else { None },
        };
        let mut sorter = Sorter::new(self.folder, self.opt_outs, self.sort_bytes, None).onto(id_type, self.may_hold);
        let day = arrival.order().day;
        let (mut tally, mut lines, mut signed) = (Tally::default(), 0, 0);
        let (mut is_first, mut suspicion) = (true, None);
        let threads = in_order(
            |(chunk, _, _): &mut (Chunk, Parser, BatchBuilder)| {
                let has_text = text.next_chunk(chunk)?;
                if !std::mem::take(&mut is_first) {
                    return Ok::<_, Stop>(has_text.then_some(0));
                }
                check_column_order(chunk.text()).map_err(|cause| Stop::Faulty(cause.into()))?;
                suspicion = if looks_swapped(chunk.text()) {
                    Some("its rows look like segment ids followed by a listener id; swap the two columns".into())
                } else {
                    self.unfindable_ids(named_type, chunk.text())
                };
                let titles = title_lines(file.id_type, chunk.text());
                file.number_by_popularity(chunk.text(), titles)?;
                Ok(has_text.then_some(titles))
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
                lines += counts.lines;
                signed += counts.signed;
                Ok(sorter.push(batch)?)
            },
        )?;
        let mut payload = Payload::default();
        payload.named.extend(threads.iter().flat_map(|(_, parser, _)| parser.named()).map(|number| number.0));
        drop(threads);
        let mut verdict = if rows == Rows::Full && signed == tally.rows && signed > 0 {
            Verdict::Faulty(
                "every row starts with + or -, so the file is misnamed; if it is incremental, name it inc.…".into(),
            )
        } else {
            judge(&tally)
        };
        if !sorter.is_empty() && !matches!(verdict, Verdict::Faulty(_)) {
            payload.runs.push((id_type.clone(), sorter.finish()?));
        }
        if verdict == Verdict::Good && rows == Rows::Full && file.full == Op::Set {
            suspicion = suspicion.or_else(|| self.loss_of_segments(&payload, &tally));
        }
        if verdict == Verdict::Good
            && let Some(reason) = suspicion
        {
            verdict = Verdict::Suspect(reason);
        }
        Ok(Contents { tally, payload, verdict, ..Contents::of(&text) })
    }

    fn taxonomy(&self, arrival: &Arrival, mut text: Text) -> Result<Contents, Stop> {
        let (segments, tally) = match arrival.named.content {
            Content::TritonTaxonomy => taxonomy::read(Dialect::Triton, &mut text),
            Content::LiveRampTaxonomy => taxonomy::read(Dialect::LiveRamp, &mut text),
            _ => own::taxonomy::read(&mut text),
        }?;
        let mut payload = Payload::default();
        if !segments.is_empty() {
            payload.taxonomy = Some(Taxonomy::write(self.folder, arrival.order(), segments)?);
        }
        Ok(Contents { verdict: judge(&tally), tally, payload, ..Contents::of(&text) })
    }
}

impl Contents {
    /// For a text that has been read to its end.
    fn of(text: &Text) -> Contents {
        Contents { hash: format!("{:032x}", text.content()), stops_short: text.ends_mid_line(), ..Contents::default() }
    }
}

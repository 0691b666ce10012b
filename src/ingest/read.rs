//! Reads one delivery into files of the store, and judges it. Nothing here changes a feed.

use roaring::RoaringBitmap;

use super::arrival::Arrival;
use super::reader::{Contents, Reader, Stop, Verdict, fetch, judge};
use crate::formats::layout::{Content, Rows};
use crate::formats::listeners::{ListenerFile, Parser, check_column_order, first_uuids_or_hashes, looks_swapped};
use crate::formats::taxonomy::{self, Dialect};
use crate::formats::text::{Chunk, Text, allowance};
use crate::model::{IdType, SegmentNo, Tally};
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
            Err(Stop::CutShort(reason)) => {
                Ok(Contents { verdict: Verdict::Faulty(reason), stops_short: true, ..Contents::default() })
            }
            Err(Stop::Archived(reason)) => Ok(Contents { verdict: Verdict::Archived(reason), ..Contents::default() }),
            Err(Stop::Retry(reason)) => Err(reason),
        }
    }

    fn listeners(&self, arrival: &Arrival, rows: Rows, named_type: &IdType, mut text: Text) -> Result<Contents, Stop> {
        let (id_type, known_ids) = (self.settings.id_type(named_type), self.segment_ids.lock().count());
        let file =
            ListenerFile { rows, id_type, segment_ids: self.segment_ids, is_listed: &|id| self.taxonomy.contains(id) };
        let mut sorter = Sorter::new(self.folder, self.opt_outs, self.sort_bytes, None);
        let (mut tally, mut lines, mut signed, mut is_first, day) = (Tally::default(), 0, 0, true, arrival.order().day);
        let mut suspicion = None;
        let threads = in_order(
            |(chunk, _, _): &mut (Chunk, Parser, BatchBuilder)| {
                let has_text = text.next_chunk(chunk)?;
                if !std::mem::take(&mut is_first) {
                    return Ok::<_, Stop>(has_text.then_some(0));
                }
                check_column_order(chunk.text()).map_err(|cause| Stop::Faulty(cause.into()))?;
                suspicion = match looks_swapped(chunk.text()) {
                    true => {
                        Some("its rows look like segment ids followed by a listener id; swap the two columns".into())
                    }
                    false => self.unknown_type(named_type, chunk.text()),
                };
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
        let mut payload = Payload::default();
        payload.named.extend(threads.iter().flat_map(|(_, parser, _)| parser.named()).map(|number| number.0));
        drop(threads);
        let suspicion =
            suspicion.or_else(|| self.renumbering(&payload.named, known_ids).filter(|_| rows == Rows::Full));
        let verdict = match judge(&tally) {
            _ if rows == Rows::Full && signed == tally.rows && signed > 0 => Verdict::Faulty(
                "every row starts with + or -, so the file is misnamed; if it is incremental, name it inc.…".into(),
            ),
            Verdict::Good => suspicion.map_or(Verdict::Good, Verdict::Suspect),
            verdict => verdict,
        };
        if !sorter.is_empty() && !matches!(verdict, Verdict::Faulty(_)) {
            payload.runs.push((id_type.clone(), sorter.finish()?));
        }
        Ok(Contents { tally, payload, verdict, ..Contents::of(&text) })
    }

    /// UUIDs and hashes under a name that only the partner uses are ids that no request would find.
    fn unknown_type(&self, named: &IdType, first_chunk: &[u8]) -> Option<String> {
        if !matches!(named, IdType::Other(_))
            || self.id_types.contains(named)
            || self.settings.id_types.contains_key(named)
        {
            return None;
        }
        let ids = first_uuids_or_hashes(first_chunk);
        let is_upper_case_hash = |id: &String| !id.contains('-') && id.contains(|c: char| c.is_ascii_uppercase());
        let doubt = match named.is_well_known() {
            false if !ids.is_empty() => format!("{named} is not a known id type, and its ids are UUIDs or hashes"),
            true if ids.iter().any(is_upper_case_hash) => "its hashes are in upper case".into(),
            _ => return None,
        };
        Some(format!(
            "{doubt}, so requests would not find them. Say what they are with the feed's id_types setting, such as \
             id_types = {{ {named} = \"idfa\" }}; if requests do ask by {named}, give that as its meaning"
        ))
    }

    /// Only listed segments are served, so a full file in which nearly all are new and unlisted takes everyone's away.
    /// `known_ids` is how many segment ids the feed had before it.
    fn renumbering(&self, named: &RoaringBitmap, known_ids: usize) -> Option<String> {
        let ids = self.segment_ids.lock();
        let is_listed = |number: &u32| self.taxonomy.contains(ids.id(SegmentNo(*number)));
        let strangers = named.range(known_ids as u32..).filter(|number| !is_listed(number)).count();
        let is_harmful = strangers > 0
            && strangers > 10 * named.iter().filter(is_listed).count()
            && (0..known_ids as u32).any(|number| is_listed(&number));
        is_harmful.then(|| {
            format!(
                "{strangers} of its {} segment ids are new and in no taxonomy, so its listeners would lose their \
                 segments. It is applied by itself once a taxonomy has them",
                named.len()
            )
        })
    }

    fn taxonomy(&self, arrival: &Arrival, dialect: Dialect, mut text: Text) -> Result<Contents, Stop> {
        let (segments, tally) = taxonomy::read(dialect, &mut text)?;
        let file =
            (!segments.is_empty()).then(|| Taxonomy::write(self.folder, arrival.order(), segments)).transpose()?;
        let payload = Payload { taxonomy: file, ..Payload::default() };
        Ok(Contents { verdict: judge(&tally), tally, payload, ..Contents::of(&text) })
    }
}

impl Contents {
    /// For a text that has been read to its end.
    fn of(text: &Text) -> Contents {
        Contents { hash: format!("{:032x}", text.content()), stops_short: text.ends_mid_line(), ..Contents::default() }
    }
}

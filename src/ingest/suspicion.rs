//! Why a listener file that can be read may still do harm, given what its feed already has.

use super::reader::Reader;
use crate::formats::first_lines::first_uuids_or_hashes;
use crate::formats::segment_list;
use crate::model::{IdType, SegmentNo, Tally};
use crate::store::{KeyRange, Pack, Payload, range_bits};

/// A full file is held if the share of its listeners who would be served is this many times smaller than before.
const SERVED_SHARE_FALL: f64 = 4.0;
/// With more rows than this, a full file whose segments are mostly nulls is a failed export and no list of removals.
const FEW_ROWS: u64 = 100;

impl Reader<'_> {
    /// Like `unfindable_type`, but only if the file's first ids are UUIDs or hashes.
    pub(super) fn unfindable_ids(&self, named: &IdType, first_chunk: &[u8]) -> Option<String> {
        self.unfindable_type(named).filter(|_| !first_uuids_or_hashes(first_chunk).is_empty())
    }

    /// Why UUIDs or hashes of this type are suspect, if the type is not known: under a name that only the partner uses,
    /// no request would find them.
    pub(super) fn unfindable_type(&self, named: &IdType) -> Option<String> {
        let is_known =
            named.is_well_known() || self.id_types.contains(named) || self.settings.id_types.contains_key(named);
        (!is_known).then(|| {
            format!(
                "{named} is not a known id type, and its ids are UUIDs or hashes, so requests would not find them. Say \
                 what they are with the feed's id_types setting, such as id_types = {{ {named} = \"idfa\" }}; if \
                 requests do ask by {named}, give that as its meaning"
            )
        })
    }

    /// Why a full file is suspect, if far fewer of its listeners would be served than of the last one's. Its rows take
    /// the place of their listeners' segments, and only segments that the taxonomy lists are served.
    pub(super) fn loss_of_segments(&self, payload: &Payload, tally: &Tally) -> Option<String> {
        let nulls = tally
            .findings
            .iter()
            .find(|finding| finding.cause == segment_list::NULL.cause)
            .map_or(0, |nulls| nulls.count);
        let is_mostly_null = tally.rows > FEW_ROWS && nulls * 2 > tally.rows;
        if !is_mostly_null && payload.named.iter().all(|number| self.is_listed(SegmentNo(number))) {
            return None;
        }
        let (id_type, run) = payload.runs.first()?;
        let (served, with_segments, all) = self.sample(&Pack::open(self.folder, run).ok()?);
        let share = served as f64 / if is_mostly_null { all } else { with_segments } as f64;
        let (served_before, with_segments_before, _) = self.sample(&(self.earlier)(id_type)?);
        let share_before = served_before as f64 / with_segments_before as f64;
        (share * SERVED_SHARE_FALL < share_before).then(|| {
            format!(
                "{:.0}% of its listeners have a segment id that the taxonomy lists, where {:.0}% had, so most would lose \
                 their segments. If the ids are new, it is applied by itself once a taxonomy has them",
                100.0 * share,
                100.0 * share_before
            )
        })
    }

    /// Of a few thousand listeners: how many have a listed segment, how many have any, and how many there are.
    fn sample(&self, pack: &Pack) -> (u64, u64, u64) {
        let (mut served, mut with_segments, mut all, mut numbers) = (0, 0, 0, vec![]);
        pack.for_each(KeyRange { bits: range_bits(pack.size()), index: 0 }, |_, coded| {
            let (mut is_served, mut has_any) = (false, false);
            coded.for_each_group(&mut numbers, |_, numbers| {
                is_served |= numbers.iter().any(|number| self.is_listed(*number));
                has_any |= !numbers.is_empty();
            });
            served += u64::from(is_served);
            with_segments += u64::from(has_any);
            all += 1;
        });
        (served, with_segments, all)
    }

    fn is_listed(&self, number: SegmentNo) -> bool {
        let ids = self.segment_ids.lock();
        number.index() < ids.count() && self.taxonomy.contains(ids.id(number))
    }
}

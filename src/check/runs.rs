//! Exact counts over the sorted runs that reading leaves. Memory grows with segments, not with listeners.

use crate::model::{Op, SegmentIds, SegmentNo};
use crate::store::{Gather, KeyRange, Pack, range_bits};

use super::report::SegmentSize;

const LARGEST_SEGMENTS: usize = 10;

/// The segments that the runs put the most listeners in.
pub fn largest_segments(runs: &[Pack], ids: &SegmentIds) -> Vec<SegmentSize> {
    let mut sizes = vec![0_u64; ids.count()];
    let (mut group, mut added) = (vec![], Vec::<SegmentNo>::new());
    for run in runs {
        run.for_each(KeyRange::ALL, |_, coded| {
            coded.for_each_group(&mut group, |head, numbers| {
                added.extend(numbers.iter().filter(|_| head.op != Op::Remove))
            });
            added.sort_unstable();
            added.dedup();
            added.drain(..).for_each(|number| sizes[number.index()] += 1);
        });
    }
    let mut sizes: Vec<_> = sizes.into_iter().zip(ids.by_number()).filter(|(listeners, _)| *listeners > 0).collect();
    sizes.sort_unstable_by_key(|&(listeners, id)| (std::cmp::Reverse(listeners), id));
    sizes.into_iter().take(LARGEST_SEGMENTS).map(|(listeners, id)| SegmentSize { id: id.into(), listeners }).collect()
}

/// For each run, how many of its listeners an earlier one also has. `bytes` is the size of them all.
pub fn repeats(runs: &[Pack], bytes: u64) -> Vec<u64> {
    let (mut repeats, mut gather) = (vec![0; runs.len()], Gather::default());
    if runs.len() < 2 {
        return repeats;
    }
    for range in KeyRange::split(range_bits(bytes)) {
        gather.push_packs(runs, range);
        gather.drain(range, |_, items| items[1..].iter().for_each(|item| repeats[item.source] += 1));
    }
    repeats
}

//! A population of listeners. Listener n's id and segments follow from the seed and n alone, so a client can draw
//! from billions of them, and check the answers, without holding any.

use std::io::Write;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::feed::Feed;
use crate::model::{IdType, MAX_SEGMENTS};

const MAX_LISTENERS: u64 = 1 << 40;
/// Half of the IPv4 addresses, which leaves the rest for listeners that no file names.
const MAX_IP_LISTENERS: u64 = (1 << 31) - 1;
const SIX_DIGIT_IDS: usize = 900_000;
/// The longest row must stay under the loader's limit on a line, with long ids too.
const MAX_SEGMENTS_EACH: usize = 10_000;

/// What a population is like. The default is the reference workload.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub listeners: u64,
    pub seed: u64,
    pub segments_each: SegmentsEach,
    /// How many segments there are. The one of rank r is drawn in proportion to 1 / (r + 10).
    pub segment_ids: usize,
    /// Segment ids are about 60 bytes of text, and not six digits.
    pub long_ids: bool,
    pub id_type: IdType,
}

/// How many segments a listener has. It is never none, and never over half of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentsEach {
    /// Geometric, with this mean.
    Mean(usize),
    Fixed(usize),
}

/// The listeners of a [`Shape`], numbered from 0. Numbers from `listeners` on are strangers, whom no file names.
/// A segment is known by its rank in popularity.
pub struct Workload {
    shape: Shape,
    segment_ids: Vec<String>,
    popularity: AliasTable,
}

impl Default for Shape {
    fn default() -> Shape {
        Shape {
            listeners: 10_000_000,
            seed: 1,
            segments_each: SegmentsEach::Mean(20),
            segment_ids: 5_000,
            long_ids: false,
            id_type: IdType::Gaid,
        }
    }
}

impl Workload {
    pub fn new(shape: Shape) -> Result<Workload> {
        let most = if shape.id_type == IdType::Ip { MAX_IP_LISTENERS } else { MAX_LISTENERS };
        ensure!((1..=most).contains(&shape.listeners), "the number of listeners must be from 1 to {most}");
        ensure!(
            (2..=MAX_SEGMENTS).contains(&shape.segment_ids),
            "the number of segment ids must be from 2 to {MAX_SEGMENTS}"
        );
        let (SegmentsEach::Mean(each) | SegmentsEach::Fixed(each)) = shape.segments_each;
        let most = shape.most_segments_each();
        ensure!(
            (1..=most).contains(&each),
            "with {} segment ids, a listener can have 1 to {most} segments, not {each}",
            shape.segment_ids
        );

        let mut numbers: Vec<usize> = (100_000..).take(shape.segment_ids.max(SIX_DIGIT_IDS)).collect();
        let mut rng = Rng::with_seed(shape.seed);
        let segment_ids = (0..shape.segment_ids)
            .map(|rank| {
                let pick = rng.u64(rank as u64..numbers.len() as u64) as usize;
                numbers.swap(rank, pick);
                match shape.long_ids {
                    true => format!("audience.interest-and-intent.in-market.last-30-days.{}", numbers[rank]),
                    false => numbers[rank].to_string(),
                }
            })
            .collect();
        let popularity = AliasTable::new((0..shape.segment_ids).map(|rank| 1.0 / (rank as f64 + 10.0)).collect());
        Ok(Workload { shape, segment_ids, popularity })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn segment_id(&self, rank: u32) -> &str {
        &self.segment_ids[rank as usize]
    }

    /// The segment as IsMember and expressions name it.
    pub fn segment_name(&self, feed: &Feed, rank: u32) -> String {
        format!("{feed}:{}", self.segment_id(rank))
    }

    /// Every segment's rank, in an order that says nothing of popularity.
    pub fn taxonomy(&self) -> Vec<u32> {
        let mut ranks: Vec<u32> = (0..self.segment_ids.len() as u32).collect();
        self.rng(0, Purpose::Taxonomy).shuffle(&mut ranks);
        ranks
    }

    /// A listener from the whole population, or with chance `1 - hit_ratio` a stranger.
    pub fn draw(&self, rng: &mut Rng, hit_ratio: f64) -> u64 {
        let listener = rng.u64(..self.shape.listeners);
        if rng.f64() < hit_ratio { listener } else { listener + self.shape.listeners }
    }

    /// The id as a request has it: `type:value`.
    pub fn id(&self, listener: u64) -> String {
        let mut id = Vec::with_capacity(48);
        self.write_id(listener, &mut id);
        String::from_utf8(id).expect("ids are ASCII")
    }

    /// The id as a file has it, with no type.
    pub fn id_value(&self, listener: u64) -> String {
        self.id(listener).split_off(self.shape.id_type.name().len() + 1)
    }

    /// Appends [`Workload::id`].
    pub fn write_id(&self, listener: u64, out: &mut Vec<u8>) {
        out.extend_from_slice(self.shape.id_type.name().as_bytes());
        out.push(b':');
        self.write_id_value(listener, out);
    }

    /// Appends [`Workload::id_value`].
    pub fn write_id_value(&self, listener: u64, out: &mut Vec<u8>) {
        if self.shape.id_type == IdType::Ip {
            // An odd multiplier permutes the addresses, and keeps 0.0.0.0 for a number that nobody has.
            let multiplier = self.hash(0, Purpose::Id) as u32 | 1;
            let address = Ipv4Addr::from((listener as u32).wrapping_add(1).wrapping_mul(multiplier));
            write!(out, "{address}").expect("a vector takes every byte");
        } else if self.shape.id_type.is_mobile() {
            let mut digits = [0; 32];
            hex::encode_to_slice(self.uuid(listener), &mut digits).expect("16 bytes are 32 digits");
            for group in [0..8, 8..12, 12..16, 16..20] {
                out.extend_from_slice(&digits[group]);
                out.push(b'-');
            }
            out.extend_from_slice(&digits[20..]);
        } else {
            out.extend_from_slice(URL_SAFE_NO_PAD.encode(self.uuid(listener)).as_bytes());
        }
    }

    /// The 16 bytes behind a mobile id: a version 4 UUID.
    pub fn uuid(&self, listener: u64) -> [u8; 16] {
        let mut bytes = self.hash(listener, Purpose::Id).to_le_bytes();
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        bytes
    }

    /// The length of [`Workload::segments`], at a fraction of its cost.
    pub fn segment_count(&self, listener: u64) -> usize {
        match self.shape.segments_each {
            _ if listener >= self.shape.listeners => 0,
            SegmentsEach::Fixed(count) => count,
            SegmentsEach::Mean(mean) => {
                let chance = 1.0 - self.rng(listener, Purpose::Count).f64();
                let failures = chance.ln() / (1.0 - 1.0 / mean as f64).ln();
                (1 + failures as usize).min(self.shape.most_segments_each())
            }
        }
    }

    /// The ranks of the listener's segments in a full file: distinct and unsorted.
    pub fn segments(&self, listener: u64) -> Vec<u32> {
        self.distinct(self.segment_count(listener), self.rng(listener, Purpose::Segments))
    }

    /// The rank of the segment that an incremental file adds. The full files do not give it to this listener.
    pub fn added_segment(&self, listener: u64) -> u32 {
        let count = self.segment_count(listener);
        self.distinct(count + 1, self.rng(listener, Purpose::Segments))[count]
    }

    /// The listeners that an incremental file of this share of the population names, spread evenly.
    pub fn changed(&self, share: f64) -> impl ExactSizeIterator<Item = u64> + use<> {
        let listeners = self.shape.listeners;
        let count = ((listeners as f64 * share).round() as u64).clamp(1, listeners);
        (0..count as usize).map(move |nth| (nth as u128 * u128::from(listeners) / u128::from(count)) as u64)
    }

    /// Segments to ask IsMember about, each with the right answer: one of the listener's own, then popular ones.
    pub fn questions(&self, listener: u64) -> [(u32, bool); 3] {
        let own = self.segments(listener);
        [own.first().copied().unwrap_or_default(), 0, 1].map(|rank| (rank, own.contains(&rank)))
    }

    /// Draws `count` distinct ranks. With the same `rng`, a larger count gives the same ranks and then more.
    fn distinct(&self, count: usize, mut rng: Rng) -> Vec<u32> {
        let mut ranks = Vec::with_capacity(count);
        // A small filter spares most draws the search for a repeat.
        let mut seen = [0u64; 128];
        while ranks.len() < count {
            let rank = self.popularity.draw(&mut rng);
            let (word, bit) = (&mut seen[rank as usize / 64 % 128], 1 << (rank % 64));
            if *word & bit == 0 || !ranks.contains(&rank) {
                *word |= bit;
                ranks.push(rank);
            }
        }
        ranks
    }

    fn rng(&self, listener: u64, purpose: Purpose) -> Rng {
        Rng::with_seed(self.hash(listener, purpose) as u64)
    }

    fn hash(&self, listener: u64, purpose: Purpose) -> u128 {
        xxh3_128_with_seed(&(u128::from(listener) << 8 | purpose as u128).to_le_bytes(), self.shape.seed)
    }
}

impl Shape {
    fn most_segments_each(&self) -> usize {
        (self.segment_ids / 2).min(MAX_SEGMENTS_EACH)
    }
}

/// Keeps a listener's random numbers for one purpose apart from those for another.
#[derive(Clone, Copy)]
enum Purpose {
    Id,
    Count,
    Segments,
    Taxonomy,
}

/// Draws by weight in constant time: each slot has the chance of its own index, and the index that takes the rest.
struct AliasTable(Vec<(u32, u32)>);

impl AliasTable {
    fn new(mut weights: Vec<f64>) -> AliasTable {
        let mean = weights.iter().sum::<f64>() / weights.len() as f64;
        let mut slots: Vec<_> = (0..weights.len() as u32).map(|index| (u32::MAX, index)).collect();
        let (mut light, mut heavy): (Vec<_>, Vec<_>) = (0..weights.len()).partition(|&index| weights[index] < mean);
        while let (Some(taker), Some(&giver)) = (light.pop(), heavy.last()) {
            slots[taker] = ((weights[taker] / mean * f64::from(u32::MAX)) as u32, giver as u32);
            weights[giver] -= mean - weights[taker];
            if weights[giver] < mean {
                light.extend(heavy.pop());
            }
        }
        AliasTable(slots)
    }

    fn draw(&self, rng: &mut Rng) -> u32 {
        let bits = rng.u64(..);
        let index = ((bits >> 32) * self.0.len() as u64) >> 32;
        let (chance, alias) = self.0[index as usize];
        if bits as u32 <= chance { index as u32 } else { alias }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::model::Id;

    #[test]
    fn the_reference_workload_has_its_stated_mean_and_popularity() {
        let workload = Workload::new(Shape::default()).unwrap();
        let mut members = vec![0.0; 5_000];
        for listener in 0..20_000 {
            let segments = workload.segments(listener);
            assert_eq!(segments.iter().collect::<HashSet<_>>().len(), workload.segment_count(listener));
            assert!(!segments.contains(&workload.added_segment(listener)));
            segments.iter().for_each(|&rank| members[rank as usize] += 1.0);
        }
        let within = |ranks: std::ops::Range<usize>| members[ranks].iter().sum::<f64>();
        assert!((19.5..20.5).contains(&(within(0..5_000) / 20_000.0)));
        // With weights of 1 / (rank + 10), each doubling of rank + 10 has the same share.
        assert!((0.95..1.05).contains(&(within(190..390) / within(1_990..3_990))));

        let ids: HashSet<_> = workload.taxonomy().into_iter().map(|rank| workload.segment_id(rank)).collect();
        assert!(ids.len() == 5_000 && ids.iter().all(|id| id.len() == 6));
        assert!(!workload.taxonomy().is_sorted());
    }

    #[test]
    fn listeners_and_strangers_of_each_type_have_keys_of_their_own() {
        for id_type in [IdType::Gaid, IdType::Ip, IdType::Cookie] {
            let workload = Workload::new(Shape { listeners: 1_000, id_type, ..Shape::default() }).unwrap();
            let keys: HashSet<_> = (0..2_000).map(|n| Id::parse(workload.id(n).as_bytes()).unwrap().key).collect();
            assert_eq!(keys.len(), 2_000);
            assert!(!workload.segments(999).is_empty() && workload.segments(1_000).is_empty());
        }
    }

    #[test]
    fn more_segments_than_there_can_be_are_refused() {
        let shape = Shape { segment_ids: 10, segments_each: SegmentsEach::Fixed(6), ..Shape::default() };
        let error = Workload::new(shape).err().unwrap();
        assert_eq!(error.to_string(), "with 10 segment ids, a listener can have 1 to 5 segments, not 6");
    }
}

//! Dictionaries, by which a caller has its answers as numbers.
//!
//! An account's dictionary lists the served segments of each of its feeds, in the order of their numbers in the store.
//! A feed gains new segments at its end, so an older dictionary is usually the start of each of today's lists, and
//! stays good. Its name says how many segments it has of each feed, and has a hash of them all:
//!
//! ```text
//! name:  hash: u64 │ a varint for each feed
//! ```
//! A server uses a dictionary only if its own lists, cut to those lengths, have that hash. It keeps nothing for a
//! caller, and servers that differ, for whatever reason, cannot mistake one dictionary for another.

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::directory::Holdings;
use super::served::ServedFeed;
use crate::model::{SegmentNo, write_varint};

/// A dictionary that a caller holds, and that this server can use.
pub struct Dictionary {
    /// By a feed's place among the account's.
    shares: SmallVec<Share, 4>,
    /// How many segments it has.
    pub size: u64,
    /// Whether it has every segment that is served.
    pub is_latest: bool,
}

/// One feed's part of a dictionary.
#[derive(Clone, Copy)]
struct Share {
    /// The dictionary's number for the feed's first segment.
    first: u32,
    count: u32,
    /// Whether it has all of the feed's segments, each under its number in the store.
    is_as_stored: bool,
}

impl Dictionary {
    /// The name of an account's latest dictionary.
    pub fn latest_name(account: &Holdings) -> Vec<u8> {
        let (mut hash, mut lengths) = (0, vec![]);
        for listing in account.feeds.iter().map(ServedFeed::listing) {
            hash = joined(hash, listing.hashes[listing.len()]);
            write_varint(&mut lengths, listing.len());
        }
        [&hash.to_le_bytes()[..], &lengths].concat()
    }

    /// The dictionary of this name, if it is the start of what this server has.
    pub fn named(name: &[u8], account: &Holdings) -> Option<Dictionary> {
        let (named_hash, mut lengths) = name.split_first_chunk()?;
        let (mut hash, mut dictionary) = (0, Dictionary { shares: SmallVec::new(), size: 0, is_latest: true });
        for listing in account.feeds.iter().map(ServedFeed::listing) {
            let count = take_varint(&mut lengths)?;
            hash = joined(hash, *listing.hashes.get(count as usize)?);
            let is_whole = count as usize == listing.len();
            let is_as_stored = is_whole && listing.places.is_empty();
            dictionary.shares.push(Share { first: dictionary.size as u32, count, is_as_stored });
            dictionary.size += u64::from(count);
            dictionary.is_latest &= is_whole;
        }
        let fits = dictionary.size <= u32::MAX.into();
        (lengths.is_empty() && hash == u64::from_le_bytes(*named_hash) && fits).then_some(dictionary)
    }

    /// Turns some of a feed's served segments into their places in its list, and moves those that this dictionary
    /// lacks to `unlisted`. Adding the result to a place gives the segment's number in the dictionary.
    #[inline(always)]
    pub fn translate(
        &self,
        place: usize,
        feed: &ServedFeed,
        segments: &mut Vec<SegmentNo>,
        unlisted: &mut Vec<SegmentNo>,
    ) -> u32 {
        let Share { first, count, is_as_stored } = self.shares[place];
        if !is_as_stored {
            let places = &feed.listing().places;
            segments.retain_mut(|segment| {
                let listed = places.get(segment.index()).copied().unwrap_or(segment.0);
                if listed >= count {
                    unlisted.push(*segment);
                }
                segment.0 = listed;
                listed < count
            });
        }
        first
    }
}

fn joined(hash: u64, next: u64) -> u64 {
    xxh3_64_with_seed(&next.to_le_bytes(), hash)
}

/// Reads a length from a caller's bytes. Three bytes hold any that a list can have.
fn take_varint(bytes: &mut &[u8]) -> Option<u32> {
    let len = bytes.iter().take(3).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..len)?.iter().rev().fold(0, |value, byte| value << 7 | u32::from(byte & 0x7f)))
}

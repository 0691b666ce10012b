//! What a Parquet file may unpack to, and checks of the counts that the parquet crate would take on trust.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::formats::text::{TextError, allowance};
use crate::model::email::masked;
use crate::model::printable;

/// The most that one page may hold, packed, unpacked or as text.
pub const MAX_PAGE_BYTES: usize = 256 << 20;
/// The most values that a page may spell out, and not take from a dictionary.
pub const MAX_SPELT_VALUES: usize = 16 << 20;
/// What each value is charged to the allowance, beside any long text. Very many values can be packed in a few bytes.
pub const VALUE_BYTES: u64 = 8;

/// How many more bytes a file may unpack to. Its row groups share it.
pub struct Allowance(AtomicU64);

impl Allowance {
    pub fn of(size: u64) -> Allowance {
        Allowance(allowance(size).into())
    }

    pub fn spend(&self, bytes: u64) -> Result<(), TextError> {
        let spent = self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes));
        let refusal = "it unpacks past both 1 GiB and 200 times its size; split it";
        spent.map(drop).map_err(|_| TextError::Faulty(refusal.into()))
    }
}

pub fn corrupt(cause: impl Display) -> TextError {
    let cause: String = printable(&masked(&cause.to_string())).chars().take(200).collect();
    TextError::Faulty(format!("the Parquet data is corrupt ({cause}); export the file again"))
}

pub fn large_page() -> TextError {
    TextError::Faulty("a page unpacks past 256 MiB or 16 million values; export it with smaller row groups".into())
}

/// How many fields a footer's schema has. In Thrift's compact form, a version comes first and then the list of them.
pub fn schema_fields(footer: &[u8]) -> Option<usize> {
    let mut rest = footer.strip_prefix(&[0x15])?;
    varint(&mut rest)?;
    match rest {
        [0x19, 0xfc, count @ ..] => varint(&mut { count }),
        [0x19, short, ..] => Some(usize::from(short >> 4)),
        _ => None,
    }
}

/// Steps over numbers in the delta encoding, if there are no more than `most`.
pub fn skip_deltas(rest: &mut &[u8], most: usize) -> Option<()> {
    let [block, minis, count, _first] = [(); 4].map(|()| varint(rest));
    let (minis, mut left) = (minis?, count.filter(|count| *count <= most)?.saturating_sub(1));
    let in_mini = block?.checked_div(minis).filter(|in_mini| (1..=MAX_SPELT_VALUES).contains(in_mini))?;
    while left > 0 {
        varint(rest)?;
        for width in rest.split_off(..minis)? {
            if left > 0 {
                // Some writers leave out the last one's padding.
                *rest = rest.get(usize::from(*width) * in_mini / 8..).unwrap_or_default();
            }
            left = left.saturating_sub(in_mini);
        }
    }
    Some(())
}

/// Takes a varint off the front.
pub fn varint(rest: &mut &[u8]) -> Option<usize> {
    prost::encoding::decode_varint(rest).ok()?.try_into().ok()
}

//! Prices as people write them.

use rust_decimal::{Decimal, RoundingStrategy};

use crate::model::{Cause, Kind};

/// Far above any real price, and low enough that a sum over all feeds cannot overflow.
const MAX_DOLLARS: u64 = 1_000_000;

const REMEDY: &str = "write the price in US dollars with a decimal point, such as 1.40";
const UNREADABLE: Cause = Cause::new(Kind::Bad, "the price is not a number from 0 to 1,000,000", REMEDY);
const NEGATIVE: Cause = Cause::new(Kind::Bad, "the price is negative", REMEDY);
const AMBIGUOUS: Cause =
    Cause::new(Kind::Bad, "the price is ambiguous: its comma may mark thousands or decimals", REMEDY);

/// Reads a price in dollars, rounded to millionths.
pub fn parse_micros(text: &str) -> Result<u64, Cause> {
    let text = text.trim_start_matches("USD").trim_start_matches("US").trim_end_matches("USD");
    let text = with_decimal_point(text.trim_matches(|c: char| c == '$' || c.is_whitespace()))?;
    let parsed = if text.contains(['e', 'E']) { Decimal::from_scientific(&text) } else { text.parse() };
    let price = parsed.ok().filter(|price| *price <= MAX_DOLLARS.into() && !text.contains('_')).ok_or(UNREADABLE)?;
    if price < Decimal::ZERO {
        return Err(NEGATIVE);
    }
    let rounded = price.round_dp_with_strategy(6, RoundingStrategy::MidpointAwayFromZero);
    u64::try_from(rounded.abs() * Decimal::from(1_000_000)).map_err(|_| UNREADABLE)
}

fn with_decimal_point(text: &str) -> Result<String, Cause> {
    let Some((whole, rest)) = text.split_once(',') else { return Ok(text.to_owned()) };
    let could_be_thousands = (1..=3).contains(&whole.len()) && !whole.starts_with('0');
    match (whole.split_once('.'), rest.split_once('.')) {
        (Some((_, group)), None) if group.len() == 3 => Ok(format!("{}.{rest}", whole.replace('.', ""))),
        (None, Some((group, _))) if could_be_thousands && group.len() == 3 => Ok(format!("{whole}{rest}")),
        (None, None) if could_be_thousands && rest.len() == 3 && !rest.contains(',') => Err(AMBIGUOUS),
        (None, None) => Ok(format!("{whole}.{rest}")),
        _ => Err(UNREADABLE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prices_are_read_as_people_write_them() {
        let cases = [
            ("2", 2_000_000),
            ("2.00", 2_000_000),
            ("$1.40", 1_400_000),
            ("1,40", 1_400_000),
            ("0,400", 400_000),
            ("1.0E-4", 100),
            ("0.0000005", 1),
            ("1,400.50", 1_400_500_000),
            ("1.400,50", 1_400_500_000),
            ("0", 0),
        ];
        for (text, micros) in cases {
            assert_eq!(parse_micros(text), Ok(micros), "{text}");
        }
        assert_eq!(parse_micros("1,400"), Err(AMBIGUOUS));
        assert_eq!(parse_micros("-1"), Err(NEGATIVE));
        for wrong in ["", "free", "1e99", "1,2,3", "€2", "1_0"] {
            assert_eq!(parse_micros(wrong), Err(UNREADABLE), "{wrong}");
        }
    }
}

//! Lays out the chart of listeners by the day that they expire.

use jiff::civil::Date;

use crate::status::Expiry;

// These lengths are in the units of the template's `viewBox`.
const LEFT: usize = 56;
/// From one bar to the next.
const BAR_PITCH: usize = 29;
const BASELINE: f64 = 150.0;
const HEIGHT: f64 = 132.0;
/// The least height of a bar that has any listener.
const SLIVER: f64 = 2.0;
const SOON_DAYS: usize = 7;

pub struct Chart {
    pub bars: Vec<Bar>,
    /// Each grid line's height and label.
    pub lines: Vec<(f64, String)>,
    /// How many listeners expire in the first [`SOON_DAYS`].
    pub soon: u64,
}

pub struct Bar {
    pub expiry: Expiry,
    pub x: usize,
    pub y: f64,
    pub height: f64,
    pub soon: bool,
    pub day_of_month: i8,
    /// The month's name for the first bar and for a month's first day. It is empty for the others.
    pub month: String,
}

impl Chart {
    pub fn new(expiry: &[Expiry]) -> Chart {
        let step = round_up(expiry.iter().map(|day| day.listeners).max().unwrap_or(0).div_ceil(3));
        let scale = |listeners: u64| listeners as f64 / (3 * step) as f64 * HEIGHT;
        let bar = |(place, &expiry): (usize, &Expiry)| {
            let height = if expiry.listeners == 0 { 0.0 } else { scale(expiry.listeners).round().max(SLIVER) };
            let date = Date::from(expiry.day);
            let month = if place == 0 || date.day() == 1 { date.strftime("%b").to_string() } else { String::new() };
            let (x, y) = (LEFT + place * BAR_PITCH, BASELINE - height);
            Bar { expiry, x, y, height, soon: place < SOON_DAYS, day_of_month: date.day(), month }
        };
        Chart {
            bars: expiry.iter().enumerate().map(bar).collect(),
            lines: (0..=3).map(|line| (BASELINE - scale(line * step).round(), brief(line * step))).collect(),
            soon: expiry.iter().take(SOON_DAYS).map(|day| day.listeners).sum(),
        }
    }
}

impl Bar {
    pub fn label(&self) -> String {
        brief(self.expiry.listeners)
    }
}

/// Rounds up to one significant digit, and to at least 1.
fn round_up(count: u64) -> u64 {
    count.max(1).next_multiple_of(10_u64.pow(count.max(1).ilog10()))
}

/// A count in a few characters, such as `950`, `1.5k` or `12M`.
pub fn brief(count: u64) -> String {
    let (unit, suffix) = [(1e9, "B"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(unit, _)| count as f64 >= unit * 0.9995)
        .unwrap_or((1.0, ""));
    let value = count as f64 / unit;
    format!("{}{suffix}", if value < 10.0 { (value * 10.0).round() / 10.0 } else { value.round() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_axis_has_round_numbers() {
        assert_eq!([0, 7, 3_334, 90_001].map(round_up), [1, 7, 4_000, 100_000]);
        assert_eq!([0, 950, 1_500, 999_900, 12_400_000].map(brief), ["0", "950", "1.5k", "1M", "12M"]);
    }
}

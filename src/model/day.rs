//! UTC days and seconds, and the clock that says which it is.

use std::fmt;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

const SECONDS_A_DAY: i64 = 86_400;

/// A UTC day, counted from 1970-01-01. It displays and serialises as `YYYY-MM-DD`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "Date", try_from = "Date")]
pub struct Day(pub u16);

impl Day {
    /// The day of a Unix time, held to the years that a `Day` can name.
    pub fn of_unix_s(seconds: i64) -> Day {
        Day((seconds / SECONDS_A_DAY).clamp(0, u16::MAX.into()) as u16)
    }

    /// Reads `YYYYMMDD`.
    pub fn parse_compact(text: &str) -> Option<Day> {
        let digits = text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit());
        digits.then(|| text.parse::<Date>().ok()?.try_into().ok())?
    }

    /// Writes `YYYYMMDD`.
    pub fn compact(self) -> String {
        self.to_string().replace('-', "")
    }

    pub fn start_unix_s(self) -> i64 {
        i64::from(self.0) * SECONDS_A_DAY
    }

    pub fn plus(self, days: u16) -> Day {
        Day(self.0.saturating_add(days))
    }

    pub fn minus(self, days: u16) -> Day {
        Day(self.0.saturating_sub(days))
    }
}

impl From<Day> for Date {
    fn from(day: Day) -> Date {
        let start = Timestamp::from_second(day.start_unix_s()).expect("every day is within the range of a timestamp");
        Offset::UTC.to_datetime(start).date()
    }
}

impl TryFrom<Date> for Day {
    type Error = &'static str;

    fn try_from(date: Date) -> Result<Day, Self::Error> {
        let days = date.duration_since(Day(0).into()).as_secs() / SECONDS_A_DAY;
        u16::try_from(days).map(Day).map_err(|_| "the day is not between 1970 and 2149")
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Date::from(*self).fmt(f)
    }
}

/// A Unix time, up to the year 2106. It displays as RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Second(pub u32);

impl Second {
    #[inline]
    pub fn of_unix_s(seconds: i64) -> Second {
        Second(seconds.clamp(0, u32::MAX.into()) as u32)
    }

    pub fn unix_s(self) -> i64 {
        self.0.into()
    }

    #[inline]
    pub fn plus(self, seconds: u32) -> Second {
        Second(self.0.saturating_add(seconds))
    }

    #[inline]
    pub fn day(self) -> Day {
        Day::of_unix_s(self.unix_s())
    }

    /// The day of the second before it: the last on which something that expires at this time is served.
    pub fn day_before(self) -> Day {
        Day::of_unix_s(self.unix_s() - 1)
    }
}

impl From<Second> for Timestamp {
    fn from(second: Second) -> Timestamp {
        Timestamp::from_second(second.unix_s()).expect("every second is within the range of a timestamp")
    }
}

impl fmt::Display for Second {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timestamp::from(*self).fmt(f)
    }
}

/// The system's time, or a time that stands still until it is moved.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Fixed>>);

#[derive(Debug)]
struct Fixed {
    unix_s: AtomicI64,
    steady_s: AtomicI64,
}

impl Clock {
    pub fn fixed(unix_s: i64) -> Clock {
        Clock(Some(Arc::new(Fixed { unix_s: unix_s.into(), steady_s: 0.into() })))
    }

    /// Makes a fixed clock and its clones jump. The system's clock is left alone.
    pub fn set(&self, unix_s: i64) {
        if let Some(fixed) = &self.0 {
            fixed.unix_s.store(unix_s, Ordering::Relaxed);
        }
    }

    /// Lets time pass on a fixed clock. Unlike [`Clock::set`], it moves [`Clock::steady_s`] too.
    pub fn pass(&self, seconds: i64) {
        if let Some(fixed) = &self.0 {
            fixed.unix_s.fetch_add(seconds, Ordering::Relaxed);
            fixed.steady_s.fetch_add(seconds, Ordering::Relaxed);
        }
    }

    /// The seconds that have passed since some moment in this process. No jump of the clock changes it.
    pub fn steady_s(&self) -> i64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        match &self.0 {
            Some(fixed) => fixed.steady_s.load(Ordering::Relaxed),
            None => START.elapsed().as_secs() as i64,
        }
    }

    pub fn now(&self) -> Second {
        Second::of_unix_s(self.unix_s())
    }

    pub fn unix_s(&self) -> i64 {
        match &self.0 {
            Some(fixed) => fixed.unix_s.load(Ordering::Relaxed),
            None => SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64),
        }
    }

    pub fn today(&self) -> Day {
        Day::of_unix_s(self.unix_s())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_are_read_and_written() {
        let day = Day::parse_compact("20270102").unwrap();
        assert_eq!((day, day.to_string(), day.compact()), (Day(20_820), "2027-01-02".into(), "20270102".into()));
        assert_eq!(Day::of_unix_s(day.plus(1).start_unix_s() - 1), day);
        for wrong in ["20270230", "2027012", "19691231", "99990101", "2027-1-2"] {
            assert_eq!(Day::parse_compact(wrong), None, "{wrong}");
        }
    }
}

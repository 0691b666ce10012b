//! Turns a count in a slice of the key range into a count of the whole, with its 95% interval.

/// The normal quantile that leaves 2.5% on each side.
const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Estimate {
    pub count: u64,
    pub low: u64,
    pub high: u64,
}

impl Estimate {
    /// From the `hits` found in a `share` of the key range, above 0 and at most 1.
    ///
    /// Keys are uniform, so each of the N matching ids is in the slice with probability `share`, and the hits are
    /// binomial. The interval holds every N within `Z` standard deviations of the hits: a score interval with a
    /// continuity correction, which keeps a width at no hits and closes as the share nears 1.
    pub fn from_sample(hits: u64, share: f64) -> Estimate {
        if share >= 1.0 {
            return Estimate { count: hits, low: hits, high: hits };
        }
        let spread = Z * (1.0 - share).sqrt() / 2.0;
        let bound = |hits: f64, side: f64| ((hits + spread * spread).sqrt() + side * spread).powi(2) / share;
        let low = bound((hits as f64 - 0.5).max(0.0), -1.0) as u64;
        let high = bound(hits as f64 + 0.5, 1.0).ceil() as u64;
        Estimate { count: (hits as f64 / share).round() as u64, low: low.max(hits), high }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_scan_is_exact_and_an_empty_sample_is_not() {
        assert_eq!(Estimate::from_sample(7, 1.0), Estimate { count: 7, low: 7, high: 7 });
        assert_eq!(Estimate::from_sample(0, 0.01), Estimate { count: 0, low: 0, high: 476 });
        assert_eq!(Estimate::from_sample(10_000, 0.01), Estimate { count: 1_000_000, low: 980_638, high: 1_019_743 });
    }

    #[test]
    fn the_interval_holds_the_truth_about_95_times_in_100() {
        let mut rng = fastrand::Rng::with_seed(3);
        for (truth, share) in [(1, 0.01), (40, 0.01), (300, 0.01), (2_000, 0.1), (500, 0.5), (100, 0.9)] {
            let covers = |_: &u32| {
                let estimate = Estimate::from_sample((0..truth).filter(|_| rng.f64() < share).count() as u64, share);
                (estimate.low..=estimate.high).contains(&truth)
            };
            let covered = (0..1_000).filter(covers).count();
            assert!(covered >= 935, "{covered} of 1,000 for {truth} ids and a share of {share}");
        }
    }
}

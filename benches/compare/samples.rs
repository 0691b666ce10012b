//! Each round's figures, and how one is written.

use std::collections::BTreeMap;

use serde::Serialize;

/// Each round's figure, by what was measured and of whom.
#[derive(Default, Serialize)]
pub struct Samples(BTreeMap<String, BTreeMap<String, Vec<f64>>>);

impl Samples {
    pub fn add(&mut self, measure: &str, who: &str, figure: f64) {
        eprintln!("{measure}: {who}: {}", rounded(figure));
        self.0.entry(measure.into()).or_default().entry(who.into()).or_default().push(figure);
    }

    pub fn median(&self, measure: &str, who: &str) -> Option<f64> {
        Some(median(self.0.get(measure)?.get(who)?))
    }

    /// Everyone who was measured so, with their rounds' figures.
    pub fn of(&self, measure: &str) -> impl Iterator<Item = (&str, &[f64])> {
        self.0.get(measure).into_iter().flatten().map(|(who, figures)| (who.as_str(), figures.as_slice()))
    }
}

/// There must be at least one figure.
pub fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2])
}

/// The least of the figures that this many in a hundred do not exceed. There must be at least one.
pub fn percentile(figures: &[f64], percent: usize) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// Writes three significant digits.
pub fn rounded(figure: f64) -> String {
    match figure {
        1e6.. => format!("{} M", rounded(figure / 1e6)),
        1e4.. => format!("{} k", rounded(figure / 1e3)),
        _ => format!("{figure:.*}", (2.0 - figure.log10().floor()).clamp(0.0, 4.0) as usize),
    }
}

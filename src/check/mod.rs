//! Tells whether deliveries conform to their partners' specs. It reads them with the loader's own reader, into a
//! temporary folder, so the two cannot disagree about a file.

mod feed;
mod locate;
mod report;
mod runs;

use std::sync::Arc;

use indicatif::MultiProgress;

use crate::formats::groundtruth::Rules;
use crate::ingest::Config;
use crate::model::Day;
use crate::settings::SettingsError;
use feed::FeedCheck;
use locate::Located;
pub use report::{Checked, Effect, Remark, Review};

/// Stands in for the places when none are set, so that pings are still judged and their listeners counted.
const WHOLE_WORLD: &str = r#"{"type": "FeatureCollection", "features": [{
    "type": "Feature", "properties": {"segments": ["anywhere"]},
    "geometry": {"type": "Polygon", "coordinates": [[[-180, -90], [180, -90], [180, 90], [-180, 90], [-180, -90]]]}
}]}"#;

/// Checks the deliveries at `locations`. Each is a file, a folder or an S3 prefix, at any depth of an inbox or outside
/// one.
pub fn check(locations: &[String], config: &Config, today: Day, bars: &MultiProgress) -> Result<Review, SettingsError> {
    let groundtruth = &config.settings.groundtruth;
    let stand_in = || Rules::new(WHOLE_WORLD.as_bytes(), &groundtruth.countries, groundtruth.tcf_vendor_id);
    let rules = match &config.rules {
        Some(rules) => rules.clone(),
        None => Arc::new(stand_in().map_err(SettingsError)?),
    };
    let located = Located::find(locations, config.settings.environment, today)?;
    let mut review = Review { errors: located.errors.clone(), notes: located.notes.clone(), ..Review::default() };
    review.notes.extend(rules.warning().map(|warning| format!("In the places, {warning}.")));
    for (feed, arrivals) in &located.arrivals.feeds {
        let settings = config.settings.feed(feed);
        let check = FeedCheck { config, settings, rules: &rules, today, located: &located, progress: bars };
        if let Err(error) = check.run(arrivals, &mut review) {
            review.errors.push(format!("{feed}: {error:#}"));
        }
    }
    for stranger in located.arrivals.unrecognized {
        review.deliveries.push(Checked::of(stranger));
    }
    review.conclude();
    Ok(review)
}

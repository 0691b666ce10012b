//! The settings together with the places that they name: all that a scan goes by.

use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use crate::formats::groundtruth::Rules;
use crate::settings::{Settings, SettingsError};
use crate::store::Tuning;

#[derive(Clone, Default)]
pub struct Config {
    pub settings: Arc<Settings>,
    /// GroundTruth's places, and the rules for a visit. It is `None` if the settings name no places.
    pub rules: Option<Arc<Rules>>,
    settings_hash: u128,
    places_hash: u128,
}

impl Config {
    /// Reads the settings file, if there is one. What `earlier` has already parsed is not parsed again.
    pub fn read(path: Option<&Path>, earlier: &Config) -> Result<Config, SettingsError> {
        let Some(path) = path else { return Ok(Config::default()) };
        let bytes = read(path)?;
        let settings_hash = xxh3_128(&bytes);
        let settings = if settings_hash == earlier.settings_hash {
            earlier.settings.clone()
        } else {
            Arc::new(Settings::of_file(&bytes, path)?)
        };
        Ok(Config { settings_hash, ..Config::new(settings, earlier)? })
    }

    pub fn new(settings: impl Into<Arc<Settings>>, earlier: &Config) -> Result<Config, SettingsError> {
        let settings = settings.into();
        let groundtruth = &settings.groundtruth;
        let Some(path) = &groundtruth.places else { return Ok(Config { settings, ..Config::default() }) };
        let faulty = |cause: String| SettingsError(format!("{}: {cause}", path.display()));
        let bytes = read(path)?;
        let places_hash = xxh3_128(&bytes);
        let rules = match &earlier.rules {
            Some(rules) if earlier.places_hash == places_hash && earlier.settings.groundtruth == *groundtruth => {
                rules.clone()
            }
            _ => Arc::new(Rules::new(&bytes[..], &groundtruth.countries, groundtruth.tcf_vendor_id).map_err(faulty)?),
        };
        if let Some(warning) = rules.warning().filter(|_| earlier.places_hash != places_hash) {
            tracing::warn!(warning, "a place can have no visit");
        }
        Ok(Config { settings, rules: Some(rules), settings_hash: 0, places_hash })
    }

    pub fn tuning(&self) -> Tuning {
        let memory = self.settings.memory;
        Tuning {
            sort_bytes: u64::from(memory.sort_mib) << 20,
            live_bytes: u64::from(memory.live_mib) << 20,
            events_bytes: u64::from(memory.events_mib) << 20,
            ..Tuning::default()
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>, SettingsError> {
    std::fs::read(path).map_err(|error| SettingsError(format!("{}: {error}", path.display())))
}

//! The settings together with the places that they name: all that a scan goes by.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use crate::formats::groundtruth::Rules;
use crate::settings::{Settings, SettingsError};
use crate::store::Tuning;

#[derive(Clone, Default)]
pub struct Config {
    pub settings: Settings,
    /// There are none until places are set.
    pub rules: Option<Arc<Rules>>,
    places_hash: u128,
}

impl Config {
    /// Reads the settings file, if there is one. Places that `earlier` has already parsed are not parsed again.
    pub fn read(path: Option<&Path>, earlier: &Config) -> Result<Config, SettingsError> {
        Config::new(path.map(Settings::read).transpose()?.unwrap_or_default(), earlier)
    }

    pub fn new(settings: Settings, earlier: &Config) -> Result<Config, SettingsError> {
        let groundtruth = &settings.groundtruth;
        let Some(path) = &groundtruth.places else { return Ok(Config { settings, ..Config::default() }) };
        let faulty = |cause: String| SettingsError(format!("{}: {cause}", path.display()));
        let mut bytes = vec![];
        File::open(path)
            .and_then(|mut file| file.read_to_end(&mut bytes))
            .map_err(|error| faulty(error.to_string()))?;
        let places_hash = xxh3_128(&bytes);
        let rules = match &earlier.rules {
            Some(rules) if earlier.places_hash == places_hash && earlier.settings.groundtruth == *groundtruth => {
                rules.clone()
            }
            _ => Arc::new(Rules::new(&bytes[..], &groundtruth.countries, groundtruth.tcf_vendor_id).map_err(faulty)?),
        };
        Ok(Config { settings, rules: Some(rules), places_hash })
    }

    pub fn tuning(&self) -> Tuning {
        let memory = self.settings.memory;
        Tuning {
            sort_bytes: u64::from(memory.sort_mib) << 20,
            live_bytes: u64::from(memory.live_mib) << 20,
            ..Tuning::default()
        }
    }
}

//! The TOML settings file, validated.

mod pattern;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use crate::formats::price::parse_micros;
use crate::model::{ColumnNames, Environment, IdType, Partner, Segment, decoded, owner};
pub use pattern::Pattern;
use pattern::Patterns;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub environment: Environment,
    /// How long a delivery can be withdrawn, corrected or overtaken.
    pub history_days: u16,
    pub accounts: BTreeMap<String, Contracts>,
    pub clients: BTreeMap<String, Client>,
    feeds: BTreeMap<Pattern, FeedOverrides>,
    pub groundtruth: GroundTruth,
    pub privacy: Privacy,
    pub openrtb: OpenRtb,
    pub tls: Option<Tls>,
    pub memory: Memory,
    /// `accounts` and `feeds`, indexed on first use.
    #[serde(skip)]
    contracts: OnceLock<Patterns<String>>,
    #[serde(skip)]
    overrides: OnceLock<Patterns<FeedOverrides>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contracts {
    pub feeds: Vec<Pattern>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    pub token_sha256: Vec<TokenHash>,
    #[serde(default)]
    pub accounts: Vec<String>,
    /// The events feeds that it may write.
    #[serde(default)]
    pub writes: Vec<Pattern>,
    #[serde(default)]
    pub admin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct TokenHash(pub [u8; 32]);

/// What holds for one feed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedSettings {
    pub ttl_days: u16,
    pub full: Full,
    /// How long a day's files must stay unchanged before they are read, where nothing else shows that all have come.
    pub settle: Duration,
    /// How long an events feed may go without a write before that needs attention.
    pub quiet_after: Duration,
    /// What a partner's own names for id types mean.
    pub id_types: Arc<BTreeMap<IdType, IdType>>,
    /// The segments that pause no campaign for having no listeners.
    pub may_be_empty: Arc<BTreeSet<String>>,
    /// What the columns of a team's own files hold.
    pub columns: Arc<ColumnNames>,
    pub pricing: Pricing,
}

/// Gives each of a feed's segments its price.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pricing {
    /// For segments that have none, in millionths of a US dollar for a thousand impressions.
    default_micros: u64,
}

/// What a Triton full file, or a day of a team's own files, does to what came before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Full {
    /// Each listener that it names gets exactly its segments. Other listeners keep theirs.
    OverwriteListeners,
    /// Listeners that the day does not name lose their segments too.
    ReplaceAll,
    /// It takes nothing away. Each segment lasts for `ttl_days` after the last file that gave it to the listener.
    Add,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroundTruth {
    pub places: Option<PathBuf>,
    pub countries: Vec<String>,
    pub tcf_vendor_id: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Privacy {
    pub tcf_vendor_id: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OpenRtb {
    /// The type of the ids from each source, which is in lower case.
    pub eids: BTreeMap<String, IdType>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If set, clients must show a certificate that this authority signed.
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// What all loads together may hold before they spill to disk.
    pub sort_mib: u32,
    /// What all live maps together may hold.
    pub live_mib: u32,
    /// What the writes that are in no table yet may hold, before writers have to wait.
    pub events_mib: u32,
    /// Whether tables are locked in memory, where the system allows it.
    pub lock: bool,
}

/// Wrong settings or usage. The command line exits with 2 for it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub String);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FeedOverrides {
    ttl_days: Option<u16>,
    full: Option<Full>,
    #[serde(deserialize_with = "some_duration")]
    settle: Option<Duration>,
    #[serde(deserialize_with = "some_duration")]
    quiet_after: Option<Duration>,
    id_types: Option<Arc<BTreeMap<IdType, IdType>>>,
    may_be_empty: Option<Arc<BTreeSet<String>>>,
    columns: Option<Arc<ColumnNames>>,
    #[serde(deserialize_with = "some_price")]
    price: Option<Pricing>,
}

impl Pricing {
    /// `record` is what the feed's taxonomy has for the segment.
    pub fn cpm_micros(self, record: Option<&Segment>) -> u64 {
        let priced = record.filter(|record| record.cpm_micros > 0 || record.is_free);
        priced.map_or(self.default_micros, |record| record.cpm_micros)
    }
}

impl FeedSettings {
    /// The type that the ids in a file of this named type are stored under.
    pub fn id_type<'a>(&'a self, named: &'a IdType) -> &'a IdType {
        self.id_types.get(named).unwrap_or(named)
    }
}

impl Settings {
    /// Reads the bytes of the settings file at `path`. Paths in it are relative to it.
    pub fn of_file(file: &[u8], path: &Path) -> Result<Settings, SettingsError> {
        let faulty = |cause: String| SettingsError(format!("{}: {cause}", path.display()));
        let mut bytes = vec![];
        decoded(file).read_to_end(&mut bytes).map_err(|e| faulty(e.to_string()))?;
        let mut settings = Settings::parse(&String::from_utf8_lossy(&bytes)).map_err(|error| faulty(error.0))?;
        let tls = settings
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.certificate, &mut tls.key].into_iter().chain(&mut tls.client_ca));
        for named in tls.chain(&mut settings.groundtruth.places) {
            *named = path.parent().unwrap_or(Path::new("")).join(&named);
        }
        Ok(settings)
    }

    pub fn parse(text: &str) -> Result<Settings, SettingsError> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // The parser's own message quotes the line, which may hold a token that was pasted in place of its hash.
        let mut settings: Settings = toml::from_str(&text).map_err(|error| {
            let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
            let setting = text.lines().nth(line - 1).unwrap_or_default();
            SettingsError(match setting.split_once('=').map(|(key, _)| key.trim()) {
                _ if setting.contains("token_sha256") && error.message().contains('"') => {
                    format!("line {line}: {}", TokenHash::EXPECTED)
                }
                Some("token_sha256") => format!("line {line}: {}", TokenHash::EXPECTED),
                Some(key) => format!("line {line}, {key}: {}", error.message()),
                None => format!("line {line}: {}", error.message()),
            })
        })?;
        settings.validate().map_err(SettingsError)?;
        let Settings { groundtruth, privacy, openrtb, .. } = &mut settings;
        groundtruth.tcf_vendor_id = groundtruth.tcf_vendor_id.or(privacy.tcf_vendor_id);
        openrtb.eids =
            openrtb.eids.iter().map(|(source, id_type)| (source.to_ascii_lowercase(), id_type.clone())).collect();
        Ok(settings)
    }

    /// Each setting comes from the longest matching pattern that sets it.
    pub fn feed(&self, feed: &str) -> FeedSettings {
        let overrides = self.overrides.get_or_init(|| Patterns::new(self.feeds.clone().into_iter().collect()));
        let mut matching = overrides.matching(feed);
        matching.sort_by_key(|(pattern, _)| (pattern.precedence(), pattern));
        let partner = Partner::of(feed);
        let defaults = FeedSettings {
            ttl_days: 35,
            full: if partner == Some(Partner::Own) { Full::ReplaceAll } else { Full::OverwriteListeners },
            settle: Duration::from_secs(15 * 60),
            quiet_after: Duration::from_secs(6 * 3600),
            id_types: Arc::default(),
            may_be_empty: Arc::default(),
            columns: Arc::default(),
            pricing: Pricing::default(),
        };
        matching.into_iter().fold(defaults, |settings, (_, set)| FeedSettings {
            ttl_days: set.ttl_days.unwrap_or(settings.ttl_days),
            full: set.full.unwrap_or(settings.full),
            settle: set.settle.unwrap_or(settings.settle),
            quiet_after: set.quiet_after.unwrap_or(settings.quiet_after),
            id_types: set.id_types.clone().unwrap_or(settings.id_types),
            may_be_empty: set.may_be_empty.clone().unwrap_or(settings.may_be_empty),
            columns: set.columns.clone().unwrap_or(settings.columns),
            // Triton serves only listed segments, and each of those has a price.
            pricing: set.price.filter(|_| partner != Some(Partner::Triton)).unwrap_or(settings.pricing),
        })
    }

    /// Each name that any feed's `id_types` has, with what it means there.
    pub fn id_type_meanings(&self) -> BTreeSet<(&IdType, &IdType)> {
        self.feeds.values().filter_map(|set| set.id_types.as_deref()).flatten().collect()
    }

    /// A listed account sees exactly its contracts; any other, the feeds that it owns.
    pub fn sees(&self, account: &str, feed: &str) -> bool {
        match self.accounts.get(account) {
            Some(contracts) => contracts.feeds.iter().any(|pattern| pattern.matches(feed)),
            None => owner(feed) == account,
        }
    }

    /// Every account that sees a feed.
    pub fn viewers<'a>(&'a self, feed: &'a str) -> BTreeSet<&'a str> {
        let contracts = self.contracts.get_or_init(|| {
            let by_account = self.accounts.iter().map(|(name, contracts)| (name, &contracts.feeds));
            let pairs =
                by_account.flat_map(|(name, feeds)| feeds.iter().map(|pattern| (pattern.clone(), name.clone())));
            Patterns::new(pairs.collect())
        });
        let unlisted_owner = Some(owner(feed)).filter(|name| !self.accounts.contains_key(*name));
        contracts.matching(feed).into_iter().map(|(_, account)| account.as_str()).chain(unlisted_owner).collect()
    }

    fn validate(&self) -> Result<(), String> {
        if self.history_days == 0 {
            return Err("history_days must be at least 1, or a wrong clock could erase data for good".into());
        }
        if self.privacy.tcf_vendor_id == Some(0) {
            return Err("privacy.tcf_vendor_id is 0, but vendor ids start at 1".into());
        }
        if self.memory.sort_mib == 0 || self.memory.events_mib == 0 {
            return Err("memory.sort_mib and memory.events_mib must be at least 1".into());
        }
        if let Some((built_in, _)) = self.id_type_meanings().iter().find(|(name, _)| !matches!(name, IdType::Other(_)))
        {
            return Err(format!("id_types is for a partner's own names, and {built_in} already has a meaning"));
        }
        self.feeds.values().flat_map(|set| &set.columns).try_for_each(|columns| columns.validate())?;
        let mut holders = BTreeMap::new();
        for (name, client) in &self.clients {
            if !client.admin && client.accounts.is_empty() && client.writes.is_empty() {
                return Err(format!(
                    "the client {name:?} may ask for nothing: give it accounts, writes, or admin = true"
                ));
            }
            if !client.writes.iter().all(Pattern::may_be_events) {
                return Err(format!("the client {name:?} can write only feeds that are named events/NAME"));
            }
            for hash in &client.token_sha256 {
                let earlier = holders.insert(hash, name);
                if let Some(other) = earlier
                    && other != name
                {
                    return Err(format!("the clients {other:?} and {name:?} share a token: make each its own"));
                }
            }
        }
        Ok(())
    }
}

/// Reads a length of time such as `90s`, `15m` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let signed = text.parse::<jiff::SignedDuration>().ok();
    signed.and_then(|signed| signed.try_into().ok()).ok_or(format!("{text:?} is not a time such as 30s, 15m or 2h"))
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            environment: Environment::Prod,
            history_days: 7,
            accounts: BTreeMap::new(),
            clients: BTreeMap::new(),
            feeds: BTreeMap::new(),
            groundtruth: GroundTruth::default(),
            privacy: Privacy::default(),
            openrtb: OpenRtb::default(),
            tls: None,
            memory: Memory::default(),
            contracts: OnceLock::new(),
            overrides: OnceLock::new(),
        }
    }
}

impl Default for GroundTruth {
    fn default() -> GroundTruth {
        GroundTruth { places: None, countries: vec!["US".into(), "CA".into()], tcf_vendor_id: None }
    }
}

impl Default for Memory {
    fn default() -> Memory {
        Memory { sort_mib: 512, live_mib: 512, events_mib: 256, lock: true }
    }
}

impl TokenHash {
    const EXPECTED: &str = "token_sha256 takes a list of hashes of 64 hex digits, as `segmentd token` prints them";
}

impl TryFrom<String> for TokenHash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<TokenHash, Self::Error> {
        hex::FromHex::from_hex(text.trim()).map(TokenHash).map_err(|_| TokenHash::EXPECTED)
    }
}

fn some_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map(Some).map_err(de::Error::custom)
}

fn some_price<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Pricing>, D::Error> {
    let micros = parse_micros(&f64::deserialize(deserializer)?.to_string());
    micros.map(|default_micros| Some(Pricing { default_micros })).map_err(|wrong| de::Error::custom(wrong.cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_pattern_wins() {
        let text = "[feeds.'triton/*/*']\nttl_days = 10\nsettle = '1s'\n[feeds.'triton/Acme/*']\nttl_days = 20";
        let settings = Settings::parse(text).unwrap();
        let acme = settings.feed("triton/Acme/1");
        assert_eq!((acme.ttl_days, acme.settle), (20, Duration::from_secs(1)));
        assert_eq!((settings.feed("triton/Other/1").ttl_days, settings.feed("liveramp/shoes").ttl_days), (10, 35));
    }

    #[test]
    fn a_listed_account_sees_exactly_its_contracts() {
        let settings = Settings::parse("[accounts.1]\nfeeds = ['liveramp/shoes']").unwrap();
        assert!(settings.sees("1", "liveramp/shoes") && !settings.sees("1", "triton/Acme/1"));
        assert!(settings.sees("2", "triton/Acme/2") && !settings.sees("2", "liveramp/shoes"));
    }

    #[test]
    fn pings_are_checked_for_the_same_vendor_as_requests_unless_another_is_set() {
        let of_pings =
            |more| Settings::parse(&format!("privacy.tcf_vendor_id = 7\n{more}")).unwrap().groundtruth.tcf_vendor_id;
        assert_eq!(["", "groundtruth.tcf_vendor_id = 8"].map(of_pings), [Some(7), Some(8)]);
    }

    #[test]
    fn errors_name_the_line_and_never_repeat_a_token() {
        let error = |text| Settings::parse(text).unwrap_err().0;
        assert!(error("\nhistory_day = 3").starts_with("line 2, history_day: unknown field"));
        for text in [
            "[clients.a]\ntoken_sha256 = ['sekrit']",
            "[clients.a]\ntoken_sha256 = 'sekrit'",
            "\nclients.a.token_sha256 = 'sekrit'",
            "[clients]\na = { token_sha256 = 'sekrit', admin = true }",
        ] {
            assert_eq!(error(text), format!("line 2: {}", TokenHash::EXPECTED));
        }
    }
}

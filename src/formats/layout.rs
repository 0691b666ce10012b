//! What a path in an inbox means. Paths are matched from the root, so a partner who may write under one prefix cannot
//! reach another's feed.

use super::own::Format;
use crate::model::{Day, Environment, IdType, Order};

const TRITON_TAXONOMY: &str = "ENVIRONMENT/PROVIDER/PUBLISHER/taxonomy/YYYYMMDD/YYYYMMDD.VOLUME.taxonomy.tsv.gz";
const TRITON_LISTENERS: &str =
    "ENVIRONMENT/PROVIDER/PUBLISHER/segments/YYYYMMDD/{full|inc}.YYYYMMDD.VOLUME.{cookie|gaid|idfa|ip}.tsv.gz";
const LIVERAMP_TAXONOMY: &str =
    "liveramp/onboarding/ADVERTISER/lr_onboarding_taxonomy_YYYYMMDD_HHMMSS_DISTRIBUTION.csv";
const LIVERAMP_LISTENERS: &str =
    "liveramp/onboarding/ADVERTISER/lr_TYPE_segments_YYYYMMDD_HHMMSS_DISTRIBUTION_partN.gz";
const GROUNDTRUTH: &str = "PARTNER/YYYY/MM/DD/ with .csv, .gz or .zip parts and _SUCCESS";
const OWN: &str = "own/NAME/YYYYMMDD/ with .csv, .tsv, .jsonl or .parquet files, or own/NAME/taxonomy.csv";
const OWN_TAXONOMY: &str = "taxonomy.csv";
/// The feed of a team's own file that lies outside any inbox.
pub const LOOSE_OWN_FEED: &str = "own/NAME";

/// What a path in an inbox turns out to be.
#[derive(Debug, PartialEq, Eq)]
pub enum Layout {
    Delivery(Named),
    /// Clutter, or a file of the environment that this server does not load.
    PassedOver,
    /// A path that cannot be a delivery's, with the reason.
    Unrecognized(String),
}

/// The delivery that a file is, or is part of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Named {
    pub feed: String,
    pub content: Content,
    pub order: Order,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    TritonTaxonomy,
    LiveRampTaxonomy,
    Listeners(Rows, IdType),
    Pings,
    /// A day of a team's own files.
    Own,
    OwnTaxonomy,
}

impl Content {
    /// The id type that a listener file is named for.
    pub fn id_type(&self) -> Option<&IdType> {
        if let Self::Listeners(_, id_type) = self { Some(id_type) } else { None }
    }

    /// Whether it is not a taxonomy.
    pub fn has_listeners(&self) -> bool {
        matches!(self, Content::Listeners(..)) || self.is_folder()
    }

    /// Whether it is a day's folder, which may have several files and several id types.
    pub fn is_folder(&self) -> bool {
        matches!(self, Content::Pings | Content::Own)
    }
}

/// The kinds of listener file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    Full,
    Incremental,
    LiveRamp,
}

/// What a Triton or LiveRamp file's own name says.
#[derive(Debug)]
pub struct FileName {
    pub content: Content,
    pub day: Day,
    pub volume: u64,
}

pub fn recognize(path: &str, environment: Environment) -> Layout {
    let parts: Vec<&str> = path.split('/').collect();
    let trees = [Environment::Prod, Environment::Preprod];
    let tree = trees.into_iter().find(|tree| is(parts[0], tree.name()));
    if is_clutter(path) || (parts.len() > 1 && tree.is_some_and(|tree| tree != environment)) {
        return Layout::PassedOver;
    }
    let named = match tree {
        Some(_) => triton(&parts, path),
        None if is(parts[0], "liveramp") => liveramp(&parts, path),
        // Export jobs leave notes of their own beside their files, such as _committed_123 and _metadata.
        None if is(parts[0], "own") && parts.iter().skip(3).any(|part| part.starts_with('_')) && !is_success(path) => {
            return Layout::PassedOver;
        }
        None => own(&parts, path).or_else(|| groundtruth(&parts)),
    };
    match named {
        Some(named) if named.feed.contains(|c: char| c == ':' || c.is_control()) => {
            Layout::Unrecognized("a feed's folder name cannot hold a colon or a control character; rename it".into())
        }
        Some(named) if !parts.contains(&"") => Layout::Delivery(named),
        _ => {
            let closest = closest(path).replace("ENVIRONMENT", environment.name());
            Layout::Unrecognized(format!(
                "the path fits no partner's layout; from the inbox's root, the closest is {closest}. If the \
                 inbox lies inside that layout, say where, as in --inbox 'LOCATION?at=prod/Acme'"
            ))
        }
    }
}

/// What a delivery's path names. A day's path may be that of a folder.
pub fn named(path: &str, environment: Environment) -> Option<Named> {
    [path.to_owned(), format!("{path}/_SUCCESS")].iter().find_map(|file| match recognize(file, environment) {
        Layout::Delivery(named) => Some(named),
        _ => None,
    })
}

/// Whether a folder of the layout, such as `prod/Acme/`, can have deliveries of a feed. An empty one is the root.
pub fn may_have(folder: &str, feed: &str, environment: Environment) -> bool {
    let of_feed = match feed.split('/').collect::<Vec<_>>()[..] {
        ["triton", provider, publisher] => vec![environment.name(), provider, publisher],
        ["liveramp", advertiser] => vec!["liveramp", "onboarding", advertiser],
        ["groundtruth", partner] => vec![partner],
        ref own => own.to_vec(),
    };
    folder.split_terminator('/').zip(of_feed).all(|(part, wanted)| is(part, wanted))
}

/// What a file outside any inbox is, by its name alone. Its feed is the partner's name. The name of a GroundTruth part
/// or of a team's own file gives no day, so it is taken for `today`'s. A CSV file may be either, and `has_pings` says.
pub fn recognize_alone(path: &str, today: Day, has_pings: impl FnOnce() -> bool) -> Option<Named> {
    let (folder, name) = path.rsplit_once('/').unwrap_or((".", path));
    if let Some(known) = FileName::parse(name) {
        let is_triton = FileName::triton(&name.to_ascii_lowercase()).is_some();
        return Some(known.of(if is_triton { "triton" } else { "liveramp" }.into(), path));
    }
    let order = Order { day: today, path: folder.into(), ..Order::default() };
    let lower = name.to_ascii_lowercase();
    let is_misnamed =
        ["full.", "inc.", "lr_"].iter().any(|start| lower.starts_with(start)) || lower.contains("taxonomy");
    let may_be_own = Format::of(name).is_some_and(|format| format != Format::Foreign) && !is_misnamed;
    let (feed, content, order) = match is_of_a_day(name) && closest(name) == GROUNDTRUTH {
        true if !may_be_own || has_pings() => ("groundtruth", Content::Pings, order),
        _ if may_be_own => (LOOSE_OWN_FEED, Content::Own, order),
        _ if lower == OWN_TAXONOMY => {
            (LOOSE_OWN_FEED, Content::OwnTaxonomy, Order { path: path.into(), ..Order::default() })
        }
        _ => return None,
    };
    Some(Named { feed: feed.into(), content, order })
}

/// Whether a path is something that editors, archivers and upload jobs leave behind.
pub fn is_clutter(path: &str) -> bool {
    path.split('/').any(|part| {
        part.starts_with('.') || is(part, "__MACOSX") || is(part, "_temporary") || part.ends_with("$folder$")
    })
}

/// Whether this is the file that ends a day's folder.
pub fn is_success(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| is(name, "_SUCCESS"))
}

impl FileName {
    pub fn parse(name: &str) -> Option<FileName> {
        let name = name.to_ascii_lowercase();
        FileName::triton(&name).or_else(|| FileName::liveramp(&name))
    }

    fn triton(name: &str) -> Option<FileName> {
        let (content, day, volume) = match name.strip_suffix(".tsv.gz")?.split('.').collect::<Vec<_>>()[..] {
            [day, volume, "taxonomy"] => (Content::TritonTaxonomy, day, volume),
            [rows @ ("full" | "inc"), day, volume, id_type] => {
                let id_type = IdType::parse(id_type.as_bytes()).filter(|known| !matches!(known, IdType::Other(_)))?;
                (Content::Listeners(if rows == "full" { Rows::Full } else { Rows::Incremental }, id_type), day, volume)
            }
            _ => return None,
        };
        Some(FileName { content, day: Day::parse_compact(day)?, volume: number(volume)? })
    }

    /// LiveRamp's names have no volume number, so the time of day orders a day's files.
    fn liveramp(name: &str) -> Option<FileName> {
        let (content, rest) = match name.strip_prefix("lr_onboarding_taxonomy_") {
            Some(rest) => (Content::LiveRampTaxonomy, rest.strip_suffix(".csv")?),
            None => {
                let (id_type, rest) = name.strip_prefix("lr_")?.split_once("_segments_")?;
                let (rest, part) = rest.strip_suffix(".gz")?.rsplit_once("_part")?;
                number(part)?;
                (Content::Listeners(Rows::LiveRamp, IdType::parse(id_type.as_bytes())?), rest)
            }
        };
        let [day, time, _distribution] = rest.splitn(3, '_').collect::<Vec<_>>()[..] else { return None };
        Some(FileName { content, day: Day::parse_compact(day)?, volume: number(time)? })
    }

    fn of(self, feed: String, path: &str) -> Named {
        let incremental = matches!(self.content, Content::Listeners(Rows::Incremental, _));
        Named {
            feed,
            content: self.content,
            order: Order { day: self.day, incremental, volume: self.volume, path: path.into() },
        }
    }
}

fn triton(parts: &[&str], path: &str) -> Option<Named> {
    let [_, provider, publisher, folder, day, name] = parts else { return None };
    let name = FileName::triton(&name.to_ascii_lowercase())?;
    Day::parse_compact(day)?;
    let wanted = if name.content == Content::TritonTaxonomy { "taxonomy" } else { "segments" };
    is(folder, wanted).then(|| name.of(format!("triton/{provider}/{publisher}"), path))
}

fn liveramp(parts: &[&str], path: &str) -> Option<Named> {
    let [_, folder, advertiser, name] = parts else { return None };
    let name = FileName::liveramp(&name.to_ascii_lowercase())?;
    is(folder, "onboarding").then(|| name.of(format!("liveramp/{advertiser}"), path))
}

/// Below its day's folder a file may lie in further folders, as Spark's partitions do.
fn own(parts: &[&str], path: &str) -> Option<Named> {
    let (content, order) = match parts {
        [top, ..] if !is(top, "own") => return None,
        // A team's taxonomy has no date, and is edited in place.
        [_, _, name] if is(name, OWN_TAXONOMY) => {
            (Content::OwnTaxonomy, Order { path: path.into(), ..Order::default() })
        }
        [_, _, day, .., name] if (Format::of(name).is_some() && !is(name, OWN_TAXONOMY)) || is_success(name) => {
            let day = day.rsplit('=').next()?;
            let digits =
                if let [_, _, _, _, b'-', _, _, b'-', _, _] = day.as_bytes() { &day.replace('-', "") } else { day };
            (Content::Own, Order { day: Day::parse_compact(digits)?, path: parts[..3].join("/"), ..Order::default() })
        }
        _ => return None,
    };
    Some(Named { feed: format!("own/{}", parts[1]), content, order })
}

fn groundtruth(parts: &[&str]) -> Option<Named> {
    let [partner, year, month, day, name] = parts else { return None };
    if !is_of_a_day(name) || (year.len(), month.len()) != (4, 2) {
        return None;
    }
    let order = Order {
        day: Day::parse_compact(&[*year, month, day].concat())?,
        path: parts[..4].join("/"),
        ..Order::default()
    };
    Some(Named { feed: format!("groundtruth/{partner}"), content: Content::Pings, order })
}

/// Whether a file of this name belongs in a day's folder of GroundTruth's, as a part or as its `_SUCCESS`.
fn is_of_a_day(name: &str) -> bool {
    let is_part = |(_, ending)| ["csv", "gz", "zip"].iter().any(|known| is(ending, known));
    name.rsplit_once('.').is_some_and(is_part) || is_success(name)
}

/// The layout that a path was most likely meant to have, in the words that a message shows.
fn closest(path: &str) -> &'static str {
    let path = path.to_ascii_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| path.contains(word));
    let name = path.rsplit('/').next().unwrap_or_default();
    let liveramp = has(&["liveramp", "onboarding"]) || name.starts_with("lr_");
    let taxonomy = name.contains("taxonomy") || (has(&["taxonomy"]) && !has(&["full.", "inc."]));
    match (liveramp, taxonomy) {
        _ if path.starts_with("own/") || has(&[".parquet", ".jsonl"]) => OWN,
        (true, true) => LIVERAMP_TAXONOMY,
        (true, false) => LIVERAMP_LISTENERS,
        (false, true) => TRITON_TAXONOMY,
        (false, false) if has(&["prod/", "segments", ".tsv", "full.", "inc."]) => TRITON_LISTENERS,
        (false, false) => GROUNDTRUTH,
    }
}

fn number(text: &str) -> Option<u64> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn is(text: &str, word: &str) -> bool {
    text.eq_ignore_ascii_case(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(path: &str) -> Named {
        match recognize(path, Environment::Prod) {
            Layout::Delivery(named) => named,
            other => panic!("{path}: {other:?}"),
        }
    }

    #[test]
    fn each_partner_has_its_feed() {
        let full = named("PROD/Acme/12345/Segments/20270101/FULL.20270102.010.GAID.TSV.GZ");
        assert_eq!((&*full.feed, &full.content), ("triton/Acme/12345", &Content::Listeners(Rows::Full, IdType::Gaid)));
        assert_eq!((full.order.day.compact(), full.order.volume), ("20270102".into(), 10));
        let liveramp = named("liveramp/onboarding/shoes/lr_aaid_segments_20180821_150815_1468649_part003.gz");
        assert_eq!(
            (&*liveramp.feed, liveramp.content),
            ("liveramp/shoes", Content::Listeners(Rows::LiveRamp, IdType::Gaid))
        );
        let pings = named("maps/2018/04/12/_SUCCESS");
        assert_eq!((&*pings.feed, &*pings.order.path), ("groundtruth/maps", "maps/2018/04/12"));
    }

    #[test]
    fn strangers_are_told_the_closest_layout() {
        let nested = "liveramp/onboarding/shoes/prod/Acme/1/segments/20270102/full.20270102.1.gaid.tsv.gz";
        for (path, hint) in [
            (nested, "liveramp/onboarding/ADVERTISER"),
            ("prod/Acme/1/segments/20270102/full.20270102.1.email.tsv.gz", "prod/PROVIDER/PUBLISHER/segments"),
            ("prod/Acme/1/taxonomy/20270102/taxonomy.tsv", "VOLUME.taxonomy.tsv.gz"),
            ("prod/Ac:me/1/taxonomy/20270102/20270102.1.taxonomy.tsv.gz", "colon"),
            ("maps/2018/4/12/part.csv", "PARTNER/YYYY/MM/DD"),
        ] {
            assert!(
                matches!(recognize(path, Environment::Prod), Layout::Unrecognized(why) if why.contains(hint)),
                "{path}"
            );
        }
    }

    #[test]
    fn clutter_and_the_other_environment_are_passed_over() {
        for path in
            ["preprod/Acme/x", "prod/.DS_Store", "maps/2018/04/12/_temporary/0/p.csv", "prod_$folder$", "__MACOSX/a"]
        {
            assert_eq!(recognize(path, Environment::Prod), Layout::PassedOver, "{path}");
        }
    }
}

//! Picks the ids and the privacy signals out of an OpenRTB 2.5 or 2.6 bid request.
//!
//! Senders on 2.5 put under `ext` what 2.6 has as fields, and some send both. Flags come as numbers, text or booleans.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::cells::BOM;
use super::exported::flag;
use super::json_members::Json;
use super::privacy::gpp::NO_SECTION;
use crate::model::IdType;

const MAX_DEPTH: usize = 64;
/// The EEA with its overseas regions, the UK and Gibraltar, each in three letters and in two.
const UNDER_GDPR: &str = "AUT AT BEL BE BGR BG CYP CY CZE CZ DEU DE DNK DK EST EE ESP ES FIN FI FRA FR GBR GB UK GIB GI GRC GR \
    HRV HR HUN HU IRL IE ISL IS ITA IT LIE LI LTU LT LUX LU LVA LV MLT MT NLD NL NOR NO POL PL PRT PT ROU RO SWE SE SVN SI SVK SK \
    ALA AX GLP GP GUF GF MAF MF MTQ MQ MYT YT REU RE";
/// The type of a device's advertising id, by how its `ifa_type` or else its `os` starts.
const IFA_TYPES: [(&str, &[&str]); 7] = [
    ("gaid", &["aaid", "gaid", "android"]),
    ("idfa", &["idfa", "ios", "ipados", "iphone", "tvos"]),
    ("rida", &["rida", "roku"]),
    ("tifa", &["tifa", "tizen"]),
    ("vida", &["vida", "smartcast", "vizio"]),
    ("lgudid", &["lgudid", "webos"]),
    ("amazon_advertising_id", &["afai", "fire"]),
];
/// One more id than the limit is gathered, so that a bid with too many is refused as any request is, and not cut short.
const MOST_IDS: usize = crate::model::MAX_LISTENER_IDS + 1;
/// Stands for an item of `gpp_sid` that cannot be read or is too large. No GPP section has this id.
const UNKNOWN_SECTION: u32 = 999;

/// The members of a bid that are read. Each pair has a field as 2.6 has it, and as 2.5 has it under `ext`.
#[derive(Debug)]
pub struct Bid<'a> {
    /// `ifa`, `ifa_type`, `os`, `ip` and `ipv6`.
    device_ids: [Json<'a>; 5],
    cookies: [Json<'a>; 2],
    eids: [Json<'a>; 2],
    lmt: Json<'a>,
    atts: Json<'a>,
    country: Json<'a>,
    consent: [Json<'a>; 2],
    /// `coppa`, `gdpr`, `gpc`, `us_privacy`, `gpp` and `gpp_sid`.
    regs: [[Json<'a>; 2]; 6],
}

/// What a bid says of privacy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Privacy<'a> {
    pub lmt: bool,
    pub coppa: bool,
    pub gpc: bool,
    pub gdpr: Option<bool>,
    pub tcf: Cow<'a, str>,
    pub gpp: Cow<'a, str>,
    pub gpp_sid: Vec<u32>,
    pub us_privacy: Cow<'a, str>,
}

impl<'a> Bid<'a> {
    /// Refuses a bid if an object that may hold a privacy signal cannot be read. Whatever else is odd is passed over.
    pub fn read(text: &'a str) -> Result<Bid<'a>, String> {
        let text = text.trim_start_matches(BOM);
        if !text.trim_ascii_start().starts_with('{') {
            return Err("it is not a JSON object".into());
        }
        if is_too_deep(text.as_bytes()) {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        let [device, user, regs, newer] = Json(text).members(["device", "user", "regs", "openrtb"])?;
        if newer != Json::default() {
            return Err("it is of OpenRTB 3, and only 2.5 and 2.6 are read".into());
        }
        let within = |path: &'static str| move |why| format!("in {path}, {why}");
        let [ifa, os, ip, ipv6, lmt, geo, ext] =
            device.members(["ifa", "os", "ip", "ipv6", "lmt", "geo", "ext"]).map_err(within("device"))?;
        let [ifa_type, atts] = ext.members(["ifa_type", "atts"]).map_err(within("device.ext"))?;
        let [country] = geo.members(["country"]).map_err(within("device.geo"))?;
        let [id, buyeruid, consent, eids, ext] =
            user.members(["id", "buyeruid", "consent", "eids", "ext"]).map_err(within("user"))?;
        let [older_consent, older_eids] = ext.members(["consent", "eids"]).map_err(within("user.ext"))?;
        let names = ["coppa", "gdpr", "gpc", "us_privacy", "gpp", "gpp_sid", "ext"];
        let [regs @ .., ext] = regs.members(names).map_err(within("regs"))?;
        let older_regs = ext.members(names).map_err(within("regs.ext"))?;
        Ok(Bid {
            device_ids: [ifa, ifa_type, os, ip, ipv6],
            cookies: [id, buyeruid],
            eids: [eids, older_eids],
            lmt,
            atts,
            country,
            consent: [consent, older_consent],
            regs: std::array::from_fn(|at| [regs[at], older_regs[at]]),
        })
    }

    /// Each of the bid's ids once, after the name of its type. `eid_types` gives the type for each `source` in `eids`,
    /// by the source's name in lower case. Ids from other sources are left out.
    pub fn ids(&self, eid_types: &'a BTreeMap<String, IdType>) -> Result<Vec<(&'a str, Cow<'a, str>)>, String> {
        let mut ids = Vec::with_capacity(8);
        let mut offer = |id_type: &'a str, value: Json<'a>| {
            let id = (id_type, value.text());
            if value.is_text_or_number() && !id.1.is_empty() && ids.len() < MOST_IDS && !ids.contains(&id) {
                ids.push(id);
            }
        };
        let [ifa, named_type, os, ip, ipv6] = self.device_ids;
        let id_type = [named_type, os].into_iter().find_map(|name| ifa_type(&name.text())).unwrap_or("maid");
        offer(id_type, ifa);
        // Partners send a TV's id under its own type, or as a mobile one.
        if !matches!(id_type, "gaid" | "idfa") && IdType::Maid.key(ifa.text().as_bytes()).is_ok() {
            offer("maid", ifa);
        }
        offer("ip", ip);
        offer("ip", ipv6);
        for cookie in self.cookies {
            offer("cookie", cookie);
        }
        if eid_types.is_empty() {
            return Ok(ids);
        }
        // An id that is passed over may be one that has opted out, so an object that cannot be read refuses the bid.
        let mut fault = None;
        for eids in self.eids {
            eids.for_each(|eid| match eid.members(["source", "uids"]) {
                Ok([source, uids]) => {
                    let Some(id_type) = eid_types.get(&source.text().to_ascii_lowercase()) else { return };
                    uids.for_each(|uid| match uid.members(["id"]) {
                        Ok([id]) => offer(id_type.name(), id),
                        Err(why) if uid.is_object() => fault = Some(why),
                        Err(_) => offer(id_type.name(), uid),
                    });
                }
                Err(why) if eid.is_object() => fault = Some(why),
                Err(_) => {}
            });
        }
        fault.map_or(Ok(ids), |why| Err(format!("in eids, {why}")))
    }

    /// The bid's signals as 2.6 has them, and also as 2.5 has them if that differs. A signal that one form lacks is
    /// taken from the other.
    pub fn privacy(&self) -> (Privacy<'a>, Option<Privacy<'a>>) {
        let [coppa, gdpr, gpc, us_privacy, gpp, gpp_sid] = self.regs;
        let any_set = |values: [Json; 2]| values.into_iter().filter_map(is_set).max();
        // Apple's App Tracking Transparency is 1 if it is restricted, and 2 if it is denied. 0 has not been asked, and 3 is allowed.
        let lmt = is_set(self.lmt) == Some(true) || !matches!(&*self.atts.text(), "" | "0" | "3");
        let gdpr = any_set(gdpr).or_else(|| is_under_gdpr(self.country.text().trim()).then_some(true));
        let read = |preferred: usize| {
            let either = |values: [Json<'a>; 2]| match values[preferred].text() {
                found if found.is_empty() => values[1 - preferred].text(),
                found => found,
            };
            Privacy {
                lmt,
                coppa: any_set(coppa) == Some(true),
                gpc: any_set(gpc) == Some(true),
                gdpr,
                tcf: either(self.consent),
                gpp: either(gpp),
                gpp_sid: section_ids(&either(gpp_sid)),
                us_privacy: either(us_privacy),
            }
        };
        let has_older = [self.consent, us_privacy, gpp, gpp_sid].iter().any(|[_, older]| *older != Json::default());
        let first = read(0);
        let second = has_older.then(|| read(1)).filter(|second| *second != first);
        (first, second)
    }
}

/// Reads a flag, or gives `None` if it is not there. One that cannot be read counts as set, since every flag restricts.
fn is_set(value: Json) -> Option<bool> {
    let text = value.text();
    if text.is_empty() { None } else { Some(flag(text.trim().as_bytes()).unwrap_or(true)) }
}

/// Reads `gpp_sid`, which comes as a list of numbers or of texts, or as one text with commas.
fn section_ids(text: &str) -> Vec<u32> {
    let items = text.split(|c: char| "[],\"".contains(c) || c.is_whitespace()).filter(|item| !item.is_empty());
    let id = |item: &str| match item {
        "-1" => NO_SECTION,
        _ => item.parse().map_or(UNKNOWN_SECTION, |id: u32| id.min(UNKNOWN_SECTION)),
    };
    BTreeSet::from_iter(items.map(id)).into_iter().collect()
}

fn ifa_type(name: &str) -> Option<&'static str> {
    let starts_with = |start: &&str| name.get(..start.len()).is_some_and(|found| found.eq_ignore_ascii_case(start));
    IFA_TYPES.iter().find(|(_, starts)| starts.iter().any(starts_with)).map(|(id_type, _)| *id_type)
}

fn is_under_gdpr(country: &str) -> bool {
    !matches!(country, "" | "USA") && UNDER_GDPR.split(' ').any(|code| code.eq_ignore_ascii_case(country))
}

/// Whether JSON nests deeper than `MAX_DEPTH`. serde_json puts no limit on the values that it only steps over.
fn is_too_deep(json: &[u8]) -> bool {
    if memchr::memchr_iter(b'{', json).count() + memchr::memchr_iter(b'[', json).count() <= MAX_DEPTH {
        return false;
    }
    let (mut depth, mut is_in_string, mut bytes) = (0_usize, false, json.iter());
    while depth <= MAX_DEPTH
        && let Some(byte) = bytes.next()
    {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth > MAX_DEPTH
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(json: &str) -> String {
        let types = BTreeMap::from([("liveramp.com".into(), IdType::Other("ramp_id".into()))]);
        let found = Bid::read(json).unwrap().ids(&types).unwrap();
        Vec::from_iter(found.iter().map(|(id_type, value)| format!("{id_type}:{value}"))).join(" ")
    }

    #[test]
    fn what_is_odd_is_passed_over_unless_it_may_hide_a_signal() {
        let eid = r#"{"source": "liveramp.com", "uids": ["a", {"id": "a"}, {"id": {}}, null]}"#;
        for (user, expected) in [
            (r#""id": {}, "buyeruid": false, "eids": {}, "ext": """#.into(), ""),
            (r#""id": "a", "id": "a""#.into(), "cookie:a"),
            (r#""eids": {"source": "liveramp.com", "uids": {"id": "a"}}"#.into(), "ramp_id:a"),
            (format!(r#""eids": [null, 1, {eid}], "ext": {{"eids": [{eid}]}}"#), "ramp_id:a"),
        ] {
            assert_eq!(ids(&format!(r#"{{"device": {{"geo": ""}}, "user": {{{user}}}}}"#)), expected);
        }
        for (bid, why) in [
            (r#"{"regs": {"ext": [{"gdpr": 1}]}}"#, "in regs.ext, it is not a JSON object"),
            (r#"{"user": "secret"}"#, "in user, it is not a JSON object"),
            (r#"{"device": {"lmt": 1, "lmt": 0}}"#, "in device, lmt has two values"),
        ] {
            assert!(Bid::read(bid).unwrap_err().starts_with(why), "{bid}");
        }
    }

    #[test]
    fn an_ifa_is_typed_by_its_os_and_an_eid_by_its_source() {
        let cases = [("Android 15", "gaid:a"), ("iOS", "idfa:a"), ("Roku OS", "rida:a"), ("é", "maid:a")];
        for (os, expected) in cases {
            assert_eq!(ids(&format!(r#"{{"device": {{"ifa": "a", "os": "{os}", "ip": ""}}}}"#)), expected);
        }
        let uuid = "90468516-427e-453b-b8f7-fee93c539f76";
        assert_eq!(
            ids(&format!(r#"{{"device": {{"ifa": "{uuid}", "os": "Roku"}}}}"#)),
            format!("rida:{uuid} maid:{uuid}")
        );
        let eids =
            r#"[{"source": "LiveRamp.com", "uids": [{"id": "x\/y"}]}, {"source": "other", "uids": [{"id": "z"}]}]"#;
        for user in [format!(r#""eids": {eids}, "ext": []"#), format!(r#""ext": {{"id": "no", "eids": {eids}}}"#)] {
            assert_eq!(ids(&format!(r#"{{"user": {{"id": 7, "buyeruid": null, {user}}}}}"#)), "cookie:7 ramp_id:x/y");
        }
    }

    #[test]
    fn only_brackets_outside_strings_count_as_depth() {
        let nested =
            |depth| format!(r#"{{"a": "\"{}", "imp": {}{}}}"#, "[".repeat(99), "[".repeat(depth), "]".repeat(depth));
        assert!(Bid::read(&nested(63)).is_ok());
        assert!(Bid::read(&nested(64)).unwrap_err().contains("nested"));
    }
}

//! Picks the ids and the privacy signals out of an OpenRTB 2.5 or 2.6 bid request.
//!
//! Senders on 2.5 put under `ext` what 2.6 has as fields, and some send both. Flags come as numbers, text or booleans.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::exported::flag;
use super::privacy::gpp;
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
/// In `gpp_sid`, -1 says that no section applies. So does the id of GPP's own header.
const NO_SECTION: u32 = 3;

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub struct Bid<'a> {
    device: Option<Device<'a>>,
    user: Option<User<'a>>,
    regs: Option<Regs<'a>>,
    /// Only OpenRTB 3 has it.
    openrtb: Option<IgnoredAny>,
}

/// What a bid says of privacy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Privacy<'a> {
    pub lmt: bool,
    pub coppa: bool,
    pub gpc: bool,
    pub gdpr: bool,
    pub tcf: Cow<'a, str>,
    pub gpp: Cow<'a, str>,
    pub gpp_sid: Vec<u32>,
    pub us_privacy: Cow<'a, str>,
}

/// Any JSON value. A null is none.
type Value<'a> = Option<&'a RawValue>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Device<'a> {
    ifa: Value<'a>,
    os: Value<'a>,
    ip: Value<'a>,
    ipv6: Value<'a>,
    lmt: Value<'a>,
    geo: Option<Geo<'a>>,
    ext: Option<DeviceExt<'a>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct DeviceExt<'a> {
    ifa_type: Value<'a>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Geo<'a> {
    country: Value<'a>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct User<'a> {
    id: Value<'a>,
    buyeruid: Value<'a>,
    consent: Value<'a>,
    eids: Option<Vec<Eid<'a>>>,
    ext: Option<Box<User<'a>>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Eid<'a> {
    source: Value<'a>,
    uids: Option<Vec<Uid<'a>>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Uid<'a> {
    id: Value<'a>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Regs<'a> {
    coppa: Value<'a>,
    gdpr: Value<'a>,
    gpc: Value<'a>,
    us_privacy: Value<'a>,
    gpp: Value<'a>,
    gpp_sid: Value<'a>,
    ext: Option<Box<Regs<'a>>>,
}

impl<'a> Bid<'a> {
    pub fn read(body: &'a [u8]) -> Result<Bid<'a>, String> {
        let text = str::from_utf8(body).map_err(|_| "it is not UTF-8")?.trim_start_matches('\u{feff}');
        if !text.trim_start().starts_with('{') {
            return Err("it is not a JSON object".into());
        }
        if is_too_deep(body) {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        match serde_json::from_str(text).map_err(|error| error.to_string())? {
            Bid { openrtb: Some(_), .. } => Err("it is of OpenRTB 3, and only 2.5 and 2.6 are read".into()),
            bid => Ok(bid),
        }
    }

    /// Visits each of its ids with the name of its type. `eid_types` is by source, in lower case.
    pub fn for_each_id(&self, eid_types: &BTreeMap<String, IdType>, mut visit: impl FnMut(&str, &str)) {
        let mut offer = |id_type: &str, value| match text(value) {
            value if value.is_empty() => {}
            value => visit(id_type, &value),
        };
        if let Some(Device { ifa, os, ip, ipv6, ext, .. }) = &self.device {
            let ifa_type = ext.iter().map(|ext| ext.ifa_type).chain([*os]).find_map(|name| ifa_type(&text(name)));
            offer(ifa_type.unwrap_or("maid"), *ifa);
            // Partners send a TV's id under its own type, or as a mobile one.
            if ifa_type.is_some_and(|id_type| !matches!(id_type, "gaid" | "idfa")) {
                offer("maid", *ifa);
            }
            offer("ip", *ip);
            offer("ip", *ipv6);
        }
        if let Some(user) = &self.user {
            offer("cookie", user.id);
            offer("cookie", user.buyeruid);
            let eids =
                [Some(user), user.ext.as_deref()].into_iter().flatten().flat_map(|user| user.eids.iter().flatten());
            for eid in eids.filter(|_| !eid_types.is_empty()) {
                if let Some(id_type) = eid_types.get(&text(eid.source).to_ascii_lowercase()) {
                    eid.uids.iter().flatten().for_each(|uid| offer(id_type.name(), uid.id));
                }
            }
        }
    }

    /// Its signals as 2.6 has them, and also as 2.5 has them if that differs. Each is filled in from the other.
    pub fn privacy(&self) -> (Privacy<'a>, Option<Privacy<'a>>) {
        let regs = [self.regs.as_ref(), self.regs.as_ref().and_then(|regs| regs.ext.as_deref())];
        let users = [self.user.as_ref(), self.user.as_ref().and_then(|user| user.ext.as_deref())];
        let of_regs = |field: fn(&Regs<'a>) -> Value<'a>| regs.map(|regs| regs.and_then(field));
        let any_set = |values: [Value; 2]| values.into_iter().filter_map(is_set).max();
        let (gdpr, device) = (any_set(of_regs(|regs| regs.gdpr)), self.device.as_ref());
        let read = |preferred: usize| {
            let either = |values: [Value<'a>; 2]| match text(values[preferred]) {
                found if found.is_empty() => text(values[1 - preferred]),
                found => found,
            };
            let (tcf, gpp) = (either(users.map(|user| user?.consent)), either(of_regs(|regs| regs.gpp)));
            let gpp_sid = section_ids(&either(of_regs(|regs| regs.gpp_sid)));
            let seems_under_gdpr = || {
                let country = text(device.and_then(|device| device.geo.as_ref()?.country));
                let mut has_section = false;
                gpp::for_each_section(gpp.as_bytes(), |id, _| has_section |= id == gpp::TCF_EU && gpp_sid.is_empty());
                !tcf.is_empty() || has_section || is_under_gdpr(country.trim())
            };
            Privacy {
                lmt: is_set(device.and_then(|device| device.lmt)) == Some(true),
                coppa: any_set(of_regs(|regs| regs.coppa)) == Some(true),
                gpc: any_set(of_regs(|regs| regs.gpc)) == Some(true),
                gdpr: gdpr.unwrap_or_else(seems_under_gdpr),
                us_privacy: either(of_regs(|regs| regs.us_privacy)),
                tcf,
                gpp,
                gpp_sid,
            }
        };
        let (first, has_ext) = (read(0), regs[1].is_some() || users[1].is_some());
        let second = has_ext.then(|| read(1)).filter(|second| *second != first);
        (first, second)
    }
}

/// A string's text, or any other value's JSON.
fn text(value: Value<'_>) -> Cow<'_, str> {
    let json = value.map_or("", RawValue::get);
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if inner.contains('\\') => serde_json::from_str(json).map_or(inner.into(), Cow::Owned),
        inner => inner.unwrap_or(json).into(),
    }
}

/// It is `None` if the flag is not there. One that cannot be read counts as set, since every flag restricts.
fn is_set(value: Value) -> Option<bool> {
    Some(text(value)).filter(|text| !text.is_empty()).map(|text| flag(text.trim().as_bytes()).unwrap_or(true))
}

/// They come as a list of numbers or of texts, or as one text with commas. What cannot be read names an unknown section.
fn section_ids(text: &str) -> Vec<u32> {
    let items = text.split(|c: char| "[],\"".contains(c) || c.is_whitespace()).filter(|item| !item.is_empty());
    let mut ids =
        Vec::from_iter(items.map(|item| if item == "-1" { NO_SECTION } else { item.parse().unwrap_or(u32::MAX) }));
    ids.retain(|id| *id != 0);
    ids
}

fn ifa_type(name: &str) -> Option<&'static str> {
    let starts_with = |start: &&str| name.get(..start.len()).is_some_and(|found| found.eq_ignore_ascii_case(start));
    IFA_TYPES.iter().find(|(_, starts)| starts.iter().any(starts_with)).map(|(id_type, _)| *id_type)
}

fn is_under_gdpr(country: &str) -> bool {
    !matches!(country, "" | "USA") && UNDER_GDPR.split(' ').any(|code| code.eq_ignore_ascii_case(country))
}

/// The JSON library steps over what it does not use, however deep that is.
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
        let (mut found, types) = (vec![], BTreeMap::from([("liveramp.com".into(), IdType::Other("ramp_id".into()))]));
        Bid::read(json.as_bytes())
            .unwrap()
            .for_each_id(&types, |id_type, value| found.push(format!("{id_type}:{value}")));
        found.join(" ")
    }

    #[test]
    fn an_ifa_is_typed_by_its_os_and_an_eid_by_its_source() {
        let cases = [("Android 15", "gaid:a"), ("iOS", "idfa:a"), ("Roku OS", "rida:a maid:a"), ("é", "maid:a")];
        for (os, expected) in cases {
            assert_eq!(ids(&format!(r#"{{"device": {{"ifa": "a", "os": "{os}", "ip": ""}}}}"#)), expected);
        }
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
        assert!(Bid::read(nested(63).as_bytes()).is_ok());
        assert!(Bid::read(nested(64).as_bytes()).unwrap_err().contains("nested"));
    }
}

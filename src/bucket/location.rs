//! Reads a location: `DIR` or `s3://BUCKET/PREFIX`, and then any options, as in `?role=ARN&at=prod/Acme`.

/// How to reach one bucket, where that differs from what the environment says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub profile: Option<String>,
    pub role: Option<String>,
    pub external_id: Option<String>,
    pub requester_pays: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Location<'a> {
    /// The location without its options.
    pub place: &'a str,
    /// The folders of the layout above it. It is empty, or ends in `/`.
    pub at: String,
    pub access: Access,
}

const OPTIONS: &str = "at, region, endpoint, profile, role, external_id and requester_pays";

impl Location<'_> {
    pub fn parse(text: &str) -> Result<Location<'_>, String> {
        // A folder's own name may have a question mark, and a folder takes only one option.
        let start = if text.contains("://") { text.find('?') } else { text.rfind("?at=") };
        let (place, options) = text.split_at(start.unwrap_or(text.len()));
        let (mut at, mut access) = (String::new(), Access::default());
        for option in options.trim_start_matches('?').split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let given = Some(value.to_owned());
            match (&*name.replace('-', "_"), value.trim_matches('/')) {
                ("requester_pays", "" | "true" | "false") => access.requester_pays = value != "false",
                ("requester_pays", _) => return Err("requester_pays is true or false".into()),
                ("at" | "region" | "endpoint" | "profile" | "role" | "external_id", "") => {
                    return Err(format!("the option {name} has no value"));
                }
                ("at", folders) => at = format!("{folders}/"),
                ("region", _) => access.region = given,
                ("endpoint", _) => access.endpoint = given,
                ("profile", _) => access.profile = given,
                ("role", _) => access.role = given,
                ("external_id", _) => access.external_id = given,
                _ => return Err(format!("{name} is no option of a location; those are {OPTIONS}")),
            }
        }
        if access.external_id.is_some() && access.role.is_none() {
            return Err("external_id needs a role".into());
        }
        if !place.contains("://") && access != Access::default() {
            return Err("a folder takes no option but at".into());
        }
        Ok(Location { place, at, access })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_follow_a_question_mark() {
        let location = Location::parse("s3://b/x?at=/prod/Acme/&role=arn:aws:iam::1:role/r&requester-pays").unwrap();
        let access = Access { role: Some("arn:aws:iam::1:role/r".into()), requester_pays: true, ..Access::default() };
        assert_eq!(location, Location { place: "s3://b/x", at: "prod/Acme/".into(), access });
        assert_eq!(["what?", "what??at=prod"].map(|text| Location::parse(text).unwrap().place), ["what?"; 2]);
    }

    #[test]
    fn a_wrong_option_is_named() {
        for (text, words) in
            [("s3://b?rol=r", "rol is no option"), ("s3://b?role=", "no value"), ("in?at=a&role=r", "folder")]
        {
            assert!(Location::parse(text).unwrap_err().contains(words), "{text}");
        }
    }
}

//! What a call's path and headers say: who handles it, with which token, format, compression and deadline.

use std::time::Duration;

use http::HeaderMap;

use super::messages::Encoding;
use crate::access::{Need, bearer};
use crate::settings::TokenHash;

pub const MAX_ADMIN_REQUEST_BYTES: usize = 64 << 20;
pub const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Room for a batch of the longest ids.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Health and reflection need no token, so their callers must not be able to make the server hold much.
const MAX_OPEN_REQUEST_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    /// A unary call that is answered in its connection's turn.
    Direct(Method),
    StreamLookup,
    Explain,
    Write,
    /// This and the two below go to tonic's generated services. An audience call checks its account once it has
    /// read it.
    Audience,
    Admin,
    /// Health and reflection, which need no token.
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Lookup,
    IsMember,
    Match,
    BatchLookup,
    GetDictionary,
}

/// Every call that needs a token, the commonest first.
pub const CALLS: [(&str, Handler); 25] = [
    ("LookupService/Lookup", Handler::Direct(Method::Lookup)),
    ("LookupService/IsMember", Handler::Direct(Method::IsMember)),
    ("LookupService/Match", Handler::Direct(Method::Match)),
    ("LookupService/BatchLookup", Handler::Direct(Method::BatchLookup)),
    ("LookupService/StreamLookup", Handler::StreamLookup),
    ("WriteService/Write", Handler::Write),
    ("LookupService/Explain", Handler::Explain),
    ("LookupService/GetDictionary", Handler::Direct(Method::GetDictionary)),
    ("AudienceService/Reach", Handler::Audience),
    ("AudienceService/ListSegments", Handler::Audience),
    ("AdminService/SetCampaigns", Handler::Admin),
    ("AdminService/PutCampaigns", Handler::Admin),
    ("AdminService/DeleteCampaigns", Handler::Admin),
    ("AdminService/ListCampaigns", Handler::Admin),
    ("AdminService/Reload", Handler::Admin),
    ("AdminService/Status", Handler::Admin),
    ("AdminService/Withdraw", Handler::Admin),
    ("AdminService/Release", Handler::Admin),
    ("AdminService/Rebuild", Handler::Admin),
    ("AdminService/DropFeed", Handler::Admin),
    ("AdminService/DropIdType", Handler::Admin),
    ("AdminService/Erase", Handler::Admin),
    ("AdminService/Unerase", Handler::Admin),
    ("AdminService/Audit", Handler::Admin),
    ("AdminService/Export", Handler::Admin),
];

const OPEN_PATHS: [&str; 4] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub token: Option<TokenHash>,
    pub encoding: Encoding,
    pub timeout: Option<Duration>,
    pub content_type: ContentType,
    /// The length of its body, or 0 if it does not say.
    pub body_bytes: usize,
    /// It has an Origin header, so a browser has sent it for a web page.
    pub has_origin: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ContentType {
    #[default]
    None,
    Grpc,
    ConnectStream,
    Proto,
    Json,
    Other,
}

impl Handler {
    /// The handler of a path, with the call's place in [`CALLS`] if it has one.
    #[inline]
    pub fn of(path: &str) -> Option<(Handler, Option<usize>)> {
        let Some(name) = path.strip_prefix("/segmentd.v1.") else {
            return OPEN_PATHS.contains(&path).then_some((Handler::Open, None));
        };
        let place = CALLS.iter().position(|(known, _)| *known == name)?;
        Some((CALLS[place].1, Some(place)))
    }

    /// What is checked before a call's body is read.
    #[inline]
    pub fn need(self) -> Option<Need<'static>> {
        match self {
            Handler::Open => None,
            Handler::Admin => Some(Need::Admin),
            Handler::Write => Some(Need::AnyWrite),
            Handler::Explain => Some(Need::AnyAccount),
            _ => Some(Need::AnyLookup),
        }
    }

    #[inline]
    pub fn max_request_bytes(self) -> usize {
        match self {
            Handler::Open => MAX_OPEN_REQUEST_BYTES,
            Handler::Admin => MAX_ADMIN_REQUEST_BYTES,
            _ => MAX_REQUEST_BYTES,
        }
    }
}

impl Head {
    /// A call has few headers, so one pass over them is quicker than hashing each name.
    #[inline]
    pub fn read(headers: &HeaderMap) -> Head {
        let mut head = Head::default();
        for (name, value) in headers {
            match (name.as_str(), value.as_bytes()) {
                ("authorization", value) => head.token = head.token.or_else(|| bearer(value)),
                ("grpc-timeout", value) => head.timeout = timeout(value),
                ("connect-timeout-ms", value) => head.timeout = number(value).map(Duration::from_millis),
                ("grpc-encoding" | "content-encoding" | "connect-content-encoding", value) => {
                    head.encoding = match value {
                        b"identity" => Encoding::Identity,
                        b"gzip" => Encoding::Gzip,
                        _ => Encoding::Unknown,
                    }
                }
                ("content-type", b"application/grpc") => head.content_type = ContentType::Grpc,
                ("content-type", value) => head.content_type = content_type(value),
                ("content-length", value) => head.body_bytes = number(value).unwrap_or(0) as usize,
                ("origin", _) => head.has_origin = true,
                _ => {}
            }
        }
        head
    }
}

fn content_type(value: &[u8]) -> ContentType {
    let name = value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii();
    let known = [
        ("application/json", ContentType::Json),
        ("application/grpc+proto", ContentType::Grpc),
        ("application/grpc", ContentType::Grpc),
        ("application/proto", ContentType::Proto),
        ("application/connect+proto", ContentType::ConnectStream),
    ];
    known
        .into_iter()
        .find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()))
        .map_or(ContentType::Other, |found| found.1)
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Reads digits and a unit, as in `250m`. Anything else sets no deadline.
fn timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let count = number(digits).filter(|count| *count <= u32::MAX.into())?;
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

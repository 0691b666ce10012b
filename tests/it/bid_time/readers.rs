//! What must hold of any bytes that come as a consent string, a bid or a call in JSON. Both fuzzers use it.

use std::collections::BTreeMap;

use prost::Message;
use segmentd::answer::Signals;
use segmentd::formats::bid::Bid;
use segmentd::formats::privacy::{gpp, tcf};
use segmentd::grpc::json::Call;
use segmentd::grpc::proto::{MatchRequest, WriteRequest};
use segmentd::model::IdType;
use serde::de::IgnoredAny;

const VENDOR: u16 = 7;

pub fn read_as_each(bytes: &[u8]) {
    let text = bytes.trim_ascii();
    let may_target = |signals: Signals| signals.restriction(Some(VENDOR)).is_none();
    if may_target(Signals { gdpr: Some(true), tcf: text, ..Signals::default() }) {
        assert!(tcf::read(text, VENDOR).is_some_and(|consent| consent.is_given && !consent.is_barred));
    }
    if may_target(Signals { gpp: text, ..Signals::default() }) && !text.is_empty() {
        let allows = |id, part| id < gpp::US_PRIVACY || gpp::us_section(id, part) == Some(gpp::OptOuts::default());
        assert!(gpp::for_each_section(text, |id, part| assert!(allows(id, part))).is_some());
    }

    let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let is_json = json.trim_ascii().is_empty() || serde_json::from_slice::<IgnoredAny>(json).is_ok();
    if let Ok(bid) = Bid::read(&String::from_utf8_lossy(bytes)) {
        let eid_types = BTreeMap::from([("liveramp.com".into(), IdType::Cookie)]);
        assert!(bid.ids(&eid_types).iter().flatten().all(|(id_type, value)| !id_type.is_empty() && !value.is_empty()));
        let (first, second) = bid.privacy();
        assert!(second.is_none_or(|second| (second.lmt, second.coppa) == (first.lmt, first.coppa)));
    }
    let turned = |path: &str| {
        let mut protobuf = vec![];
        Call::of(path).unwrap().read_request(bytes, &mut protobuf).ok().map(|()| protobuf)
    };
    if let Some(protobuf) = turned("/segmentd.v1.LookupService/Match") {
        assert!(is_json && MatchRequest::decode(&protobuf[..]).is_ok());
    }
    assert!(turned("/segmentd.v1.WriteService/Write").is_none_or(|bytes| WriteRequest::decode(&bytes[..]).is_ok()));
}

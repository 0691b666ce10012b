//! One table of cases, through gRPC, JSON and OpenRTB.

use segmentd::grpc::proto::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::strings::*;
use super::*;
use crate::asking::{gaid, joined};

/// What each door must say of Ann when nothing restricts her: segments, campaigns with their fees, and the restriction.
const TARGETED: &str = "1 | in-1 1100000, not-2 1200000, anyone 1200000 | ";
const ANONYMOUS: &str = " | anyone 0 | ";

fn serve(settings: &str) -> (Site, Server) {
    let (site, hash) = (ann_and_bob(), |token| hex::encode(Sha256::digest(token)));
    let (admin, own) = (hash("admin"), hash("own"));
    let clients = format!(
        "admin = {{ token_sha256 = ['{admin}'], admin = true }}\nown = {{ token_sha256 = ['{own}'], accounts = ['12345'] }}"
    );
    site.settings(&format!("{settings}\n[clients]\n{clients}"));
    let mut server = site.serve();
    server.token = "admin".into();
    let campaigns = json!([
        {"id": "in-1", "target": format!("{FEED}:1"), "match_anonymous": true},
        {"id": "not-2", "target": format!("NOT {FEED}:2")},
        {"id": "anyone", "target": format!("NOT {FEED}:2"), "match_anonymous": true},
    ]);
    post(&server, "/segmentd.v1.AdminService/SetCampaigns", json!({"account": ACCOUNT, "campaigns": campaigns}))
        .assert(200, "3");
    (site, server)
}

/// Asks through each door, and returns what they all say, or the refusal that they all give.
#[track_caller]
fn ask(server: &Server, account: &str, ifa: &str, privacy: &Privacy) -> String {
    let Privacy { lmt, coppa, gpc, gdpr, tcf, gpp, gpp_sid, us_privacy } = privacy;
    let (client, ids) = (server.client(), Vec::from_iter((!ifa.is_empty()).then(|| gaid(ifa))));
    let request = MatchRequest {
        account: account.into(),
        ids: ids.clone(),
        privacy: Some(privacy.clone()),
        include_segments: true,
    };
    let by_grpc = client.wait(client.lookups().r#match(client.request(request))).map(|answer| {
        let fees = Vec::from_iter(answer.campaigns.iter().map(|one| format!("{} {}", one.campaign_id, one.cpm_micros)));
        format!("{} | {} | {}", joined(&answer.feeds), fees.join(", "), answer.restricted)
    });
    let by_grpc = by_grpc.unwrap_or_else(|refusal| refusal.to_string().replace(" (here, set SEGMENTD_TOKEN)", ""));

    let signals = json!({"lmt": lmt, "coppa": coppa, "gpc": gpc, "gdpr": gdpr, "tcf": tcf, "gpp": gpp, "gppSid": gpp_sid, "usPrivacy": us_privacy});
    let request = json!({"account": account, "ids": ids, "privacy": signals, "includeSegments": true});
    let answer = post(server, "/segmentd.v1.LookupService/Match", request);
    assert_eq!(said(&answer, "/feeds/0/segmentIds/0", ["campaignId", "cpmMicros"]), by_grpc, "JSON");

    let gpp_sid = Vec::from_iter(gpp_sid.iter().map(|id| id.cast_signed()));
    let device = json!({"ifa": ifa, "os": "Android", "lmt": u8::from(*lmt)});
    let regs = json!({"gpc": u8::from(*gpc).to_string(), "gdpr": gdpr.map(u8::from), "gpp": gpp, "gpp_sid": gpp_sid, "us_privacy": us_privacy});
    let mut newer = json!({"device": device, "user": {"consent": tcf}, "regs": regs});
    newer["regs"]["coppa"] = u8::from(*coppa).into();
    let older = json!({"device": device, "user": {"ext": {"consent": tcf}}, "regs": {"coppa": coppa, "ext": regs}});
    for bid in [newer, older] {
        let answer = post(server, &format!("/openrtb/{account}"), &bid);
        assert_eq!(said(&answer, "/user/data/0/segment/0/id", ["campaign_id", "cpm_micros"]), by_grpc, "{bid}");
    }
    by_grpc
}

fn said(Answered { status, body, .. }: &Answered, segment: &str, [id, fee]: [&str; 2]) -> String {
    let text = |value: &Value| {
        value.as_str().map_or(value.as_u64().map_or(String::new(), |number| number.to_string()), str::to_owned)
    };
    if *status != 200 {
        return format!("{}: {}", text(&body["code"]).to_uppercase(), text(&body["message"]));
    }
    let fee = |one: &Value| format!("{} {}", text(&one[id]), text(one.get(fee).unwrap_or(&json!(0))));
    let fees = Vec::from_iter(body["campaigns"].as_array().into_iter().flatten().map(fee));
    format!(
        "{} | {} | {}",
        body.pointer(segment).map(text).unwrap_or_default(),
        fees.join(", "),
        text(&body["restricted"])
    )
}

/// Each set of signals, with the restriction that it gives.
fn cases() -> Vec<(Privacy, &'static str)> {
    let us = |text: &str| Privacy { us_privacy: text.into(), ..Privacy::default() };
    let gpp = |text: &str, ids: &[u32]| Privacy { gpp: text.into(), gpp_sid: ids.into(), ..Privacy::default() };
    let eu = |text: &str| Privacy { gdpr: Some(true), tcf: text.into(), ..Privacy::default() };
    let [eu_allows, eu_refuses] = [TC_FOR_VENDOR, TC_FOR_ANOTHER].map(|text| format!("DBABMA~{text}"));
    vec![
        (Privacy::default(), ""),
        (Privacy { lmt: true, ..Privacy::default() }, "lmt"),
        (Privacy { coppa: true, ..us("1YNN") }, "coppa"),
        (Privacy { gpc: true, ..Privacy::default() }, "gpc"),
        (us("1YNN"), ""),
        (us("1---"), ""),
        (us("1YYN"), "us_privacy"),
        (us("${US_PRIVACY}"), "unreadable_us_privacy"),
        (gpp(GPP_ALLOWS, &[7]), ""),
        (gpp(GPP_BARS_SHARING, &[7]), "gpp"),
        (gpp(GPP_BARS_SHARING, &[]), "gpp"),
        (gpp(GPP_WITH_GPC, &[7]), "gpc"),
        (gpp(GPP_OF_TWO_STATES, &[9]), ""),
        (gpp(GPP_OF_TWO_STATES, &[8]), "gpp"),
        (gpp(GPP_OF_TWO_STATES, &[]), "gpp"),
        (gpp(GPP_OF_TWO_STATES, &[10]), "unreadable_gpp"),
        (gpp(&GPP_ALLOWS[..12], &[7]), "unreadable_gpp"),
        (gpp("", &[7]), "unreadable_gpp"),
        (gpp("DBABTA~1YYN", &[6]), "gpp"),
        (gpp(&eu_allows, &[2]), ""),
        (gpp(&eu_refuses, &[2]), "tcf"),
        (Privacy { gdpr: Some(true), ..gpp(&eu_allows, &[]) }, ""),
        (Privacy { gpp: eu_refuses, ..eu(TC_FOR_VENDOR) }, "tcf"),
        (eu(TC_FOR_VENDOR), ""),
        (eu(TC_FOR_MANY), ""),
        (eu(TC_FOR_ANOTHER), "tcf"),
        (Privacy { gdpr: Some(false), ..eu(TC_FOR_ANOTHER) }, ""),
        (Privacy { gdpr: None, ..eu(TC_FOR_ANOTHER) }, "tcf"),
        (gpp(&format!("DBABMA~{TC_FOR_ANOTHER}"), &[]), "tcf"),
        (gpp("CONSENT_STRING", &[]), "unreadable_gpp"),
        (gpp(GPP_BARS_SHARING, &[4]), "gpp"),
        (gpp(GPP_BARS_SHARING, &[u32::MAX]), ""),
        (eu(""), "tcf_missing"),
        (eu(&TC_FOR_VENDOR[..30]), "unreadable_tcf"),
    ]
}

#[test]
fn every_door_gives_the_same_answers_and_counts_restrictions_by_cause() {
    let (_site, server) = serve(&format!("privacy.tcf_vendor_id = {VENDOR}"));
    for (privacy, cause) in cases() {
        let expected = if cause.is_empty() { TARGETED.into() } else { format!("{ANONYMOUS}{cause}") };
        assert_eq!(ask(&server, ACCOUNT, ANN, &privacy), expected, "{privacy:?}");
    }
    let plainly = |ifa: &str| ask(&server, ACCOUNT, ifa, &Privacy::default());
    assert_eq!(plainly(BOB), "2 |  | ");
    assert_eq!(plainly(&uuid(1)), " | not-2 1200000, anyone 1200000 | ");
    assert_eq!(["", "00000000-0000-0000-0000-000000000000", "nonsense"].map(plainly), [ANONYMOUS; 3]);
    server.client().erase(vec![gaid(CAT)]).unwrap();
    for unfilled in ["${USER_ID}", "{{uid}}", "[IFA]", "%%USER.ID%%"] {
        assert_eq!(server.client().lookup(ACCOUNT, &[format!("cookie:{unfilled}")]).unwrap().ignored_ids, 1);
    }
    assert_eq!(plainly(CAT), format!("{ANONYMOUS}erased"));

    let metrics = server.get("/metrics", &[]).1;
    for line in [r#"{cause="lmt"} 4"#, r#"{cause="gpc"} 8"#, r#"{cause="erased"} 4"#, r#"{cause="no_tcf_vendor_id"} 0"#]
    {
        assert!(metrics.contains(&format!("segmentd_restrictions_total{line}\n")), "{line} in {metrics}");
    }
    let counts_bids = |line: &str| {
        line.contains("OpenRTB") && line.contains("OK") && line.ends_with(&format!(" {}", 2 * (cases().len() + 6)))
    };
    assert!(metrics.lines().any(counts_bids), "{metrics}");
}

#[test]
fn every_door_gives_the_same_refusals() {
    let (_site, mut server) = serve("");
    let consent = Privacy { gdpr: Some(true), tcf: TC_FOR_VENDOR.into(), ..Privacy::default() };
    assert_eq!(ask(&server, ACCOUNT, ANN, &consent), format!("{ANONYMOUS}no_tcf_vendor_id"));
    for (token, account, code, status) in [
        ("admin", "9", "NOT_FOUND", 404),
        ("own", "9", "PERMISSION_DENIED", 403),
        ("wrong", ACCOUNT, "UNAUTHENTICATED", 401),
        ("", ACCOUNT, "UNAUTHENTICATED", 401),
    ] {
        server.token = token.into();
        assert!(ask(&server, account, ANN, &Privacy::default()).starts_with(code));
        assert_eq!(post(&server, &format!("/openrtb/{account}"), "{}").status, status);
    }
}

#[test]
fn lookups_streams_memberships_and_commands_heed_the_signals_too() {
    let (_site, server) = serve(&format!("privacy.tcf_vendor_id = {VENDOR}"));
    let (client, (signals, causes)): (_, (Vec<_>, Vec<_>)) = (server.client(), cases().into_iter().unzip());
    let (account, ids) = (ACCOUNT.to_owned(), vec![gaid(ANN)]);
    let name =
        client.wait(client.lookups().get_dictionary(client.request(GetDictionaryRequest { account: account.clone() })));
    let lookup =
        |privacy: &Privacy| LookupRequest { privacy: Some(privacy.clone()), ..crate::asking::question(ACCOUNT, &ids) };
    let numbered = |privacy| LookupRequest { dictionary: name.as_ref().unwrap().name.clone(), ..lookup(privacy) };
    let requests = tokio_stream::iter(Vec::from_iter(signals.iter().map(numbered)));
    let mut stream = client.wait(client.lookups().stream_lookup(client.request(requests))).unwrap();
    for (privacy, cause) in signals.iter().zip(causes) {
        let unary = client.wait(client.lookups().lookup(client.request(lookup(privacy)))).unwrap();
        let streamed = client.block_on(stream.message()).unwrap().unwrap();
        let (account, ids, segments) = (account.clone(), ids.clone(), vec![format!("{FEED}:1")]);
        let request = IsMemberRequest { account, ids, segments, privacy: Some(privacy.clone()) };
        let member = client.wait(client.lookups().is_member(client.request(request))).unwrap();
        assert_eq!([unary.restricted, streamed.restricted, member.restricted], [cause; 3]);
        assert_eq!([!unary.feeds.is_empty(), !streamed.numbers.is_empty(), member.members[0]], [cause.is_empty(); 3]);
    }
    let command = |args: &[&str]| server.run(&[args, &["--account", ACCOUNT, &ids[0]]].concat());
    command(&["lookup", "--us-privacy", "1YYN"]).assert(0, "No segments").assert(0, "not to be targeted: us_privacy");
    command(&["match", "--gpp", GPP_OF_TWO_STATES, "--gpp-sid", "9", "--include-segments"]).assert(0, "12345: 1");
}

#[test]
fn a_bid_gives_all_of_its_ids_and_gets_fees_by_feed() {
    let site = ann_and_bob();
    site.settings(&format!(
        "{}[feeds.'liveramp/*']\nprice = 0.5\n[openrtb]\neids = {{ 'LiveRamp.com' = 'ramp_id' }}",
        crate::asking::BOTH_FEEDS
    ));
    site.deliver(&triton("full.20270101.001.ip"), "203.0.113.9\t3");
    site.deliver(&triton("full.20270101.001.cookie"), "c7d1f0a49be24c3f8a6e\t4");
    site.deliver(&crate::asking::shoes("ramp_id", 1), "XY1005wXyWPB1SgpMUKIpzA0I3UaLEz\tboots");
    let server = site.serve();
    let campaign = json!({"id": "c\"1", "target": format!("{FEED}:1 AND {FEED}:4 AND liveramp/shoes:boots")});
    post(&server, "/segmentd.v1.AdminService/PutCampaigns", json!({"account": ACCOUNT, "campaigns": [campaign]}))
        .assert(200, "1");

    let mut answer = post(&server, BID, include_str!("bid.json")).body;
    answer["user"]["data"][1]["segment"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    let data = json!([
        {"id": "liveramp/shoes", "segment": [{"id": "boots"}]},
        {"id": FEED, "segment": [{"id": "1"}, {"id": "3"}, {"id": "4"}]},
    ]);
    assert_eq!(answer["user"]["data"], data);
    let found = &answer["campaigns"][0];
    assert_eq!((&found["campaign_id"], &found["cpm_micros"]), (&json!("c\"1"), &json!(1_900_000)));
    assert_eq!(
        found["fees"],
        json!([{"feed": FEED, "cpm_micros": 1_400_000}, {"feed": "liveramp/shoes", "cpm_micros": 500_000}])
    );

    let twice = r#"{"user": {"eids": [{"source": "liveramp.com", "uids": [{"id": "a", "id": "b"}]}]}}"#;
    post(&server, BID, twice).assert(400, "in eids, id has two values");
    for (bid, cause) in [
        (json!({"device": {"geo": {"country": "DEU"}}}), "tcf_missing"),
        (json!({"device": {"geo": {"country": "DEU"}}, "regs": {"gdpr": 0}}), ""),
        (json!({"user": {"consent": TC_FOR_VENDOR}}), "no_tcf_vendor_id"),
        (json!({"regs": {"us_privacy": "1YNN", "ext": {"us_privacy": "1YYN"}}}), "us_privacy"),
        (json!({"regs": {"gpp": GPP_BARS_SHARING, "gpp_sid": [-1]}}), ""),
        (json!({"regs": {"gpp": GPP_OF_TWO_STATES, "gpp_sid": "8,9"}}), "gpp"),
        (json!({"device": {"lmt": "maybe"}}), "lmt"),
        (json!({"device": {"lmt": 0, "ext": {"atts": 2.0}}}), "lmt"),
        (json!({"regs": {"gpp": GPP_BARS_SHARING, "gpp_sid": [u32::MAX]}}), "unreadable_gpp"),
    ] {
        assert_eq!(post(&server, BID, &bid).body["restricted"], cause, "{bid}");
    }
}

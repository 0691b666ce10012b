//! Campaigns, reach and the list of segments, through the real binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use fastrand::Rng;
use segmentd::grpc::proto::{MatchRequest, ReachRequest};
use serde_json::{Value, json};

use crate::harness::*;
use naive::Naive;

#[path = "../../src/query/expression/naive.rs"]
mod naive;

const OTHER: &str = "triton/Beta/12345";

/// The path of the same file in [`OTHER`].
fn other(path: &str) -> String {
    path.replace("Acme", "Beta")
}

/// Ann is in 1 and 2 of [`FEED`] and 1 of [`OTHER`], and Bob in 1 of [`FEED`] and 2 of [`OTHER`], which expires first.
fn two_feeds() -> Site {
    let site = Site::new();
    site.deliver(TAXONOMY, "1\tA\t1.00\tActive\n2\t=1+1\t1.25\tActive\n3\tC\t2\tInactive\n4\tD, E\t0\tActive");
    site.deliver(&other(TAXONOMY), "1\tA\t1.50\tActive\n2\tB\t0.10\tActive");
    site.deliver(&triton("full.20270102.001.gaid"), format!("{ANN}\t1,2,3\n{BOB}\t1,9"));
    site.deliver(&other(&triton("full.20270101.001.gaid")), format!("{ANN}\t1\n{BOB}\t2"));
    site
}

/// Writes `a:1` and `b:1` in full.
fn spelled(target: &str) -> String {
    target.replace("a:", &format!("{FEED}:")).replace("b:", &format!("{OTHER}:"))
}

/// Sets campaigns named `c0`, `c1` and so on.
fn set(site: &Site, server: &Server, targets: &[impl AsRef<str>]) -> Ran {
    let campaign = |(n, target): (usize, &_)| json!({"id": format!("c{n}"), "target": spelled(AsRef::as_ref(target))});
    let file = site.write("campaigns.json", targets.iter().enumerate().map(campaign).collect::<Value>().to_string());
    ask(server, &["campaigns", "set", file.to_str().unwrap()])
}

fn ask(server: &Server, args: &[&str]) -> Ran {
    server.run(&[args, &["--account", ACCOUNT]].concat())
}

fn matched(server: &Server, gaid: &str) -> String {
    let answer = ask(server, &["match", "--json", &format!("gaid:{gaid}")]).json();
    let ids = answer["campaigns"].as_array().unwrap().iter().map(|found| found["campaign_id"].as_str().unwrap());
    ids.collect::<Vec<_>>().join(",")
}

fn damage(folder: &std::path::Path) {
    files(folder).iter().for_each(|file| fs::write(file, "damaged").unwrap());
}

#[test]
fn campaigns_are_set_whole_matched_priced_and_kept() {
    let site = two_feeds();
    let server = site.serve();
    assert_eq!(matched(&server, ANN), "");
    set(&site, &server, &["a:1 AND a:2 AND b:1", "a:1 AND NOT b:1", "NOT a:2"]).assert(0, "3 campaigns, 0 paused");
    ask(&server, &["match", &format!("gaid:{ANN}")]).assert(0, "$2.75");
    set(&site, &server, &["a:1", "a:1 AND"]).assert(1, r#"INVALID_ARGUMENT: campaign "c1": at character 24"#);
    set(&site, &server, &["triton/Acme/9:1"]).assert(1, r#"campaign "c0": "triton/Acme/9" is not a feed"#);

    drop(server);
    let server = site.serve();
    assert_eq!([ANN, BOB, CAT].map(|id| matched(&server, id)), ["c0", "c1,c2", "c2"]);
    server.client().erase(vec![format!("gaid:{ANN}")]).unwrap();
    assert_eq!(matched(&server, ANN), "");
    set(&site, &server, &["NOT a:404"; 25]).assert(0, "25 campaigns, 25 paused").assert(0, "5 more like these");
    set(&site, &server, &[""; 0]).assert(0, "0 campaigns");
    assert_eq!(matched(&server, BOB), "");
}

#[test]
fn an_exclusion_that_lapses_pauses_its_campaign() {
    let (mut site, may_be_empty) = (two_feeds(), "[feeds.'triton/*/*']\nmay_be_empty = ['4']\n");
    site.settings(may_be_empty);
    let server = site.serve();
    set(&site, &server, &["a:1 AND NOT b:2", "a:1 OR b:404", "NOT a:3", "NOT a:9", "NOT a:4"]).assert(0, "2 paused");
    let check = |server: &Server, campaigns: &str, words: &str| {
        assert_eq!(matched(server, ANN), campaigns);
        ask(server, &["campaigns", "list"]).assert(0, &spelled(words));
    };
    check(&server, "c0,c1,c4", "paused: it excludes a:3, but the segment is inactive");
    check(&server, "c0,c1,c4", "running, but nobody is in b:404 (the segment is unknown)");

    site.settings(&format!("{may_be_empty}[accounts.{ACCOUNT}]\nfeeds = ['{FEED}']"));
    server.reload();
    check(&server, "c1,c4", "paused: it excludes b:2, but its feed is out of contract");
    site.settings(may_be_empty);
    site.deliver(&TAXONOMY.replace("20270101", "20270102"), "9\tI\t1\tActive");
    server.reload();
    check(&server, "c0,c1,c3,c4", "running");
    drop(server);

    site.now = "2027-02-05T23:59:59Z".into();
    check(&site.serve(), "c0,c1,c3,c4", "running");
    site.now = "2027-02-06T00:00:00Z".into();
    check(&site.serve(), "c1,c3,c4", "paused: it excludes b:2, but its feed has wholly expired");
    damage(&site.data().join(segmentd::store::feed_folder(OTHER)));
    check(&site.serve(), "c1,c3,c4", "paused: it excludes b:2, but its feed is damaged");
}

#[test]
fn an_exclusion_that_lapses_for_one_id_type_stops_its_campaign_for_that_type_alone() {
    let mut site = two_feeds();
    site.deliver(&triton("full.20270102.001.cookie"), "kept\t1\nexcluded\t1");
    site.deliver(&other(&triton("full.20270102.001.cookie")), "excluded\t2");
    let server = site.serve();
    set(&site, &server, &["a:1 AND NOT b:2", "a:1 OR b:2"]).assert(0, "0 paused");
    assert_eq!([ANN, BOB].map(|id| matched(&server, id)), ["c0,c1", "c1"]);
    drop(server);

    site.now = "2027-02-06T00:00:00Z".into();
    let server = site.serve();
    assert_eq!([ANN, BOB].map(|id| matched(&server, id)), ["c1", "c1"]);
    let count = |ids: &[&str]| {
        ask(&server, &[&["match", "--json"], ids].concat()).json()["campaigns"].as_array().unwrap().len()
    };
    let bob = format!("gaid:{BOB}");
    assert_eq!([count(&["cookie:kept"]), count(&["cookie:excluded"]), count(&["cookie:kept", &bob])], [2, 1, 1]);
    ask(&server, &["campaigns", "list"]).assert(0, "paused: it matches no request with an id of type gaid");
}

#[test]
fn damaged_campaigns_fail_match_until_they_are_set_again() {
    let site = two_feeds();
    set(&site, &site.serve(), &["a:1"]).assert(0, "1 campaign");
    damage(&site.data().join("layers"));
    let server = site.serve();
    ask(&server, &["match"]).assert(1, "DATA_LOSS: the account's campaigns are damaged");
    assert_eq!(server.segments(BOB), format!("1,{OTHER}:2"));
    set(&site, &server, &["a:1"]).assert(0, "1 campaign");
    assert_eq!(matched(&server, BOB), "c0");
}

#[test]
fn segments_are_listed_with_their_sizes_and_as_text() {
    let site = two_feeds();
    let csv = ask(&site.serve(), &["segments", "--csv"]).stdout.replace(FEED, "a").replace(OTHER, "b");
    let expected = [
        "feed,segment_id,name,cpm_usd,status,ids,low,high,sampled",
        "a,1,A,1.00,active,2,2,2,false",
        "a,2,'=1+1,1.25,active,1,1,1,false",
        "a,3,C,2.00,inactive,1,1,1,false",
        "a,4,\"D, E\",0.00,active,0,0,0,false",
        "a,9,,0.00,unknown,1,1,1,false",
        "b,1,A,1.50,active,1,1,1,false",
        "b,2,B,0.10,active,1,1,1,false",
    ];
    assert_eq!(csv.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_token_reaches_only_its_own_accounts_audiences() {
    let site = two_feeds();
    let mut server = site.serve();
    let hash = |token: &str| hex::encode(<sha2::Sha256 as sha2::Digest>::digest(token));
    let client = |name: &str| format!("[clients.t{name}]\ntoken_sha256 = ['{}']\naccounts = ['{name}']\n", hash(name));
    site.settings(&(client(ACCOUNT) + &client("9")));
    server.reload();
    let a1 = spelled("a:1");
    for (token, code, words) in [("", 1, "UNAUTHENTICATED"), ("9", 1, "PERMISSION_DENIED"), (ACCOUNT, 0, "version")] {
        server.token = token.into();
        for command in [&["reach", &a1][..], &["segments"], &["match"]] {
            ask(&server, &[command, &["--json"]].concat()).assert(code, words);
        }
    }
    ask(&server, &["reach", "triton/Acme/9:1"]).assert(1, "is not a feed that the account sees");
    ask(&server, &["reach", &spelled("NOT a:3")]).assert(0, "would be paused");
    ask(&server, &["campaigns", "list"]).assert(1, "PERMISSION_DENIED");
    set(&site, &server, &["a:1"]).assert(1, "PERMISSION_DENIED");
}

#[test]
fn a_large_table_is_sampled_unless_the_count_is_to_be_exact() {
    let site = Site::with_taxonomy();
    let rows: String = (0..410_000).map(|n| format!("{n}x\t{}\n", 1 + usize::from(n % 10 == 0))).collect();
    site.deliver(&triton("full.20270101.001.cookie"), rows);
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t2"));
    let server = site.serve();
    let sampled = ask(&server, &["reach", "--json", &spelled("a:2")]).json();
    let [gaid, cookie] = [0, 1].map(|at| &sampled["counts"][at]);
    assert_eq!(*gaid, json!({"id_type": "gaid", "ids": 1, "low": 1, "high": 1, "known_ids": 1, "sampled": false}));
    let [low, high] = ["low", "high"].map(|bound| cookie[bound].as_u64().unwrap());
    assert!(cookie["sampled"] == true && (low..=high).contains(&41_000) && high - low < 400, "{cookie}");
    ask(&server, &["reach", "--exact", &spelled("a:2")]).assert(0, "41,000  exact");
}

/// What each id is in: by id type and listener, its unexpired segments.
type Truth = BTreeMap<(&'static str, usize), BTreeSet<String>>;

const LISTENERS: usize = 900;
const TYPES: [&str; 4] = ["gaid", "idfa", "maid", "cookie"];

/// Delivers, for each type, listeners that expire on the test's day, others that do not, and then a small file.
fn random_feed(site: &Site, rng: &mut Rng, feed: &str, truth: &mut Truth) -> Vec<(String, String)> {
    let mut small_files = vec![];
    for id_type in TYPES {
        let mut files = [String::new(), String::new(), String::new()];
        for listener in 0..LISTENERS {
            let mut last = None;
            for (file, one_in) in [(0, 3), (1, 3), (2, 40)] {
                if rng.u8(..one_in) == 0 {
                    let ids: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u8(1..=8).to_string()).collect();
                    files[file] += &format!("{}\t{}\n", uuid(listener), ids.join(","));
                    last = (file > 0).then_some(ids);
                }
            }
            for id in last.into_iter().flatten() {
                truth.entry((id_type, listener)).or_default().insert(format!("{feed}:{id}"));
            }
        }
        let path = |day| triton(&format!("full.{day}.001.{id_type}")).replace("Acme", feed.split('/').nth(1).unwrap());
        let [old, new, small] = files;
        site.deliver(&path("20261128"), old);
        site.deliver(&path("20261231"), new);
        small_files.push((path("20270101"), small));
    }
    small_files
}

#[test]
fn match_fees_and_reach_equal_the_naive_evaluators() {
    for seed in 0..2 {
        let (mut site, rng, mut truth) = (Site::new(), &mut Rng::with_seed(seed), Truth::new());
        let names: Vec<_> =
            [FEED, OTHER].iter().flat_map(|feed| (1..=8).map(move |id| format!("{feed}:{id}"))).collect();
        let cents: BTreeMap<_, _> = names.iter().map(|name| (name.as_str(), rng.u64(..4) * 25)).collect();
        // In each feed 7 is inactive and 8 is unknown.
        let served = |name: &str| !name.ends_with(['7', '8']);
        let price = |name: &str| cents[name] * 10_000;
        let mut small_files = vec![];
        for (feed, taxonomy) in [(FEED, TAXONOMY.to_owned()), (OTHER, other(TAXONOMY))] {
            let status = |id| if id == 7 { "Inactive" } else { "Active" };
            let record = |id| format!("{id}\tS\t0.{:02}\t{}\n", cents[&*format!("{feed}:{id}")], status(id));
            site.deliver(&taxonomy, (1..=7).map(record).collect::<String>());
            small_files.extend(random_feed(&site, rng, feed, &mut truth));
        }
        site.load().assert(0, "");
        site.now = "2027-01-03T12:00:00Z".into();
        let server = site.serve();
        let naives: Vec<_> = (0..40).map(|_| Naive::random(rng, &names, 2)).collect();
        let texts: Vec<_> = naives.iter().map(|naive| naive.text(rng)).collect();
        set(&site, &server, &texts).assert(0, "40 campaigns");
        small_files.iter().for_each(|(path, rows)| site.deliver(path, rows));
        server.reload().assert(0, "");
        let client = server.client();
        client.erase((0..LISTENERS).step_by(7).map(|listener| format!("gaid:{}", uuid(listener))).collect()).unwrap();
        truth.retain(|(_, listener), _| listener % 7 != 0);

        let has = |id_type, listener, name: &str| {
            let found: &[_] = match id_type {
                "maid" => &TYPES[..3],
                "cookie" => &["cookie"],
                _ => &[id_type, "maid"],
            };
            served(name)
                && found.iter().any(|found| truth.get(&(found, listener)).is_some_and(|all| all.contains(name)))
        };
        let mut matches = 0;
        for (listener, id_type) in (0..200).zip(TYPES.into_iter().cycle()) {
            let has = |name: &str| has(id_type, listener, name);
            let expected: Vec<_> = (naives.iter().enumerate())
                .filter(|_| listener % 7 != 0)
                .filter(|(_, naive)| naive.negated().into_iter().all(served) && naive.holds(&has))
                .map(|(n, naive)| (format!("c{n}"), naive.used(&has, &price)))
                .map(|(id, used)| (id, Naive::fee(&used, &price), used))
                .collect();
            let request = MatchRequest {
                account: ACCOUNT.into(),
                ids: vec![format!("{id_type}:{}", uuid(listener))],
                ..Default::default()
            };
            let answer = client.wait(client.lookups().r#match(request)).unwrap();
            let found: Vec<(_, _, BTreeSet<_>)> = (answer.campaigns.iter())
                .map(|one| (one.campaign_id.clone(), one.cpm_micros, one.segments_used.iter().map(|s| &**s).collect()))
                .collect();
            assert_eq!(found, expected, "seed {seed}, {id_type} {listener}");
            matches += found.len();
        }
        assert!(matches > 500, "{matches}");

        let has_platform = |listener| TYPES[..2].iter().any(|id_type| truth.contains_key(&(id_type, listener)));
        for (naive, expression) in naives.iter().zip(texts).take(20) {
            let request = ReachRequest { account: ACCOUNT.into(), expression: expression.clone(), exact: true };
            let counts = client.wait(client.audiences().reach(request)).unwrap().counts;
            let expected = TYPES.map(|id_type| {
                let known = truth.keys().filter(|id| id.0 == id_type && (id_type != "maid" || !has_platform(id.1)));
                let matching = known.clone().filter(|id| naive.holds(&|name| has(id_type, id.1, name)));
                (id_type, matching.count() as u64, known.count() as u64)
            });
            let found: Vec<_> = counts.iter().map(|count| (&*count.id_type, count.ids, count.known_ids)).collect();
            assert_eq!(found, expected, "{expression}");
        }
    }
}

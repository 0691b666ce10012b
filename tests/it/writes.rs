//! Real-time writes through the real binary: what lookups, campaigns, counts and operators then see.

use std::sync::atomic::{AtomicBool, Ordering};

use segmentd::grpc::client::Client;
use segmentd::grpc::proto::*;
use sha2::{Digest, Sha256};
use tonic::Code;

use crate::asking::*;
use crate::harness::*;

pub const SITE: &str = "events/site";
const BOTH: &str = "[accounts.12345]\nfeeds = ['triton/Acme/12345', 'events/*']\n";

pub fn change(id: &str, add: &[&str], remove: &[&str], ttl_s: u32) -> Change {
    let owned = |ids: &[&str]| ids.iter().map(|id| id.to_string()).collect();
    Change { id: id.into(), add: owned(add), remove: owned(remove), ttl_s }
}

pub fn events_of(client: &Client, id: &str) -> String {
    joined(&client.lookup(SITE, &[id.to_owned()]).unwrap().feeds)
}

fn write(server: &Server, listener: &str, words: &str) -> Ran {
    server.run(&Vec::from_iter(["write", SITE, &gaid(listener)].into_iter().chain(words.split(' '))))
}

#[test]
fn a_write_is_served_at_once_survives_a_kill_and_expires_to_the_second() {
    let mut site = Site::new();
    site.now = "2027-01-02T12:00:00Z".into();
    let server = site.serve();
    assert_fails(server.client().lookup(SITE, &[gaid(ANN)]), "NOT_FOUND");
    write(&server, ANN, "--add visited,cart --add gone --remove gone --ttl 90s").assert(0, "Wrote 1 change");
    let changes = vec![change("gaid:nonsense", &["x"], &[], 0), change(&gaid(ANN), &["lasting", "cart"], &[], 0)];
    let wrote = server.client().write(SITE, changes).unwrap();
    assert_eq!(Vec::from_iter(wrote.ignored.iter().map(|ignored| ignored.index)), [0]);
    let answer = server.client().lookup(SITE, &[gaid(ANN)]).unwrap();
    assert_eq!((&*joined(&answer.feeds), answer.version), ("cart,lasting,visited", wrote.version));
    // An add may bring an expiry forward.
    write(&server, ANN, "--add cart --ttl 89").assert(0, "");
    server.run(&["lookup", "--explain", "--account", SITE, &gaid(ANN)]).assert(0, "2027-01-02T12:01:30Z");
    drop(server);

    for (now, expected) in [
        ("2027-01-02T12:01:28Z", "cart,lasting,visited"),
        ("2027-01-02T12:01:29Z", "lasting,visited"),
        ("2027-02-06T11:59:59Z", "lasting"),
        ("2027-02-06T12:00:00Z", ""),
        ("2027-01-02T12:00:00Z", "cart,lasting,visited"),
    ] {
        site.now = now.into();
        assert_eq!(site.load().code, 0);
        assert_eq!(events_of(&site.serve().client(), &gaid(ANN)), expected, "{now}");
    }
}

#[test]
fn a_server_needs_no_inbox_and_a_mobile_id_is_one_listener_under_any_type() {
    let site = Site::new();
    let server = Server::start(segmentd().arg("serve").arg("--data").arg(site.data()), &site);
    server.wait_ready();
    let (client, maid) = (server.client(), format!("maid:{}", ANN.to_uppercase()));
    client.write(SITE, vec![change(&gaid(ANN), &["a", "b"], &[], 0), change(&maid, &["c"], &["a"], 0)]).unwrap();
    assert_eq!([gaid(ANN), maid, format!("cookie:{ANN}")].map(|id| events_of(&client, &id)), ["b,c", "b,c", ""]);
    let reach = server.run(&["reach", "--json", "--account", SITE, "events/site:c"]).json();
    assert_eq!((&reach["counts"][0]["id_type"], &reach["counts"][0]["ids"]), (&"gaid".into(), &1.into()));
}

#[test]
fn campaigns_counts_and_dictionaries_follow_each_write() {
    let site = Site::with_taxonomy();
    site.settings(BOTH);
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{BOB}\t1"));
    let (server, target) = (site.serve(), format!("{FEED}:1 AND NOT {SITE}:bought"));
    let campaigns = site.write("campaigns.json", format!(r#"[{{"id": "new", "target": "{target}"}}]"#));
    server.run(&["campaigns", "set", "--account", ACCOUNT, campaigns.to_str().unwrap()]);
    let matches = |listener| {
        server.run(&["match", "--json", "--account", ACCOUNT, &gaid(listener)]).json()["campaigns"]
            != serde_json::json!([])
    };

    // Until a change names the segment, the exclusion would exclude nobody.
    write(&server, CAT, "--add visited");
    assert_eq!([ANN, BOB].map(matches), [false, false]);
    let client = server.client();
    let held = client.wait(client.lookups().get_dictionary(GetDictionaryRequest { account: ACCOUNT.into() })).unwrap();
    write(&server, CAT, "--remove bought");
    assert_eq!([ANN, BOB].map(matches), [true, true]);
    write(&server, ANN, "--add bought,visited");
    assert_eq!([ANN, BOB].map(matches), [false, true]);

    let request = LookupRequest { dictionary: held.name, ..question(ACCOUNT, &[gaid(ANN)]) };
    let answer = client.wait(client.lookups().lookup(request)).unwrap();
    assert_eq!((answer.numbers, &*joined(&answer.feeds), answer.dictionary_outdated), (vec![0, 1], "bought", true));
    assert_eq!(is_member(&client, &[gaid(ANN)], &[format!("{SITE}:bought")]).unwrap().members, [true]);
    let reach = server.run(&["reach", "--json", "--account", ACCOUNT, &target]).json();
    assert_eq!((&reach["counts"][0]["ids"], &reach["counts"][0]["known_ids"]), (&1.into(), &3.into()));
    let listed = server.run(&["segments", "--json", "--account", ACCOUNT]).json();
    assert_eq!((&listed["segments"][1]["segment_id"], &listed["segments"][1]["ids"]), (&"visited".into(), &2.into()));

    server.run(&["rebuild", SITE]).assert(1, "only writes");
    server.run(&["drop", SITE]).assert(0, "Dropped events/site");
    assert_eq!((server.segments(ANN), matches(BOB)), ("1".into(), false));
    server.run(&["drop", SITE]).assert(1, "there is no feed");
    write(&server, BOB, "--add bought");
    assert_eq!(([ANN, BOB].map(matches), server.segments(ANN)), ([true, false], "1".into()));
}

#[test]
fn an_erased_listener_is_not_served_or_logged_and_leaves_the_disk() {
    let mut site = Site::new();
    let key = |listener| segmentd::model::Id::parse(gaid(listener).as_bytes()).unwrap().key.0;
    // The log has a key's bytes as they are, and a table has them from its fourth bit on.
    let files_with = |site: &Site, listener| {
        let forms = [key(listener) as u64, (key(listener) >> 3) as u64].map(u64::to_le_bytes);
        let stored = files(&site.data()).into_iter().filter(|file| !file.ends_with("reserve"));
        let stored = stored.filter(|file| !file.parent().unwrap().ends_with("opt-outs"));
        let counts = stored.map(|file| {
            std::fs::read(file).unwrap().windows(8).filter(|bytes| forms.iter().any(|form| form == bytes)).count()
        });
        counts.sum::<usize>()
    };
    let server = site.serve();
    [ANN, BOB].into_iter().for_each(|listener| _ = write(&server, listener, "--add a"));
    drop(server);
    site.now = "2027-01-03T12:00:00Z".into();
    let server = site.serve();
    assert_eq!(server.reload().code, 0);
    assert_eq!(server.run(&["erase", "--json", &gaid(ANN)]).json()["found"], 1);
    let before = files_with(&site, ANN);
    write(&server, ANN, "--add b").assert(0, "");
    assert_eq!((events_of(&server.client(), &gaid(ANN)), files_with(&site, ANN)), (String::new(), before));
    drop(server);

    site.now = "2027-01-04T12:00:00Z".into();
    assert_eq!(site.load().code, 0);
    assert_eq!([ANN, BOB].map(|listener| files_with(&site, listener)), [0, 1]);
}

#[test]
fn a_writers_token_writes_its_own_feeds_and_reads_nothing() {
    let site = Site::new();
    let writer = run(segmentd().args(["token", "tracker", "--json", "--writes", "events/si*"])).json();
    let reader =
        format!("[clients.reader]\ntoken_sha256 = ['{}']\naccounts = ['*']", hex::encode(Sha256::digest("reader")));
    site.settings(&format!("{}{reader}", writer["settings"].as_str().unwrap()));
    run(segmentd().args(["token", "--writes", "liveramp/*"])).assert(2, "events/NAME");
    let mut server = site.serve();
    for (token, feed, refusal) in [("", SITE, "UNAUTHENTICATED"), ("reader", SITE, "PERMISSION_DENIED")] {
        server.token = token.into();
        assert_fails(server.client().write(feed, vec![]), refusal);
    }
    server.token = writer["token"].as_str().unwrap().into();
    write(&server, ANN, "--add a").assert(0, "");
    assert_fails(server.client().write("events/other", vec![]), "PERMISSION_DENIED");
    assert_fails(server.client().lookup(SITE, &[gaid(ANN)]), "PERMISSION_DENIED");
    server.token = "reader".into();
    assert_eq!(events_of(&server.client(), &gaid(ANN)), "a");
}

#[test]
fn a_faulty_call_is_refused_whole_with_its_cause() {
    let site = Site::new();
    let (server, good) = (site.serve(), change(&gaid(ANN), &["a"], &[], 0));
    let client = server.client();
    let types = (0..64).map(|number| change(&format!("type{number}:x"), &["a"], &[], 0));
    for (feed, more, words) in [
        (FEED, vec![], "events/NAME"),
        ("events/a/b", vec![], "events/NAME"),
        (SITE, vec![good.clone(); 10_000], "at most 10000 changes"),
        (SITE, vec![change(&gaid(BOB), &["two words"], &[], 0)], "change 1, counted from 0: a segment id"),
        (SITE, vec![change(&gaid(BOB), &[], &[""], 0)], "a segment id"),
        (SITE, vec![change(&gaid(BOB), &["a"], &[], 1_798_891_200)], "is it a date"),
        (SITE, types.collect(), "64 id types"),
    ] {
        assert_fails(client.write(feed, [vec![good.clone()], more].concat()), words);
    }
    server.run(&["write", SITE, "gaid:nonsense", "--add", "a"]).assert(1, "NOT written");
    server.run(&["write", SITE, "fe80::1", "--add", "a"]).assert(1, "does not start with a type");
    assert_fails(client.lookup(SITE, &[gaid(ANN)]), "NOT_FOUND");
    assert_eq!(server.run(&["write", SITE, &gaid(ANN)]).code, 2);
}

#[test]
fn made_up_id_types_shut_no_real_one_out_and_the_feeds_settings_apply() {
    let site = Site::new();
    site.settings("[feeds.'events/*']\nttl_days = 0\nid_types = { android = 'gaid' }");
    let server = site.serve();
    let (client, types) = (server.client(), (0..64).map(|number| change(&format!("type{number}:x"), &["a"], &[], 0)));
    client.write(SITE, types.collect()).unwrap();
    server.run(&["write", SITE, &format!("android:{ANN}"), "--add", "a, b"]).assert(0, "");
    assert_eq!(events_of(&client, &gaid(ANN)), "a,b");
    let rows = site.write("rows", format!("android:xyz\tc\nandroid:{BOB}\tc\n"));
    let ran = server.run(&["write", SITE, "--file", rows.to_str().unwrap()]);
    ran.assert(1, "Wrote 1 change").assert(1, "hex digits (line 1)");
    assert_fails(client.write(SITE, vec![change("another:x", &["a"], &[], 0)]), "64 id types");
}

#[test]
fn a_store_of_partners_files_is_not_served_or_rebuilt_without_its_inbox() {
    let site = Site::new();
    let serve = |data: &str| {
        let mut serve = segmentd();
        serve.arg("serve").arg("--data").arg(site.path(data)).arg("--publish").arg(site.path("out"));
        serve
    };
    run(segmentd().args(["generate", "--listeners", "100", "--out"]).arg(site.path("files"))).assert(0, "");
    let first = Server::start(serve("first").arg("--inbox").arg(site.path("files")), &site);
    first.wait_ready();
    first.run(&["reload"]).assert(0, "");
    let feed = first.run(&["status", "--json"]).json()["feeds"][0]["name"].as_str().unwrap().to_owned();
    drop(first);
    run(&mut serve("first")).assert(2, "give --inbox");
    let second = Server::start(&mut serve("second"), &site);
    second.wait_ready();
    second.run(&["rebuild", &feed, "--force"]).assert(1, "no inbox");
    for feed in second.run(&["status", "--json"]).json()["feeds"].as_array().unwrap() {
        second.run(&["drop", feed["name"].as_str().unwrap()]).assert(0, "");
    }
    drop(second);
    Server::start(&mut serve("second"), &site).wait_ready();
}

#[test]
fn a_file_is_written_whole_but_for_its_bad_rows() {
    let site = Site::new();
    let (server, rows) = (site.serve(), site.path("rows.tsv"));
    let mut generate = segmentd();
    generate.args(["generate", "--json", "--listeners", "12000", "--segments", "3", "--out"]).arg(site.path("unused"));
    let first = run(generate.arg("--events").arg(&rows)).json()["feeds"][0]["id"].as_str().unwrap().to_owned();
    let text = std::fs::read_to_string(&rows).unwrap() + &format!("{ANN}\ta\n{}\tb,c\n", gaid(BOB));
    let file = site.write("rows.gz", gzip(text));
    let ran = server.run(&["write", SITE, "--ttl", "2d", "--file", file.to_str().unwrap()]);
    ran.assert(1, "Wrote 12,001 changes").assert(1, "does not start with a type (line 12002)");
    ran.assert(1, "Read 12,001 rows of gaid. Their ttls run from ");
    assert!(!events_of(&server.client(), &first).is_empty() && !ran.stdout.contains(ANN));
    let explained = server.client().explain(SITE, &[gaid(BOB)]).unwrap();
    assert!(explained.segments.len() == 2 && explained.segments[0].served_through == "2027-01-04");
}

#[test]
fn the_status_says_when_writers_have_gone_quiet() {
    let mut site = Site::new();
    site.now = "2027-01-02T12:00:00Z".into();
    site.settings("[feeds.'events/*']\nquiet_after = '10m'");
    write(&site.serve(), ANN, "--add a --ttl 2d");
    site.now = "2027-01-02T12:11:00Z".into();
    let server = site.serve();
    server.run(&["status"]).assert(0, "its writers are quiet: it was last written 11 minutes ago");
    assert!(server.get("/metrics", &[]).1.contains("segmentd_feed_quiet{feed=\"events/site\"} 1"));
    assert!(server.get("/", &[]).1.contains("10 minutes"));
    write(&server, BOB, "--add a");
    let status = server.run(&["status", "--json"]).json();
    assert_eq!((&status["concerns"], &status["listeners"]), (&serde_json::json!([]), &2.into()));
    assert_eq!((&status["expiry"][2]["listeners"], &status["segments"][0]["listeners"]), (&1.into(), &2.into()));
    assert!(server.get("/metrics", &[]).1.contains("segmentd_changes_total 1"));
}

#[test]
fn damage_to_a_table_disables_only_its_feed_and_loses_no_later_write() {
    let mut site = Site::new();
    site.settings(BOTH);
    let server = site.serve();
    server.client().write(SITE, Vec::from_iter(gaids(50).iter().map(|id| change(id, &["a"], &[], 0)))).unwrap();
    server.client().write("events/other", vec![change(&gaid(ANN), &["other"], &[], 0)]).unwrap();
    drop(server);
    site.now = "2027-01-03T12:00:00Z".into();
    assert_eq!(site.load().code, 0);
    let table =
        files(&site.data().join("events")).into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    flip_a_bit(&table, 500);
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(1, "events/site: ");

    site.now = "2027-01-04T12:00:00Z".into();
    let server = site.serve();
    write(&server, &uuid(1), "--add b").assert(0, "");
    let answer = server.client().lookup(ACCOUNT, &[gaid(ANN)]).unwrap();
    assert_eq!((&*joined(&answer.feeds), answer.unavailable_feeds), ("other", vec![SITE.to_owned()]));
    drop(server);
    site.now = "2027-01-05T12:00:00Z".into();
    site.load();
    flip_a_bit(&table, 500);
    assert_eq!(events_of(&site.serve().client(), &gaid(&uuid(1))), "a,b");
}

#[test]
fn a_lookup_never_sees_half_of_a_change_while_segments_are_added_and_snapshots_taken() {
    let site = Site::new().in_memory();
    site.settings("[memory]\nevents_mib = 1");
    let (server, is_done) = (site.serve(), AtomicBool::new(false));
    let pair = |step: usize| [format!("{step}a"), format!("{step}b")];
    let move_on = |step: usize| {
        let (add, remove) = (pair(step).to_vec(), pair(step - 1).to_vec());
        Vec::from_iter(gaids(200).into_iter().map(|id| Change {
            id,
            add: add.clone(),
            remove: remove.clone(),
            ttl_s: 0,
        }))
    };
    server.client().write(SITE, move_on(1)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let client = server.client();
            let written = (2..300).try_for_each(|step| client.write(SITE, move_on(step)).map(drop));
            is_done.store(true, Ordering::SeqCst);
            written.unwrap();
        });
        let (client, mut reached) = (server.client(), 0);
        while !is_done.load(Ordering::SeqCst) {
            let steps = each(&client, SITE, &gaids(200)).unwrap().into_iter().map(|segments| {
                let step: usize = segments.split('a').next().unwrap().parse().unwrap();
                assert_eq!(segments, pair(step).join(","));
                step
            });
            let oldest = steps.min().unwrap();
            assert!(oldest >= std::mem::replace(&mut reached, oldest), "a removed segment has come back");
        }
    });
    assert!(!files(&site.data().join("events")).is_empty(), "there was no snapshot");
}

#[test]
fn past_what_it_can_take_it_pushes_back_and_stays_within_its_memory() {
    let site = Site::new();
    site.settings("[memory]\nevents_mib = 8");
    let mut serve = site.command("serve");
    let server = Server::start(serve.arg("--publish").arg(site.path("out")), &site);
    server.wait_ready();
    let (client, long) = (server.client(), "s".repeat(120));
    let request = |call: usize| {
        let changes = (0..500).map(|at| change(&format!("cookie:{call}-{at}"), &[long.as_str(); 8], &[], 0));
        WriteRequest { feed: SITE.into(), changes: changes.collect() }
    };
    client.write(SITE, vec![]).unwrap();
    // Nothing can be published while this is locked, which is until the first call has ended.
    let lock = &std::fs::File::open(site.path("out/.locks/pointers")).unwrap();
    lock.lock().unwrap();
    let calls = (0..250).map(|call| {
        let (mut writes, request) = (client.writes(), request(call));
        async move {
            let outcome = writes.write(request).await.map(drop).map_err(|status| status.code());
            lock.unlock().unwrap();
            outcome
        }
    });
    let outcomes = client.block_on(futures_util::future::join_all(calls));
    for (call, outcome) in outcomes.iter().enumerate() {
        std::assert_matches!(outcome, Ok(()) | Err(Code::ResourceExhausted));
        assert_eq!(events_of(&client, &format!("cookie:{call}-7")).is_empty(), outcome.is_err());
    }
    assert!(outcomes.contains(&Err(Code::ResourceExhausted)) && server.peak_mib() < 450, "{}", server.peak_mib());
}

//! `unerase`, and the audit of admins' changes, on one server.

use serde_json::json;

use crate::asking::{assert_fails, gaid};
use crate::harness::*;
use crate::writes::{SITE, change, events_of};

const FULL: &str = "full.20270101.001.gaid";

/// Each record but those of reloads, as `action|subject|reason`.
#[track_caller]
pub fn changes(server: &Server) -> Vec<String> {
    let listed = server.run(&["audit", "--json"]).assert(0, "records").json();
    let records = listed["records"].as_array().unwrap().iter().filter(|record| record["action"] != "reload");
    records.map(|record| ["action", "subject", "reason"].map(|name| record[name].as_str().unwrap()).join("|")).collect()
}

fn site() -> Site {
    let site = Site::with_taxonomy();
    site.deliver(&triton(FULL), format!("{ANN}\t1,2\n{BOB}\t1\n"));
    site
}

#[test]
fn an_unerase_serves_a_listener_again_under_every_spelling_but_not_their_events() {
    let site = site();
    let server = site.serve();
    let write = |segment| server.client().write(SITE, vec![change(&gaid(ANN), &[segment], &[], 0)]).unwrap();
    write("before");
    server.run(&["erase", &gaid(ANN), &gaid(BOB)]).assert(0, "Erased 2 ids");
    write("meanwhile");
    server.run(&["unerase", &gaid(ANN)]).assert(2, "--reason");
    assert_fails(server.client().because(" ").unerase(vec![gaid(ANN)]), "INVALID_ARGUMENT: the reason is missing");
    assert_fails(server.client().because("x").unerase(vec![gaid(ANN); 1001]), "at most 1000 ids");

    let ids = site.write("ids.txt", format!("id\nmaid:{}\n{}\nnonsense\n", ANN.to_uppercase(), gaid(CAT)));
    let ran = server.run(&["unerase", "--file", ids.to_str().unwrap(), "--reason", "a slip", "--json"]);
    let outcome = ran.assert(1, "the id was not opted out").json();
    assert_eq!(json!([outcome["unerased"], outcome["not_erased"], outcome["unreadable"]]), json!([1, 1, 1]));
    assert_eq!([ANN, BOB].map(|listener| server.segments(listener)), ["1,2", ""]);
    server.run(&["export", &format!("cookie:{ANN}")]).assert(0, "has not opted out");
    write("after");
    drop(server);

    let server = site.serve();
    assert_eq!((server.segments(ANN), events_of(&server.client(), &gaid(ANN))), ("1,2".into(), "after".into()));
    let reach = || server.run(&["reach", "--account", ACCOUNT, "--exact", &format!("{FEED}:1"), "--json"]).json();
    let before = reach();
    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased 1 id");
    assert_eq!(server.segments(ANN), "");
    server.run(&["unerase", &gaid(ANN), "--reason", "again"]).assert(0, "Unerased 1 id.");
    assert_eq!((server.segments(ANN), events_of(&server.client(), &gaid(ANN))), ("1,2".into(), String::new()));
    assert_eq!((&reach()["counts"][0]["ids"], &before["counts"][0]["ids"]), (&json!(1), &json!(1)));
}

#[test]
fn an_unerase_resumes_a_campaign_whose_exclusion_the_erase_had_emptied() {
    let site = site();
    let server = site.serve();
    let campaigns =
        site.write("c.json", json!([{"id": "c1", "target": format!("{FEED}:1 AND NOT {FEED}:2")}]).to_string());
    server.run(&["campaigns", "set", "--account", ACCOUNT, campaigns.to_str().unwrap()]).assert(0, "0 paused");
    let matches_bob = || server.run(&["match", "--account", ACCOUNT, &gaid(BOB)]).stdout.contains("c1");
    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased");
    wait_until("the campaign is paused", || !matches_bob());
    server.run(&["unerase", &gaid(ANN), "--reason", "a slip"]).assert(0, "Unerased");
    assert!(matches_bob());
}

#[test]
fn the_audit_has_each_change_that_was_not_refused_and_no_id() {
    let mut site = site();
    let server = site.serve();
    let campaigns = site.write("c.json", json!([{"id": "c1", "target": format!("{FEED}:1")}]).to_string());
    let (campaigns, path, reason) =
        (campaigns.to_str().unwrap(), triton(FULL), format!("{} wrote in", ANN.to_uppercase()));
    server.client().write(SITE, vec![change(&gaid(ANN), &["a"], &[], 0)]).unwrap();
    for command in [
        &["erase", &gaid(ANN), "email:ann@example.com", "--reason", &format!("{reason} as ann@example.com")][..],
        &["withdraw", &path, "--reason", "\u{1b}[2Jbad\nfile"],
        &["release", &path],
        &["campaigns", "set", "--account", ACCOUNT, campaigns, "--reason", "launch"],
        &["campaigns", "delete", "--account", ACCOUNT, "c1"],
        &["drop", SITE],
    ] {
        server.run(command).assert(0, "");
    }
    server.run(&["campaigns", "delete", "--account", ACCOUNT, "c9"]).assert(1, "no campaign c9");
    server.run(&["withdraw", "no/such/file"]).assert(1, "NOT_FOUND");
    server.run(&["erase", &gaid(BOB), "--reason", &"x".repeat(1001)]).assert(1, "at most 1000 bytes");
    assert_eq!(server.segments(BOB), "1");
    let expected = [
        "erase|2 ids|[id] wrote in as [id]".to_owned(),
        format!("withdraw|{path}|\u{1b}[2Jbad\nfile"),
        format!("release|{path}|"),
        "campaigns set|account 12345: c1|launch".into(),
        "campaigns delete|account 12345: c1|".into(),
        "drop|events/site|".into(),
    ];
    assert_eq!(changes(&server), expected);
    assert!(!server.run(&["audit"]).assert(0, "2027-01-02T").stdout.contains('\u{1b}'));
    drop(server);

    site.now = "2027-01-03T06:00:00Z".into();
    let server = site.serve();
    site.deliver(&triton("inc.20270103.001.gaid"), format!("+{CAT}\t1\n"));
    (0..2).for_each(|_| _ = server.reload());
    assert_eq!(changes(&server), expected);
    let later = server.run(&["audit", "--since", "2027-01-03", "--json"]).json();
    assert_eq!(
        later["records"].as_array().unwrap().iter().map(|record| &record["action"]).collect::<Vec<_>>(),
        ["reload"]
    );

    // The daily fold has written a file, unless the snapshot after the drop came first. Each may also have written one.
    flip_a_bit(&files(&site.data().join("audit"))[0], 100);
    server.run(&["audit"]).assert(1, "Changes may be missing");
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(1, "audit");
}

#[test]
fn a_long_audit_comes_in_pages_and_names_the_client() {
    let site = site().in_memory();
    let made = run(segmentd().args(["token", "oncall", "--admin", "--json"])).json();
    site.settings(made["settings"].as_str().unwrap());
    let mut server = site.serve();
    server.run(&["audit"]).assert(1, "UNAUTHENTICATED");
    server.token = made["token"].as_str().unwrap().into();
    let mut client = server.client();
    for number in 0..2200 {
        client = client.because(&format!("{number:z>1000}"));
        client.erase(vec![gaid(ANN)]).unwrap();
    }
    let listed = server.run(&["audit", "--json"]).json();
    let records = listed["records"].as_array().unwrap();
    assert!(
        records
            .iter()
            .map(|record| record["reason"].as_str().unwrap().trim_start_matches('z').parse::<usize>().unwrap())
            .eq(0..2200)
    );
    assert_eq!(records[0]["caller"], "oncall");
}

#[test]
fn an_unerase_does_not_bring_back_what_a_delivery_has_removed_meanwhile() {
    let site = site();
    site.deliver(
        &triton(FULL),
        String::from_iter((0..100).map(uuid).chain([ANN, BOB].map(String::from)).map(|id| id + "\t1,2\n")),
    );
    let server = site.serve();
    server.run(&["erase", &gaid(ANN), &gaid(BOB)]).assert(0, "Erased");
    site.deliver(&triton("inc.20270102.001.gaid"), format!("-{ANN}\t1\n+{BOB}\t3\n"));
    server.reload().assert(0, "APPLIED");
    server.run(&["unerase", &gaid(ANN), &gaid(BOB), "--reason", "a slip"]).assert(0, "Unerased 2");
    assert_eq!([ANN, BOB].map(|listener| server.segments(listener)), ["", "1,2"]);
    server.run(&["rebuild", FEED]).assert(0, "applied");
    assert_eq!([ANN, BOB].map(|listener| server.segments(listener)), ["2", "1,2,3"]);
}

#[test]
fn an_unerase_reaches_a_type_that_has_gone_and_the_audit_keeps_its_order_through_restarts() {
    let (site, hash) = (site(), "ab".repeat(16));
    let server = site.serve();
    let of_tv = format!("rida:{hash}");
    server.client().write(SITE, vec![change(&of_tv, &["a"], &[], 0)]).unwrap();
    server.run(&["erase", &format!("cookie:{hash}")]).assert(0, "Erased");
    server.run(&["drop", SITE]).assert(0, "Dropped");
    server.run(&["unerase", ANN, "--reason", "no type"]).assert(1, "NOT unerased");
    server.run(&["unerase", &format!("cookie:{hash}"), "--reason", "0"]).assert(0, "Unerased 1 id");
    server.run(&["export", &of_tv]).assert(0, "has not opted out");
    drop(server);
    (1..6).for_each(|step| _ = site.serve().run(&["erase", &gaid(BOB), "--reason", &step.to_string()]));
    assert_eq!(
        String::from_iter(changes(&site.serve()).iter().map(|change| change.rsplit('|').next().unwrap())),
        "012345"
    );
}

#[test]
fn a_removal_holds_after_an_unerase_though_only_the_history_had_the_listener() {
    let (site, large) = (site(), triton("inc.20270102.001.gaid"));
    let server = site.serve();
    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased");
    for (path, rows) in [(&large, format!("+{CAT}\t1\n")), (&triton("inc.20270102.002.gaid"), format!("-{ANN}\t1\n"))] {
        site.deliver(path, rows);
        server.reload().assert(0, "APPLIED");
    }
    server.run(&["unerase", &gaid(ANN), "--reason", "a slip"]).assert(0, "Unerased");
    server.run(&["withdraw", &large]).assert(0, "withdrawn");
    assert_eq!(server.segments(ANN), "");
}

#[test]
fn a_rebuild_from_damaged_history_stores_nothing_of_an_erased_listener() {
    let site = site();
    let server = site.serve();
    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased");
    server.run(&["rebuild", FEED]).assert(0, "APPLIED");
    let clean = with_ending(&site.data(), ".run");
    clean.iter().for_each(|run| flip_a_bit(run, 20));
    server.run(&["rebuild", FEED]).assert(0, "APPLIED");
    // A file is named by its content.
    assert_eq!(with_ending(&site.data(), ".run"), clean);
}

#[test]
fn a_removal_holds_after_an_unerase_though_the_history_was_damaged_when_it_came() {
    let site = site();
    let server = site.serve();
    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased");
    let runs = with_ending(&site.data(), ".run");
    runs.iter().for_each(|run| flip_a_bit(run, 20));
    site.deliver(&triton("inc.20270102.001.gaid"), format!("-{ANN}\t1\n"));
    server.reload();
    runs.iter().for_each(|run| flip_a_bit(run, 20));
    server.reload().assert(0, "");
    server.run(&["unerase", &gaid(ANN), "--reason", "a slip"]).assert(0, "Unerased");
    assert_eq!(server.segments(ANN), "");
}

//! Email addresses and their hashes: one listener in every spelling, and no address kept anywhere.

use super::*;
use crate::partners::liveramp;

/// Of test@example.com.
const HEX: &str = "973dfe463ec85785f5f95af5ba3906eedb2d931c24e69824a89ea65dba4e813b";
const BASE64: &str = "lz3+Rj7IV4X1+Vr1ujkG7tstkxwk5pgkqJ6mXbpOgTs=";

fn spellings() -> [String; 4] {
    let hashed = |text: &str| format!("email_sha256:{text}");
    ["email: TEST@example.com".into(), hashed(HEX), hashed(&HEX.to_uppercase()), hashed(BASE64)]
}

#[test]
fn every_spelling_is_one_listener_in_files_requests_writes_and_erases() {
    for erased in spellings() {
        let site = Site::new();
        site.settings("[accounts.a]\nfeeds = ['*/*']");
        let hashes = format!("email_sha256,segment\n{HEX},b\n{},c\n{BASE64},d\n", HEX.to_uppercase());
        export(
            &site,
            "20270102",
            &[("a.csv", "Email\n Test@Example.com \nother@example.com\n"), ("hashes.csv", &hashes)],
        );
        site.deliver(&liveramp("shoes", "email_sha256", "20270102"), format!("{}\t9\n", HEX.to_uppercase()));
        let server = site.serve();
        server.run(&["write", "events/site", &erased, "--add", "e"]).assert(0, "");
        for id in spellings() {
            assert_eq!(
                server.lookup("a", &[&id]).join(" "),
                "events/site:e liveramp/shoes:9 own/crm:a own/crm:b own/crm:c own/crm:d"
            );
        }
        server.run(&["erase", &erased]).assert(0, "Found in some feed: 1 id.");
        assert_eq!(spellings().map(|id| server.lookup("a", &[&id]).len()), [0; 4], "{erased}");
        assert_eq!(segments_of_other(&server), ["own/crm:a"]);
        server.run(&["erase", "email:nobody"]).assert(1, "does not have the shape");
    }
}

fn segments_of_other(server: &Server) -> Vec<String> {
    server.lookup("a", &["email:other@example.com"])
}

#[test]
fn no_address_is_stored_logged_or_shown() {
    let site = Site::new();
    let good = (0..9).map(|number| format!("quokka{number}@example.com,1\n")).collect::<String>();
    let bad = "quokka at example.com,1\nquokka @example.com,1,2\nquokka@example.com,mailto:quokka@example.org\n";
    export(
        &site,
        "20270101",
        &[
            ("a.csv", &format!("email,segment\n{good}{bad}")),
            ("b.jsonl", "{\"email\": \"a@b.com\"}\n{\"quokka\\u0040b.com"),
        ],
    );
    export(&site, "20270102", &[("headless.csv", "Quokka,quokka@example.com\n")]);
    site.deliver(&liveramp("shoes", "cookie", "20270102"), "quokka@example.com\t9\n");
    let server = site.serve();
    server.run(&["erase", "email:quokka1@example.com"]).assert(0, "Erased 1 id");
    let checked = run(segmentd().args(["check", "--json", "--now", &site.now]).arg(site.inbox()));
    assert_eq!(checked.delivery("own/crm/20270101")["bad_rows"], 4);
    checked.assert(1, "****** @*******.***,*,*");
    let stored =
        files(&site.data()).into_iter().map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned());
    for text in stored.chain([checked.stdout, server.log(), server.run(&["status", "--json"]).stdout]) {
        assert!(!text.to_lowercase().contains("quokka"), "{text}");
    }
}

#[test]
fn what_the_first_release_stored_under_another_spelling_is_still_found_and_still_erased() {
    let (Some(released), site) = (on_path(&["segmentd-0.1.0"]), Site::new()) else { return };
    site.settings("[accounts.a]\nfeeds = ['liveramp/*']");
    let other = "AB".repeat(32);
    site.deliver(&liveramp("shoes", "email_sha256", "20270102"), format!("{}\t1\n{BASE64}\t2\n", HEX.to_uppercase()));
    site.deliver(&liveramp("shoes", "email", "20270102"), "Plain@example.com\t3\n");
    let mut old = Server::start(isolated(&released).args(site.command("serve").get_args()), &site);
    old.wait_ready();
    old.run(&["erase", &format!("email_sha256:{other}"), "email:gone@example.com"]).assert(0, "");
    old.signal(rustix::process::Signal::TERM);
    old.wait_exit();

    site.settings("[accounts.a]\nfeeds = ['*/*']");
    let day = export(
        &site,
        "20270102",
        &[("vip.csv", &format!("email_sha256\n{}\n{}\n", other.to_lowercase(), "cd".repeat(32)))],
    );
    site.deliver(&format!("{day}/more.csv"), "email\nGone@Example.com\n");
    assert_eq!(site.load().delivery(&day)["listeners_added"], 1);
    let server = site.serve();
    assert_eq!(spellings().map(|id| server.lookup("a", &[&id]).len()), [2; 4]);
    assert_eq!(server.lookup("a", &["email:Plain@example.com"]), ["liveramp/shoes:3"]);
    assert!(server.lookup("a", &[&format!("email_sha256:{}", other.to_lowercase()), &spellings()[1]]).is_empty());
    server.run(&["erase", &spellings()[0], "email:Plain@example.com"]).assert(0, "Found in some feed: 2 ids.");
    assert_eq!(spellings().map(|id| server.lookup("a", &[&id]).len()), [0; 4]);
}

#[test]
fn erased_addresses_hold_up_no_later_day_and_an_unerase_of_the_hash_lifts_the_address() {
    let (site, address) = (Site::new(), |number| format!("user{number}@example.com"));
    let rows = String::from_iter((0..300).map(address).chain(["test@example.com".into()]).map(|row| row + "\n"));
    export(&site, "20270101", &[("old.csv", &format!("email\n{rows}"))]);
    let server = site.serve();
    let erased = (0..200).map(address).chain(["test@example.com".into()]).map(|address| format!("email:{address}"));
    server.client().erase(erased.collect()).unwrap();
    let day = export(&site, "20270102", &[("new.csv", &format!("email\n{rows}"))]);
    server.run(&["reload", "--json"]).assert_state(&day, "APPLIED", "");

    server.run(&["unerase", &format!("email_sha256:{HEX}"), "--reason", "a slip"]).assert(0, "Unerased 1 id");
    server.run(&["rebuild", OWN]).assert(0, "applied");
    assert_eq!(segments(&server, "email:test@example.com"), "new");
}

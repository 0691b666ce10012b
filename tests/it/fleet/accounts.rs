//! A replica that is given `--accounts` fetches and serves only what those accounts see.

use std::path::Path;
use std::process::Command;

use segmentd::store::feed_folder;

use super::rig::*;
use crate::asking::{assert_fails, gaid};
use crate::harness::*;
use crate::writes::{SITE, change, events_of};

const HATS: &str = "liveramp/hats";
const APP: &str = "events/app";
const OTHERS: &str = "FAILED_PRECONDITION: this replica serves only the accounts that its --accounts names";

/// Ann is in Triton's feed, in [`HATS`], and in two events feeds whose writes are in published tables.
fn loader_of_four_feeds(fleet: &mut Fleet) -> Server {
    fleet.site.deliver("liveramp/onboarding/hats/lr_aaid_segments_20270102_000001_1_part1.gz", format!("{ANN}\t7\n"));
    let loader = fleet.loader("data");
    for feed in [SITE, APP] {
        loader.client().write(feed, vec![change(&gaid(ANN), &["a"], &[], 0)]).unwrap();
    }
    let campaigns = fleet.site.write("hats.json", r#"[{"id": "c1", "target": "liveramp/hats:7"}]"#);
    loader.run(&["campaigns", "set", "--account", HATS, campaigns.to_str().unwrap()]).assert(0, "1 campaign");
    drop(loader);
    fleet.site.now = "2027-01-03T06:00:00Z".into();
    fleet.loader("data")
}

fn replica_of(fleet: &Fleet, accounts: &str) -> Server {
    let mut command = segmentd();
    fleet.s3.configure(&mut command);
    command.args(["serve", "--now", &fleet.site.now, "--scan-interval", "50ms", "--poll-interval", "30ms"]);
    command.args(["--follow", &fleet.published, "--data"]).arg(fleet.site.path("replica"));
    command.args(["--accounts", accounts, "--config"]).arg(fleet.site.write("segmentd.toml", ""));
    let replica = Server::start(&mut command, &fleet.site);
    replica.wait_ready();
    replica
}

fn wait_lookup(server: &Server, account: &str, expected: &[&str]) {
    let is_whole =
        || server.client().lookup(account, &[gaid(ANN)]).is_ok_and(|answer| answer.unavailable_feeds.is_empty());
    wait_until(account, || is_whole() && server.lookup(account, &[&gaid(ANN)]) == expected);
}

#[test]
fn it_fetches_only_its_accounts_feeds_and_refuses_the_others() {
    let mut fleet = Fleet::in_s3();
    let loader = loader_of_four_feeds(&mut fleet);
    fleet.s3.take_requests();
    let replica = replica_of(&fleet, &format!("{ACCOUNT},{SITE}"));
    for feed in [SITE, APP] {
        loader.client().write(feed, vec![change(&gaid(ANN), &["b"], &[], 0)]).unwrap();
    }
    erase(&loader, BOB);
    assert_in_step(&loader, &[&replica], ["1,2", ""]);
    wait_lookup(&replica, SITE, &["events/site:a", "events/site:b"]);

    let fetched =
        Vec::from_iter(fleet.s3.take_requests().into_iter().filter(|seen| seen.is_download()).map(|seen| seen.key));
    let count = |words: &str| fetched.iter().filter(|key| key.contains(words)).count();
    assert_eq!(
        [count(feed_folder(HATS).to_str().unwrap()), count("layers/"), count("events/")],
        [0, 0, 2],
        "{fetched:?}"
    );
    for account in [HATS, APP, "nobody"] {
        assert_fails(replica.client().lookup(account, &[gaid(ANN)]), OTHERS);
    }
    for command in [&["campaigns", "list"][..], &["match", &gaid(ANN)], &["segments"], &["reach", "liveramp/hats:7"]] {
        replica.run(&[command, &["--account", HATS]].concat()).assert(1, OTHERS);
    }
    assert!(!replica.run(&["status"]).assert(0, FEED).stdout.contains("Needs attention"));
    run(segmentd().arg("verify").arg("--data").arg(fleet.site.path("replica"))).assert(0, "all whole");
    drop(replica);
    wait_error(&replica_of(&fleet, "event/sight"), "--accounts names event/sight, which sees no feed");
}

#[test]
fn it_follows_a_change_of_its_accounts_or_of_their_contracts_and_can_become_the_loader() {
    let mut fleet = Fleet::in_s3();
    let loader = loader_of_four_feeds(&mut fleet);
    drop(replica_of(&fleet, ACCOUNT));
    loader.client().write(SITE, vec![change(&gaid(ANN), &["b"], &[], 0)]).unwrap();
    let replica = replica_of(&fleet, &format!("{HATS},{APP}"));
    assert_eq!(replica.lookup(HATS, &[&gaid(ANN)]), ["liveramp/hats:7"]);
    replica.run(&["match", "--account", HATS, &gaid(ANN)]).assert(0, "c1");
    wait_lookup(&replica, APP, &["events/app:a"]);
    assert!(!fleet.site.path("replica").join(feed_folder(FEED)).exists());

    fleet.site.write("segmentd.toml", "[accounts.'liveramp/hats']\nfeeds = ['triton/*/*', 'events/site']\n");
    wait_lookup(&replica, HATS, &["events/site:a", "events/site:b", "triton/Acme/12345:1", "triton/Acme/12345:2"]);
    assert!(files(&fleet.site.path("replica").join(feed_folder(HATS))).is_empty());

    drop(replica);
    drop(replica_of(&fleet, ACCOUNT));
    drop(loader);
    let loader = fleet.loader("replica");
    assert_eq!(events_of(&loader.client(), &gaid(ANN)), "a,b");
    assert_eq!(
        [HATS, APP].map(|account| loader.lookup(account, &[&gaid(ANN)])),
        [["liveramp/hats:7"], ["events/app:a"]]
    );
}

#[test]
fn the_overlay_gives_each_group_its_own_accounts_and_service() {
    let Some(kubectl) = on_path(&["kubectl"]) else { return };
    let overlay = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/kubernetes-groups");
    let ran = run(Command::new(kubectl).arg("kustomize").arg(overlay));
    ran.assert(0, "kind: StatefulSet");
    let of_kind =
        |kind: &str| Vec::from_iter(ran.stdout.split("---\n").filter(|one| one.contains(&format!("\nkind: {kind}\n"))));
    assert_eq!(of_kind("Deployment").len(), 2);
    for (group, accounts) in [("a", "12345,23456"), ("b", "34567,liveramp/shoes")] {
        let has = |kind: &str, words: &str| {
            of_kind(kind).iter().any(|one| one.contains(&format!("segmentd-group: {group}\n")) && one.contains(words))
        };
        assert!(
            has("Deployment", &format!("--accounts={accounts}\n")) && has("Deployment", "name: segmentd-locations-")
        );
        assert!(has("Service", &format!("name: segmentd-{group}\n")));
        assert!(has("HorizontalPodAutoscaler", &format!("kind: Deployment\n    name: segmentd-replica-{group}\n")));
    }
}

//! Samples that release 0.2.0 wrote in store format 2. Every later build must open them, whole.
//!
//! `tests/format-2` is a data folder, and `tests/format-2-published` is what its loader published. Both have Triton's,
//! LiveRamp's and a team's own feeds. Their events, opt-outs, lifts and audit are partly in files and partly in chunks.

use crate::asking::gaid;
use crate::audit::changes;
use crate::format_1::{follow, publish, sample};
use crate::harness::*;

fn site() -> Site {
    let site = Site::new();
    site.settings("[accounts.12345]\nfeeds = ['triton/*/*', 'liveramp/*', 'own/*', 'events/*']\n");
    site
}

#[test]
fn the_sample_of_format_2_opens_with_its_history_and_its_audit() {
    let site = site();
    copy_folder(&sample("format-2"), &site.data());
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(0, "all whole");
    let server = site.serve();
    assert_answers(&server);
    assert_history(&server);
}

#[test]
fn a_replica_follows_the_published_sample_and_a_loader_on_a_new_disk_adopts_it() {
    let site = site();
    copy_folder(&sample("format-2-published"), &site.path("out"));
    let replica = follow(&site);
    wait_until("it has the events' table", || replica.lookup(ACCOUNT, &["cookie:x7"]).len() == 2);
    assert_answers(&replica);
    let loader = publish(&site, &[]).unwrap();
    loader.wait_ready();
    assert_answers(&loader);
    assert_history(&loader);
}

/// Ann and Cat were erased and unerased, which deleted their event `old`. Bob was then erased once more.
#[track_caller]
fn assert_answers(server: &Server) {
    let triton = ["1", "2", "3"].map(|segment| format!("{FEED}:{segment}"));
    let others = ["events/site:new", "liveramp/shoes:7", "liveramp/shoes:8", "own/crm:vip"].map(String::from);
    assert_eq!(server.lookup(ACCOUNT, &[&gaid(ANN)]), [&others[..], &triton].concat());
    assert_eq!(server.lookup(ACCOUNT, &[&gaid(CAT)]), [format!("{FEED}:2")]);
    assert_eq!(server.lookup(ACCOUNT, &["email:ann@example.com"]), ["own/crm:vip"]);
    assert_eq!(server.lookup(ACCOUNT, &["cookie:x7"]), ["events/site:new", "events/site:old"]);
    for erased in [&gaid(BOB), "cookie:aB3"] {
        assert_eq!(server.client().lookup(ACCOUNT, &[erased.into()]).unwrap().restricted, "erased");
    }
    let matched = server.run(&["match", "--account", ACCOUNT, "--json", &gaid(ANN)]).json();
    let campaigns = matched["campaigns"].as_array().unwrap().iter().map(|campaign| &campaign["campaign_id"]);
    assert_eq!(Vec::from_iter(campaigns), ["c1", "c60"]);
}

#[track_caller]
fn assert_history(server: &Server) {
    let audit = changes(server);
    assert_eq!(audit[1..3], ["erase|2 ids|ticket 1", "unerase|2 ids|a slip"]);
    assert_eq!((audit.len(), &*audit[6]), (7, "unerase|1 id|another slip"));
    server.run(&["withdraw", &triton("inc.20270102.001.gaid")]).assert(0, "1 withdrawn");
    assert_eq!(server.lookup(ACCOUNT, &[&gaid(ANN)]).last().unwrap(), &format!("{FEED}:2"));
}

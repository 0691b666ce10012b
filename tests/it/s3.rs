//! An inbox in S3, through the real binary: nothing is lost, skipped or applied twice, whatever S3 does.

use std::fs;
use std::process::Command;

use crate::harness::*;
use crate::s3_server::{Fault, S3Server, Seen};

/// A site whose second inbox is in S3, and has the taxonomy.
struct InS3 {
    site: Site,
    s3: S3Server,
}

#[test]
fn deliveries_past_the_first_page_load_once() {
    let inbox = InS3::new();
    for number in 0..1000 {
        inbox.s3.put(&format!("in/prod/Acme/12345/segments/20270101/.upload-{number}"), "");
    }
    inbox.deliver("full.20270101.001.gaid", format!("{ANN}\t1,2"));
    inbox.s3.put(&format!("inside/{}", triton("full.20270102.001.gaid")), gzip(format!("{ANN}\t9")));
    let first = inbox.load();
    first.assert_state(&triton("full.20270101.001.gaid"), "APPLIED", "").assert_state(TAXONOMY, "APPLIED", "");
    assert_eq!(inbox.s3.take_requests().iter().filter(|seen| seen.is_download()).count(), 2);
    assert_eq!(inbox.load().json()["version"], first.json()["version"]);
    assert!(!inbox.s3.take_requests().iter().any(Seen::is_download));
}

#[test]
fn a_cut_body_is_resumed_and_one_that_keeps_breaking_waits() {
    let (inbox, path) = (InS3::new(), triton("full.20270101.001.gaid"));
    inbox.deliver("full.20270101.001.gaid", (0..5000).map(|number| format!("{}\t1\n", uuid(number))).collect());
    let is_listeners = |seen: &Seen| seen.key.ends_with("gaid.tsv.gz");
    inbox.s3.fail_when(Fault::CutBody, usize::MAX, is_listeners);
    inbox.load().assert_state(&path, "WAITING", "the download broke off");
    inbox.s3.fail_when(Fault::CutBody, 2, is_listeners);
    let report = inbox.load().assert_state(&path, "APPLIED", "").delivery(&path);
    assert_eq!([&report["rows"], &report["listeners_added"]], [5000, 5000]);
}

#[test]
fn an_object_replaced_while_it_is_read_is_loaded_in_its_new_form_only() {
    let (inbox, name) = (InS3::new(), "full.20270101.001.gaid");
    let server = inbox.serve();
    inbox.deliver(name, format!("{ANN}\t1\n{BOB}\t1"));
    inbox.s3.take_requests();
    inbox.s3.fail_when(Fault::StallBody, 1, Seen::is_download);
    std::thread::scope(|scope| {
        let scan = scope.spawn(|| server.reload());
        wait_until("it is being read", || inbox.s3.take_requests().iter().any(Seen::is_download));
        inbox.deliver(name, format!("{ANN}\t2"));
        scan.join().unwrap().assert_state(&triton(name), "WAITING", "replaced or removed while it was read");
    });
    server.reload().assert_state(&triton(name), "APPLIED", "");
    assert_eq!([server.segments(ANN), server.segments(BOB)], ["2", ""]);
}

#[test]
fn while_s3_is_away_or_refuses_lookups_go_on_and_loading_resumes_by_itself() {
    let inbox = InS3::new();
    inbox.deliver("full.20270101.001.gaid", format!("{ANN}\t1"));
    inbox.s3.fail(Fault::Outage);
    inbox.load().assert(1, "s3://partners/in: S3 is unavailable");
    let server = Server::start(inbox.command("serve").args(["--scan-interval", "50ms"]), &inbox.site);
    let says = |words| server.run(&["status", "--json"]).stdout.contains(words);
    wait_until("status says why", || says("S3 is unavailable"));
    assert_eq!(server.get("/health/ready", &[]).0, 503);
    inbox.s3.mend();
    server.wait_ready();

    for (fault, cause, added, before, after) in [
        (Fault::Outage, "S3 is unavailable", 2, "1", "1,2"),
        (Fault::RefuseCredentials, "S3 refused the credentials", 3, "1,2", "1,2,3"),
    ] {
        inbox.s3.fail(fault);
        wait_until("status says why", || says(cause));
        inbox.deliver(&format!("inc.20270102.00{}.gaid", added - 1), format!("+{ANN}\t{added}"));
        assert_eq!(server.segments(ANN), before);
        inbox.s3.mend();
        wait_until("the delivery is loaded", || server.segments(ANN) == after);
        wait_until("status no longer says it", || !says(cause));
    }
}

#[test]
fn missing_or_wrong_credentials_are_named() {
    let inbox = InS3::new();
    run(inbox.command("load").env("AWS_SECRET_ACCESS_KEY", "wrong")).assert(1, "S3 refused the credentials");
    run(inbox.command("load").env_remove("AWS_ACCESS_KEY_ID")).assert(1, "no AWS credentials could be loaded");
}

impl InS3 {
    fn new() -> InS3 {
        let (site, s3) = (Site::with_taxonomy(), S3Server::start());
        s3.put(&format!("in/{TAXONOMY}"), fs::read(site.inbox().join(TAXONOMY)).unwrap());
        site.remove(TAXONOMY);
        InS3 { site, s3 }
    }

    fn deliver(&self, name: &str, rows: String) {
        self.s3.put(&format!("in/{}", triton(name)), gzip(rows));
    }

    fn command(&self, name: &str) -> Command {
        let mut command = self.site.command(name);
        self.s3.configure(&mut command).args(["--inbox", &self.s3.location("in")]);
        command
    }

    fn load(&self) -> Ran {
        run(self.command("load").arg("--json"))
    }

    /// One that has ended its first scan.
    fn serve(&self) -> Server {
        let server = Server::start(self.command("serve").args(["--scan-interval", "1h"]), &self.site);
        server.wait_ready();
        server.client().reload().unwrap();
        server
    }
}

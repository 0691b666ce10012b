//! Buckets as partners have them: in other accounts and regions, behind roles, open for one prefix, and partly archived.

use std::process::Command;

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};

use crate::asking::{SHOES, gaid, rows, shoes};
use crate::harness::*;
use crate::partners::liveramp;
use crate::s3_server::{BUCKET, Fault, S3Server, Seen};

/// A command whose own AWS identity is that of `home`.
fn command(site: &Site, name: &str, home: &S3Server, inboxes: &[String]) -> Command {
    let mut command = site.command(name);
    home.configure(&mut command).args(inboxes.iter().flat_map(|inbox| ["--inbox", inbox]));
    command
}

#[test]
fn one_server_reads_buckets_that_each_have_their_own_credentials() {
    let (site, home) = (Site::new(), S3Server::start());
    let (by_profile, by_role) = (S3Server::with_key("profile-key"), S3Server::with_key("role-key"));
    for (part, s3) in [&home, &by_profile, &by_role].into_iter().enumerate() {
        s3.put(&shoes("aaid", part), gzip(format!("{ANN}\t{part}\n")));
    }
    home.fail_when(Fault::GrantRole("role-key"), usize::MAX, |seen| seen.method == http::Method::POST);
    by_role.fail_when(Fault::RefuseCredentials, usize::MAX, |seen| !seen.agrees_to_pay);
    let keys = site.write(
        "credentials",
        "[acme]\naws_access_key_id = profile-key\naws_secret_access_key = secret-of-profile-key\n",
    );
    let inboxes = [
        home.location(""),
        format!("{}?endpoint={}&profile=acme", home.location(""), by_profile.url()),
        format!(
            "{}?endpoint={}&role=arn:aws:iam::1:role/r&external_id=us&requester_pays=true",
            home.location(""),
            by_role.url()
        ),
    ];
    let server =
        Server::start(command(&site, "serve", &home, &inboxes).env("AWS_SHARED_CREDENTIALS_FILE", keys), &site);
    server.reload().assert(0, "");
    assert_eq!(server.lookup(SHOES, &[&gaid(ANN)]), ["liveramp/shoes:0", "liveramp/shoes:1", "liveramp/shoes:2"]);
    drop(server);

    let as_home = [format!("{}?endpoint={}", home.location(""), by_profile.url())];
    run(&mut command(&site, "load", &home, &as_home)).assert(1, "S3 refused the credentials");
}

#[test]
fn a_bucket_in_another_region_is_followed_there_once() {
    for fault in [Fault::Redirect("eu-west-1"), Fault::WrongRegion("eu-west-1")] {
        let (site, s3) = (Site::new(), S3Server::start());
        s3.put(&shoes("aaid", 1), gzip(rows(1, "1")));
        let is_misdirected = |seen: &Seen| !seen.signed_for.contains("/eu-west-1/");
        s3.fail_when(fault, usize::MAX, is_misdirected);
        run(&mut command(&site, "load", &s3, &[s3.location("")])).assert(0, "1 applied");
        assert_eq!(s3.take_requests().iter().filter(|seen| is_misdirected(seen)).count(), 1);
    }
}

#[test]
fn credentials_for_one_prefix_read_it_once_the_inbox_says_where_it_lies() {
    let (site, s3, full) = (Site::with_taxonomy(), S3Server::start(), triton("full.20270101.001.gaid"));
    s3.put(&full, gzip(format!("{ANN}\t1\n")));
    s3.fail_when(Fault::RefuseCredentials, usize::MAX, |seen| {
        !seen.key.starts_with("prod/Acme/") && !seen.query.contains("prefix=prod%2FAcme%2F")
    });
    let load = |inbox: &str| run(command(&site, "load", &s3, &[s3.location(inbox)]).arg("--json"));
    load("").assert(1, "S3 refused the credentials");
    load("prod/Acme").assert_state(full.trim_start_matches("prod/Acme/"), "UNRECOGNIZED", "?at=prod/Acme");
    load("prod/Acme?at=prod/Acme").assert_state(&full, "APPLIED", "");
    run(s3.configure(&mut segmentd()).args(["check", &s3.location("prod/Acme?at=prod/Acme"), "--now", &site.now]))
        .assert(0, &full);
    assert_eq!(site.serve().segments(ANN), "1");
}

#[test]
fn an_archived_object_is_passed_over_if_it_cannot_matter_and_else_held_until_it_is_restored() {
    let (site, s3) = (Site::new(), S3Server::start());
    let [old, recent, unwanted, new] =
        ["20260101", "20261220", "20261221", "20270102"].map(|day| liveramp("shoes", "aaid", day));
    for (segment, path) in [&old, &recent, &unwanted, &new].into_iter().enumerate() {
        s3.put(path, gzip(format!("{ANN}\t{segment}\n")));
    }
    s3.fail_when(Fault::Archived, usize::MAX, |seen| seen.key.contains("_2026"));
    let server = Server::start(&mut command(&site, "serve", &s3, &[s3.location("")]), &site);
    server.wait_ready();
    let version = server.reload().json()["version"].clone();
    server.run(&["status", "--json"]).assert_state(&old, "EXPIRED", "").assert_state(&recent, "HELD", "archived");
    server.run(&["release", &recent]).assert(1, "HELD");
    assert_eq!(server.reload().json()["version"], version);
    server.run(&["withdraw", &unwanted]).assert(0, "WITHDRAWN");

    s3.mend();
    server.reload().assert(0, "").assert_state(&recent, "APPLIED", "");
    assert_eq!(server.lookup(SHOES, &[&gaid(ANN)]), ["liveramp/shoes:1", "liveramp/shoes:3"]);
}

#[test]
fn a_multipart_upload_settles_from_when_it_is_first_listed_and_not_from_its_start() {
    let (site, s3, path) = (Site::with_taxonomy(), S3Server::start(), triton("full.20270101.001.gaid"));
    site.settings("[feeds.'triton/*/*']\nfull = 'replace-all'\nsettle = '2s'");
    let client = s3.client();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let id = client.create_multipart_upload().bucket(BUCKET).key(&path).send().await.unwrap().upload_id.unwrap();
        let part = client
            .upload_part()
            .bucket(BUCKET)
            .key(&path)
            .upload_id(&id)
            .part_number(1)
            .body(gzip(rows(1, "1")).into());
        let part = CompletedPart::builder().part_number(1).set_e_tag(part.send().await.unwrap().e_tag).build();
        let parts = CompletedMultipartUpload::builder().parts(part).build();
        client
            .complete_multipart_upload()
            .bucket(BUCKET)
            .key(&path)
            .upload_id(id)
            .multipart_upload(parts)
            .send()
            .await
            .unwrap();
    });
    let dated = s3.bucket("").find(&path).unwrap().unwrap().changed;
    wait_until("its own date has settled", || dated.elapsed().unwrap().as_secs() > 2);
    let load = || run(command(&site, "load", &s3, &[s3.location("")]).arg("--json"));
    load().assert_state(&path, "WAITING", "none has changed for 2 s");
    wait_until("it has settled", || load().delivery(&path)["state"] == "APPLIED");
}

//! Triton's files, from the inbox to an answer, through the real binary.

use std::fs;

use crate::harness::*;

#[test]
fn rows_shaped_like_the_specs_examples_load_and_answer() {
    let site = Site::new();
    let header = "Segment ID\tSegment Name\tPrice\tCompany\tSegment Category\tStatus";
    site.deliver(
        TAXONOMY,
        format!(
            "{header}\n111\tAge > 25-30\t1.40\tTriton Digital\tAge\tActive\n222\tB\t2\tActive\n333\tC\t0\tInactive"
        ),
    );
    let (full, inc) = (triton("full.20270101.001.cookie"), triton("inc.20270102.001.cookie"));
    site.deliver(&full, format!("listener-id   segment-ids\n{ANN}   111,333,444"));
    site.deliver(
        &inc,
        format!("listener-id   segment-ids\n+{ANN}   222,333\n+6158409-e724-b35b-7f8b-76f935c39eef   111"),
    );

    let report = site.load();
    assert_eq!(report.code, 0);
    assert_eq!(report.delivery(&full)["unknown_segment_ids"], serde_json::json!(["444"]));
    let inc = report.delivery(&inc);
    assert_eq!([&inc["rows"], &inc["listeners_added"], &inc["listeners_changed"]], [2, 1, 1]);

    let (server, ann) = (site.serve(), format!("cookie:{}", ANN.to_uppercase()));
    assert_eq!(server.lookup(ACCOUNT, &[&ann]), [format!("{FEED}:111"), format!("{FEED}:222")]);
    assert_eq!(server.lookup(ACCOUNT, &["cookie:6158409-e724-b35b-7f8b-76f935c39eef"]), [format!("{FEED}:111")]);
    let explained = server.run(&["lookup", "--account", ACCOUNT, "--explain", &ann]);
    for words in
        ["Age > 25-30", "$1.40", "2027-02-06", "hidden: inactive in the taxonomy", "hidden: missing from the taxonomy"]
    {
        explained.assert(0, words);
    }
}

#[test]
fn a_restart_with_an_empty_inbox_answers_the_same_to_the_second_of_expiry() {
    let mut site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1,2"));
    assert_eq!(site.load().code, 0);
    fs::remove_dir_all(site.inbox().join("prod")).unwrap();
    for (now, segments) in
        [("2027-02-05T23:59:59Z", "1,2"), ("2027-02-06T00:00:00Z", ""), ("2027-01-03T00:00:00Z", "1,2")]
    {
        site.now = now.into();
        assert_eq!(site.serve().segments(ANN), segments, "{now}");
    }
}

#[test]
fn a_faulty_file_is_rejected_whole_and_other_feeds_load_on() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    let server = site.serve();
    let whole = gzip((0..5000).map(|n| format!("{ANN}\t2\n{}\t3\n", uuid(n))).collect::<String>());
    let mut flipped = whole.clone();
    flipped[whole.len() - 6] ^= 1;
    let mut random = fastrand::Rng::with_seed(1);
    let faulty = [
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (flipped, "corrupt"),
        (vec![], "zero bytes"),
        ((0..1 << 20).map(|_| random.u8(..)).collect(), "not text"),
        (gzip(format!("{ANN},2,3")), "comma"),
        (gzip(format!("+{ANN}\t2\n-{BOB}\t2")), "misnamed"),
        (gzip(vec![b'7'; 2 << 20]), "1 MiB"),
    ];
    let paths: Vec<_> = (1..=faulty.len()).map(|volume| triton(&format!("full.20270102.{volume}.gaid"))).collect();
    paths.iter().zip(&faulty).for_each(|(path, (bytes, _))| site.deliver_bytes(path, bytes));
    site.deliver("liveramp/onboarding/shoes/lr_aaid_segments_20270102_120000_1_part001.gz", format!("{ANN}\t9"));

    let report = server.reload();
    assert_eq!(report.code, 1);
    paths.iter().zip(faulty).for_each(|(path, (_, cause))| _ = report.assert_state(path, "REJECTED", cause));
    assert_eq!((server.segments(ANN), server.segments(&uuid(0))), ("1".into(), "".into()));
    assert_eq!(server.lookup("liveramp/shoes", &[&format!("gaid:{ANN}")]), ["liveramp/shoes:9"]);

    site.deliver_bytes(&paths[0], whole);
    paths[1..].iter().for_each(|path| site.remove(path));
    assert_eq!((server.reload().code, server.segments(ANN)), (0, "2".into()));
}

#[test]
fn bad_rows_are_counted_by_cause_and_too_many_hold_the_file() {
    let site = Site::with_taxonomy();
    let (some, many) = (triton("full.20270101.001.gaid"), triton("full.20270101.002.gaid"));
    // Far enough apart to be parsed in different chunks.
    let good: String = (0..20_000).map(|n| format!("{}\t1\r\n", uuid(n))).collect();
    site.deliver(&some, format!("nonsense\t1\r\n{good}nonsense\t1\r\nnull\t1"));
    site.deliver(&many, format!("{ANN}\t1\n{BOB}\n{CAT}\n"));
    let report = run(&mut site.command("load"));
    report.assert(1, "20,003 rows, 2 bad; 20,000 listeners added, 0 changed");
    report
        .assert(1, "2 bad: the id is not 16 to 64 hex digits (lines 1, 20002)")
        .assert(1, "1 skipped: the id is a placeholder");
    site.load().assert_state(&many, "HELD", "2 of 3 rows cannot be read; line 2: nothing follows the id");
}

#[test]
fn old_early_and_strange_files_are_explained() {
    let site = Site::with_taxonomy();
    let (old, early) = (triton("full.20220803.001.gaid"), triton("full.20270104.001.gaid"));
    let (stranger, preprod) = ("prod/Acme/12345/segments/notes.txt", "preprod/Acme/12345/x");
    [&old, &early, stranger, preprod].iter().for_each(|path| site.deliver(path, format!("{ANN}\t1")));
    let report = site.load();
    report.assert(1, "already expired").assert(1, "--now 2022-08-03");
    report.assert_state(&early, "WAITING", "applied from 2027-01-03").assert_state(
        stranger,
        "UNRECOGNIZED",
        "prod/PROVIDER",
    );
    assert!(!report.stdout.contains("preprod"));
}

#[test]
fn a_scan_that_finds_nothing_new_writes_nothing_and_the_same_content_changes_nothing() {
    let site = Site::with_taxonomy();
    let path = triton("full.20270101.001.gaid");
    site.deliver(&path, format!("{ANN}\t1"));
    site.load();
    let stamps = || {
        files(&site.data())
            .into_iter()
            .map(|file| (file.metadata().unwrap().modified().unwrap(), file))
            .collect::<Vec<_>>()
    };
    let before = stamps();
    assert_eq!(site.load().json()["deliveries"], serde_json::json!([]));
    assert_eq!(stamps(), before);

    site.deliver_bytes(&path, format!("{ANN}\t1"));
    site.load().assert_state(&path, "APPLIED", "");
    site.deliver(&path, "listener-id\tsegment-ids\n");
    site.load().assert_state(&path, "HELD", "no rows");
    assert_eq!(site.serve().segments(ANN), "1");
}

#[test]
fn a_days_full_files_replace_all_together() {
    let site = Site::with_taxonomy();
    let settings =
        |settle| site.settings(&format!("[feeds.'triton/Acme/*']\nfull = 'replace-all'\nsettle = '{settle}'"));
    settings("0s");
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{BOB}\t1\n{CAT}\t1"));
    let server = site.serve();
    let answers = || [ANN, BOB, CAT].map(|id| server.segments(id)).join(" ");
    let [one, two, three] = [1, 2, 3].map(|volume| triton(&format!("full.20270102.00{volume}.gaid")));

    settings("1h");
    site.deliver(&one, format!("{ANN}\t2"));
    server.reload().assert_state(&one, "WAITING", "until none has changed");
    settings("0s");
    server.reload().assert_state(&one, "HELD", "would drop 2 of 3");
    site.deliver(&three, format!("{BOB}\t2"));
    server.reload().assert_state(&one, "HELD", "volume 2 is missing").assert_state(&three, "HELD", "volume 2");
    site.deliver_bytes(&two, &gzip("x")[..12]);
    server.reload().assert_state(&one, "HELD", &two).assert_state(&two, "REJECTED", "cut short");
    assert_eq!(answers(), "1 1 1");

    site.deliver(&two, "");
    assert_eq!((server.reload().code, answers()), (0, "2 2 ".into()));
    server.run(&["withdraw", &three]).assert(0, "3 withdrawn");
    assert_eq!((server.reload().code, answers()), (0, "1 1 1".into()));
    server.run(&["release", &one]).assert(0, "3 applied");
    assert_eq!(answers(), "2 2 ");
}

#[test]
fn a_data_folder_has_one_process_and_one_environment() {
    let site = Site::with_taxonomy();
    let server = site.serve();
    site.load().assert(1, "another segmentd is using the data folder");
    drop(server);
    site.settings("environment = 'preprod'");
    site.load().assert(2, "holds prod data");
    fs::remove_dir_all(site.data()).unwrap();
    site.deliver(&TAXONOMY.replace("prod", "preprod"), "1\tOne\t1\tActive");
    assert_eq!(site.load().json()["deliveries"].as_array().unwrap().len(), 1);
}

#[test]
fn the_first_inbox_that_has_a_path_owns_it_even_while_it_is_away() {
    let site = Site::with_taxonomy();
    let path = triton("full.20270101.001.gaid");
    site.deliver(&path, format!("{ANN}\t1"));
    site.write(&format!("second/{path}"), format!("{ANN}\t2"));
    let server = Server::start(site.command("serve").arg("--inbox").arg(site.path("second")), &site);
    server.wait_ready();
    fs::rename(site.inbox(), site.path("moved")).unwrap();
    server.reload().assert(1, "inbox");
    assert_eq!(server.segments(ANN), "1");
}

//! Opt-outs, through the real binary.

use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader};
use segmentd::model::{Clock, Environment, Id, Key};
use segmentd::store::{Store, Tuning, feed_folder};
use segmentd::system::Step;

use crate::asking::*;
use crate::harness::*;
use crate::steps::watch;

/// How many of the feeds' files have a listener's key.
fn files_with(site: &Site, listener: &str) -> usize {
    // In an entry's header, whole bytes of the key start at its fourth bit.
    let key = ((Id::parse(gaid(listener).as_bytes()).unwrap().key.0 >> 3) as u64).to_le_bytes();
    let has_key = |file: &_| std::fs::read(file).unwrap().windows(8).any(|bytes| bytes == key);
    files(&site.data().join("feeds")).into_iter().filter(has_key).count()
}

fn everywhere() -> Site {
    let site = Site::with_taxonomy();
    site.settings(BOTH_FEEDS);
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{BOB}\t2\n{}", rows(40, "9")));
    site.deliver(&triton("full.20270101.001.idfa"), format!("{ANN}\t3"));
    site.deliver(&triton("full.20270101.001.cookie"), "crumb\t4");
    site.deliver(&shoes("maid", 1), format!("{ANN}\tboots"));
    site
}

#[track_caller]
fn assert_only_ann_is_gone(server: &Server) {
    let client = server.client();
    let ids = [gaid(ANN), format!("idfa:{ANN}"), format!("maid:{ANN}"), gaid(BOB), "cookie:crumb".into()];
    assert_eq!(each(&client, ACCOUNT, &ids).unwrap(), ["", "", "", "2", "4"]);
    let with_cookie = ["cookie:crumb".into(), gaid(ANN)];
    assert_eq!(client.lookup(ACCOUNT, &with_cookie).unwrap().feeds, []);
    assert_eq!(is_member(&client, &with_cookie, &[format!("{FEED}:4")]).unwrap().members, [false]);
    let explained = client.explain(ACCOUNT, &with_cookie).unwrap();
    assert!(explained.erased && explained.segments.is_empty());
}

#[test]
fn an_erased_listener_has_no_segments_whatever_happens_next() {
    let site = everywhere();
    let server = site.serve();
    server.run(&["erase", &format!("idfa:{}", ANN.to_uppercase().replace('-', ""))]).assert(0, "Erased 1 id.");
    assert_only_ann_is_gone(&server);
    let later = triton("inc.20270102.001.gaid");
    site.deliver(&later, format!("+{ANN}\t5"));
    site.deliver(&shoes("aaid", 2), format!("{ANN}\tclogs"));
    let commands: [&[&str]; 5] =
        [&["reload"], &["withdraw", &later], &["release", &later], &["rebuild", FEED], &["drop", SHOES]];
    for args in commands {
        assert_eq!(server.run(args).code, 0);
        assert_only_ann_is_gone(&server);
    }
    drop(server);
    assert_only_ann_is_gone(&site.serve());
}

#[test]
fn a_listener_can_opt_out_before_any_feed_has_them() {
    let site = everywhere();
    let server = site.serve();
    assert_eq!(server.client().erase(vec![gaid(CAT)]).unwrap().erased, 1);
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{CAT}\t5\n+{BOB}\t5"));
    assert_eq!((server.reload().code, &*server.segments(CAT), &*server.segments(BOB)), (0, "", "2,5"));
}

#[test]
fn unreadable_lines_fail_the_command_after_the_others_are_erased() {
    let site = everywhere();
    let server = site.serve();
    let text = format!("\u{feff}id\r\n{BOB}\r\n\r\ncookie:crumb,2027-01-01\r\n\"gaid:{ANN}\"\r\ngaid:{}", uuid(1));
    let ran = server.run(&["erase", "--file", site.write("ids.gz", gzip(text)).to_str().unwrap()]);
    for words in ["Erased 2 ids.", "does not start with a type", "(line 2)", "more than one cell (line 4)"] {
        ran.assert(1, words);
    }
    assert!(!ran.stdout.contains(BOB));
    assert_only_ann_is_gone(&server);

    let answer = server.client().erase(vec![gaid(&uuid(2)), BOB.into(), gaid(ANN)]).unwrap();
    assert_eq!((answer.erased, answer.ignored.len(), answer.ignored[0].index), (2, 1, 1));
    assert_eq!(each(&server.client(), ACCOUNT, &gaids(4)).unwrap(), ["9", "", "", "9"]);
    server.run(&["erase", "--file", site.path("missing").to_str().unwrap()]).assert(1, "missing");
}

#[test]
fn a_file_of_more_ids_than_one_call_takes_is_erased_whole() {
    let site = everywhere();
    let server = site.serve();
    let file = site.write("ids", (0..100_000).map(|n| format!("cookie:{n}x\n")).collect::<String>() + &gaid(ANN));
    assert_eq!(server.run(&["erase", "--json", "--file", file.to_str().unwrap()]).json()["erased"], 100_001);
    assert_only_ann_is_gone(&server);
}

#[test]
fn entries_are_off_the_disk_after_the_next_daily_fold() {
    let mut site = everywhere();
    site.settings(&format!("history_days = 1\n{BOTH_FEEDS}"));
    let load_on = |site: &mut Site, day: u32| {
        site.now = format!("2027-01-0{day}T12:00:00Z");
        assert_eq!(site.load().code, 0);
    };
    (2..=4).for_each(|day| load_on(&mut site, day));
    // She is now in checkpoints, and will also be in a live run and a withdrawn one.
    let withdrawn = triton("inc.20270104.002.gaid");
    site.deliver(&triton("inc.20270104.001.gaid"), format!("+{ANN}\t5"));
    site.deliver(&withdrawn, format!("+{ANN}\t6\n+{CAT}\t6"));
    let server = site.serve();
    assert_eq!((server.run(&["withdraw", &withdrawn]).code, server.run(&["erase", &gaid(ANN)]).code), (0, 0));
    drop(server);

    assert!(files_with(&site, ANN) >= 5);
    load_on(&mut site, 5);
    assert_eq!((files_with(&site, ANN), files_with(&site, BOB) > 0), (0, true));
    let server = site.serve();
    assert_eq!((server.run(&["release", &withdrawn]).code, &*server.segments(CAT)), (0, "6"));
    assert_only_ann_is_gone(&server);
    assert_eq!((server.run(&["rebuild", FEED]).code, files_with(&site, ANN)), (0, 0));
}

#[test]
fn a_daily_fold_that_is_cut_short_takes_entries_off_the_disk_at_the_next_start() {
    let mut cut_short = 0;
    for step in (0..).step_by(3) {
        let mut site = everywhere().in_memory();
        site.serve().run(&["erase", &gaid(ANN)]).assert(0, "Erased 1 id.");
        site.now = "2027-01-03T12:00:00Z".into();
        if run(site.command("load").env("FAILPOINTS", format!("disk={step}*off->return(crash)"))).code == 0 {
            break;
        }
        cut_short += usize::from(files_with(&site, ANN) > 0);
        assert_eq!((site.load().code, files_with(&site, ANN)), (0, 0), "step {step}");
    }
    assert!(cut_short > 5);
}

#[test]
fn entries_leave_the_disk_whichever_file_of_their_feed_is_damaged() {
    for ending in ["state", "table", "run", "ids"] {
        let mut site = everywhere();
        site.serve().run(&["erase", &gaid(ANN)]).assert(0, "Erased 1 id.");
        let spoiled =
            files(&site.data().join(feed_folder(SHOES))).into_iter().find(|file| file.extension().unwrap() == ending);
        // The last byte is part of the checksum, so her key stays in the file.
        let spoiled = spoiled.unwrap();
        flip_a_bit(&spoiled, spoiled.metadata().unwrap().len() as usize - 1);
        site.now = "2027-01-03T12:00:00Z".into();
        site.load().assert(1, "is damaged");
        assert_eq!(files_with(&site, ANN), 0, "{ending}");
        let server = site.serve();
        server.run(&["rebuild", SHOES, "--force"]).assert(0, "1 applied");
        assert_only_ann_is_gone(&server);
    }
}

#[test]
fn erase_and_drop_work_on_a_full_disk() {
    let site = everywhere();
    let store = Store::open(&site.data(), Environment::Prod, Clock::fixed(1_798_891_200), Tuning::default()).unwrap();
    let inbox = Bucket::open(site.inbox().to_str().unwrap()).unwrap();
    let (loader, config) = (Loader::new(store.into(), vec![inbox], Default::default()), Config::default());
    assert!(loader.scan(&config).errors.is_empty());
    let (data, disk_bytes) = (site.data(), bytes_in(&site.data()));
    let _full = watch(&site.data(), move |step, _| match step {
        Step::Grow(bytes) if bytes_in(&data) + bytes > disk_bytes => Err(std::io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });

    site.deliver(&shoes("aaid", 2), rows(2_000, "clogs"));
    for listener in gaids(20) {
        assert!(loader.scan(&config).errors[0].contains("no storage space"));
        loader.store().log().erase(&[Id::parse(listener.as_bytes()).unwrap().key], None).unwrap();
    }
    // Each holds a lock that the other needs, so neither may hold the reserve meanwhile.
    std::thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|key| loader.store().log().erase(&[Key(key)], None).unwrap()));
        loader.drop_feed(&config, SHOES).unwrap();
    });
    drop(loader);
    let server = site.serve();
    assert_eq!([&uuid(19), &uuid(20), ANN].map(|listener| server.segments(listener)), ["", "9", "1"]);
}

#[test]
fn a_uuid_or_a_hash_is_erased_under_every_type_and_in_either_case() {
    let (site, hash) = (Site::new(), "ab12".repeat(16));
    site.settings("[feeds.'liveramp/*']\nid_types = { ios = 'ios', hem = 'hem' }");
    let stored = [("aaid", ANN), ("cookie", ANN), ("ios", ANN), ("hem", &hash.to_uppercase()), ("cookie", &hash)];
    for (part, (id_type, id)) in stored.iter().enumerate() {
        site.deliver(&crate::asking::shoes(id_type, part), format!("{id}\t1\n"));
    }
    let server = site.serve();
    let served = || stored.map(|(id_type, id)| server.lookup("liveramp/shoes", &[&format!("{id_type}:{id}")]).len());
    assert_eq!(served(), [1; 5]);
    let erased =
        server.run(&["erase", &format!("idfa:{}", ANN.to_uppercase()), &format!("hem:{hash}"), &format!("gaid:{BOB}")]);
    erased.assert(0, "Erased 3 ids.\nFound in some feed: 2 ids.");
    assert_eq!(served(), [0; 5]);
}

#[test]
fn an_erase_that_may_have_missed_its_listener_is_recorded_and_fails() {
    let site = Site::new();
    site.deliver(&crate::asking::shoes("aaid", 1), format!("{ANN}\t1\n"));
    site.deliver(&crate::asking::shoes("cookie", 1), "abc\t1\ndef\t1\nghi\t1\nwith space\t1\n");
    let server = site.serve();
    let served = |id: &str| server.lookup("liveramp/shoes", &[id]).len();

    server.run(&["erase", &format!("giad:{ANN}")]).assert(1, "no feed has the id's type").assert(1, "Erased 0 ids.");
    assert_eq!(served(&format!("gaid:{ANN}")), 0);
    for id in ["cookie:\"abc\"", "cookie:'def'", "cookie:with space"] {
        server.run(&["erase", id]).assert(0, "Found in some feed: 1 id.");
    }
    assert_eq!(["cookie:abc", "cookie:def"].map(served), [0, 0]);
    for line in [
        "cookie:ghi 2027-01-02",
        "cookie:ghi|asked",
        "cookie:cookie:ghi",
        "cookie:“ghi”",
        &format!("cookie:{{{BOB}}}"),
        &format!("cookie:{}", &BOB[1..]),
        &format!("rida:{}", &BOB[1..]),
        &format!("email_sha256:{}", "a1".repeat(16)),
        "cookie:1.2E+18",
        "cookie:ghi,asked",
        &gaid(&BOB[1..]),
    ] {
        let file = site.write("list.txt", format!("cookie:abc\n{line}\n"));
        server.run(&["erase", "--file", file.to_str().unwrap()]).assert(1, "(line 2)").assert(1, "Erased 1 id.");
    }
    let answer = server.client().erase(vec!["cookie:abc".into(), "cokie:ghi".into()]).unwrap();
    assert_eq!((answer.erased, answer.found, answer.doubtful[0].index), (2, Some(1), 1));
}

#[test]
fn an_erase_reaches_other_spellings_held_files_and_what_a_partners_word_means() {
    let (site, shoes) = (Site::new(), crate::asking::shoes);
    site.settings("[feeds.'liveramp/*']\nid_types = { ramp = 'ramp_id' }");
    site.deliver(&shoes("cookie", 1), format!("{}\t1\n{BOB}\t1\n", ANN.replace('-', "")));
    site.deliver(&shoes("ios", 1), format!("{ANN}\t1\n"));
    site.deliver(&shoes("ramp", 1), "XY1\t1\n");
    let server = site.serve();
    let ids = [&*gaid(ANN), &format!("cookie:{}", BOB.replace('-', "")), "ramp:XY1", &format!("maid:{CAT}")];
    server.run(&[&["erase"][..], &ids].concat()).assert(0, "Found in some feed: 3 ids.");
    site.deliver(&shoes("vida", 1), format!("{CAT}\t1\n"));
    server.reload();
    server.run(&["release", &shoes("ios", 1)]).assert(0, "APPLIED");
    for id in [
        &*format!("cookie:{}", ANN.replace('-', "")),
        &format!("cookie:{BOB}"),
        &format!("ios:{ANN}"),
        "ramp_id:XY1",
        &format!("vida:{CAT}"),
    ] {
        assert_eq!(server.lookup("liveramp/shoes", &[id]), [""; 0], "{id}");
    }
    server.run(&["erase", "gaid:nan"]).assert(1, "Erased 0 ids.");
}

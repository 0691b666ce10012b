//! Stories in which a feed's past decides what becomes of a delivery, or of a rebuild.

use crate::harness::*;
use crate::partners::{CAFE, DAY, part, ping, with_places};

const REPLACE_ALL: &str = "[feeds.'triton/*/*']\nfull = 'replace-all'\nsettle = '0s'";

/// Loads once on each of these days of January 2027.
fn pass(site: &mut Site, days: std::ops::RangeInclusive<u32>) {
    for day in days {
        site.now = format!("2027-01-{day:02}T12:00:00Z");
        assert_eq!(site.load().code, 0);
    }
}

#[test]
fn a_cut_resend_does_not_bring_half_of_a_withdrawn_day_back() {
    let site = Site::with_taxonomy();
    site.settings(REPLACE_ALL);
    let [one, two] = [1, 2].map(|volume| triton(&format!("full.20270102.{volume}.gaid")));
    site.deliver(&triton("full.20270101.1.gaid"), format!("{ANN}\t1\n{BOB}\t1"));
    site.deliver(&one, format!("{ANN}\t2"));
    site.deliver(&two, format!("{BOB}\t2"));
    let server = site.serve();
    server.run(&["withdraw", &one]).assert(0, "2 withdrawn");
    site.deliver_bytes(&one, &gzip("x")[..12]);
    server.reload().assert_state(&one, "REJECTED", "cut short");
    site.deliver(&one, format!("{ANN}\t2"));
    assert_eq!((server.reload().code, server.segments(ANN), server.segments(BOB)), (0, "1".into(), "1".into()));
}

#[test]
fn a_wrong_clock_does_not_make_rebuild_forget_what_has_left_the_inbox() {
    let (mut site, path) = (Site::with_taxonomy(), triton("full.20270101.1.gaid"));
    site.settings("history_days = 2");
    site.deliver(&path, format!("{ANN}\t1"));
    pass(&mut site, 2..=5);
    site.remove(&path);
    site.now = "2028-01-05T12:00:00Z".into();
    site.load();
    pass(&mut site, 6..=6);
    site.serve().run(&["rebuild", FEED]).assert(1, &path);
}

#[test]
fn rebuild_misses_a_taxonomy_that_a_withdrawn_one_had_overridden() {
    let (mut site, later) = (Site::with_taxonomy(), TAXONOMY.replace("20270101", "20270104"));
    site.settings("history_days = 1");
    pass(&mut site, 2..=4);
    site.remove(TAXONOMY);
    site.deliver(&later, (1..=9).map(|id| format!("{id}\tOff\t0\tInactive\n")).collect::<String>());
    pass(&mut site, 4..=5);
    let server = site.serve();
    server.run(&["withdraw", &later]).assert(0, "1 withdrawn");
    server.run(&["rebuild", FEED]).assert(1, TAXONOMY);
}

#[test]
fn rebuild_takes_in_a_withdrawn_files_late_correction() {
    let (mut site, first) = (Site::with_taxonomy(), triton("full.20270101.1.gaid"));
    site.settings("history_days = 1");
    site.deliver(&first, format!("{ANN}\t1"));
    site.deliver(&triton("full.20270102.1.gaid"), format!("{BOB}\t1"));
    site.serve().run(&["withdraw", &first]).assert(0, "1 withdrawn");
    pass(&mut site, 3..=5);
    site.deliver(&first, format!("{ANN}\t2"));
    let server = site.serve();
    server.reload().assert_state(&first, "REJECTED", "too late");
    server.run(&["rebuild", FEED]).assert(0, "3 applied");
    assert_eq!(server.segments(ANN), "2");
}

#[test]
fn the_share_that_a_day_drops_is_that_of_its_own_day() {
    let site = Site::with_taxonomy();
    site.settings(REPLACE_ALL);
    site.deliver(&triton("full.20261120.1.gaid"), format!("{ANN}\t1\n{BOB}\t1"));
    site.deliver(&triton("inc.20261201.1.gaid"), format!("+{CAT}\t1"));
    site.deliver(&triton("full.20261210.1.gaid"), format!("{ANN}\t2\n{BOB}\t2"));
    assert_eq!(site.load().code, 0);
    let server = site.serve();
    assert_eq!([ANN, CAT].map(|id| server.segments(id)), ["2", ""]);
}

#[test]
fn placeholders_do_not_pass_for_good_rows() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.1.gaid"));
    site.deliver(&path, format!("{ANN}\t1"));
    let server = site.serve();
    for (text, state) in [("nonsense\t1\nnull\t1", "REJECTED"), ("null\t1", "HELD")] {
        site.deliver(&path, text);
        server.reload().assert_state(&path, state, "Its earlier self stays");
    }
    assert_eq!(server.segments(ANN), "1");
}

#[test]
fn cookies_in_the_second_column_are_held_and_not_stored() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.1.cookie"));
    site.deliver(&path, format!("1,2\t{ANN}\n3\t{BOB}\n"));
    site.load().assert_state(&path, "HELD", "swap the two columns");
    assert!(
        files(&site.data()).iter().all(|file| !String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(ANN))
    );
}

#[test]
fn a_folder_that_cannot_be_listed_still_owns_its_paths() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.1.gaid"));
    site.deliver(&path, format!("{ANN}\t1"));
    site.write(&format!("second/{path}"), format!("{ANN}\t2"));
    let load = || run(site.command("load").arg("--inbox").arg(site.path("second")));
    load().assert(0, "2 applied");
    let folder = site.inbox().join("prod/Acme");
    std::fs::remove_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(site.path("unmounted"), folder).unwrap();
    load().assert(1, "Nothing new");
}

#[test]
fn a_new_groundtruth_feed_has_its_places_while_another_inbox_is_away() {
    let site = with_places();
    assert_eq!(site.load().code, 0);
    site.deliver(&format!("{DAY}/part.csv"), part(&[ping(ANN, CAFE, 0)]));
    site.deliver(&format!("{DAY}/_SUCCESS"), "1");
    let server = Server::start(site.command("serve").arg("--inbox").arg(site.path("away")), &site);
    server.reload();
    assert_eq!(server.lookup("groundtruth/acme", &[&format!("idfa:{ANN}")]), ["groundtruth/acme:coffee"]);
}

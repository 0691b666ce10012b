//! Where tables are kept, and accounts that have many.

use std::process::Command;

use crate::asking::*;
use crate::harness::*;

/// Its table is large enough to be mapped.
fn with_mapped_table() -> Site {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), rows(30_000, "1,2"));
    assert_eq!(site.load().code, 0);
    site
}

/// A command under a shell's `ulimit`.
fn limited(command: &Command, limit: &str) -> Command {
    let mut shell = isolated("sh");
    shell
        .args(["-c", &format!("ulimit {limit} && exec \"$0\" \"$@\"")])
        .arg(command.get_program())
        .args(command.get_args());
    shell
}

#[test]
fn a_table_is_locked_in_memory_unless_the_settings_say_not_to() {
    let site = with_mapped_table();
    for (setting, locked) in [("", "100%"), ("[memory]\nlock = false", "0%")] {
        site.settings(setting);
        let server = site.serve();
        server.run(&["status"]).assert(0, &format!("100% is in memory and {locked} is locked there"));
        let tables = &server.run(&["status", "--json"]).json()["tables"];
        assert!(server.get("/metrics", &[]).1.contains(&format!("table_resident_bytes {}", tables["bytes"])));

        let maps = std::fs::read_to_string(format!("/proc/{}/smaps", server.pid())).unwrap();
        let flags = maps.split_once(".table").unwrap().1.lines().find(|line| line.starts_with("VmFlags")).unwrap();
        // The kernel's words for "locked", and for "read at random, with no reading ahead".
        assert_eq!([" lo", " rr"].map(|flag| flags.contains(flag)), [locked == "100%", locked == "0%"], "{flags}");

        // The setting changes only with a restart.
        site.settings(if setting.is_empty() { "[memory]\nlock = false" } else { "" });
        site.deliver(&triton("full.20270101.001.gaid"), rows(30_001 + setting.len(), "1,2"));
        assert_eq!(server.reload().code, 0);
        server.run(&["status"]).assert(0, &format!("{locked} is locked there"));
        let reach = ["reach", "--exact", "--account", ACCOUNT, "triton/Acme/12345:1"];
        server.run(&reach).assert(0, if setting.is_empty() { "30,001" } else { "30,022" });
    }
}

#[test]
fn a_table_is_locked_once_the_one_that_it_replaces_has_gone() {
    let Some(setpriv) = on_path(&["setpriv"]) else { return };
    let site = with_mapped_table();
    let table_kib = files(&site.data())
        .iter()
        .filter(|file| file.extension().is_some_and(|end| end == "table"))
        .map(|table| table.metadata().unwrap().len() >> 10)
        .sum::<u64>();
    let (serve, mut unprivileged) = (site.command("serve"), Command::new(setpriv));
    if rustix::process::geteuid().is_root() {
        unprivileged.args(["--bounding-set", "-ipc_lock"]);
    }
    unprivileged.arg(serve.get_program()).args(serve.get_args());
    let server = Server::start(&mut limited(&unprivileged, &format!("-l {}", table_kib * 3 / 2)), &site);
    server.wait_ready();
    site.deliver(&triton("full.20270102.001.gaid"), rows(30_000, "1,3"));
    assert_eq!(server.reload().code, 0);
    server.run(&["status"]).assert(0, "100% is locked there");
}

#[test]
fn a_table_that_there_is_no_memory_for_stops_the_start_and_is_not_called_damaged() {
    let site = with_mapped_table();
    let table = files(&site.data()).into_iter().find(|file| file.extension().is_some_and(|end| end == "table"));
    std::fs::File::options().write(true).open(table.unwrap()).unwrap().set_len(64 << 30).unwrap();
    let refused =
        Server::try_start(&mut limited(&site.command("serve"), "-v 16000000"), &site, "127.0.0.1:0").err().unwrap();
    refused.assert(1, "not enough memory or address space");
    let mut verify = segmentd();
    let checked = run(&mut limited(verify.arg("verify").arg("--data").arg(site.data()), "-v 16000000"));
    assert!(!checked.assert(1, "not enough memory or address space").stdout.contains("damaged"));
}

#[test]
fn an_account_with_many_feeds_finds_each_listener_before_and_after_every_change() {
    let site = Site::new();
    site.settings("[accounts.all]\nfeeds = ['liveramp/*']\n");
    let file = |feed: usize, part| shoes("aaid", part).replace("shoes", &format!("feed{feed}"));
    let own_rows = |feed: usize| String::from_iter((0..20).map(|row| format!("{}\t{feed}\n", uuid(20 * feed + row))));
    (0..70).for_each(|feed| site.deliver(&file(feed, 1), own_rows(feed)));
    let (server, ids) = (site.serve(), gaids(1401));
    let mut expected = Vec::from_iter((0..1400).map(|listener| (listener / 20).to_string()).chain([String::new()]));
    for change in 0..3 {
        // Filters are made meanwhile, so the first of these is answered without them and the last with them.
        (0..20).for_each(|_| assert_eq!(each(&server.client(), "all", &ids).unwrap(), expected));
        site.deliver(&file(67, change + 2), format!("{}\tnew\n", uuid(change)));
        assert_eq!(server.reload().code, 0);
        expected[change] += ",new";
    }
    assert_eq!(server.lookup("all", &[&ids[1399], &ids[0]]).len(), 3);
}

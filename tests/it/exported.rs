//! Every kind of file as pandas, DuckDB and Python's csv module write it. Each is read rightly, or says what is wrong.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::asking::gaid;
use crate::harness::*;
use crate::partners::{liveramp, liveramp_taxonomy, with_places};

#[test]
fn no_file_that_a_program_writes_by_default_is_misread_in_silence() {
    let (Some(python), site) = (python_with("pandas, duckdb"), with_places().in_memory()) else { return };
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/exporters.py");
    run(Command::new(python).arg(script).arg(site.path("exports"))).assert(0, "");

    // Each file has a feed of its own, which is named for it.
    let mut cases = vec![];
    for file in files(&site.path("exports")) {
        let [name, kind] = [&*file, file.parent().unwrap()].map(|path| path.file_name().unwrap().to_str().unwrap());
        let (feed, of_feed) = (format!("{kind}-{name}"), |path: &str| path.replace("12345", &format!("{kind}-{name}")));
        let path = match kind {
            "gaid" | "cookie" => liveramp(&feed, kind, "20270102"),
            "triton" => of_feed(TAXONOMY),
            "liveramp" => liveramp_taxonomy(&feed, "20270102"),
            "pings" => format!("{feed}/2027/01/02"),
            _ => continue,
        };
        match kind {
            "triton" => site.deliver(&of_feed(&triton("full.20270102.001.gaid")), format!("{ANN}\t1\n")),
            "liveramp" => site.deliver(&liveramp(&feed, "gaid", "20270102"), format!("{ANN}\t1\n")),
            "pings" => site.deliver_bytes(&format!("{path}/_SUCCESS"), "2"),
            _ => {}
        }
        site.deliver_bytes(
            &if kind == "pings" { format!("{path}/a.csv") } else { path.clone() },
            fs::read(&file).unwrap(),
        );
        cases.push((kind.to_owned(), feed, path));
    }
    let (report, server) = (site.load(), site.serve());

    let mut read_rightly = 0;
    for (kind, feed, path) in &cases {
        let (delivery, is_right) = (report.delivery(path), is_right(&server, kind, feed));
        let says_why = delivery["state"] != "APPLIED" || delivery["bad_rows"] != 0 || has_decimal_id(&delivery);
        assert!(is_right || says_why, "{feed} is misread: {delivery:#}");
        let has_one_reading =
            !["indexed", "floats", "scalars", "gaps", "one-n", "null-id"].iter().any(|case| feed.contains(case));
        assert!(is_right || !(has_one_reading || kind == "pings"), "{feed} is not read: {delivery:#}");
        read_rightly += usize::from(is_right);
    }
    println!("{read_rightly} of {} files are read rightly, and the others say what is wrong", cases.len());
    assert!(read_rightly * 2 > cases.len());

    for file in files(&site.path("exports/erase")) {
        let erased = server.run(&["erase", "--file", file.to_str().unwrap()]);
        assert!(erased.code == 1 || erased.stdout.contains("Found in some feed: 1 id."), "{file:?}: {erased:?}");
    }
}

fn has_decimal_id(delivery: &Value) -> bool {
    delivery["findings"].to_string().contains("decimal number")
}

fn is_right(server: &Server, kind: &str, feed: &str) -> bool {
    let account = match kind {
        "triton" => feed.to_owned(),
        "pings" => format!("groundtruth/{feed}"),
        _ => format!("liveramp/{feed}"),
    };
    let segments = |id: &str| {
        let answer = server.client().lookup(&account, &[id.to_owned()]).map(|answer| answer.feeds).unwrap_or_default();
        let mut ids = Vec::from_iter(answer.into_iter().flat_map(|feed| feed.segment_ids));
        ids.sort();
        ids.join(",")
    };
    let listed = || server.run(&["segments", "--account", &account, "--csv"]).stdout;
    match kind {
        "gaid" => {
            [segments(&gaid(ANN)), segments(&gaid(BOB))] == [if feed.contains("-one-") { "1" } else { "1,2" }, ""]
        }
        "cookie" => [segments("cookie:12345"), segments("cookie:1234567890123456789")] == ["1", "1"],
        "pings" => !segments(&format!("idfa:{ANN}")).is_empty() && segments(&format!("idfa:{BOB}")).is_empty(),
        _ => {
            let has_name = listed().lines().any(|line| line.contains(",1,") && line.contains("Age: 25, up"));
            segments(&gaid(ANN)) == "1" && has_name && !listed().contains("NaN") && !listed().contains("\\N")
        }
    }
}

//! Runs the manual's tutorial as it is written, but on free ports.

use crate::harness::*;

/// `serve` takes free ports and tells them to the later commands, and is stopped however the script ends.
const PRELUDE: &str = r#"
set -e
trap 'kill $(cat pid) 2> /dev/null || true' EXIT
segmentd() {
    if [ "$1" = serve ]; then
        echo $BASHPID > pid
        exec timeout 100 "$BINARY" "$@" --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --json > addresses
    fi
    if [ "$1" = check ]; then "$BINARY" "$@"; else SEGMENTD_SERVER=$(address) "$BINARY" "$@"; fi
}
address() {
    for _ in $(seq 1000); do [ -s addresses ] && break; sleep 0.1; done
    sed 's/.*"grpc": *"\([^"]*\)".*/\1/' addresses
}
"#;

#[test]
fn the_tutorial_prints_what_it_says() {
    let Some(bash) = on_path(&["curl"]).and(on_path(&["timeout"])).and(on_path(&["bash"])) else { return };
    let (site, page) = (Site::new(), include_str!("../../docs/tutorial.md"));
    let blocks =
        |kind| page.split("```").skip(1).step_by(2).filter_map(move |block: &'static str| block.strip_prefix(kind));
    let script = String::from_iter(blocks("sh\n")).replace("127.0.0.1:50051", "$(address)");

    let mut command = isolated(bash);
    command.env("BINARY", segmentd().get_program()).env("PATH", std::env::var_os("PATH").unwrap());
    let ran = run(command.current_dir(site.path("")).args(["-c", &format!("{PRELUDE}{script}")]));
    let mut rest = &*ran.assert(0, "").stdout;
    for printed in blocks("text\n").map(str::trim) {
        rest = rest.split_once(printed).unwrap_or_else(|| panic!("no {printed} in {ran:#?}")).1;
    }
}

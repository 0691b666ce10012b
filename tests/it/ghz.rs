//! The configs in `loadtest/`, run by ghz through `run.py`. Where there is only cargo, their keys are still checked.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

use crate::harness::{Ran, Server, Site, isolated, on_path, run};
use crate::tools::{LISTENERS, serve_generated};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/loadtest");
const CONFIGS: [&str; 6] = ["batch-lookup", "is-member", "lookup", "match", "stream-lookup", "write"];
/// No rate or latency can fail these, however busy the machine is.
const EASY: [&str; 6] = ["--rps", "20", "--min-rate-percent", "0", "--max-p99-ms", "100000"];

/// The keys that the configs use, each as ghz 0.121 spells it. ghz passes over a misspelt one in silence.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Config {
    call: String,
    host: String,
    insecure: bool,
    data_file: String,
    disable_template_data: bool,
    rps: u32,
    concurrency: u32,
    connections: u32,
    duration: String,
    duration_stop: String,
}

#[test]
fn every_config_has_only_keys_that_ghz_knows_and_names_generated_data() {
    let (site, _server) = serve_generated();
    let paths = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(paths.filter(|path| path.extension() == Some("json".as_ref())).count(), CONFIGS.len());
    for name in CONFIGS {
        let config: Config = serde_json::from_slice(&fs::read(format!("{FOLDER}/{name}.json")).unwrap()).unwrap();
        let (service, list) = if name == "write" { ("write", "changes") } else { ("lookup", "ids") };
        assert_eq!(config.call.to_lowercase(), format!("segmentd.v1.{service}service.{}", name.replace('-', "")));
        assert_eq!((&*config.host, config.insecure, &*config.duration_stop), ("127.0.0.1:50051", true, "wait"));
        assert!(config.rps > 0 && config.connections <= config.concurrency && config.duration.ends_with('s'));
        assert!(config.disable_template_data, "ghz would build its templates again for each call");

        let data = fs::read(site.path("ghz").join(&config.data_file)).unwrap();
        assert_eq!(data[0], b'[', "ghz tells a list by its first byte");
        let requests: Vec<Value> = serde_json::from_slice(&data).unwrap();
        let ids: usize = requests.iter().map(|request| request[list].as_array().unwrap().len()).sum();
        assert_eq!(ids as u64, if name == "stream-lookup" { 100 } else { LISTENERS });
    }
}

#[test]
fn ghz_runs_every_config() {
    let Some(mut script) = script() else { return };
    let (site, server) = serve_generated();
    let ran = run_against(script.args(EASY).args(CONFIGS), &site, &server);
    for name in CONFIGS {
        ran.assert(0, &format!("{name}: "));
    }
}

#[test]
fn the_script_fails_on_a_missed_rate_a_missed_p99_and_empty_answers() {
    let Some(_) = script() else { return };
    let (site, server) = serve_generated();
    let lookup = |args: &[&str]| run_against(script().unwrap().arg("lookup").args(args), &site, &server);
    lookup(&["--rps", "10000000"]).assert(1, "calls a second, under 9500000");
    lookup(&[&EASY[..], &["--max-p99-ms", "0.001"]].concat()).assert(1, "over 0.001 ms");

    site.write("ghz/data/lookup.json", r#"[{"account": "12345", "ids": ["cookie:a-stranger"]}]"#);
    lookup(&EASY).assert(1, "every answer is empty");
}

/// `run.py`, if all that it needs is installed.
fn script() -> Option<Command> {
    on_path(&["ghz"]).and(on_path(&["grpcurl"]))?;
    let mut command = isolated(on_path(&["python3"])?);
    command.arg(Path::new(FOLDER).join("run.py")).env("PATH", std::env::var_os("PATH")?);
    Some(command)
}

fn run_against(script: &mut Command, site: &Site, server: &Server) -> Ran {
    run(script.args(["--server", &server.grpc, "--duration", "1s", "--data"]).arg(site.path("ghz/data")))
}

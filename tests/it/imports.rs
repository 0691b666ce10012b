//! No import in `src/` runs in a circle, and the store knows nothing of what lies above it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::harness::files;

/// By the path of each file's module: its text, without its tests.
fn modules() -> BTreeMap<Vec<String>, String> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let is_code = |file: &&Path| file.extension().is_some_and(|ending| ending == "rs") && !file.ends_with("tests.rs");
    let module = |file: &Path| {
        let parts = file.strip_prefix(&source).unwrap().with_extension("");
        let path = parts.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod").collect();
        (path, fs::read_to_string(file).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned())
    };
    files(&source).iter().map(|file| file.as_path()).filter(is_code).map(module).collect()
}

/// Each path that a `use` spells out, with its braces multiplied out.
fn spelled_out(tree: &str) -> Vec<String> {
    let Some(close) = tree.find('}') else { return vec![tree.to_owned()] };
    let open = tree[..close].rfind('{').unwrap();
    let start = tree[..open].rfind(['{', ',']).map_or(0, |at| at + 1);
    let items = tree[open + 1..close].split(',').map(|item| format!("{}{item}", &tree[start..open]));
    let flat = [&tree[..start], &Vec::from_iter(items).join(","), &tree[close + 1..]].concat();
    if flat.contains('{') { spelled_out(&flat) } else { flat.split(',').map(str::to_owned).collect() }
}

/// The modules that a file names, in `use` lines or in paths that start at `crate`.
fn imports(module: &[String], text: &str, all: &BTreeMap<Vec<String>, String>) -> BTreeSet<Vec<String>> {
    let starts = ["\nuse ", "\npub use ", "\npub(crate) use ", "\npub(super) use "];
    let trees = starts.iter().flat_map(|start| text.split(start).skip(1)).map(|rest| rest.split(';').next().unwrap());
    let mut paths =
        Vec::from_iter(trees.flat_map(|tree| spelled_out(&tree.replace([' ', '\n'], "").replace(",}", "}"))));
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//") && !line.contains("(in crate"));
    let words = code.flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter)));
    paths.extend(words.filter(|word| word.starts_with("crate::")).map(str::to_owned));
    let resolve = |path: &str| {
        let mut found = module.to_vec();
        for part in path.split("::") {
            let child = [&found[..], &[part.to_owned()]].concat();
            match part {
                "crate" => found.clear(),
                "super" => _ = found.pop(),
                _ if all.contains_key(&child) => found = child,
                _ => break,
            }
        }
        found
    };
    paths.iter().map(|path| resolve(path)).filter(|found| found != module && !found.is_empty()).collect()
}

#[test]
fn no_import_runs_in_a_circle() {
    let all = modules();
    let graph: BTreeMap<_, _> = all.iter().map(|(module, text)| (module, imports(module, text, &all))).collect();
    let leads_to = |from: &Vec<String>, to| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(graph[module].iter().filter(|imported| seen.insert(*imported)));
        }
        seen.contains(to)
    };
    let pairs = graph.iter().flat_map(|(module, imports)| imports.iter().map(move |imported| (*module, imported)));
    let circles = pairs.filter(|(module, imported)| leads_to(imported, *module));
    let circles =
        Vec::from_iter(circles.map(|(module, imported)| format!("{} uses {}", module.join("/"), imported.join("/"))));
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn the_store_knows_no_partner_report_or_wire_format() {
    let all = modules();
    for (module, text) in all.iter().filter(|(module, _)| module[0] == "store") {
        let outside =
            imports(module, text, &all).into_iter().find(|other| !["store", "model", "system"].contains(&&*other[0]));
        let word = ["Partner", "Delivery", "Report", "prost", "protobuf"].into_iter().find(|word| text.contains(word));
        assert_eq!((outside, word), (None, None), "{module:?}");
    }
}

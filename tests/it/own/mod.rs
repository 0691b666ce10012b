//! A team's own audiences, through the real binary.

mod days;
mod emails;
mod formats;

use crate::harness::*;

const OWN: &str = "own/crm";

/// Delivers a day's files, each with its name, and then its `_SUCCESS`. It returns the day's path.
fn export(site: &Site, day: &str, files: &[(&str, &str)]) -> String {
    let day = format!("{OWN}/{day}");
    files
        .iter()
        .for_each(|(name, text)| site.deliver(&format!("{day}/{name}"), text.replace("ANN", ANN).replace("BOB", BOB)));
    site.deliver(&format!("{day}/_SUCCESS"), "");
    day
}

/// What the feed has for one id, as `a,b`.
fn segments(server: &Server, id: &str) -> String {
    server.lookup(OWN, &[id]).join(",").replace("own/crm:", "")
}

fn of_gaid(server: &Server, gaid: &str) -> String {
    segments(server, &format!("gaid:{gaid}"))
}

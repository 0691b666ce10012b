//! `segmentd token`: makes a client's token, and the settings that let it in.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use serde_json::json;

use super::output::Output;
use crate::access::{hash_token, new_token};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// The client's name in the settings
    #[arg(default_value = "adserver")]
    name: String,
    /// An account that it may ask for. It may repeat [default: *, or none with --writes]
    #[arg(long)]
    account: Vec<String>,
    /// An events feed that it may write, such as events/site or 'events/*'. It may repeat
    #[arg(long, value_name = "PATTERN")]
    writes: Vec<String>,
    /// Let it make admin calls, write every events feed, and ask for every account
    #[arg(long, conflicts_with_all = ["account", "writes"])]
    admin: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let token = new_token().map_err(|error| anyhow!("the system gave no random bytes: {error}"))?;
    let hash = hex::encode(hash_token(token.as_bytes()).0);
    let mut client = json!({"token_sha256": [hash]});
    if args.admin {
        client["admin"] = json!(true);
    } else if !args.account.is_empty() {
        client["accounts"] = json!(args.account);
    } else if args.writes.is_empty() {
        client["accounts"] = json!(["*"]);
    }
    if !args.writes.is_empty() {
        client["writes"] = json!(args.writes);
    }
    let settings = toml::to_string(&json!({"clients": {args.name: client}}))?;
    Settings::parse(&settings)?;
    args.output.print(&json!({"token": token, "token_sha256": hash, "settings": settings}), |_| {
        let advice =
            ["# Give the token above to the client: it is not stored.", "# Add the lines below to the settings."];
        let lines = [&*token, ""].into_iter().chain(advice);
        lines.chain(settings.lines()).map(str::to_owned).collect()
    })?;
    Ok(ExitCode::SUCCESS)
}

//! `segmentd token`: makes a client's token, and the settings that let it in.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use serde_json::json;

use super::output::Output;
use crate::access::{hash_token, new_token};

#[derive(clap::Args)]
pub struct Args {
    /// The client's name in the settings
    #[arg(default_value = "adserver")]
    name: String,
    /// An account that it may ask for. It may repeat
    #[arg(long, default_value = "*")]
    account: Vec<String>,
    /// Let it make admin calls, and ask for every account
    #[arg(long, conflicts_with = "account")]
    admin: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let token = new_token().map_err(|error| anyhow!("the system gave no random bytes: {error}"))?;
    let hash = hex::encode(hash_token(token.as_bytes()).0);
    let rights = if args.admin { ("admin", json!(true)) } else { ("accounts", json!(args.account)) };
    let settings = toml::to_string(&json!({"clients": {args.name: {"token_sha256": [hash], rights.0: rights.1}}}))?;
    args.output.print(&json!({"token": token, "token_sha256": hash, "settings": settings}), |_| {
        let advice =
            ["# Give the token above to the client: it is not stored.", "# Add the lines below to the settings."];
        let lines = [&*token, ""].into_iter().chain(advice);
        lines.chain(settings.lines()).map(str::to_owned).collect()
    })?;
    Ok(ExitCode::SUCCESS)
}

//! `segmentd verify`: checks every stored file of a data folder.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanBytes;

use super::output::{Output, counted, exit};
use crate::store::verify;

#[derive(clap::Args)]
pub struct Args {
    /// The data folder. A server may be using it
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let verified = verify(&args.data)?;
    args.output.print(&verified, |verified| {
        let (files, bytes) = (counted(verified.files, "file"), HumanBytes(verified.bytes));
        let outcome =
            if verified.faults.is_empty() { "all whole".into() } else { format!("{} damaged", verified.faults.len()) };
        let faults = verified.faults.iter().map(|fault| format!("{}: {}", fault.owner, fault.error));
        faults.chain([format!("Checked {files} ({bytes}) of version {}: {outcome}.", verified.version)]).collect()
    })?;
    Ok(exit(!verified.faults.is_empty()))
}

//! `segmentd audit`: who made which admin change, when and why.

use std::process::ExitCode;

use anyhow::Result;
use jiff::civil::Date;
use serde::Serialize;

use super::output::{Output, exit, table};
use crate::grpc::client::Target;
use crate::grpc::proto::{AuditRecord, AuditRequest};

#[derive(clap::Args)]
pub struct Args {
    /// Leave out the changes before this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Listed {
    records: Vec<AuditRecord>,
    faults: Vec<String>,
}

/// It fails if the list may not be whole.
pub fn run(args: Args) -> Result<ExitCode> {
    let client = args.target.connect()?;
    let mut listed = Listed::default();
    let mut request =
        AuditRequest { since: args.since.map(|day| day.to_string()).unwrap_or_default(), ..Default::default() };
    loop {
        let page = client.wait(client.admin().audit(client.request(request.clone())))?;
        listed.records.extend(page.records);
        listed.faults.extend(page.faults);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    listed.faults.sort();
    listed.faults.dedup();
    args.output.print(&listed, |Listed { records, faults }| {
        let row = |record: &AuditRecord| {
            let AuditRecord { time, caller, action, subject, reason } = record.clone();
            vec![time, caller, action, subject, reason]
        };
        let mut lines = match &records[..] {
            [] => vec!["No changes.".into()],
            records => table(&["Time", "Client", "Change", "Of", "Reason"], records.iter().map(row)),
        };
        lines.extend(faults.iter().map(|fault| format!("Changes may be missing: {fault}")));
        lines
    })?;
    Ok(exit(!listed.faults.is_empty()))
}

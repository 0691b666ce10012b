//! How soon a new replica serves the reference workload. It follows a folder, so that it reads from the page cache as
//! the load does, and no network is measured.

use std::time::Instant;

use anyhow::Result;
use segmentd::model::Day;

use crate::Options;
use crate::machine::Cores;
use crate::report::{self, SEGMENTD, Samples};
use crate::server::Site;
use crate::side_by_side::Reference;

pub async fn run(
    options: &Options,
    reference: &Reference,
    day: Day,
    cores: &Cores,
    samples: &mut Samples,
) -> Result<()> {
    let published = tempfile::tempdir_in(&options.cache)?;
    let site = Site::new(options, vec![format!("--publish={}", published.path().display())])?;
    let loader = site.start(&cores.all).await?;
    site.deliver(&reference.full, day)?;
    loader.reload().await?;
    loader.stop().await?;

    for _ in 0..options.rounds {
        let mut site = Site::new(options, Vec::new())?;
        site.follows = Some(published.path().to_owned());
        let started = Instant::now();
        let replica = site.start(&cores.all).await?;
        samples.add(report::REPLICA, SEGMENTD, started.elapsed().as_secs_f64());
        reference.check(&replica).await?;
        replica.stop().await?;
    }
    Ok(())
}

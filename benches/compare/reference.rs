//! The reference workload at some size, and its files.

use std::path::PathBuf;

use anyhow::Result;
use segmentd::generate::{Deliveries, Feed, Shape, Workload};

use crate::inputs::{self, KEPT_DAY};
use crate::server::Server;
use crate::truth::Truth;
use crate::{Options, grpc_load};

pub struct Reference {
    pub truth: Truth,
    pub full: PathBuf,
}

impl Reference {
    pub fn new(options: &Options, listeners: u64) -> Result<Reference> {
        let truth = Truth::new(Workload::new(Shape { listeners, ..Shape::default() })?, vec![Feed::triton()]);
        let full = inputs::kept(&options.cache, &format!("reference-{listeners}"), |inbox| {
            Deliveries::new(&truth.workload, inbox, &truth.feeds[0], KEPT_DAY).full(4).map(drop)
        })?;
        Ok(Reference { truth, full })
    }

    pub fn listeners(&self) -> u64 {
        self.truth.listeners()
    }

    /// Checks listeners from all over the population.
    pub async fn check(&self, server: &Server) -> Result<()> {
        grpc_load::check(server, &self.truth, (0..self.listeners()).step_by(self.listeners() as usize / 100)).await
    }
}

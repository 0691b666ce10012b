//! A gRPC server that tells an ad server which audience segments a listener is in.
//!
//! This library is the inside of the `segmentd` binary, open so that tests and benchmarks can reach it. It is not a
//! stable API. `docs/architecture.md` has the map; a module imports only from the groups below its own.

pub mod cli;

pub mod loadtest;
pub mod server;

pub mod grpc;
pub mod http;

pub mod answer;
pub mod status;

pub mod check;
pub mod generate;
pub mod node;

pub mod ingest;
pub mod query;
pub mod replica;

pub mod access;
pub mod bucket;
pub mod formats;
pub mod metrics;
pub mod store;

pub mod settings;

pub mod model;

pub mod system;

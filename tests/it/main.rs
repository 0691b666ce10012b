//! Integration tests: one binary, with a module for each subject.

mod bucket;
mod campaigns;
mod fleet;
mod harness;
mod model;
mod s3;
mod s3_server;
mod triton;

//! Integration tests: one binary, with a module for each subject.

mod bucket;
mod campaigns;
mod harness;
mod model;
mod s3_server;
mod triton;

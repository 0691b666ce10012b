//! Integration tests: one binary, with a module for each subject.

mod access;
mod asking;
mod bucket;
mod calls;
mod campaigns;
mod check;
mod clients;
mod erase;
mod faults;
mod fleet;
mod format;
mod forms;
mod fuzz;
mod ghz;
mod harness;
mod history;
mod limits;
mod model;
mod page;
mod partners;
mod s3;
mod s3_server;
mod status;
mod tools;
mod triton;
mod undo;

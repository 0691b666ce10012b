//! The libFuzzer target for the readers of consent strings, bids and JSON calls. Start it with `fuzz/run bids`.
#![no_main]

#[path = "../tests/it/bid_time/readers.rs"]
mod readers;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| readers::read_as_each(bytes));

//! The libFuzzer target for all that lies between the socket and the answer. Start it with `fuzz/run connection`.
#![no_main]

#[path = "../tests/it/frames.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod frames;
#[path = "../tests/it/played.rs"]
mod played;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    played::play(script);
});

//! The `segmentd` binary.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Only a build for tests has fail points.
    let _scenario = fail::FailScenario::setup();
    segmentd::system::allow_huge_pages();
    segmentd::cli::main()
}

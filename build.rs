//! Compiles the proto file with protox, so that building needs no protoc.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["segmentd.proto"], ["proto"])?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    let config = tonic_prost_build::configure().btree_map(".");
    // The command line prints these as they are.
    let printed = [
        "ExplainedSegment",
        "ExportResponse",
        "IgnoredId",
        "CampaignVerdict",
        "TermValue",
        "EraseReceipt",
        "AuditRecord",
        "MatchResponse",
        "CampaignMatch",
        "FeedFee",
        "FeedSegments",
        "PutCampaignsResponse",
        "DeleteCampaignsResponse",
        "SetCampaignsResponse",
        "ListCampaignsResponse",
        "CampaignState",
        "ReachResponse",
        "ReachCount",
        "ListSegmentsResponse",
        "ListedSegment",
    ]
    .into_iter();
    let config = printed.fold(config, |config, name| config.type_attribute(name, "#[derive(serde::Serialize)]"));
    Ok(config.compile_fds(descriptors)?)
}

//! What `proto/segmentd.proto` compiles to.

tonic::include_proto!("segmentd.v1");

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

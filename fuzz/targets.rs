//! The list of fuzz targets.
//!
//! They are private to Weir, so a fuzzing build compiles this file as the crate's topmost module.

use crate::fuzz::Target;

pub const TARGETS: &[Target] = &[
    // In the order of the modules.
    crate::api::fuzz::REQUEST,
    crate::rpc::fuzz::MESSAGES,
    crate::worker::fuzz::DISK_CACHE,
    crate::doctor::fuzz::RECORDER,
    crate::transport::fuzz::FRAMES,
    crate::transport::fuzz::HANDSHAKE,
    crate::scheduler::kv_transfer::fuzz::KV_TRANSFER,
    crate::runner::fuzz::MODEL,
    crate::text::output::fuzz::OUTPUT,
    crate::model::fuzz::SAFETENSORS,
    crate::model::fuzz::SHARD_INDEX,
];

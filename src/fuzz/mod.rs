//! The fuzz targets: one for each parser of Weir's own. This is no part of the product.
//!
//! Each target lives beside its parser, where a test feeds it seeded mutations of its samples.
//! `fuzz/run` feeds the same targets from libFuzzer.

#[cfg(test)]
mod mutation;

pub struct Target {
    pub name: &'static str,
    /// Panics if the parser breaks an invariant on these bytes. Refusing them breaks none.
    pub run: fn(&[u8]),
    /// Valid inputs, for mutations to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

#[cfg(fuzzing)]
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

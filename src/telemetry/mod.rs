//! What a process records about itself.
//!
//! Serving code tells one [`Recorder`] what happens. From that come the log's lines, `metrics`, the
//! `live` view, and the flight recorder: `record`s in a `journal` on disk.

mod gpus;
pub mod journal;
mod live;
mod log;
pub mod meter;
mod metrics;
mod query;
pub mod record;
mod recorder;
pub mod reuse;
#[cfg(test)]
mod tests;
mod usage;
mod watched;
mod writer;

pub use self::{
    live::{Live, MAX_SECONDS as MAX_LIVE_SECONDS},
    metrics::{WorkerView, merge_metrics},
    query::{Query, Window},
    recorder::Recorder,
};

/// Of the JSON that `/observe` and `weir doctor` give.
pub const JSON_VERSION: u32 = 1;

pub fn host_name() -> String {
    let kernels = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let name = kernels.or_else(|| std::env::var("HOSTNAME").ok());
    name.map_or("localhost".into(), |name| name.trim().into())
}

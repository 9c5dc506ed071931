//! What a process knows about itself, and what can be learned by joining that across processes.
//!
//! Serving code tells one [`Recorder`] what happens. From that come the log's lines, `metrics`, the
//! `live` view, and the flight recorder: `record`s in a `journal` on disk. `timeline` and `doctor`
//! read those records, and do no I/O.

mod cards;
pub mod doctor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod journal;
mod live;
mod log;
mod meter;
mod metrics;
mod query;
pub mod record;
mod recorder;
mod reuse;
mod scribe;
mod skew;
#[cfg(test)]
mod tests;
mod timeline;
mod watched;

pub use self::{
    live::{Live, MAX_SECONDS as MAX_LIVE_SECONDS},
    metrics::{WorkerView, merge_metrics},
    query::{Query, Window},
    recorder::Recorder,
    timeline::Timeline,
};

/// Of the JSON that `/observe` and `weir doctor` give.
pub const JSON_VERSION: u32 = 1;

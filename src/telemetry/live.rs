//! A process as it is now, and its last few minutes, from memory.

use serde::{Deserialize, Serialize};

use super::{
    Recorder,
    record::{Gpu, GpuReading, Millis, Outcome, Sample},
};
use crate::{request::Health, scheduler::Gauges};

pub const MAX_SECONDS: usize = 300;

#[derive(Default, Serialize, Deserialize)]
pub struct Live {
    name: String,
    role: String,
    /// Where a router reaches it, and why it cannot.
    address: Option<String>,
    error: Option<String>,
    health: Health,
    started_at: Millis,
    resident_bytes: u64,
    load: Gauges,
    #[serde(rename = "cards")]
    gpus: Vec<LiveGpu>,
    /// Oldest first.
    series: Vec<Second>,
}

#[derive(Serialize, Deserialize)]
struct LiveGpu {
    #[serde(flatten)]
    #[serde(rename = "card")]
    gpu: Gpu,
    #[serde(flatten)]
    reading: GpuReading,
}

#[derive(Serialize, Deserialize)]
struct Second {
    at: Millis,
    output_tokens_per_second: f64,
    prefill_tokens_per_second: f64,
    finished: u32,
    refused: u32,
    failed: u32,
    /// The mean for the requests that ended.
    first_token_ms: Option<f64>,
    step_ms: Option<f64>,
    running: u32,
    queued: u32,
    used_tokens: u64,
}

impl Second {
    fn of((at, sample): &(Millis, Sample)) -> Self {
        let mean = |total: Millis, count| (count > 0).then(|| total as f64 / f64::from(count));
        let (done, load) = (&sample.done, &sample.load);
        Self {
            at: *at,
            output_tokens_per_second: sample.per_second(done.output_tokens),
            prefill_tokens_per_second: sample.per_second(done.prefill_tokens),
            finished: sample.ended(|outcome| outcome == Outcome::Finished),
            refused: sample.ended(|outcome| outcome == Outcome::Refused),
            failed: sample.ended(|outcome| outcome == Outcome::Failed),
            first_token_ms: mean(done.first_token_ms, done.first_tokens),
            step_ms: mean(done.busy_ms, done.steps),
            running: load.running,
            queued: load.queued,
            used_tokens: load.used_tokens,
        }
    }
}

impl Live {
    pub fn unreachable(role: String, address: String, why: String) -> Self {
        let name = format!("{role}@{address}");
        let (address, error) = (Some(address), Some(why));
        Self { name, role, address, error, health: Health::Failed, ..Self::default() }
    }

    pub fn seen_as(self, role: String, address: String) -> Self {
        Self { role, address: Some(address), ..self }
    }

    /// Puts its times on a clock that its own is `ahead_ms` ahead of.
    pub fn align(&mut self, ahead_ms: Millis) {
        self.started_at -= ahead_ms;
        self.series.iter_mut().for_each(|second| second.at -= ahead_ms);
    }
}

impl Recorder {
    pub fn live(&self, seconds: usize) -> Live {
        let state = self.state();
        let now = &state.meter.state;
        let gpu = |(rank, gpu): (usize, &Gpu)| LiveGpu {
            gpu: gpu.clone(),
            reading: now.gpus.get(rank).cloned().unwrap_or_default(),
        };
        let older = state.recent.len().saturating_sub(seconds);
        Live {
            name: self.process.name(),
            role: self.process.role.clone(),
            address: None,
            error: None,
            health: now.health.unwrap_or_default(),
            started_at: self.started_at,
            resident_bytes: now.resident_bytes,
            load: now.load.clone(),
            gpus: state.capacity.gpus.iter().enumerate().map(gpu).collect(),
            series: state.recent.iter().skip(older).map(Second::of).collect(),
        }
    }
}

//! "Test my GPU": the case table of `weir selftest`, and the benchmarks of `weir bench kernels`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::{now, open_device, thrown};
use crate::backend::{
    Backend, Device, ProgramId, Queue,
    cases::{self, Case, Verdict},
};

/// Long against the millisecond or so that a browser takes to report finished work.
const MIN_TIME: Duration = Duration::from_millis(200);
/// Benchmarks are of one decoding sequence with this many tokens.
const CONTEXT_TOKENS: u32 = 4096;

#[wasm_bindgen]
pub struct Kernels {
    /// A browser's device is spoilt by any error, so it is given up after one and opened again.
    device: Option<Device>,
    checks: Vec<Case>,
    benchmarks: Vec<Case>,
}

#[wasm_bindgen]
impl Kernels {
    pub async fn open() -> Result<Kernels, JsError> {
        let device = open_device().await?;
        let checks = cases::all(device.caps().activation);
        let benchmarks = cases::benchmarks(&[1], &[CONTEXT_TOKENS]);
        Ok(Self { device: Some(device), checks, benchmarks })
    }

    pub fn checks(&self) -> Vec<String> {
        names(&self.checks)
    }

    pub fn benchmarks(&self) -> Vec<String> {
        names(&self.benchmarks)
    }

    /// The largest error as a share of its limit. Throws the difference if it is beyond.
    pub async fn check(&mut self, name: String) -> Result<f32, JsError> {
        let check =
            async |device: &mut dyn Backend| match find(&self.checks, &name)?.check(device).await {
                Verdict::Passed(error) => Ok(error),
                Verdict::Failed(reason) => bail!(reason),
            };
        on_device(&mut self.device, check).await.map_err(thrown)
    }

    /// One run's `seconds`, and the `bytes` and `flops` that it needs at least.
    pub async fn measure(&mut self, name: String) -> Result<String, JsError> {
        let measure = async |device: &mut dyn Backend| {
            let (program, copies, cost) = find(&self.benchmarks, &name)?.prepare_copies(device)?;
            let seconds = mean_seconds(device, program).await? / f64::from(copies);
            Ok(json!({"seconds": seconds, "bytes": cost.bytes, "flops": cost.flops}).to_string())
        };
        on_device(&mut self.device, measure).await.map_err(thrown)
    }
}

fn names(cases: &[Case]) -> Vec<String> {
    cases.iter().map(|case| case.name.clone()).collect()
}

fn find<'a>(cases: &'a [Case], name: &str) -> Result<&'a Case> {
    cases.iter().find(|case| case.name == name).with_context(|| format!("there is no case {name}"))
}

async fn on_device<T>(
    kept: &mut Option<Device>,
    work: impl AsyncFnOnce(&mut dyn Backend) -> Result<T>,
) -> Result<T> {
    let mut device = match kept.take() {
        Some(device) => device,
        None => open_device().await?,
    };
    let result = work(&mut *device).await?;
    *kept = Some(device);
    Ok(result)
}

/// The first run is not counted: it waits for the browser's compiler.
async fn mean_seconds(device: &mut dyn Backend, program: ProgramId) -> Result<f64> {
    time_runs(device, program, 1).await?;
    let mut runs = 1;
    loop {
        match time_runs(device, program, runs).await? {
            elapsed if elapsed >= MIN_TIME => return Ok(elapsed.as_secs_f64() / f64::from(runs)),
            _ => runs *= 4,
        }
    }
}

async fn time_runs(device: &mut dyn Backend, program: ProgramId, runs: u32) -> Result<Duration> {
    let start = now();
    (0..runs).try_for_each(|_| device.run(program))?;
    device.fence(Queue::Compute).await?;
    Ok(now() - start)
}

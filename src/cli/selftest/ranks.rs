//! The part of the self-test that is between NVIDIA GPUs: peer access, all-reduce, and the host's traps.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    backend::cuda::{self, Method, Survey, Timing},
    config::DeviceConfig,
    worker::pcie,
};

const METHODS: [(Method, &str); 3] =
    [(Method::OneShot, "one shot"), (Method::TwoShot, "two shots"), (Method::Nccl, "NCCL")];

/// Prints what it finds, and returns it with `passed` set if an all-reduce works at all.
pub fn check(device: &DeviceConfig, ranks: u32, out: &mut impl Write) -> Result<Value> {
    let gpus = cuda::describe(device.base_gpu_id, ranks)?;
    let numbers: Vec<_> = gpus.iter().map(|gpu| gpu.device).collect();
    writeln!(out, "\nall-reduce, on GPU {numbers:?}")?;
    // These come first, since one of them may be why the all-reduce then stalls.
    let traps = pcie::host_traps(&gpus);
    traps.iter().try_for_each(|trap| writeln!(out, "warning: {trap}"))?;
    if ranks == 1 {
        writeln!(out, "two ranks share the GPU, which checks the kernel but no link")?;
    }

    let mut report = json!({"cards": numbers, "traps": traps, "passed": false});
    match cuda::survey(device.base_gpu_id, ranks, device.options()) {
        Ok(survey) => {
            print_timings(&survey.timings, out)?;
            writeln!(out, "{survey}")?;
            let Survey { direct, timings } = survey;
            report["passed"] = json!(ranks > 1 || direct.is_ok());
            report["peer_failure"] = json!(direct.err().map(|error| error.0));
            report["timings"] = timings.iter().flat_map(timing_json).collect();
        }
        Err(error) => {
            writeln!(out, "FAILED  {error}")?;
            report["reason"] = json!(error.0);
        }
    }
    Ok(report)
}

/// The microseconds that each of [`METHODS`] took, if it was tried.
fn micros(timing: &Timing) -> [Option<f64>; 3] {
    METHODS.map(|(wanted, _)| {
        let (_, time) = timing.times.iter().find(|(method, _)| *method == wanted)?;
        Some(time.as_secs_f64() * 1e6)
    })
}

fn print_timings(timings: &[Timing], out: &mut impl Write) -> Result<()> {
    writeln!(out, "{:>8}{}", "µs for", METHODS.map(|(_, name)| format!("{name:>12}")).concat())?;
    for timing in timings {
        let cell = |time: Option<f64>| time.map_or("-".into(), |time| format!("{time:.1}"));
        let cells = micros(timing).map(|time| format!("{:>12}", cell(time)));
        writeln!(out, "{:4} KiB{}", timing.bytes >> 10, cells.concat())?;
    }
    Ok(())
}

fn timing_json(timing: &Timing) -> impl Iterator<Item = Value> {
    METHODS.into_iter().zip(micros(timing)).filter_map(|((_, method), micros)| {
        Some(json!({"bytes": timing.bytes, "method": method, "microseconds": micros?}))
    })
}

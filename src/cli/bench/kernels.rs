//! `weir bench kernels`: each op's speed at one rank's share of DeepSeek-V4-Flash over four.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, value_parser};
use serde_json::json;

use crate::backend::cases::{self, Case, Cost, ROTATION_BYTES};
use crate::backend::{self, Backend, Piece, Queue};
use crate::cli::selftest::CaseFlags;

const MIN_TIME: Duration = Duration::from_millis(100);

#[derive(Args, Clone, Debug)]
pub struct KernelFlags {
    #[command(flatten)]
    cases: CaseFlags,

    /// Rows in a step: up to 256 are so many decoding requests, more are one prefill chunk
    /// [default: 1,8,32,256 and, on CUDA, 8192]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=16_384))]
    rows: Vec<u32>,

    /// Context lengths, for the ops that depend on one
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', default_value = "4096,131072,524288", value_parser = value_parser!(u32).range(1..=1 << 20))]
    contexts: Vec<u32>,
}

pub fn run(flags: &KernelFlags) -> Result<()> {
    let mut device = flags.cases.backend.open(1, false)?.remove(0);
    let caps = device.caps().clone();
    let usual_rows = [1, 8, 32, 256].into_iter().chain(caps.memory_bytes.map(|_| 8192));
    let rows = if flags.rows.is_empty() { usual_rows.collect() } else { flags.rows.clone() };
    let (cases, width) = flags.cases.select(cases::benchmarks(&rows, &flags.contexts))?;
    let copy_gb_s = copy_rate(&mut *device)? / 1e9;

    let (mut out, mut results) = (std::io::stdout(), Vec::new());
    writeln!(
        out,
        "{} on {}: a copy reads and writes {copy_gb_s:.1} GB/s\n",
        caps.backend, caps.device
    )?;
    writeln!(
        out,
        "{:width$}  {:>12}  {:>8}  {:>7}  {:>8}",
        "case", "microseconds", "GB/s", "of copy", "TFLOPS"
    )?;
    for case in &cases {
        let name = &case.name;
        results.push(match measure(case, &mut *device) {
            Ok((seconds, Cost { bytes, flops })) => {
                let (micros, gb_s, tflops) = (seconds * 1e6, bytes as f64 / seconds / 1e9, flops as f64 / seconds / 1e12);
                let percent = 100.0 * gb_s / copy_gb_s;
                writeln!(out, "{name:width$}  {micros:12.1}  {gb_s:8.1}  {percent:6.0}%  {tflops:8.3}")?;
                json!({"name": name, "microseconds": micros, "bytes": bytes, "flops": flops, "gb_s": gb_s, "tflops": tflops})
            }
            Err(error) => {
                writeln!(out, "{name:width$}  not run: {error}")?;
                json!({"name": name, "error": error.to_string()})
            }
        });
        let (backend, device) = (caps.backend, &caps.device);
        flags.cases.save(&json!({"version": 1, "backend": backend, "device": device, "copy_gb_s": copy_gb_s, "cases": results}))?;
    }
    // A case may be too large for a device, but a device that has faulted fails here.
    Ok(pollster::block_on(device.fence(Queue::Compute))?)
}

/// The seconds that one run of a case takes, and the least that it must do.
fn measure(case: &Case, device: &mut dyn Backend) -> backend::Result<(f64, Cost)> {
    let (program, copies, cost) = case.prepare_copies(device)?;
    Ok((time(device, |device| device.run(program))? / f64::from(copies), cost))
}

/// Bytes read plus bytes written, each second.
fn copy_rate(device: &mut dyn Backend) -> backend::Result<f64> {
    let bytes = ROTATION_BYTES.min(device.caps().max_buffer_bytes) & !15;
    let piece = Piece { from: device.alloc(bytes)?.at(0), to: device.alloc(bytes)?.at(0), bytes };
    device.write(Queue::Compute, piece.from, &vec![1; bytes as usize])?;
    Ok(2.0 * bytes as f64 / time(device, |device| device.copy(Queue::Compute, &[piece]))?)
}

/// The mean seconds of `work`, after one run to warm up, over a burst that lasts [`MIN_TIME`].
fn time(
    device: &mut dyn Backend,
    work: impl Fn(&mut dyn Backend) -> backend::Result<()>,
) -> backend::Result<f64> {
    let mut burst = |runs: u32| {
        let start = Instant::now();
        (0..runs).try_for_each(|_| work(device))?;
        pollster::block_on(device.fence(Queue::Compute)).map(|()| start.elapsed())
    };
    burst(1)?;
    let mut runs = 1;
    loop {
        match burst(runs)? {
            elapsed if elapsed >= MIN_TIME => return Ok(elapsed.as_secs_f64() / f64::from(runs)),
            _ => runs *= 4,
        }
    }
}

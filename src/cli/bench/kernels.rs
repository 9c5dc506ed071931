//! `weir bench kernels`: each op's speed on one TP4 shard of DeepSeek-V4-Flash.

use std::io::Write;

use anyhow::Result;
use clap::{Args, value_parser};
use serde_json::json;

use crate::backend::Queue;
use crate::backend::cases::{self, Cost};
use crate::backend::timing::{Roofline, time_case};
use crate::cli::selftest::CaseFlags;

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
    let mut device = flags.cases.open_device()?;
    let caps = device.caps().clone();
    let usual_rows = [1, 8, 32, 256].into_iter().chain(caps.memory_bytes.map(|_| 8192));
    let rows = if flags.rows.is_empty() { usual_rows.collect() } else { flags.rows.clone() };
    let (cases, width) = flags.cases.select(cases::benchmarks(&rows, &flags.contexts))?;
    let roofline = Roofline::measure(&mut *device)?;

    let (mut out, mut results) = (std::io::stdout(), Vec::new());
    writeln!(out, "{} on {}: {roofline}\n", caps.backend, caps.device)?;
    writeln!(
        out,
        "{:width$}  {:>12}  {:>8}  {:>8}  {:>8}",
        "case", "microseconds", "GB/s", "TFLOPS", "of limit"
    )?;
    for case in &cases {
        let name = &case.name;
        results.push(match time_case(case, &mut *device) {
            Ok((seconds, Cost { bytes, flops })) => {
                let (micros, gb_s, tflops) = (seconds * 1e6, bytes as f64 / seconds / 1e9, flops as f64 / seconds / 1e12);
                let share = roofline.share(gb_s, tflops);
                writeln!(out, "{name:width$}  {micros:12.1}  {gb_s:8.1}  {tflops:8.3}  {:7.0}%", 100.0 * share)?;
                json!({"name": name, "microseconds": micros, "bytes": bytes, "flops": flops, "gb_s": gb_s, "tflops": tflops, "share_of_limit": share})
            }
            Err(error) => {
                writeln!(out, "{name:width$}  not run: {error}")?;
                json!({"name": name, "error": error.to_string()})
            }
        });
        let (backend, device) = (caps.backend, &caps.device);
        flags.cases.save(&json!({"version": 1, "backend": backend, "device": device, "copy_gb_s": roofline.copy_gb_s, "peak_tflops": roofline.peak_tflops, "cases": results}))?;
    }
    // A case may be too large for a device, but a device that has faulted fails here.
    Ok(pollster::block_on(device.fence(Queue::Compute))?)
}

//! `weir plan`: memory, capacity and speed limits for a model and a GPU, from its config alone.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::device::MemoryFlags;
use crate::backend::tally;
use crate::hub::{self, Needs};
use crate::model::{Checkpoint, Config, Source};
use crate::runner::{Plan, RunnerBuilder};
use crate::units::gib;

pub const EXAMPLES: &str = "\
It needs no GPU and no weights. Its speeds are upper limits, from memory traffic alone.

Examples:
  weir plan --model-path deepseek-ai/DeepSeek-V4-Flash --tp 4
  weir plan --model-path /models/DeepSeek-V4-Flash --gpu h200 --tp 2 --json";

const REQUESTS: [u32; 4] = [1, 32, 64, 256];
const CONTEXTS: [u32; 3] = [2048, 131_072, 524_288];

#[derive(Args, Clone, Debug)]
pub struct PlanFlags {
    /// A folder with the model's config.json, or the model's name on the Hugging Face hub
    #[arg(long, alias = "model", value_name = "PATH")]
    model_path: String,

    /// The GPU; rtx-pro-6000 is the Workstation or Max-Q edition, and h100 the SXM one
    #[arg(long, value_name = "CARD", default_value = "rtx-pro-6000")]
    gpu: Gpu,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    memory: MemoryFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Gpu {
    #[value(name = "rtx-pro-6000")]
    RtxPro6000,
    #[value(name = "rtx-pro-6000-server")]
    RtxPro6000Server,
    H100,
    H200,
}

impl Gpu {
    /// Its name, the GiB that a program can use, and its memory's GB/s.
    fn figures(self) -> (&'static str, u64, f64) {
        match self {
            Gpu::RtxPro6000 => ("RTX PRO 6000", 95, 1792.0),
            Gpu::RtxPro6000Server => ("RTX PRO 6000 Server", 95, 1597.0),
            Gpu::H100 => ("H100", 78, 3350.0),
            Gpu::H200 => ("H200", 139, 4800.0),
        }
    }
}

pub fn run(flags: &PlanFlags) -> Result<()> {
    let dir = hub::resolve(&flags.model_path, None, Needs::Config)?;
    let config = Config::read(&dir)?;
    let ((gpu, memory_gib, gb_s), ranks) = (flags.gpu.figures(), flags.memory.tp_size);
    let devices: Vec<_> = (0..ranks).map(|_| tally::open(gpu, memory_gib << 30)).collect();
    let steps: Vec<_> =
        CONTEXTS.iter().flat_map(|&context| REQUESTS.map(|n| (n, context))).collect();
    // If the weights are here, they tell whether the drafter that the config names was stripped.
    let weights = Checkpoint::open(&dir).map_or(Source::Dummy, Source::Checkpoint);
    let (settings, caps) = (flags.memory.settings(&config)?, devices[0].caps());
    let settings = flags.memory.speculation.with_default(settings, &config, &weights, caps)?;
    let plan = RunnerBuilder::for_devices(&config, &Source::Dummy, &settings, devices)?
        .remove(0)
        .plan(&steps)?;
    check_fit(plan.bytes.total(), memory_gib << 30)?;

    let report = Report { plan, gpu, ranks, gb_s, drafts: settings.decode_rows() - 1 };
    let text = if flags.json { format!("{:#}", report.json()) } else { report.tables() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Sizing leaves the activations out of its budget, so they may still be too much for a GPU.
pub fn check_fit(total_bytes: u64, memory_bytes: u64) -> Result<()> {
    ensure!(
        total_bytes <= memory_bytes,
        "with its activations the model needs {} of each card's {}; lower \
         --mem-fraction-static or --chunked-prefill-size",
        gib(total_bytes),
        gib(memory_bytes)
    );
    Ok(())
}

struct Report {
    plan: Plan,
    gpu: &'static str,
    ranks: u32,
    gb_s: f64,
    /// The most drafts in a step; 0 without a drafter.
    drafts: u32,
}

impl Report {
    /// Each context length, and how many requests of that length run at once.
    fn concurrency(&self) -> impl Iterator<Item = (u32, u64)> {
        let Plan { context_tokens, kv_tokens, slots, .. } = self.plan;
        let contexts = CONTEXTS
            .into_iter()
            .filter(move |&shorter| shorter < context_tokens)
            .chain([context_tokens]);
        contexts.map(move |context| (context, (kv_tokens / u64::from(context)).min(slots.into())))
    }

    /// Requests, context, and tokens a second if reading memory were all that took time.
    fn speeds(&self) -> impl Iterator<Item = (u32, u32, f64)> {
        let per_second = |bytes: u64| self.gb_s * 1e9 / bytes as f64;
        let steps = self.plan.decode.iter();
        steps.map(move |step| {
            (step.requests, step.context_tokens, f64::from(step.requests) * per_second(step.bytes))
        })
    }

    fn json(&self) -> serde_json::Value {
        let running =
            |(context, requests)| json!({"context_tokens": context, "requests": requests});
        let speed = |(requests, context, speed): (_, _, f64)| json!({"requests": requests, "context_tokens": context, "tokens_per_second": speed.round()});
        json!({
            "version": 1,
            "gpu": self.gpu,
            "tp_size": self.ranks,
            "drafts": self.drafts,
            "bytes_per_rank": self.plan.bytes,
            "kv_tokens": self.plan.kv_tokens,
            "context_tokens": self.plan.context_tokens,
            "concurrency": self.concurrency().map(running).collect::<Vec<_>>(),
            "modelled_decode_limits": self.speeds().map(speed).collect::<Vec<_>>(),
        })
    }

    fn tables(&self) -> String {
        let bytes = &self.plan.bytes;
        let mut lines = vec![format!("On each of {} x {}:", self.ranks, self.gpu)];
        for (purpose, bytes) in bytes.by_purpose().into_iter().chain([("total", bytes.total())]) {
            lines.push(format!("  {purpose:12}{:>12}", gib(bytes)));
        }
        if self.drafts > 0 {
            lines.push(
                "That includes the drafter; --speculative-algorithm none leaves it out.".into(),
            );
        }
        lines.push(format!(
            "\nThe pool holds {} tokens.\n   context  requests at once",
            self.plan.kv_tokens
        ));
        lines.extend(
            self.concurrency().map(|(context, requests)| format!("{context:10}{requests:18}")),
        );
        lines.push(format!(
            "\nDecode limits without drafts, modelled from {} GB/s of memory traffic alone:",
            self.gb_s
        ));
        lines.push("   context  requests  tokens a second".into());
        lines
            .extend(self.speeds().map(|(requests, context, speed)| {
                format!("{context:10}{requests:10}{speed:17.0}")
            }));
        lines.join("\n")
    }
}

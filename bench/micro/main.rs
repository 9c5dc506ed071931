//! Benchmarks of Weir's own parts, with no model behind them.
//!
//! ```text
//! cargo bench --bench micro -- scheduler
//! cargo bench --bench micro -- router --model-path tests/data/tiny-v4
//! ```
//!
//! They are one program because each Cargo target costs a link of the whole crate.

mod api;
mod burst;
mod cpu_time;
mod recorder;
mod router;
mod scheduler;

use std::io::{IsTerminal, stderr};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// Benchmarks of Weir's own parts, with no model behind them.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench micro --")]
struct Cli {
    #[command(subcommand)]
    part: Option<Part>,

    /// Cargo passes this to every benchmark.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Part {
    /// The HTTP API alone: streams on one thread, tokenising a long prompt, and grammars
    Api(api::ApiFlags),
    /// The scheduler and the prefix cache alone, at the sizes of DeepSeek-V4-Flash
    Scheduler(scheduler::SchedulerFlags),
    /// A burst against a full-size prefill worker and decode worker, in virtual time
    Burst(burst::BurstFlags),
    /// The router alone: the delay that it adds to a token, and its cost with many workers
    Router(Box<router::RouterFlags>),
    /// The flight recorder alone: its cost to a worker with a full batch
    Recorder(recorder::RecorderFlags),
}

fn main() -> anyhow::Result<()> {
    let Some(part) = Cli::parse().part else { return Ok(Cli::command().print_help()?) };
    // A worker logs each request, and the benchmarks count what that costs.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "error,weir=info".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
    log.with_ansi(stderr().is_terminal()).with_target(false).init();
    match part {
        Part::Api(flags) => api::run(&flags),
        Part::Scheduler(flags) => scheduler::run(&flags),
        Part::Burst(flags) => burst::run(&flags),
        Part::Router(flags) => router::run(&flags),
        Part::Recorder(flags) => recorder::run(&flags),
    }
}

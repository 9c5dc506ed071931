//! `weir bench`: one subcommand for each thing that is measured.

mod api;
mod cpu_time;
mod kernels;
mod paced;
mod recorder;
mod remote;
mod router;
mod serving;
mod step;
mod timing;

use clap::Subcommand;

pub const EXAMPLES: &str = "\
For work on Weir itself there are also api, scheduler, burst, router, recorder and worker. Each has its \
own --help, and may change in any release.

Examples:
  weir bench serve http://127.0.0.1:30000
  weir bench step --model-path /models/DeepSeek-V4-Flash --tp 4";

const KERNEL_EXAMPLES: &str = "\
Examples:
  weir bench kernels --json kernels.json
  weir bench kernels --filter moe --rows 1,8";

const STEP_EXAMPLES: &str = "\
Examples:
  weir bench step --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --decode 1,32 --contexts 4096,524288
  # Agents' traffic: many requests at 142K, alone and beside a turn's prefill.
  weir bench step --model-path /models/DeepSeek-V4-Flash --tp 4 \\
      --decode 56 --mixed 56+3000 --prefill 0 --contexts 145408
  # Tune these steps again, with no limit on time.
  weir bench step --model-path /models/DeepSeek-V4-Flash --tp 4 --tune";

#[derive(Subcommand)]
pub enum Bench {
    /// TTFT, inter-token latency and goodput of any OpenAI endpoint
    #[command(after_help = remote::LOAD_EXAMPLES)]
    Serve(remote::LoadFlags),
    /// Recall of one fact, by its depth and the prompt's length, from any OpenAI endpoint
    #[command(after_help = remote::NEEDLE_EXAMPLES)]
    Needle(remote::NeedleFlags),
    /// Whether one OpenAI endpoint gives the logprobs and the recall that another did
    #[command(subcommand, after_help = remote::PARITY_EXAMPLES)]
    Parity(remote::Parity),
    /// Each kernel at one rank's share of DeepSeek-V4-Flash over four
    #[command(after_help = KERNEL_EXAMPLES)]
    Kernels(kernels::KernelFlags),
    /// One rank's whole decode and prefill steps, on made-up weights, with each op's share
    #[command(after_help = STEP_EXAMPLES)]
    Step(Box<step::StepFlags>),
    /// The HTTP API alone: streams on one thread, tokenising a long prompt, and grammars
    #[command(hide = true)]
    Api(api::ApiFlags),
    /// The scheduler and the prefix cache alone, at the sizes of DeepSeek-V4-Flash
    #[command(hide = true)]
    Scheduler(serving::scheduler::SchedulerFlags),
    /// A burst against the full-size prefill/decode split, in virtual time
    #[command(hide = true)]
    Burst(serving::burst::BurstFlags),
    /// The router alone: the delay that it adds to a token, and its cost with many workers
    #[command(hide = true)]
    Router(router::RouterFlags),
    /// The flight recorder alone: its cost to a worker with a full batch
    #[command(hide = true)]
    Recorder(recorder::RecorderFlags),
    /// A worker whose model is a clock, to measure overload and routing at a GPU's pace
    #[command(hide = true, args_override_self = true)]
    Worker(Box<paced::PacedFlags>),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(flags) => remote::load(&flags),
            Self::Needle(flags) => remote::needle(flags),
            Self::Parity(parity) => remote::parity(parity),
            Self::Kernels(flags) => kernels::run(&flags),
            Self::Step(flags) => step::run(&flags),
            Self::Api(flags) => api::run(&flags),
            Self::Scheduler(flags) => serving::scheduler::run(&flags),
            Self::Burst(flags) => serving::burst::run(&flags),
            Self::Router(flags) => router::run(&flags),
            Self::Recorder(flags) => recorder::run(&flags),
            Self::Worker(flags) => paced::run(*flags),
        }
    }
}

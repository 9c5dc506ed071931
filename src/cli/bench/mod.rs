//! `weir bench`: one subcommand for each thing that is measured.

mod api;
mod kernels;
mod paced;
mod recorder;
mod remote;
mod router;
mod serving;
mod step;
mod timing;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Bench {
    /// Time to first token, token interval and goodput of any OpenAI endpoint
    Serve(remote::load::LoadFlags),
    /// Recall of one fact, by its depth and the prompt's length, from any OpenAI endpoint
    Needle(remote::needle::NeedleFlags),
    /// Whether one OpenAI endpoint gives the logprobs and the recall that another did
    #[command(subcommand)]
    Parity(remote::parity::Parity),
    /// Each kernel at one rank's share of DeepSeek-V4-Flash over four
    Kernels(kernels::KernelFlags),
    /// One rank's whole decode and prefill steps, on made-up weights, with each op's share
    Step(Box<step::StepFlags>),
    /// The HTTP API alone: streams on one thread, tokenising a long prompt, and grammars
    Api(api::ApiFlags),
    /// The scheduler and the prefix cache alone, at the sizes of DeepSeek-V4-Flash
    Scheduler(serving::scheduler::SchedulerFlags),
    /// A burst against the full-size prefill/decode split, in virtual time
    Burst(serving::burst::BurstFlags),
    /// The router alone: the delay that it adds to a token, and its cost with many workers
    Router(router::RouterFlags),
    /// The flight recorder alone: its cost to a worker with a full batch
    Recorder(recorder::RecorderFlags),
    /// A worker whose model is a clock, to measure overload and routing at a GPU's pace
    #[command(args_override_self = true)]
    Worker(Box<paced::PacedFlags>),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(flags) => remote::load::run(&flags),
            Self::Needle(flags) => remote::needle::run(&flags),
            Self::Parity(parity) => parity.run(),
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

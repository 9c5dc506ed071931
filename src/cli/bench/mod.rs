//! `weir bench`: one subcommand for each thing that is measured.

mod api;
mod kernels;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Bench {
    /// Each kernel at one rank's share of DeepSeek-V4-Flash over four
    Kernels(kernels::KernelFlags),
    /// The HTTP API alone: streams on one thread, and the tokenising of a long prompt
    Api(api::ApiFlags),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Kernels(flags) => kernels::run(&flags),
            Self::Api(flags) => api::run(&flags),
        }
    }
}

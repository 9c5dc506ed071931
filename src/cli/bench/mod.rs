//! `weir bench`: one subcommand for each thing that is measured.

mod api;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Bench {
    /// The HTTP API alone: streams on one thread, and the tokenising of a long prompt
    Api(api::ApiFlags),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Api(flags) => api::run(&flags),
        }
    }
}

//! SGLang's flags for speculative decoding.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::model::{Algorithm, Config, Speculation};

/// A number that is 0 is left to the model, as SGLang leaves one that is not given.
#[derive(Args, Clone, Debug)]
pub struct SpeculationFlags {
    /// Draft tokens with the checkpoint's own drafter: EAGLE for MTP, DSPARK for the 0731 release's
    #[arg(long, alias = "speculative-algo", value_name = "NAME", default_value = "none")]
    speculative_algorithm: Name,

    /// The most drafts that EAGLE makes in a step [default: 3]
    #[arg(long, value_name = "N")]
    speculative_num_steps: Option<u32>,

    /// The most drafts that DSPARK makes in a step [default: the checkpoint's block size]
    #[arg(long, value_name = "N")]
    speculative_dspark_block_size: Option<u32>,

    /// One more than the most drafts in a step, unless one of the two flags above is given
    #[arg(long, value_name = "N")]
    speculative_num_draft_tokens: Option<u32>,

    /// Drafts form a chain, not a tree, so this can only be 1
    #[arg(long, value_name = "N")]
    speculative_eagle_topk: Option<u32>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    None,
    #[value(name = "EAGLE", aliases = ["NEXTN", "MTP"])]
    Eagle,
    #[value(name = "DSPARK")]
    DSpark,
}

impl SpeculationFlags {
    pub fn speculation(&self, config: &Config) -> Result<Option<Speculation>> {
        let (algorithm, drafts) = match self.speculative_algorithm {
            Name::None => return Ok(None),
            Name::Eagle => (Algorithm::Mtp, self.speculative_num_steps),
            Name::DSpark => (Algorithm::DSpark, self.speculative_dspark_block_size),
        };
        ensure!(
            self.speculative_eagle_topk.is_none_or(|width| width <= 1),
            "--speculative-eagle-topk must be 1: drafts form a chain, not a tree"
        );
        let given = |number: Option<u32>| number.filter(|&number| number > 0);
        let drafts = given(drafts).or(given(self.speculative_num_draft_tokens).map(|n| n - 1));
        config.speculation(algorithm, drafts).map(Some).context("--speculative-algorithm")
    }
}

//! SGLang's flags for speculative decoding, and the drafter that runs when they name none.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::backend::{Caps, tally};
use crate::model::{self, Algorithm, Config, Shard, Source, Speculation};
use crate::runner::Settings;

/// A number that is 0 is left to the model, as SGLang leaves one that is not given.
#[derive(Args, Clone, Debug)]
pub struct SpeculationFlags {
    /// The drafter: EAGLE for MTP, DSPARK for the 0731 release's; auto is the checkpoint's own on
    /// CUDA, and none on other backends
    #[arg(long, alias = "speculative-algo", value_name = "NAME", default_value = "auto")]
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

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Name {
    Auto,
    None,
    #[value(name = "EAGLE", aliases = ["NEXTN", "MTP"])]
    Eagle,
    #[value(name = "DSPARK")]
    DSpark,
}

impl SpeculationFlags {
    /// The drafter that the flags name, if they name one.
    pub fn speculation(&self, config: &Config) -> Result<Option<Speculation>> {
        let algorithm = match self.speculative_algorithm {
            Name::Auto | Name::None => return Ok(None),
            Name::Eagle => Algorithm::Mtp,
            Name::DSpark => Algorithm::DSpark,
        };
        self.configure(config, algorithm).map(Some)
    }

    /// `settings` for a device with `caps`. Under `auto` on CUDA they gain the checkpoint's drafter,
    /// unless it cannot be loaded: conversions often drop its tensors and leave the config alone.
    pub fn with_default(
        &self,
        settings: Settings,
        config: &Config,
        source: &Source,
        caps: &Caps,
    ) -> Result<Settings> {
        let is_wanted = self.speculative_algorithm == Name::Auto && caps.backend == "cuda";
        let Some(algorithm) = config.spec.drafter.filter(|_| is_wanted) else {
            return Ok(settings);
        };
        let unusable = match config.speculation(algorithm, None) {
            Ok(_) => {
                let speculation = Some(self.configure(config, algorithm)?);
                let drafting = Settings { speculation, ..settings.clone() };
                // A shard without layers has only the head and the drafter to check.
                let shard = Shard { rank: 0, ranks: 1, layers: config.layers()..config.layers() };
                let build = drafting.build(config, caps, shard)?;
                match model::declare(config, source, &build, &mut *tally::open("", u64::MAX)) {
                    Ok(_) => return Ok(drafting),
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        tracing::warn!(
            "speculative decoding is off, since the drafter cannot be loaded: {unusable:#}"
        );
        Ok(settings)
    }

    fn configure(&self, config: &Config, algorithm: Algorithm) -> Result<Speculation> {
        ensure!(
            self.speculative_eagle_topk.is_none_or(|width| width <= 1),
            "--speculative-eagle-topk must be 1: drafts form a chain, not a tree"
        );
        let drafts = match algorithm {
            Algorithm::Mtp => self.speculative_num_steps,
            Algorithm::DSpark => self.speculative_dspark_block_size,
        };
        let given = |number: Option<u32>| number.filter(|&number| number > 0);
        let drafts = given(drafts).or(given(self.speculative_num_draft_tokens).map(|n| n - 1));
        config.speculation(algorithm, drafts).context("--speculative-algorithm")
    }
}

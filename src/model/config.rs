//! `config.json`: which architecture a checkpoint has, or why Weir cannot run it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{Algorithm, ModelSpec, Speculation, json, llama, v4};

pub struct Config {
    pub(super) architecture: Architecture,
    /// The file's contents, without its layout.
    pub(super) canonical: String,
    pub labels: Labels,
    pub spec: ModelSpec,
}

/// What the file says besides the forward pass.
#[derive(Deserialize)]
pub struct Labels {
    /// In lower case.
    pub model_type: String,
    #[serde(default)]
    pub architectures: Vec<String>,
    pub eos_token_id: Option<json::TokenIds>,
    expert_dtype: Option<String>,
}

pub(super) enum Architecture {
    V4(v4::Config),
    Llama(llama::Config),
}

impl Config {
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join("config.json");
        if !super::files::exists(&path) {
            super::checkpoint::refuse_other_formats(dir)?;
        }
        Self::from_json(json::read(&path)?).with_context(|| path.display().to_string())
    }

    pub fn from_json(mut json: Value) -> Result<Self> {
        let fields = json.as_object_mut().context("expected a JSON object")?;
        fields.retain(|_, value| !value.is_null());
        let vision =
            ["vision_n_layers", "vision_config"].into_iter().find(|key| fields.contains_key(*key));
        if let Some(key) = vision {
            bail!("`{key}` marks a vision model, and Weir serves text models only");
        }
        let mut labels: Labels = json::typed(&json)?;
        labels.model_type.make_ascii_lowercase();
        let architecture = match labels.model_type.as_str() {
            "deepseek_v4" => Architecture::V4(v4::Config::from_json(&json)?),
            family if llama::MODEL_TYPES.contains(&family) => {
                Architecture::Llama(llama::Config::from_json(family, &json)?)
            }
            "deepseek_v41" => bail!(
                "DeepSeek-V4.1 (`deepseek_v41`) is not supported: its architecture differs from V4's"
            ),
            other => bail!(
                "model type {other:?} is not supported; Weir runs deepseek_v4, {}",
                llama::MODEL_TYPES.join(", ")
            ),
        };
        json.sort_all_objects();
        let spec = match &architecture {
            Architecture::V4(config) => config.spec(),
            Architecture::Llama(config) => config.spec(),
        };
        Ok(Self { architecture, canonical: json.to_string(), labels, spec })
    }

    pub fn vocab(&self) -> u32 {
        self.spec.vocab
    }

    pub fn layers(&self) -> u32 {
        self.spec.layers
    }

    pub fn context_tokens(&self) -> u32 {
        self.spec.context_tokens
    }

    /// Fails, with the reason, unless the model has this drafter. `drafts` defaults to its usual.
    pub fn speculation(&self, algorithm: Algorithm, drafts: Option<u32>) -> Result<Speculation> {
        match &self.architecture {
            Architecture::V4(config) => config.speculation(algorithm, drafts),
            Architecture::Llama(_) => bail!("this model has no drafter"),
        }
    }

    /// For weights that are still to be downloaded. Weights that are on disk are checked by their
    /// tensors.
    pub fn check_expert_dtype(&self) -> Result<()> {
        let dtype = self.labels.expert_dtype.as_deref().unwrap_or("fp4");
        ensure!(
            !dtype.eq_ignore_ascii_case("fp8"),
            "config.json has `expert_dtype` {dtype:?}, as the Base checkpoints do, whose F32 block \
             scales are not supported; use a release with FP4 experts"
        );
        Ok(())
    }

    /// Fails, with the reason, if the model cannot be divided between this many ranks.
    pub fn check_ranks(&self, ranks: u32) -> Result<()> {
        match &self.architecture {
            Architecture::V4(config) => config.check_ranks(ranks),
            Architecture::Llama(_) if ranks == 1 => Ok(()),
            Architecture::Llama(_) => bail!("a {} model runs on one rank", self.labels.model_type),
        }
    }
}

/// Requires each named size to be a multiple of `unit`, from `unit` up to `max`.
pub(super) fn check_sizes(sizes: &[(&str, u32)], unit: u32, max: u32) -> Result<()> {
    for &(name, size) in sizes {
        ensure!(
            (unit..=max).contains(&size),
            "`{name}` is {size}; it must be from {unit} to {max}"
        );
        ensure!(size.is_multiple_of(unit), "`{name}` is {size}; it must be a multiple of {unit}");
    }
    Ok(())
}

pub(super) fn check_positive(values: &[(&str, f32)]) -> Result<()> {
    for &(name, value) in values {
        ensure!(value > 0.0 && value.is_finite(), "`{name}` is {value}; it must be above 0");
    }
    Ok(())
}

/// Requires each key, given as a JSON pointer, to be absent or to have the only value Weir
/// computes.
pub(super) fn check_fixed(json: &Value, fixed: &[(&str, Value)]) -> Result<()> {
    for (pointer, only) in fixed {
        let Some(value) = json.pointer(pointer).filter(|value| !value.is_null()) else { continue };
        let same = value.to_string().eq_ignore_ascii_case(&only.to_string());
        let name = pointer[1..].replace('/', ".");
        ensure!(same, "`{name}` is {value}, which is not supported; it must be {only}");
    }
    Ok(())
}

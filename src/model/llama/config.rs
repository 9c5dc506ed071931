//! The config of a Llama-style decoder: Llama, Mistral, Qwen2, Qwen3 and Granite, dense or MoE.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::config::{check_fixed, check_positive, check_sizes};
use crate::model::json::typed;
use crate::model::rope::Scaling;
use crate::model::{ChatSource, ModelSpec};
use crate::ops::{Encoding, Heads, MAX_EXPERTS_PER_TOKEN, Scoring};
use crate::setting::Setting;

/// Each `model_type` that [`Config::from_json`] reads.
pub const MODEL_TYPES: [&str; 7] =
    ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "granitemoe"];

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,

    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,

    max_position_embeddings: u32,
    sliding_window: Option<u32>,
    use_sliding_window: Option<bool>,

    rope_theta: Option<f32>,
    rope_scaling: Option<Scaling>,
    rope_parameters: Option<Scaling>,

    // These follow from the `model_type`, and from keys that only it gives a meaning.
    #[serde(skip)]
    pub qk_norm: bool,
    #[serde(skip)]
    pub multipliers: Multipliers,
    #[serde(skip)]
    moe: Option<Moe>,
}

/// Granite's constant factors. Other models have the defaults.
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct Multipliers {
    pub embedding_multiplier: f32,
    pub residual_multiplier: f32,
    /// The logits are divided by it.
    pub logits_scaling: f32,
    /// In place of `1 / sqrt(head_dim)`.
    attention_multiplier: Option<f32>,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self {
            embedding_multiplier: 1.0,
            residual_multiplier: 1.0,
            logits_scaling: 1.0,
            attention_multiplier: None,
        }
    }
}

#[derive(Clone)]
pub struct Moe {
    pub experts: u32,
    pub per_token: u32,
    pub width: u32,
    pub scoring: Scoring,
    pub layout: ExpertLayout,
    /// The layers that have a dense block instead.
    dense_layers: Vec<u32>,
}

/// How a checkpoint names and stores its experts.
#[derive(Clone, Copy)]
pub enum ExpertLayout {
    /// Qwen's: three tensors for each expert.
    Separate,
    /// Granite's: two tensors for a layer, of which one has each expert's gate and then its up.
    Stacked,
}

#[derive(Deserialize)]
struct GraniteMoeKeys {
    num_local_experts: u32,
    num_experts_per_tok: u32,
}

#[derive(Deserialize)]
struct QwenMoeKeys {
    /// transformers has saved it under both names.
    num_experts: Option<u32>,
    num_local_experts: Option<u32>,
    num_experts_per_tok: u32,
    moe_intermediate_size: u32,
    #[serde(default)]
    norm_topk_prob: bool,
    decoder_sparse_step: Option<u32>,
    #[serde(default)]
    mlp_only_layers: Vec<u32>,
}

impl Config {
    pub fn from_json(model_type: &str, json: &Value) -> Result<Self> {
        if let Some(quantization) = json.get("quantization_config") {
            let method = &quantization["quant_method"];
            bail!(
                "quantisation {method} is not supported for {model_type} models; use BF16, F16 or \
                 F32 weights, which {} can cast as they load",
                Setting::Quantization
            );
        }
        check_fixed(
            json,
            &[
                ("/hidden_act", json!("silu")),
                ("/mlp_bias", json!(false)),
                ("/attention_bias", json!(false)),
            ],
        )?;
        let mut c: Self = typed(json)?;
        let counts = [
            ("num_hidden_layers", c.num_hidden_layers),
            ("num_attention_heads", c.num_attention_heads),
        ];
        check_sizes(&counts, 1, 1024)?;
        c.read_family_keys(model_type, json)?;
        c.check()?;
        Ok(c)
    }

    /// A key that is absent has the default that transformers gives it in this family.
    fn read_family_keys(&mut self, model_type: &str, json: &Value) -> Result<()> {
        if model_type.starts_with("qwen3") {
            self.qk_norm = true;
            self.use_sliding_window.get_or_insert(false);
            if json.get("sliding_window").is_none() {
                self.sliding_window = Some(4096);
            }
        }
        if model_type.starts_with("granite") {
            self.multipliers = typed(json)?;
            self.multipliers.attention_multiplier.get_or_insert(1.0);
        }
        match model_type {
            "qwen3" => _ = self.head_dim.get_or_insert(128),
            "qwen3_moe" => self.moe = Some(self.qwen_moe(typed(json)?)?),
            "granitemoe" => {
                let keys: GraniteMoeKeys = typed(json)?;
                self.moe = Some(Moe {
                    experts: keys.num_local_experts,
                    per_token: keys.num_experts_per_tok,
                    width: self.intermediate_size,
                    scoring: Scoring::SoftmaxOfChosen,
                    layout: ExpertLayout::Stacked,
                    dense_layers: Vec::new(),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn qwen_moe(&self, keys: QwenMoeKeys) -> Result<Moe> {
        let experts = match (keys.num_experts, keys.num_local_experts) {
            (Some(one), Some(other)) if one != other => {
                bail!("`num_experts` is {one}, but `num_local_experts` is {other}")
            }
            (Some(experts), _) | (_, Some(experts)) => experts,
            (None, None) => bail!("missing field `num_experts`"),
        };
        let step = keys.decoder_sparse_step.unwrap_or(1);
        check_sizes(&[("decoder_sparse_step", step)], 1, 1024)?;
        check_sizes(&[("moe_intermediate_size", keys.moe_intermediate_size)], 32, 1 << 17)?;
        let is_dense =
            |layer: &u32| keys.mlp_only_layers.contains(layer) || !(layer + 1).is_multiple_of(step);
        Ok(Moe {
            experts,
            per_token: keys.num_experts_per_tok,
            width: keys.moe_intermediate_size,
            scoring: if keys.norm_topk_prob { Scoring::SoftmaxOfChosen } else { Scoring::Softmax },
            layout: ExpertLayout::Separate,
            dense_layers: (0..self.num_hidden_layers).filter(is_dense).collect(),
        })
    }

    fn check(&self) -> Result<()> {
        let widths =
            [("hidden_size", self.hidden_size), ("intermediate_size", self.intermediate_size)];
        check_sizes(&widths, 32, 1 << 17)?;
        let Heads { query, kv, width } = self.heads();
        check_sizes(&[("head_dim", width)], 16, 256)?;
        check_sizes(&[("num_attention_heads * head_dim", query * width)], 32, 1 << 17)?;
        ensure!(
            query.is_multiple_of(kv),
            "`num_key_value_heads` must divide `num_attention_heads`"
        );
        if let Some(moe) = &self.moe {
            check_sizes(&[("num_local_experts", moe.experts)], 1, 1024)?;
            let most = moe.experts.min(MAX_EXPERTS_PER_TOKEN);
            check_sizes(&[("num_experts_per_tok", moe.per_token)], 1, most)?;
            ensure!(
                moe.experts * self.num_hidden_layers <= 1 << 16,
                "`num_hidden_layers` layers of {} experts each are more than 65,536 experts",
                moe.experts
            );
        }
        self.frequencies()?;
        let multipliers = self.multipliers;
        check_positive(&[
            ("rms_norm_eps", self.rms_norm_eps),
            ("embedding_multiplier", multipliers.embedding_multiplier),
            ("residual_multiplier", multipliers.residual_multiplier),
            ("logits_scaling", multipliers.logits_scaling),
            ("attention_multiplier", multipliers.attention_multiplier.unwrap_or(1.0)),
            ("rope_scaling.attention_factor", self.scaling().attention_factor()),
        ])?;
        let lengths =
            [("vocab_size", self.vocab_size), ("max_position_embeddings", self.context_tokens())];
        check_sizes(&lengths, 1, 1 << 24)
    }

    pub fn spec(&self) -> ModelSpec {
        ModelSpec {
            vocab: self.vocab_size,
            layers: self.num_hidden_layers,
            context_tokens: self.context_tokens(),
            page_tokens: 16,
            min_page_tokens: 1,
            kv_formats: &[Encoding::Bf16, Encoding::F32],
            chat: ChatSource::Template,
            drafter: None,
            tensor_parallel: false,
        }
    }

    pub fn heads(&self) -> Heads {
        let query = self.num_attention_heads;
        let width = self.head_dim.unwrap_or(self.hidden_size / query);
        Heads { query, kv: self.num_key_value_heads.unwrap_or(query), width }
    }

    /// `None` if the layer is dense.
    pub fn moe_in(&self, layer: u32) -> Option<&Moe> {
        self.moe.as_ref().filter(|moe| !moe.dense_layers.contains(&layer))
    }

    /// YaRN extends the context. A model with a sliding window is served up to the window's length,
    /// where it changes nothing.
    fn context_tokens(&self) -> u32 {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        let longest = self.max_position_embeddings.max(self.scaling().yarn_context_tokens());
        longest.min(window.unwrap_or(u32::MAX))
    }

    fn scaling(&self) -> Scaling {
        self.completed(self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()))
    }

    fn completed(&self, scaling: Option<&Scaling>) -> Scaling {
        scaling.cloned().unwrap_or_default().with_yarn_defaults(self.max_position_embeddings)
    }

    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let (scaling, pairs) = (self.scaling(), self.heads().width / 2);
        let theta = scaling.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        check_positive(&[("rope_theta", theta)])?;
        let frequencies = scaling.frequencies(theta, pairs)?;
        if self.rope_parameters.is_some() && self.rope_scaling.is_some() {
            let older = self.completed(self.rope_scaling.as_ref());
            ensure!(
                older.frequencies(theta, pairs)? == frequencies
                    && older.attention_factor() == scaling.attention_factor(),
                "`rope_scaling` disagrees with `rope_parameters`; move its keys into `rope_parameters`"
            );
        }
        Ok(frequencies)
    }

    /// What multiplies attention's logits, besides `1 / sqrt(head_dim)`. YaRN's factor applies to
    /// queries and to keys, so the queries take its square and the cache holds plain keys.
    pub fn query_scale(&self) -> f32 {
        let usual_inverse = (self.heads().width as f32).sqrt();
        let own = self.multipliers.attention_multiplier.map_or(1.0, |own| own * usual_inverse);
        own * self.scaling().attention_factor().powi(2)
    }
}

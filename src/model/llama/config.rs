//! The config of a dense Llama-family model: Llama, Mistral or Qwen2.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::config::{check_fixed, check_positive, check_sizes};
use crate::model::json::typed;
use crate::model::rope::Scaling;
use crate::model::{ChatSource, ModelSpec};
use crate::ops::{Encoding, Heads};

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
}

impl Config {
    pub fn from_json(json: &Value) -> Result<Self> {
        if let Some(quantization) = json.get("quantization_config") {
            let method = &quantization["quant_method"];
            bail!(
                "quantisation {method} is not supported for Llama-family models; use BF16, F16 or F32 weights"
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
        let c: Self = typed(json)?;
        check_sizes(
            &[("hidden_size", c.hidden_size), ("intermediate_size", c.intermediate_size)],
            32,
            1 << 17,
        )?;
        check_sizes(
            &[
                ("num_hidden_layers", c.num_hidden_layers),
                ("num_attention_heads", c.num_attention_heads),
            ],
            1,
            1024,
        )?;
        check_sizes(
            &[("vocab_size", c.vocab_size), ("max_position_embeddings", c.context_tokens())],
            1,
            1 << 24,
        )?;
        let Heads { query, kv, width } = c.heads();
        check_sizes(&[("head_dim", width)], 16, 256)?;
        check_sizes(&[("num_attention_heads * head_dim", query * width)], 32, 1 << 17)?;
        ensure!(
            query.is_multiple_of(kv),
            "`num_key_value_heads` must divide `num_attention_heads`"
        );
        check_positive(&[("rms_norm_eps", c.rms_norm_eps)])?;
        c.frequencies()?;
        Ok(c)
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

    /// A model with a sliding window is served up to the window's length, where it changes nothing.
    pub fn context_tokens(&self) -> u32 {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        self.max_position_embeddings.min(window.unwrap_or(u32::MAX))
    }

    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let scaling =
            self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default();
        // These models' YaRN also scales the attention logits, which V4's does not.
        ensure!(
            scaling.kind() != "yarn",
            "`rope_scaling` of type \"yarn\" is not supported for Llama-family models"
        );
        let theta = scaling.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        check_positive(&[("rope_theta", theta)])?;
        scaling.frequencies(theta, self.heads().width / 2)
    }
}

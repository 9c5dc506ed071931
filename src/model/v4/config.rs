//! DeepSeek-V4's config, of the original release or of 0731. A drafter's keys are checked only if
//! it is asked for.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::config::{check_fixed, check_positive, check_sizes};
use crate::model::json::typed;
use crate::model::rope::Scaling;
use crate::model::{Algorithm, ChatSource, ModelSpec, Speculation};
use crate::ops::{Cursor, Encoding, MAX_EXPERTS_PER_TOKEN, MAX_STREAMS};

/// The ratio of the layers that have overlapping groups and an indexer.
pub const INDEXED_RATIO: u32 = 4;

/// The number of drafts that SGLang is usually run with.
const USUAL_MTP_DRAFTS: u32 = 3;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub num_hidden_layers: u32,
    pub max_position_embeddings: u32,
    pub rms_norm_eps: f32,

    pub hc_mult: u32,
    pub hc_sinkhorn_iters: u32,
    pub hc_eps: f32,

    pub num_attention_heads: u32,
    pub head_dim: u32,
    pub qk_rope_head_dim: u32,
    pub q_lora_rank: u32,
    pub o_groups: u32,
    pub o_lora_rank: u32,
    pub sliding_window: u32,
    /// One for each layer, then some for the drafter.
    pub compress_ratios: Vec<u32>,
    pub index_n_heads: u32,
    pub index_head_dim: u32,
    pub index_topk: u32,

    rope_theta: f32,
    compress_rope_theta: f32,
    #[serde(default)]
    rope_scaling: Scaling,

    pub n_routed_experts: u32,
    pub num_experts_per_tok: u32,
    pub moe_intermediate_size: u32,
    pub num_hash_layers: u32,
    pub routed_scaling_factor: f32,
    pub swiglu_limit: f32,

    /// The 0731 release sets this too, although it has no MTP layer.
    #[serde(default)]
    num_nextn_predict_layers: u32,
    /// 0 without DSpark.
    #[serde(default)]
    pub dspark_block_size: u32,
    #[serde(default)]
    pub dspark_noise_token_id: u32,
    #[serde(default)]
    pub dspark_target_layer_ids: Vec<u32>,
    #[serde(default)]
    pub dspark_markov_rank: u32,
}

impl Config {
    pub fn from_json(json: &Value) -> Result<Self> {
        let fixed = [
            ("/quantization_config/quant_method", json!("fp8")),
            ("/quantization_config/fmt", json!("e4m3")),
            ("/quantization_config/weight_block_size", json!([128, 128])),
            ("/scoring_func", json!("sqrtsoftplus")),
            ("/hidden_act", json!("silu")),
            ("/norm_topk_prob", json!(true)),
            ("/n_shared_experts", json!(1)),
            ("/num_key_value_heads", json!(1)),
            ("/attention_bias", json!(false)),
            ("/tie_word_embeddings", json!(false)),
        ];
        check_fixed(json, &fixed)?;
        let config: Self = typed(json)?;
        config.check_sizes()?;
        config.check_constants()?;
        Ok(config)
    }

    pub fn spec(&self) -> ModelSpec {
        let has_dspark = self.dspark_block_size > 0;
        let mtp = (self.num_nextn_predict_layers > 0).then_some(Algorithm::Mtp);
        ModelSpec {
            vocab: self.vocab_size,
            layers: self.num_hidden_layers,
            context_tokens: self.max_position_embeddings,
            page_tokens: 256,
            // A page holds whole entries of the most compressed layers.
            min_page_tokens: 128,
            kv_formats: &[Encoding::Fp8, Encoding::Bf16, Encoding::F32],
            chat: ChatSource::DeepSeekV4 { july: has_dspark },
            drafter: if has_dspark { Some(Algorithm::DSpark) } else { mtp },
            tensor_parallel: true,
        }
    }

    fn check_sizes(&self) -> Result<()> {
        let widths = [
            ("hidden_size", self.hidden_size),
            ("q_lora_rank", self.q_lora_rank),
            ("o_lora_rank", self.o_lora_rank),
            ("moe_intermediate_size", self.moe_intermediate_size),
        ];
        check_sizes(&widths, 128, 1 << 16)?;
        check_sizes(
            &[("head_dim", self.head_dim), ("index_head_dim", self.index_head_dim)],
            128,
            1024,
        )?;
        check_sizes(
            &[("qk_rope_head_dim", self.qk_rope_head_dim)],
            8,
            self.head_dim.min(self.index_head_dim),
        )?;
        let layers = [
            ("num_hidden_layers", self.num_hidden_layers),
            ("compress_ratios.length", self.compress_ratios.len() as u32),
        ];
        check_sizes(&layers, 1, 256)?;
        let counts = [
            ("num_attention_heads", self.num_attention_heads),
            ("o_groups", self.o_groups),
            ("index_n_heads", self.index_n_heads),
            ("n_routed_experts", self.n_routed_experts),
            ("hc_sinkhorn_iters", self.hc_sinkhorn_iters),
        ];
        check_sizes(&counts, 1, 1024)?;
        check_sizes(
            &[("index_topk", self.index_topk), ("sliding_window", self.sliding_window)],
            1,
            2048,
        )?;
        check_sizes(&[("vocab_size", self.vocab_size)], 1, 1 << 20)?;
        check_sizes(&[("max_position_embeddings", self.max_position_embeddings)], 1, 1 << 24)?;
        check_sizes(&[("hc_mult", self.hc_mult)], 1, MAX_STREAMS)?;
        check_sizes(
            &[("num_experts_per_tok", self.num_experts_per_tok)],
            1,
            MAX_EXPERTS_PER_TOKEN.min(self.n_routed_experts),
        )?;
        ensure!(
            self.num_attention_heads.is_multiple_of(self.o_groups),
            "`o_groups` must divide `num_attention_heads`"
        );
        Ok(())
    }

    fn check_constants(&self) -> Result<()> {
        check_positive(&[
            ("rms_norm_eps", self.rms_norm_eps),
            ("rope_theta", self.rope_theta),
            ("compress_rope_theta", self.compress_rope_theta),
            ("swiglu_limit", self.swiglu_limit),
            ("hc_eps", self.hc_eps),
            ("routed_scaling_factor", self.routed_scaling_factor),
        ])?;
        let (ratios, layers) = (&self.compress_ratios, self.num_hidden_layers);
        ensure!(
            ratios.len() >= layers as usize,
            "`compress_ratios` has {} values for {layers} layers",
            ratios.len()
        );
        for &ratio in ratios {
            ensure!(
                [0, INDEXED_RATIO, 128].contains(&ratio),
                "`compress_ratios` holds {ratio}; each must be 0, 4 or 128"
            );
        }
        self.frequencies(0).and(self.frequencies(INDEXED_RATIO)).map(drop)
    }

    pub fn check_ranks(&self, ranks: u32) -> Result<()> {
        ensure!(
            self.o_groups.is_multiple_of(ranks),
            "{ranks} ranks do not divide the model's {} `o_groups`",
            self.o_groups
        );
        ensure!(
            self.moe_intermediate_size.is_multiple_of(128 * ranks),
            "{ranks} ranks do not divide `moe_intermediate_size` {} into whole blocks of 128",
            self.moe_intermediate_size
        );
        ensure!(self.vocab_size >= ranks * ranks, "the vocabulary is too small for {ranks} ranks");
        Ok(())
    }

    pub fn speculation(&self, algorithm: Algorithm, drafts: Option<u32>) -> Result<Speculation> {
        let (drafts, block_rows) = match (algorithm, self.dspark_block_size) {
            (_, 0) if self.num_nextn_predict_layers == 0 => bail!("this model has no drafter"),
            (Algorithm::Mtp, 0) => (drafts.unwrap_or(USUAL_MTP_DRAFTS), 1),
            (Algorithm::Mtp, _) => bail!("this model's drafter is DSPARK, not EAGLE"),
            (Algorithm::DSpark, 0) => bail!("this model's drafter is EAGLE (MTP), not DSPARK"),
            // The rows of a block see each other, so a shorter one would change every draft.
            (Algorithm::DSpark, trained) => {
                self.check_dspark()?;
                (drafts.unwrap_or(trained), drafts.unwrap_or(0).max(trained))
            }
        };
        let most = Cursor::MAX_DRAFTS;
        ensure!((1..=most).contains(&drafts), "a step takes 1 to {most} drafts, not {drafts}");
        ensure!(
            self.drafter_ratios().iter().all(|&ratio| ratio == 0),
            "`compress_ratios` must be 0 for the drafter's layers"
        );
        Ok(Speculation { algorithm, drafts, block_rows })
    }

    /// One for each of the drafter's layers.
    pub fn drafter_ratios(&self) -> &[u32] {
        &self.compress_ratios[self.num_hidden_layers as usize..]
    }

    fn check_dspark(&self) -> Result<()> {
        check_sizes(&[("dspark_block_size", self.dspark_block_size)], 1, Cursor::MAX_DRAFTS)?;
        check_sizes(&[("dspark_markov_rank", self.dspark_markov_rank)], 32, 1 << 16)?;
        let targets = &self.dspark_target_layer_ids;
        ensure!(
            targets.is_sorted_by(|a, b| a < b)
                && targets.last().is_some_and(|&last| last < self.num_hidden_layers),
            "`dspark_target_layer_ids` must name layers of the model, in ascending order"
        );
        ensure!(
            self.dspark_noise_token_id < self.vocab_size,
            "`dspark_noise_token_id` is outside the vocabulary"
        );
        ensure!(!self.drafter_ratios().is_empty(), "`compress_ratios` lists no layer of DSpark's");
        Ok(())
    }

    /// The rotary frequencies of a layer with this ratio. Only compressed layers are scaled.
    pub fn frequencies(&self, ratio: u32) -> Result<Vec<f32>> {
        let pairs = self.qk_rope_head_dim / 2;
        match ratio {
            0 => Scaling::default().frequencies(self.rope_theta, pairs),
            _ => self.rope_scaling.frequencies(self.compress_rope_theta, pairs),
        }
    }
}

//! A layer's weights, by their names in the checkpoint.

use anyhow::{Result, ensure};

use super::config::{Config, ExpertLayout, Moe};
use crate::model::cut::Cut;
use crate::model::load::Loader;
use crate::model::state::PoolId;
use crate::ops::WeightFormat::{self, Fp8, Mxfp4};
use crate::ops::{BufferId, FeedForward, Heads, Matrix, Norm};

pub struct Layer {
    pub attention_norm: Norm,
    pub qkv: Matrix,
    pub qkv_bias: Option<BufferId>,
    pub qk_norm: Option<Norm>,
    pub pool: PoolId,
    pub out: Matrix,
    pub feed_forward_norm: Norm,
    /// With a router, `feed_forward` is a stack of experts.
    pub router: Option<Matrix>,
    pub feed_forward: FeedForward,
}

impl Layer {
    pub fn declare(c: &Config, index: u32, pool: PoolId, loader: &mut Loader) -> Result<Self> {
        let (Heads { query, kv, width }, hidden) = (c.heads, c.hidden_size);
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let qkv = [("q", query), ("k", kv), ("v", kv)];
        let qkv = qkv.map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * width));
        let mut qkv_bias = None;
        let bias = name("self_attn.q_proj.bias");
        if loader.has(&bias) {
            ensure!(c.qkv_bias, "the checkpoint has `{bias}`, but config.json implies no bias");
            let parts = qkv.iter().map(|(name, rows)| (format!("{name}.bias"), *rows));
            qkv_bias = Some(joined(loader, parts)?);
        }
        let mut qk_norm = None;
        if c.qk_norm {
            let parts = ["q", "k"].map(|of| (name(&format!("self_attn.{of}_norm.weight")), width));
            qk_norm = Some(Norm { weight: joined(loader, parts)?, eps: c.rms_norm_eps });
        }
        let (router, blocks) = match c.moe_in(index) {
            Some(moe) => {
                let (router, experts) = experts(moe, hidden, name);
                (Some(loader.matrix(router)?), experts)
            }
            None => (None, vec![block(&name("mlp"), c.intermediate_size, hidden, Fp8)]),
        };
        let qkv = qkv.map(|(name, rows)| Cut::whole(name, rows, hidden).castable(Fp8));
        let out = Cut::whole(name("self_attn.o_proj"), hidden, query * width).castable(Fp8);
        let mut norm = |part| loader.norm(&name(part), hidden, c.rms_norm_eps);
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            qkv: loader.stack(vec![qkv.into()])?,
            qkv_bias,
            qk_norm,
            pool,
            out: loader.matrix(out)?,
            router,
            feed_forward: loader.feed_forward(&blocks)?,
        })
    }
}

/// Small tensors of these names and lengths, end to end on the device.
fn joined(loader: &mut Loader, parts: impl IntoIterator<Item = (String, u32)>) -> Result<BufferId> {
    let parts = parts.into_iter().map(|(name, length)| loader.values(&name, &[length]));
    let values = parts.collect::<Result<Vec<_>>>()?.concat();
    loader.upload(&values)
}

/// The gate, up and down matrices under `name`.
fn block(name: &str, width: u32, hidden: u32, narrowest: WeightFormat) -> [Cut; 3] {
    [("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)].map(
        |(part, rows, cols)| {
            Cut::whole(format!("{name}.{part}_proj"), rows, cols).castable(narrowest)
        },
    )
}

/// A layer's router, and each of its experts' three matrices.
fn experts(moe: &Moe, hidden: u32, name: impl Fn(&str) -> String) -> (Cut, Vec<[Cut; 3]>) {
    let (count, width) = (moe.experts, moe.width);
    let expert = |index: u32| match moe.layout {
        ExpertLayout::Separate => {
            block(&name(&format!("mlp.experts.{index}")), width, hidden, Mxfp4)
        }
        ExpertLayout::Stacked => {
            let cut = |part, rows, cols| {
                let name = name(&format!("block_sparse_moe.{part}_linear"));
                Cut::whole(name, rows, cols).of_stack(index, count).castable(Mxfp4)
            };
            let inner = |rows| cut("input", 2 * width, hidden).rows(rows);
            [inner(0..width), inner(width..2 * width), cut("output", hidden, width)]
        }
    };
    let router = match moe.layout {
        ExpertLayout::Separate => "mlp.gate",
        ExpertLayout::Stacked => "block_sparse_moe.router.layer",
    };
    (Cut::whole(name(router), count, hidden), (0..count).map(expert).collect())
}

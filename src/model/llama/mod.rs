//! The forward pass of dense Llama-family models. They have pages and no rolling state.

mod config;

use anyhow::Result;

pub use self::config::Config;
use super::cut::Cut;
use super::load::Loader;
use super::state::{PoolId, RopeId};
use super::{Build, Model, State, StateShape};
use crate::ops::{
    AddNorm, Batch, BufferId, Embed, FeedForward, Heads, Matrix, Moe, Norm, Op, Over,
    PagedAttention, Project, RopeStore, RowFormat, Tensor,
};

pub struct Llama {
    heads: Heads,
    rope: RopeId,
    embedding: Option<Matrix>,
    layers: Vec<Layer>,
    head: Option<(Norm, Matrix)>,

    /// With `branch`, the last sublayer's result, all that passes between layers.
    residual: Tensor,
    branch: Tensor,
    input: Tensor,
    qkv: Tensor,
    queries: Tensor,
    attended: Tensor,
    logits: Tensor,
}

struct Layer {
    attention_norm: Norm,
    qkv: Matrix,
    qkv_bias: Option<BufferId>,
    pool: PoolId,
    out: Matrix,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
}

impl Layer {
    fn declare(c: &Config, index: u32, pool: PoolId, loader: &mut Loader) -> Result<Self> {
        let (Heads { query, kv, width }, hidden) = (c.heads(), c.hidden_size);
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let qkv = [("q", query), ("k", kv), ("v", kv)];
        let qkv = qkv.map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * width));
        let mut qkv_bias = None;
        if loader.has(&name("self_attn.q_proj.bias")) {
            let parts =
                qkv.iter().map(|(name, rows)| loader.values(&format!("{name}.bias"), &[*rows]));
            let bias = parts.collect::<Result<Vec<_>>>()?.concat();
            qkv_bias = Some(loader.upload(&bias)?);
        }
        let feed_forward = [
            Cut::whole(name("mlp.gate_proj"), c.intermediate_size, hidden),
            Cut::whole(name("mlp.up_proj"), c.intermediate_size, hidden),
            Cut::whole(name("mlp.down_proj"), hidden, c.intermediate_size),
        ];
        Ok(Self {
            attention_norm: loader.norm(&name("input_layernorm"), hidden, c.rms_norm_eps)?,
            qkv: loader
                .stack(vec![qkv.map(|(name, rows)| Cut::whole(name, rows, hidden)).into()])?,
            qkv_bias,
            pool,
            out: loader.matrix(Cut::whole(name("self_attn.o_proj"), hidden, query * width))?,
            feed_forward_norm: loader.norm(
                &name("post_attention_layernorm"),
                hidden,
                c.rms_norm_eps,
            )?,
            feed_forward: loader.feed_forward(&[feed_forward])?,
        })
    }
}

impl Llama {
    pub fn declare(
        c: &Config,
        build: &Build,
        loader: &mut Loader,
        state: &mut StateShape,
    ) -> Result<Self> {
        let (heads, hidden, rows, range) =
            (c.heads(), c.hidden_size, build.step_rows, build.shard.layers.clone());
        let vocabulary = |name| Cut::whole(name, c.vocab_size, hidden);
        let embedding = (range.start == 0)
            .then(|| loader.matrix(vocabulary("model.embed_tokens")))
            .transpose()?;
        let mut head = None;
        if range.end == c.num_hidden_layers {
            let matrix = match (c.tie_word_embeddings, embedding) {
                (true, Some(embedding)) => embedding,
                (true, None) => loader.matrix(vocabulary("model.embed_tokens"))?,
                (false, _) => loader.matrix(vocabulary("lm_head"))?,
            };
            head = Some((loader.norm("model.norm", hidden, c.rms_norm_eps)?, matrix));
        }
        let format = RowFormat::new(build.kv, 2 * heads.kv * heads.width);
        Ok(Self {
            heads,
            rope: state.add_rope(&c.frequencies()?),
            embedding,
            layers: range
                .map(|index| Layer::declare(c, index, state.add_pool(format, 1), loader))
                .collect::<Result<_>>()?,
            head,
            residual: loader.f32_tensor(rows, hidden)?,
            branch: loader.tensor(rows, hidden)?,
            input: loader.tensor(rows, hidden)?,
            qkv: loader.f32_tensor(rows, (heads.query + 2 * heads.kv) * heads.width)?,
            queries: loader.tensor(rows, heads.query * heads.width)?,
            attended: loader.tensor(rows, heads.query * heads.width)?,
            logits: loader.f32_tensor(build.step_outputs, c.vocab_size)?,
        })
    }

    fn add_norm(&self, batch: Batch, over: Over, first: bool, norm: Norm) -> Op {
        let Self { residual, branch, input, .. } = *self;
        Op::AddNorm(AddNorm { batch, over, residual, branch, first, norm, out: input })
    }
}

fn project(batch: Batch, over: Over, x: Tensor, matrix: Matrix, out: Tensor) -> Op {
    Op::Project(Project { batch, over, x, groups: 1, parts: vec![(matrix, out)] })
}

impl Model for Llama {
    fn trunk(&self, batch: Batch, state: &State) -> Vec<Op> {
        let Self { heads, branch, input, qkv, queries, attended, .. } = *self;
        let embed = |table| Op::Embed(Embed { batch, table, first_token: 0, out: branch });
        let mut ops: Vec<_> = self.embedding.map(embed).into_iter().collect();
        for (index, layer) in self.layers.iter().enumerate() {
            let (rope, pool) = (state.rope(self.rope), state.pool(layer.pool));
            ops.extend([
                self.add_norm(
                    batch,
                    Over::Rows,
                    index == 0 && self.embedding.is_some(),
                    layer.attention_norm,
                ),
                project(batch, Over::Rows, input, layer.qkv, qkv),
                Op::RopeStore(RopeStore {
                    batch,
                    heads,
                    rope,
                    qkv,
                    bias: layer.qkv_bias,
                    queries,
                    pool,
                }),
                Op::PagedAttention(PagedAttention { batch, heads, queries, pool, out: attended }),
                project(batch, Over::Rows, attended, layer.out, branch),
                self.add_norm(batch, Over::Rows, false, layer.feed_forward_norm),
                Op::Moe(Moe {
                    batch,
                    x: input,
                    shared: layer.feed_forward,
                    routed: None,
                    limit: f32::MAX,
                    out: branch,
                }),
            ]);
        }
        ops
    }

    fn head(&self, batch: Batch) -> Vec<Op> {
        let Some((norm, head)) = self.head else { return Vec::new() };
        vec![
            self.add_norm(batch, Over::Outputs, false, norm),
            project(batch, Over::Outputs, self.input, head, self.logits),
        ]
    }

    fn logits(&self) -> Tensor {
        self.logits
    }
}

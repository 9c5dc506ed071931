//! The forward pass of Llama-style decoders, dense or MoE. They have pages and no rolling state.

mod config;
mod weights;

use anyhow::Result;

pub use self::config::{Config, MODEL_TYPES};
use self::weights::Layer;
use super::cut::Cut;
use super::load::Loader;
use super::state::RopeId;
use super::{Build, Model, State, StateShape};
use crate::ops::{
    AddNorm, Batch, BufferId, Embed, Heads, Matrix, Moe, Norm, Op, Over, PagedAttention, Project,
    RopeStore, Route, RouteBy, Routed, RowFormat, Scoring, Tensor,
};

pub struct Llama {
    heads: Heads,
    rope: RopeId,
    query_scale: f32,
    embedding_scale: f32,
    branch_scale: f32,
    embedding: Option<Matrix>,
    layers: Vec<Layer>,
    head: Option<(Norm, Matrix)>,
    /// If any of the shard's layers has experts.
    routing: Option<Routing>,

    /// With `branch`, the last sublayer's result, all that passes between layers.
    residual: Tensor,
    branch: Tensor,
    input: Tensor,
    qkv: Tensor,
    queries: Tensor,
    attended: Tensor,
    logits: Tensor,
}

#[derive(Clone, Copy)]
struct Routing {
    logits: Tensor,
    chosen: BufferId,
    per_token: u32,
    scoring: Scoring,
}

impl Llama {
    pub fn declare(
        c: &Config,
        build: &Build,
        loader: &mut Loader,
        state: &mut StateShape,
    ) -> Result<Self> {
        let (heads, hidden, rows, range) =
            (c.heads, c.hidden_size, build.step_rows, build.shard.layers.clone());
        let vocabulary = |name| Cut::whole(name, c.vocab_size, hidden);
        let embedding = (range.start == 0)
            .then(|| loader.matrix(vocabulary("model.embed_tokens")))
            .transpose()?;
        let mut head = None;
        if range.end == c.num_hidden_layers {
            // As in transformers, a stored head that differs from the embedding is not tied to it.
            let is_tied = c.tie_word_embeddings
                && !loader.differs("lm_head.weight", "model.embed_tokens.weight");
            let matrix = match (is_tied, embedding) {
                (true, Some(embedding)) => embedding,
                (true, None) => loader.matrix(vocabulary("model.embed_tokens"))?,
                (false, _) => loader.matrix(vocabulary("lm_head"))?,
            };
            // The head is linear, so dividing its input divides the logits.
            let mut weight = loader.values("model.norm.weight", &[hidden])?;
            weight.iter_mut().for_each(|weight| *weight /= c.multipliers.logits_scaling);
            head = Some((Norm { weight: loader.upload(&weight)?, eps: c.rms_norm_eps }, matrix));
        }
        let mut routing = None;
        if let Some(moe) = range.clone().find_map(|index| c.moe_in(index)) {
            routing = Some(Routing {
                logits: loader.f32_tensor(rows, moe.experts)?,
                chosen: loader.scratch(rows, 4 * moe.per_token)?,
                per_token: moe.per_token,
                scoring: moe.scoring,
            });
        }
        let format = RowFormat::new(build.kv, 2 * heads.kv * heads.width);
        Ok(Self {
            heads,
            rope: state.add_rope(&c.rope.frequencies),
            query_scale: c.query_scale(),
            embedding_scale: c.multipliers.embedding_multiplier,
            branch_scale: c.multipliers.residual_multiplier,
            embedding,
            layers: range
                .map(|index| Layer::declare(c, index, state.add_pool(format, 1), loader))
                .collect::<Result<_>>()?,
            head,
            routing,
            residual: loader.f32_tensor(rows, hidden)?,
            branch: loader.tensor(rows, hidden)?,
            input: loader.tensor(rows, hidden)?,
            qkv: loader.f32_tensor(rows, (heads.query + 2 * heads.kv) * heads.width)?,
            queries: loader.tensor(rows, heads.query * heads.width)?,
            attended: loader.tensor(rows, heads.query * heads.width)?,
            logits: loader.f32_tensor(build.step_outputs, c.vocab_size)?,
        })
    }

    /// `first` is for the branch that holds the embedding.
    fn add_norm(&self, batch: Batch, over: Over, first: bool, norm: Norm) -> Op {
        let Self { residual, branch, input: out, .. } = *self;
        let branch_scale = if first { self.embedding_scale } else { self.branch_scale };
        Op::AddNorm(AddNorm { batch, over, residual, branch, branch_scale, first, norm, out })
    }

    fn attention(&self, batch: Batch, layer: &Layer, state: &State) -> [Op; 4] {
        let Self { heads, query_scale, branch, input, qkv, queries, attended, .. } = *self;
        let (rope, pool) = (state.rope(self.rope), state.pool(layer.pool));
        let (bias, norm) = (layer.qkv_bias, layer.qk_norm);
        [
            project(batch, Over::Rows, input, layer.qkv, qkv),
            Op::RopeStore(RopeStore {
                batch,
                heads,
                rope,
                qkv,
                bias,
                norm,
                query_scale,
                queries,
                pool,
            }),
            Op::PagedAttention(PagedAttention { batch, heads, queries, pool, out: attended }),
            project(batch, Over::Rows, attended, layer.out, branch),
        ]
    }

    fn feed_forward(&self, batch: Batch, layer: &Layer) -> Vec<Op> {
        let (x, experts) = (self.input, layer.feed_forward);
        let moe = |shared, routed| {
            Op::Moe(Moe { batch, x, shared, routed, limit: f32::MAX, out: self.branch })
        };
        let Some((router, routing)) = layer.router.zip(self.routing) else {
            return vec![moe(Some(experts), None)];
        };
        let Routing { logits, chosen, per_token, scoring } = routing;
        vec![
            project(batch, Over::Rows, x, router, logits),
            Op::Route(Route { batch, logits, by: RouteBy::Logit, per_token, chosen }),
            moe(None, Some(Routed { experts, logits, chosen, per_token, scoring, scale: 1.0 })),
        ]
    }
}

fn project(batch: Batch, over: Over, x: Tensor, matrix: Matrix, out: Tensor) -> Op {
    Op::Project(Project { batch, over, x, groups: 1, parts: vec![(matrix, out)] })
}

impl Model for Llama {
    fn trunk(&self, batch: Batch, state: &State) -> Vec<Op> {
        let embed = |table| Op::Embed(Embed { batch, table, first_token: 0, out: self.branch });
        let mut ops: Vec<_> = self.embedding.map(embed).into_iter().collect();
        for (index, layer) in self.layers.iter().enumerate() {
            let first = index == 0 && self.embedding.is_some();
            ops.push(self.add_norm(batch, Over::Rows, first, layer.attention_norm));
            ops.extend(self.attention(batch, layer, state));
            ops.push(self.add_norm(batch, Over::Rows, false, layer.feed_forward_norm));
            ops.extend(self.feed_forward(batch, layer));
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

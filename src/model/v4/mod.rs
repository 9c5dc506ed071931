//! DeepSeek-V4's forward pass, written once for every backend.

mod activations;
mod config;
mod weights;

use anyhow::Result;

use self::activations::Activations;
pub use self::config::Config;
use self::config::INDEXED_RATIO;
use self::weights::{Attention, Experts, Layer, Mixer, Reader};
use super::load::Loader;
use super::{Build, Model, Shard, State, StateShape};
use crate::ops::{
    AllGather, AllReduce, Append, Batch, BufferId, Compressor, Embed, Entries, HyperMix,
    IndexScore, Matrix, Moe, Op, Over, Pool, Project, Rope, Route, Routed, RowFormat, ScoreTile,
    Selection, SparseAttention, Tensor, TopK, Window,
};

pub struct V4 {
    config: Config,
    shard: Shard,
    kv: RowFormat,
    embedding: Option<Matrix>,
    layers: Vec<Layer>,
    head: Option<(Mixer, Matrix)>,
    acts: Activations,
}

fn kv_format(config: &Config, build: &Build) -> RowFormat {
    RowFormat::with_rotary(build.kv, config.head_dim, config.qk_rope_head_dim)
}

impl V4 {
    pub fn declare(
        config: &Config,
        build: &Build,
        loader: &mut Loader,
        state: &mut StateShape,
    ) -> Result<Self> {
        let layers = build.shard.layers.clone();
        let (first, last) = (layers.start == 0, layers.end == config.num_hidden_layers);
        let mut reader = Reader { config, build, loader, state };
        Ok(Self {
            config: config.clone(),
            shard: build.shard.clone(),
            kv: kv_format(config, build),
            embedding: first.then(|| reader.vocabulary("embed")).transpose()?,
            layers: layers.map(|index| reader.layer(index)).collect::<Result<_>>()?,
            head: if last {
                Some((reader.head_mixer()?, reader.vocabulary("head")?))
            } else {
                None
            },
            acts: Activations::alloc(config, build, loader)?,
        })
    }
}

impl Model for V4 {
    fn trunk(&self, batch: Batch, state: &State) -> Vec<Op> {
        let mut pass = Pass { model: self, batch, ops: Vec::new() };
        let [after_attention, after_experts] = self.acts.coefficients;
        let mut previous = Some(after_experts);
        if let Some(table) = self.embedding {
            let first_token = self.shard.share(self.config.vocab_size).start;
            pass.ops.push(Op::Embed(Embed { batch, table, first_token, out: self.acts.branch }));
            pass.reduce_branch();
            previous = None;
        }
        for layer in &self.layers {
            pass.mix(&layer.attention_mixer, previous, Some(after_attention));
            pass.attention(&layer.attention, state);
            pass.mix(&layer.experts_mixer, Some(after_attention), Some(after_experts));
            pass.experts(&layer.experts);
            previous = Some(after_experts);
        }
        pass.ops
    }

    fn head(&self, batch: Batch) -> Vec<Op> {
        let Some((mixer, head)) = &self.head else { return Vec::new() };
        let Activations { input, logits, rank_logits, coefficients, .. } = self.acts;
        let mut pass = Pass { model: self, batch, ops: Vec::new() };
        pass.mix(mixer, Some(coefficients[1]), None);
        let part = Tensor { width: head.shape.rows, ..rank_logits.unwrap_or(logits) };
        pass.ops.push(Op::Project(Project {
            batch,
            over: Over::Outputs,
            x: input,
            groups: 1,
            parts: vec![(*head, part)],
        }));
        if rank_logits.is_some() {
            pass.ops.push(Op::AllGather(AllGather { batch, part, out: logits }));
        }
        pass.ops
    }

    fn logits(&self) -> Tensor {
        self.acts.logits
    }
}

/// The ops of one program, as they are written. Each sublayer reads `input` and leaves `branch`.
struct Pass<'a> {
    model: &'a V4,
    batch: Batch,
    ops: Vec<Op>,
}

impl Pass<'_> {
    fn project(&mut self, x: Tensor, groups: u32, parts: Vec<(Matrix, Tensor)>) {
        self.ops.push(Op::Project(Project {
            batch: self.batch,
            over: Over::Rows,
            x,
            groups,
            parts,
        }));
    }

    fn reduce_branch(&mut self) {
        if self.model.shard.ranks > 1 {
            self.ops
                .push(Op::AllReduce(AllReduce { batch: self.batch, x: self.model.acts.branch }));
        }
    }

    fn mix(&mut self, mixer: &Mixer, previous: Option<BufferId>, next: Option<BufferId>) {
        let (V4 { config, acts, .. }, &Mixer { mix, base, scale, norm }) = (self.model, mixer);
        self.ops.push(Op::HyperMix(HyperMix {
            batch: self.batch,
            streams: acts.streams,
            branch: acts.branch,
            previous,
            next,
            mix,
            base,
            scale,
            eps: config.hc_eps,
            sinkhorn_rounds: config.hc_sinkhorn_iters,
            norm,
            out: acts.input,
        }));
    }

    fn attention(&mut self, layer: &Attention, state: &State) {
        let V4 { config, acts, shard, .. } = self.model;
        let append = self.append(layer, state);
        let (rope, window) = (append.rope, append.window);

        let mut queries = vec![(layer.query_up, acts.queries)];
        queries
            .extend(layer.indexer.as_ref().map(|indexer| (indexer.query_up, acts.index_queries)));
        self.project(acts.query_normed, 1, queries);

        let selection = layer
            .indexer
            .as_ref()
            .map(|indexer| self.select(rope, state.pool(indexer.compressor.pool)));
        let entries =
            append.compressors.first().map(|c| Entries { pool: c.pool, ratio: c.ratio, selection });
        self.ops.push(Op::SparseAttention(SparseAttention {
            batch: self.batch,
            rope,
            queries: acts.queries,
            eps: config.rms_norm_eps,
            sinks: layer.sinks,
            window,
            causal: true,
            entries,
            out: acts.attended,
        }));
        if !append.retain {
            self.ops.push(Op::Retain(append.as_retain()));
        }
        self.project(
            acts.attended,
            config.o_groups / shard.ranks,
            vec![(layer.out_down, acts.grouped)],
        );
        self.project(acts.grouped, 1, vec![(layer.out_up, acts.branch)]);
        self.reduce_branch();
    }

    /// Projects the sublayer's input, and writes this step's keys and entries.
    fn append(&mut self, layer: &Attention, state: &State) -> Append {
        let V4 { config, acts, kv, .. } = self.model;
        let mut parts = vec![(layer.query_down, acts.query), (layer.key, acts.key)];
        let mut compressors = Vec::new();
        let weights = layer
            .compressor
            .iter()
            .chain(layer.indexer.as_ref().map(|indexer| &indexer.compressor));
        for (weights, room) in weights.zip(acts.projected) {
            let projected = Tensor { width: weights.projection.shape.rows, ..room };
            parts.push((weights.projection, projected));
            compressors.push(Compressor {
                ratio: weights.ratio,
                overlap: weights.ratio == INDEXED_RATIO,
                projected,
                tail: state.ring(weights.tail),
                bias: weights.bias,
                norm: weights.norm,
                pool: state.pool(weights.pool),
            });
        }
        parts.extend(
            layer.indexer.as_ref().map(|indexer| (indexer.head_weights, acts.index_weights)),
        );
        self.project(acts.input, 1, parts);

        let append = Append {
            batch: self.batch,
            rope: state.rope(layer.rope),
            query: acts.query,
            query_norm: layer.query_norm,
            query_out: acts.query_normed,
            key: acts.key,
            key_norm: layer.key_norm,
            window: Window {
                tokens: config.sliding_window,
                format: *kv,
                fresh: acts.fresh,
                ring: state.ring(layer.window),
            },
            compressors,
            retain: self.batch.max_sequence_rows <= state.capacity.slack_rows,
        };
        self.ops.push(Op::Append(append.clone()));
        append
    }

    /// Scores and selects entries, for as many rows at a time as the score buffer holds.
    fn select(&mut self, rope: Rope, keys: Pool) -> Selection {
        let (batch, acts, keep) = (self.batch, &self.model.acts, self.model.config.index_topk);
        let stride = activations::score_stride(batch.context_tokens);
        let tile_rows = acts.scores.width / stride;
        for first in (0..batch.max_rows).step_by(tile_rows as usize) {
            let rows = first..batch.max_rows.min(first + tile_rows);
            let tile =
                ScoreTile { rows, ratio: INDEXED_RATIO, keep, scores: acts.scores.buffer, stride };
            let (queries, weights) = (acts.index_queries, acts.index_weights);
            self.ops.push(Op::IndexScore(IndexScore {
                batch,
                tile: tile.clone(),
                rope,
                queries,
                weights,
                keys,
            }));
            self.ops.push(Op::TopK(TopK { batch, tile, selected: acts.selected }));
        }
        Selection { selected: acts.selected, keep }
    }

    fn experts(&mut self, layer: &Experts) {
        let (V4 { config, acts, .. }, batch) = (self.model, self.batch);
        let (logits, chosen, per_token) =
            (acts.router_logits, acts.chosen, config.num_experts_per_tok);
        self.project(acts.input, 1, vec![(layer.router, logits)]);
        self.ops.push(Op::Route(Route { batch, logits, by: layer.route_by, per_token, chosen }));
        let scale = config.routed_scaling_factor;
        self.ops.push(Op::Moe(Moe {
            batch,
            x: acts.input,
            shared: layer.shared,
            routed: Some(Routed { experts: layer.routed, logits, chosen, per_token, scale }),
            limit: config.swiglu_limit,
            out: acts.branch,
        }));
        self.reduce_branch();
    }
}

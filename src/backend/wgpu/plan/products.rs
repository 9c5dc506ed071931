//! The ops that read weight matrices, and the router that chooses among them.

use std::ops::Range;

use super::{Planner, row_count};
use crate::backend::wgpu::launch::{Launch, Resource};
use crate::backend::wgpu::profile::{MAX_THREADS, Tiling};
use crate::backend::wgpu::weights::{BAND_ROWS, Layout};
use crate::ops::{
    Batch, Embed, FP8_BLOCK, FeedForward, MXFP4_BLOCK, Matrix, Moe, Over, Project, Route, RouteBy,
    Routed,
};

/// What a product does besides multiplying.
#[derive(Clone, Copy)]
struct Product {
    matrix: Matrix,
    /// [`Project::groups`].
    runs: u32,
    x: Resource,
    /// The row of `x` that the launch's first input is.
    first_input: u32,
    out: Resource,
    /// With a limit, `out` holds gates, which are applied to the result.
    gate_limit: Option<f32>,
}

impl Product {
    fn new(matrix: Matrix, x: impl Into<Resource>, out: impl Into<Resource>) -> Self {
        Self { matrix, runs: 1, x: x.into(), first_input: 0, out: out.into(), gate_limit: None }
    }
}

impl Planner<'_> {
    pub(super) fn embed(&self, op: &Embed) -> Vec<Launch> {
        let launch = self
            .by_item("embed", op.out.width / 4, op.batch.max_rows)
            .batch(&op.batch)
            .param("first_token", op.first_token)
            .bind("out", op.out);
        self.for_each_shard(launch, op.table)
    }

    pub(super) fn project(&self, op: &Project) -> Vec<Launch> {
        let rows = 0..op.batch.capacity(op.over);
        let part = |&(matrix, out)| {
            let product = Product { runs: op.groups, ..Product::new(matrix, op.x, out) };
            self.dense_product(&op.batch, op.over, &rows, 0, product)
        };
        op.parts.iter().flat_map(part).collect()
    }

    pub(super) fn route(&self, op: &Route) -> Launch {
        let launch = self
            .by_row("route", op.batch.max_rows, 1)
            .batch(&op.batch)
            .param("per_token", op.per_token)
            .param("experts", op.logits.width)
            .bind("logits", op.logits)
            .bind("chosen", op.chosen);
        match op.by {
            RouteBy::Token { table } => launch.stage("token").bind("table", table),
            RouteBy::Score { bias } => launch.stage("score").bind("bias", bias),
        }
    }

    pub(super) fn moe(&self, op: &Moe) -> Vec<Launch> {
        let per_token = op.routed.map_or(1, |routed| routed.per_token);
        let widest = op.shared.gate.shape.rows.max(op.out.width);
        let mut launches = Vec::new();
        for rows in self.spans(op.batch.max_rows, u64::from(per_token * widest) * 4) {
            let [gate, up, down] = feed_forward(op, &op.shared, &rows, 1, op.out.into());
            for (product, first_output) in [(gate, 0), (up, 0), (down, rows.start)] {
                launches.extend(self.dense_product(
                    &op.batch,
                    Over::Rows,
                    &rows,
                    first_output,
                    product,
                ));
            }
            if let Some(routed) = &op.routed {
                launches.extend(self.routed_experts(op, routed, &rows));
            }
        }
        launches
    }

    fn routed_experts(&self, op: &Moe, routed: &Routed, rows: &Range<u32>) -> Vec<Launch> {
        let (experts, per_token) = (routed.logits.width, routed.per_token);
        let count = row_count(rows) * per_token;
        // Routing is uneven, and most routes go to the busier experts.
        let tiling = self.0.tiling((2 * count).div_ceil(experts).min(row_count(rows)));
        // Each expert in use may leave one tile part empty.
        let tile_count = count.min(experts + count / tiling.inputs());
        let results =
            Resource::Scratch { slot: 1, bytes: u64::from(count) * u64::from(op.out.row_bytes()) };
        let with_routes = |launch: Launch| {
            launch
                .bind("routes", Resource::Scratch { slot: 2, bytes: u64::from(count) * 4 })
                .bind("tiles", Resource::Scratch { slot: 3, bytes: u64::from(tile_count) * 16 })
        };
        let with_choices = |launch: Launch| {
            launch.span(&op.batch, rows).param("per_token", per_token).bind("chosen", routed.chosen)
        };

        let group = Launch::new("moe", [1, 1, 1])
            .stage("group")
            .constant("THREADS", MAX_THREADS)
            .constant("EXPERTS", experts)
            .param("tile_routes", tiling.inputs())
            .param("tiles", tile_count);
        let mut launches = vec![with_routes(with_choices(group))];
        let [gate, up, down] = feed_forward(op, &routed.experts, rows, per_token, results);
        for (product, routes_per_input) in [(gate, per_token), (up, per_token), (down, 1)] {
            let launch = Launch::new("moe", [tile_count, 1, 1])
                .stage("experts")
                .param("routes_per_input", routes_per_input);
            launches.extend(self.product(with_routes(launch), tiling, product));
        }
        let combine = self
            .by_item("moe", op.out.width / 4, row_count(rows))
            .stage("combine")
            .param("experts", experts)
            .param("quads", op.out.width / 4)
            .float("scale", routed.scale)
            .bind("logits", routed.logits)
            .bind("results", results)
            .bind("out", op.out);
        launches.push(with_choices(combine));
        launches
    }

    fn dense_product(
        &self,
        batch: &Batch,
        over: Over,
        rows: &Range<u32>,
        first_output: u32,
        product: Product,
    ) -> Vec<Launch> {
        let tiling = self.0.tiling(row_count(rows));
        let launch = Launch::new("project", [row_count(rows).div_ceil(tiling.inputs()), 1, 1])
            .span(batch, rows)
            .param("over", over as u32)
            .param("first_output", first_output);
        self.product(launch, tiling, product)
    }

    /// Adds what `include/product.wgsl` needs to a launch that has a workgroup for each tile.
    fn product(&self, mut launch: Launch, tiling: Tiling, product: Product) -> Vec<Launch> {
        let bands = product.matrix.shape.rows.div_ceil(BAND_ROWS);
        launch.groups[1] = bands.div_ceil(tiling.bands);
        let launch = launch
            .constant("TOKENS", tiling.tokens)
            .constant("UNROLL", tiling.unroll)
            .constant("BANDS", tiling.bands)
            .constant("TOKEN_THREADS", tiling.token_threads)
            .constant("SLICES", tiling.slices)
            .param("matrix_bands", bands)
            .param("runs", product.runs)
            .param("run_bands", bands / product.runs)
            .param("first_input", product.first_input)
            .param("gated", product.gate_limit.is_some())
            .float("limit", product.gate_limit.unwrap_or_default())
            .bind("x", product.x)
            .bind("out", product.out);
        self.for_each_shard(launch, product.matrix)
    }

    /// Repeats a launch with what `include/weights.wgsl` needs to read each shard.
    fn for_each_shard(&self, launch: Launch, Matrix { id, shape }: Matrix) -> Vec<Launch> {
        let launch = launch
            .choice("format", format!("{:?}", shape.format))
            .constant("WEIGHT_BITS", (shape.row_bytes() * 8 / u64::from(shape.cols)) as u32)
            .constant("BAND_ROWS", BAND_ROWS)
            .constant("FP8_BLOCK", FP8_BLOCK)
            .constant("BLOCK_COLS", MXFP4_BLOCK)
            .param("rows", shape.rows)
            .param("blocks", shape.cols / MXFP4_BLOCK);
        let with_shard = |(shard, bands): (usize, Range<u32>)| {
            launch
                .clone()
                .param("first_band", bands.start)
                .param("shard_bands", bands.end - bands.start)
                .bind("weights", Resource::Values { matrix: id, shard })
                .bind("scales", Resource::Scales { matrix: id, shard })
        };
        Layout::new(shape, self.0.split_bytes).shards().enumerate().map(with_shard).collect()
    }
}

/// The gate, up and down products for a span whose rows each have `uses` results in `out`.
fn feed_forward(
    op: &Moe,
    weights: &FeedForward,
    rows: &Range<u32>,
    uses: u32,
    out: Resource,
) -> [Product; 3] {
    let bytes = u64::from(row_count(rows) * uses) * u64::from(weights.gate.shape.rows) * 4;
    let hidden = Resource::Scratch { slot: 0, bytes };
    let gate = Product { first_input: rows.start, ..Product::new(weights.gate, op.x, hidden) };
    let up = Product { matrix: weights.up, gate_limit: Some(op.limit), ..gate };
    [gate, up, Product::new(weights.down, hidden, out)]
}

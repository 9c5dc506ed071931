//! The ops that multiply by weights.

use super::tiling::{FEW_TOKENS, Product, Tiling};
use super::{Args, Kernel, Lowering, Pointer, args, require};
use crate::backend::Result;
use crate::backend::cuda::weights::Packed;
use crate::ops::{Dtype, Moe, Project};

/// Up to this many choices, each block finds its own job faster than a launch could sort them.
const MAX_UNGROUPED_CHOICES: u32 = 128;

/// How a `Moe`'s visits to experts are cut into jobs; `cuda/moe.cu` defines the words.
struct Jobs {
    experts: u32,
    per_token: u32,
    choices: u32,
    /// How many visits a job should have room for.
    tokens: u32,
    /// How many jobs a full step will have, roughly.
    expected: u32,
}

impl Jobs {
    fn of(op: &Moe) -> Self {
        let rows = op.batch.max_rows;
        let (experts, per_token) = op.routed.map_or((1, 0), |r| (r.logits.width, r.per_token));
        let choices = rows * per_token;
        // Routing is uneven, so leave room above the mean.
        let busy = if per_token == 0 { rows } else { (choices * 5 / 4).div_ceil(experts) };
        let tokens = busy.max(FEW_TOKENS).min(rows);
        Self { experts, per_token, choices, tokens, expected: 1 + choices.min(experts) }
    }

    fn grouped(&self) -> bool {
        self.choices > MAX_UNGROUPED_CHOICES
    }

    /// The most jobs that the routed experts can have.
    fn most(&self, tiling: Tiling) -> u32 {
        let sorted = self.experts + self.choices / tiling.tokens;
        if self.grouped() { sorted.min(self.choices) } else { self.choices }
    }
}

impl Lowering {
    pub fn project(&mut self, op: &Project) -> Result<()> {
        require((1..=Project::MAX_PARTS).contains(&op.parts.len()), "it has too many parts")?;
        let packed: Vec<_> = op.parts.iter().map(|(matrix, _)| Packed(matrix.shape)).collect();
        let product = Product {
            tokens: op.batch.capacity(op.over),
            tiles: packed.iter().map(|part| part.tiles()).sum(),
            slabs: packed[0].slabs(),
            paired: false,
            packings: &packed.iter().map(|part| part.packing()).collect::<Vec<_>>(),
        };
        let tiling = Tiling::choose(&product, self.target);

        let (mut parts, mut row_blocks) = (Args::default(), 0);
        for index in 0..Project::MAX_PARTS {
            // The unused places repeat the last part, with no blocks.
            let (matrix, out) = op.parts[index.min(op.parts.len() - 1)];
            let group_tiles = packed.get(index).map_or(0, |part| part.tiles() / op.groups);
            row_blocks += op.groups * group_tiles.div_ceil(tiling.block_tiles());
            parts = parts.and(args![matrix, out, out.dtype == Dtype::F32, row_blocks]);
        }
        let token_blocks = product.tokens.div_ceil(tiling.tokens);
        let blocks = row_blocks * token_blocks;
        let splits = self.column_splits(blocks, product.slabs / tiling.col_warps);
        let split_blocks = if splits > 1 { blocks } else { 0 };
        let partials = self.scratch([split_blocks, splits, tiling.sums_bytes()]);
        let counters = self.counters(split_blocks * tiling.row_warps);
        let kernel = tiling
            .kernel("project", &product)
            .with("MAX_PARTS", Project::MAX_PARTS as u32)
            .with("SPLIT", splits > 1)
            .with("EVEN_ROWS", packed.iter().all(|part| part.0.rows.is_multiple_of(2)));
        let args = args![op.batch, op.x, partials, counters, op.over, op.groups, parts];
        self.launch(kernel, [row_blocks, token_blocks, splits], args)
    }

    /// How many blocks should share the columns of each of `blocks`, whose warps have `slabs` each.
    fn column_splits(&self, blocks: u32, slabs: u32) -> u32 {
        const MAX_SPLITS: u32 = 16;
        let wanted = self.target.processors.div_ceil(blocks.max(1));
        if self.target.deterministic { 1 } else { wanted.min(slabs).clamp(1, MAX_SPLITS) }
    }

    pub fn moe(&mut self, op: &Moe) -> Result<()> {
        let (rows, jobs) = (op.batch.max_rows, Jobs::of(op));
        let (shared, routed) = (op.shared, op.routed.map_or(op.shared, |routed| routed.experts));
        let (inner_width, visits) = (shared.gate.shape.rows, jobs.choices + rows);
        let packings = [routed.gate, shared.gate].map(|matrix| Packed(matrix.shape).packing());
        let product = |matrix: Packed, paired: bool| Product {
            tokens: jobs.tokens,
            tiles: jobs.expected * matrix.tiles() * (1 + u32::from(paired)),
            slabs: matrix.slabs(),
            paired,
            packings: &packings,
        };
        let (gate, down) = (Packed(shared.gate.shape), Packed(shared.down.shape));
        let (up_product, down_product) = (product(gate, true), product(down, false));
        let [mut up, mut fall] =
            [&up_product, &down_product].map(|p| Tiling::choose(p, self.target));
        // Both launches run the same jobs.
        up.tokens = up.tokens.min(fall.tokens);
        fall.tokens = up.tokens;
        let routing = self.group_visits(op, &jobs, up)?;
        let job_blocks = rows.div_ceil(up.tokens) + jobs.most(up);
        let kernel = |tiling: Tiling, product, name| {
            tiling.kernel("moe", product).named(name).with("GROUPED", jobs.grouped())
        };

        let inner = self.scratch([visits, inner_width, 2]);
        let weights = args![routed.gate, shared.gate, routed.up, shared.up];
        let args = args![routing.clone(), weights, op.x, inner, op.limit];
        let grid = [gate.tiles().div_ceil(up.row_warps), job_blocks, 1];
        self.launch(kernel(up, &up_product, "moe_up"), grid, args)?;

        let row_blocks = down.tiles().div_ceil(fall.block_tiles());
        let (results, logits, scale) = match op.routed {
            Some(r) => (self.scratch([visits, op.out.row_bytes()]), Some(r.logits.buffer), r.scale),
            None => (Pointer::Buffer(op.out.buffer), None, 0.0),
        };
        let (weights, counters) =
            (args![routed.down, shared.down], self.counters(rows * row_blocks));
        let args = args![routing, weights, inner, results, logits, counters, op.out, scale];
        self.launch(kernel(fall, &down_product, "moe_down"), [row_blocks, job_blocks, 1], args)
    }

    /// Sorts the visits into jobs if there are many. It returns the kernels' `Routing`.
    fn group_visits(&mut self, op: &Moe, jobs: &Jobs, tiling: Tiling) -> Result<Args> {
        const JOB_BYTES: u32 = 12;
        let (chosen, most) = (op.routed.map(|routed| routed.chosen), jobs.most(tiling));
        let (order, list) = (self.scratch([jobs.choices, 4]), self.scratch([most, JOB_BYTES]));
        let routing = args![op.batch, chosen, order, list, jobs.experts, jobs.per_token, most];
        if jobs.grouped() {
            let kernel = Kernel::new("moe", 512).named("moe_group").shared(4 * jobs.experts);
            self.launch(kernel.with("TOKENS", tiling.tokens), [1, 1, 1], routing.clone())?;
        }
        Ok(routing)
    }
}

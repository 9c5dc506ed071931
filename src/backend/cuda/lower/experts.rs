//! Routing and the experts. `cuda/include/jobs.cuh` defines visits and jobs.

use super::rows::THREADS;
use super::tiling::{MAX_PREFETCHED_BYTES, MAX_STREAMED_TOKENS, Product, Role, Tiling, Way};
use super::{Args, Kernel, Lowering, MAX_SHARED_BYTES, Pointer, Start, Target, args};
use crate::backend::Result;
use crate::backend::cuda::weights::{Packed, TILE_ROWS};
use crate::ops::{Batch, BufferId, FeedForward, Moe, Route, RouteBy, Scoring};

/// Up to this many rows, each block finds its own job faster than a launch could sort them.
const MAX_UNSORTED_ROWS: u32 = 4;
/// Past this many rows, gathering is slower than a block for each job and a further launch.
const MAX_GATHERED_ROWS: u32 = 64;
const JOB_BYTES: u32 = 12;
const GATHERING_WARPS: u32 = 8;

/// `Router` in `cuda/include/routing.cuh`.
#[derive(Clone, Copy)]
struct Router {
    batch: Batch,
    logits: Option<BufferId>,
    /// `None` if the experts are chosen already.
    by: Option<RouteBy>,
    chosen: Option<BufferId>,
    experts: u32,
    per_token: u32,
    scoring: Scoring,
    scale: f32,
    /// 0 or 1.
    shared_experts: u32,
}

impl Router {
    fn of(op: &Moe, by: Option<RouteBy>) -> Self {
        let (logits, chosen) = op.routed.map(|r| (r.logits.buffer, r.chosen)).unzip();
        let (experts, per_token, scoring, scale) = match op.routed {
            Some(r) => (r.logits.width, r.per_token, r.scoring, r.scale),
            None => (1, 0, Scoring::SqrtSoftplus, 0.0),
        };
        let (batch, shared_experts) = (op.batch, op.shared.is_some().into());
        Self { batch, logits, by, chosen, experts, per_token, scoring, scale, shared_experts }
    }

    fn visits_per_row(&self) -> u32 {
        self.per_token + self.shared_experts
    }

    fn choices(&self) -> u32 {
        self.batch.max_rows * self.per_token
    }

    fn specialise(&self, kernel: Kernel) -> Kernel {
        let by = match self.by {
            None => 0u32,
            Some(RouteBy::Token { .. }) => 1,
            Some(RouteBy::Score { .. }) => 2,
            Some(RouteBy::Logit) => 3,
        };
        kernel
            .with("EXPERTS", self.experts)
            .with("ROUTE_BY", by)
            .with("SCORING", self.scoring as u32)
            .with("SHARED_EXPERTS", self.shared_experts)
    }

    fn args(&self) -> Args {
        let by = match self.by {
            Some(RouteBy::Token { table: by } | RouteBy::Score { bias: by }) => Some(by),
            Some(RouteBy::Logit) | None => None,
        };
        args![self.batch, self.logits, by, self.chosen, self.per_token, self.scale]
    }
}

/// The jobs of a step, at their most.
#[derive(Clone, Copy)]
struct Jobs {
    router: Router,
    tokens: u32,
}

impl Jobs {
    fn sorted(&self) -> bool {
        self.router.per_token > 0 && self.router.batch.max_rows > MAX_UNSORTED_ROWS
    }

    fn shared(&self) -> u32 {
        self.router.shared_experts * self.router.batch.max_rows.div_ceil(self.tokens)
    }

    fn routed(&self) -> u32 {
        let (choices, experts) = (self.router.choices(), self.router.experts);
        if self.sorted() { choices.min(experts + choices / self.tokens) } else { choices }
    }

    fn all(&self) -> u32 {
        self.shared() + self.routed()
    }

    fn visits(&self) -> u32 {
        self.router.batch.max_rows * self.router.visits_per_row()
    }

    /// The size of `Gathered` in `cuda/moe_down.cu`.
    fn gathered_bytes(&self, tiles: u32) -> u32 {
        (self.visits() + 1) * (tiles * TILE_ROWS * 2 + 8) + self.all() * JOB_BYTES
    }
}

/// How both halves of the experts run. They have the same jobs.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Halves {
    up: Tiling,
    down: Tiling,
    gathers: bool,
}

struct Products {
    up: Product,
    down: Product,
}

impl Products {
    fn new(router: Router, routed: FeedForward, shared: FeedForward, target: Target) -> Self {
        let (rows, choices) = (router.batch.max_rows, router.choices());
        // Routing is uneven, so leave room above the mean.
        let busy = if choices == 0 { rows } else { (choices * 5 / 4).div_ceil(router.experts) };
        let visited = router.shared_experts + choices.min(router.experts);
        let product = |matrices: [Packed; 2], count: u32, role| Product {
            // Even one row may visit an expert twice.
            tokens: busy.max(8).min(rows.max(2)),
            tiles: count * visited * matrices[0].tiles(),
            bytes: u64::from(count * visited) * matrices[0].matrix_bytes(),
            matrices: matrices.into(),
            role,
            instruction: target.instruction_for(router.batch, &[routed.gate, shared.gate]),
        };
        Self {
            up: product([routed, shared].map(|f| Packed(f.gate.shape)), 2, Role::GateAndUp),
            down: product([routed, shared].map(|f| Packed(f.down.shape)), 1, Role::Down),
        }
    }

    /// Each way of running the first half, with another way of running the second.
    fn halves(&self, router: Router, target: Target) -> Vec<Halves> {
        let mut ups = self.up.tilings(target);
        // Larger jobs read the shared expert, and any busy one, less often.
        if self.up.tokens == 8 && router.batch.max_rows > 16 {
            let larger = Product { tokens: 16, ..self.up.clone() }.tilings(target);
            let place = if router.batch.max_rows > 2 * MAX_GATHERED_ROWS { 0 } else { ups.len() };
            ups.splice(place..place, larger.into_iter().filter(|up| up.tokens == 16));
        }
        let pair = |(index, &up): (usize, &Tiling)| {
            let tiles = self.down.tiles * self.down.tokens.div_ceil(up.tokens);
            let downs = Product { tokens: up.tokens, tiles, ..self.down.clone() }.tilings(target);
            let apart = downs.iter().filter(|down| down.tokens == up.tokens);
            let mut ways: Vec<_> = gatherings(Jobs { router, tokens: up.tokens }, target)
                .map(|down| (down, true))
                .collect();
            ways.extend(apart.map(|&down| (down, false)));
            let earlier = ups[..index].iter().filter(|other| other.tokens == up.tokens).count();
            let &(down, gathers) = ways.get(earlier % ways.len().max(1))?;
            Some(Halves { up, down, gathers })
        };
        ups.iter().enumerate().filter_map(pair).collect()
    }
}

fn gatherings(jobs: Jobs, target: Target) -> impl Iterator<Item = Tiling> {
    let tokens = jobs.tokens;
    // One warp's sum of a whole row is not deterministic mode's sum of four.
    let possible = jobs.router.per_token > 0
        && jobs.router.batch.max_rows <= MAX_GATHERED_ROWS
        && tokens <= MAX_STREAMED_TOKENS
        && !target.deterministic;
    let tiling = move |(tiles, depth, prefetch)| {
        let way = Way::Streamed { col_warps: 1, strands: 1, depth: depth / tokens.div_ceil(8) };
        Tiling { tokens, tiles, row_warps: 1, resident: 2, prefetch, way }
    };
    let shapes = [(1, 4, true), (1, 4, false)];
    shapes
        .into_iter()
        .map(tiling)
        .filter(move |t| possible && jobs.gathered_bytes(t.tiles) <= MAX_SHARED_BYTES)
}

impl Lowering<'_> {
    pub fn route(&mut self, op: &Route) -> Result<()> {
        let Route { batch, logits, by, per_token, chosen } = *op;
        let (experts, logits, chosen) = (logits.width, Some(logits.buffer), Some(chosen));
        // It weighs no experts, so the last three mean nothing.
        let router = Router {
            batch,
            logits,
            by: Some(by),
            chosen,
            experts,
            per_token,
            scoring: Scoring::SqrtSoftplus,
            scale: 0.0,
            shared_experts: 0,
        };
        let kernel = router.specialise(Kernel::new("route", THREADS)).starting(Start::Leading);
        self.launch(kernel, [batch.max_rows.div_ceil(THREADS / 32), 1, 1], router.args())
    }

    /// With `by`, it first does the work of the `Route` before it.
    pub fn moe(&mut self, op: &Moe, by: Option<RouteBy>) -> Result<()> {
        let (router, rows) = (Router::of(op, by), op.batch.max_rows);
        let [routed, shared] = op.routed_and_shared();
        let products = Products::new(router, routed, shared, self.target);
        let (shape, per_token) = (routed.gate.shape, router.per_token);
        let site = format!(
            "moe {rows} x {} x {}, {per_token} of {} {:?}",
            shape.cols, shape.rows, shape.count, shape.format
        );
        let Halves { up, down, gathers } =
            self.choose(site + products.up.input_note(), products.halves(router, self.target))?;
        let jobs = Jobs { router, tokens: up.tokens };
        let x = self.input_for(products.up.instruction, op.batch, op.x)?;
        let schedule = self.schedule(jobs)?;
        // Only the launch that routes depends on how.
        let routed_already = Router { by: None, ..router };

        let inner = self.scratch([jobs.visits(), shape.rows, 2]);
        let downs = args![routed.down, shared.down];
        let weights = args![routed.gate, shared.gate, routed.up, shared.up, downs.clone()];
        let kernel = up.kernel("moe", &products.up, self.target).named("moe_up");
        let kernel = if jobs.sorted() { routed_already } else { router }
            .specialise(kernel)
            .with("UNSORTED_CHOICES", if jobs.sorted() { 0 } else { router.choices() })
            .with("PREFETCH_DOWN", products.down.bytes <= MAX_PREFETCHED_BYTES / 2);
        let grid = [(2 * Packed(shape).tiles()).div_ceil(up.block_tiles()), jobs.all(), 1];
        self.launch(
            kernel.starting(Start::Early),
            grid,
            args![schedule.clone(), weights, x, inner, op.limit],
        )?;

        if products.down.instruction.is_some() {
            self.round(op.batch, [inner; 2], router.visits_per_row() * shape.rows)?;
        }
        let combines = per_token > 0 && !gathers;
        let results = match combines {
            true => self.scratch([jobs.visits(), op.out.row_bytes()]),
            false => Pointer::Buffer(op.out.buffer),
        };
        let args = args![schedule, downs, inner, results, op.out];
        let kernel = routed_already
            .specialise(down.kernel("moe_down", &products.down, self.target))
            .starting(Start::Early);
        let row_blocks = Packed(shared.down.shape).tiles().div_ceil(down.block_tiles());
        if gathers {
            let kernel = kernel
                .named("moe_gather")
                .in_blocks_of(32 * GATHERING_WARPS)
                .shared(jobs.gathered_bytes(down.tiles))
                .with("MAX_VISITS", jobs.visits())
                .with("MAX_JOBS", jobs.all());
            return self.launch(kernel, [row_blocks, 1, 1], args);
        }
        self.launch(kernel, [row_blocks, jobs.all(), 1], args.clone())?;
        if !combines {
            return Ok(());
        }
        let kernel = Kernel::new("moe_down", THREADS).named("moe_combine").with("TOKENS", 1u32);
        let grid = [rows, op.out.width.div_ceil(8 * THREADS), 1];
        self.launch(routed_already.specialise(kernel).starting(Start::Leading), grid, args)
    }

    /// Sorts the visits into jobs if there are many. It returns the kernels' `Schedule`.
    fn schedule(&mut self, jobs: Jobs) -> Result<Args> {
        let (router, rows) = (jobs.router, jobs.router.batch.max_rows);
        let (order, list) =
            (self.scratch([router.choices(), 4]), self.scratch([jobs.routed(), JOB_BYTES]));
        let weights = self.scratch([jobs.visits(), 4]);
        let schedule = args![router.args(), order, list, weights, jobs.shared(), jobs.routed()];
        if jobs.sorted() {
            let warps = rows.clamp(16, 32).next_power_of_two();
            let kernel =
                router.specialise(Kernel::new("moe_sort", 32 * warps)).with("TOKENS", jobs.tokens);
            let args = args![schedule.clone(), self.counters(1)];
            self.launch(kernel.starting(Start::Leading), [rows.div_ceil(warps), 1, 1], args)?;
        }
        Ok(schedule)
    }
}

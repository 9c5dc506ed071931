//! The ops that work on each row or output by itself.

use super::{Args, Kernel, Lowering, Pointer, args, require};
use crate::backend::Result;
use crate::backend::cuda::weights::{Packed, Packing};
use crate::ops::{
    Accept, AddNorm, BARRED, Embed, Feed, HyperMix, Mask, Penalize, Route, RouteBy, Sample,
};

/// The threads of a block, unless a kernel has reason to differ.
pub const THREADS: u32 = 128;

impl Lowering {
    /// Launches a kernel with a thread for each of `items`.
    pub fn launch_flat(&mut self, name: &'static str, items: u32, args: Args) -> Result<()> {
        self.launch(Kernel::new(name, THREADS), [items.div_ceil(THREADS), 1, 1], args)
    }

    pub fn feed(&mut self, op: &Feed) -> Result<()> {
        let args = args![op.batch, op.cursors, op.first_token, op.shift.cast_unsigned()];
        self.launch_flat("feed", op.batch.max_rows, args)
    }

    pub fn accept(&mut self, op: &Accept) -> Result<()> {
        let args = args![op.batch, op.draws, op.picks, op.cursors];
        self.launch_flat("accept", op.batch.max_outputs, args)
    }

    pub fn embed(&mut self, op: &Embed) -> Result<()> {
        require(Packed(op.table.shape).packing() == Packing::Bf16, "the table is quantised")?;
        let args = args![op.batch, op.table, op.out, op.first_token];
        self.launch(Kernel::new("embed", THREADS), [op.batch.max_rows, 1, 1], args)
    }

    pub fn add_norm(&mut self, op: &AddNorm) -> Result<()> {
        let AddNorm { batch, over, residual, branch, first, norm, out } = *op;
        let args = args![batch, norm, residual, branch, out, residual.width, over, first];
        self.launch(Kernel::new("add_norm", 2 * THREADS), [batch.capacity(over), 1, 1], args)
    }

    pub fn hyper_mix(&mut self, op: &HyperMix) -> Result<()> {
        const SLICE_COLS: u32 = 128;
        const MAX_SET_ROWS: u32 = 16;
        let (results, slices) = (op.batch.capacity(op.over()), op.branch.width / SLICE_COLS);
        // A larger set reads `mix` less often, but one block finishes all of its rows in turn.
        let set_rows = (results * slices).div_ceil(2 * self.target.processors);
        let set_rows = set_rows.max(results.isqrt() / 2).clamp(1, MAX_SET_ROWS);
        let sets = results.div_ceil(set_rows);
        let updated = match op.next {
            Some(_) => Pointer::Buffer(op.streams.buffer),
            None => self.scratch([results, op.streams.row_bytes()]),
        };
        let partials = self.scratch([results, slices, op.mixes().next_multiple_of(8) + 1, 4]);
        let kernel = Kernel::new("hyper_mix", THREADS)
            .with("STREAMS", op.stream_count())
            .with("HIDDEN", op.branch.width)
            .with("HEAD", op.next.is_none());
        let inputs = args![op.batch, op.norm, op.streams, updated, op.branch, op.previous];
        let memory = args![inputs, op.next, op.mix, op.base, op.out, partials, self.counters(sets)];
        let [pre, post, comb] = op.scale;
        let args = args![memory, pre, post, comb, op.eps, op.sinkhorn_rounds, set_rows];
        self.launch(kernel, [slices, sets, 1], args)
    }

    pub fn route(&mut self, op: &Route) -> Result<()> {
        let (by_token, by) = match op.by {
            RouteBy::Token { table } => (true, table),
            RouteBy::Score { bias } => (false, bias),
        };
        let kernel = Kernel::new("route", THREADS)
            .with("EXPERTS", op.logits.width)
            .with("BY_TOKEN", by_token);
        let grid = [op.batch.max_rows.div_ceil(THREADS / 32), 1, 1];
        self.launch(kernel, grid, args![op.batch, op.logits, by, op.chosen, op.per_token])
    }

    pub fn penalize(&mut self, op: &Penalize) -> Result<()> {
        let threads = op.max_edits.min(self.target.processors * THREADS);
        self.launch_flat("penalize", threads, args![op.logits, op.edits, op.logits.width])
    }

    pub fn mask(&mut self, op: &Mask) -> Result<()> {
        const TOKENS_PER_THREAD: u32 = 32;
        let slices = op.logits.width.div_ceil(THREADS * TOKENS_PER_THREAD);
        let grid = [slices, op.max_masks.min(self.target.processors), 1];
        let args = args![op.logits, op.masks, op.logits.width, BARRED];
        self.launch(Kernel::new("mask", THREADS), grid, args)
    }

    pub fn sample(&mut self, op: &Sample) -> Result<()> {
        let Sample { batch, logits, draws, picks, alternatives } = *op;
        let threads = if logits.width > 4096 { 1024 } else { THREADS };
        let kernel = Kernel::new("sample", threads).with("ALTERNATIVES", Sample::ALTERNATIVES);
        let args = args![batch, logits, draws, picks, alternatives, logits.width];
        self.launch(kernel, [batch.max_outputs, 1, 1], args)
    }
}

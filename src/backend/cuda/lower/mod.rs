//! Turns ops into launches. It is a pure function of their shapes and of the [`Target`], so a
//! whole model's launches can be checked without a card or weights.

mod attention;
mod collectives;
mod draft;
mod products;
mod rows;
mod tiling;

use super::args::{Args, Pointer, args};
use super::group::{Collective, Peers};
use super::kernel::{Kernel, Launch};
use crate::backend::{DeviceError, Result};
use crate::ops::Op;

/// The dynamic shared memory that a kernel may ask for. It leaves room for what the kernel declares
/// within the 99 KiB of sm_120, the least of any supported card.
const MAX_SHARED_BYTES: u32 = 96 << 10;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

/// All that the choice of kernels depends on, beside the ops.
#[derive(Clone, Copy)]
pub struct Target {
    /// How many SMs the card has.
    pub processors: u32,
    pub ranks: u32,
    /// `None` leaves every collective to NCCL.
    pub peers: Option<Peers>,
    pub deterministic: bool,
}

pub enum Command {
    Launch(Launch),
    Collective(Collective),
}

/// A program, before it has addresses.
#[derive(Default)]
pub struct Plan {
    pub commands: Vec<Command>,
    pub scratch_bytes: u64,
    pub counters: u64,
}

impl Plan {
    pub fn new(ops: &[Op], target: Target) -> Result<Self> {
        let mut lowering =
            Lowering { target, plan: Self::default(), scratch_used: 0, overlap: None };
        for op in ops {
            if op.is_collective() {
                lowering.finish_overlap();
            }
            lowering.scratch_used = lowering.overlap.as_ref().map_or(0, |sum| sum.scratch_bytes);
            let refuse = |error| DeviceError(format!("CUDA cannot run {}: {error}", op.name()));
            lowering.op(op).map_err(refuse)?;
        }
        lowering.finish_overlap();
        Ok(lowering.plan)
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.commands.iter().filter_map(|command| match command {
            Command::Launch(launch) => Some(launch),
            _ => None,
        })
    }
}

struct Lowering {
    target: Target,
    plan: Plan,
    /// By the op in hand.
    scratch_used: u64,
    overlap: Option<collectives::Overlap>,
}

impl Lowering {
    fn op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Feed(op) => self.feed(op),
            Op::Embed(op) => self.embed(op),
            Op::HyperMix(op) => self.hyper_mix(op),
            Op::AddNorm(op) => self.add_norm(op),
            Op::Project(op) => self.project(op),
            Op::Append(op) => self.append(op),
            Op::Retain(op) => self.retain(op),
            Op::IndexScore(op) => self.index_score(op),
            Op::TopK(op) => self.top_k(op),
            Op::SparseAttention(op) => self.sparse_attention(op),
            Op::RopeStore(op) => self.rope_store(op),
            Op::PagedAttention(op) => self.paged_attention(op),
            Op::Route(op) => self.route(op),
            Op::Moe(op) => self.moe(op),
            Op::Penalize(op) => self.penalize(op),
            Op::Mask(op) => self.mask(op),
            Op::Sample(op) => self.sample(op),
            Op::Accept(op) => self.accept(op),
            Op::Tap(op) => self.tap(op),
            Op::AddLogits(op) => self.add_logits(op),
            Op::Propose(op) => self.propose(op),
            Op::AllReduce(op) => self.all_reduce(op),
            Op::OverlappedAllReduce(op) => self.overlapped_all_reduce(op),
            Op::AllGather(op) => self.all_gather(op),
            Op::ShareRows(op) => self.share_rows(op),
        }
    }

    fn launch(&mut self, kernel: Kernel, grid: [u32; 3], args: Args) -> Result<()> {
        if kernel.shared_bytes > MAX_SHARED_BYTES || kernel.threads > 1024 {
            return Err(DeviceError(format!(
                "its rows are too wide: a block needs {} threads and {} bytes of shared memory",
                kernel.threads, kernel.shared_bytes
            )));
        }
        if grid.iter().zip(MAX_GRID).any(|(&blocks, most)| blocks > most) {
            return Err(DeviceError(format!("it has too many rows, for a grid of {grid:?}")));
        }
        if !grid.contains(&0) {
            self.plan.commands.push(Command::Launch(kernel.launch(grid, args)));
        }
        Ok(())
    }

    /// Scratch memory for an array with these sides, of which the last is an item's bytes.
    fn scratch<const N: usize>(&mut self, sides: [u32; N]) -> Pointer {
        let start = self.scratch_used;
        let bytes: u64 = sides.into_iter().map(u64::from).product();
        self.scratch_used += bytes.next_multiple_of(256);
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(self.scratch_used);
        Pointer::Scratch(start)
    }

    fn counters(&mut self, count: u32) -> Pointer {
        self.plan.counters = self.plan.counters.max(count.into());
        Pointer::Counters
    }
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(DeviceError(otherwise.into())) }
}

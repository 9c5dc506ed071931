//! How a matrix product is divided between blocks and warps; `cuda/include/product.cuh` runs it.

use super::{Kernel, MAX_SHARED_BYTES, Target};
use crate::backend::cuda::weights::{Packing, SLAB_COLS};

const WARPS: u32 = 8;
/// Up to this many tokens, a product is limited by the weights' bytes and not by arithmetic.
pub const FEW_TOKENS: u32 = 32;
const MAX_TOKENS: u32 = 128;
/// In deterministic mode, every sum is of this many runs of columns, whoever computes them.
const FIXED_SEGMENTS: u32 = 4;

/// One launch's work.
pub struct Product<'a> {
    /// How many tokens meet one matrix.
    pub tokens: u32,
    /// The tiles of 16 rows, over all the matrices that the launch will read.
    pub tiles: u32,
    /// The slabs along a row, in the narrowest matrix.
    pub slabs: u32,
    /// A warp must take exactly two tiles.
    pub paired: bool,
    pub packings: &'a [Packing],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// For each block.
    pub tokens: u32,
    /// For each warp.
    pub tiles: u32,
    pub row_warps: u32,
    pub col_warps: u32,
    pub folds: u32,
}

impl Tiling {
    pub fn choose(product: &Product<'_>, target: Target) -> Self {
        match product.tokens {
            ..=FEW_TOKENS => Self::for_few(product, target),
            _ => Self::for_many(product, target),
        }
    }

    /// Moves warps from rows to columns, which makes more blocks, until every SM has one.
    fn for_few(product: &Product<'_>, target: Target) -> Self {
        let tokens =
            if product.tokens <= 2 { 2 } else { product.tokens.next_power_of_two().max(8) };
        let tiles = if product.paired || tokens > 8 { 2 } else { 1 };
        let with =
            |col_warps| Self { tokens, tiles, row_warps: WARPS / col_warps, col_warps, folds: 1 };
        if target.deterministic {
            return with(FIXED_SEGMENTS);
        }
        let mut tiling = with(1);
        while tiling.blocks(product) < target.processors && tiling.col_warps < WARPS {
            let wider = with(2 * tiling.col_warps);
            if wider.col_warps > product.slabs || 2 * wider.stage_bytes(product) > MAX_SHARED_BYTES
            {
                break;
            }
            tiling = wider;
        }
        tiling
    }

    /// The largest block that still fills the card.
    fn for_many(product: &Product<'_>, target: Target) -> Self {
        let folds = if target.deterministic { FIXED_SEGMENTS } else { 1 };
        let with = |tokens, row_warps| Self { tokens, tiles: 2, row_warps, col_warps: 1, folds };
        // Folding needs a second set of sums in registers.
        let most = if folds > 1 { MAX_TOKENS / 2 } else { MAX_TOKENS };
        let largest = with(product.tokens.next_power_of_two().min(most), WARPS);
        let fills = largest.blocks(product) >= target.processors;
        if fills { largest } else { with(MAX_TOKENS / 2, WARPS / 2) }
    }

    pub fn block_tiles(&self) -> u32 {
        self.tiles * self.row_warps
    }

    pub fn blocks(&self, product: &Product<'_>) -> u32 {
        product.tiles.div_ceil(self.block_tiles()) * product.tokens.div_ceil(self.tokens)
    }

    /// The bytes of one block's sums.
    pub fn sums_bytes(&self) -> u32 {
        self.block_tiles() * self.tokens.div_ceil(8) * 512
    }

    fn stage_bytes(&self, product: &Product<'_>) -> u32 {
        let slab = product.packings.iter().map(|packing| packing.slab_bytes()).max().unwrap_or(0);
        let tokens = self.tokens * SLAB_COLS * 2;
        (self.col_warps * (tokens + self.block_tiles() * slab)).next_multiple_of(128)
    }

    pub fn kernel(&self, file: &'static str, product: &Product<'_>) -> Kernel {
        // Two blocks on an SM cover each other's start and end, if their registers allow it.
        let light = self.tokens <= FEW_TOKENS || self.row_warps < WARPS;
        let resident =
            if light && 4 * self.stage_bytes(product) <= MAX_SHARED_BYTES { 2 } else { 1 };
        let packings =
            product.packings.iter().fold(0u32, |mask, &packing| mask | 1 << packing as u32);
        Kernel::new(file, 32 * self.row_warps * self.col_warps)
            .shared(MAX_SHARED_BYTES / resident)
            .resident(resident)
            .with("TOKENS", self.tokens)
            .with("TILES", self.tiles)
            .with("ROW_WARPS", self.row_warps)
            .with("COL_WARPS", self.col_warps)
            .with("FOLDS", self.folds)
            .with("PACKINGS", packings)
    }
}

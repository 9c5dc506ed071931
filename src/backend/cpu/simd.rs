//! The tuned inner loops. Nothing here decides what an op means.
//!
//! A dot product's summation order depends only on its length and the CPU, never on the tile that
//! it is computed in.

use bytemuck::{Pod, Zeroable};
use pulp::{Arch, Simd, WithSimd};

/// Weight rows that are expanded at a time: enough to reuse inputs, few enough to stay in L2.
pub const PANEL_ROWS: usize = 32;
const TILE_ROWS: usize = 4;

#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CacheLine([f32; 16]);

/// Values that start on a cache line, so that no vector load straddles two.
pub struct Aligned(Vec<CacheLine>);

impl Aligned {
    /// `len` is a multiple of 16.
    pub fn zeroed(len: usize) -> Self {
        Self(vec![CacheLine::zeroed(); len / 16])
    }

    pub fn copied(values: &[f32]) -> Self {
        Self(bytemuck::pod_collect_to_vec(values))
    }

    pub fn values(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }

    fn values_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// A source of weight rows. Implementations are inlined, to be compiled for each instruction set.
pub trait Expand {
    fn expand(&self, row: usize, values: &mut [f32]);
}

/// Multiplies each row of `x` by the weight rows `first..first + rows`, at most [`PANEL_ROWS`].
pub struct Panel<'a, W> {
    pub weights: &'a W,
    pub first: usize,
    pub rows: usize,
    /// A multiple of 32.
    pub cols: usize,
    pub x: &'a [f32],
}

impl<W: Expand> Panel<'_, W> {
    pub fn multiply(self) -> Vec<[f32; PANEL_ROWS]> {
        Arch::new().dispatch(self)
    }
}

impl<W: Expand> WithSimd for Panel<'_, W> {
    type Output = Vec<[f32; PANEL_ROWS]>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let Self { weights, first, rows, cols, x } = self;
        let mut out = vec![[0.0; PANEL_ROWS]; x.len() / cols];
        // With few inputs nothing is reused, and a smaller pass stays in L1.
        let pass_rows = if out.len() <= 4 { TILE_ROWS } else { PANEL_ROWS };
        let mut panel = Aligned::zeroed(pass_rows * cols);
        for start in (0..rows).step_by(pass_rows) {
            let count = pass_rows.min(rows - start);
            for (row, values) in panel.values_mut().chunks_exact_mut(cols).take(count).enumerate() {
                weights.expand(first + start + row, values);
            }
            let panel = &panel.values()[..count.next_multiple_of(TILE_ROWS) * cols];
            let mut done = 0;
            while done < out.len() {
                let (x, out) = (&x[done * cols..], &mut out[done..]);
                done += match out.len() {
                    6.. if S::REGISTER_COUNT >= 32 => {
                        strip::<S, 6>(simd, panel, x, cols, out, start)
                    }
                    3.. => strip::<S, 3>(simd, panel, x, cols, out, start),
                    _ => strip::<S, 1>(simd, panel, x, cols, out, start),
                };
            }
        }
        out
    }
}

/// Multiplies the first `N` rows of `x` by every row of `panel`, and returns `N`.
#[inline(always)]
fn strip<S: Simd, const N: usize>(
    simd: S,
    panel: &[f32],
    x: &[f32],
    cols: usize,
    out: &mut [[f32; PANEL_ROWS]],
    start: usize,
) -> usize {
    let x: [_; N] = vector_rows::<S, N>(x, cols);
    for (tile, weights) in panel.chunks_exact(TILE_ROWS * cols).enumerate() {
        let weights = vector_rows::<S, TILE_ROWS>(weights, cols);
        let mut sums = [[simd.splat_f32s(0.0); TILE_ROWS]; N];
        for k in 0..weights[0].len() {
            for i in 0..N {
                for j in 0..TILE_ROWS {
                    sums[i][j] = simd.mul_add_e_f32s(x[i][k], weights[j][k], sums[i][j]);
                }
            }
        }
        for i in 0..N {
            for j in 0..TILE_ROWS {
                out[i][start + tile * TILE_ROWS + j] = simd.reduce_sum_f32s(sums[i][j]);
            }
        }
    }
    N
}

#[inline(always)]
fn vector_rows<S: Simd, const N: usize>(values: &[f32], cols: usize) -> [&[S::f32s]; N] {
    let mut rows = [&[][..]; N];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = S::as_simd_f32s(&values[index * cols..][..cols]).0;
    }
    rows
}

/// `a · b`, for a length that is a multiple of 16.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    struct Dot<'a>(&'a [f32], &'a [f32]);

    impl WithSimd for Dot<'_> {
        type Output = f32;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> f32 {
            let mut sum = simd.splat_f32s(0.0);
            for (a, b) in S::as_simd_f32s(self.0).0.iter().zip(S::as_simd_f32s(self.1).0) {
                sum = simd.mul_add_e_f32s(*a, *b, sum);
            }
            simd.reduce_sum_f32s(sum)
        }
    }

    debug_assert!(a.len() == b.len() && a.len().is_multiple_of(16));
    Arch::new().dispatch(Dot(a, b))
}

/// `sum += factor · values`.
pub fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    Arch::new().dispatch(
        #[inline(always)]
        || sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value),
    );
}

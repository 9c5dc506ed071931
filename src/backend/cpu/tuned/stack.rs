//! Matrices in [bands](crate::backend::bands), and their GEMMs, divided among the threads.

use std::ops::Range;

use super::formats::recode;
use super::kernel::{Band, LINE, Line, MAX_TILE, Words, pack, prefetch, tiles};
use crate::backend::Result;
use crate::backend::bands::{self, BAND_ROWS};
use crate::backend::cpu::matrix::{Gemm, Stack};
use crate::backend::cpu::simd::{exp, vectorized};
use crate::backend::cpu::{plain, threads, zeroed};
use crate::ops::{MatrixData, MatrixShape};

/// The inputs that a task takes: enough to hide the loading of weights, few enough to stay in L2.
const TASK_INPUTS: usize = 8 * MAX_TILE;
const CACHE_LINE: usize = 64;

pub struct Banded {
    shape: MatrixShape,
    /// The words start at `first_word`, on a cache line, so that no load straddles two.
    storage: Box<[u32]>,
    first_word: usize,
    scales: Box<[u8]>,
}

impl Banded {
    pub fn new(shape: MatrixShape) -> Result<Self> {
        let bands = u64::from(shape.rows.div_ceil(BAND_ROWS)) * u64::from(shape.count);
        let storage: Box<[u32]> =
            zeroed(bands * u64::from(BAND_ROWS) * shape.row_bytes() + CACHE_LINE as u64)?;
        let first_word = storage.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        let scales = zeroed(bands * bands::scale_bytes(shape) as u64)?;
        Ok(Self { shape, storage, first_word, scales })
    }

    /// Where a band of matrix `index` has its words and its scales.
    fn locate(&self, index: u32, band: usize) -> (Range<usize>, Range<usize>) {
        let place = index as usize * self.shape.rows.div_ceil(BAND_ROWS) as usize + band;
        let (words, scales) =
            (self.shape.row_bytes() as usize / 4 * LINE, bands::scale_bytes(self.shape));
        let first = self.first_word + place * words;
        (first..first + words, place * scales..(place + 1) * scales)
    }

    fn band(&self, index: u32, band: usize) -> Band<'_> {
        let (words, scales) = self.locate(index, band);
        let words: &[Words] = self.storage[words].as_chunks().0;
        Band { format: self.shape.format, words, scales: &self.scales[scales] }
    }

    fn run(&self, gemm: &Gemm<'_>, Task { first_input, bands, mut out }: Task<'_>) {
        let cols = self.shape.cols as usize;
        let tiles: Vec<_> = tiles(0..out.len(), self.shape.format).collect();
        let mut x = Vec::with_capacity(out.len() * cols / LINE);
        for tile in &tiles {
            pack(&mut x, tile.clone(), cols, |input| gemm.input(first_input + input));
        }
        let mut sums = [[0.0; LINE]; MAX_TILE];
        for (done, band) in bands.enumerate() {
            let band = self.band(gemm.index, gemm.rows.start / LINE + band);
            for tile in &tiles {
                let sums = &mut sums[..tile.len()];
                // The results lie a row apart, where the CPU would not look ahead.
                out[tile.clone()].iter().for_each(|out| prefetch(&raw const out[done * LINE]));
                band.multiply(&x[tile.start * cols / LINE..tile.end * cols / LINE], sums);
                store(sums, &mut out[tile.clone()], done * LINE, gemm.gate_limit);
            }
        }
    }
}

/// A run of the GEMM's bands for some inputs, with each input's part of the output.
struct Task<'a> {
    first_input: usize,
    bands: Range<usize>,
    out: Vec<&'a mut [f32]>,
}

fn tasks<'a>(gemm: &Gemm<'_>, out: &'a mut [f32]) -> Vec<Task<'a>> {
    let (rows, bands) = (gemm.rows.len(), gemm.rows.len().div_ceil(LINE));
    let mut rest: Vec<_> = gemm.outputs(out).collect();
    // Two tasks a thread at least, so that a slow thread holds up less. Each packs its inputs anew.
    let (inputs, threads) = (rest.len(), gemm.threads);
    let least = if threads == 1 { 1 } else { 2 * threads };
    let groups = inputs.div_ceil(TASK_INPUTS);
    let runs = (1..bands).find(|runs| runs * groups >= least && runs * groups % threads == 0);
    let runs = runs.unwrap_or(bands);
    // The groups are as equal as whole tiles allow.
    let first_of = |group| inputs.min(inputs.div_ceil(MAX_TILE) * group / groups * MAX_TILE);
    let mut tasks = Vec::new();
    for group in 0..groups {
        let inputs = first_of(group)..first_of(group + 1);
        for run in 0..runs {
            let bands = bands * run / runs..bands * (run + 1) / runs;
            let width = rows.min(bands.end * LINE) - bands.start * LINE;
            let parts = rest[inputs.clone()].iter_mut();
            let out = parts.filter_map(|rest| rest.split_off_mut(..width)).collect();
            tasks.push(Task { first_input: inputs.start, bands, out });
        }
    }
    tasks
}

fn store(sums: &mut [Line], out: &mut [&mut [f32]], first: usize, gate_limit: Option<f32>) {
    vectorized(
        #[inline(always)]
        || {
            for (sums, out) in sums.iter_mut().zip(out) {
                let Some(out) = out[first..].first_chunk_mut::<LINE>() else {
                    let rest = out.len() - first;
                    out[first..].copy_from_slice(&sums[..rest]);
                    continue;
                };
                if let Some(limit) = gate_limit {
                    for (up, gate) in sums.iter_mut().zip(&*out) {
                        let gate = gate.min(limit);
                        let clamped = if up.abs() > limit { limit.copysign(*up) } else { *up };
                        *up = gate / (1.0 + exp(-gate)) * clamped;
                    }
                }
                *out = *sums;
            }
        },
    );
}

impl Stack for Banded {
    fn bytes(&self) -> u64 {
        (size_of_val(&*self.storage) + self.scales.len()) as u64
    }

    fn write(&mut self, index: u32, data: MatrixData<'_>) {
        let shape = self.shape;
        for band in 0..shape.rows.div_ceil(BAND_ROWS) {
            let (words, scales) = self.locate(index, band as usize);
            let values = bytemuck::cast_slice_mut(&mut self.storage[words]);
            let scales = &mut self.scales[scales];
            values.copy_from_slice(&bands::values(shape, data, band));
            scales.copy_from_slice(&bands::scales(shape, data, band));
            recode(shape.format, values, scales);
        }
    }

    fn row(&self, row: usize, out: &mut [f32]) {
        let words: Vec<_> = self.band(0, row / LINE).words.iter().map(|w| w[row % LINE]).collect();
        plain::widen(self.shape.format, bytemuck::cast_slice(&words), out);
    }

    fn multiply(&self, gemm: &Gemm<'_>, out: &mut [f32]) {
        threads::for_each(tasks(gemm, out), |task| self.run(gemm, task));
    }
}

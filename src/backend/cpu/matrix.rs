//! Weights, kept as the checkpoint has them, and the ops that multiply by them.

use std::ops::Range;

use super::memory::{Memory, row_of};
use super::simd::{Aligned, Expand, PANEL_ROWS, Panel};
use super::threads;
use crate::backend::Result;
use crate::ops::number::{e2m1, e4m3, e8m0};
use crate::ops::{Embed, Matrix, MatrixData, MatrixShape, Project, WeightFormat, decode_bf16};

#[derive(Clone, Copy, PartialEq)]
pub enum Products {
    Plain,
    Tuned,
}

pub struct Weights {
    products: Products,
    /// For each [`Matrix`], its `count` matrices end to end, each as values and then scales.
    stacks: Vec<Box<[u8]>>,
}

impl Weights {
    pub fn new(products: Products) -> Self {
        Self { products, stacks: Vec::new() }
    }

    pub fn bytes(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.len() as u64).sum()
    }

    pub fn clear(&mut self) {
        self.stacks.clear();
    }

    pub fn create(&mut self, shape: MatrixShape) -> Result<Matrix> {
        self.stacks.push(super::zeroed(shape.bytes())?);
        Ok(Matrix { id: self.stacks.len() as u32 - 1, shape })
    }

    pub fn write(&mut self, matrix: Matrix, index: u32, data: MatrixData<'_>) {
        let bytes = &mut self.stacks[matrix.id as usize][span(matrix.shape, index)];
        let (values, scales) = bytes.split_at_mut(matrix.shape.value_bytes() as usize);
        values.copy_from_slice(data.values);
        scales.copy_from_slice(data.scales);
    }

    fn view(&self, matrix: Matrix, index: u32) -> View<'_> {
        let bytes = &self.stacks[matrix.id as usize][span(matrix.shape, index)];
        let (values, scales) = bytes.split_at(matrix.shape.value_bytes() as usize);
        View { shape: matrix.shape, values, scales }
    }

    /// Each row of `x` times matrix `index` of the stack.
    pub fn multiply(&self, matrix: Matrix, index: u32, x: &[f32]) -> Vec<f32> {
        self.multiply_rows(self.view(matrix, index), 0..matrix.shape.rows as usize, x)
    }

    fn multiply_rows(&self, weights: View<'_>, rows: Range<usize>, x: &[f32]) -> Vec<f32> {
        let cols = weights.shape.cols as usize;
        let x = Aligned::copied(x);
        let panels = threads::map(rows.len().div_ceil(PANEL_ROWS), |panel| {
            let first = rows.start + panel * PANEL_ROWS;
            let rows = PANEL_ROWS.min(rows.end - first);
            let panel = Panel { weights: &weights, first, rows, cols, x: x.values() };
            if self.products == Products::Tuned {
                panel.multiply()
            } else {
                multiply_plainly(panel)
            }
        });
        let inputs = x.values().len() / cols;
        let mut out = Vec::with_capacity(inputs * rows.len() + PANEL_ROWS);
        for input in 0..inputs {
            panels.iter().for_each(|panel| out.extend_from_slice(&panel[input]));
            out.truncate((input + 1) * rows.len());
        }
        out
    }
}

fn span(shape: MatrixShape, index: u32) -> Range<usize> {
    let bytes = (shape.value_bytes() + shape.scale_bytes()) as usize;
    index as usize * bytes..(index as usize + 1) * bytes
}

fn multiply_plainly(panel: Panel<'_, View<'_>>) -> Vec<[f32; PANEL_ROWS]> {
    let mut out = vec![[0.0; PANEL_ROWS]; panel.x.len() / panel.cols];
    let mut weights = vec![0.0; panel.cols];
    for row in 0..panel.rows {
        panel.weights.expand(panel.first + row, &mut weights);
        for (x, out) in panel.x.chunks(panel.cols).zip(&mut out) {
            let terms = weights.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
            out[row] = terms.sum::<f64>() as f32;
        }
    }
    out
}

#[derive(Clone, Copy)]
struct View<'a> {
    shape: MatrixShape,
    values: &'a [u8],
    scales: &'a [u8],
}

impl Expand for View<'_> {
    #[inline(always)]
    fn expand(&self, row: usize, out: &mut [f32]) {
        let codes = row_of(self.values, self.shape.row_bytes() as u32, row);
        match self.shape.format {
            WeightFormat::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(codes),
            WeightFormat::Bf16 => decode_bf16(codes, out),
            WeightFormat::F16 => {
                for (value, code) in out.iter_mut().zip(codes.as_chunks().0) {
                    *value = half::f16::from_le_bytes(*code).to_f32();
                }
            }
            WeightFormat::Fp8 => {
                for (value, &code) in out.iter_mut().zip(codes) {
                    *value = e4m3(code);
                }
            }
            WeightFormat::Mxfp4 => {
                for (pair, &code) in out.as_chunks_mut().0.iter_mut().zip(codes) {
                    *pair = [e2m1(code), e2m1(code >> 4)];
                }
            }
        }
        if let Some((block_rows, block_cols)) = self.shape.scale_block() {
            let scales =
                row_of(self.scales, self.shape.cols / block_cols, row / block_rows as usize);
            for (block, &scale) in out.chunks_exact_mut(block_cols as usize).zip(scales) {
                for run in block.as_chunks_mut::<32>().0 {
                    run.iter_mut().for_each(|value| *value *= e8m0(scale));
                }
            }
        }
    }
}

pub fn embed(op: &Embed, memory: &Memory, weights: &Weights) {
    let rows = memory.rows(&op.batch);
    let mut out = vec![0.0; rows.len() * op.out.width as usize];
    for (row, out) in rows.iter().zip(out.chunks_mut(op.out.width as usize)) {
        let index = row.token.wrapping_sub(op.first_token);
        if index < op.table.shape.rows {
            weights.view(op.table, 0).expand(index as usize, out);
        }
    }
    memory.store(&op.out, &out);
}

pub fn project(op: &Project, memory: &Memory, weights: &Weights) {
    let inputs = memory.live(&op.batch, op.over);
    let (x, groups) = (memory.load(&op.x, inputs), op.groups as usize);
    for (matrix, out) in &op.parts {
        let (rows, cols) = (matrix.shape.rows / op.groups, matrix.shape.cols);
        let group_result = |group: usize| {
            let x: Vec<_> = (0..inputs).map(|r| row_of(&x, cols, r * groups + group)).collect();
            let rows = group * rows as usize..(group + 1) * rows as usize;
            weights.multiply_rows(weights.view(*matrix, 0), rows, &x.concat())
        };
        let results: Vec<_> = (0..groups).map(group_result).collect();
        let runs =
            (0..inputs * groups).map(|run| row_of(&results[run % groups], rows, run / groups));
        memory.store(out, &runs.collect::<Vec<_>>().concat());
    }
}

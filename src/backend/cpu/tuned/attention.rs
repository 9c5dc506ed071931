//! Attention as two GEMMs: the keys times the queries, and then the values times the softmax's
//! weights.

use super::kernel::{Band, LINE, Line, MAX_TILE, Words, pack, prefetch, tiles};
use crate::backend::cpu::simd::{exp, vectorized};
use crate::ops::{Encoding, RowFormat, WeightFormat, decode_bf16};

/// One head's keys and values, in bands. What pads them is zero.
pub struct History {
    width: usize,
    key_format: WeightFormat,
    /// `[band of keys][word]`.
    keys: Vec<Words>,
    key_words: usize,
    /// `[band of a value's width][key]`, in f32.
    values: Vec<Words>,
    padded_keys: usize,
}

impl History {
    /// From the stored keys and values, which are f32 or bf16.
    pub fn new(format: RowFormat, rows: &[(&[u8], &[u8])]) -> Self {
        /// A head's rows lie too far apart for the CPU to fetch ahead by itself.
        const AHEAD: usize = 12;
        let (width, padded_keys) = (format.width as usize, rows.len().next_multiple_of(LINE));
        let narrow = format.encoding == Encoding::Bf16;
        let key_words = (format.bytes() as usize / 4).next_multiple_of(LINE);
        let mut keys = vec![[0; LINE]; padded_keys / LINE * key_words];
        let mut values = vec![[0; LINE]; width.div_ceil(LINE) * padded_keys];
        vectorized(
            #[inline(always)]
            || {
                for (index, &(key, value)) in rows.iter().enumerate() {
                    if let Some((key, value)) = rows.get(index + AHEAD) {
                        prefetch(key.as_ptr());
                        prefetch(value.as_ptr());
                    }
                    let first = index / LINE * key_words + index % LINE;
                    copy_lines(key, &mut keys[first..], LINE);
                    if narrow {
                        widen_lines(value, &mut values[index..], padded_keys);
                    } else {
                        copy_lines(value, &mut values[index..], padded_keys);
                    }
                }
                for square in keys.as_chunks_mut().0 {
                    transpose(square);
                }
            },
        );
        let key_format = if narrow { WeightFormat::Bf16 } else { WeightFormat::F32 };
        Self { width, key_format, keys, key_words, values, padded_keys }
    }

    /// The result for each query, end to end. Each comes with how many of the keys it sees.
    pub fn attend(&self, queries: &[(&[f32], usize)]) -> Vec<f32> {
        let mut out = vec![0.0; queries.len() * self.width];
        let (mut packed, mut weights) = (Vec::new(), Vec::new());
        for tile in tiles(0..queries.len(), self.key_format) {
            packed.clear();
            pack(&mut packed, tile.clone(), self.width, |index| queries[index].0);
            let out = &mut out[tile.start * self.width..tile.end * self.width];
            let queries = &queries[tile];
            let most = queries.iter().map(|&(_, seen)| seen).max().unwrap_or(0);
            weights.resize(most.div_ceil(LINE) * queries.len(), [0.0; LINE]);
            let bands = self.keys.chunks(self.key_words);
            for (words, scores) in bands.zip(weights.chunks_mut(queries.len())) {
                Band { format: self.key_format, words, scales: &[] }.multiply(&packed, scores);
            }
            let mut totals = [0.0; MAX_TILE];
            for (index, &(_, seen)) in queries.iter().enumerate() {
                let scale = 1.0 / (self.width as f32).sqrt();
                totals[index] = weigh(&mut weights[index..], queries.len(), seen, scale);
            }
            self.sum_values(&weights, &totals[..queries.len()], out);
        }
        out
    }

    fn sum_values(&self, weights: &[Line], totals: &[f32], out: &mut [f32]) {
        let sums = &mut [[0.0; LINE]; MAX_TILE][..totals.len()];
        for (band, words) in self.values.chunks(self.padded_keys).enumerate() {
            Band { format: WeightFormat::F32, words, scales: &[] }.multiply(weights, sums);
            for ((out, sums), total) in out.chunks_mut(self.width).zip(&*sums).zip(totals) {
                out[band * LINE..].iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
            }
        }
    }
}

/// Spreads a row over every `step`-th line.
#[inline(always)]
fn copy_lines(row: &[u8], lines: &mut [Words], step: usize) {
    let (whole, rest) = row.as_chunks::<{ size_of::<Words>() }>();
    for (index, bytes) in whole.iter().enumerate() {
        lines[index * step] = bytemuck::pod_read_unaligned(bytes);
    }
    if !rest.is_empty() {
        bytemuck::bytes_of_mut(&mut lines[whole.len() * step])[..rest.len()].copy_from_slice(rest);
    }
}

/// The same for a row of bf16, which becomes f32.
#[inline(always)]
fn widen_lines(row: &[u8], lines: &mut [Words], step: usize) {
    let (whole, rest) = row.as_chunks::<{ 2 * LINE }>();
    for (index, bytes) in whole.iter().enumerate() {
        let mut line = [0.0; LINE];
        decode_bf16(bytes, &mut line);
        lines[index * step] = bytemuck::cast(line);
    }
    if !rest.is_empty() {
        decode_bf16(rest, bytemuck::cast_slice_mut(&mut lines[whole.len() * step]));
    }
}

/// Transposes a square by interleaving its two halves five times, which vectorises well.
#[inline(always)]
fn transpose(square: &mut [Words; LINE]) {
    #[inline(always)]
    fn riffle(from: &[Words; LINE], to: &mut [Words; LINE]) {
        let (first, second) = from.as_flattened().split_at(LINE * LINE / 2);
        for ((pair, &a), &b) in
            to.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(first).zip(second)
        {
            *pair = [a, b];
        }
    }
    let mut spare = *square;
    riffle(&spare, square);
    for _ in 0..LINE.ilog2() / 2 {
        riffle(square, &mut spare);
        riffle(&spare, square);
    }
}

/// Turns the scores in every `step`-th line into weights, zero past `seen`, and returns their sum.
fn weigh(lines: &mut [Line], step: usize, seen: usize, scale: f32) -> f32 {
    vectorized(
        #[inline(always)]
        || {
            let mut tops = [f32::MIN; LINE];
            for (index, line) in lines.iter_mut().step_by(step).enumerate() {
                let visible = seen.saturating_sub(index * LINE).min(LINE) as u32;
                for ((score, top), lane) in line.iter_mut().zip(&mut tops).zip(0..LINE as u32) {
                    *score = if lane < visible { *score } else { f32::NEG_INFINITY };
                    *top = if *score > *top { *score } else { *top };
                }
            }
            let top = tops.into_iter().fold(f32::MIN, f32::max);
            let mut totals = [0.0; LINE];
            for line in lines.iter_mut().step_by(step) {
                for (score, total) in line.iter_mut().zip(&mut totals) {
                    *score = exp((*score - top) * scale);
                    *total += *score;
                }
            }
            totals.iter().sum()
        },
    )
}

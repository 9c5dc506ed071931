//! The arrangement of weights that the CPU and wgpu backends share.
//!
//! A *band* is 32 rows, the last of a matrix padded with zeros. Within a band the rows' 32-bit
//! words are interleaved, `[word][row]`, so that one wide load brings the same columns of many
//! rows and no sum crosses lanes. MXFP4 scales are interleaved likewise, as bytes. FP8 scales,
//! which all of a band's rows share, are a word each.

use crate::ops::{MatrixData, MatrixShape};

pub const BAND_ROWS: u32 = 32;

pub fn values(shape: MatrixShape, data: MatrixData<'_>, band: u32) -> Vec<u8> {
    interleave::<4>(data.values, shape.row_bytes() as usize, band)
}

pub fn scales(shape: MatrixShape, data: MatrixData<'_>, band: u32) -> Vec<u8> {
    let Some((block_rows, block_cols)) = shape.scale_block() else { return Vec::new() };
    let row_bytes = (shape.cols / block_cols) as usize;
    if block_rows == 1 {
        return interleave::<1>(data.scales, row_bytes, band);
    }
    let row = &data.scales[(band * BAND_ROWS / block_rows) as usize * row_bytes..][..row_bytes];
    row.iter().flat_map(|&scale| u32::from(scale).to_le_bytes()).collect()
}

/// The length of a band's [`scales`].
pub fn scale_bytes(shape: MatrixShape) -> usize {
    shape.scale_block().map_or(0, |(block_rows, block_cols)| {
        (shape.cols / block_cols * if block_rows == 1 { BAND_ROWS } else { 4 }) as usize
    })
}

/// Transposes one band of `rows`, in units of `N` bytes.
fn interleave<const N: usize>(rows: &[u8], row_bytes: usize, band: u32) -> Vec<u8> {
    const ROWS: usize = BAND_ROWS as usize;
    let mut packed = vec![[[0; N]; ROWS]; row_bytes / N];
    let rows = rows.chunks_exact(row_bytes).skip(band as usize * ROWS).take(ROWS);
    for (index, row) in rows.enumerate() {
        for (column, unit) in packed.iter_mut().zip(row.as_chunks().0) {
            column[index] = *unit;
        }
    }
    packed.into_flattened().into_flattened()
}

//! How matrices lie on the device.
//!
//! They are in [bands](crate::backend::bands), so one 16-byte load gives an invocation the same
//! columns of four rows, and eight invocations read 128 adjacent bytes.
//!
//! The bands of a stack's matrices follow each other, and are cut into *shards* that each fit one
//! binding. A shard may end within a matrix. It holds its bands' values, and then their scales.

use std::ops::Range;

use crate::backend::bands::{self, BAND_ROWS};
use crate::backend::{DeviceError, Result};
use crate::ops::{Matrix, MatrixData, MatrixShape};

/// The part of a stack that one buffer holds.
#[derive(Clone)]
pub struct Shard {
    pub matrix: Matrix,
    pub index: usize,
    pub bands: Range<u32>,
}

pub fn shards(matrix: Matrix, shard_bytes: u64) -> Vec<Shard> {
    let bands = Layout::new(matrix.shape, shard_bytes).shards().enumerate();
    bands.map(|(index, bands)| Shard { matrix, index, bands }).collect()
}

#[derive(Clone, Copy)]
pub struct Layout {
    shape: MatrixShape,
    shard_bands: u32,
}

impl Layout {
    pub fn new(shape: MatrixShape, shard_bytes: u64) -> Self {
        let band_bytes = Self { shape, shard_bands: 1 }.band_bytes();
        Self { shape, shard_bands: (shard_bytes / band_bytes.max(1)).max(1) as u32 }
    }

    pub fn matrix_bands(&self) -> u32 {
        self.shape.rows.div_ceil(BAND_ROWS)
    }

    /// The bands of each shard.
    pub fn shards(&self) -> impl Iterator<Item = Range<u32>> + use<> {
        let (total, each) = (self.matrix_bands() * self.shape.count, self.shard_bands);
        (0..total).step_by(each as usize).map(move |first| first..total.min(first + each))
    }

    /// The shard that holds a band of matrix `index`, and where its values and its scales start.
    pub fn locate(&self, index: u32, band: u32) -> (usize, [u64; 2]) {
        let band = index * self.matrix_bands() + band;
        let (shard, place) = (band / self.shard_bands, band % self.shard_bands);
        let bands = self.shard_bands.min(self.matrix_bands() * self.shape.count - (band - place));
        let values = |bands: u32| u64::from(bands) * self.band_value_bytes();
        let scales = values(bands) + u64::from(place) * self.band_scale_bytes();
        (shard as usize, [values(place), scales])
    }

    pub fn band_bytes(&self) -> u64 {
        self.band_value_bytes() + self.band_scale_bytes()
    }

    fn band_value_bytes(&self) -> u64 {
        self.shape.row_bytes() * u64::from(BAND_ROWS)
    }

    fn band_scale_bytes(&self) -> u64 {
        bands::scale_bytes(self.shape) as u64
    }

    /// Whether `data` can be matrix `index`.
    pub fn check(&self, index: u32, data: MatrixData<'_>) -> Result<()> {
        let shape = self.shape;
        let (values, scales) = (data.values.len() as u64, data.scales.len() as u64);
        if index < shape.count && (values, scales) == (shape.value_bytes(), shape.scale_bytes()) {
            return Ok(());
        }
        Err(DeviceError(format!(
            "{values} bytes of values and {scales} of scales cannot be matrix {index} of {shape:?}"
        )))
    }
}

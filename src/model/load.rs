//! From a checkpoint's tensors to a backend's buffers and matrices.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype as Stored;

use super::checkpoint::Checkpoint;
use crate::backend::{Backend, Queue};
use crate::ops::{
    BufferId, Dtype, FeedForward, Matrix, MatrixData, MatrixShape, Norm, Tensor, WeightFormat,
};

/// A rectangle of a checkpoint's matrix. Its edges fall between blocks of weights that share a scale.
#[derive(Clone)]
pub struct Cut {
    /// Without the final `.weight`.
    name: String,
    whole: [u32; 2],
    rows: Range<u32>,
    cols: Range<u32>,
}

impl Cut {
    pub fn whole(name: impl Into<String>, rows: u32, cols: u32) -> Self {
        Self { name: name.into(), whole: [rows, cols], rows: 0..rows, cols: 0..cols }
    }

    pub fn rows(self, rows: Range<u32>) -> Self {
        Self { rows, ..self }
    }

    pub fn cols(self, cols: Range<u32>) -> Self {
        Self { cols, ..self }
    }

    /// The whole matrix's shape and bytes, once they are found to be what the config implies.
    fn find<'a>(&self, checkpoint: &'a Checkpoint) -> Result<(MatrixShape, MatrixData<'a>)> {
        let [rows, cols] = self.whole;
        let weight = checkpoint.tensor(&format!("{}.weight", self.name))?;
        ensure!(
            !checkpoint.has(&format!("{}.weight_scale", self.name)),
            "{}: tensor `{}` has a `weight_scale`: NVFP4 and compressed-tensors quantisations are not supported",
            weight.file,
            weight.name
        );
        let format = match weight.dtype {
            Stored::F32 => WeightFormat::F32,
            Stored::F16 => WeightFormat::F16,
            Stored::BF16 => WeightFormat::Bf16,
            Stored::F8_E4M3 => WeightFormat::Fp8,
            Stored::I8 | Stored::U8 => WeightFormat::Mxfp4,
            _ => return Err(weight.wrong_dtype("F32, F16, BF16, F8_E4M3 or MXFP4 as I8")),
        };
        weight
            .expect_shape(&[rows, if format == WeightFormat::Mxfp4 { cols / 2 } else { cols }])?;
        let shape = MatrixShape { format, rows, cols, count: 1 };
        let Some((block_rows, block_cols)) = shape.scale_block() else {
            return Ok((shape, MatrixData { values: weight.bytes, scales: &[] }));
        };
        let edges = [self.rows.start, self.rows.end, self.cols.start, self.cols.end];
        if !edges.iter().all(|edge| edge.is_multiple_of(128)) {
            return Err(
                weight.wrong_dtype("BF16, for a matrix that is not made of 128 x 128 blocks")
            );
        }
        let scale = checkpoint.tensor(&format!("{}.scale", self.name))?;
        if scale.dtype != Stored::F8_E8M0 {
            return Err(scale.wrong_dtype("F8_E8M0"));
        }
        scale.expect_shape(&[rows / block_rows, cols / block_cols])?;
        Ok((shape, MatrixData { values: weight.bytes, scales: scale.bytes }))
    }

    /// The rectangle's values and scales.
    fn bytes<'a>(&self, checkpoint: &'a Checkpoint) -> Result<[Cow<'a, [u8]>; 2]> {
        let (shape, data) = self.find(checkpoint)?;
        let block_rows = shape.scale_block().map_or(1, |(rows, _)| rows);
        Ok([self.take(data.values, 1), self.take(data.scales, block_rows)])
    }

    /// The rectangle's part of a table that has a line for each `line_rows` of the matrix's rows.
    fn take<'a>(&self, table: &'a [u8], line_rows: u32) -> Cow<'a, [u8]> {
        let line = table.len() / (self.whole[0] / line_rows) as usize;
        let row_start = |row: u32| (row / line_rows) as usize * line;
        let lines = &table[row_start(self.rows.start)..row_start(self.rows.end)];
        let column = |col: u32| (u64::from(col) * line as u64 / u64::from(self.whole[1])) as usize;
        let kept = column(self.cols.start)..column(self.cols.end);
        if kept.len() == line {
            return lines.into();
        }
        lines.chunks(line).map(|line| &line[kept.clone()]).collect::<Vec<_>>().concat().into()
    }
}

/// Matrices that have room on a device and are still to be copied there.
#[derive(Default)]
pub struct Uploads(Vec<(Matrix, u32, Vec<Cut>)>);

impl Uploads {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(matrix, ..)| MatrixShape { count: 1, ..matrix.shape }.bytes()).sum()
    }

    /// Copies each in turn, and tells `progress` its bytes.
    pub fn run(
        self,
        checkpoint: &Checkpoint,
        backend: &mut dyn Backend,
        progress: &dyn Fn(u64),
    ) -> Result<()> {
        for (matrix, index, cuts) in self.0 {
            let [mut values, mut scales] = cuts[0].bytes(checkpoint)?;
            for cut in &cuts[1..] {
                let [more_values, more_scales] = cut.bytes(checkpoint)?;
                values.to_mut().extend_from_slice(&more_values);
                scales.to_mut().extend_from_slice(&more_scales);
            }
            backend
                .write_matrix(matrix, index, MatrixData { values: &values, scales: &scales })
                .with_context(|| format!("cannot load `{}`", cuts[0].name))?;
            progress((values.len() + scales.len()) as u64);
        }
        Ok(())
    }
}

/// Checks tensors against the config and reserves their memory. Small ones are written at once.
pub struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    backend: &'a mut dyn Backend,
    uploads: Uploads,
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, backend: &'a mut dyn Backend) -> Self {
        Self { checkpoint, backend, uploads: Uploads::default() }
    }

    pub fn finish(self) -> Uploads {
        self.uploads
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has(name)
    }

    pub fn matrix(&mut self, cut: Cut) -> Result<Matrix> {
        self.stack(vec![vec![cut]])
    }

    /// A stack of matrices, each made of its cuts from top to bottom.
    pub fn stack(&mut self, matrices: Vec<Vec<Cut>>) -> Result<Matrix> {
        let (first, format) = (&matrices[0][0], self.one_format(matrices.iter().flatten())?);
        let rows = matrices[0].iter().map(|cut| cut.rows.len() as u32).sum();
        let shape = MatrixShape {
            format,
            rows,
            cols: first.cols.len() as u32,
            count: matrices.len() as u32,
        };
        let no_room =
            || format!("the weights do not fit on the device: no room for `{}`", first.name);
        let matrix = self.backend.create_matrix(shape).with_context(no_room)?;
        self.uploads
            .0
            .extend(matrices.into_iter().zip(0..).map(|(cuts, index)| (matrix, index, cuts)));
        Ok(matrix)
    }

    /// A stack of blocks, from each one's gate, up and down matrices.
    pub fn feed_forward(&mut self, blocks: &[[Cut; 3]]) -> Result<FeedForward> {
        self.one_format(&blocks[0])?;
        let mut stack = |part: usize| {
            self.stack(blocks.iter().map(|block| vec![block[part].clone()]).collect())
        };
        Ok(FeedForward { gate: stack(0)?, up: stack(1)?, down: stack(2)? })
    }

    /// The format that these matrices must share.
    fn one_format<'c>(&self, cuts: impl IntoIterator<Item = &'c Cut>) -> Result<WeightFormat> {
        let mut cuts = cuts.into_iter();
        let first = cuts.next().expect("a matrix has at least one cut");
        let format = first.find(self.checkpoint)?.0.format;
        for cut in cuts {
            if cut.find(self.checkpoint)?.0.format != format {
                let stored = self.checkpoint.tensor(&format!("{}.weight", cut.name))?;
                return Err(stored.wrong_dtype(&format!("the type of `{}.weight`", first.name)));
            }
        }
        Ok(format)
    }

    /// A small tensor's values.
    pub fn values(&self, name: &str, shape: &[u32]) -> Result<Vec<f32>> {
        let tensor = self.checkpoint.tensor(name)?.expect_shape(shape)?;
        Ok(match tensor.dtype {
            Stored::F32 => Dtype::F32.decode(tensor.bytes),
            Stored::BF16 => Dtype::Bf16.decode(tensor.bytes),
            Stored::F16 => tensor
                .bytes
                .as_chunks()
                .0
                .iter()
                .map(|&b| half::f16::from_le_bytes(b).to_f32())
                .collect(),
            _ => return Err(tensor.wrong_dtype("F32, F16 or BF16")),
        })
    }

    /// A small tensor on the device, as f32.
    pub fn parameters(&mut self, name: &str, shape: &[u32]) -> Result<BufferId> {
        let values = self.values(name, shape)?;
        self.upload(&values)
    }

    pub fn norm(&mut self, name: &str, width: u32, eps: f32) -> Result<Norm> {
        Ok(Norm { weight: self.parameters(&format!("{name}.weight"), &[width])?, eps })
    }

    /// A table of indices below `limit` on the device, as u32.
    pub fn indices(&mut self, name: &str, shape: &[u32], limit: u32) -> Result<BufferId> {
        let tensor = self.checkpoint.tensor(name)?.expect_shape(shape)?;
        let wide: Vec<i64> = match tensor.dtype {
            Stored::I64 => bytemuck::pod_collect_to_vec(tensor.bytes),
            Stored::I32 => {
                tensor.bytes.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b).into()).collect()
            }
            _ => return Err(tensor.wrong_dtype("I64 or I32")),
        };
        let narrow = |&index: &i64| {
            let narrow = u32::try_from(index).ok().filter(|&index| index < limit);
            narrow.with_context(|| {
                format!("{}: tensor `{name}` holds {index}, outside 0..{limit}", tensor.file)
            })
        };
        self.upload(&wide.iter().map(narrow).collect::<Result<Vec<u32>>>()?)
    }

    pub fn upload<T: bytemuck::Pod>(&mut self, items: &[T]) -> Result<BufferId> {
        let buffer = self.backend.alloc(size_of_val(items) as u64)?;
        self.backend.write(Queue::Compute, buffer.at(0), bytemuck::cast_slice(items))?;
        Ok(buffer)
    }

    /// Memory for `rows` rows of one step.
    pub fn scratch(&mut self, rows: u32, row_bytes: u32) -> Result<BufferId> {
        let bytes = u64::from(rows) * u64::from(row_bytes);
        self.backend
            .alloc(bytes)
            .context("no room for a step's activations; lower --chunked-prefill-size")
    }

    pub fn f32_tensor(&mut self, rows: u32, width: u32) -> Result<Tensor> {
        Ok(Tensor { buffer: self.scratch(rows, width * 4)?, dtype: Dtype::F32, width })
    }

    /// A tensor in the backend's activation type.
    pub fn tensor(&mut self, rows: u32, width: u32) -> Result<Tensor> {
        let dtype = self.backend.caps().activation;
        Ok(Tensor { buffer: self.scratch(rows, width * dtype.bytes())?, dtype, width })
    }
}

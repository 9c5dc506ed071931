//! Inputs for the trials that start-up runs on a GPU.

use crate::backend::{Backend, Queue, Result};
use crate::ops::{Batch, BatchHeader, BufferId};

/// A new buffer that holds `bytes`.
pub fn upload(backend: &mut dyn Backend, bytes: &[u8]) -> Result<BufferId> {
    let buffer = backend.alloc(bytes.len() as u64)?;
    backend.write(Queue::Compute, buffer.at(0), bytes).map(|()| buffer)
}

/// A batch that is only a count of rows, all live, which is enough for GEMMs and all-reduces.
pub fn bare_batch(backend: &mut dyn Backend, rows: u32) -> Result<Batch> {
    let header = BatchHeader { rows, ..Default::default() };
    Ok(Batch {
        buffer: upload(backend, bytemuck::bytes_of(&header))?,
        outputs_word: 0,
        max_rows: rows,
        max_outputs: 0,
        context_tokens: rows,
        max_sequence_rows: rows,
    })
}

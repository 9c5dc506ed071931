//! How long simulated work takes.

use std::time::Duration;

use crate::executor::{Input, Step};

/// What a step's time depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepShape {
    pub prefill_rows: u32,
    /// One for each decoding sequence, and one for each of its draft tokens.
    pub decode_rows: u32,
}

impl StepShape {
    pub fn of(step: &Step) -> Self {
        let mut shape = Self::default();
        for sequence in &step.sequences {
            match &sequence.input {
                Input::Known { tokens, .. } => shape.prefill_rows += tokens.len() as u32,
                Input::Continue { drafts } => shape.decode_rows += 1 + drafts,
            }
        }
        shape
    }
}

/// A step takes a fixed time, and more for each row. Snapshots and restores take none.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
    pub step_seconds: f64,
    pub prefill_tokens_per_second: f64,
    pub decode_row_seconds: f64,
    /// The rate of exports and imports.
    pub copy_bytes_per_second: f64,
}

impl CostModel {
    pub const INSTANT: Self = Self {
        step_seconds: 0.0,
        prefill_tokens_per_second: f64::INFINITY,
        decode_row_seconds: 0.0,
        copy_bytes_per_second: f64::INFINITY,
    };

    pub fn step_time(&self, shape: StepShape) -> Duration {
        let prefill = f64::from(shape.prefill_rows) / self.prefill_tokens_per_second;
        let decode = f64::from(shape.decode_rows) * self.decode_row_seconds;
        Duration::from_secs_f64(self.step_seconds + prefill + decode)
    }

    pub fn copy_time(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.copy_bytes_per_second)
    }
}

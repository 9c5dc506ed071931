//! What a runner needs to know of a model's drafter.
//!
//! A drafter works in two parts. In every step, as part of the trunk, it takes the step's rows into
//! its own windows. After sampling, it guesses the tokens that follow each sampled sequence's
//! cursor.

use anyhow::Result;

use super::State;
use super::load::Loader;
use crate::ops::{Batch, BufferId, Op, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// DeepSeek-V4's multi-token prediction layer, which runs once for each draft.
    Mtp,
    /// The 0731 release's drafter, which makes a block of drafts in one pass.
    DSpark,
}

/// A drafter that a model has been found to have; see [`Config::speculation`](super::Config).
#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    pub algorithm: Algorithm,
    /// The most drafts for one sequence in a step; at least 1.
    pub drafts: u32,
    /// A sequence's rows in one pass of the drafter.
    pub block_rows: u32,
}

/// What a drafter is built for.
#[derive(Clone, Copy, Debug)]
pub struct DrafterBuild {
    pub speculation: Speculation,
    /// The most sequences in a step.
    pub sequences: u32,
}

pub trait Drafter {
    fn inputs(&self) -> &DrafterInputs;

    /// The ops that make the logits of draft `number`, from 0, and where they leave them: a row for
    /// each sequence. They follow those of the earlier drafts, and the feeding of the guesses'
    /// batch.
    fn guess(&self, round: Round<'_>, number: u32) -> (Vec<Op>, Tensor);

    /// What must follow sampling in a step that makes no draft.
    fn skip(&self, round: Round<'_>) -> Vec<Op>;
}

/// The sizes and buffers that one program's drafting ops are built for.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    /// The most sequences in a step that runs the program.
    pub sequences: u32,
    pub cursors: BufferId,
    pub state: &'a State,
}

/// The batches that the runner writes for a drafter.
pub struct DrafterInputs {
    context: Batch,
    block: Batch,
    guesses: Batch,
    /// How many of a chunk's last rows the drafter's windows keep.
    pub window_rows: u32,
    pub block_rows: u32,
    /// The token of a block's rows after its first.
    pub filler: u32,
}

impl DrafterInputs {
    pub(super) fn alloc(
        build: &super::Build,
        DrafterBuild { speculation, sequences }: DrafterBuild,
        (window_rows, filler): (u32, u32),
        loader: &mut Loader,
    ) -> Result<Self> {
        let Speculation { drafts, block_rows, .. } = speculation;
        let mut batch = |rows: u32| -> Result<Batch> {
            let outputs_word = Batch::outputs_word(rows);
            Ok(Batch {
                buffer: loader.scratch(outputs_word + rows, 4)?,
                outputs_word,
                max_rows: rows,
                max_outputs: rows,
                context_tokens: build.context_tokens + drafts.max(block_rows),
                max_sequence_rows: rows,
            })
        };
        Ok(Self {
            context: batch(build.step_rows)?,
            block: batch(sequences * block_rows)?,
            guesses: batch(sequences)?,
            window_rows,
            block_rows,
            filler,
        })
    }

    /// The rows of `step` that the windows keep, each with the token that *follows* it. Output `o`
    /// is the row of `step` that row `o` stands for.
    pub fn context(&self, step: Batch) -> Batch {
        let Batch { max_rows, max_sequence_rows, .. } = step;
        Batch { max_rows, max_outputs: max_rows, max_sequence_rows, ..self.context }
    }

    /// `block_rows` continued rows for each sampled sequence, all of them outputs.
    pub fn block(&self, sequences: u32) -> Batch {
        of_sequences(self.block, sequences, self.block_rows)
    }

    /// One continued row and output for each sampled sequence. For each draft it is fed with the
    /// token and position of the row that will verify that draft.
    pub fn guesses(&self, sequences: u32) -> Batch {
        of_sequences(self.guesses, sequences, 1)
    }
}

fn of_sequences(batch: Batch, sequences: u32, rows_each: u32) -> Batch {
    let max_rows = sequences * rows_each;
    Batch { max_rows, max_outputs: max_rows, max_sequence_rows: rows_each, ..batch }
}

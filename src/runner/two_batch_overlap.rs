//! Runs a large prefill step under two-batch overlap, as an
//! [`OverlappedTrunk`](crate::model::OverlappedTrunk).

use super::programs::{Buffers, BySize};
use super::table::ProgramTable;
use super::upload::BatchUpload;
use crate::backend::{Backend, Piece, Queue, Result};
use crate::model::{Carried, Model, State};
use crate::ops::{Batch, Op, Row};

/// Each micro-batch reads all the weights. In smaller steps that costs more than the overlap can
/// save.
pub const MIN_OVERLAP_ROWS: u32 = 2048;

pub struct TwoBatchOverlap {
    batches: [BatchUpload; 2],
    /// Both are chosen by the rows of a micro-batch.
    layers: BySize,
    rest: BySize,
    carried: Vec<Carried>,
    min_rows: u32,
    max_micro_batch_rows: u32,
}

impl TwoBatchOverlap {
    /// `None` if the model has nothing to overlap, or no step can have `min_rows` rows.
    pub fn list(
        model: &dyn Model,
        state: &State,
        buffers: &Buffers,
        min_rows: u32,
        table: &mut ProgramTable,
        device: &mut dyn Backend,
    ) -> Result<Option<Self>> {
        let (whole, max_micro_batch_rows) = (buffers.batch, buffers.batch.max_rows / 4 * 2);
        let sample = model.overlapped_trunk([whole; 2], whole, state);
        let Some(sample) = sample.filter(|_| 2 * max_micro_batch_rows >= min_rows) else {
            return Ok(None);
        };
        let outputs_word = Batch::outputs_word(max_micro_batch_rows);
        let mut alloc = || -> Result<Batch> {
            let buffer = device.alloc(u64::from(outputs_word) * 4)?;
            Ok(Batch { buffer, outputs_word, max_outputs: 0, ..whole })
        };
        let batches = [alloc()?, alloc()?];
        let programs = |rows: u32| -> [Vec<Op>; 2] {
            let sized = |batch, rows| Batch { max_rows: rows, max_sequence_rows: rows, ..batch };
            let (micro_batches, whole) =
                (batches.map(|batch| sized(batch, rows)), sized(whole, 2 * rows));
            let parts =
                model.overlapped_trunk(micro_batches, whole, state).expect("the model can overlap");
            let feeds = micro_batches.map(|batch| buffers.feed(batch, 0, 0));
            [[feeds.into(), parts.ops].concat(), [buffers.feeds(whole, model), parts.rest].concat()]
        };
        let mut list = |part: usize| {
            BySize::list(min_rows / 2..max_micro_batch_rows, table, |rows| {
                programs(rows)[part].clone()
            })
        };
        Ok(Some(Self {
            batches: batches.map(BatchUpload::to),
            layers: list(0),
            rest: list(1),
            carried: sample.carried,
            min_rows,
            max_micro_batch_rows,
        }))
    }

    /// Queues the trunk for these rows and returns true. It returns false if they are better run as
    /// one batch.
    pub fn run(
        &mut self,
        rows: &[Row],
        table: &mut ProgramTable,
        device: &mut dyn Backend,
    ) -> Result<bool> {
        let cut = cut(rows).filter(|&cut| cut <= self.max_micro_batch_rows as usize);
        let Some(cut) = cut.filter(|_| rows.len() >= self.min_rows as usize) else {
            return Ok(false);
        };
        for (batch, rows) in self.batches.iter_mut().zip([&rows[..cut], &rows[cut..]]) {
            batch.write(&on_their_own(rows), &[], device)?;
        }
        let piece = |&Carried { from, to, row_bytes }: &Carried| {
            let bytes = |rows: usize| rows.next_multiple_of(2) as u64 * u64::from(row_bytes);
            Piece { from: from.at(0), to: to.at(bytes(cut)), bytes: bytes(rows.len() - cut) }
        };
        table.run(self.layers.holding(cut), device)?;
        device.copy(Queue::Compute, &self.carried.iter().map(piece).collect::<Vec<_>>())?;
        table.run(self.rest.holding(cut), device).map(|()| true)
    }
}

/// Where the second micro-batch starts: at an even row, which keeps the copies of its rows aligned.
///
/// A continued row finds its token by its place in its sequence, so such a sequence is never cut.
fn cut(rows: &[Row]) -> Option<usize> {
    let cut = rows.len().div_ceil(2).next_multiple_of(2);
    rows.get(cut).filter(|row| row.continued == 0 || row.before == 0).map(|_| cut)
}

/// Some adjacent rows of a step, as a step of their own.
fn on_their_own(rows: &[Row]) -> Vec<Row> {
    let within = |(row, index): (&Row, u32)| Row {
        before: row.before.min(index),
        after: row.after.min(rows.len() as u32 - 1 - index),
        ..*row
    };
    rows.iter().zip(0..).map(within).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_cut_near_its_middle_but_not_among_a_sequences_drafts() {
        let sequence = |count: u32, continued| {
            (0..count).map(move |before| Row { before, continued, ..Row::default() })
        };
        let step = |known, drafted| sequence(known, 0).chain(sequence(drafted, Row::FROM_CURSOR));
        let cut_of = |known, drafted| cut(&step(known, drafted).collect::<Vec<_>>());
        assert_eq!([cut_of(9, 0), cut_of(4, 4), cut_of(3, 5)], [Some(6), Some(4), None]);
    }
}

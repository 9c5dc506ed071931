//! A step as two halves that take turns, so that one computes while the other's sum over ranks is
//! on its way.
//!
//! ```text
//! device   A attention | B attention | A experts | B experts | A attention ..
//! links                | A's sum     | B's sum   | A's sum   | B's sum ..
//! ```
//!
//! To the second half the first is simply an earlier step: in each layer it has already left its
//! keys and entries in the sequences' state.

use crate::ops::{BufferId, Op};

/// A trunk in two parts. Between them the second half's rows are copied in behind the first's.
pub struct Halves {
    /// The layers that run in halves.
    pub ops: Vec<Op>,
    pub carried: Vec<Carried>,
    /// What is left, over the whole step.
    pub rest: Vec<Op>,
}

/// Rows that the second half keeps apart, and the buffer of the whole step that they belong in.
#[derive(Clone, Copy)]
pub struct Carried {
    pub from: BufferId,
    pub to: BufferId,
    /// A multiple of 8.
    pub row_bytes: u32,
}

/// Lets two passes take turns at each sum over ranks. They may share any buffer whose contents do
/// not outlast a sum.
pub fn interleave(passes: &[Vec<Op>; 2]) -> Vec<Op> {
    let is_sum = |op: &Op| matches!(op, Op::AllReduce(_));
    let [first, second] = passes.each_ref().map(|ops| ops.split_inclusive(is_sum));
    let overlapped = |op: &Op| match op.clone() {
        Op::AllReduce(sum) => Op::OverlappedAllReduce(sum),
        other => other,
    };
    first
        .zip(second)
        .flat_map(|(first, second)| first.iter().chain(second))
        .map(overlapped)
        .collect()
}

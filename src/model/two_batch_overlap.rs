//! Two-batch overlap: a step is split into two micro-batches that take turns, so that one computes
//! while the other's all-reduce is in flight.
//!
//! ```text
//! device   A attention | B attention  | A experts    | B experts    | A attention ..
//! links                | A all-reduce | B all-reduce | A all-reduce | B all-reduce ..
//! ```
//!
//! For the second micro-batch, the first is like an earlier step: in each layer, its keys and
//! entries are already in the sequences' state.

use crate::ops::{BufferId, Op};

/// A trunk in two parts. Between them, the second micro-batch's rows are copied in after the
/// first's.
pub struct OverlappedTrunk {
    /// The layers that run as two micro-batches.
    pub ops: Vec<Op>,
    pub carried: Vec<Carried>,
    /// The remaining ops, which run over the whole step.
    pub rest: Vec<Op>,
}

/// A buffer of the second micro-batch's own rows, and the buffer of the whole step that they belong
/// in.
#[derive(Clone, Copy)]
pub struct Carried {
    pub from: BufferId,
    pub to: BufferId,
    /// A multiple of 8.
    pub row_bytes: u32,
}

/// Alternates between two passes at each all-reduce. They may share any buffer whose contents are
/// not needed after the next all-reduce.
pub fn interleave(passes: &[Vec<Op>; 2]) -> Vec<Op> {
    let is_all_reduce = |op: &Op| matches!(op, Op::AllReduce(_));
    let [first, second] = passes.each_ref().map(|ops| ops.split_inclusive(is_all_reduce));
    let overlapped = |op: &Op| match op.clone() {
        Op::AllReduce(op) => Op::OverlappedAllReduce(op),
        other => other,
    };
    first
        .zip(second)
        .flat_map(|(first, second)| first.iter().chain(second))
        .map(overlapped)
        .collect()
}

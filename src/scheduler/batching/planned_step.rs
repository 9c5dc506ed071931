//! What the scheduler remembers of a step while it is in flight.

use std::time::Duration;

use crate::{
    executor::{LogitsUpdate, Output, SlotId},
    scheduler::slots::Slots,
};

pub struct PlannedStep {
    pub parts: Vec<StepPart>,
    pub prefill_rows: u32,
    pub submitted_at: Duration,
}

/// One sequence's part in a step.
pub struct StepPart {
    pub slot: SlotId,
    /// The position after its last row, if every draft in flight is accepted.
    pub end: u32,
    /// How many prompt logprobs it yields.
    pub scores: u32,
    pub samples: bool,
    /// How many of its rows are drafts.
    pub drafts: u32,
}

impl PlannedStep {
    /// Runs the logits processor of each sequence that samples. Also returns the sequences whose
    /// grammar allows no next token, each with the reason.
    pub fn logits_updates(
        &self,
        slots: &mut Slots,
        vocab: u32,
    ) -> (Vec<LogitsUpdate>, Vec<(SlotId, String)>) {
        let (mut updates, mut failures) = (Vec::new(), Vec::new());
        for (index, part) in (0..).zip(&self.parts) {
            let running = &mut slots[part.slot];
            if part.samples && !running.is_ended() && running.sequence.processes_logits() {
                let drafts = &running.drafts.latest[..part.drafts as usize];
                let (rows, failure) = running.sequence.logits_updates(drafts, vocab);
                match failure {
                    Some(why) if rows.is_empty() => failures.push((part.slot, why)),
                    _ => running.drafts.dead_end = failure.map(|why| (rows.len(), why)),
                }
                updates.extend(rows.into_iter().map(|row| LogitsUpdate { sequence: index, ..row }));
            }
        }
        (updates, failures)
    }

    pub fn sampled_tokens(&self, outputs: &[Output]) -> usize {
        let sampled = self.parts.iter().zip(outputs).filter(|(part, _)| part.samples);
        sampled.map(|(part, output)| output.tokens.len() - part.scores as usize).sum()
    }
}

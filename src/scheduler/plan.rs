//! Planning a step, before the one in flight has finished.
//!
//! Every decoding sequence gets a row, and one for each draft that it is worth. Prompts share the
//! rest. The work for a decoding sequence does not depend on its length.

use std::ops::Sub;

use super::{
    Action, InFlight, PlannedStep, Scheduler, StepPart, drafts,
    running::{Running, Stage},
};
use crate::{
    executor::{self, Input, SlotId, SnapshotId, Step, Work},
    request::{Cause, Ending},
    scheduler::prefix_cache::{Fate, Purpose, Shortage},
};

/// One step runs while the next waits behind it.
const MAX_STEPS_IN_FLIGHT: usize = 2;

/// A step under construction.
#[derive(Default)]
struct Sketch {
    step: Step,
    parts: Vec<StepPart>,
    snapshots: Vec<(SlotId, SnapshotId, Purpose)>,
    left: Budget,
}

#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub rows: u32,
    pub outputs: u32,
}

impl Sub for Budget {
    type Output = Self;

    fn sub(self, used: Self) -> Self {
        Self { rows: self.rows - used.rows, outputs: self.outputs - used.outputs }
    }
}

impl Running {
    fn wants_decode_row(&self) -> bool {
        // The row at `planned` yields the token at `planned + 1`.
        self.stage == Stage::Computing
            && self.planned >= self.prefill_end
            && self.planned + 1 < self.sequence.limit
    }

    /// Where its next decoding rows end, if it is worth `drafts`.
    fn decode_end(&self, drafts: u32) -> u32 {
        (self.planned + 1 + drafts.min(self.drafts.available)).min(self.sequence.limit - 1)
    }

    pub(super) fn wants_prefill_rows(&self) -> bool {
        self.stage == Stage::Computing && self.planned < self.prefill_end
    }

    /// The first row whose logits are wanted. Every later row's are too.
    fn first_output_row(&self) -> u32 {
        let sequence = &self.sequence;
        (if sequence.owes_scores() { sequence.next_scored } else { sequence.len() } - 1)
            .max(self.planned)
    }

    /// Where the next chunk ends, if it may use `budget`.
    pub(super) fn chunk_end(&self, budget: Budget) -> u32 {
        let cut = self.cuts.range(self.planned + 1..).next().map_or(u32::MAX, |(&at, _)| at);
        let affordable = (self.planned + budget.rows).min(self.first_output_row() + budget.outputs);
        self.prefill_end.min(cut).min(affordable)
    }

    pub(super) fn chunk_cost(&self, end: u32) -> Budget {
        Budget { rows: end - self.planned, outputs: end.saturating_sub(self.first_output_row()) }
    }

    fn snapshot_purpose(&self, boundary: u32) -> Option<Purpose> {
        let decoding = (boundary >= self.prefill_end).then_some(Purpose::Rolling);
        self.cuts.get(&boundary).copied().or(decoding)
    }
}

impl Scheduler {
    /// Submits a step if the executor has room for one and there is anything to compute.
    pub(super) fn plan_step(&mut self) -> bool {
        if self.steps_in_flight == MAX_STEPS_IN_FLIGHT || self.held_back.is_some() {
            return false;
        }
        let left = Budget { rows: self.layout.step_rows, outputs: self.layout.step_outputs };
        let mut sketch = Sketch { left, ..Sketch::default() };
        self.add_decoding(&mut sketch);
        let rows_for_prefill = sketch.left.rows;
        for (slot, end) in self.divide_among_prompts(sketch.left) {
            self.add_rows(&mut sketch, slot, end);
        }
        let Sketch { step, parts, snapshots, left } = sketch;
        if parts.is_empty() {
            return false;
        }

        let waits_for_logits_updates = step.waits_for_logits_updates;
        let prefill_rows = rows_for_prefill - left.rows;
        let planned = PlannedStep { parts, prefill_rows, submitted_at: self.now };
        self.submit_ordered(Work::Step(step), InFlight::Step(planned));
        self.steps_in_flight += 1;
        self.held_back = waits_for_logits_updates.then(Vec::new);
        // Straight after the step, because later rows overwrite the state at the boundary.
        for (slot, id, purpose) in snapshots {
            self.submit_snapshot(slot, self.slots[slot].planned, id, purpose);
        }
        true
    }

    pub(super) fn submit_snapshot(
        &mut self,
        slot: SlotId,
        tokens: u32,
        id: SnapshotId,
        purpose: Purpose,
    ) {
        self.slots[slot].in_flight += 1;
        let work = Work::Snapshot { slot, tokens, to: id };
        self.submit_ordered(work, InFlight::Snapshot { slot, tokens, id, purpose });
    }

    fn add_decoding(&mut self, sketch: &mut Sketch) {
        let (decoding, most) =
            (self.slots.select(Running::wants_decode_row), self.layout.decode_rows - 1);
        let lengths = drafts::lengths(decoding.iter().map(|&slot| &self.slots[slot].drafts), most);
        // The next step is likely to want what this one does.
        sketch.step.drafts = lengths.iter().copied().max().unwrap_or(most);
        sketch.step.sequences.reserve(decoding.len());
        sketch.parts.reserve(decoding.len());
        for (slot, length) in decoding.into_iter().zip(lengths) {
            self.add_rows(sketch, slot, self.slots[slot].decode_end(length));
        }
    }

    /// Adds a sequence's rows up to `wanted_end`, or as many of them as memory allows.
    fn add_rows(&mut self, sketch: &mut Sketch, slot: SlotId, wanted_end: u32) {
        let (end, snapshot) = self.secure_memory(slot, wanted_end);
        let running = &mut self.slots[slot];
        if end == running.planned {
            return;
        }
        let sequence = &running.sequence;
        let is_decoding = running.planned >= running.prefill_end;
        let drafts = if is_decoding { end - running.planned - 1 } else { 0 };
        let (input, scores, samples) = if is_decoding {
            (Input::Continue { drafts }, 0, true)
        } else {
            let sample = end == sequence.len();
            let outputs = running.chunk_cost(end).outputs;
            let scores = outputs - u32::from(sample);
            let first_scored = (end - outputs + 1) as usize;
            let input = Input::Known {
                position: running.planned,
                tokens: sequence.tokens()[running.planned as usize..end as usize].to_vec(),
                score: sequence.tokens()[first_scored..][..scores as usize].to_vec(),
                sample,
                next: sequence.tokens().get(end as usize).copied(),
            };
            (input, scores, sample)
        };
        sketch.left.rows -= end - running.planned;
        sketch.left.outputs -= scores + u32::from(samples) + drafts;
        sketch.step.waits_for_logits_updates |= samples && sequence.processes_logits();
        sketch.step.sequences.push(executor::ScheduledSequence {
            slot,
            first_page: running.pages_sent as u32,
            pages: running.lease.table()[running.pages_sent..].to_vec(),
            input,
            sampling: sequence.sampling,
        });
        sketch.parts.push(StepPart { slot, end, scores, samples, drafts });
        sketch.snapshots.extend(snapshot.map(|(id, purpose)| (slot, id, purpose)));
        running.pages_sent = running.lease.table().len();
        running.drafts.available = if samples { sketch.step.drafts } else { 0 };
        running.planned = end;
        running.in_flight += 1;
    }

    /// Takes the pages for rows up to `end`, and a snapshot if one is due there. Returns how far
    /// the rows can go.
    fn secure_memory(&mut self, slot: SlotId, end: u32) -> (u32, Option<(SnapshotId, Purpose)>) {
        let page_tokens = self.layout.page_tokens;
        let running = &mut self.slots[slot];
        let grown = self.cache.grow(&mut running.lease, end.div_ceil(page_tokens) as usize);
        let end = end.min(running.lease.table().len() as u32 * page_tokens);
        if end == running.planned {
            self.out_of_pages |= grown == Err(Shortage::Full);
            return (end, None);
        }
        // With drafts, where a decoding sequence stands is known only when its step is committed.
        let is_certain = running.planned < running.prefill_end || self.layout.decode_rows == 1;
        let at_boundary =
            is_certain && end.is_multiple_of(page_tokens) && self.cache.needs_snapshots();
        let Some(purpose) = at_boundary.then(|| running.snapshot_purpose(end)).flatten() else {
            return (end, None);
        };
        match self.cache.allocate_snapshot() {
            Ok(id) => (end, Some((id, purpose))),
            Err(Shortage::Copying) => (end - 1, None),
            // A missing snapshot only shortens a later hit.
            Err(Shortage::Full) => {
                self.should_review_queue |= running.cuts.remove(&end).is_some();
                (end, None)
            }
        }
    }

    /// Steers the last step once the tokens before it are known, while its forward pass runs.
    pub(super) fn process_logits_if_due(&mut self) {
        let Some(held_back) = self.held_back.take_if(|_| self.steps_in_flight == 1) else { return };
        let step = self.in_flight.iter().find_map(|(_, work)| match work {
            InFlight::Step(step) => Some(step),
            _ => None,
        });
        let (mut all_updates, mut failures) = (Vec::new(), Vec::new());
        for (index, part) in (0..).zip(&step.expect("a step is in flight").parts) {
            let running = &mut self.slots[part.slot];
            if part.samples && !running.is_ended() && running.sequence.processes_logits() {
                let drafts = &running.drafts.latest[..part.drafts as usize];
                let (rows, failure) = running.sequence.logits_updates(drafts, self.layout.vocab);
                match failure {
                    Some(why) if rows.is_empty() => failures.push((part.slot, why)),
                    _ => running.drafts.dead_end = failure.map(|why| (rows.len(), why)),
                }
                let of_this_sequence = |row| executor::LogitsUpdate { sequence: index, ..row };
                all_updates.extend(rows.into_iter().map(of_this_sequence));
            }
        }
        self.actions.push_back(Action::ProcessLogits(all_updates));
        self.actions.extend(held_back);
        for (slot, why) in failures {
            self.end(slot, Ending::new(Cause::GrammarFailed, why), Fate::Finished);
        }
    }
}

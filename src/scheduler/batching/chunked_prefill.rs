//! Chunked prefill: dividing a step's rows between prompts, by the rules in [`lanes`].

use std::{cmp::Reverse, time::Duration};

use super::{Budget, lanes};
use crate::{
    executor::SlotId,
    scheduler::{admission::Admission, running::Running, slots::Slots},
};

/// The prompts that have rows left to plan.
pub struct ChunkedPrefill<'a> {
    slots: &'a Slots,
    admission: &'a Admission,
    /// By seniority. The most senior prompt is always here.
    line: Vec<SlotId>,
    /// By priority, then shortest first.
    passing: Vec<SlotId>,
    /// A prompt in the line has used up its wait budget, counting the rows before it.
    is_late: bool,
}

impl<'a> ChunkedPrefill<'a> {
    pub fn new(now: Duration, slots: &'a Slots, admission: &'a Admission) -> Self {
        let mut prompts = slots.select(Running::wants_prefill_rows);
        prompts.sort_by_key(|&slot| slots[slot].seniority());
        let (mut line, mut passing, mut is_late) = (Vec::new(), Vec::new(), false);
        let (mut longest_ahead, mut rows_ahead) = (0, 0);
        for slot in prompts {
            let running = &slots[slot];
            if lanes::passes(running.rows_to_plan(), longest_ahead) {
                passing.push(slot);
            } else {
                let record = &running.sequence.record;
                let own_rows_done = running.computed.saturating_sub(record.cached.total());
                let since_arrival = now.saturating_sub(record.arrived_at);
                is_late |= admission.is_late(since_arrival, own_rows_done, rows_ahead);
                line.push(slot);
            }
            longest_ahead = longest_ahead.max(running.rows_to_plan());
            rows_ahead += u64::from(running.prefill_end - running.computed);
        }
        passing.sort_by_key(|&slot| {
            (Reverse(slots[slot].sequence.priority), slots[slot].rows_to_plan())
        });
        Self { slots, admission, line, passing, is_late }
    }

    /// Where each prompt's chunk should end, in a step that has `budget` left.
    pub(super) fn divide(&self, mut budget: Budget) -> Vec<(SlotId, u32)> {
        let Some(&senior) = self.line.first() else { return Vec::new() };
        budget.rows = self.step_rows_behind(&self.slots[senior], budget.rows);
        let lane = if self.is_late { lanes::NARROW_LANE } else { lanes::WIDE_LANE };
        let share =
            Budget { rows: budget.rows - budget.rows / lane, outputs: budget.outputs.div_ceil(2) };
        let reserved = self.fill(&self.line, share, &mut Vec::new());
        let mut chunks = Vec::new();
        let passed = self.fill(&self.passing, budget - reserved, &mut chunks);
        self.fill(&self.line, budget - passed, &mut chunks);
        chunks
    }

    /// How many of `rows` the step may use without adding too much to the TTFT of its most senior
    /// prompt.
    fn step_rows_behind(&self, senior: &Running, rows: u32) -> u32 {
        let own = senior.chunk_end(Budget { rows, outputs: rows }) - senior.planned;
        // A long prompt's chunk stops at every snapshot boundary. Filling the rest of those steps
        // would open a second lane.
        let others = if self.is_late && senior.rows_to_plan() > rows {
            own.div_ceil(lanes::NARROW_LANE - 1)
        } else {
            self.admission.shared_rows()
        };
        rows.min(own.saturating_add(others))
    }

    /// Gives each prompt in turn all that it can use of `budget`, and returns what they have used.
    fn fill(&self, prompts: &[SlotId], budget: Budget, chunks: &mut Vec<(SlotId, u32)>) -> Budget {
        let mut left = budget;
        for &slot in prompts {
            let end = self.slots[slot].chunk_end(left);
            left = left - self.slots[slot].chunk_cost(end);
            chunks.push((slot, end));
        }
        budget - left
    }
}

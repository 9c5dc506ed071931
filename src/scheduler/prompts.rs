//! Dividing a step's rows between prompts, by the rules in [`lanes`].

use std::cmp::Reverse;

use super::{Scheduler, plan::Budget, running::Running};
use crate::{executor::SlotId, scheduler::lanes};

/// The prompts that have rows left to plan.
#[derive(Default)]
struct Lanes {
    /// By seniority. The most senior prompt is always here.
    line: Vec<SlotId>,
    /// By priority, then shortest first.
    passing: Vec<SlotId>,
    /// A prompt in the line has used up its wait budget, counting the rows before it.
    is_late: bool,
}

impl Scheduler {
    /// Where each prompt's chunk should end, in a step that has `budget` left.
    pub(super) fn divide_among_prompts(&self, mut budget: Budget) -> Vec<(SlotId, u32)> {
        let Lanes { line, passing, is_late } = self.lanes();
        let Some(&senior) = line.first() else { return Vec::new() };
        budget.rows = self.step_rows_behind(&self.slots[senior], budget.rows, is_late);
        let lane = if is_late { lanes::NARROW_LANE } else { lanes::WIDE_LANE };
        let share =
            Budget { rows: budget.rows - budget.rows / lane, outputs: budget.outputs.div_ceil(2) };
        let reserved = self.fill(&line, share, &mut Vec::new());
        let mut chunks = Vec::new();
        let passed = self.fill(&passing, budget - reserved, &mut chunks);
        self.fill(&line, budget - passed, &mut chunks);
        chunks
    }

    /// How many of `rows` the step may use without holding up its most senior prompt too much.
    fn step_rows_behind(&self, senior: &Running, rows: u32, is_late: bool) -> u32 {
        let own = senior.chunk_end(Budget { rows, outputs: rows }) - senior.planned;
        // A long prompt stops at every landmark. Filling those steps would open a second lane.
        let others = if is_late && senior.rows_to_plan() > rows {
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

    fn lanes(&self) -> Lanes {
        let mut prompts = self.slots.select(Running::wants_prefill_rows);
        prompts.sort_by_key(|&slot| self.slots[slot].seniority());
        let (mut lanes, mut longest_ahead, mut rows_ahead) = (Lanes::default(), 0, 0);
        for slot in prompts {
            let running = &self.slots[slot];
            if lanes::passes(running.rows_to_plan(), longest_ahead) {
                lanes.passing.push(slot);
            } else {
                let record = &running.sequence.record;
                let own_rows_done = running.computed.saturating_sub(record.cached.total());
                let since_arrival = self.now.saturating_sub(record.arrived_at);
                lanes.is_late |= self.admission.is_late(since_arrival, own_rows_done, rows_ahead);
                lanes.line.push(slot);
            }
            longest_ahead = longest_ahead.max(running.rows_to_plan());
            rows_ahead += u64::from(running.prefill_end - running.computed);
        }
        lanes.passing.sort_by_key(|&slot| {
            (Reverse(self.slots[slot].sequence.priority), self.slots[slot].rows_to_plan())
        });
        lanes
    }
}

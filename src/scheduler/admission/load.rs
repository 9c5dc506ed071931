//! What admission decides on: the worker's load, and the cost of the arriving request.

use std::time::Duration;

use crate::scheduler::batching::lanes::{self, NARROW_LANE};

/// What one admitted or arriving request still needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestCost {
    /// Prompt tokens that no step has been given yet.
    pub prefill_tokens: u32,
    pub output_tokens: u32,
    /// Device pages that it has yet to take.
    pub pages: u32,
    pub priority: i32,
    pub client: u64,
}

/// The worker as an arriving request finds it.
pub struct LoadSnapshot {
    pub running: Vec<RequestCost>,
    /// The waiting requests that would go before it.
    pub ahead: Vec<RequestCost>,
    /// All waiting requests.
    pub queued_requests: usize,
    pub queued_tokens: u64,
    /// Prompt rows in the steps that have been submitted, which run even if their request has ended.
    pub rows_in_flight: u32,
    /// The prompt rows of the step that is running, and how long it has run.
    pub running_step: Option<(u32, Duration)>,
    pub free_slots: usize,
    pub pool_pages: u32,
    pub available_pages: u32,
}

impl LoadSnapshot {
    pub(super) fn others(&self) -> impl Iterator<Item = &RequestCost> + Clone {
        self.running.iter().chain(&self.ahead)
    }

    /// The prompts that stand before a new one of `priority`.
    fn line(&self, priority: i32) -> impl Iterator<Item = &RequestCost> + Clone {
        self.others().filter(move |other| other.priority >= priority && other.prefill_tokens > 0)
    }

    pub(super) fn longest_ahead(&self, priority: i32) -> u32 {
        self.line(priority).map(|other| other.prefill_tokens).max().unwrap_or(0)
    }

    pub(super) fn rows_in_line(&self, priority: i32) -> f64 {
        rows_of(self.line(priority)) + f64::from(self.rows_in_flight)
    }

    pub(super) fn lets_pass(&self, cost: &RequestCost) -> bool {
        lanes::passes(cost.prefill_tokens, self.longest_ahead(cost.priority))
    }

    /// The other prompts' rows that are computed before a started request's last row. Later
    /// arrivals make the line `stretch` times as long.
    pub(super) fn rows_before(&self, cost: &RequestCost, stretch: f64) -> f64 {
        let in_line = self.rows_in_line(cost.priority) * stretch;
        if !self.lets_pass(cost) {
            return in_line;
        }
        // The lane may be at its narrowest from now on.
        let shorter = self.line(cost.priority).filter(|o| o.prefill_tokens <= cost.prefill_tokens);
        let own_rows = f64::from(cost.prefill_tokens);
        let in_lane = (rows_of(shorter) + own_rows) * f64::from(NARROW_LANE) - own_rows;
        in_line.min(in_lane + f64::from(self.rows_in_flight))
    }

    /// The client that has sent most of the prompts in the line, if one has sent several.
    pub(super) fn flooder(&self, priority: i32) -> Option<u64> {
        let mut clients: Vec<_> = self.line(priority).map(|other| other.client).collect();
        // A majority includes the median.
        clients.sort_unstable();
        let candidate = *clients.get(clients.len() / 2)?;
        let sent = clients.iter().filter(|&&client| client == candidate).count();
        (sent > 1 && 2 * sent > clients.len()).then_some(candidate)
    }

    /// How many requests must end before a new one has a slot and its memory.
    pub(super) fn departures_needed(&self, cost: &RequestCost) -> usize {
        let others = self.running.len() + self.ahead.len();
        let for_slot = (self.ahead.len() + 1).saturating_sub(self.free_slots);
        let promised: u64 = self.others().map(|other| u64::from(other.pages)).sum();
        let missing =
            (promised + u64::from(cost.pages)).saturating_sub(self.available_pages.into());
        let held = promised + u64::from(self.pool_pages - self.available_pages);
        let for_memory = (missing * others as u64).div_ceil(held.max(1)) as usize;
        for_slot.max(for_memory).min(others)
    }
}

fn rows_of<'a>(costs: impl Iterator<Item = &'a RequestCost>) -> f64 {
    costs.map(|other| f64::from(other.prefill_tokens)).sum()
}

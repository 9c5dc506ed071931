//! Admission control: the bounds on the queue, and the queueing delay that measured steps predict.
//!
//! A request's wait is the part of its time to first token (TTFT) that goes to other requests' work.
//! The wait budget is the longest predicted wait that is admitted.

mod estimator;
mod load;

use std::time::Duration;

pub use self::{
    estimator::LoadEstimator,
    load::{LoadSnapshot, RequestCost},
};
use super::{
    batching::lanes::{NARROW_LANE, PASSING_RATIO, WIDE_LANE},
    stats::FadingRatio,
};
use crate::{
    request::{Cause, Ending, Shedding},
    setting::Setting,
};

/// A retry sooner than this cannot be expressed in a `Retry-After` header.
const MIN_RETRY: Duration = Duration::from_secs(1);
/// Retries are spread over no longer than this. Some SDKs ignore a `Retry-After` of a minute.
const MAX_SPREAD_SECONDS: f64 = 30.0;
/// By this factor a request may exceed a bound that another client's flood has filled.
const ALLOWANCE: f64 = 1.25;
/// Every row that joins a prompt's last step adds to its TTFT. This is the share of the wait budget
/// that later prompts may add to a step, and the rows that they may always add, for efficiency.
const SHARED_STEP: f64 = 1.0 / 16.0;
const MIN_SHARED_ROWS: u32 = 256;
/// Until a prefill step has been timed, no wait can be predicted, and this backlog stands in for
/// the wait budget. It protects a worker that restarts into a burst.
const UNTIMED_TOKENS: u64 = 1 << 18;
/// The output length assumed until some requests have finished.
const FIRST_GUESS_TOKENS: f64 = 256.0;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Requests that wait for a slot or for memory.
    pub queued_requests: usize,
    /// Prompt tokens still to be computed for admitted requests.
    pub queued_tokens: u64,
    /// The longest predicted wait that is admitted.
    pub queue_wait: Duration,
}

impl Limits {
    pub const USUAL: Self = Self {
        queued_requests: 1024,
        queued_tokens: 16 << 20,
        queue_wait: Duration::from_secs(30),
    };
    pub const NONE: Self =
        Self { queued_requests: usize::MAX, queued_tokens: u64::MAX, queue_wait: Duration::MAX };
}

pub struct Admission {
    limits: Limits,
    step_rows: f64,
    /// The time of a step that only decodes.
    seconds_per_step: FadingRatio,
    /// What each prefill row adds to that.
    seconds_per_row: FadingRatio,
    output_tokens: FadingRatio,
    /// The share of admitted rows that belong to prompts that pass others.
    passing_share: FadingRatio,
    /// When the last client to be refused will have been served, if it returns as it was told to.
    retries_booked_until: f64,
}

impl Admission {
    pub fn new(limits: Limits, step_rows: u32) -> Self {
        Self {
            limits,
            step_rows: step_rows.into(),
            seconds_per_step: FadingRatio::default(),
            seconds_per_row: FadingRatio::default(),
            output_tokens: FadingRatio::default(),
            passing_share: FadingRatio::default(),
            retries_booked_until: 0.0,
        }
    }

    pub fn observe_step(&mut self, prefill_rows: u32, took: Duration) {
        if prefill_rows == 0 {
            self.seconds_per_step.add(took.as_secs_f64(), 1.0, 32.0);
        } else {
            let added = (took.as_secs_f64() - self.seconds_per_step.get().unwrap_or(0.0)).max(0.0);
            // A slow device must not take longer than the budget to learn that its speed has changed.
            let recent_steps = (self.budget() / 4.0).max(1.0) / took.as_secs_f64();
            let memory = (16.0 * self.step_rows).min(recent_steps * f64::from(prefill_rows));
            self.seconds_per_row.add(added, prefill_rows.into(), memory);
        }
    }

    /// Learns from a request that ran to its natural end.
    pub fn observe_output(&mut self, tokens: u32) {
        self.output_tokens.add(tokens.into(), 1.0, 64.0);
    }

    /// How many more tokens a request is likely to generate. Agents ask for a hundred times what
    /// they use, so its own limit says little.
    pub fn expected_output(&self) -> u32 {
        self.output_tokens.get().unwrap_or(FIRST_GUESS_TOKENS).ceil().max(1.0) as u32
    }

    fn prefill_seconds(&self, tokens: f64) -> f64 {
        let per_step = self.seconds_per_step.get().unwrap_or(0.0);
        tokens * (self.seconds_per_row.get().unwrap_or(0.0) + per_step / self.step_rows)
    }

    fn budget(&self) -> f64 {
        self.limits.queue_wait.as_secs_f64()
    }

    /// The rows that take as long as the budget; infinite until a prefill step has been timed.
    fn budget_rows(&self) -> f64 {
        let per_row = self.prefill_seconds(1.0);
        if per_row > 0.0 { self.budget() / per_row } else { f64::INFINITY }
    }

    /// The factor by which prompts that have yet to arrive are likely to slow the line.
    fn stretch(&self) -> f64 {
        let share = self.passing_share.get().unwrap_or(0.0).min(f64::from(WIDE_LANE).recip());
        (1.0 - share).recip()
    }

    /// The most rows that a step gives to prompts other than its most senior.
    pub fn shared_rows(&self) -> u32 {
        ((self.budget_rows() * SHARED_STEP) as u32).max(MIN_SHARED_ROWS)
    }

    /// Whether an admitted prompt has no wait left to spare for later ones.
    pub fn is_late(&self, since_arrival: Duration, own_rows_done: u32, rows_ahead: u64) -> bool {
        let waited = since_arrival.as_secs_f64() - self.prefill_seconds(own_rows_done.into());
        // The narrow lane may add to all that is still ahead.
        let to_come = rows_ahead as f64 * f64::from(NARROW_LANE) / f64::from(NARROW_LANE - 1);
        waited + self.prefill_seconds(to_come) >= self.budget()
    }

    /// The seconds that other requests add to a request's TTFT, if `departures` of them must end
    /// before it starts.
    fn wait_seconds(&self, load: &LoadSnapshot, cost: &RequestCost, departures: usize) -> f64 {
        let others = (load.running.len() + load.ahead.len()).max(1) as f64;
        let leaving = departures as f64 / others;
        let rows = leaving * load.rows_in_line(i32::MIN)
            + (1.0 - leaving) * load.rows_before(cost, self.stretch());
        let output: f64 = load.others().map(|other| f64::from(other.output_tokens)).sum();
        // Those that start before it decode side by side.
        let batch = (others - departures as f64 + 1.0).max(load.running.len() as f64);
        self.seconds_left(load, rows) + self.decode_seconds(leaving * output / batch)
    }

    /// The time for `rows`, which begin with those of the step that is running.
    fn seconds_left(&self, load: &LoadSnapshot, rows: f64) -> f64 {
        let (step_rows, elapsed) = load.running_step.unwrap_or_default();
        let done = elapsed.as_secs_f64().min(self.prefill_seconds(step_rows.into()));
        (self.prefill_seconds(rows) - done).max(0.0)
    }

    fn decode_seconds(&self, steps: f64) -> f64 {
        steps * self.seconds_per_step.get().unwrap_or(0.0)
    }

    pub fn predict(&self, load: &LoadSnapshot, cost: &RequestCost) -> Duration {
        let seconds = self.wait_seconds(load, cost, load.departures_needed(cost));
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    /// Refuses a request that would exceed a limit, and says when it would not.
    pub fn try_admit(
        &mut self,
        now: Duration,
        load: &LoadSnapshot,
        cost: &RequestCost,
    ) -> Result<(), Ending> {
        let departures = load.departures_needed(cost);
        let wait = self.wait_seconds(load, cost, departures);
        // Without an allowance, one client's flood would get every other client refused.
        let outranks_queue = load.ahead.len() * 2 < load.queued_requests;
        let meets_flood = load.flooder(cost.priority).is_some_and(|client| client != cost.client);
        let [room, extra_wait] =
            [outranks_queue, meets_flood].map(|is| if is { ALLOWANCE } else { 1.0 });

        let excess_wait = wait - self.budget() * extra_wait;
        let max_requests = (self.limits.queued_requests as f64 * room).ceil() as usize;
        let queued = departures + load.queued_requests - load.ahead.len();
        let excess_requests = if departures > 0 { queued.saturating_sub(max_requests) } else { 0 };
        // Its own tokens do not count, so that no prompt is too long to be admitted.
        let max_tokens = self.limits.queued_tokens as f64 * room.max(extra_wait);
        let excess_tokens = load.queued_tokens as f64 - max_tokens;

        let detail = if excess_wait > 0.0 {
            format!(
                "the predicted wait of {wait:.1} s exceeds {} {}",
                Setting::MaxQueueWait,
                self.budget()
            )
        } else if excess_requests > 0 {
            format!(
                "the queue is full ({} {})",
                Setting::MaxQueuedRequests,
                self.limits.queued_requests
            )
        } else if excess_tokens > 0.0 {
            format!(
                "the queue is full ({} {})",
                Setting::MaxQueuedTokens,
                self.limits.queued_tokens
            )
        } else if self.seconds_per_row.get().is_none()
            && load.queued_tokens > UNTIMED_TOKENS
            && self.limits.queue_wait < Duration::MAX
        {
            "the worker has a long backlog and has yet to measure its speed".into()
        } else {
            let rows = f64::from(cost.prefill_tokens);
            let passing_rows = if load.lets_pass(cost) { rows } else { 0.0 };
            self.passing_share.add(
                passing_rows,
                rows,
                4.0 * self.budget_rows().max(self.step_rows),
            );
            return Ok(());
        };
        let until_short_enough = wait * excess_requests as f64 / departures.max(1) as f64;
        let mut retry =
            excess_wait.max(until_short_enough).max(self.prefill_seconds(excess_tokens));
        retry = retry.max(MIN_RETRY.as_secs_f64());
        if !outranks_queue && !meets_flood {
            let steps = f64::from(cost.output_tokens) / load.running.len().max(1) as f64;
            let service =
                self.prefill_seconds(cost.prefill_tokens.into()) + self.decode_seconds(steps);
            retry = self.book_retry(now.as_secs_f64() + retry, service) - now.as_secs_f64();
        }
        let retry_after = Some(Duration::from_secs_f64(retry));
        Err(Ending { retry_after, ..Ending::new(Cause::Overloaded, detail) })
    }

    /// A time from `earliest` on that no other refused client has been given, so that they return at
    /// the rate at which they can be served. When all times are taken, they are given out again.
    fn book_retry(&mut self, earliest: f64, service_seconds: f64) -> f64 {
        let is_near = (earliest..earliest + self.spread()).contains(&self.retries_booked_until);
        let at = if is_near { self.retries_booked_until } else { earliest };
        self.retries_booked_until = at + service_seconds;
        at
    }

    fn spread(&self) -> f64 {
        (2.0 * self.budget()).min(MAX_SPREAD_SECONDS)
    }

    /// Whether [`Self::shedding`] could find anything, which is quicker to learn.
    pub fn may_shed(&self, queued_tokens: u64) -> bool {
        queued_tokens as f64 * self.stretch() > self.budget_rows()
    }

    /// The prompts of priority 0 that [`Self::try_admit`] is sure to refuse for their wait.
    pub fn shedding(&self, load: &LoadSnapshot) -> Option<Shedding> {
        let excess = self.seconds_left(load, load.rows_in_line(0) * self.stretch()) - self.budget();
        let in_lane = self.budget_rows() / f64::from(NARROW_LANE - 1);
        (excess > 0.0).then(|| Shedding {
            above_tokens: (load.longest_ahead(0) / PASSING_RATIO).min(in_lane as u32),
            only_client: load.flooder(0).filter(|_| excess <= self.budget() * (ALLOWANCE - 1.0)),
            retry_after: Duration::from_secs_f64(excess).max(MIN_RETRY),
            spread: Duration::from_secs_f64(self.spread()),
        })
    }
}

//! Whether to admit a request: the bounds on the queue, and the wait predicted from measured steps.

use std::time::Duration;

use crate::request::{Cause, Ending};

/// A retry sooner than this cannot be expressed in a `Retry-After` header.
const MIN_RETRY: Duration = Duration::from_secs(1);
/// Until a prefill step has been timed, no wait can be predicted, and this backlog stands in for
/// the wait budget. It spares a worker that restarts into a burst.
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

/// What one admitted or arriving request still needs.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub prefill_tokens: u32,
    pub output_tokens: u32,
    /// Device pages that it has yet to take.
    pub pages: u32,
}

/// The worker as an arriving request finds it.
pub struct Outlook {
    pub running: Vec<Demand>,
    /// The waiting requests that would go before it.
    pub ahead: Vec<Demand>,
    /// All waiting requests.
    pub queued_requests: usize,
    pub queued_tokens: u64,
    pub free_slots: usize,
    pub pool_pages: u32,
    pub available_pages: u32,
}

impl Outlook {
    fn others(&self) -> impl Iterator<Item = &Demand> {
        self.running.iter().chain(&self.ahead)
    }

    /// How many requests must end before `own` has a slot and its memory.
    fn departures_needed(&self, own: &Demand) -> usize {
        let others = self.running.len() + self.ahead.len();
        let for_slot = (self.ahead.len() + 1).saturating_sub(self.free_slots);
        let promised: u64 = self.others().map(|other| u64::from(other.pages)).sum();
        let missing = (promised + u64::from(own.pages)).saturating_sub(self.available_pages.into());
        let held = promised + u64::from(self.pool_pages - self.available_pages);
        let for_memory = (missing * others as u64).div_ceil(held.max(1)) as usize;
        for_slot.max(for_memory).min(others)
    }
}

/// A ratio of two sums in which old terms fade.
#[derive(Clone, Copy, Default)]
pub struct FadingRatio {
    numerator: f64,
    denominator: f64,
}

impl FadingRatio {
    /// Earlier terms fade by a factor of e for each `memory` that the denominator gains.
    pub fn add(&mut self, numerator: f64, denominator: f64, memory: f64) {
        let kept = (-denominator / memory).exp();
        self.numerator = self.numerator * kept + numerator;
        self.denominator = self.denominator * kept + denominator;
    }

    pub fn get(&self) -> Option<f64> {
        (self.denominator > 0.0).then(|| self.numerator / self.denominator)
    }
}

pub struct Admission {
    limits: Limits,
    step_rows: f64,
    /// The time of a step that only decodes.
    seconds_per_step: FadingRatio,
    /// What each prefill row adds to that.
    seconds_per_row: FadingRatio,
    output_tokens: FadingRatio,
}

impl Admission {
    pub fn new(limits: Limits, step_rows: u32) -> Self {
        Self {
            limits,
            step_rows: step_rows.into(),
            seconds_per_step: FadingRatio::default(),
            seconds_per_row: FadingRatio::default(),
            output_tokens: FadingRatio::default(),
        }
    }

    pub fn observe_step(&mut self, prefill_rows: u32, took: Duration) {
        if prefill_rows == 0 {
            self.seconds_per_step.add(took.as_secs_f64(), 1.0, 32.0);
        } else {
            let added = (took.as_secs_f64() - self.seconds_per_step.get().unwrap_or(0.0)).max(0.0);
            self.seconds_per_row.add(added, prefill_rows.into(), 16.0 * self.step_rows);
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

    /// The seconds that a request spends on others' work before its first token, if `departures`
    /// of them must end before it starts.
    fn wait_seconds(&self, outlook: &Outlook, own: &Demand, departures: usize) -> f64 {
        let others = (outlook.running.len() + outlook.ahead.len()).max(1) as f64;
        let leaving = departures as f64 / others;
        let (mut prefill, mut output) = (0.0, 0.0);
        for other in outlook.others() {
            // Short prompts go first, so one that stays costs no more than the arrival's own size.
            let shared = other.prefill_tokens.min(own.prefill_tokens);
            prefill +=
                leaving * f64::from(other.prefill_tokens) + (1.0 - leaving) * f64::from(shared);
            output += leaving * f64::from(other.output_tokens);
        }
        // Those that start before it decode side by side.
        let batch = (others - departures as f64 + 1.0).max(outlook.running.len() as f64);
        let decode = output / batch * self.seconds_per_step.get().unwrap_or(0.0);
        // What fits into one step with it is no wait.
        self.prefill_seconds((prefill - self.step_rows).max(0.0)) + decode
    }

    pub fn predict(&self, outlook: &Outlook, own: &Demand) -> Duration {
        let seconds = self.wait_seconds(outlook, own, outlook.departures_needed(own));
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    /// Refuses a request that would exceed a limit, and says when it would not.
    pub fn judge(&self, outlook: &Outlook, own: &Demand) -> Result<(), Ending> {
        let departures = outlook.departures_needed(own);
        let wait = self.wait_seconds(outlook, own, departures);
        let budget = self.limits.queue_wait.as_secs_f64();
        // A request that outranks most of the queue may overfill it a little, or one client's
        // flood would shut the door on everyone else.
        let allowance = if outlook.ahead.len() * 2 < outlook.queued_requests { 1.25 } else { 1.0 };
        let max_requests = (self.limits.queued_requests as f64 * allowance).ceil() as usize;
        let queued = departures + outlook.queued_requests - outlook.ahead.len();
        let excess_requests = if departures > 0 { queued.saturating_sub(max_requests) } else { 0 };
        // Its own tokens do not count, so that no prompt is too long to be admitted.
        let excess_tokens =
            outlook.queued_tokens as f64 - self.limits.queued_tokens as f64 * allowance;

        let detail = if wait > budget {
            format!("the predicted wait of {wait:.1} s exceeds --max-queue-wait {budget}")
        } else if excess_requests > 0 {
            format!("the queue is full (--max-queued-requests {})", self.limits.queued_requests)
        } else if excess_tokens > 0.0 {
            format!("the queue is full (--max-queued-tokens {})", self.limits.queued_tokens)
        } else if self.seconds_per_row.get().is_none()
            && outlook.queued_tokens > UNTIMED_TOKENS
            && self.limits.queue_wait < Duration::MAX
        {
            "the worker has a long backlog and has yet to measure its speed".into()
        } else {
            return Ok(());
        };
        let until_short_enough = wait * excess_requests as f64 / departures.max(1) as f64;
        let retry =
            (wait - budget).max(until_short_enough).max(self.prefill_seconds(excess_tokens));
        let retry_after = Duration::from_secs_f64(retry.max(0.0)).max(MIN_RETRY);
        Err(Ending { retry_after: Some(retry_after), ..Ending::new(Cause::Overloaded, detail) })
    }
}

//! Whether to admit a request: the bounds on the queue, and the wait predicted from measured steps.

use std::time::Duration;

use super::lanes::{self, NARROW_LANE, PASSING_RATIO, WIDE_LANE};
use crate::request::{Cause, Ending, Shedding};

/// A retry sooner than this cannot be expressed in a `Retry-After` header.
const MIN_RETRY: Duration = Duration::from_secs(1);
/// Retries are spread over no longer than this. Some SDKs ignore a `Retry-After` of a minute.
const MAX_SPREAD_SECONDS: f64 = 30.0;
/// By this factor a request may exceed a bound that another client's flood has filled.
const ALLOWANCE: f64 = 1.25;
/// No prompt has its token before its step ends. This is the share of the wait budget that later
/// prompts may add to a step, and the rows that they may add in any case, to keep steps efficient.
const SHARED_STEP: f64 = 1.0 / 16.0;
const MIN_SHARED_ROWS: u32 = 256;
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
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestCost {
    /// Those that no step has been given yet.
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
    fn others(&self) -> impl Iterator<Item = &RequestCost> + Clone {
        self.running.iter().chain(&self.ahead)
    }

    /// The prompts that stand before a new one of `priority`.
    fn line(&self, priority: i32) -> impl Iterator<Item = &RequestCost> + Clone {
        self.others().filter(move |other| other.priority >= priority && other.prefill_tokens > 0)
    }

    fn longest_ahead(&self, priority: i32) -> u32 {
        self.line(priority).map(|other| other.prefill_tokens).max().unwrap_or(0)
    }

    fn rows_in_line(&self, priority: i32) -> f64 {
        rows_of(self.line(priority)) + f64::from(self.rows_in_flight)
    }

    fn lets_pass(&self, own: &RequestCost) -> bool {
        lanes::passes(own.prefill_tokens, self.longest_ahead(own.priority))
    }

    /// The others' rows that are computed before the last of `own`'s, once it has started. Later
    /// arrivals make the line `stretch` times as long.
    fn rows_before(&self, own: &RequestCost, stretch: f64) -> f64 {
        let in_line = self.rows_in_line(own.priority) * stretch;
        if !self.lets_pass(own) {
            return in_line;
        }
        // The lane may be at its narrowest from now on.
        let shorter = self.line(own.priority).filter(|o| o.prefill_tokens <= own.prefill_tokens);
        let own_rows = f64::from(own.prefill_tokens);
        let in_lane = (rows_of(shorter) + own_rows) * f64::from(NARROW_LANE) - own_rows;
        in_line.min(in_lane + f64::from(self.rows_in_flight))
    }

    /// The client that has sent most of the prompts in the line, if one has sent several.
    fn flooder(&self, priority: i32) -> Option<u64> {
        let mut clients: Vec<_> = self.line(priority).map(|other| other.client).collect();
        // A majority includes the median.
        clients.sort_unstable();
        let candidate = *clients.get(clients.len() / 2)?;
        let sent = clients.iter().filter(|&&client| client == candidate).count();
        (sent > 1 && 2 * sent > clients.len()).then_some(candidate)
    }

    /// How many requests must end before `own` has a slot and its memory.
    fn departures_needed(&self, own: &RequestCost) -> usize {
        let others = self.running.len() + self.ahead.len();
        let for_slot = (self.ahead.len() + 1).saturating_sub(self.free_slots);
        let promised: u64 = self.others().map(|other| u64::from(other.pages)).sum();
        let missing = (promised + u64::from(own.pages)).saturating_sub(self.available_pages.into());
        let held = promised + u64::from(self.pool_pages - self.available_pages);
        let for_memory = (missing * others as u64).div_ceil(held.max(1)) as usize;
        for_slot.max(for_memory).min(others)
    }
}

fn rows_of<'a>(demands: impl Iterator<Item = &'a RequestCost>) -> f64 {
    demands.map(|demand| f64::from(demand.prefill_tokens)).sum()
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

    /// The seconds that a request spends on others' work before its first token, if `departures`
    /// of them must end before it starts.
    fn wait_seconds(&self, outlook: &LoadSnapshot, own: &RequestCost, departures: usize) -> f64 {
        let others = (outlook.running.len() + outlook.ahead.len()).max(1) as f64;
        let leaving = departures as f64 / others;
        let rows = leaving * outlook.rows_in_line(i32::MIN)
            + (1.0 - leaving) * outlook.rows_before(own, self.stretch());
        let output: f64 = outlook.others().map(|other| f64::from(other.output_tokens)).sum();
        // Those that start before it decode side by side.
        let batch = (others - departures as f64 + 1.0).max(outlook.running.len() as f64);
        self.seconds_left(outlook, rows) + self.decode_seconds(leaving * output / batch)
    }

    /// The time for `rows`, which begin with those of the step that is running.
    fn seconds_left(&self, outlook: &LoadSnapshot, rows: f64) -> f64 {
        let (step_rows, elapsed) = outlook.running_step.unwrap_or_default();
        let done = elapsed.as_secs_f64().min(self.prefill_seconds(step_rows.into()));
        (self.prefill_seconds(rows) - done).max(0.0)
    }

    fn decode_seconds(&self, steps: f64) -> f64 {
        steps * self.seconds_per_step.get().unwrap_or(0.0)
    }

    pub fn predict(&self, outlook: &LoadSnapshot, own: &RequestCost) -> Duration {
        let seconds = self.wait_seconds(outlook, own, outlook.departures_needed(own));
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    /// Refuses a request that would exceed a limit, and says when it would not.
    pub fn judge(
        &mut self,
        now: Duration,
        outlook: &LoadSnapshot,
        own: &RequestCost,
    ) -> Result<(), Ending> {
        let departures = outlook.departures_needed(own);
        let wait = self.wait_seconds(outlook, own, departures);
        // Without an allowance, one client's flood would shut the door on everyone else.
        let outranks_queue = outlook.ahead.len() * 2 < outlook.queued_requests;
        let meets_flood = outlook.flooder(own.priority).is_some_and(|client| client != own.client);
        let [room, timeout] =
            [outranks_queue, meets_flood].map(|is| if is { ALLOWANCE } else { 1.0 });

        let excess_wait = wait - self.budget() * timeout;
        let max_requests = (self.limits.queued_requests as f64 * room).ceil() as usize;
        let queued = departures + outlook.queued_requests - outlook.ahead.len();
        let excess_requests = if departures > 0 { queued.saturating_sub(max_requests) } else { 0 };
        // Its own tokens do not count, so that no prompt is too long to be admitted.
        let max_tokens = self.limits.queued_tokens as f64 * room.max(timeout);
        let excess_tokens = outlook.queued_tokens as f64 - max_tokens;

        let detail = if excess_wait > 0.0 {
            format!("the predicted wait of {wait:.1} s exceeds --max-queue-wait {}", self.budget())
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
            let rows = f64::from(own.prefill_tokens);
            let passing_rows = if outlook.lets_pass(own) { rows } else { 0.0 };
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
            let steps = f64::from(own.output_tokens) / outlook.running.len().max(1) as f64;
            let service =
                self.prefill_seconds(own.prefill_tokens.into()) + self.decode_seconds(steps);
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

    /// The prompts of priority 0 that [`Self::judge`] is sure to refuse for their wait.
    pub fn shedding(&self, outlook: &LoadSnapshot) -> Option<Shedding> {
        let excess =
            self.seconds_left(outlook, outlook.rows_in_line(0) * self.stretch()) - self.budget();
        let in_lane = self.budget_rows() / f64::from(NARROW_LANE - 1);
        (excess > 0.0).then(|| Shedding {
            above_tokens: (outlook.longest_ahead(0) / PASSING_RATIO).min(in_lane as u32),
            only_client: outlook.flooder(0).filter(|_| excess <= self.budget() * (ALLOWANCE - 1.0)),
            retry_after: Duration::from_secs_f64(excess).max(MIN_RETRY),
            spread: Duration::from_secs_f64(self.spread()),
        })
    }
}

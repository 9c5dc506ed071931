//! `weir bench burst`: a burst against a prefill worker and a decode worker of four GPUs each, in
//! virtual time. The schedulers, caches and KV transfer are real; every duration is modelled.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
    time::Duration,
};

use clap::{Args, value_parser};

use super::{POOL_TOKENS, finish, flash_layout, sequence};
use crate::{
    executor::{Done, Input, Layout, Ticket, Work},
    request::{Cause, Ending, Event},
    scheduler::{
        Action, Config, Limits, RequestId, Scheduler,
        kv_transfer::protocol::{Message, PeerId},
        prefix_cache::Bytes,
    },
};

// The best published figures for Flash on four RTX PRO 6000: 16.9K tokens/s in prefill, and in
// decode 183 for one stream and 4,167 for 64.
const PREFILL_TOKENS_PER_SECOND: f64 = 16_900.0;
const STEP_SECONDS: f64 = 0.0053;
const DECODE_ROW_SECONDS: f64 = 0.000_157;
// Assumed.
const COPY_BYTES_PER_SECOND: f64 = 20e9;
const LINK_BYTES_PER_SECOND: f64 = 1e9;
const LINK_DELAY: Duration = Duration::from_micros(200);

const MEDIAN_PROMPT: usize = 142_000;
const LONGEST_PROMPT: usize = (512 << 10) - REPLY_TOKENS as usize;
const REPLY_TOKENS: u32 = 300;
const DECODE: usize = 0;
const PREFILL: usize = 1;
const LINK: PeerId = PeerId(0);

#[derive(Args)]
pub struct BurstFlags {
    /// Clients, each of which sends one uncached prompt after another
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=4096))]
    clients: u32,

    /// How long the burst lasts, in virtual time
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,

    /// A client that has had no token for this long gives up and tries again
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
}

pub fn run(flags: &BurstFlags) -> anyhow::Result<()> {
    let mut out = std::io::stdout();
    writeln!(
        out,
        "Modelled, not measured. The hand-off adds {:.1}% to the first token of one cold prompt of {MEDIAN_PROMPT} tokens.\n",
        100.0 * kv_transfer_cost()
    )?;
    writeln!(
        out,
        "admission  completed  of saturation  refused  timed out  longest prompt  longest first token  longest wait  idle after"
    )?;
    for (name, limits) in [("on", Limits::USUAL), ("off", Limits::NONE)] {
        let tally = burst(flags, limits);
        let Tally { completed, refused, timed_out, longest_prompt, .. } = tally;
        let (share, first, wait, idle) = (
            100.0 * tally.saturation(flags),
            tally.longest_first_token.as_secs_f64(),
            tally.longest_wait_seconds,
            tally.idle_after.as_secs_f64(),
        );
        writeln!(
            out,
            "{name:9}  {completed:9}  {share:12.1}%  {refused:7}  {timed_out:9}  {longest_prompt:14}  {first:17.1} s  {wait:10.1} s  {idle:8.2} s"
        )?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    completed: u32,
    completed_tokens: u64,
    longest_prompt: usize,
    refused: u32,
    timed_out: u32,
    longest_first_token: Duration,
    /// For a first token, without the request's own prefill.
    longest_wait_seconds: f64,
    idle_after: Duration,
}

impl Tally {
    /// Completed prompts' tokens, as a share of what the prefill worker can compute.
    fn saturation(&self, flags: &BurstFlags) -> f64 {
        self.completed_tokens as f64 / (PREFILL_TOKENS_PER_SECOND * f64::from(flags.seconds))
    }
}

#[derive(Clone, Copy)]
struct Prompt {
    topic: u32,
    length: usize,
}

enum Happening {
    Finished(usize, Ticket, Done),
    Heard(usize, Message, Bytes),
    Sent(Prompt),
    TimedOut(RequestId),
}

/// A worker, and the times at which its compute queue, its copy queue and its link are next free.
struct Worker {
    scheduler: Scheduler,
    free_at: [Duration; 3],
}

struct World {
    layout: Layout,
    workers: [Worker; 2],
    now: Duration,
    agenda: BTreeMap<(Duration, u64), Happening>,
    happenings: u64,
    /// Each open request's prompt and, until its first token, when it was sent.
    open: HashMap<RequestId, (Prompt, Option<Duration>)>,
    prefill: Option<PeerId>,
    /// `None` makes clients patient and content with one answer.
    timeout: Option<Duration>,
    random: fastrand::Rng,
    tally: Tally,
}

impl World {
    fn new(limits: Limits, prefill: Option<PeerId>, timeout: Option<Duration>) -> Self {
        let layout = flash_layout(POOL_TOKENS);
        let workers = [(); 2].map(|()| {
            let mut scheduler =
                Scheduler::new(layout.clone(), &Config { limits, ..Config::default() });
            scheduler.handle_peer_connected(LINK, "the other worker".into());
            Worker { scheduler, free_at: [Duration::ZERO; 3] }
        });
        Self {
            layout,
            workers,
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            happenings: 0,
            open: HashMap::new(),
            prefill,
            timeout,
            random: fastrand::Rng::with_seed(0),
            tally: Tally::default(),
        }
    }

    fn expect(&mut self, at: Duration, happening: Happening) {
        self.happenings += 1;
        self.agenda.insert((at, self.happenings), happening);
    }

    /// Lengths are roughly log-normal, and one in a hundred is the longest.
    fn new_prompt(&mut self) -> Happening {
        let normal = (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0;
        let length = (MEDIAN_PROMPT as f64 * (0.56 * normal).exp()) as usize;
        Happening::Sent(Prompt {
            topic: self.random.u32(..u32::MAX),
            length: length.min(LONGEST_PROMPT),
        })
    }

    /// Runs until `end`, or until nothing is left to happen.
    fn run_until(&mut self, end: Duration) {
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), happening) = next.remove_entry();
            self.now = at;
            match happening {
                Happening::Finished(worker, ticket, done) => {
                    self.workers[worker].scheduler.handle_work_done(at, ticket, done)
                }
                Happening::Heard(worker, message, bytes) => {
                    self.workers[worker].scheduler.handle_peer_message(
                        at,
                        LINK,
                        message,
                        Bytes::unwrap_or_clone(bytes),
                    );
                }
                Happening::Sent(prompt) => self.send(prompt),
                Happening::TimedOut(id) if matches!(self.open.get(&id), Some((_, Some(_)))) => {
                    self.workers[DECODE].scheduler.cancel(id, Ending::new(Cause::ClientGone, ""));
                }
                Happening::TimedOut(_) => {}
            }
            self.react();
        }
    }

    fn send(&mut self, prompt: Prompt) {
        // As the router does, before it would tokenise the prompt.
        let shedding = self.workers[PREFILL].scheduler.status().shedding;
        if let Some(shedding) = shedding.filter(|shedding| shedding.covers(0, prompt.length)) {
            let refusal = shedding.refusal(self.random.f64());
            return self.ended(prompt, &refusal);
        }
        let sequence = sequence(&self.layout, prompt.topic, prompt.length, REPLY_TOKENS);
        match self.workers[DECODE].scheduler.try_admit(self.now, sequence, self.prefill) {
            Ok(id) => {
                self.open.insert(id, (prompt, Some(self.now)));
                if let Some(timeout) = self.timeout {
                    self.expect(self.now + timeout, Happening::TimedOut(id));
                }
            }
            Err(refusal) => self.ended(prompt, &refusal),
        }
    }

    fn ended(&mut self, prompt: Prompt, ending: &Ending) {
        let mut next = Happening::Sent(prompt);
        match ending.cause {
            Cause::Overloaded => self.tally.refused += 1,
            Cause::ClientGone => self.tally.timed_out += 1,
            Cause::Length => {
                self.tally.completed += 1;
                self.tally.completed_tokens += prompt.length as u64;
                self.tally.longest_prompt = self.tally.longest_prompt.max(prompt.length);
                next = self.new_prompt();
            }
            _ => return,
        }
        if self.timeout.is_some() {
            self.expect(self.now + ending.retry_after.unwrap_or_default(), next);
        }
    }

    fn react(&mut self) {
        for worker in [DECODE, PREFILL] {
            self.workers[worker].scheduler.advance(self.now);
            while let Some(action) = self.workers[worker].scheduler.poll_action() {
                self.carry_out(worker, action);
            }
        }
    }

    fn carry_out(&mut self, worker: usize, action: Action) {
        let [compute, copy, link] = &mut self.workers[worker].free_at;
        let now = self.now;
        let occupy = |free_at: &mut Duration, from: Duration, seconds: f64| {
            *free_at = from.max(now).max(*free_at) + Duration::from_secs_f64(seconds);
            *free_at
        };
        match action {
            Action::Submit(ticket, work) => {
                let seconds = seconds_for(&work, &self.layout);
                let at = match work {
                    Work::Export(_) | Work::Import(_) => occupy(copy, *compute, seconds),
                    _ => occupy(compute, now, seconds),
                };
                let done = finish(&work, |part| self.layout.bytes_of(part));
                self.expect(at, Happening::Finished(worker, ticket, done));
            }
            Action::SendToPeer(_, message, bytes) => {
                let at = occupy(link, now, bytes.len() as f64 / LINK_BYTES_PER_SECOND) + LINK_DELAY;
                self.expect(at, Happening::Heard(1 - worker, message, bytes));
            }
            Action::Send(id, Event::Token(_)) => {
                let Some((prompt, sent_at)) = self.open.get_mut(&id) else { return };
                let waited = sent_at.take().map_or(Duration::ZERO, |sent_at| now - sent_at);
                let wait = waited.as_secs_f64() - prompt.length as f64 / PREFILL_TOKENS_PER_SECOND;
                self.tally.longest_first_token = self.tally.longest_first_token.max(waited);
                self.tally.longest_wait_seconds = self.tally.longest_wait_seconds.max(wait);
            }
            Action::End(id, ending, _) if worker == DECODE => {
                let (prompt, _) = self.open.remove(&id).expect("one ending for a request");
                self.ended(prompt, &ending);
            }
            _ => {}
        }
    }
}

fn seconds_for(work: &Work, layout: &Layout) -> f64 {
    let bytes = match work {
        Work::Step(step) => {
            let rows = step.sequences.iter().map(|sequence| match &sequence.input {
                Input::Known { tokens, .. } => tokens.len() as f64 / PREFILL_TOKENS_PER_SECOND,
                Input::Continue { .. } => DECODE_ROW_SECONDS,
            });
            return STEP_SECONDS + rows.sum::<f64>();
        }
        Work::Export(parts) => parts.iter().map(|&part| layout.bytes_of(part)).sum(),
        Work::Import(parts) => parts.iter().map(|(part, _)| layout.bytes_of(*part)).sum(),
        Work::Snapshot { .. } | Work::Restore { .. } => 0,
    };
    bytes as f64 / COPY_BYTES_PER_SECOND
}

/// The share by which the KV transfer lengthens an idle deployment's time to first token.
fn kv_transfer_cost() -> f64 {
    let [split, alone] = [Some(LINK), None].map(|prefill| {
        let mut world = World::new(Limits::USUAL, prefill, None);
        world.expect(Duration::ZERO, Happening::Sent(Prompt { topic: 0, length: MEDIAN_PROMPT }));
        world.run_until(Duration::MAX);
        world.tally.longest_first_token.as_secs_f64()
    });
    split / alone - 1.0
}

/// Every client arrives at once at workers that have just started, and leaves at once at the end.
fn burst(flags: &BurstFlags, limits: Limits) -> Tally {
    let timeout = Duration::from_secs(flags.client_timeout.into());
    let mut world = World::new(limits, Some(LINK), Some(timeout));
    for _ in 0..flags.clients {
        let prompt = world.new_prompt();
        world.expect(Duration::ZERO, prompt);
    }
    let end = Duration::from_secs(flags.seconds.into());
    world.run_until(end);
    world.agenda.retain(|_, next| matches!(next, Happening::Finished(..) | Happening::Heard(..)));
    world.now = end;
    world.workers[DECODE].scheduler.cancel_all(&Ending::new(Cause::Aborted, ""));
    world.react();
    world.run_until(Duration::MAX);
    assert!(
        world.workers.iter().all(|worker| worker.scheduler.is_idle()),
        "a request is left over"
    );
    Tally { idle_after: world.now - end, ..world.tally }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "full run"]
    fn a_full_size_burst_keeps_the_saturated_rate_and_fails_no_admitted_request() {
        let flags = BurstFlags { clients: 256, seconds: 1800, client_timeout: 120 };
        let tally = burst(&flags, Limits::USUAL);
        assert!(tally.saturation(&flags) >= 0.95 && tally.timed_out == 0, "{tally:?}");
        assert!(tally.idle_after < Duration::from_secs(2), "{tally:?}");
        assert!(
            tally.longest_wait_seconds < 2.0 * Limits::USUAL.queue_wait.as_secs_f64(),
            "{tally:?}"
        );
        assert!(kv_transfer_cost() < 0.05);
    }
}

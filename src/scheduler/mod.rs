//! One worker's decisions: whom to admit, what each step computes, and what stays cached where.
//!
//! Nothing here does I/O, reads a clock, takes a lock or knows a device, so the server and the
//! simulator differ only in their drivers.
//!
//! The scheduler does continuous batching. It decides in tokens: a sequence has known tokens and computed
//! ones, and each step narrows the gap for as many sequences as its rows allow.
//!
//! Tell it what happened ([`Scheduler::try_admit`], [`Scheduler::cancel`], [`Scheduler::handle_work_done`],
//! [`Scheduler::handle_disk_done`], [`Scheduler::handle_peer_message`]), call [`Scheduler::advance`], and carry out
//! every action that [`Scheduler::poll_action`] gives, in order.
//!
//! ```text
//! queue ──▶ Loading ──▶ (Receiving) ──▶ Computing ──▶ Ended ──▶ released
//!   ▲          │             │              │
//!   └─ released ◀── Preempting ◀┴──────────────┘
//! ```
//!
//! A sequence is released only when no submitted work names it, however early it ended.

mod admission;
mod commit;
mod drafts;
mod gauges;
pub mod kv_transfer;
mod lanes;
mod logits_processor;
mod plan;
pub mod prefix_cache;
mod prompts;
mod queue;
mod requests;
mod running;
mod sequence;
mod start;
#[cfg(test)]
mod tests;
mod validate;

use std::{collections::VecDeque, time::Duration};

#[cfg(test)]
pub use self::logits_processor::LogitsProcessor;
pub use self::{
    admission::Limits,
    gauges::{Gauges, Totals},
    kv_transfer::{KvTransfer, KvTransferConfig},
    sequence::{Record, Sequence},
};
use self::{
    admission::{Admission, FadingRatio},
    kv_transfer::{
        Peers, Transfer,
        protocol::{Message, PeerId},
    },
    prefix_cache::{Bytes, Cache, CacheConfig, DiskDone, DiskOp, Purpose},
    queue::Queue,
    running::{Running, Slots},
};
use crate::{
    executor::{Done, Layout, LogitsUpdate, SlotId, SnapshotId, Ticket, Work},
    request::{DraftCounts, Ending, Event},
};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub limits: Limits,
    pub cache: CacheConfig,
    pub kv_transfer: KvTransferConfig,
    /// A long prompt is given a snapshot this often, which bounds what an edit, a cancellation or
    /// the eviction of its end costs.
    pub snapshot_interval_tokens: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            limits: Limits::NONE,
            cache: CacheConfig::default(),
            kv_transfer: KvTransferConfig::default(),
            snapshot_interval_tokens: 16_384,
        }
    }
}

/// The scheduler's name for an admitted request. Later arrivals have greater ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

#[derive(Debug)]
pub enum Action {
    Submit(Ticket, Work),
    ProcessLogits(Vec<LogitsUpdate>),
    Disk(DiskOp),
    SendToPeer(PeerId, Message, Bytes),
    /// Close the link, after what has been sent.
    Disconnect(PeerId),
    /// An ending before this is a refusal.
    Admitted(RequestId),
    /// Never [`Event::End`].
    Send(RequestId, Event),
    /// The last word on a request; every admitted one gets exactly one.
    End(RequestId, Ending, Box<Record>),
}

/// Work in the executor's ordered queue.
enum InFlight {
    Step(PlannedStep),
    Snapshot { slot: SlotId, tokens: u32, id: SnapshotId, purpose: Purpose },
    Restore(SlotId),
}

struct PlannedStep {
    parts: Vec<StepPart>,
    prefill_rows: u32,
    submitted_at: Duration,
}

/// One sequence's part in a step.
struct StepPart {
    slot: SlotId,
    /// The position after its last row, if every draft in flight is accepted.
    end: u32,
    scores: u32,
    samples: bool,
    /// How many of its rows are drafts.
    drafts: u32,
}

pub struct Scheduler {
    layout: Layout,
    snapshot_interval_tokens: u32,
    kv_transfer: KvTransferConfig,
    now: Duration,
    cache: Cache,
    admission: Admission,
    queue: Queue,
    slots: Slots,
    actions: VecDeque<Action>,
    in_flight: VecDeque<(Ticket, InFlight)>,
    steps_in_flight: usize,
    peers: Peers,
    /// Copies for jobs, oldest first.
    transfers: VecDeque<(Ticket, Transfer)>,
    is_draining: bool,
    /// While the last step waits to be steered, the ordered work that must follow the steering.
    held_back: Option<Vec<Action>>,
    /// Whether anything has happened that could let a waiting request start.
    should_review_queue: bool,
    /// Whether a running sequence found every page taken.
    out_of_pages: bool,
    next_request: u64,
    next_ticket: u64,
    last_step_at: Duration,
    tokens_per_second: FadingRatio,
    hit_rate: FadingRatio,
    totals: Totals,
    drafts: DraftCounts,
}

impl Scheduler {
    pub fn new(layout: Layout, config: &Config) -> Self {
        Self {
            snapshot_interval_tokens: config
                .snapshot_interval_tokens
                .next_multiple_of(layout.page_tokens),
            kv_transfer: config.kv_transfer,
            now: Duration::ZERO,
            cache: Cache::new(&layout, &config.cache),
            admission: Admission::new(config.limits, layout.step_rows),
            queue: Queue::default(),
            slots: Slots::new(layout.slots),
            actions: VecDeque::new(),
            in_flight: VecDeque::new(),
            steps_in_flight: 0,
            peers: Peers::default(),
            transfers: VecDeque::new(),
            is_draining: false,
            held_back: None,
            should_review_queue: false,
            out_of_pages: false,
            next_request: 0,
            next_ticket: 0,
            last_step_at: Duration::ZERO,
            tokens_per_second: FadingRatio::default(),
            hit_rate: FadingRatio::default(),
            totals: Totals::default(),
            drafts: DraftCounts::default(),
            layout,
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn cache_mut(&mut self) -> &mut Cache {
        &mut self.cache
    }

    pub fn handle_work_done(&mut self, now: Duration, ticket: Ticket, done: Done) {
        self.now = now;
        if let Some((_, work)) = self.in_flight.pop_front_if(|(oldest, _)| *oldest == ticket) {
            self.commit(work, done);
        } else if let Some((_, copy)) = self.transfers.pop_front_if(|(oldest, _)| *oldest == ticket)
        {
            self.commit_transfer(copy, done);
        } else {
            self.cache.copied(done);
        }
    }

    pub fn handle_disk_done(&mut self, done: DiskDone) {
        self.cache.handle_disk_done(done);
    }

    /// Makes every decision that can be made now. Call it after any news, and at
    /// [`Self::next_deadline`].
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        self.cache.tick(now);
        self.heartbeat();
        loop {
            self.out_of_pages = false;
            self.process_logits_if_due();
            self.start_waiting();
            self.load_prefixes();
            // An export waits for all work submitted earlier, so none is left until after a step.
            self.move_pieces();
            while self.plan_step() {
                self.process_logits_if_due();
                self.move_pieces();
            }
            if self.out_of_pages {
                self.preempt_one();
            }
            if !self.should_review_queue {
                break;
            }
        }
        self.start_copies();
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.cache.next_deadline().into_iter().chain(self.peers.next_heartbeat()).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn start_copies(&mut self) {
        // Each disk write may let the host evict an item, and so let an export start.
        loop {
            let before = self.actions.len();
            while let Some(op) = self.cache.poll_disk() {
                self.actions.push_back(Action::Disk(op));
            }
            while let Some(work) = self.cache.poll_copy() {
                let ticket = self.new_ticket();
                self.actions.push_back(Action::Submit(ticket, work));
            }
            self.actions.extend(self.cache.poll_disk().map(Action::Disk));
            if self.actions.len() == before {
                break;
            }
        }
    }

    fn new_ticket(&mut self) -> Ticket {
        self.next_ticket += 1;
        Ticket(self.next_ticket)
    }

    fn submit_ordered(&mut self, work: Work, in_flight: InFlight) {
        let ticket = self.new_ticket();
        self.in_flight.push_back((ticket, in_flight));
        match &mut self.held_back {
            Some(held_back) => held_back.push(Action::Submit(ticket, work)),
            None => self.actions.push_back(Action::Submit(ticket, work)),
        }
    }

    /// Checks that all memory has exactly one owner.
    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        let snapshots = self.in_flight.iter().filter_map(|(_, work)| match work {
            InFlight::Snapshot { id, .. } => Some(*id),
            _ => None,
        });
        let leases = self.slots.iter().map(|(_, running)| &running.lease);
        let arriving = self.transfers.iter().filter_map(|(_, copy)| copy.new_snapshot());
        self.cache.audit(&self.layout, leases, snapshots.chain(arriving));
        assert!(!self.is_idle() || !self.peers.have_jobs(), "a job has outlived its sequence");
    }

    #[cfg(test)]
    pub fn links_are_quiet(&self) -> bool {
        self.peers.are_quiet()
    }

    /// Device pages that a running sequence is expected still to take.
    fn pages_promised_to(&self, running: &Running) -> u32 {
        running.pages_to_come(self.admission.expected_output(), self.layout.page_tokens)
    }
}

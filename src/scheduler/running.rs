//! Sequences that hold a slot.
//!
//! ```text
//! 0 ········ hit ········ computed ········ planned ········ known
//!   cached       finished          in flight         to plan
//! ```
//! Once decoding begins, `planned` runs past the tokens that the host has seen. It counts every
//! draft in flight as accepted, and falls back as they turn out not to be.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    ops::{Index, IndexMut},
};

use super::{RequestId, drafts::Drafts};
use crate::{
    executor::SlotId,
    request::Cause,
    scheduler::{
        prefix_cache::{Fate, Lease, Purpose},
        queue::Leader,
        sequence::Sequence,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its cached prefix is on the way to the device.
    Loading,
    /// More of its state is on the way from another worker.
    Receiving,
    Computing,
    /// It goes back to the queue when its work in flight has finished.
    Preempting,
    /// Its ending has been sent. Only work in flight keeps it here.
    Ended(Fate),
}

pub struct Running {
    pub sequence: Sequence,
    pub lease: Lease,
    pub stage: Stage,
    /// Rows whose results have been accepted.
    pub computed: u32,
    /// Rows that have been submitted.
    pub planned: u32,
    /// The rows that are computed from known tokens. Those after them continue from a sample.
    pub prefill_end: u32,
    /// Page boundaries at which prefill stops for a snapshot, until that has been taken.
    pub cuts: BTreeMap<u32, Purpose>,
    /// How much of the page table the executor has been told.
    pub pages_sent: usize,
    /// Submitted work that names this slot.
    pub in_flight: u32,
    pub drafts: Drafts,
}

impl Running {
    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Loading | Stage::Receiving | Stage::Computing)
    }

    pub fn is_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    /// Prompt rows that it will still compute, those in flight included.
    pub fn prefill_left(&self) -> u32 {
        if self.is_active() && !self.sequence.is_prefilled_elsewhere() {
            self.prefill_end.saturating_sub(self.computed)
        } else {
            0
        }
    }

    /// Prompt rows that no step has been given yet.
    pub fn rows_to_plan(&self) -> u32 {
        self.prefill_end.saturating_sub(self.planned)
    }

    /// Why it ends once `rows` rows are computed, if it does. A job ends when its owner says so.
    pub fn cause_to_end_at(&self, rows: u32) -> Option<Cause> {
        self.sequence
            .stop_cause()
            .filter(|_| rows >= self.prefill_end && !self.sequence.record.is_remote_prefill)
    }

    /// The least goes first, and the greatest is preempted first.
    pub fn seniority(&self) -> (Reverse<i32>, RequestId) {
        (Reverse(self.sequence.priority), self.sequence.id)
    }

    pub fn pages_to_come(&self, expected_output: u32, page_tokens: u32) -> u32 {
        if !self.is_active() {
            return 0;
        }
        let likely = self.sequence.len() + self.sequence.likely_output(expected_output);
        let rows = likely.max(self.planned + 1);
        rows.div_ceil(page_tokens).saturating_sub(self.lease.secured_pages() as u32)
    }
}

pub struct Slots {
    running: Vec<Option<Running>>,
    /// In order of starting.
    taken: Vec<SlotId>,
    free: Vec<SlotId>,
}

impl Slots {
    pub fn new(count: u32) -> Self {
        let running = (0..count).map(|_| None).collect();
        Self { running, taken: Vec::new(), free: (0..count).rev().map(SlotId).collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty()
    }

    pub fn insert(&mut self, running: Running) {
        let slot = self.free.pop().expect("a free slot");
        self.taken.push(slot);
        self.running[slot.0 as usize] = Some(running);
    }

    pub fn remove(&mut self, slot: SlotId) -> Running {
        self.taken.retain(|&other| other != slot);
        self.free.push(slot);
        self.running[slot.0 as usize].take().expect("an occupied slot")
    }

    fn get(&self, slot: SlotId) -> Option<&Running> {
        self.running[slot.0 as usize].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (SlotId, &Running)> {
        self.taken.iter().map(|&slot| (slot, &self[slot]))
    }

    /// Whether a leader has yet to publish its pages, or its snapshot after them. One that is
    /// leaving publishes its last snapshot on release, which is at most two steps away.
    pub fn is_leading(&self, leader: &Leader) -> bool {
        let running = self.get(leader.slot).filter(|running| running.sequence.id == leader.id);
        running.is_some_and(|running| {
            (running.computed + 1..=running.prefill_end).contains(&leader.tokens)
                || running.cuts.contains_key(&leader.tokens)
                || !running.is_active()
        })
    }

    pub fn select(&self, wanted: impl Fn(&Running) -> bool) -> Vec<SlotId> {
        self.iter().filter(|(_, running)| wanted(running)).map(|(slot, _)| slot).collect()
    }
}

impl Index<SlotId> for Slots {
    type Output = Running;

    fn index(&self, slot: SlotId) -> &Running {
        self.get(slot).expect("an occupied slot")
    }
}

impl IndexMut<SlotId> for Slots {
    fn index_mut(&mut self, slot: SlotId) -> &mut Running {
        self.running[slot.0 as usize].as_mut().expect("an occupied slot")
    }
}

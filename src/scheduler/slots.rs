//! The executor's slots, and the running sequence in each.

use std::ops::{Index, IndexMut};

use super::{
    prefix_cache::{Hit, PrefixCache, common_pages},
    queue::Leader,
    running::Running,
    sequence::Sequence,
    shares::Shares,
};
use crate::executor::SlotId;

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
                || running.snapshot_boundaries.contains_key(&leader.tokens)
                || !running.is_active()
        })
    }

    /// Returns the page at which `sequence` forks from all that is cached or being computed, and
    /// the running sequence that is worth waiting for because it will make `hit` longer.
    pub fn find_leader(
        &self,
        sequence: &Sequence,
        hit: &Hit,
        cache: &PrefixCache,
    ) -> (usize, Option<Leader>) {
        let (mut fork_pages, mut best) = (hit.matched_pages, None);
        let will_publish = |other: &Running| {
            other.prefill_left() > 0 || !other.snapshot_boundaries.is_empty() || !other.is_active()
        };
        for (slot, other) in self.iter().filter(|(_, other)| will_publish(other)) {
            let pages = common_pages(sequence.reusable_keys(), other.sequence.keys());
            let tokens = pages as u32 * sequence.page_tokens;
            let leader = Leader { tokens, id: other.sequence.id, slot };
            let can_stop_there =
                other.planned < tokens || other.snapshot_boundaries.contains_key(&tokens);
            let helps = !other.is_active() || !cache.needs_snapshots() || can_stop_there;
            fork_pages = fork_pages.max(pages);
            if pages > hit.pages() && helps && self.is_leading(&leader) {
                best = best.max(Some(leader));
            }
        }
        (fork_pages, best.filter(|_| cache.is_enabled()))
    }

    /// How many slots each client holds, leaving out sequences that are about to give theirs up.
    pub fn shares(&self) -> Shares {
        let active = self.iter().filter(|(_, running)| running.is_active());
        Shares::of(active.map(|(_, running)| running.sequence.client))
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

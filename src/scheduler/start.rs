//! From the queue to a slot: finding a prefix, making sure of memory, and loading the prefix.

use std::{collections::BTreeMap, mem::take, time::Duration};

use super::{
    Action, InFlight, Scheduler,
    running::{Running, Stage},
};
use crate::{
    executor::{SlotId, SnapshotId, Work},
    request::{CachedTokens, Ending, Event},
    scheduler::{
        prefix_cache::{Fate, Hit, Load, Purpose, Shortage, common_pages},
        queue::{Leader, Place},
        sequence::Sequence,
    },
};

/// For how long smaller requests may pass one that is waiting for memory.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How many requests that lack memory one review of the queue looks past.
const MAX_PASSED: usize = 8;

/// What came of trying to start a waiting request.
enum Attempt {
    /// It started, or it waits for another sequence to compute its prefix.
    Settled,
    LacksMemory,
}

impl Scheduler {
    pub(super) fn start_waiting(&mut self) {
        if !take(&mut self.should_review_queue) {
            return;
        }
        let (mut cursor, mut passed) = (None, 0);
        while self.slots.free() > 0 && passed < MAX_PASSED {
            let Some(place) = self.queue.after(cursor) else { break };
            cursor = Some(place);
            if let Attempt::LacksMemory = self.try_start(place) {
                let since = *self.queue.get_mut(place).blocked_since.get_or_insert(self.now);
                if place.is_resuming() || self.now >= since + TIMEOUT {
                    break;
                }
                passed += 1;
            }
        }
    }

    fn try_start(&mut self, place: Place) -> Attempt {
        let waiting = self.queue.get_mut(place);
        waiting.leader.take_if(|leader| !self.slots.is_leading(leader));
        let awaits_peer =
            waiting.sequence.kv_transfer.as_ref().is_some_and(|job| job.awaits_peer());
        if waiting.leader.is_some() || awaits_peer {
            return Attempt::Settled;
        }
        let sequence = &waiting.sequence;
        if let Some(cause) = sequence.stop_cause().filter(|_| sequence.record.generated_tokens > 0)
        {
            self.end_waiting(place, Ending::new(cause, ""));
            return Attempt::Settled;
        }
        let hit = self.cache.find(sequence.reusable_keys());
        let (fork_pages, leader) = self.compare_with_running(&self.queue[place].sequence, &hit);
        if let Some(Leader { slot, tokens, .. }) = leader {
            self.queue.get_mut(place).leader = leader;
            if self.cache.needs_snapshots() {
                self.slots[slot].cuts.insert(tokens, Purpose::Landmark);
            }
            return Attempt::Settled;
        }
        let needed = self.demand(&self.queue[place].sequence, 0).pages - hit.held_pages as u32;
        let promised: u32 = self.slots.iter().map(|(_, other)| self.pages_promised_to(other)).sum();
        if needed + promised > self.cache.available_pages() {
            return Attempt::LacksMemory;
        }
        let sequence = self.queue.remove(place);
        self.start(sequence, hit, fork_pages);
        Attempt::Settled
    }

    /// The page at which `sequence` forks from all that is cached or on its way, and the running
    /// sequence that is worth waiting for, because it will make `hit` longer.
    fn compare_with_running(&self, sequence: &Sequence, hit: &Hit) -> (usize, Option<Leader>) {
        let (mut fork_pages, mut best) = (hit.matched_pages, None);
        let unsettled = |other: &Running| {
            other.prefill_left() > 0 || !other.cuts.is_empty() || !other.is_active()
        };
        for (slot, other) in self.slots.iter().filter(|(_, other)| unsettled(other)) {
            let pages = common_pages(sequence.reusable_keys(), other.sequence.keys());
            let tokens = pages as u32 * self.layout.page_tokens;
            let leader = Leader { tokens, id: other.sequence.id, slot };
            let can_stop_there = other.planned < tokens || other.cuts.contains_key(&tokens);
            let helps = !other.is_active() || !self.cache.needs_snapshots() || can_stop_there;
            fork_pages = fork_pages.max(pages);
            if pages > hit.pages() && helps && self.slots.is_leading(&leader) {
                best = best.max(Some(leader));
            }
        }
        (fork_pages, best.filter(|_| self.cache.is_enabled()))
    }

    fn start(&mut self, mut sequence: Sequence, hit: Hit, fork_pages: usize) {
        let page_tokens = self.layout.page_tokens;
        let hit_tokens = hit.pages() as u32 * page_tokens;
        if sequence.record.started_at.is_none() {
            sequence.record.cached = attribute(hit.tokens, sequence.record.cached);
        }
        let mut cuts = BTreeMap::new();
        if self.cache.needs_snapshots() && !sequence.is_prefilled_elsewhere() {
            // Strictly before the last token, which a chat's next turn may replace.
            let last_boundary = (sequence.len() - 1) / page_tokens * page_tokens;
            cuts.insert(last_boundary, Purpose::PromptEnd);
            let regular = (0..last_boundary).step_by(self.snapshot_interval_tokens as usize);
            let landmarks = regular.chain([fork_pages as u32 * page_tokens]);
            cuts.extend(landmarks.map(|boundary| (boundary, Purpose::Landmark)));
            cuts.retain(|&boundary, _| boundary > hit_tokens);
        }
        // A request that only scores its prompt has no use for the last token's row.
        let prefill_end = sequence.len() - u32::from(sequence.stop_cause().is_some());
        let mut lease = self.cache.lease(hit, sequence.keys().len());
        // Counts the pages that are on the device already as taken.
        self.cache.load(&mut lease);
        self.slots.insert(Running {
            sequence,
            lease,
            stage: Stage::Loading,
            computed: hit_tokens,
            planned: hit_tokens,
            prefill_end,
            cuts,
            pages_sent: 0,
            in_flight: 0,
            drafts: Default::default(),
        });
    }

    pub(super) fn load_prefixes(&mut self) {
        let mut loading = self.slots.select(|running| running.stage == Stage::Loading);
        loading.sort_by_key(|&slot| self.slots[slot].seniority());
        for slot in loading {
            match self.cache.load(&mut self.slots[slot].lease) {
                Load::Ready(snapshot) => self.begin_computing(slot, snapshot),
                Load::Waiting(shortage) => self.out_of_pages |= shortage == Shortage::Full,
                Load::Lost => self.slots[slot].stage = Stage::Preempting,
            }
            self.release_if_done(slot);
        }
    }

    fn begin_computing(&mut self, slot: SlotId, snapshot: Option<SnapshotId>) {
        let running = &mut self.slots[slot];
        running.stage = Stage::Computing;
        let tokens = running.computed;
        let record = &mut running.sequence.record;
        if record.started_at.is_none() {
            record.started_at = Some(self.now);
            let memory = f64::from(self.layout.pages) * f64::from(self.layout.page_tokens) * 4.0;
            self.hit_rate.add(tokens.into(), running.prefill_end.into(), memory);
            let started = Event::Started(record.cached);
            self.actions.push_back(Action::Send(running.sequence.id, started));
        }
        if self.begin_receiving(slot) {
            return;
        }
        let running = &mut self.slots[slot];
        if let Some(cause) = running.cause_to_end_at(tokens) {
            self.end(slot, Ending::new(cause, ""), Fate::Finished);
        } else if let Some(from) = snapshot {
            running.in_flight += 1;
            self.submit_ordered(Work::Restore { from, slot, tokens }, InFlight::Restore(slot));
        }
    }
}

/// Credits each tier with what it gave. An `earlier` attempt that failed part of the way may have
/// moved pages to the device from the tiers that it found them in.
fn attribute(found: CachedTokens, earlier: CachedTokens) -> CachedTokens {
    if earlier == CachedTokens::default() {
        return found;
    }
    let total = found.total();
    let device = earlier.device.min(total);
    let host = earlier.host.min(total - device);
    let storage = earlier.storage.min(total - device - host);
    CachedTokens { device: total - host - storage, host, storage }
}

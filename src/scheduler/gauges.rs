//! The scheduler as an observer sees it. The flight recorder stores [`Gauges`], so the names of its
//! fields are part of that format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Scheduler, running::Stage};
use crate::{request::Status, scheduler::prefix_cache::PageTraffic};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gauges {
    /// Requests and jobs that hold a slot.
    pub running: u32,
    pub max_running: u32,
    /// Of those, requests whose pages come from another worker, and jobs that only wait for theirs
    /// to be taken.
    pub receiving: u32,
    pub delivering: u32,
    pub queued: u32,
    /// Of those, the ones that wait for the other worker of a KV transfer, that have a slot free and
    /// no memory, and that have had to give their memory back.
    pub waiting_for_peer: u32,
    pub waiting_for_memory: u32,
    #[serde(rename = "parked")]
    pub preempted: u32,
    /// Prompt tokens still to be computed here, and the most of them that one request has.
    pub queued_tokens: u64,
    pub largest_prefill: u32,
    /// The age of the oldest request that has yet to get a slot and memory.
    pub longest_wait_ms: i64,
    pub predicted_wait_ms: i64,
    pub pool_tokens: u64,
    pub used_tokens: u64,
    pub evictable_tokens: u64,
    /// What the pool would have to hold for every admitted request to run to its likely end.
    pub wanted_tokens: u64,
    pub host_bytes: u64,
    pub host_capacity_bytes: u64,
    pub disk_bytes: u64,
    pub disk_capacity_bytes: u64,
    pub cache_hit_rate: f32,
    /// The longest that a worker with which there are jobs has said nothing.
    pub peer_silence_ms: i64,
    /// The longest that a job has been computed and not delivered.
    pub delivery_wait_ms: i64,
}

/// Counted from the start.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub preemptions: u64,
    /// KV transfers that broke, as opposed to being declined, and why the last one did.
    pub failed_kv_transfers: u64,
    pub kv_transfer_failure: String,
    pub pages: PageTraffic,
}

impl From<&Status> for Gauges {
    fn from(status: &Status) -> Self {
        Self {
            running: status.running_requests,
            max_running: status.max_running_requests,
            queued: status.queued_requests,
            queued_tokens: status.queued_tokens,
            pool_tokens: status.pool_tokens,
            used_tokens: status.used_tokens,
            cache_hit_rate: status.cache_hit_rate,
            ..Self::default()
        }
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().min(i32::MAX as u128) as i64
}

impl Scheduler {
    /// Looks at every request, so it is not for every step.
    pub fn gauges(&self) -> (Gauges, Totals) {
        let (page_tokens, tiers) = (u64::from(self.layout.page_tokens), self.cache.occupancy());
        let mut gauges = Gauges {
            predicted_wait_ms: millis(self.predicted_wait()),
            evictable_tokens: u64::from(tiers.evictable_pages) * page_tokens,
            host_bytes: tiers.host_bytes,
            host_capacity_bytes: tiers.host_capacity_bytes,
            disk_bytes: tiers.disk_bytes,
            disk_capacity_bytes: tiers.disk_capacity_bytes,
            peer_silence_ms: millis(self.peers.longest_silence(self.now)),
            ..Gauges::from(&self.status())
        };
        self.gauge_running(&mut gauges);
        self.gauge_waiting(&mut gauges);
        (gauges, Totals { pages: self.cache.traffic, ..self.totals.clone() })
    }

    fn age(&self, since: Duration) -> i64 {
        millis(self.now.saturating_sub(since))
    }

    fn gauge_running(&self, gauges: &mut Gauges) {
        gauges.wanted_tokens = gauges.used_tokens;
        for (_, running) in self.slots.iter().filter(|(_, running)| !running.is_ended()) {
            let record = &running.sequence.record;
            gauges.receiving +=
                u32::from(running.stage == Stage::Receiving && !record.is_remote_prefill);
            gauges.largest_prefill = gauges.largest_prefill.max(running.prefill_left());
            gauges.wanted_tokens +=
                u64::from(self.pages_promised_to(running)) * u64::from(self.layout.page_tokens);
            if let Some(computed_at) = record.prefilled_at.filter(|_| record.is_remote_prefill) {
                gauges.delivering += 1;
                gauges.delivery_wait_ms = gauges.delivery_wait_ms.max(self.age(computed_at));
            }
        }
    }

    fn gauge_waiting(&self, gauges: &mut Gauges) {
        let mut lacks_memory = false;
        for (place, waiting) in self.queue.iter() {
            let sequence = &waiting.sequence;
            gauges.largest_prefill = gauges.largest_prefill.max(waiting.uncached_tokens);
            if sequence.kv_transfer.as_ref().is_some_and(|job| job.awaits_peer()) {
                gauges.waiting_for_peer += 1;
                continue;
            }
            lacks_memory |= waiting.blocked_since.is_some();
            gauges.preempted += u32::from(place.is_resuming());
            gauges.wanted_tokens +=
                u64::from(self.demand(sequence, 0).pages) * u64::from(self.layout.page_tokens);
            if sequence.record.started_at.is_none() {
                let waited = self.age(sequence.record.arrived_at);
                gauges.longest_wait_ms = gauges.longest_wait_ms.max(waited);
            }
        }
        if lacks_memory && self.slots.free() > 0 {
            gauges.waiting_for_memory = gauges.queued - gauges.waiting_for_peer;
        }
    }
}

//! What callers ask of the scheduler: to admit, to cancel, to report and to close.

use std::time::Duration;

use super::{Action, InFlight, RequestId, Scheduler};
use crate::{
    request::{Ending, Health, Shedding, Status},
    scheduler::{
        admission::{LoadSnapshot, RequestCost},
        kv_transfer::protocol::PeerId,
        prefix_cache::{Fate, common_pages},
        queue::Place,
        sequence::Sequence,
    },
};

/// The speed is reported as 0 after this long without a step.
const IDLE_AFTER: Duration = Duration::from_secs(1);

impl Scheduler {
    /// Queues a request, or refuses it before it has taken any memory. `prefill` is a worker that
    /// may compute its prompt, and may still refuse it: [`Action::Admitted`] is the last word.
    pub fn try_admit(
        &mut self,
        now: Duration,
        mut sequence: Sequence,
        prefill: Option<PeerId>,
    ) -> Result<RequestId, Ending> {
        self.now = now;
        self.next_request += 1;
        let id = RequestId(self.next_request);
        sequence.id = id;
        sequence.record.arrived_at = now;
        self.cache.rekey_former_entries(&sequence.cache_salt, sequence.tokens(), sequence.keys());
        let place = self.queue.place_for(&sequence);
        let uncached_tokens = self.estimate_uncached(&sequence);
        let prefill = prefill.filter(|_| self.should_hand_off(&sequence, uncached_tokens));
        let local_tokens = if prefill.is_some() { 0 } else { uncached_tokens };
        let (outlook, own) = (self.outlook(place), self.demand(&sequence, local_tokens));
        self.admission.judge(now, &outlook, &own)?;
        match prefill {
            Some(peer) => self.open_job(peer, &mut sequence),
            None => self.actions.push_back(Action::Admitted(id)),
        }
        self.queue.insert(place, sequence, local_tokens);
        self.should_review_queue = true;
        Ok(id)
    }

    /// Refuses other workers' new jobs from now on.
    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Ends a request at whatever stage it has reached. One that has ended is left alone.
    pub fn cancel(&mut self, id: RequestId, ending: Ending) {
        if let Some(place) = self.queue.find(id) {
            self.end_waiting(place, ending);
        } else if let Some(&slot) = self.slots.select(|running| running.sequence.id == id).first() {
            self.end(slot, ending, Fate::Finished);
            self.release_if_done(slot);
        }
    }

    /// Ends every request.
    pub fn cancel_all(&mut self, ending: &Ending) {
        while let Some(place) = self.queue.after(None) {
            self.end_waiting(place, ending.clone());
        }
        for slot in self.slots.select(|_| true) {
            self.end(slot, ending.clone(), Fate::Finished);
            self.release_if_done(slot);
        }
    }

    pub(super) fn end_waiting(&mut self, place: Place, ending: Ending) {
        let sequence = self.queue.remove(place);
        self.close_job(sequence.kv_transfer, Some(&ending));
        self.actions.push_back(Action::End(sequence.id, ending, Box::new(sequence.record)));
        self.should_review_queue = true;
    }

    /// Whether no request is queued or holds a slot, even for work in flight past its end.
    pub fn is_idle(&self) -> bool {
        self.queue.len() == 0 && self.slots.is_empty()
    }

    pub fn status(&self) -> Status {
        let page_tokens = u64::from(self.layout.page_tokens);
        let stepping = self.steps_in_flight > 0 || self.now < self.last_step_at + IDLE_AFTER;
        Status {
            health: Health::Ready,
            context_tokens: self.layout.context_tokens,
            pool_tokens: u64::from(self.layout.pages) * page_tokens,
            max_running_requests: self.layout.slots,
            running_requests: self.slots.iter().filter(|(_, r)| !r.is_ended()).count() as u32,
            queued_requests: self.queue.len() as u32,
            used_tokens: u64::from(self.layout.pages - self.cache.available_pages()) * page_tokens,
            queued_tokens: self.queued_tokens(),
            tokens_per_second: self.tokens_per_second.get().filter(|_| stepping).unwrap_or(0.0)
                as f32,
            cache_hit_rate: self.hit_rate.get().unwrap_or(0.0) as f32,
            drafts: self.drafts,
            shedding: self.shedding(),
        }
    }

    fn shedding(&self) -> Option<Shedding> {
        if !self.admission.may_shed(self.queued_tokens()) {
            return None;
        }
        let shedding = self.admission.shedding(&self.outlook(Place::last()))?;
        // If this is a prefill worker, it never sees the prompts that their owners compute.
        let above_tokens = shedding.above_tokens.max(self.kv_transfer.local_prefill_tokens);
        Some(Shedding { above_tokens, ..shedding })
    }

    /// What a prompt too long to pass any other would wait, if it came now and went last.
    pub fn predicted_wait(&self) -> Duration {
        let own = RequestCost { prefill_tokens: u32::MAX, pages: 1, ..RequestCost::default() };
        self.admission.predict(&self.outlook(Place::last()), &own)
    }

    fn queued_tokens(&self) -> u64 {
        let running = self.slots.iter().map(|(_, running)| u64::from(running.prefill_left()));
        self.queue.uncached_tokens() + running.sum::<u64>()
    }

    /// The tokens that are neither cached nor being computed for another request.
    pub(super) fn estimate_uncached(&self, sequence: &Sequence) -> u32 {
        let keys = sequence.reusable_keys();
        let prefilling = self.slots.iter().filter(|(_, running)| running.prefill_left() > 0);
        let coming = prefilling.map(|(_, running)| common_pages(keys, running.sequence.keys()));
        let pages = coming.fold(self.cache.estimate_pages(keys), usize::max) as u32;
        let reused = if self.cache.is_enabled() { pages * self.layout.page_tokens } else { 0 };
        sequence.len() - reused
    }

    pub(super) fn demand(&self, sequence: &Sequence, prefill_tokens: u32) -> RequestCost {
        let output_tokens = sequence.likely_output(self.admission.expected_output());
        let pages = (sequence.len() + output_tokens).div_ceil(self.layout.page_tokens);
        let (priority, client) = (sequence.priority, sequence.client);
        RequestCost { prefill_tokens, output_tokens, pages, priority, client }
    }

    fn outlook(&self, place: Place) -> LoadSnapshot {
        let active = self.slots.iter().filter(|(_, running)| !running.is_ended());
        let running: Vec<_> = active
            .map(|(_, running)| RequestCost {
                pages: self.pages_promised_to(running),
                ..self.demand(&running.sequence, running.prefill_left().min(running.rows_to_plan()))
            })
            .collect();
        let ahead = self.queue.iter().take_while(|(other, _)| **other < place);
        let steps = self.in_flight.iter().filter_map(|(_, work)| match work {
            InFlight::Step(step) => Some(step),
            _ => None,
        });
        let running_step = steps.clone().next().map(|step| (step.prefill_rows, self.age_of(step)));
        LoadSnapshot {
            rows_in_flight: steps.map(|step| step.prefill_rows).sum(),
            running_step,
            free_slots: self.layout.slots as usize - running.len(),
            running,
            ahead: ahead.map(|(_, w)| self.demand(&w.sequence, w.uncached_tokens)).collect(),
            queued_requests: self.queue.len(),
            queued_tokens: self.queued_tokens(),
            pool_pages: self.layout.pages,
            available_pages: self.cache.available_pages(),
        }
    }
}

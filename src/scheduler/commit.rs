//! Accepting finished work, and the two ways out of a slot: ending and preempting.

use std::time::Duration;

use super::{
    Action, InFlight, PlannedStep, Scheduler, StepPart,
    running::{Running, Stage},
};
use crate::{
    executor::{Done, Output, SlotId, SnapshotId},
    request::{Cause, DraftCounts, Ending, Event, Token},
    scheduler::{
        prefix_cache::{Fate, Purpose},
        queue::Place,
    },
};

/// The reported speed is that of roughly this many seconds of steps.
const SPEED_WINDOW_SECONDS: f64 = 2.0;

impl Scheduler {
    pub(super) fn commit(&mut self, work: InFlight, done: Done) {
        match (work, done) {
            (InFlight::Step(step), Done::Step(outputs)) => self.commit_step(step, outputs),
            (InFlight::Step(_), _) => panic!("a step finished without outputs"),
            (InFlight::Snapshot { slot, tokens, id, purpose }, _) => {
                self.commit_snapshot(slot, tokens, id, purpose);
                self.work_ended(slot);
            }
            (InFlight::Restore(slot), _) => {
                self.cache.restored(&mut self.slots[slot].lease);
                self.work_ended(slot);
            }
        }
    }

    /// How long the oldest step in flight has been running.
    pub(super) fn age_of(&self, step: &PlannedStep) -> Duration {
        self.now.saturating_sub(step.submitted_at.max(self.last_step_at))
    }

    fn commit_step(&mut self, step: PlannedStep, outputs: Vec<Output>) {
        assert_eq!(outputs.len(), step.parts.len(), "one output for each sequence");
        let took = self.age_of(&step);
        let sampled = step.parts.iter().zip(&outputs).filter(|(part, _)| part.samples);
        let samples: usize =
            sampled.map(|(part, output)| output.tokens.len() - part.scores as usize).sum();
        self.admission.observe_step(step.prefill_rows, took);
        self.tokens_per_second.add(samples as f64, took.as_secs_f64(), SPEED_WINDOW_SECONDS);
        self.last_step_at = self.now;
        self.steps_in_flight -= 1;
        self.should_review_queue |= step.prefill_rows > 0;
        for (part, output) in step.parts.iter().zip(outputs) {
            if output.non_finite {
                let detail = "the model's logits for this request were not finite";
                self.end(part.slot, Ending::new(Cause::NonFiniteLogits, detail), Fate::Poisoned);
            } else if !self.slots[part.slot].is_ended() {
                self.slots[part.slot].drafts.latest = output.drafts;
                self.deliver(part, output.tokens);
            }
            let before = self.slots[part.slot].computed;
            self.publish_pages(part.slot, part.end);
            self.snapshot_crossing(part.slot, before);
            self.work_ended(part.slot);
        }
    }

    fn deliver(&mut self, part: &StepPart, mut tokens: Vec<Token>) {
        let running = &mut self.slots[part.slot];
        let samples = tokens.split_off(part.scores as usize);
        if part.scores > 0 {
            running.sequence.next_scored += part.scores;
            self.actions.push_back(Action::Send(running.sequence.id, Event::Scored(tokens)));
        }
        if self.layout.decode_rows > 1 && running.computed >= running.prefill_end {
            self.count_drafts(part, samples.len() as u32 - 1);
        }
        if let Err(why) = self.deliver_samples(part.slot, samples) {
            return self.end(part.slot, Ending::new(Cause::GrammarFailed, why), Fate::Finished);
        }
        let running = &mut self.slots[part.slot];
        if let Some(cause) = running.cause_to_end_at(part.end) {
            self.end(part.slot, Ending::new(cause, ""), Fate::Finished);
        } else if part.samples && running.sequence.kv_transfer.is_some() {
            let delivered = running.sequence.kv_transfer.take();
            self.close_job(delivered, Some(&Ending::new(Cause::Length, "")));
        }
    }

    fn count_drafts(&mut self, part: &StepPart, accepted: u32) {
        let running = &mut self.slots[part.slot];
        running.planned -= part.drafts - accepted;
        running.drafts.observe(part.drafts, accepted);
        self.drafts +=
            DraftCounts { rounds: 1, verified: part.drafts.into(), accepted: accepted.into() };
    }

    /// One at a time, so that a step's later tokens never outlive a stop. Fails if the grammar does.
    fn deliver_samples(&mut self, slot: SlotId, samples: Vec<Token>) -> Result<(), String> {
        let Running { sequence, drafts, .. } = &mut self.slots[slot];
        let mut dead_end = drafts.dead_end.take();
        for (index, token) in samples.into_iter().enumerate() {
            if let Some((_, why)) =
                dead_end.take_if(|(waits_for_logits_updates, _)| *waits_for_logits_updates == index)
            {
                return Err(why);
            }
            sequence.record.first_token_at.get_or_insert(self.now);
            let pushed = sequence.push(token.id);
            self.actions.push_back(Action::Send(sequence.id, Event::Token(token)));
            pushed?;
            if sequence.stop_cause().is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Snapshots a page boundary that drafts have carried a sequence to or past, from `before`.
    /// At most one more of its steps has been submitted, which the rings have room for.
    fn snapshot_crossing(&mut self, slot: SlotId, before: u32) {
        let Running { computed, prefill_end, .. } = self.slots[slot];
        let boundary = computed - computed % self.layout.page_tokens;
        let is_due = self.layout.decode_rows > 1 && (prefill_end..boundary).contains(&before);
        // A missing snapshot only shortens a later hit.
        if is_due
            && self.cache.needs_snapshots()
            && let Ok(id) = self.cache.allocate_snapshot()
        {
            self.submit_snapshot(slot, boundary, id, Purpose::Rolling);
        }
    }

    /// Accepts a sequence's rows up to `end`, and shares the pages that they fill.
    pub(super) fn publish_pages(&mut self, slot: SlotId, end: u32) {
        let running = &mut self.slots[slot];
        if running.stage == Stage::Ended(Fate::Poisoned) {
            return;
        }
        // Rows from the last token on were computed past the end.
        running.computed = end.min(running.sequence.len() - 1);
        if running.computed + 1 >= running.sequence.record.prompt_tokens {
            running.sequence.record.prefilled_at.get_or_insert(self.now);
        }
        if self.cache.is_enabled() {
            let full_pages = (running.computed / self.layout.page_tokens) as usize;
            for &key in &running.sequence.keys()[running.lease.published_pages()..full_pages] {
                self.cache.publish_page(&mut running.lease, key);
            }
        }
    }

    pub(super) fn commit_snapshot(
        &mut self,
        slot: SlotId,
        tokens: u32,
        id: SnapshotId,
        planned: Purpose,
    ) {
        let running = &mut self.slots[slot];
        // Another request may have asked for this cut since it was planned.
        let cut = running.cuts.remove(&tokens);
        self.should_review_queue |= cut.is_some();
        if tokens <= running.computed {
            let keys = &running.sequence.keys()[..(tokens / self.layout.page_tokens) as usize];
            self.cache.keep_snapshot(&mut running.lease, keys, id, cut.unwrap_or(planned));
        } else {
            self.cache.discard_snapshot(id);
        }
    }

    pub(super) fn work_ended(&mut self, slot: SlotId) {
        self.slots[slot].in_flight -= 1;
        self.release_if_done(slot);
    }

    /// Sends a running sequence's ending, unless it has had one.
    pub(super) fn end(&mut self, slot: SlotId, ending: Ending, fate: Fate) {
        let running = &mut self.slots[slot];
        let was_ended = running.is_ended();
        if running.stage != Stage::Ended(Fate::Poisoned) {
            running.stage = Stage::Ended(fate);
        }
        if !was_ended {
            let mut record = Box::new(running.sequence.record.clone());
            let pages = (running.computed / self.layout.page_tokens) as usize;
            record.keys = running.sequence.keys()[..pages].into();
            let ran_its_course =
                matches!(ending.cause, Cause::StopToken | Cause::StopString | Cause::Length);
            if ran_its_course && !record.is_remote_prefill {
                self.admission.observe_output(record.generated_tokens);
            }
            let (id, kv_transfer) = (running.sequence.id, running.sequence.kv_transfer.take());
            self.close_job(kv_transfer, Some(&ending));
            self.actions.push_back(Action::End(id, ending, record));
        }
    }

    /// Makes room by sending the most junior sequence back to the queue. Its state goes to the
    /// cache, from which it resumes like any other hit. The most senior always advances, because
    /// one sequence fits the pool.
    pub(super) fn preempt_one(&mut self) {
        if self.slots.iter().any(|(_, running)| !running.is_active()) {
            return; // Memory is about to come free.
        }
        let Some((slot, _)) = self.slots.iter().max_by_key(|(_, r)| r.seniority()) else { return };
        self.slots[slot].stage = Stage::Preempting;
        self.slots[slot].sequence.record.times_preempted += 1;
        self.totals.preemptions += 1;
        self.release_if_done(slot);
    }

    /// Frees the slot and the memory of a sequence that is leaving, once no work names them.
    pub(super) fn release_if_done(&mut self, slot: SlotId) {
        let fate = match self.slots[slot].stage {
            _ if self.slots[slot].in_flight > 0 => return,
            Stage::Loading | Stage::Receiving | Stage::Computing => return,
            Stage::Preempting => Fate::Preempted,
            Stage::Ended(fate) => fate,
        };
        let running = self.slots.remove(slot);
        let mut sequence = running.sequence;
        self.cache.release(running.lease, sequence.keys(), fate);
        if fate == Fate::Preempted {
            self.preempt_job(&mut sequence);
            let is_remote = sequence.is_prefilled_elsewhere();
            let uncached_tokens = if is_remote { 0 } else { self.estimate_uncached(&sequence) };
            self.queue.insert(Place::resuming(&sequence), sequence, uncached_tokens);
        }
        self.should_review_queue = true;
    }
}

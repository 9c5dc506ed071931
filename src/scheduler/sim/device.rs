//! An executor of the toy model that does each piece of work only when told to, and that panics at
//! any breach of the [`Executor`](crate::executor::Executor) contract.

use std::collections::{BTreeMap, VecDeque};

use super::model::{NAN, State, VOCAB, mix};
use crate::executor::{
    Done, Input, Layout, LogitsUpdate, Output, PageId, Part, ScheduledSequence, SlotId, Step,
    Ticket, Work,
};

struct Queued {
    ticket: Ticket,
    work: Work,
    reads: Vec<Part>,
    writes: Vec<Part>,
    /// `None` while a step waits to be steered.
    logits_updates: Option<Vec<LogitsUpdate>>,
    /// How much ordered work must have finished first.
    after: u64,
}

#[derive(Clone, Default)]
struct Slot {
    table: Vec<PageId>,
    position: u32,
    /// How much further than `position` the drafts in flight may take it.
    doubt: u32,
    rolling: u64,
    /// The rolling state at the latest positions that rows have reached, drafts included.
    ring: BTreeMap<u32, u64>,
    /// The last sample, and its drafts.
    cursor: Vec<u32>,
    /// Its form while it is being exported or imported.
    exported: Vec<u64>,
}

impl Slot {
    /// Takes in a step's page table, and returns the positions that its rows may have. It goes on
    /// as if no draft were accepted.
    fn enter(&mut self, sequence: &ScheduledSequence) -> std::ops::Range<u32> {
        assert!(sequence.first_page as usize <= self.table.len(), "a hole in a page table");
        self.table.truncate(sequence.first_page as usize);
        self.table.extend(&sequence.pages);
        let (start, certain) = match &sequence.input {
            Input::Known { position, tokens, .. } => (*position, tokens.len() as u32),
            Input::Continue { drafts } => {
                self.doubt += drafts;
                (self.position, 1)
            }
        };
        self.position = start + certain;
        start..self.position + self.doubt
    }

    /// Notes the verdict on `drafts` of the drafts in flight.
    fn settle(&mut self, drafts: u32, accepted: u32) {
        (self.position, self.doubt) = (self.position + accepted, self.doubt - drafts);
    }
}

pub struct Device {
    pub layout: Layout,
    pages: Vec<Vec<u64>>,
    /// The rolling state, and the position that it was taken at.
    snapshots: Vec<Vec<u64>>,
    slots: Vec<Slot>,
    /// The slots as they will be when all submitted work has run.
    promised: Vec<Slot>,
    ordered: VecDeque<Queued>,
    copies: VecDeque<Queued>,
    ordered_done: u64,
    /// Corrupts the first sequence of the next step.
    pub inject_nan: bool,
    /// Rows computed from known tokens.
    pub prefill_rows: u64,
    pub has_accepted_processed_draft: bool,
}

impl Device {
    pub fn new(layout: Layout) -> Self {
        let slots = vec![Slot::default(); layout.slots as usize];
        Self {
            pages: vec![vec![0; layout.page_tokens as usize]; layout.pages as usize],
            snapshots: vec![vec![0; 2]; layout.snapshots as usize],
            promised: slots.clone(),
            slots,
            ordered: VecDeque::new(),
            copies: VecDeque::new(),
            ordered_done: 0,
            inject_nan: false,
            prefill_rows: 0,
            has_accepted_processed_draft: false,
            layout,
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.ordered.iter().filter_map(|queued| match &queued.work {
            Work::Step(step) => Some(step),
            _ => None,
        })
    }

    pub fn next_ordered(&self) -> Option<&Work> {
        self.ordered.front().map(|queued| &queued.work)
    }

    pub fn parts_in_transit(&self) -> usize {
        self.copies.iter().map(|copy| copy.reads.len() + copy.writes.len()).sum()
    }

    pub fn submit(&mut self, ticket: Ticket, work: Work) {
        let (reads, writes) = self.footprint(&work);
        let is_copy = matches!(work, Work::Export(_) | Work::Import(_));
        let beside = if is_copy { &self.ordered } else { &self.copies };
        for other in beside {
            let clobbers = |part| other.reads.contains(part) || other.writes.contains(part);
            assert!(!writes.iter().any(clobbers), "{work:?} overwrites memory in use");
            let unready = !is_copy && reads.iter().any(|part| other.writes.contains(part));
            assert!(!unready, "{work:?} reads what is being imported");
        }
        let logits_updates =
            (!matches!(&work, Work::Step(step) if step.waits_for_logits_updates)).then(Vec::new);
        let exports = matches!(work, Work::Export(_));
        let after = if exports { self.ordered_done + self.ordered.len() as u64 } else { 0 };
        let queued = Queued { ticket, work, reads, writes, logits_updates, after };
        if is_copy {
            self.copies.push_back(queued);
        } else {
            assert!(self.ordered.iter().all(|work| work.logits_updates.is_some()), "steer first");
            self.ordered.push_back(queued);
        }
    }

    pub fn process_logits(&mut self, logits_updates: Vec<LogitsUpdate>) {
        let step = self.ordered.back_mut().expect("a step to steer");
        assert!(
            step.logits_updates.replace(logits_updates).is_none(),
            "the last work needs no steering"
        );
    }

    /// What `work` reads and writes.
    fn footprint(&mut self, work: &Work) -> (Vec<Part>, Vec<Part>) {
        match work {
            Work::Step(step) => self.step_footprint(step),
            Work::Snapshot { to, .. } => (vec![], vec![Part::Snapshot(*to)]),
            Work::Restore { from, .. } => (vec![Part::Snapshot(*from)], vec![]),
            Work::Export(parts) => (parts.clone(), vec![]),
            Work::Import(parts) => (vec![], parts.iter().map(|(part, _)| *part).collect()),
        }
    }

    fn step_footprint(&mut self, step: &Step) -> (Vec<Part>, Vec<Part>) {
        let (mut reads, mut writes, mut total_rows) = (Vec::new(), Vec::new(), 0);
        for sequence in &step.sequences {
            let slot = &mut self.promised[sequence.slot.0 as usize];
            let rows = slot.enter(sequence);
            assert!(!rows.is_empty() && rows.end <= self.layout.context_tokens, "rows {rows:?}");
            total_rows += match sequence.input {
                Input::Known { .. } => rows.len() as u32,
                Input::Continue { drafts } => 1 + drafts,
            };
            let first = (rows.start / self.layout.page_tokens) as usize;
            let end = rows.end.div_ceil(self.layout.page_tokens) as usize;
            reads.extend(slot.table[..first].iter().map(|&page| Part::Page(page)));
            writes.extend(slot.table[first..end].iter().map(|&page| Part::Page(page)));
        }
        assert!((1..=self.layout.step_rows).contains(&total_rows), "{total_rows} rows in a step");
        assert!(!writes.iter().any(|page| reads.contains(page)), "a shared page is written");
        (reads, writes)
    }

    /// Does the next step, snapshot or restore, if one can run.
    pub fn finish_ordered(&mut self) -> Option<(Ticket, Done)> {
        let queued = self.ordered.pop_front_if(|queued| queued.logits_updates.is_some())?;
        self.ordered_done += 1;
        Some(self.execute(queued))
    }

    /// Does the next import or export, if one can run.
    pub fn finish_copy(&mut self) -> Option<(Ticket, Done)> {
        let queued = self.copies.pop_front_if(|queued| queued.after <= self.ordered_done)?;
        Some(self.execute(queued))
    }

    fn words(&mut self, part: Part) -> &mut Vec<u64> {
        match part {
            Part::Page(page) => &mut self.pages[page.0 as usize],
            Part::Snapshot(snapshot) => &mut self.snapshots[snapshot.0 as usize],
            Part::Slot { slot, .. } => &mut self.slots[slot.0 as usize].exported,
        }
    }

    fn slot(&mut self, slot: SlotId) -> &mut Slot {
        &mut self.slots[slot.0 as usize]
    }

    fn execute(&mut self, Queued { ticket, work, logits_updates, .. }: Queued) -> (Ticket, Done) {
        match work {
            Work::Step(step) => {
                return (ticket, self.step(&step, &logits_updates.unwrap_or_default()));
            }
            Work::Snapshot { slot, tokens, to } => {
                assert!(tokens <= self.slot(slot).position, "a snapshot came too early");
                let rolling = *self.slot(slot).ring.get(&tokens).expect("a snapshot came too late");
                *self.words(Part::Snapshot(to)) = vec![rolling, tokens.into()];
            }
            Work::Restore { from, slot, tokens } => {
                let saved = self.words(Part::Snapshot(from)).clone();
                assert_eq!(saved[1], u64::from(tokens), "a snapshot of another position");
                (self.slot(slot).rolling, self.slot(slot).position) = (saved[0], tokens);
            }
            Work::Export(parts) => {
                let bytes = |part| {
                    if let Part::Slot { slot, tokens } = part {
                        assert_eq!(self.slot(slot).position, tokens, "a slot moved on");
                        self.slot(slot).exported = vec![self.slot(slot).rolling, tokens.into()];
                    }
                    let mut bytes: Vec<u8> = bytemuck::pod_collect_to_vec(self.words(part));
                    // What follows the toy model's state stands for a drafter's windows.
                    bytes.resize(self.layout.bytes_of(part) as usize, 0xff);
                    bytes
                };
                return (ticket, Done::Exported(parts.into_iter().map(bytes).collect()));
            }
            Work::Import(parts) => {
                for (part, bytes) in parts {
                    assert_eq!(bytes.len() as u64, self.layout.bytes_of(part));
                    *self.words(part) = bytemuck::pod_collect_to_vec(&bytes);
                    if let Part::Slot { slot, .. } = part {
                        let slot = self.slot(slot);
                        (slot.rolling, slot.position) = (slot.exported[0], slot.exported[1] as u32);
                    }
                }
            }
        }
        (ticket, Done::Moved)
    }

    fn step(&mut self, step: &Step, all_updates: &[LogitsUpdate]) -> Done {
        assert!(step.drafts < self.layout.decode_rows, "{} drafts", step.drafts);
        let outputs: Vec<_> = (0..)
            .zip(&step.sequences)
            .map(|(index, sequence)| {
                let own: Vec<_> = all_updates.iter().filter(|row| row.sequence == index).collect();
                self.forward(sequence, &own, step.drafts)
            })
            .collect();
        let total: usize = outputs.iter().map(|output| output.tokens.len()).sum();
        assert!(total <= self.layout.step_outputs as usize, "{total} outputs in a step");
        Done::Step(outputs)
    }

    fn forward(
        &mut self,
        sequence: &ScheduledSequence,
        all_updates: &[&LogitsUpdate],
        drafts: u32,
    ) -> Output {
        let slot = &mut self.slots[sequence.slot.0 as usize];
        let previous_end = slot.position;
        let rows = slot.enter(sequence);
        let cursor = std::mem::take(&mut slot.cursor);
        let (tokens, score, samples) = match &sequence.input {
            Input::Known { tokens, score, sample, .. } => {
                self.prefill_rows += tokens.len() as u64;
                slot.ring.clear();
                (&tokens[..], score.as_slice(), usize::from(*sample))
            }
            Input::Continue { .. } => {
                let tokens = cursor.get(..rows.len()).expect("a sample and drafts to go on from");
                (tokens, &[][..], rows.len())
            }
        };
        let resumes = rows.start > 0 && self.layout.snapshot_bytes > 0;
        assert!(!resumes || previous_end == rows.start, "the slot's state is stale");

        let page_tokens = self.layout.page_tokens as usize;
        let place = |position: u32| {
            let position = position as usize;
            (slot.table[position / page_tokens].0 as usize, position % page_tokens)
        };
        let stored = (0..rows.start).map(place).map(|(page, row)| self.pages[page][row]);
        let rolling = if resumes { slot.rolling } else { 0 };
        let mut state = State { attended: stored.fold(0, mix), rolling };
        if std::mem::take(&mut self.inject_nan) {
            state.attended = NAN;
        }
        let mut states = Vec::new();
        for (position, &token) in rows.clone().zip(tokens) {
            let (page, row) = place(position);
            self.pages[page][row] = state.advance(token, &self.layout);
            slot.ring.insert(position + 1, state.rolling);
            states.push(state);
        }
        slot.ring.retain(|&position, _| position + 2 * self.layout.decode_rows > rows.end);

        let (mut output, first_sampled) = (Output::default(), tokens.len() - samples);
        let scored = states[first_sampled - score.len()..].iter().zip(score);
        output.tokens.extend(scored.map(|(state, &id)| state.score(id)));
        let (seed, unsteered) = (sequence.sampling.seed, LogitsUpdate::default());
        for (row, sample) in (first_sampled..tokens.len()).zip(0..) {
            let logits_updates =
                all_updates.iter().find(|logits_updates| logits_updates.sample == sample);
            self.has_accepted_processed_draft |= sample > 0 && logits_updates.is_some();
            state = states[row];
            let token = state.sample(seed, logits_updates.unwrap_or(&&unsteered));
            slot.cursor = vec![token.id];
            output.tokens.push(token);
            if tokens.get(row + 1) != slot.cursor.first() {
                slot.settle(samples as u32 - 1, sample);
                self.promised[sequence.slot.0 as usize].settle(samples as u32 - 1, sample);
                output.drafts = guesses(state, slot.cursor[0], seed, drafts, &self.layout);
                slot.cursor.extend(&output.drafts);
                break;
            }
        }
        slot.rolling = state.rolling;
        output.non_finite = state.attended == NAN && !output.tokens.is_empty();
        output
    }
}

/// The tokens that would follow `last` without steering, of which one in four is spoilt.
fn guesses(mut state: State, mut last: u32, seed: u64, count: u32, layout: &Layout) -> Vec<u32> {
    let guess = |_| {
        let is_spoilt = state.advance(last, layout).is_multiple_of(4);
        last = (state.sample(seed, &LogitsUpdate::default()).id + u32::from(is_spoilt)) % VOCAB;
        last
    };
    (0..count).map(guess).collect()
}

//! A step on one device: its programs, what is uploaded for it, and what is read back.
//!
//! Programs are prepared for row counts that are powers of two, and a step takes the smallest that
//! holds it. A decode step is one forward program and one sampling program.

use std::ops::Range;

use super::Later;
use crate::backend::{Backend, ProgramId, Queue, Result};
use crate::executor::{Done, Input, Layout, Output, Sequence, Steering, Step};
use crate::model::{Model, State};
use crate::ops::{
    Accept, Alternative, Batch, BatchHeader, BufferId, Cursor, Draw, Edit, Feed, Mask, NO_TARGET,
    Op, Penalize, Pick, Row, Sample,
};
use crate::request::{self, Token};

const MIN_PREFILL_ROWS: u32 = 16;
/// More edits than this take several runs of their program.
const MAX_EDITS: u32 = 1 << 16;
/// Below this, a temperature is greedy.
const MIN_TEMPERATURE: f32 = 1e-6;

/// Programs that differ only in their size, smallest first.
struct BySize(Vec<(u32, ProgramId)>);

impl BySize {
    fn prepare(
        sizes: Range<u32>,
        device: &mut dyn Backend,
        ops: impl Fn(u32) -> Vec<Op>,
    ) -> Result<Self> {
        let smaller =
            (0..u32::BITS).rev().map(|power| 1 << power).filter(|size| sizes.contains(size));
        let prepare = |size| Ok((size, device.prepare(&ops(size))?));
        let mut programs =
            [sizes.end].into_iter().chain(smaller).map(prepare).collect::<Result<Vec<_>>>()?;
        programs.reverse();
        Ok(Self(programs))
    }

    fn holding(&self, count: usize) -> ProgramId {
        self.0
            .iter()
            .find(|(size, _)| *size as usize >= count)
            .expect("a step is within the layout's limits")
            .1
    }
}

pub struct Steps {
    /// The batch at its largest.
    batch: Batch,
    draws: BufferId,
    picks: BufferId,
    alternatives: BufferId,
    edits: BufferId,
    masks: BufferId,

    prefill: BySize,
    head: BySize,
    /// Trunk and head in one, for steps in which no sequence has more than `decode_rows` rows.
    decode: BySize,
    sample: BySize,
    penalize: ProgramId,
    mask: ProgramId,

    decode_rows: u32,
    vocab: u32,
    reports: bool,
}

/// A step between its forward pass and its sampling.
#[derive(Default)]
pub struct Sampling {
    draws: Vec<Draw>,
    sequences: Vec<Outputs>,
}

/// One sequence's share of a step's outputs.
struct Outputs {
    scored: Range<usize>,
    sampled: Range<usize>,
    drafts: Vec<u32>,
}

impl Steps {
    pub fn new(
        model: &dyn Model,
        state: &State,
        layout: &Layout,
        reports: bool,
        device: &mut dyn Backend,
    ) -> Result<Self> {
        let Layout { step_rows, step_outputs, context_tokens, decode_rows, slots, vocab, .. } =
            *layout;
        let mut alloc =
            |count: u32, item_bytes: usize| device.alloc(u64::from(count) * item_bytes as u64);
        let outputs_word = Batch::outputs_word(step_rows);
        let batch = Batch {
            buffer: alloc(outputs_word + step_outputs, 4)?,
            outputs_word,
            max_rows: step_rows,
            max_outputs: step_outputs,
            context_tokens,
            max_sequence_rows: step_rows,
        };
        let cursors = alloc(slots, size_of::<Cursor>())?;
        let draws = alloc(step_outputs, size_of::<Draw>())?;
        let picks = alloc(step_outputs, size_of::<Pick>())?;
        let alternatives = alloc(step_outputs * Sample::ALTERNATIVES, size_of::<Alternative>())?;
        let edits = alloc(1 + MAX_EDITS, size_of::<Edit>())?;
        let decoding = slots * decode_rows;
        let masks = alloc(1 + decoding * (1 + vocab.div_ceil(32)), 4)?;

        let logits = model.logits();
        let trunk =
            |batch| [vec![Op::Feed(Feed { batch, cursors })], model.trunk(batch, state)].concat();
        let of_rows = |rows: u32, max_sequence_rows| Batch {
            max_rows: rows,
            max_outputs: rows.min(step_outputs),
            max_sequence_rows,
            ..batch
        };
        let of_outputs = |max_outputs| Batch { max_outputs, ..batch };
        Ok(Self {
            prefill: BySize::prepare(MIN_PREFILL_ROWS..step_rows, device, |rows| {
                trunk(of_rows(rows, rows))
            })?,
            head: BySize::prepare(1..step_outputs, device, |outputs| {
                model.head(of_outputs(outputs))
            })?,
            decode: BySize::prepare(1..decoding, device, |rows| {
                let batch = of_rows(rows, decode_rows);
                [trunk(batch), model.head(batch)].concat()
            })?,
            sample: BySize::prepare(1..step_outputs, device, |outputs| {
                let batch = of_outputs(outputs);
                vec![
                    Op::Sample(Sample { batch, logits, draws, picks, alternatives }),
                    Op::Accept(Accept { batch, draws, picks, cursors }),
                ]
            })?,
            penalize: device.prepare(&[Op::Penalize(Penalize {
                logits,
                edits,
                max_edits: MAX_EDITS,
            })])?,
            mask: device.prepare(&[Op::Mask(Mask { logits, masks, max_masks: decoding })])?,
            batch,
            draws,
            picks,
            alternatives,
            edits,
            masks,
            decode_rows,
            vocab,
            reports,
        })
    }

    /// Uploads a step and queues its forward pass.
    pub fn forward(
        &self,
        step: &Step,
        state: &State,
        device: &mut dyn Backend,
    ) -> Result<Sampling> {
        let (mut rows, mut outputs, mut sampling) =
            (Vec::new(), Vec::<u32>::new(), Sampling::default());
        for sequence in &step.sequences {
            if !sequence.pages.is_empty() {
                let pages: Vec<_> = sequence.pages.iter().map(|page| page.0).collect();
                let entry = state.table_entry(sequence.slot.0, sequence.first_page);
                device.write(Queue::Compute, entry, bytemuck::cast_slice(&pages))?;
            }
            push_rows(sequence, &mut rows);
            let count = sampling.push(sequence, self.vocab);
            outputs.extend((rows.len() - count) as u32..rows.len() as u32);
        }

        let header =
            BatchHeader { rows: rows.len() as u32, outputs: outputs.len() as u32, unused: [0; 2] };
        let description = [bytemuck::bytes_of(&header), bytemuck::cast_slice(&rows)].concat();
        device.write(Queue::Compute, self.batch.buffer.at(0), &description)?;
        if !outputs.is_empty() {
            let place = self.batch.buffer.at(u64::from(self.batch.outputs_word) * 4);
            device.write(Queue::Compute, place, bytemuck::cast_slice(&outputs))?;
            device.write(
                Queue::Compute,
                self.draws.at(0),
                bytemuck::cast_slice(&sampling.draws),
            )?;
        }

        if rows.iter().all(|row| row.before < self.decode_rows) {
            device.run(self.decode.holding(rows.len()))?;
        } else {
            device.run(self.prefill.holding(rows.len()))?;
            if !outputs.is_empty() {
                device.run(self.head.holding(outputs.len()))?;
            }
        }
        Ok(sampling)
    }

    /// Queues the step's steering and sampling, and the reading of its results.
    pub fn sample(
        &self,
        sampling: Sampling,
        steering: &[Steering],
        device: &mut dyn Backend,
    ) -> Result<Later<Done>> {
        let outputs = sampling.draws.len();
        if outputs > 0 {
            self.steer(&sampling, steering, device)?;
            device.run(self.sample.holding(outputs))?;
        }
        if outputs == 0 || !self.reports {
            let (fence, empty) =
                (device.fence(Queue::Compute), vec![Output::default(); sampling.sequences.len()]);
            return Ok(Box::pin(async move { fence.await.map(|()| Done::Step(empty)) }));
        }
        let mut read = |buffer: BufferId, bytes: usize| {
            device.read(Queue::Compute, buffer.at(0), bytes as u64)
        };
        let picks = read(self.picks, outputs * size_of::<Pick>());
        let last_with_top = sampling.draws.iter().rposition(|draw| draw.top_logprobs > 0);
        let row_bytes = Sample::ALTERNATIVES as usize * size_of::<Alternative>();
        let alternatives =
            last_with_top.map(|last| read(self.alternatives, (last + 1) * row_bytes));
        Ok(Box::pin(async move {
            let picks = bytemuck::pod_collect_to_vec(&picks.await?);
            let alternatives = match alternatives {
                Some(bytes) => bytemuck::pod_collect_to_vec(&bytes.await?),
                None => Vec::new(),
            };
            let output = |outputs| sampling.output(outputs, &picks, &alternatives);
            Ok(Done::Step(sampling.sequences.iter().map(output).collect()))
        }))
    }

    fn steer(
        &self,
        sampling: &Sampling,
        steering: &[Steering],
        device: &mut dyn Backend,
    ) -> Result<()> {
        let (mut edits, mut masks) = (Vec::new(), vec![0]);
        for row in steering {
            let output =
                sampling.sequences[row.sequence as usize].sampled.start as u32 + row.sample;
            edits.extend(row.edits.iter().map(|e| Edit {
                output,
                token: e.token,
                repetition: e.repetition,
                add: e.add,
            }));
            if let Some(allowed) = &row.allowed {
                masks[0] += 1;
                masks.push(output);
                masks.extend(allowed);
            }
        }
        for edits in edits.chunks(MAX_EDITS as usize) {
            let count = [edits.len() as u32, 0, 0, 0];
            let list = [bytemuck::bytes_of(&count), bytemuck::cast_slice(edits)].concat();
            device.write(Queue::Compute, self.edits.at(0), &list)?;
            device.run(self.penalize)?;
        }
        if masks[0] > 0 {
            device.write(Queue::Compute, self.masks.at(0), bytemuck::cast_slice(&masks))?;
            device.run(self.mask)?;
        }
        Ok(())
    }
}

fn push_rows(sequence: &Sequence, rows: &mut Vec<Row>) {
    // `Feed` fills in a continued sequence's first token and all its positions.
    let (first, unknown, tokens) = match &sequence.input {
        Input::Known { position, tokens, .. } => (*position, None, tokens),
        Input::Continue { drafts } => (0, Some(0), drafts),
    };
    let (slot, continued) = (sequence.slot.0, u32::from(unknown.is_some()));
    let last = tokens.len() as u32 + continued - 1;
    let row = |(token, before)| Row {
        token,
        position: first + before,
        slot,
        before,
        after: last - before,
        continued,
    };
    rows.extend(unknown.into_iter().chain(tokens.iter().copied()).zip(0..).map(row));
}

impl Sampling {
    /// Adds a sequence's draws, which are for its last rows, and returns their number.
    fn push(&mut self, sequence: &Sequence, vocab: u32) -> usize {
        let (score, samples, drafts) = match &sequence.input {
            Input::Known { score, sample, .. } => (&score[..], usize::from(*sample), Vec::new()),
            Input::Continue { drafts } => (&[][..], 1 + drafts.len(), drafts.clone()),
        };
        let request::Sampling { temperature, top_k, top_p, min_p, seed, top_logprobs } =
            sequence.sampling;
        let draw = Draw {
            temperature: if temperature < MIN_TEMPERATURE { 0.0 } else { temperature },
            top_k: if top_k == 0 { u32::MAX } else { top_k },
            top_p,
            min_p,
            seed: [seed as u32, (seed >> 32) as u32],
            target: NO_TARGET,
            top_logprobs: top_logprobs.min(vocab),
            opens: 0,
        };
        let start = self.draws.len();
        self.draws.extend(score.iter().map(|&target| Draw { target, ..draw }));
        let middle = self.draws.len();
        self.draws.extend((0..samples).map(|sample| Draw { opens: (sample == 0).into(), ..draw }));
        self.sequences.push(Outputs {
            scored: start..middle,
            sampled: middle..self.draws.len(),
            drafts,
        });
        self.draws.len() - start
    }

    fn output(&self, outputs: &Outputs, picks: &[Pick], alternatives: &[Alternative]) -> Output {
        let Outputs { scored, sampled, drafts } = outputs;
        let accepted = picks[sampled.clone()]
            .iter()
            .zip(drafts)
            .take_while(|(pick, draft)| pick.token == **draft);
        let kept = scored.start..sampled.end.min(sampled.start + 1 + accepted.count());
        let non_finite = picks[kept.clone()].iter().any(|pick| pick.non_finite != 0);
        let token = |output: usize| {
            let count = if non_finite { 0 } else { self.draws[output].top_logprobs as usize };
            let top = alternatives.iter().skip(output * Sample::ALTERNATIVES as usize).take(count);
            let Pick { token: id, logprob, .. } = picks[output];
            Token { id, logprob, top: top.map(|top| (top.token, top.logprob)).collect() }
        };
        Output { tokens: kept.map(token).collect(), non_finite }
    }
}

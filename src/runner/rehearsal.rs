//! One rank's whole steps on made-up weights and caches, without the other ranks, for timing.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pollster::block_on;

use super::Settings;
use super::plan::bytes_read;
use crate::backend::{Backend, Piece, Queue};
use crate::model::{self, Config, Declared, Model, Shard, Source, State};
use crate::ops::random::normal;
use crate::ops::{
    Alternative, Batch, BatchHeader, BufferId, Draw, Encoding, Moe, NO_TARGET, Op, Pick, Pool,
    Ring, Row, RowFormat, Sample, ShareRows,
};

/// Cached rows repeat after this many, which no stride shares.
const DISTINCT_ROWS: u32 = 8191;

/// A step to rehearse.
#[derive(Clone, Copy)]
pub struct Scene {
    /// So many decoding requests, or one chunk of so many tokens.
    pub rows: u32,
    pub decode: bool,
    /// The tokens of each sequence, the step's included.
    pub context: u32,
}

impl Scene {
    fn sequences(&self) -> u32 {
        if self.decode { self.rows } else { 1 }
    }

    /// The tokens that the pool must hold, for pages of any size.
    pub fn pool_tokens(&self) -> u64 {
        u64::from(self.sequences()) * u64::from(self.context.next_multiple_of(4096))
    }

    /// Decoding requests are spread over a compressor's period. The first ends a short entry.
    fn rows(&self, rng: &mut Rng, vocab: u32) -> Vec<Row> {
        let row = |index: u32| {
            let row = Row { token: rng.u32(..vocab), ..Row::default() };
            match self.decode {
                true => Row {
                    position: self.context.saturating_sub(5 + index * 37 % 128),
                    slot: index,
                    ..row
                },
                false => Row {
                    position: self.context - self.rows + index,
                    before: index,
                    after: self.rows - 1 - index,
                    ..row
                },
            }
        };
        (0..self.rows).map(row).collect()
    }
}

pub struct Rehearsal {
    model: Box<dyn Model>,
    state: State,
    /// The batch at its largest.
    batch: Batch,
    sample: Sample,
    rng: Rng,
}

impl Rehearsal {
    /// Builds the first of `ranks` ranks on `device`.
    pub fn new(
        config: &Config,
        settings: &Settings,
        ranks: u32,
        device: &mut dyn Backend,
    ) -> Result<Self> {
        config.check_ranks(ranks).context("--tp-size")?;
        ensure!(
            settings.speculation.is_none(),
            "a step with k drafts is timed as k + 1 times the rows"
        );
        let caps = device.caps().clone();
        let build =
            settings.build(config, &caps, Shard { rank: 0, ranks, layers: 0..config.layers() })?;
        let Declared { model, state, uploads } =
            model::declare(config, &Source::Dummy, &build, device)?;
        let capacity = settings.capacity(&build, &state, &caps, uploads.weight_bytes())?;
        let state = State::alloc(state, capacity, device)?;
        state.fill(device)?;
        uploads.run(&Source::Dummy, device, &|_| {})?;

        let (rows, outputs, logits) = (build.step_rows, build.step_outputs, model.logits());
        let mut alloc =
            |count: u32, item_bytes: usize| device.alloc(u64::from(count) * item_bytes as u64);
        let batch = Batch {
            buffer: alloc(Batch::outputs_word(rows) + outputs, 4)?,
            outputs_word: Batch::outputs_word(rows),
            max_rows: rows,
            max_outputs: outputs,
            context_tokens: capacity.context_tokens,
            max_sequence_rows: rows,
        };
        let sample = Sample {
            batch,
            logits,
            draws: alloc(outputs, size_of::<Draw>())?,
            picks: alloc(outputs, size_of::<Pick>())?,
            alternatives: alloc(outputs * Sample::ALTERNATIVES, size_of::<Alternative>())?,
        };
        let mut rehearsal = Self { model, state, batch, sample, rng: Rng::with_seed(0) };
        rehearsal.fill(device)?;
        Ok(rehearsal)
    }

    /// Fills in what earlier steps and the other ranks would have.
    fn fill(&mut self, device: &mut dyn Backend) -> Result<()> {
        let Sample { batch, logits, draws, .. } = self.sample;
        let draw = Draw {
            temperature: 1.0,
            top_k: u32::MAX,
            top_p: 1.0,
            target: NO_TARGET,
            ..bytemuck::Zeroable::zeroed()
        };
        device.write(
            Queue::Compute,
            draws.at(0),
            bytemuck::cast_slice(&vec![draw; batch.max_outputs as usize]),
        )?;

        let (pages, slots) = (u64::from(self.state.capacity.pages), self.state.capacity.slots);
        let of_pool = |pool: Pool| (pool.buffer, pool.format, pages * u64::from(pool.page_rows));
        let of_ring = |ring: Ring, format| (ring.buffer, format, u64::from(slots * ring.rows));
        let floats = |width| RowFormat::new(Encoding::F32, width);
        let mut arrays =
            vec![(logits.buffer, floats(4), u64::from(batch.max_outputs * logits.width / 4))];
        for op in self.model.trunk(batch, &self.state) {
            match op {
                Op::RopeStore(op) => arrays.push(of_pool(op.pool)),
                Op::Append(op) => {
                    arrays.push(of_ring(op.window.ring, op.window.format));
                    for c in &op.compressors {
                        arrays
                            .extend([of_pool(c.pool), of_ring(c.tail, floats(c.projected.width))]);
                    }
                }
                _ => {}
            }
        }
        let formats: HashSet<_> = arrays.iter().map(|&(_, format, _)| format).collect();
        for format in formats {
            let (pattern, pattern_bytes) = self.pattern(format, device)?;
            for &(buffer, _, rows) in arrays.iter().filter(|array| array.1 == format) {
                let bytes = rows * u64::from(format.bytes());
                let piece = |at| Piece {
                    from: pattern.at(0),
                    to: buffer.at(at),
                    bytes: pattern_bytes.min(bytes - at),
                };
                let pieces: Vec<_> =
                    (0..bytes).step_by(pattern_bytes as usize).map(piece).collect();
                device.copy(Queue::Compute, &pieces)?;
            }
        }
        Ok(())
    }

    /// A buffer of random rows, and its bytes.
    fn pattern(&mut self, format: RowFormat, device: &mut dyn Backend) -> Result<(BufferId, u64)> {
        let (width, row_bytes) = (format.width as usize, format.bytes() as usize);
        let rows = DISTINCT_ROWS as usize;
        let mut bytes = vec![0; rows * row_bytes];
        let values = normal(&mut self.rng, rows * width, 1.0);
        values
            .chunks(width)
            .zip(bytes.chunks_mut(row_bytes))
            .for_each(|(values, row)| format.encode(values, row));
        let buffer = device.alloc(bytes.len() as u64)?;
        device.write(Queue::Compute, buffer.at(0), &bytes)?;
        Ok((buffer, bytes.len() as u64))
    }

    /// Describes the step to the device and returns its ops, from the embedding to the sample.
    /// Running them changes no position, so they can be run again.
    pub fn stage(&mut self, scene: Scene, device: &mut dyn Backend) -> Result<Vec<Op>> {
        let (capacity, sequences) = (self.state.capacity, scene.sequences());
        let pages = scene.context.div_ceil(self.state.shape.page_tokens);
        ensure!(scene.rows <= self.batch.max_rows, "it is longer than --chunked-prefill-size");
        ensure!(sequences <= capacity.slots, "it is more than --max-running-requests");
        ensure!(scene.context <= capacity.context_tokens, "it is beyond --context-length");
        ensure!(
            u64::from(sequences) * u64::from(pages) <= capacity.pages.into(),
            "the pool is too small"
        );
        let mut free: Vec<_> = (0..capacity.pages).collect();
        self.rng.shuffle(&mut free);
        for (slot, pages) in (0..sequences).zip(free.chunks(pages as usize)) {
            device.write(
                Queue::Compute,
                self.state.table_entry(slot, 0),
                bytemuck::cast_slice(pages),
            )?;
        }

        let rows = scene.rows(&mut self.rng, self.sample.logits.width);
        let outputs: Vec<_> = (scene.rows - sequences..scene.rows).collect();
        let header = BatchHeader { rows: scene.rows, outputs: sequences, unused: [0; 2] };
        let description = [bytemuck::bytes_of(&header), bytemuck::cast_slice(&rows)].concat();
        let Batch { buffer, outputs_word, .. } = self.batch;
        device.write(Queue::Compute, buffer.at(0), &description)?;
        device.write(
            Queue::Compute,
            buffer.at(u64::from(outputs_word) * 4),
            bytemuck::cast_slice(&outputs),
        )?;

        let max_sequence_rows = scene.rows / sequences;
        let batch =
            Batch { max_rows: scene.rows, max_outputs: sequences, max_sequence_rows, ..self.batch };
        let mut ops = [self.model.trunk(batch, &self.state), self.model.head(batch)].concat();
        if let Some(Op::ShareRows(shared)) = ops.iter().find(|op| matches!(op, Op::ShareRows(_))) {
            self.select_for_others(shared, &rows, device)?;
        }
        ops.retain(|op| !op.is_collective());
        ops.push(Op::Sample(Sample { batch, ..self.sample.clone() }));
        Ok(ops)
    }

    /// Gives every row a scattered selection of entries, as the rank that owns it would.
    fn select_for_others(
        &mut self,
        op: &ShareRows,
        rows: &[Row],
        device: &mut dyn Backend,
    ) -> Result<()> {
        const TOKENS_PER_ENTRY: u32 = 4;
        let mut selected = Vec::new();
        for row in rows {
            let gap = ((row.position + 1) / TOKENS_PER_ENTRY / op.row_words).max(1);
            selected.extend((0..op.row_words).map(|place| place * gap + self.rng.u32(..gap)));
        }
        Ok(device.write(Queue::Compute, op.buffer.at(0), bytemuck::cast_slice(&selected))?)
    }
}

/// The least that a decode step reads, with the experts that it really chooses.
pub fn decode_bytes(ops: &[Op], scene: Scene, device: &mut dyn Backend) -> Result<u64> {
    let mut bytes = 0;
    for run in ops.split_inclusive(|op| matches!(op, Op::Moe(_))) {
        let program = device.prepare(run)?;
        device.run(program)?;
        for op in run {
            bytes += match op {
                Op::Moe(Moe { shared: Some(shared), routed: Some(routed), .. }) => {
                    let list_bytes = u64::from(scene.rows * routed.per_token) * 4;
                    let chosen =
                        block_on(device.read(Queue::Compute, routed.chosen.at(0), list_bytes))?;
                    let (used, shape) =
                        (chosen.chunks(4).collect::<HashSet<_>>().len(), routed.experts.gate.shape);
                    3 * (shared.gate.shape.bytes()
                        + used as u64 * shape.bytes() / u64::from(shape.count))
                }
                Op::IndexScore(score) => {
                    bytes_read(op, score.tile.rows.len() as u32, scene.context)
                }
                _ => bytes_read(op, scene.rows, scene.context),
            };
        }
    }
    Ok(bytes)
}

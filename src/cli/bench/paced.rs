//! `weir bench worker`: a real worker whose model is a clock, so that overload, KV transfer and routing
//! can be measured at a GPU's pace on any machine.
//!
//! Its tokens mean nothing, but each depends on every page of its sequence, so state that is lost or
//! misplaced changes them. In place of a logprob it has the time at which its step ended. Masks and
//! penalties are ignored.

use std::{
    collections::HashMap,
    path::Path,
    sync::{LazyLock, mpsc},
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use clap::{Args, value_parser};
use futures_channel::mpsc::{UnboundedReceiver, unbounded};
use futures_util::StreamExt;

use crate::{
    cli::{
        serve::{self, ServeFlags},
        settings::Settings,
    },
    executor::{
        Done, ExecError, Executor, Input, Layout, LogitsUpdate, Output, PageId, Part,
        ScheduledSequence, SlotId, Ticket, Work,
    },
    model,
    request::Token,
};

const PAGE_TOKENS: usize = 256;
/// DeepSeek-V4-Flash's sizes, with FP8 entries and bf16 index keys.
pub const PAGE_BYTES: u64 = 1_150_000;
pub const SNAPSHOT_BYTES: u64 = 3_600_000;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Args)]
pub struct PacedFlags {
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    pub serve: ServeFlags,
}

#[derive(Args, Clone, Copy)]
pub struct Pace {
    /// The time of any step
    #[arg(long, value_name = "MS", default_value_t = 10)]
    pub step_ms: u32,

    /// The speed at which prompts add to that
    #[arg(long, value_name = "TOKENS", default_value_t = 30_000, value_parser = value_parser!(u32).range(1..))]
    pub prefill_tokens_per_second: u32,

    /// How many times smaller than DeepSeek-V4-Flash's its pages and snapshots are
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=500))]
    pub shrink_state: u64,
}

pub struct Sizes {
    pub pool_tokens: u64,
    pub context_tokens: u32,
    pub slots: u32,
    pub step_rows: u32,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { pool_tokens: 8 << 20, context_tokens: 512 << 10, slots: 256, step_rows: 8192 }
    }
}

pub fn run(flags: PacedFlags) -> anyhow::Result<()> {
    let (pace, device) = (flags.pace, flags.serve.device.memory.clone());
    serve::run_with(flags.serve, &Settings::default(), move |dir: &Path| {
        let config = model::Config::read(dir)?;
        let (chosen, usual) = (device.settings(&config)?, Sizes::default());
        let sizes = Sizes {
            pool_tokens: chosen.pool_tokens.unwrap_or(usual.pool_tokens),
            context_tokens: chosen.context_tokens.unwrap_or(usual.context_tokens),
            slots: chosen.slots.unwrap_or(usual.slots),
            step_rows: chosen.step_rows.unwrap_or(usual.step_rows),
        };
        Ok(Box::new(Paced::start(pace, &sizes, config.vocab())))
    })
}

fn layout(pace: Pace, sizes: &Sizes, vocab: u32) -> Layout {
    let pages = sizes.pool_tokens.div_ceil(PAGE_TOKENS as u64) as u32;
    let (slots, step_rows) = (sizes.slots, sizes.step_rows.max(sizes.slots));
    Layout {
        page_tokens: PAGE_TOKENS as u32,
        pages,
        slots,
        snapshots: 2 * slots + pages.div_ceil(64),
        page_bytes: PAGE_BYTES / pace.shrink_state,
        snapshot_bytes: SNAPSHOT_BYTES / pace.shrink_state,
        slot_bytes: SNAPSHOT_BYTES / pace.shrink_state,
        context_tokens: sizes.context_tokens.min(pages.saturating_mul(PAGE_TOKENS as u32)),
        vocab,
        step_rows,
        step_outputs: step_rows,
        decode_rows: 1,
        fingerprint: blake3::derive_key("weir paced model v1", &pace.shrink_state.to_le_bytes()),
        former_fingerprint: None,
    }
}

/// How long ago the step that made `token` ended, in this process.
pub fn age(token: &Token) -> Duration {
    EPOCH.elapsed().saturating_sub(Duration::from_secs_f32(-token.logprob))
}

fn stamp(done: &mut Done) {
    if let Done::Step(outputs) = done {
        let now = EPOCH.elapsed().as_secs_f32();
        outputs.iter_mut().flat_map(|output| &mut output.tokens).for_each(|t| t.logprob = -now);
    }
}

/// Finished work, and how long it is to take.
type Timed = (Ticket, Done, Duration);

/// Does all work when it is submitted, and reports it in that order when its time has passed.
pub struct Paced {
    layout: Layout,
    pace: Pace,
    /// A row is a digest of its page's tokens up to itself.
    pages: HashMap<PageId, [u64; PAGE_TOKENS]>,
    slots: HashMap<SlotId, Slot>,
    /// A step that waits to be steered.
    held: Option<Timed>,
    clock: mpsc::Sender<(Instant, Timed)>,
    finished: UnboundedReceiver<(Ticket, Done)>,
}

#[derive(Default)]
struct Slot {
    table: Vec<PageId>,
    position: usize,
    last_sample: u32,
}

impl Paced {
    pub fn start(pace: Pace, sizes: &Sizes, vocab: u32) -> Self {
        let ((clock, timed), (finish, finished)) =
            (mpsc::channel::<(Instant, Timed)>(), unbounded());
        thread::spawn(move || {
            let mut due = Instant::now();
            for (submitted, (ticket, mut done, takes)) in timed {
                due = due.max(submitted) + takes;
                thread::sleep(due.saturating_duration_since(Instant::now()));
                stamp(&mut done);
                _ = finish.unbounded_send((ticket, done));
            }
        });
        let (pages, slots) = Default::default();
        Self { layout: layout(pace, sizes, vocab), pace, pages, slots, held: None, clock, finished }
    }

    /// Also returns how many rows of prompt that was.
    fn advance(&mut self, sequence: ScheduledSequence) -> (Output, usize) {
        let slot = self.slots.entry(sequence.slot).or_default();
        slot.table.truncate(sequence.first_page as usize);
        slot.table.extend(sequence.pages);
        let (rows, mut ids, sample) = match sequence.input {
            Input::Known { position, tokens, score, sample, .. } => {
                slot.position = position as usize;
                (tokens, score, sample)
            }
            Input::Continue { .. } => (vec![slot.last_sample], Vec::new(), true),
        };
        for &token in &rows {
            let (page, row) = (slot.position / PAGE_TOKENS, slot.position % PAGE_TOKENS);
            let page = self.pages.entry(slot.table[page]).or_insert([0; PAGE_TOKENS]);
            page[row] = mix(row.checked_sub(1).map_or(0, |before| page[before]), token.into());
            slot.position += 1;
        }
        if sample {
            let last_rows = (0..slot.position.div_ceil(PAGE_TOKENS)).map(|page| {
                let rows = (slot.position - page * PAGE_TOKENS).min(PAGE_TOKENS);
                self.pages.get(&slot.table[page]).map_or(0, |page| page[rows - 1])
            });
            slot.last_sample = (last_rows.fold(0, mix) % u64::from(self.layout.vocab)) as u32;
            ids.push(slot.last_sample);
        }
        let tokens = ids.into_iter().map(|id| Token { id, ..Token::default() }).collect();
        (Output { tokens, ..Output::default() }, rows.len() - 1)
    }

    fn export(&self, part: Part) -> Vec<u8> {
        let Part::Page(id) = part else { return vec![0; self.layout.snapshot_bytes as usize] };
        let mut bytes = vec![0; self.layout.page_bytes as usize];
        if let Some(rows) = self.pages.get(&id) {
            bytes[..size_of_val(rows)].copy_from_slice(bytemuck::cast_slice(rows));
        }
        bytes
    }

    fn import(&mut self, part: Part, bytes: &[u8]) {
        if let Part::Page(id) = part {
            self.pages.insert(id, bytemuck::pod_read_unaligned(&bytes[..8 * PAGE_TOKENS]));
        }
    }
}

fn mix(state: u64, value: u64) -> u64 {
    fastrand::Rng::with_seed(state.rotate_left(17) ^ value).u64(..)
}

impl Executor for Paced {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn submit(&mut self, ticket: Ticket, work: Work) {
        let (mut takes, mut waits_for_logits_updates) = (Duration::ZERO, false);
        let done = match work {
            Work::Step(step) => {
                let (outputs, rows): (_, Vec<_>) =
                    step.sequences.into_iter().map(|sequence| self.advance(sequence)).unzip();
                let prefill = Duration::from_secs(rows.iter().sum::<usize>() as u64);
                takes = Duration::from_millis(self.pace.step_ms.into())
                    + prefill / self.pace.prefill_tokens_per_second;
                waits_for_logits_updates = step.waits_for_logits_updates;
                Done::Step(outputs)
            }
            Work::Export(parts) => Done::Exported(parts.iter().map(|&p| self.export(p)).collect()),
            Work::Import(parts) => {
                parts.iter().for_each(|(part, bytes)| self.import(*part, bytes));
                Done::Moved
            }
            Work::Snapshot { .. } | Work::Restore { .. } => Done::Moved,
        };
        if waits_for_logits_updates {
            self.held = Some((ticket, done, takes));
        } else {
            _ = self.clock.send((Instant::now(), (ticket, done, takes)));
        }
    }

    fn process_logits(&mut self, _: Vec<LogitsUpdate>) {
        _ = self.held.take().map(|step| self.clock.send((Instant::now(), step)));
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Ticket, Done), ExecError>> {
        let stopped = || ExecError("the clock's thread has stopped".into());
        self.finished.poll_next_unpin(cx).map(|finished| finished.ok_or_else(stopped))
    }
}

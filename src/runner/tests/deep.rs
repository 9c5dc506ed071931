//! The last tokens of the longest contexts, at Flash's dimensions, against transformers.
//!
//! Both start from the synthetic state that `tests/oracle/deep.py` describes.

use std::sync::Arc;

use super::goldens::{Golden, Stored, Tap, Tapped, made_by_oracle};
use super::harness::{Drive, On, builders_for, exact, known, rounded};
use super::oracle::{EXACT, ROUNDED, error, read};
use crate::backend::Queue;
use crate::backend::cuda::tests::alone_under_ptxsim;
use crate::executor::{Executor, PageId, Part, ScheduledSequence, SlotId, Work};
use crate::ops::{Encoding, RowFormat};
use crate::request::SamplingParams;
use crate::runner::{Runner, Settings};

const PAGE_TOKENS: u32 = 256;
const HALF_MILLION: u32 = 1 << 19;
/// So many pages that even in the pool of bf16 index keys the last begin past 4 GiB.
const SPREAD_PAGES: u32 = 300_000;

/// Rows of eighths, as a cache stores them.
fn stored_rows(eighths: &[i8], format: RowFormat) -> Vec<u8> {
    let width = format.width as usize;
    let mut rows = vec![0; eighths.len() / width * format.bytes() as usize];
    for (eighths, row) in eighths.chunks(width).zip(rows.chunks_mut(format.bytes() as usize)) {
        format.encode(&eighths.iter().map(|&e| f32::from(e) / 8.0).collect::<Vec<_>>(), row);
    }
    rows
}

/// Imports the state of the three layers, whose ratios are 0, 4 and 128.
fn import_state(runner: &mut Runner, file: &Stored, settings: &Settings, pages: &[PageId]) {
    let kv = RowFormat::with_rotary(settings.kv, 512, 64);
    let index = RowFormat::new(settings.index_keys, 128);
    let bank = stored_rows(&file.items("entries"), kv);
    let bank: Vec<_> = bank.chunks(kv.bytes() as usize).collect();
    let entries = |page: usize, rows: usize| {
        (page * rows..).take(rows).map(|i| bank[i % bank.len()]).collect::<Vec<_>>().concat()
    };
    let mut keys = stored_rows(&file.items("index_keys"), index);
    keys.resize(keys.len() + index.bytes() as usize, 0xff);
    for (page, keys) in keys.chunks(64 * index.bytes() as usize).enumerate() {
        let bytes = [&entries(page, 64), keys, &entries(page, 2)].concat();
        runner.finish(Work::Import(vec![(Part::Page(pages[page]), Arc::new(bytes))]));
    }

    let window = stored_rows(&file.items("window"), kv);
    let [of_4, of_index, of_128] = ["tail.4", "tail.index", "tail.128"].map(|t| file.items(t));
    let mut bytes =
        [&window, &window, &of_4, &of_index, &window, &of_128].map(|ring| &ring[..]).concat();
    bytes.resize(runner.layout().slot_bytes as usize, 0);
    let slot = Part::Slot { slot: SlotId(0), tokens: runner.layout().context_tokens - 4 };
    runner.finish(Work::Import(vec![(slot, Arc::new(bytes))]));
}

/// Decodes with the golden's entries, and also compares the engine's own choice of them.
fn check(on: On, settings: Settings, context: u32, pool_pages: u32) {
    let Some(dir) = made_by_oracle(&[
        "make_checkpoint.py {} --preset slice --set compress_ratios=[0,4,128,0] \
         --set n_routed_experts=6 --set num_hash_layers=3",
        "deep.py {} 524288 1048576",
    ]) else {
        return;
    };
    let Some(devices) = on.open(1, false) else { return };
    let stem = dir.join(format!("deep-{context}"));
    let settings = Settings {
        context_tokens: Some(context),
        pool_tokens: Some(u64::from(pool_pages * PAGE_TOKENS)),
        slots: Some(1),
        step_rows: Some(1),
        ..settings
    };
    let (golden, (mut builders, source)) =
        (Golden::read(&stem), builders_for(&dir, &settings, devices).unwrap());
    let mut builder = builders.remove(0);
    let taps: Vec<_> =
        golden.choices.iter().map(|choices| Tap::alloc(choices, 1, &mut *builder.device)).collect();
    let (logits, model) = (builder.declared.model.logits(), builder.declared.model);
    builder.declared.model = Box::new(Tapped { model, taps: taps.clone(), forced: true });
    let mut runner = builder.build(&source, &|_| ()).unwrap();

    // Spread over the whole pool, with the sequence's end, which is written, at the pool's end.
    let used = context / PAGE_TOKENS;
    let mut pages: Vec<_> = (1..=used).map(|i| PageId(i * (pool_pages / used) - 1)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut pages[..used as usize - 1]);
    import_state(&mut runner, &Stored::read(&stem), &settings, &pages);

    let is_exact = settings.kv == Encoding::F32;
    for (row, position) in (context - 4..context).enumerate() {
        let want = |table: usize| {
            let choices = &golden.choices[table];
            &choices.rows[row * choices.width..][..choices.width]
        };
        for (table, tap) in taps.iter().enumerate() {
            let bytes = bytemuck::cast_slice(want(table));
            runner.device.write(Queue::Compute, tap.golden.at(0), bytes).unwrap();
        }
        let input = known(position as usize, &golden.tokens[row..=row], true);
        let sequence = runner.sequence(0, input, SamplingParams::default());
        runner.step(vec![ScheduledSequence { pages: pages.clone(), ..sequence }]);

        let vocab = logits.width as usize;
        let got = read::<f32>(&mut runner, logits.buffer, vocab);
        let error = error((&got, &golden.logits[row * vocab..][..vocab]));
        let index = golden.choices.iter().position(|choices| !choices.of_experts).unwrap();
        let own = read::<u32>(&mut runner, taps[index].own, 512);
        let missed = want(index).iter().filter(|entry| !own.contains(entry)).count();
        eprintln!("{on:?} at {position}: error {error:.2e}, {missed} of 512 entries differ");
        assert!(error <= if is_exact { EXACT.forced_max } else { ROUNDED.forced_max });
        // Rounding the layer before to FP8 moves scores by a few hundredths of their spread.
        assert!(missed <= if is_exact { 1 } else { 51 });
    }
}

#[test]
#[ignore = "full run"]
fn the_cpu_matches_in_f32_at_the_end_of_half_a_million_tokens() {
    check(On::Cpu, exact(), HALF_MILLION, 2048);
}

#[test]
#[ignore = "full run"]
fn the_cpu_matches_in_f32_at_the_end_of_a_million_tokens() {
    check(On::Cpu, exact(), 2 * HALF_MILLION, 4096);
}

/// A pool must fit one binding, so no offset passes 4 GiB here.
#[test]
#[ignore = "full run"]
fn wgpu_matches_at_the_end_of_half_a_million_tokens() {
    check(On::Wgpu, rounded(), HALF_MILLION, 2048);
}

#[test]
#[ignore = "full run"]
fn cuda_matches_at_the_end_of_half_a_million_tokens_with_pages_past_4_gib() {
    if alone_under_ptxsim(|child| child.env("PTXSIM_MEMORY_MB", "32768")) {
        check(On::Cuda, rounded(), HALF_MILLION, SPREAD_PAGES);
    }
}

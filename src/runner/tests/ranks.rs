//! What several ranks do that one does not: divide the indexer, overlap their all-reduces, and
//! fail.

use std::future::poll_fn;
use std::path::Path;

use super::goldens::made_by_oracle;
use super::harness::{Drive, On, builders_for, known, on_backends, rounded, text, tiny, warm};
use crate::backend::tally;
use crate::executor::{Executor, Input, Output, Step, Ticket, Work};
use crate::model::{Algorithm, Model, Speculation, State};
use crate::ops::{Batch, Op};
use crate::runner::programs::Buffers;
use crate::runner::{Ranks, RunnerBuilder, Settings};

/// Prefills of odd and even sizes beside a decoding sequence, cut inside and between sequences.
fn mixed_steps(
    on: On,
    dir: &Path,
    settings: &Settings,
    min_overlap_rows: u32,
) -> Option<Vec<Output>> {
    let (mut builders, source) = builders_for(dir, settings, on.open(2, true)?).unwrap();
    builders.iter_mut().for_each(|builder| builder.min_overlap_rows = min_overlap_rows);
    let mut ranks = Ranks::start(builders, &source, &|_| ()).unwrap();
    let (prompt, drafts) = (text(3, 140), ranks.layout().decode_rows - 1);
    let decode = || Input::Continue { drafts };
    let steps = [
        vec![(0, known(0, &prompt[..32], true)), (1, known(0, &prompt[..31], false))],
        vec![(0, decode()), (1, known(31, &prompt[31..85], false))],
        vec![(1, known(85, &prompt[85..], true)), (0, decode())],
        vec![(1, decode())],
    ];
    let run = |step: Vec<_>| {
        let sequences = step.into_iter().map(|(slot, input)| ranks.sequence(slot, input, warm(1)));
        ranks.step_drafting(sequences.collect(), drafts)
    };
    Some(steps.into_iter().flat_map(run).collect())
}

fn assert_overlap_changes_no_bit(on: On, dir: &Path, speculation: Option<Speculation>) {
    let settings = Settings { slots: Some(2), step_rows: Some(64), speculation, ..rounded() };
    let Some(whole) = mixed_steps(on, dir, &settings, u32::MAX) else { return };
    assert_eq!(format!("{:?}", mixed_steps(on, dir, &settings, 48).unwrap()), format!("{whole:?}"));
}

#[test]
fn an_overlapped_step_has_the_bits_and_the_drafts_of_a_whole_one() {
    let mtp = Speculation { algorithm: Algorithm::Mtp, drafts: 2, block_rows: 1 };
    assert_overlap_changes_no_bit(On::Cpu, &tiny(), Some(mtp));
}

#[test]
#[ignore = "full run"]
fn two_batch_overlap_ends_where_dspark_begins_to_tap_and_changes_no_bit() {
    let Some(dir) = made_by_oracle(&["make_checkpoint.py {} --drafter dspark"]) else { return };
    let dspark = Speculation { algorithm: Algorithm::DSpark, drafts: 2, block_rows: 5 };
    assert_overlap_changes_no_bit(On::Cpu, &dir, Some(dspark));
}

on_backends!(#[ignore = "full run"] two_batch_overlap_changes_no_bit: wgpu = Wgpu, cuda = Cuda => |on| {
    assert_overlap_changes_no_bit(on, &tiny(), None);
});

/// What `ops` makes of each of two ranks' models, and of the batch at its largest.
fn ops_of_ranks(ops: impl Fn(&dyn Model, Batch, &State) -> Vec<Op>) -> Vec<Vec<Op>> {
    let (builders, _) = builders_for(&tiny(), &rounded(), On::Cpu.open(2, false).unwrap()).unwrap();
    let of_rank = |RunnerBuilder { mut device, declared, capacity, layout, .. }: RunnerBuilder| {
        let state = State::alloc(declared.state, capacity, &mut *device).unwrap();
        ops(&*declared.model, Buffers::alloc(&layout, &mut *device).unwrap().batch, &state)
    };
    builders.into_iter().map(of_rank).collect()
}

#[test]
fn each_row_is_scored_by_one_rank_unless_it_decodes_alone() {
    const INDEXED_LAYERS: usize = 2;
    for (max_rows, max_sequence_rows, scorers) in [(251, 251, 1), (2, 1, 1), (1, 1, 2), (4, 3, 2)] {
        let ranks = ops_of_ranks(|model, batch, state| {
            model.trunk(Batch { max_rows, max_sequence_rows, ..batch }, state)
        });
        let mut scored = vec![0; max_rows as usize];
        for op in ranks.iter().flatten() {
            if let Op::IndexScore(op) = op {
                op.tile.rows.clone().for_each(|row| scored[row as usize] += 1);
            }
        }
        assert!(scored.iter().all(|&count| count == INDEXED_LAYERS * scorers), "{scored:?}");
    }
}

/// The CPU and ptxsim finish an all-reduce at once, so only this test can see a race with one.
#[test]
fn every_overlapped_all_reduce_has_work_beside_it_that_leaves_its_rows_alone() {
    let overlapped =
        |model: &dyn Model, batch, state: &State| model.overlapped_trunk([batch; 2], batch, state);
    let ops =
        ops_of_ranks(|model, batch, state| overlapped(model, batch, state).unwrap().ops).remove(0);
    let mut all_reduces = 0;
    for (index, op) in ops.iter().enumerate() {
        let Op::OverlappedAllReduce(all_reduce) = op else { continue };
        let beside: Vec<_> = ops[index + 1..].iter().take_while(|op| !op.is_collective()).collect();
        assert!(!beside.is_empty() || index + 1 == ops.len());
        assert!(
            !format!("{beside:?}").contains(&format!("{:?}", all_reduce.x.buffer)),
            "op {index}"
        );
        all_reduces += 1;
    }
    // The embedding's, and two in each of four layers.
    assert_eq!(all_reduces, 2 * 9);
}

#[test]
fn a_rank_that_fails_is_named_with_its_own_cause_while_the_others_wait_for_it() {
    let (builders, source) =
        builders_for(&tiny(), &rounded(), On::Cpu.open(4, false).unwrap()).unwrap();
    let build = |builder: RunnerBuilder| builder.build(&source, &|_| ()).unwrap();
    let mut runners: Vec<_> = builders.into_iter().map(build).collect();
    // The real device stays open, so the other ranks wait for it in their first all-reduce.
    let lost = std::mem::replace(&mut runners[2].device, tally::open("GPU", 0));
    let mut ranks = Ranks::spawn(runners).unwrap();
    let sequences = vec![ranks.sequence(0, known(0, &[5], true), warm(1))];
    ranks.submit(Ticket(0), Work::Step(Step { sequences, ..Step::default() }));
    let error = pollster::block_on(poll_fn(|cx| ranks.poll(cx))).unwrap_err();
    assert_eq!(error.0, "rank 2 failed: a planned device runs nothing");
    drop(lost);
}

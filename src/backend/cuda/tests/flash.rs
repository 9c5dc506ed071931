//! Every launch of one rank's whole step of DeepSeek-V4-Flash, planned without its weights.

use std::path::Path;

use super::or_skip;
use super::planner::RTX_PRO_6000;
use crate::backend::cuda::lower::{Plan, Target};
use crate::backend::tally;
use crate::model::{self, Build, Capacity, Config, Shard, Source, State};
use crate::ops::{Batch, BufferId, Encoding};

const LAYERS: u32 = 43;
const CONTEXT_TOKENS: u32 = 1 << 19;

/// Planning fails if any launch is over sm_120's limits on grids, threads or shared memory.
fn plan(max_rows: u32, max_sequence_rows: u32, deterministic: bool) -> Option<Plan> {
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/deepseek-v4-flash");
    let config = or_skip(Config::read(&release))?;
    let build = Build {
        shard: Shard { rank: 0, ranks: 4, layers: 0..LAYERS },
        kv: Encoding::Fp8,
        index_keys: Encoding::Bf16,
        page_tokens: 256,
        step_rows: 8192,
        step_outputs: 256,
        context_tokens: CONTEXT_TOKENS,
        drafter: None,
    };
    let mut card = tally::open("RTX PRO 6000", 95 << 30);
    let declared = model::declare(&config, &Source::Dummy, &build, &mut *card).unwrap();
    let capacity =
        Capacity { pages: 32_768, slots: 256, context_tokens: CONTEXT_TOKENS, slack_rows: 1 };
    let state = State::alloc(declared.state, capacity, &mut *card).unwrap();
    let batch = Batch {
        buffer: BufferId(0),
        outputs_word: 0,
        max_rows,
        max_outputs: max_rows.min(build.step_outputs),
        context_tokens: CONTEXT_TOKENS,
        max_sequence_rows,
    };
    let ops = [declared.model.trunk(batch, &state), declared.model.head(batch)].concat();
    Some(
        Plan::new(&ops, Target { ranks: 4, deterministic, ..RTX_PRO_6000 }, &Default::default())
            .unwrap(),
    )
}

#[test]
fn the_largest_steps_fit_sm_120_with_under_a_gibibyte_of_scratch() {
    const MAX_ARGUMENT_BYTES: usize = 4096;
    for (rows, sequence_rows) in [(1, 1), (256, 1), (8192, 8192)] {
        for deterministic in [false, true] {
            let Some(plan) = plan(rows, sequence_rows, deterministic) else { return };
            // Kernels index scratch memory with 32 bits.
            assert!(plan.scratch_bytes < 1 << 30, "{} bytes for {rows} rows", plan.scratch_bytes);
            assert!(plan.launches().all(|launch| launch.args.bytes() <= MAX_ARGUMENT_BYTES));
        }
    }
}

#[test]
fn the_layers_of_a_decode_step_average_at_most_14_launches() {
    // The embedding, and the head's norm, product and join.
    const OUTSIDE_LAYERS: u32 = 4;
    for rows in [1, 16, 256] {
        let Some(plan) = plan(rows, 1, false) else { return };
        let launches = plan.launches().count() as u32;
        eprintln!("{rows} rows: {launches} launches, {} scratch bytes", plan.scratch_bytes);
        assert!(launches - OUTSIDE_LAYERS <= 14 * LAYERS, "{launches} launches for {rows} rows");
    }
}

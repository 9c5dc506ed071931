//! Benchmarks of the real serving code at the sizes of DeepSeek-V4-Flash, with no model behind it.

pub mod burst;
pub mod scheduler;

use super::paced::{PAGE_BYTES, SNAPSHOT_BYTES};
use crate::{
    executor::{Done, Input, Layout, Output, Part, Step, Work},
    request::{Request, Token},
    scheduler::Sequence,
};

const BATCH: u32 = 256;
/// The device pool of one worker on four 96 GB GPUs.
const POOL_TOKENS: u32 = 8 << 20;

fn flash_layout(pool_tokens: u32) -> Layout {
    let pages = pool_tokens / 256;
    Layout {
        page_tokens: 256,
        pages,
        slots: BATCH,
        snapshots: 2 * BATCH + pages / 64,
        page_bytes: PAGE_BYTES,
        snapshot_bytes: SNAPSHOT_BYTES,
        slot_bytes: 15_400_000,
        context_tokens: pool_tokens,
        vocab: u32::MAX,
        step_rows: 8192,
        step_outputs: BATCH,
        decode_rows: 1,
        fingerprint: [0; 32],
        former_fingerprint: None,
    }
}

/// A prompt that starts every longer one of its `topic`, and shares nothing with others.
fn sequence(layout: &Layout, topic: u32, length: usize, max_new_tokens: u32) -> Sequence {
    let request = Request { prompt: vec![topic; length], max_new_tokens, ..Request::default() };
    Sequence::new(request, layout, &|_| Err("no grammars".into())).expect("a valid request")
}

/// The result of `work`, in which every token is 0 and each exported part has `size` zeros.
fn finish(work: &Work, size: impl Fn(Part) -> u64) -> Done {
    match work {
        Work::Step(Step { sequences, .. }) => {
            let outputs = sequences.iter().map(|sequence| {
                let samples = !matches!(sequence.input, Input::Known { sample: false, .. });
                Output { tokens: vec![Token::default(); samples.into()], ..Output::default() }
            });
            Done::Step(outputs.collect())
        }
        Work::Export(parts) => {
            Done::Exported(parts.iter().map(|&part| vec![0; size(part) as usize]).collect())
        }
        _ => Done::Moved,
    }
}

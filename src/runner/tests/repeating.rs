//! A decode step can be thrown away and its first row computed again, as it is after a late mask.

use super::harness::{Drive, On, drafting, known, on_backends, rounded, start, text, tiny, warm};
use crate::executor::{Executor, Input};
use crate::model::Algorithm;
use crate::runner::Settings;

/// Each token comes from a repeated row. The step that it replaces samples with another seed, so
/// it leaves another token on the device, and accepts other drafts.
fn check(on: On, settings: &Settings, prompt_tokens: usize, count: usize) {
    let Some(devices) = on.open(1, true) else { return };
    let mut ranks = start(&tiny(), settings, devices);
    let (prompt, drafts) = (text(4, prompt_tokens), ranks.layout().decode_rows - 1);
    let wanted = ranks.generate(0, (0, &prompt), count, warm(1));
    let mut step = |input, seed| {
        let sequence = ranks.sequence(1, input, warm(seed));
        ranks.step_drafting(vec![sequence], drafts).remove(0).tokens
    };
    let mut made = step(known(0, &prompt, true), 1);
    while made.len() < count {
        step(Input::Continue { drafts }, 2);
        let last = made[made.len() - 1].id;
        made.extend(step(known(prompt.len() + made.len() - 1, &[last], true), 1));
    }
    assert_eq!(made, wanted);
}

// The rows cross the end of a window, of a page and of entries of both ratios.
on_backends!(a_repeated_row_keeps_every_bit: cpu = Cpu, wgpu = Wgpu => |on| {
    check(on, &rounded(), 252, 8);
    check(on, &drafting(&tiny(), Algorithm::Mtp, rounded()), 252, 8);
});

#[test]
#[ignore = "full run"]
fn a_repeated_row_keeps_every_bit_on_cuda() {
    check(On::Cuda, &rounded(), 5, 5);
    check(On::Cuda, &drafting(&tiny(), Algorithm::Mtp, rounded()), 5, 5);
}

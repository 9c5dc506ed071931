//! Grammars whose masks come late. Every output is also compared with its solo run.

use super::{Queue, STEP_TIME, ToyWorker, prompt, request, toy, toy_worker};
use crate::{
    executor::Layout,
    request::{Cause, Grammar, Request},
    scheduler::{Config, RequestId},
};

/// A worker whose masks come only when the test lets them, with a plain stream and one of 200 letters.
fn two_streams(decode_rows: u32) -> (ToyWorker, [RequestId; 2]) {
    let layout = Layout { decode_rows, ..toy::layout(200, 2, 32) };
    let mut sim = toy_worker(layout, Config::default());
    sim.ask(request(prompt(9, 3), 9));
    sim.mask_jobs = Some(Default::default());
    let grammar = Some(Grammar::from_lark("start: /[A-Z]{200}/"));
    let letters = Request { grammar, client: 1, ..request(prompt(1, 6), 200) };
    let ids = [request(prompt(0, 6), 400), letters].map(|request| sim.send(request));
    (sim, ids)
}

/// Finishes any step, after the deadline for its masks if it waits for any.
fn step_without_masks(sim: &mut ToyWorker) {
    while !sim.run(Queue::Ordered) {
        let Some(deadline) = sim.scheduler.next_deadline() else { return };
        sim.now = deadline;
        sim.react();
    }
}

#[test]
fn a_mask_that_never_comes_holds_up_one_step_of_the_other_stream() {
    let (mut sim, [plain, letters]) = two_streams(1);
    let mut waits = 0;
    while sim.clients[&plain].cause.is_none() {
        waits += u32::from(sim.executor.head(Queue::Ordered).is_none());
        step_without_masks(&mut sim);
    }
    assert_eq!((waits, sim.clients[&letters].tokens.len()), (1, 1));
    sim.drain();
    assert_eq!(sim.clients[&letters].cause, Some(Cause::Length));
}

#[test]
fn a_late_mask_changes_no_token_with_or_without_drafts() {
    let mut repeated_steps = [0; 5];
    for (decode_rows, seed) in [1, 4].into_iter().flat_map(|rows| (0..8).map(move |s| (rows, s))) {
        let (mut sim, [_, letters]) = two_streams(decode_rows);
        let mut random = fastrand::Rng::with_seed(seed);
        while sim.clients[&letters].cause.is_none() && sim.clients[&letters].tokens.len() < 100 {
            step_without_masks(&mut sim);
            if random.u8(..4) > 0 {
                sim.finish_masks();
                sim.react();
            }
        }
        sim.drain();
        let reply = &sim.clients[&letters];
        assert_eq!((reply.tokens.len(), reply.record.times_preempted), (200, 0));
        repeated_steps[decode_rows as usize] += sim.executor.model.repeated_steps;
    }
    assert!(repeated_steps[1] > 20 && repeated_steps[4] > 20, "{repeated_steps:?}");
}

#[test]
fn masks_that_come_in_time_cost_no_step() {
    let (mut sim, [plain, letters]) = two_streams(1);
    sim.run_until(|sim| sim.clients[&letters].cause.is_some());
    assert!(sim.clients[&plain].tokens.len() <= 202 && sim.executor.model.repeated_steps == 0);
}

#[test]
fn a_step_with_a_prompt_waits_longer_for_masks() {
    let mut sim = toy_worker(toy::layout(400, 2, 64), Config::default());
    let grammar = Some(Grammar::from_lark("start: /[A-Z]{200}/"));
    let letters = sim.send(Request { grammar, ..request(prompt(1, 6), 200) });
    sim.run_until(|sim| sim.clients[&letters].tokens.len() == 9);
    sim.send(request(prompt(0, 1200), 1));
    sim.run_until(|sim| sim.clients[&letters].tokens.len() == 12);
    sim.mask_jobs = Some(Default::default());
    // Each step takes over seven times as long as one that only decodes.
    while sim.clients[&letters].tokens.len() < 22 {
        sim.run_in_time_to(sim.now + 3 * STEP_TIME);
        sim.finish_masks();
        sim.react();
    }
    assert_eq!(sim.executor.model.repeated_steps, 0);
}

#[test]
fn the_job_of_a_request_that_has_gone_is_not_wanted() {
    let (mut sim, [_, letters]) = two_streams(1);
    (0..9).for_each(|_| step_without_masks(&mut sim));
    let is_wanted = |sim: &ToyWorker| sim.mask_jobs.as_ref().unwrap()[0].is_wanted();
    assert!(is_wanted(&sim));
    sim.cancel(letters);
    assert!(!is_wanted(&sim));
}

//! Steps that yield several tokens. Every output is also compared with its solo run.

use super::{ToyWorker, prompt, request, toy, toy_worker};
use crate::{
    executor::{Input, Layout, Step},
    request::{Cause, Grammar, Request},
    scheduler::Config,
};

fn speculating() -> ToyWorker {
    toy_worker(Layout { decode_rows: 4, ..toy::layout(64, 4, 32) }, Config::default())
}

#[test]
fn a_step_with_drafts_is_queued_behind_one_whose_drafts_are_not_yet_verified() {
    let mut sim = speculating();
    sim.send(request(prompt(1, 6), 100));
    let has_drafts =
        |step: &&Step| matches!(step.sequences[0].input, Input::Continue { drafts: 1.. });
    sim.run_until(|sim| sim.executor.steps().filter(has_drafts).count() == 2);
    sim.drain();
    let drafts = sim.scheduler.status().drafts;
    assert!(drafts.rounds + drafts.accepted == 99 && drafts.rounds < 60, "{drafts:?}");
    assert!(drafts.accepted < drafts.verified, "{drafts:?}");
}

#[test]
fn the_next_turn_resumes_from_the_last_boundary_that_drafts_crossed() {
    for new_tokens in 10..30 {
        let mut sim = speculating();
        let conversation =
            sim.ask(request(prompt(new_tokens.into(), 6), new_tokens)).conversation();
        let computed = conversation.len() as u32 - 1;
        assert_eq!(sim.ask(request(conversation, 1)).cached().device, computed / 4 * 4);
    }
}

#[test]
fn a_grammar_that_fails_behind_a_draft_fails_after_the_same_token() {
    let mut sim = speculating();
    for allowed in 1..20 {
        // No token of the toy vocabulary is a `y` or a `z`.
        let lark = format!("start: /[\\x00-\\x62]{{{allowed}}}[y-z]/");
        let request =
            Request { grammar: Some(Grammar::from_lark(lark)), ..request(prompt(allowed, 6), 40) };
        let reply = sim.ask(request);
        assert_eq!((reply.cause, reply.tokens.len() as u64), (Some(Cause::GrammarFailed), allowed));
    }
    assert!(sim.executor.model.has_accepted_processed_draft);
}

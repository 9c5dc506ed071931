//! Clients that give up. People cancel at any moment; a timeout shows as many leaving at one age.

use super::{Sign, peak};
use crate::{
    doctor::{
        case::{Case, Span, Subject, bounds, episodes},
        report::{Advice, Fault},
        words::{round_up, span},
    },
    request::Cause,
    telemetry::record::{Millis, Outcome, Passage, SECOND},
};

const FEWEST: usize = 4;
const SHORTEST_TIMEOUT: Millis = SECOND / 2;
/// Departures are compared in groups of this many, which lie at most `GAP` apart.
const GROUP: usize = 64;
const GAP: Millis = 60 * SECOND;

/// The time of its leaving, where it left, and the request.
pub type Timeout<'a> = (Millis, (&'a Subject<'a>, &'a Passage));

/// In order of time.
pub fn timeouts<'a>(case: &'a Case<'a>) -> Vec<Timeout<'a>> {
    let gone = case.fronts().flat_map(|front| {
        let gone = front
            .run
            .endings()
            .filter(|(_, e)| e.cause == Cause::ClientGone && !e.request.is_remote_prefill);
        gone.map(move |(at, ended)| (at, (front, &ended.request)))
    });
    let mut gone: Vec<Timeout> =
        gone.filter(|(_, (_, r))| r.total_ms >= SHORTEST_TIMEOUT).collect();
    gone.sort_by_key(|(at, _)| *at);
    let mut timeouts = Vec::new();
    for episode in episodes(&gone, GAP) {
        for (index, departure) in episode.iter().enumerate() {
            let around = index.saturating_sub(GROUP / 2)..episode.len().min(index + GROUP / 2);
            if stands_out(departure.1.1.total_ms, &episode[around]) {
                timeouts.push(*departure);
            }
        }
    }
    timeouts
}

/// Whether far more left at this age than at ages around it.
fn stands_out(age: Millis, others: &[Timeout]) -> bool {
    let within =
        |slack| others.iter().filter(|(_, (_, r))| (r.total_ms - age).abs() <= slack).count();
    let (same, similar) = (within(50 + age / 100), within(age / 2));
    same >= FEWEST && same >= 2 * (similar - same.min(similar))
}

pub fn find(case: &Case, timeouts: &[Timeout]) -> Vec<Sign> {
    // One at a time, each waits out the timeout before the next can.
    let gap = 10 * SECOND + peak(timeouts.iter().map(|(_, (_, request))| request.total_ms));
    let finished = case.requests(&(case.since..=case.now));
    let finished = finished.filter(|(_, ended)| Outcome::of(ended.cause) == Outcome::Finished);
    let longest = peak(finished.map(|(_, ended)| ended.request.total_ms));
    episodes(timeouts, gap)
        .filter(|episode| episode.len() >= FEWEST)
        .map(|episode| describe(case, episode, longest))
        .collect()
}

/// `longest` is the time of the slowest request that finished.
fn describe(case: &Case, episode: &[Timeout], longest: Millis) -> Sign {
    let ((start, end), (front, _)) = (bounds(episode), episode[0].1);
    let mut ages: Vec<_> = episode.iter().map(|(_, (_, request))| request.total_ms).collect();
    ages.sort_unstable();
    let (clients, age) = (ages.len(), ages[ages.len() / 2]);
    let summary = format!("{clients} clients left {} after asking.", span(age));
    let mut sign = Sign::new(Fault::ClientTimeout, front, start..=end, summary).unless_quiet(case);
    let answered =
        episode.iter().filter(|(_, (_, request))| request.first_token_ms.is_some()).count();
    sign.evidence.push(format!(
        "{answered} of them were receiving tokens, and {} were waiting for their first token.",
        clients - answered
    ));
    if end - start < 200 {
        sign.is_certain = false;
        sign.evidence
            .push("They also came and left together, so one client may have been stopped.".into());
    }
    let seconds = round_up((4 * age).max(2 * longest) as f64 / 1e3).ceil();
    let reason =
        "in seconds, in the client and in any proxy. Streamed replies also carry keep-alives";
    sign.advice.push(Advice::set("the clients' timeout", seconds, reason));
    sign
}

pub fn absence(case: &Case, span: &Span) -> String {
    match case.requests(span).filter(|(_, ended)| ended.cause == Cause::ClientGone).count() {
        0 => "no client left".into(),
        gone => format!("{gone} clients left, but not after the same wait"),
    }
}

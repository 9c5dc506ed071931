//! One request's path through every process that saw it.

use serde::{Deserialize, Serialize};

use super::skew;
use crate::request::Cause;
use crate::telemetry::record::{Ended, Event, Millis, Passage, Run, SECOND, StageKind};

#[derive(Debug, Serialize, Deserialize)]
pub struct Timeline {
    pub version: u32,
    pub id: String,
    /// `None` if no end is recorded.
    pub cause: Option<Cause>,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub generated_tokens: u32,
    pub events: Vec<Moment>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Moment {
    pub at: Millis,
    /// Since the first event.
    pub after_ms: Millis,
    pub process: String,
    pub stage: StageKind,
    pub detail: String,
}

impl Timeline {
    /// `runs` were read for this request alone. `None` if it is in none of them.
    pub fn of(id: &str, mut runs: Vec<Run>) -> Option<Self> {
        skew::align(&mut runs);
        // Of moments that tie, a router's go first.
        runs.sort_by_key(|run| !run.process.is_router());
        let mut events: Vec<_> = runs.iter().flat_map(moments).collect();
        // Each process works an arrival out from the end, so a worker's can seem to be the first.
        let earliest = events.iter().map(|event| event.at).min()?;
        let is_arrival = |event: &&mut Moment| event.stage == StageKind::Arrived;
        if let Some(arrival) =
            events.iter_mut().find(is_arrival).filter(|e| e.at < earliest + SECOND)
        {
            arrival.at = earliest;
        }
        events.sort_by_key(|event| (event.at, event.stage));
        events.iter_mut().for_each(|event| event.after_ms = event.at - earliest);

        // A router has the client's view. Without one, the worker that had the request last does.
        let is_routed = |run: &&Run| events.iter().any(|event| event.process == run.process.name());
        let has_router = runs.iter().filter(is_routed).any(|run| run.process.is_router());
        let fronts = runs.iter().filter(|run| run.process.is_router() == has_router);
        let endings =
            fronts.flat_map(Run::endings).filter(|(_, ended)| !ended.request.is_remote_prefill);
        let last = endings.max_by_key(|(at, _)| *at).map(|(_, ended)| ended);
        let request = last.map(|ended| ended.request.clone()).unwrap_or_default();
        Some(Self {
            version: crate::telemetry::JSON_VERSION,
            id: id.into(),
            cause: last.map(|ended| ended.cause),
            prompt_tokens: request.prompt_tokens,
            cached_tokens: request.cached_tokens(),
            generated_tokens: request.generated_tokens,
            events,
        })
    }
}

fn moments(run: &Run) -> impl Iterator<Item = Moment> {
    let stages = run.entries.iter().flat_map(|entry| match &entry.event {
        Event::Stage(stage) => vec![(entry.at, stage.stage, stage.detail.clone())],
        Event::Ended(ended) => stages(entry.at, ended, run.process.is_router()),
        _ => Vec::new(),
    });
    let stages: Vec<_> = stages.collect();
    // An admission is noted by a task that may wake after the scheduler has gone on.
    let started = stages.iter().filter(|s| s.1 == StageKind::Started).map(|s| s.0).max();
    stages.into_iter().map(move |(at, stage, detail)| Moment {
        at: started.filter(|_| stage == StageKind::Admitted).map_or(at, |s| s.min(at)),
        after_ms: 0,
        process: run.process.name(),
        stage,
        detail,
    })
}

fn stages(ended_at: Millis, ended: &Ended, at_router: bool) -> Vec<(Millis, StageKind, String)> {
    let request = &ended.request;
    let Passage { prompt_tokens, cached_device, cached_host, cached_storage, .. } = request;
    let what = if request.is_remote_prefill { "a remote prefill" } else { "a prompt" };
    let cached = format!(
        "cached: {cached_device} tokens on the device, {cached_host} on the host, {cached_storage} on disk"
    );
    let prefilled = match &request.prefilled_by {
        Some(address) => format!("{} pages came from {address}", request.received_pages),
        None => String::new(),
    };
    let stages = [
        (Some(0), StageKind::Arrived, format!("{what} of {prompt_tokens} tokens")),
        (request.started_ms.filter(|_| !at_router), StageKind::Started, cached),
        (request.prefilled_ms, StageKind::Prefilled, prefilled),
        (request.first_token_ms, StageKind::FirstToken, String::new()),
        (Some(request.total_ms), StageKind::Ended, describe_end(ended)),
    ];
    let arrived_at = ended_at - request.total_ms;
    let reached =
        |(after, stage, detail): (Option<Millis>, _, _)| Some((arrived_at + after?, stage, detail));
    stages.into_iter().filter_map(reached).collect()
}

fn describe_end(Ended { cause, detail, request }: &Ended) -> String {
    let mut text = match (request.is_remote_prefill, cause) {
        (true, Cause::Length) => "delivered".to_owned(),
        (true, _) => cause.name().to_owned(),
        _ if request.was_refused => format!("refused: {}", cause.name()),
        _ => format!("{}, after {} tokens", cause.name(), request.generated_tokens),
    };
    if request.times_preempted > 0 {
        text += &format!("; preempted {} times", request.times_preempted);
    }
    if !detail.is_empty() {
        text += &format!("; {detail}");
    }
    text
}

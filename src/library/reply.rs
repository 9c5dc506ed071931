//! A reply, as a stream of events.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};

use super::{Error, ToolCall};
use crate::{
    api::{Choice, Finish, News, local::LocalReply},
    text::output::PartKind,
};

/// The events of one reply, which end with one [`Event::Finish`] or one error. It is also a
/// `futures::Stream`. Dropping it cancels the request.
pub struct Reply(BoxStream<'static, Result<Event, Error>>);

/// Something that the model has added to its reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of its reasoning.
    Reasoning(String),
    /// More of its answer.
    Text(String),
    /// A whole call. One that a limit has cut short is left out.
    ToolCall(ToolCall),
    /// The end.
    #[non_exhaustive]
    Finish {
        /// Why it has ended.
        reason: FinishReason,
        /// What it has cost.
        usage: Usage,
    },
}

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model has finished, or has written a stop string.
    Stop,
    /// The model waits for the results of its calls.
    ToolCalls,
    /// It has reached the most tokens, or the end of the context.
    Length,
    /// A client of the HTTP API has aborted it.
    Aborted,
}

/// The tokens of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// In the prompt, with the chat template.
    pub prompt_tokens: usize,
    /// Those of the prompt's that came from the prefix cache.
    pub cached_tokens: usize,
    /// Generated, with the reasoning.
    pub output_tokens: usize,
    /// Those of the generated ones that were reasoning.
    pub reasoning_tokens: usize,
}

impl Reply {
    pub(super) fn new(reply: LocalReply) -> Self {
        let batches = stream::unfold(Some((reply, 0)), |state| async move {
            let (mut reply, mut parts_seen) = state?;
            let (events, goes_on): (Vec<_>, _) = match reply.next().await {
                Ok((choice, news)) => {
                    let events = events(choice, &news, &mut parts_seen);
                    (events.into_iter().map(Ok).collect(), choice.finish.is_none())
                }
                Err(error) => (vec![Err(Error::from_api(error))], false),
            };
            Some((stream::iter(events), goes_on.then_some((reply, parts_seen))))
        });
        Self(batches.flatten().fuse().boxed())
    }

    /// Waits for the next event. `None` follows the last.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        self.0.next().await
    }
}

impl Stream for Reply {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

/// The events for `news`. The parts before `parts_seen` hold no call that is still to be reported.
fn events(choice: &Choice, news: &News, parts_seen: &mut usize) -> Vec<Event> {
    let mut events = Vec::new();
    for delta in news.deltas.iter().filter(|delta| !delta.bytes.is_empty()) {
        events.extend(whole_calls(choice, parts_seen, delta.part));
        match choice.parts()[delta.part].kind {
            PartKind::Reasoning => events.push(Event::Reasoning(choice.added(delta).into())),
            PartKind::Text => events.push(Event::Text(choice.added(delta).into())),
            PartKind::Call { .. } => {}
        }
    }
    events.extend(whole_calls(choice, parts_seen, choice.parts().len()));
    let Some(finish) = &choice.finish else { return events };
    let reason = match finish {
        Finish::StopToken | Finish::StopString(_) => FinishReason::Stop,
        Finish::ToolCalls => FinishReason::ToolCalls,
        Finish::Length => FinishReason::Length,
        Finish::Aborted => FinishReason::Aborted,
    };
    let usage = Usage {
        prompt_tokens: choice.prompt_tokens,
        cached_tokens: choice.cached_tokens(),
        output_tokens: choice.tokens.len(),
        reasoning_tokens: choice.reasoning_tokens() as usize,
    };
    events.push(Event::Finish { reason, usage });
    events
}

/// The complete calls among the parts from `parts_seen` up to `end`.
fn whole_calls(choice: &Choice, parts_seen: &mut usize, end: usize) -> Vec<Event> {
    let mut calls = Vec::new();
    for (index, part) in choice.parts().iter().enumerate().take(end).skip(*parts_seen) {
        if let PartKind::Call { name, complete: true } = &part.kind {
            let (id, arguments) = (choice.part_id("call", index), part.text.clone());
            calls.push(Event::ToolCall(ToolCall { id, name: name.clone(), arguments }));
            *parts_seen = index + 1;
        }
    }
    calls
}

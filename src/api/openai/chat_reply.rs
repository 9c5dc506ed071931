//! Formats a Chat Completions reply.

use std::ops::Range;

use serde_json::{Value, json};

use super::{Envelope, logprobs::Speller, with_finish};
use crate::{
    api::{
        choice::{Choice, News},
        error::ApiError,
        lazy::Json,
        reply::Events,
        submission::Writer,
    },
    text::output::{Delta, PartKind},
};

pub struct ChatWriter {
    pub envelope: Envelope,
    pub logprobs: Option<Speller>,
    pub prompt_logprobs: Option<Speller>,
    pub reasoning: Reasoning,
    /// By choice.
    pub calls_begun: Vec<usize>,
}

/// How the client is sent the reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reasoning {
    AsItComes,
    InOnePiece,
    NotAtAll,
}

impl Writer for ChatWriter {
    fn whole(&mut self, choices: &[Choice]) -> Json {
        let spell = |(index, choice): (usize, &Choice)| {
            let mut spelled = json!({"index": index, "message": null, "logprobs": null});
            spelled["message"] = message(choice, self.reasoning);
            let logprobs = self.logprobs(choice, 0..choice.tokens.len());
            Json::from(with_finish(spelled, choice)).with("logprobs", logprobs)
        };
        let whole = self.envelope.whole(choices.iter().enumerate().map(spell).collect(), choices);
        match &self.prompt_logprobs {
            Some(speller) => whole.with("prompt_logprobs", speller.prompt(&choices[0].scored)),
            None => whole,
        }
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        // Benchmarks measure TTFT at the first chunk, so the role is sent with the first token.
        if news.tokens.start == 0 && (!news.tokens.is_empty() || choice.finish.is_some()) {
            let role = chunk(index, json!({"role": "assistant", "content": ""}));
            self.envelope.chunk(role, Some(choice), out);
        }
        let has_logprobs =
            self.logprobs.is_some() && choice.shown_tokens(news.tokens.clone()).next().is_some();
        let mut logprobs = Some(self.logprobs(choice, news.tokens));
        let mut deltas = self.held_reasoning(choice, &news.deltas).into_iter().collect::<Vec<_>>();
        deltas.extend(news.deltas.iter().filter_map(|delta| self.delta(index, choice, delta)));
        // A token whose text is held back still has its logprob reported.
        if deltas.is_empty() && has_logprobs {
            deltas.push(json!({}));
        }
        for delta in deltas {
            let logprobs = logprobs.take().unwrap_or(Value::Null.into());
            let spelled = Json::from(chunk(index, delta)).with("logprobs", logprobs);
            self.envelope.chunk(spelled, Some(choice), out);
        }
        if choice.finish.is_some() {
            self.envelope.chunk(with_finish(chunk(index, json!({})), choice), Some(choice), out);
        }
    }

    /// Some clients time out between parsed events, so an SSE comment would not keep them alive.
    fn keep_alive(&mut self, out: &mut Events) {
        self.envelope.chunk(chunk(0, json!({})), None, out);
    }

    fn end(&mut self, choices: &[Choice], out: &mut Events) {
        self.envelope.end(choices, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        super::fail(error, out);
    }
}

impl ChatWriter {
    fn delta(&mut self, index: usize, choice: &Choice, delta: &Delta) -> Option<Value> {
        let text = choice.added(delta);
        Some(match &choice.parts()[delta.part].kind {
            PartKind::Text => json!({"content": text}),
            PartKind::Reasoning if self.reasoning != Reasoning::AsItComes => return None,
            PartKind::Reasoning => json!({"reasoning_content": text}),
            PartKind::Call { name, .. } => {
                let mut call = match delta.opens {
                    true => call(choice, delta.part, name, text),
                    false => json!({"function": {"arguments": text}}),
                };
                self.calls_begun[index] += usize::from(delta.opens);
                call["index"] = (self.calls_begun[index] - 1).into();
                json!({"tool_calls": [call]})
            }
        })
    }

    /// The whole reasoning, if it was not streamed and has just ended. It is always the first part.
    fn held_reasoning(&self, choice: &Choice, deltas: &[Delta]) -> Option<Value> {
        let first = choice.parts().first().filter(|part| part.kind == PartKind::Reasoning)?;
        let ends = deltas.iter().any(|delta| delta.opens && delta.part == 1)
            || (choice.finish.is_some() && choice.parts().len() == 1);
        (ends && self.reasoning == Reasoning::InOnePiece)
            .then(|| json!({"reasoning_content": first.text}))
    }

    fn logprobs(&self, choice: &Choice, tokens: Range<usize>) -> Json {
        let spell = |speller: &Speller| speller.chat(choice.shown_tokens(tokens));
        self.logprobs.as_ref().map_or(Value::Null.into(), spell)
    }
}

fn chunk(index: usize, delta: Value) -> Value {
    let mut chunk = json!({"index": index, "delta": null, "logprobs": null, "finish_reason": null});
    chunk["delta"] = delta;
    chunk
}

fn message(choice: &Choice, sent: Reasoning) -> Value {
    let calls = choice.parts().iter().enumerate().filter_map(|(index, part)| match &part.kind {
        PartKind::Call { name, .. } => Some(call(choice, index, name, &part.text)),
        _ => None,
    });
    let calls: Vec<_> = calls.collect();
    let content =
        Some(choice.joined(&PartKind::Text)).filter(|t| !t.is_empty() || calls.is_empty());
    let reasoning = Some(choice.joined(&PartKind::Reasoning))
        .filter(|text| !text.is_empty() && sent != Reasoning::NotAtAll);
    let mut message = json!({"role": "assistant", "content": content, "refusal": null, "reasoning_content": reasoning});
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn call(choice: &Choice, part: usize, name: &str, arguments: &str) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    json!({"id": choice.part_id("call", part), "type": "function", "function": function})
}

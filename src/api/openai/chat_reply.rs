//! Formats a Chat Completions reply.

use std::{ops::Range, sync::Arc};

use serde_json::{Value, json};

use super::{Envelope, token_text, with_finish};
use crate::{
    api::{
        choice::{Choice, News},
        error::ApiError,
        reply::Events,
        submission::Writer,
    },
    text::{
        output::{Delta, PartKind},
        tokenizer::Tokenizer,
    },
};

pub struct ChatWriter {
    pub envelope: Envelope,
    pub tokenizer: Arc<Tokenizer>,
    pub logprobs: bool,
    /// If not, the reasoning is sent in one piece when it ends.
    pub streams_reasoning: bool,
    /// By choice.
    pub calls_begun: Vec<usize>,
}

impl Writer for ChatWriter {
    fn whole(&mut self, choices: &[Choice]) -> Value {
        let spell = |(index, choice): (usize, &Choice)| {
            let logprobs = self.logprobs(choice, 0..choice.tokens.len());
            with_finish(
                json!({"index": index, "message": message(choice), "logprobs": logprobs}),
                choice,
            )
        };
        self.envelope.whole(choices.iter().enumerate().map(spell).collect(), choices)
    }

    fn advance(&mut self, index: usize, choice: &Choice, news: News, out: &mut Events) {
        // Benchmarks measure TTFT at the first chunk, so the role is sent with the first token.
        if news.tokens.start == 0 && (!news.tokens.is_empty() || choice.finish.is_some()) {
            let role = chunk(index, json!({"role": "assistant", "content": ""}));
            self.envelope.chunk(role, Some(choice), out);
        }
        let mut logprobs = self.logprobs(choice, news.tokens);
        let mut deltas = self.held_reasoning(choice, &news.deltas).into_iter().collect::<Vec<_>>();
        deltas.extend(news.deltas.iter().filter_map(|delta| self.delta(index, choice, delta)));
        // A token whose text is held back still has its logprob reported.
        if deltas.is_empty() && !logprobs["content"][0].is_null() {
            deltas.push(json!({}));
        }
        for delta in deltas {
            let mut spelled = chunk(index, delta);
            spelled["logprobs"] = logprobs.take();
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
            PartKind::Reasoning if self.streams_reasoning => json!({"reasoning_content": text}),
            PartKind::Reasoning => return None,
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
        (ends && !self.streams_reasoning).then(|| json!({"reasoning_content": first.text}))
    }

    fn logprobs(&self, choice: &Choice, tokens: Range<usize>) -> Value {
        if !self.logprobs {
            return Value::Null;
        }
        let entry = |&(id, logprob): &(u32, f32)| {
            let (token, bytes) = (token_text(&self.tokenizer, id), self.tokenizer.bytes(id));
            json!({"token": token, "logprob": logprob, "bytes": bytes})
        };
        let content = choice.shown_tokens(tokens).map(|token| {
            let mut spelled = entry(&(token.id, token.logprob));
            spelled["top_logprobs"] = token.top.iter().map(entry).collect();
            spelled
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }
}

fn chunk(index: usize, delta: Value) -> Value {
    let mut chunk = json!({"index": index, "delta": null, "logprobs": null, "finish_reason": null});
    chunk["delta"] = delta;
    chunk
}

fn message(choice: &Choice) -> Value {
    let calls = choice.parts().iter().enumerate().filter_map(|(index, part)| match &part.kind {
        PartKind::Call { name, .. } => Some(call(choice, index, name, &part.text)),
        _ => None,
    });
    let calls: Vec<_> = calls.collect();
    let content =
        Some(choice.joined(&PartKind::Text)).filter(|t| !t.is_empty() || calls.is_empty());
    let reasoning = Some(choice.joined(&PartKind::Reasoning)).filter(|text| !text.is_empty());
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

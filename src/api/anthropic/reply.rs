//! Formats a Messages reply. Each part of the output is one content block.

use serde_json::{Value, json};

use crate::{
    api::{
        choice::{Choice, Finish, News},
        error::{ApiError, Shape},
        lazy::Json,
        options::Options,
        reply::Events,
        submission::Writer,
    },
    text::output::{Delta, PartKind},
};

/// Clients keep a thinking block only if it is signed. Weir does not check what comes back.
const SIGNATURE: &str = "d2Vpcg==";

pub struct MessageWriter {
    id: String,
    model: String,
    max_tokens: Option<u32>,
}

impl MessageWriter {
    /// `limit` is the server's on any reply's tokens.
    pub fn new(options: &Options, model: &str, limit: Option<u32>) -> Self {
        let max_tokens = options.max_tokens.into_iter().chain(limit).min();
        Self { id: options.request.id.clone(), model: model.into(), max_tokens }
    }

    fn stop(&self, choice: &Choice) -> Value {
        let (reason, sequence) = match &choice.finish {
            None | Some(Finish::Aborted) => (None, None),
            Some(Finish::StopToken) => (Some("end_turn"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Finish::ToolCalls) => (Some("tool_use"), None),
            Some(Finish::Length) if self.max_tokens != Some(choice.tokens.len() as u32) => {
                (Some("model_context_window_exceeded"), None)
            }
            Some(Finish::Length) => (Some("max_tokens"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    fn message(&self, choice: &Choice) -> Value {
        let mut message = self.stop(choice);
        message["id"] = self.id.as_str().into();
        message["type"] = "message".into();
        message["role"] = "assistant".into();
        message["model"] = self.model.as_str().into();
        message["content"] = json!([]);
        message["usage"] = usage(choice);
        message
    }
}

impl Writer for MessageWriter {
    fn can_report_abort(&self) -> bool {
        false
    }

    fn whole(&mut self, choices: &[Choice]) -> Json {
        let choice = &choices[0];
        let blocks = choice.parts().iter().enumerate().filter_map(|(index, part)| {
            let mut block = empty_block(choice, index);
            match part.kind {
                PartKind::Text => block["text"] = part.text.as_str().into(),
                PartKind::Reasoning => {
                    block["thinking"] = part.text.as_str().into();
                    block["signature"] = SIGNATURE.into();
                }
                // A call that was cut off has no input that could stand for it, so it is left out.
                PartKind::Call { complete: false, .. } => return None,
                // As a `Value`, a number would keep only what a double can hold.
                PartKind::Call { .. } => {
                    return Some(Json::from(block).with("input", Json::Spelled(part.text.clone())));
                }
            }
            Some(block.into())
        });
        Json::from(self.message(choice)).with("content", blocks.collect::<Vec<Json>>())
    }

    fn begin(&mut self, choices: &[Choice], out: &mut Events) {
        out.typed(json!({"type": "message_start", "message": self.message(&choices[0])}));
    }

    fn advance(&mut self, _: usize, choice: &Choice, news: News, out: &mut Events) {
        for delta in &news.deltas {
            if delta.opens {
                if let Some(previous) = delta.part.checked_sub(1) {
                    close_block(choice, previous, out);
                }
                let block = empty_block(choice, delta.part);
                out.typed(json!({"type": "content_block_start", "index": delta.part, "content_block": block}),
                );
            }
            block_delta(delta.part, spell_delta(choice, delta), out);
        }
    }

    fn keep_alive(&mut self, out: &mut Events) {
        out.typed(json!({"type": "ping"}));
    }

    fn end(&mut self, choices: &[Choice], out: &mut Events) {
        let choice = &choices[0];
        if let Some(last) = choice.parts().len().checked_sub(1) {
            close_block(choice, last, out);
        }
        out.typed(
            json!({"type": "message_delta", "delta": self.stop(choice), "usage": usage(choice)}),
        );
        out.typed(json!({"type": "message_stop"}));
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        out.typed(error.body(Shape::Anthropic));
    }
}

fn empty_block(choice: &Choice, part: usize) -> Value {
    match &choice.parts()[part].kind {
        PartKind::Text => json!({"type": "text", "text": ""}),
        PartKind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
        PartKind::Call { name, .. } => {
            json!({"type": "tool_use", "id": choice.part_id("toolu", part), "name": name, "input": {}})
        }
    }
}

fn spell_delta(choice: &Choice, delta: &Delta) -> Value {
    let text = choice.added(delta);
    match choice.parts()[delta.part].kind {
        PartKind::Text => json!({"type": "text_delta", "text": text}),
        PartKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
        PartKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
    }
}

fn block_delta(part: usize, delta: Value, out: &mut Events) {
    out.typed(json!({"type": "content_block_delta", "index": part, "delta": delta}));
}

fn close_block(choice: &Choice, part: usize, out: &mut Events) {
    if choice.parts()[part].kind == PartKind::Reasoning {
        block_delta(part, json!({"type": "signature_delta", "signature": SIGNATURE}), out);
    }
    out.typed(json!({"type": "content_block_stop", "index": part}));
}

/// Clients add the three kinds of input up to get the size of the context.
fn usage(choice: &Choice) -> Value {
    json!({
        "input_tokens": choice.prompt_tokens.saturating_sub(choice.cached_tokens()),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": choice.cached_tokens(),
        "output_tokens": choice.tokens.len(),
        "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens()},
    })
}

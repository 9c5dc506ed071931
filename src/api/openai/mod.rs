//! OpenAI's Chat Completions, Completions and Models, with SGLang's extra fields.

mod chat_reply;
mod chat_request;
mod completions;
mod logprobs;
mod offsets;

use std::{
    slice,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

pub use self::{
    chat_request::{chat, read_conversation},
    completions::completions,
};
use super::{
    Service,
    call::{Action, Call},
    choice::{Choice, Finish},
    error::ApiError,
    lazy::Json,
    options::Options,
    reply::{self, Events},
};
use crate::request::CachedTokens;

/// Anthropic's API has the same routes for models, so these two give its fields as well.
pub fn models(call: &Call) -> Result<Action, ApiError> {
    let name = &call.service.settings.served_name;
    Action::json(json!({
        "object": "list",
        "data": [describe_model(call.service)],
        "has_more": false,
        "first_id": name,
        "last_id": name,
    }))
}

/// Every name means the one model, here as in requests.
pub fn model(call: &Call) -> Result<Action, ApiError> {
    Action::json(describe_model(call.service))
}

fn describe_model(service: &Service) -> Value {
    let created = SystemTime::UNIX_EPOCH + Duration::from_secs(service.created);
    json!({
        "id": service.settings.served_name,
        "object": "model",
        "created": service.created,
        "owned_by": "weir",
        "root": service.settings.served_name,
        "parent": null,
        "max_model_len": service.context_tokens(),
        "type": "model",
        "display_name": service.settings.served_name,
        "created_at": humantime::format_rfc3339_seconds(created).to_string(),
        "lifecycle": "active",
        "max_input_tokens": service.context_tokens(),
    })
}

/// What surrounds the choices in replies and chunks.
struct Envelope {
    id: String,
    /// The `object` of a whole reply, and of a chunk.
    objects: [&'static str; 2],
    created: u64,
    model: String,
    choices_per_prompt: usize,
    streams_usage: bool,
    /// Every chunk has its own choice's usage so far.
    continuous_usage: bool,
    cache_details: bool,
}

impl Envelope {
    /// Names the request too: `id_prefix` and a fresh id, unless the client chose a name.
    fn read(
        call: &Call,
        options: &mut Options,
        id_prefix: &str,
        objects: [&'static str; 2],
    ) -> Result<Self, ApiError> {
        options.request.id.insert_str(0, id_prefix);
        options.read_name(&call.body.get("rid"))?;
        let stream_options = call.body.get("stream_options");
        stream_options.object()?;
        let include_usage = stream_options.get("include_usage").flag()?;
        Ok(Self {
            id: options.request.id.clone(),
            objects,
            created: reply::unix_time(),
            model: call.service.settings.served_name.clone(),
            choices_per_prompt: options.n,
            streams_usage: include_usage.unwrap_or(call.service.settings.streams_usage),
            continuous_usage: stream_options.get("continuous_usage_stats").is_set()?,
            cache_details: call.body.get("return_cached_tokens_details").is_set()?,
        })
    }

    fn head(&self, object: &str) -> Value {
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "choices": [],
        })
    }

    fn whole(&self, spelled: Vec<Json>, choices: &[Choice]) -> Json {
        let body = self.with_usage(self.head(self.objects[0]), choices);
        Json::from(body).with("choices", spelled)
    }

    /// `choice` is `None` for a keep-alive.
    fn chunk(&self, spelled: impl Into<Json>, choice: Option<&Choice>, out: &mut Events) {
        let mut chunk = self.head(self.objects[1]);
        if let Some(choice) = choice.filter(|_| self.continuous_usage) {
            chunk = self.with_usage(chunk, slice::from_ref(choice));
        } else if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        out.data(Json::from(chunk).with("choices", vec![spelled.into()]));
    }

    fn end(&self, choices: &[Choice], out: &mut Events) {
        if self.streams_usage || self.cache_details {
            out.data(self.with_usage(self.head(self.objects[1]), choices));
        }
        out.done();
    }

    /// A prompt counts once, however many choices it has.
    fn with_usage(&self, mut body: Value, choices: &[Choice]) -> Value {
        let prompts = || choices.iter().step_by(self.choices_per_prompt);
        let prompt_tokens: usize = prompts().map(|choice| choice.prompt_tokens).sum();
        let completion_tokens: usize = choices.iter().map(|choice| choice.tokens.len()).sum();
        let reasoning_tokens: u32 = choices.iter().map(Choice::reasoning_tokens).sum();
        body["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": prompts().map(Choice::cached_tokens).sum::<usize>()},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "reasoning_tokens": reasoning_tokens,
        });
        if self.cache_details {
            let tier = |of: fn(&CachedTokens) -> u32| prompts().map(|c| of(&c.cached)).sum();
            let (device, host) = (tier(|cached| cached.device), tier(|cached| cached.host));
            let details =
                json!(CachedTokens { device, host, storage: tier(|cached| cached.storage) });
            body["usage"]["prompt_tokens_details"]["cached_tokens_details"] = details.clone();
            body["sglext"] = json!({"cached_tokens_details": details});
        }
        body
    }
}

/// Ends a stream in the chat shape with an error.
pub fn fail(error: &ApiError, out: &mut Events) {
    out.data(json!({"error": error.object()}));
    out.done();
}

/// Adds `finish_reason`, and at the end SGLang's `matched_stop`, to a choice's JSON.
fn with_finish(mut spelled: Value, choice: &Choice) -> Value {
    spelled["finish_reason"] = json!(choice.finish.as_ref().map(|finish| match finish {
        Finish::StopToken | Finish::StopString(_) => "stop",
        Finish::ToolCalls => "tool_calls",
        Finish::Length => "length",
        Finish::Aborted => "abort",
    }));
    if choice.finish.is_some() {
        spelled["matched_stop"] = choice.matched_stop();
    }
    spelled
}

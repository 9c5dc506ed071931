//! The server under test: what its two generating routes take, and what they give back.

use anyhow::Context;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    endpoint::Endpoint,
    prose::{Ruler, SENTENCE_WORDS, filler},
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Completions,
    Chat,
}

impl Route {
    fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
        }
    }
}

pub struct Target {
    endpoint: Endpoint,
    pub model: String,
    pub route: Route,
    extra_body: Map<String, Value>,
}

/// Token counts, as the server reports them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
}

impl Usage {
    pub fn of(reply: &Value) -> Option<Self> {
        let usage = &reply["usage"];
        Some(Self {
            prompt_tokens: usage["prompt_tokens"].as_u64()?,
            cached_tokens: usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
            completion_tokens: usage["completion_tokens"].as_u64()?,
        })
    }
}

/// A whole reply.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    pub usage: Usage,
    /// Empty unless logprobs were asked for.
    pub positions: Vec<Position>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub token: String,
    /// The likeliest tokens and their logprobs.
    pub top: Vec<(String, f64)>,
}

impl Target {
    /// Without a `model`, asks the server for its first. `extra_body` is added to every request.
    pub fn connect(
        endpoint: Endpoint,
        model: Option<String>,
        route: Route,
        extra_body: Map<String, Value>,
    ) -> anyhow::Result<Self> {
        let model = model.map_or_else(|| endpoint.model(), Ok)?;
        Ok(Self { endpoint, model, route, extra_body })
    }

    /// A JSON report: what was tested, and then the fields of `results`.
    pub fn report(&self, results: Value) -> Value {
        let Self { endpoint, model, route, .. } = self;
        merged(json!({"version": 1, "url": endpoint.base, "model": model, "route": route}), results)
    }

    /// A request with the object `fields`, which the extra body overrides.
    pub fn body(&self, prompt: &str, fields: Value) -> String {
        let start = match self.route {
            Route::Completions => json!({"model": self.model, "prompt": prompt}),
            Route::Chat => {
                json!({"model": self.model, "messages": [{"role": "user", "content": prompt}]})
            }
        };
        merged(merged(start, fields), self.extra_body.clone().into()).to_string()
    }

    /// `fields`, and those that ask for `count` alternatives at each position.
    pub fn with_logprobs(&self, fields: Value, count: u32) -> Value {
        match self.route {
            Route::Completions => merged(fields, json!({"logprobs": count})),
            Route::Chat => merged(fields, json!({"logprobs": true, "top_logprobs": count})),
        }
    }

    pub fn stream(
        &self,
        body: String,
    ) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Value>> + use<>> {
        self.endpoint.events(self.route.path(), body)
    }

    pub fn ask(&self, prompt: &str, fields: Value) -> anyhow::Result<Reply> {
        let reply = self.endpoint.json(self.route.path(), Some(self.body(prompt, fields)))?;
        let choice = &reply["choices"][0];
        let text = choice["text"].as_str().or(choice["message"]["content"].as_str());
        Ok(Reply {
            text: text.unwrap_or_default().into(),
            usage: Usage::of(&reply).context("the server does not report usage")?,
            positions: positions(&choice["logprobs"]),
        })
    }

    /// Learns how the server counts words, from two prompts well below `longest_tokens`.
    pub fn ruler(&self, longest_tokens: u32) -> anyhow::Result<Ruler> {
        let measure = |sentences: usize| {
            let words = SENTENCE_WORDS * sentences;
            let reply = self.ask(&filler(&mut Rng::with_seed(0), words), json!({"max_tokens": 1}));
            anyhow::Ok((words, reply.context("a short trial prompt failed")?.usage.prompt_tokens))
        };
        let sentences = (longest_tokens as usize / 64).clamp(2, 256);
        Ruler::through(measure(1)?, measure(sentences)?)
            .context("the server does not count a prompt's tokens")
    }
}

/// Whether an event of a stream carries any of the model's output.
pub fn has_output(event: &Value) -> bool {
    let (choice, is_text) = (&event["choices"][0], |text: &Value| text.as_str() > Some(""));
    let delta = &choice["delta"];
    is_text(&choice["text"])
        || ["content", "reasoning_content", "reasoning"].iter().any(|name| is_text(&delta[name]))
        || delta["tool_calls"].get(0).is_some()
        || !positions(&choice["logprobs"]).is_empty()
}

/// Reads the logprobs of either route. JSON has no infinity, so an impossible token is left out.
fn positions(logprobs: &Value) -> Vec<Position> {
    let text = |token: &Value| token.as_str().unwrap_or_default().to_owned();
    let of_chat = items(&logprobs["content"]).map(|entry| {
        let top = items(&entry["top_logprobs"]);
        let top = top.filter_map(|other| Some((text(&other["token"]), other["logprob"].as_f64()?)));
        Position { token: text(&entry["token"]), top: top.collect() }
    });
    let of_completions = items(&logprobs["tokens"]).enumerate().map(|(at, token)| {
        let top = logprobs["top_logprobs"][at].as_object().into_iter().flatten();
        let top = top.filter_map(|(token, logprob)| Some((token.clone(), logprob.as_f64()?)));
        Position { token: text(token), top: top.collect() }
    });
    of_chat.chain(of_completions).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

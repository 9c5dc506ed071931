//! SGLang's native routes. This file has those that act: tokenising, aborting and flushing.

mod generate;
mod info;
pub mod pairing;

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use warp::{Reply, http::StatusCode, reply::Response};

pub use self::{
    generate::generate,
    info::{health, legacy_load, loads, model_info, server_info},
};
use super::{
    Service,
    call::{Action, Call},
    error::{ApiError, Kind},
    field::Field,
    openai,
    options::{self, MAX_CHOICES},
};
use crate::{request::Generate, text::tokenizer::Source};

fn weight_version(service: &Service) -> &str {
    service.settings.flags.get("weight_version").and_then(Value::as_str).unwrap_or("default")
}

/// The result for one prompt, or the results for a list of them.
#[derive(Serialize)]
#[serde(untagged)]
enum OneOrBatch<T> {
    One(T),
    Batch(Vec<T>),
}

impl<T> OneOrBatch<T> {
    fn new(is_batch: bool, mut results: Vec<T>) -> Self {
        results.pop_if(|_| !is_batch).map_or(Self::Batch(results), Self::One)
    }
}

/// As a [`Value`], each token would take eighteen times the memory.
#[derive(Serialize)]
struct Tokenized {
    tokens: OneOrBatch<Vec<u32>>,
    count: OneOrBatch<usize>,
    max_model_len: usize,
}

pub fn tokenize(call: &Call) -> Result<Action, ApiError> {
    let (service, body) = (call.service, &call.body);
    let prompt = body.get("prompt");
    if prompt.is_absent() == body.get("messages").is_absent() {
        return Err(ApiError::new(Kind::Invalid, "Send exactly one of `prompt` and `messages`."));
    }
    let framed = body.get("add_special_tokens").flag()?.unwrap_or(true);
    let source = if framed { Source::Framed } else { Source::Bare };
    let encode = |text: &Field| options::encode(service, text, text.required_text()?, source);
    let lists: Vec<Vec<u32>> = if prompt.is_absent() {
        vec![openai::read_conversation(call)?.encode()?]
    } else {
        prompt.one_or_many(MAX_CHOICES)?.iter().map(encode).collect::<Result<_, _>>()?
    };
    let is_batch = prompt.value.is_array();
    Action::json(Tokenized {
        count: OneOrBatch::new(is_batch, lists.iter().map(Vec::len).collect()),
        tokens: OneOrBatch::new(is_batch, lists),
        max_model_len: service.context_tokens(),
    })
}

pub fn detokenize(call: &Call) -> Result<Action, ApiError> {
    let (text, tokens) = (&call.service.text, call.body.get("tokens"));
    let skip_special = call.body.get("skip_special_tokens").flag()?.unwrap_or(true);
    let decode =
        |list: &Field| Ok(text.tokenizer.decode(&list.token_ids(text.vocab)?, skip_special));
    let texts: Vec<_> =
        options::prompts(&tokens)?.iter().map(decode).collect::<Result<_, ApiError>>()?;
    let is_batch = tokens.value[0].is_array();
    Action::json(json!({"text": OneOrBatch::new(is_batch, texts)}))
}

/// Succeeds whether or not the request exists. A name also covers its choices, `name_0`, `name_0_1`
/// and so on.
pub fn abort(call: &Call) -> Result<Action, ApiError> {
    let all = call.body.get("abort_all").is_set()?;
    let rid = call.body.get("rid");
    let rid = if all { rid.text()?.unwrap_or_default() } else { rid.required_text()? };
    let are_indices = |rest: &str| {
        let indices = rest.strip_prefix('_');
        indices.is_some_and(|indices| indices.split('_').all(|index| index.parse::<u16>().is_ok()))
    };
    let is_named = |name: &str| name == rid || name.strip_prefix(rid).is_some_and(are_indices);
    call.service.active.abort(call.confined_to(), |name| all || is_named(name));
    Ok(Action::Reply(Response::default()))
}

/// Empties the prefix cache, waiting up to `timeout` for running requests to end.
pub fn flush_cache(call: &Call) -> Result<Action, ApiError> {
    let seconds = call.query("timeout").map_or(Some(0.0), |seconds| seconds.parse().ok());
    let seconds = seconds.filter(|seconds| (0.0..=3600.0).contains(seconds));
    let seconds =
        seconds.ok_or_else(|| ApiError::invalid("timeout", "must be 0 to 3600 seconds"))?;
    let flushed = flush(call.service.generate.clone(), Duration::from_secs_f64(seconds));
    Ok(Action::Later(flushed.map(Ok).boxed()))
}

async fn flush(generate: Arc<dyn Generate>, timeout: Duration) -> Response {
    let deadline = Instant::now() + timeout;
    loop {
        match generate.flush_cache().await {
            Ok(()) => return "Cache flushed.\n".into_response(),
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
            Err(reason) => {
                let text = format!("Cache not flushed: {reason}\n");
                return warp::reply::with_status(text, StatusCode::BAD_REQUEST).into_response();
            }
        }
    }
}

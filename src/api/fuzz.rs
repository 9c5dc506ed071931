//! The fuzz target for request bodies, from their bytes to prompts and grammars.

use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::{
    Service, Settings,
    call::{Action, Call},
    field::Field,
    json, routes,
};
use crate::{
    fuzz::Target,
    request::{Ending, Generate, Generation, Request, Status},
    text::{ModelText, fixtures::tiny_dir},
};

const CONTEXT_TOKENS: u32 = 8192;

/// A path, a space and a body. A refusal blames the client, and what is accepted can be run.
pub const REQUEST: Target = Target {
    name: "request",
    run: |bytes| {
        let Some(space) = bytes.iter().position(|&byte| byte == b' ') else { return };
        let Ok(path) = str::from_utf8(&bytes[..space]) else { return };
        for request in requests(path, &bytes[space + 1..]).unwrap_or_default() {
            let Request { prompt, max_new_tokens, stop_tokens, grammar, .. } = request;
            assert!(!prompt.is_empty() && prompt.len() as u32 + max_new_tokens <= CONTEXT_TOKENS);
            assert!(prompt.iter().chain(&stop_tokens).all(|&id| id < SERVICE.text.vocab));
            assert!(grammar.is_none_or(|grammar| SERVICE.text.grammars.compile(&grammar).is_ok()));
        }
    },
    samples: || bodies().iter().map(|(path, body)| format!("{path} {body}").into()).collect(),
};

static SERVICE: LazyLock<Service> = LazyLock::new(|| {
    let text = ModelText::load(&tiny_dir(), &tiny_dir(), None).expect("the tiny checkpoint loads");
    Service::new(Arc::new(Idle), text, Settings::new("tiny"))
});

/// What a body asks of the model, or why it is refused.
pub(super) fn requests(path: &str, body: &[u8]) -> Result<Vec<Request>, Value> {
    let route = routes::find(path).filter(|route| route.methods.contains(&"POST"));
    let route = route.ok_or("no such route")?;
    let action = json::parse(body).and_then(|json| {
        let (service, body) = (&*SERVICE, Field::root(&json.object));
        (route.handler)(&Call::local(service, path, body))
    });
    match action {
        Ok(Action::Run(submission)) => {
            Ok(submission.tasks.into_iter().map(|task| task.request).collect())
        }
        Ok(_) => Ok(Vec::new()),
        Err(error) => {
            assert!(error.status().is_client_error(), "{error:?}");
            Err(error.object())
        }
    }
}

/// Valid bodies by path, which between them use most fields.
pub(super) fn bodies() -> Vec<(&'static str, Value)> {
    let schema = json!({"type": "object", "required": ["p"], "properties": {
        "p": {"type": "string", "pattern": "^a+$"}, "q": {"$ref": "#/$defs/q"},
    }, "$defs": {"q": {"anyOf": [{"enum": ["x", 1]}, {"type": "array", "maxItems": 3}]}}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "S <think>"}]},
            {"role": "assistant", "reasoning_content": "R", "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"p\": [1]}"}},
            ]},
            {"role": "tool", "tool_call_id": "1", "content": "🌊"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required", "reasoning_effort": "high", "modalities": ["text"],
        "n": 2, "stop": ["END"], "logit_bias": {"7": -1}, "max_tokens": 9,
    });
    let messages = json!({
        "system": "S",
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "D"}}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "R"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"p": "a"}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "T"}]},
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5}, "output_config": {"effort": "max"},
    });
    let responses = json!({
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "S"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "T"},
        ],
        "tools": [
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /a+/"}},
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
        "text": {"format": {"type": "json_schema", "schema": schema}}, "truncation": "disabled",
    });
    let completions =
        json!({"prompt": [[3, 4], [5]], "echo": true, "logprobs": 2, "regex": "a{2}|b"});
    let generate = json!({
        "text": ["a", "b"], "return_logprob": true, "logprob_start_len": [0, 1],
        "sampling_params": {"temperature": 0.5, "ebnf": "root ::= [a-c] (\"\\x41\" root){0,2}"},
    });
    vec![
        ("/v1/chat/completions", chat),
        ("/v1/messages", messages),
        ("/v1/responses", responses),
        ("/v1/completions", completions),
        ("/generate", generate),
        ("/tokenize", json!({"prompt": ["a", "<｜User｜>"]})),
        ("/detokenize", json!({"tokens": [0, 3]})),
        ("/abort_request", json!({"rid": "a"})),
    ]
}

/// A model that is never asked to run.
struct Idle;

impl Generate for Idle {
    fn generate(&self, _: Request) -> BoxFuture<'_, Result<Generation, Ending>> {
        unreachable!("requests are not run")
    }

    fn status(&self) -> Status {
        Status { context_tokens: CONTEXT_TOKENS, ..Status::default() }
    }

    fn flush_cache(&self) -> BoxFuture<'_, Result<(), String>> {
        unreachable!("flushes are not run")
    }
}

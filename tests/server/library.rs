//! The library, as another crate uses it. Its doc tests cover plain replies and serving.

use serde_json::{Value, json};
use weir::{
    Error, Event, FinishReason, Message, Options, Reply, Tool, Worker,
    config::{Backend, WorkerConfig},
};

use crate::harness::tiny_v4;

async fn load() -> Worker {
    let mut config = WorkerConfig::new(tiny_v4().to_str().unwrap());
    config.device.backend = Backend::Cpu;
    config.memory.max_total_tokens = Some(2048);
    config.memory.max_running_requests = Some(2);
    config.memory.chunked_prefill_size = Some(128);
    // Loading can be spawned, so its future is `Send`.
    tokio::spawn(Worker::load(config)).await.unwrap().unwrap()
}

async fn events(mut reply: Reply) -> Vec<Event> {
    let mut events = Vec::new();
    while let Some(event) = reply.next().await {
        events.push(event.unwrap());
    }
    events
}

#[tokio::test]
async fn reasoning_is_told_apart_and_a_worker_that_is_shut_down_refuses() {
    let (worker, mut options) = (load().await, Options::default());
    (options.thinking, options.max_tokens, options.temperature) = (Some(true), Some(4), Some(0.0));
    let messages = [Message::user("Hi")];
    let events = events(worker.chat(&messages, &options).await.unwrap()).await;
    assert!(matches!(events[0], Event::Reasoning(_)), "{events:?}");
    assert!(matches!(events.last(), Some(Event::Finish { reason: FinishReason::Length, .. })));

    worker.shutdown().await;
    assert!(matches!(worker.chat(&messages, &options).await, Err(Error::Unavailable { .. })));
}

#[tokio::test]
async fn a_tool_call_comes_whole_and_its_result_can_be_sent_back() {
    let (worker, mut options) = (load().await, Options::default());
    let schema = json!({
        "type": "object",
        "properties": {"unit": {"enum": ["C", "F"]}},
        "required": ["unit"],
        "additionalProperties": false,
    });
    options.tools = vec![Tool::new("weather", "", schema).strict()];
    (options.require_tool_call, options.seed, options.max_tokens) = (true, Some(1), Some(200));
    let mut messages = vec![Message::user("Hi")];
    let mut reply = worker.chat(&messages, &options).await.unwrap();
    let call = loop {
        if let Event::ToolCall(call) = reply.next().await.unwrap().unwrap() {
            break call;
        }
    };
    drop(reply);
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
    assert!(call.name == "weather" && arguments["unit"].is_string(), "{call:?}");

    let result = Message::tool_result(&call.id, "20");
    messages.extend([Message::tool_calls("", "", &[call]), result]);
    (options.require_tool_call, options.max_tokens) = (false, Some(1));
    let events = events(worker.chat(&messages, &options).await.unwrap()).await;
    assert!(matches!(events.last(), Some(Event::Finish { .. })));
}

#[tokio::test]
async fn a_value_out_of_range_is_refused_before_the_model_is_looked_for() {
    let mut config = WorkerConfig::new("/no/such/model");
    config.memory.tp_size = Some(0);
    assert!(
        matches!(Worker::load(config).await, Err(Error::Load(why)) if why.contains("--tp-size"))
    );
}

//! Replies: streamed against whole, finish reasons, keep-alives, failures and cancellation.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::Settings,
    request::Cause,
    text::fixtures::{dsml, hermes_call, load_generic, load_granite, load_hermes, tiny, tokens},
};

const ALL: [&str; 5] = [CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE];

/// A request that offers the tool `write`, whose one parameter is the string `input`.
fn with_tool(path: &str, mut extra: Value) -> Value {
    let schema = json!({"type": "object", "properties": {"input": {"type": "string"}}});
    extra["tools"] = match path {
        CHAT => json!([{"type": "function", "function": {"name": "write", "parameters": schema}}]),
        MESSAGES => json!([{"name": "write", "input_schema": schema}]),
        _ => json!([{"type": "custom", "name": "write"}]),
    };
    ask(path, extra)
}

fn writes(inputs: &[&str]) -> String {
    let parameters: Vec<_> = inputs.iter().map(|input| [("input", true, *input)]).collect();
    let calls: Vec<_> = parameters.iter().map(|parameters| ("write", &parameters[..])).collect();
    if calls.is_empty() { String::new() } else { dsml(&calls) }
}

/// The strings at `pointer` in the events that have one, joined.
fn joined<'a>(events: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    events.into_iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn items(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().enumerate()
}

/// Checks a stream's events against the whole reply.
type Agreement = fn(&[Value], &Value);

fn assert_chat_agrees(events: &[Value], whole: &Value) {
    let (choice, message) = (&whole["choices"][0], &whole["choices"][0]["message"]);
    for field in ["content", "reasoning_content"] {
        let streamed = joined(events, &format!("/choices/0/delta/{field}"));
        assert_eq!(streamed, message[field].as_str().unwrap_or_default());
    }
    let calls: Vec<_> =
        events.iter().filter_map(|e| e.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert_eq!(
        calls.iter().filter(|call| call["id"].is_string()).count(),
        items(&message["tool_calls"]).count()
    );
    for (index, call) in items(&message["tool_calls"]) {
        for pointer in ["/function/name", "/function/arguments"] {
            let deltas = calls.iter().copied().filter(|delta| delta["index"] == index);
            assert_eq!(joined(deltas, pointer), joined([call], pointer));
        }
    }
    let logprobs =
        events.iter().flat_map(|event| items(&event["choices"][0]["logprobs"]["content"]));
    assert_eq!(
        logprobs.map(|(_, entry)| entry.clone()).collect::<Value>(),
        choice["logprobs"]["content"]
    );
    assert_eq!(joined(events, "/choices/0/finish_reason"), choice["finish_reason"]);
    assert_eq!(events[events.len() - 1]["usage"], whole["usage"]);
}

fn assert_messages_agree(events: &[Value], whole: &Value) {
    for (index, block) in items(&whole["content"]) {
        let own: Vec<_> = events.iter().filter(|event| event["index"] == index).collect();
        assert_eq!(own[0]["content_block"]["type"], block["type"]);
        assert_eq!(own[own.len() - 1]["type"], "content_block_stop");
        for field in ["text", "thinking", "signature"] {
            let streamed = joined(own.iter().copied(), &format!("/delta/{field}"));
            assert_eq!(streamed, block[field].as_str().unwrap_or_default());
        }
        let input = serde_json::from_str::<Value>(&joined(own, "/delta/partial_json"));
        assert_eq!(input.unwrap_or_default(), block["input"]);
    }
    let end = &events[events.len() - 2];
    assert_eq!(
        (&end["delta"]["stop_reason"], &end["usage"]),
        (&whole["stop_reason"], &whole["usage"])
    );
}

fn assert_responses_agree(events: &[Value], whole: &Value) {
    let last = &events[events.len() - 1]["response"];
    assert_eq!((&last["status"], &last["usage"]), (&whole["status"], &whole["usage"]));
    assert_eq!(items(&last["output"]).count(), items(&whole["output"]).count());
    for (index, item) in items(&whole["output"]) {
        let own: Vec<_> = events.iter().filter(|event| event["output_index"] == index).collect();
        let text = joined([item], "/content/0/text") + &joined([item], "/input");
        assert_eq!(joined(own.iter().copied(), "/delta"), text);
        let is_cut_call = item["call_id"].is_string() && item["status"] == "incomplete";
        let done = if is_cut_call { &Value::Null } else { &last["output"][index] };
        assert_eq!(
            own.iter()
                .find(|e| e["type"] == "response.output_item.done")
                .map_or(&Value::Null, |e| &e["item"]),
            done
        );
    }
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
}

#[test]
fn the_joined_stream_equals_the_whole_reply() {
    let output = Arc::new(Mutex::new(String::new()));
    let script = output.clone();
    let served = Setup::default().serve(move |_| say(&script.lock().unwrap()));
    let pieces = vec!["the", " ", "\n", "<", "/", "\"", "\\", "}", "中", "🌊", "ST", "OP"];
    let prose = prop::collection::vec(prop::sample::select(pieces), 0..8).prop_map(|p| p.concat());
    let inputs = prop::collection::vec(prose.clone(), 0..3);
    let cases = (prose.clone(), prose, inputs, 1u32..260);
    proptest!(ProptestConfig::with_cases(48), |((thought, answer, inputs, max_tokens) in cases)| {
        let calls = writes(&inputs.iter().map(String::as_str).collect::<Vec<_>>());
        *output.lock().unwrap() = format!("{thought}</think>{answer}{calls}");
        let extra = json!({
            "thinking": true, "max_tokens": max_tokens, "stop": "STOP", "logprobs": true,
            "stream_options": {"include_usage": true},
        });
        let both = |path, request: Value| (served.events(path, &request).collect::<Vec<_>>(), served.ok(path, &request));
        let agreements: [(_, Agreement); 3] =
            [(CHAT, assert_chat_agrees), (MESSAGES, assert_messages_agree), (RESPONSES, assert_responses_agree)];
        for (path, assert_agrees) in agreements {
            let (events, whole) = both(path, with_tool(path, extra.clone()));
            assert_agrees(&events, &whole);
        }
        let mut echoing = ask(COMPLETIONS, extra.clone());
        echoing["echo"] = true.into();
        let (events, whole) = both(COMPLETIONS, echoing);
        prop_assert_eq!(joined(&events, "/choices/0/text"), joined([&whole], "/choices/0/text"));
        let (events, whole) = both(GENERATE, ask(GENERATE, json!({"sampling_params": extra})));
        prop_assert_eq!(&events[events.len() - 1]["text"], &whole["text"]);
    });
}

#[test]
fn finish_reasons_tell_the_truth() {
    let served = serve(say(&format!("one two{}", writes(&["x"]))));
    let whole_call = tokens(&tiny().tokenizer, &format!("one two{}", writes(&["x"]))).len();
    for (extra, chat, messages, responses) in [
        (json!({}), "tool_calls", "tool_use", "completed"),
        (json!({"stop": "two"}), "stop", "stop_sequence", "completed"),
        (json!({"max_tokens": whole_call}), "length", "max_tokens", "incomplete"),
        (json!({"max_tokens": whole_call - 25}), "length", "max_tokens", "incomplete"),
    ] {
        let reply = |path| served.ok(path, &with_tool(path, extra.clone()));
        assert_eq!(reply(CHAT)["choices"][0]["finish_reason"], chat);
        assert_eq!(reply(MESSAGES)["stop_reason"], messages);
        assert_eq!(reply(RESPONSES)["status"], responses);
    }
    let cut = served.ok(MESSAGES, &with_tool(MESSAGES, json!({"max_tokens": whole_call - 25})));
    assert_eq!(cut["content"], json!([{"type": "text", "text": "one two"}]));
}

#[test]
fn usage_counts_a_prompt_once_with_its_cached_and_reasoning_tokens() {
    let served = serve(say("~~</think>~"));
    let extra = json!({"thinking": true, "n": 2, "return_cached_tokens_details": true});
    let reply = served.ok(CHAT, &ask(CHAT, extra));
    let (prompt, tiers) =
        (served.last_request().prompt.len(), json!({"device": 2, "host": 1, "storage": 0}));
    let usage = json!({
        "prompt_tokens": prompt, "completion_tokens": 10, "total_tokens": prompt + 10,
        "prompt_tokens_details": {"cached_tokens": 3, "cached_tokens_details": tiers},
        "completion_tokens_details": {"reasoning_tokens": 6}, "reasoning_tokens": 6,
    });
    assert_eq!((&reply["usage"], &reply["sglext"]["cached_tokens_details"]), (&usage, &tiers));
    let usage = served.ok(MESSAGES, &ask(MESSAGES, json!({})))["usage"].take();
    assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [prompt - 3, 3]);
}

#[test]
fn reasoning_can_be_left_in_the_content_or_sent_in_one_piece() {
    let served = serve(say("a b</think>c"));
    let mixed = served.ok(CHAT, &ask(CHAT, json!({"thinking": true, "separate_reasoning": false})));
    assert_eq!(mixed["choices"][0]["message"]["content"], "a b</think>c");
    assert_eq!(mixed["usage"]["reasoning_tokens"], 0);
    let events =
        served.events(CHAT, &ask(CHAT, json!({"thinking": true, "stream_reasoning": false})));
    let deltas: Vec<_> =
        events.skip(1).map(|mut event| event["choices"][0]["delta"].take()).collect();
    assert_eq!(deltas, [json!({"reasoning_content": "a b"}), json!({"content": "c"}), json!({})]);
}

#[test]
fn characters_that_span_tokens_arrive_whole() {
    let served = serve(say("🌊中"));
    let events = served.events(CHAT, &ask(CHAT, json!({})));
    let deltas: Vec<_> = events.map(|event| joined([&event], "/choices/0/delta/content")).collect();
    assert_eq!(deltas, ["", "🌊", "中", ""]);
    let reply = served.ok(CHAT, &ask(CHAT, json!({"logprobs": true, "max_tokens": 5})));
    assert_eq!(reply["choices"][0]["message"]["content"], "🌊\u{FFFD}");
    let first = &reply["choices"][0]["logprobs"]["content"][0];
    assert_eq!((&first["token"], &first["bytes"]), (&json!("bytes:\\xf0"), &json!([0xF0])));
}

#[test]
fn a_stop_inside_a_step_of_several_tokens_cuts_text_and_logprobs_there() {
    let served = serve(Act::Stall("123456".into()));
    for max_tokens in [5, 50] {
        let extra = json!({"stop": ["45", "23"], "max_tokens": max_tokens, "logprobs": 0});
        let reply = served.ok(COMPLETIONS, &ask(COMPLETIONS, extra));
        let choice = &reply["choices"][0];
        assert_eq!(
            [&choice["text"], &choice["finish_reason"], &choice["matched_stop"]],
            ["1", "stop", "23"]
        );
        assert_eq!(choice["logprobs"]["tokens"], json!(["1", "2", "3"]));
        assert_eq!(reply["usage"]["completion_tokens"], 3);
    }
    assert_eq!(served.causes(), [Cause::StopString]);
}

#[test]
fn echo_scores_the_prompt() {
    let served = serve(say("3"));
    let ids = tokens(&tiny().tokenizer, "12");
    let reply = served.ok(COMPLETIONS, &json!({"prompt": ids, "echo": true, "logprobs": 1}));
    let [two, three] = [1, 2].map(|step| -((ids[0] + step) as f32) / 8.0);
    let logprobs = json!({
        "tokens": ["1", "2", "3"], "token_logprobs": [null, two, three],
        "top_logprobs": [null, {"2": two}, {"3": three}], "text_offset": [0, 1, 2],
    });
    assert_eq!(
        (&reply["choices"][0]["text"], &reply["choices"][0]["logprobs"]),
        (&json!("123"), &logprobs)
    );
}

#[test]
fn a_long_argument_streams_before_its_parameter_closes() {
    let call = writes(&["first line\nsecond"]);
    let served = serve(Act::Stall(call[..call.find("second").unwrap()].into()));
    for (path, pointer, expected) in [
        (CHAT, "/choices/0/delta/tool_calls/0/function/arguments", r#"{"input": "first line\n"#),
        (MESSAGES, "/delta/partial_json", r#"{"input": "first line\n"#),
        (RESPONSES, "/delta", "first line\n"),
    ] {
        let mut so_far = String::new();
        let mut events = served.events(path, &with_tool(path, json!({}))).take(100);
        assert!(events.any(|event| {
            so_far += &joined([&event], pointer);
            so_far == expected
        }));
    }
}

#[test]
fn silence_is_filled_with_the_keep_alive_that_each_client_honours() {
    let settings = Settings { keep_alive: Duration::from_millis(5), ..Settings::new("tiny") };
    let served = Setup { settings, ..Setup::default() }.serve(|_| Act::Stall(String::new()));
    let ping = r#"data: {"type":"ping"}"#;
    let signs = [
        r#""delta":{},"logprobs":null,"finish_reason":null"#,
        ": keep-alive",
        ping,
        ping,
        ": keep-alive",
    ];
    for (path, sign) in ALL.into_iter().zip(signs) {
        let lines = served.lines(path, &ask(path, json!({}))).take(10);
        assert!(lines.filter(|line| line.contains(sign)).count() >= 3, "{path}");
    }
}

#[test]
fn a_failure_ends_the_stream_with_an_error_and_no_finish_reason() {
    let served = serve(Act::Fail("a".into(), Cause::NonFiniteLogits));
    for path in ALL {
        let events: Vec<_> = served.events(path, &ask(path, json!({}))).collect();
        let error = if path == RESPONSES { "/response/error/message" } else { "/error/message" };
        assert!(joined(events.last(), error).contains("non_finite_logits"), "{events:?}");
        assert_eq!(joined(&events, "/choices/0/finish_reason"), "");
        assert_eq!(served.post(path, &ask(path, json!({}))).status(), 500);
    }
}

#[test]
fn a_client_that_leaves_cancels_its_requests() {
    let served = serve(Act::Stall("a".into()));
    for (done, stream) in [(0, true), (2, false)] {
        let body = ask(CHAT, json!({"n": 2, "stream": stream})).to_string();
        let head = format!(
            "POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let socket = served.connect(&(head + &body));
        eventually(|| served.requests().len() == done + 2);
        assert_eq!(served.causes().len(), done);
        drop(socket);
        eventually(|| served.causes() == vec![Cause::ClientGone; done + 2]);
    }
}

#[test]
fn a_namespaced_tool_is_flattened_for_the_model_and_restored_for_codex() {
    let served = serve(say(&dsml(&[("mcp__files__list", &[])])));
    let tools = json!([{"type": "namespace", "name": "mcp__files__", "tools": [{"type": "function", "name": "list"}]}]);
    let call = served.ok(RESPONSES, &ask(RESPONSES, json!({"tools": tools})))["output"][0].take();
    assert_eq!(
        [&call["namespace"], &call["name"], &call["arguments"]],
        ["mcp__files__", "list", "{}"]
    );
    served.ok(RESPONSES, &json!({"tools": tools, "input": [call]}));
    assert!(served.last_prompt().contains("invoke name=\"mcp__files__list\""));
}

#[test]
fn usage_is_null_before_the_last_chunk_unless_it_is_continuous() {
    let served = serve(say("~~"));
    let usages = |options: Value| -> Vec<_> {
        let events = served.events(CHAT, &ask(CHAT, json!({"stream_options": options})));
        events.map(|event| event.get("usage").unwrap()["completion_tokens"].as_u64()).collect()
    };
    assert_eq!(usages(json!({"include_usage": true})), [None, None, None, None, Some(3)]);
    assert_eq!(usages(json!({"continuous_usage_stats": true})), [1, 1, 2, 3].map(Some));
}

#[test]
fn a_message_that_fills_the_context_says_so() {
    let output = "~".repeat(20);
    let served = Setup { context_tokens: 20, ..Setup::default() }.serve(move |_| say(&output));
    for (max_tokens, reason) in [(2, "max_tokens"), (99, "model_context_window_exceeded")] {
        let message = served.ok(MESSAGES, &ask(MESSAGES, json!({"max_tokens": max_tokens})));
        assert_eq!(message["stop_reason"], reason);
    }
}

#[test]
fn a_message_that_reaches_the_servers_limit_has_not_filled_the_context() {
    let mut setup = Setup::default();
    setup.settings.max_new_tokens = Some(3);
    let served = setup.serve(|_| say("~~~~~~~~"));
    let message = served.ok(MESSAGES, &ask(MESSAGES, json!({"max_tokens": 99})));
    assert_eq!(message["stop_reason"], "max_tokens");
}

#[test]
fn a_thinking_budget_bounds_the_reasoning() {
    let served = serve(say("~~~</think>~"));
    let reply = |budget: u32| {
        let thinking = json!({"type": "enabled", "budget_tokens": budget});
        served.post(MESSAGES, &ask(MESSAGES, json!({"thinking": thinking}))).into_body()
    };
    assert_eq!(reply(4)["usage"]["output_tokens_details"]["thinking_tokens"], 4);
    // A script cannot follow a mask, as a model does.
    assert!(joined([&reply(3)], "/error/message").contains("grammar_failed"));
}

#[test]
fn a_templates_model_reasons_and_calls_tools_in_every_dialect() {
    let (arguments, dense) = (r#"{"input": "a\n\"b\""}"#, "{\n\"input\":\"a\\n\\\"b\\\"\" }");
    let call = hermes_call("write", dense);
    let late_name = format!(r#"[{{"arguments": {dense}, "name": "write"}}]"#);
    let early_name = format!(r#"[{{"name": "write", "arguments": {dense}}}]"#);
    for (text, opens_reasoning, output) in [
        (load_hermes(), true, format!("Hm.</think>So:\n{call}")),
        (load_hermes(), false, format!("<think>\nHm.\n</think>\n\nSo:\n{call}")),
        (load_granite(), false, format!("<think>Hm.</think>So:<tool_call>{late_name}")),
        (load_granite(), false, format!("<think>Hm.</think>So:<|tool_call|>{early_name}")),
        (load_generic(), false, format!("<think>Hm.</think>So:\n<tool_call>{early_name}")),
    ] {
        let served = Setup { text, ..Setup::default() }.serve(move |_| say(&output));
        let extra = json!({
            "chat_template_kwargs": {"opens_reasoning": opens_reasoning}, "thinking": true,
            "logprobs": true, "stream_options": {"include_usage": true},
        });
        let message = ["reasoning_content", "content", "tool_calls/0/function/arguments"];
        let checks: [(_, Agreement, _, _, _); 3] = [
            (
                MESSAGES,
                assert_messages_agree,
                "content",
                ["0/thinking", "1/text", "2/input/input"],
                "a\n\"b\"",
            ),
            (
                RESPONSES,
                assert_responses_agree,
                "output",
                ["0/content/0/text", "1/content/0/text", "2/input"],
                "a\n\"b\"",
            ),
            (CHAT, assert_chat_agrees, "choices/0/message", message, arguments),
        ];
        for (path, assert_agrees, parts, pointers, input) in checks {
            let request = with_tool(path, extra.clone());
            let whole = served.ok(path, &request);
            let found = pointers.map(|pointer| joined([&whole], &format!("/{parts}/{pointer}")));
            assert_eq!(found, ["Hm.", "So:", input], "{whole}");
            assert_agrees(&served.events(path, &request).collect::<Vec<_>>(), &whole);
            assert!(served.last_prompt().contains(r#""name": "write""#));
        }
    }
}

#[test]
fn each_dialects_switch_steers_a_templates_reasoning() {
    let output = "<think>\nHm.\n</think>\n\nSo.";
    let served = Setup { text: load_hermes(), ..Setup::default() }.serve(move |_| say(output));
    for (path, extra, thinks) in [
        (CHAT, json!({}), true),
        (CHAT, json!({"reasoning_effort": "none"}), false),
        (CHAT, json!({"chat_template_kwargs": {"enable_thinking": false}}), false),
        (CHAT, json!({"chat_template_kwargs": {"thinking": false}}), false),
        (RESPONSES, json!({}), true),
        (RESPONSES, json!({"reasoning": {"effort": "none"}}), false),
        (MESSAGES, json!({}), false),
        (MESSAGES, json!({"thinking": {"type": "adaptive"}}), true),
    ] {
        served.ok(path, &ask(path, extra.clone()));
        assert_eq!(served.last_prompt().ends_with("</think>\n\n"), !thinks, "{path} {extra}");
    }
    let whole = served.ok(CHAT, &ask(CHAT, json!({"separate_reasoning": false})));
    assert_eq!(whole["choices"][0]["message"]["content"], output);
}

#[test]
fn a_named_tool_is_called_once_in_every_dialect() {
    for (path, choice) in [
        (CHAT, json!({"type": "function", "function": {"name": "write"}})),
        (MESSAGES, json!({"type": "tool", "name": "write"})),
        (RESPONSES, json!({"type": "custom", "name": "write"})),
    ] {
        let request = with_tool(path, json!({"tool_choice": choice}));
        // A script that leaves the grammar fails its request.
        let is_allowed = |inputs| serve(say(&writes(inputs))).post(path, &request).status() == 200;
        assert_eq!([&["a"][..], &["a", "b"]].map(is_allowed), [true, false], "{path}");
    }
}

#[test]
fn a_reply_names_its_request_in_the_headers_even_if_that_fails() {
    let served = serve(Act::Fail("a".into(), Cause::DeviceFault));
    let reply = served.post(MESSAGES, &ask(MESSAGES, json!({})));
    let name = served.last_request().id;
    assert_eq!([&reply.headers()["request-id"], &reply.headers()["x-request-id"]], [&name; 2]);
}

#[test]
fn a_long_reply_arrives_whole() {
    let output = "~".repeat(2000);
    let reply = serve(say(&output)).ok(COMPLETIONS, &ask(COMPLETIONS, json!({"max_tokens": 3000})));
    assert_eq!(reply["choices"][0]["text"], output);
}

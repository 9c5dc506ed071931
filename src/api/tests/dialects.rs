//! How each dialect's requests become prompts, and how each reports a refusal.

use std::time::Duration;

use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::Settings,
    request::{Cause, Ending, Penalties, SamplingParams},
    text::fixtures::dsml,
};

#[test]
fn one_conversation_gives_one_prompt_in_all_three_dialects() {
    let served = serve(say(""));
    let schema = json!({"type": "object", "properties": {"p": {"type": "string"}}});
    let function = json!({"name": "ls", "description": "List.", "parameters": schema});
    served.ok(CHAT, &json!({
        "reasoning_effort": "low",
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "S1"}, {"type": "text", "text": "S2"}]},
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": "A", "reasoning": "R", "tool_calls": [
                {"id": "1", "function": {"name": "ls", "arguments": {"p": "."}}},
                {"id": "2", "function": {"name": "ls", "arguments": ""}},
            ]},
            {"role": "tool", "tool_call_id": "2", "content": null},
            {"role": "tool", "tool_call_id": "1", "content": "one"},
            {"role": "user", "content": "More"},
        ],
    }));
    let expected = served.last_prompt();
    let results = "<tool_result>one</tool_result>\n\n<tool_result></tool_result>\n\nMore";
    assert!(expected.starts_with("<｜begin▁of▁sentence｜>S1\n\nS2\n\n## Tools"), "{expected}");
    assert!(
        expected.ends_with(&format!("<｜User｜>{results}<｜Assistant｜><think>")),
        "{expected}"
    );

    served.ok("/v1/messages?beta=true", &json!({
        "model": "claude-sonnet", "thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"},
        "system": [{"type": "text", "text": "S1", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "S2"}],
        "tools": [{"name": "ls", "description": "List.", "input_schema": schema}],
        "messages": [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "thinking", "thinking": "R", "signature": "x"},
                {"type": "text", "text": "A"},
                {"type": "tool_use", "id": "1", "name": "ls", "input": {"p": "."}},
                {"type": "tool_use", "id": "2", "name": "ls", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "one"}]},
                {"type": "tool_result", "tool_use_id": "2"},
            ]},
            {"role": "system", "content": "More"},
        ],
    }));
    assert_eq!(served.last_prompt(), expected);

    served.ok(RESPONSES, &json!({
        "instructions": "S1", "reasoning": {"effort": "medium"}, "store": false,
        "tools": [{"type": "web_search"}, {"type": "function", "name": "ls", "description": "List.", "parameters": schema}],
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "S2"}]},
            {"role": "user", "content": "Q"},
            {"type": "reasoning", "summary": [], "content": null, "encrypted_content": "weir-1:R"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
            {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{\"p\":\".\"}"},
            {"type": "function_call", "call_id": "2", "name": "ls", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "one"}]},
            {"type": "function_call_output", "call_id": "2", "output": ""},
            {"role": "user", "content": "More"},
        ],
    }));
    assert_eq!(served.last_prompt(), expected);
}

#[test]
fn a_reply_that_is_sent_back_extends_the_prompt_by_what_the_model_wrote() {
    let output = "Hm.\n</think>\nSo:".to_owned()
        + &dsml(&[("f", &[("s", true, " a\n"), ("l", false, "[1, 2.5]")])]);
    let served = serve(say(&output));
    let tools =
        json!([{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]);
    let mut request = ask(CHAT, json!({"tools": tools, "thinking": true}));
    let message = served.ok(CHAT, &request)["choices"][0]["message"].take();
    let first = served.last_prompt();
    let result =
        json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "r"});
    request["messages"].as_array_mut().unwrap().extend([message, result]);
    served.ok(CHAT, &request);
    assert!(served.last_prompt().starts_with(&(first + &output + "<｜end▁of▁sentence｜>")));
}

#[test]
fn claude_codes_billing_nonce_does_not_reach_the_prompt() {
    let served = serve(say(""));
    let block = |text: &str| json!({"type": "text", "text": text});
    for system in [
        json!([block("x-anthropic-billing-header: cc_version=2; cch=a1b2;"), block("S")]),
        json!("x-anthropic-billing-header: cc_version=2; cch=ffff;\n\nS"),
    ] {
        let request = ask(MESSAGES, json!({"system": system}));
        served.ok(MESSAGES, &request);
        assert_eq!(
            served.last_prompt(),
            "<｜begin▁of▁sentence｜>S<｜User｜>Hello<｜Assistant｜></think>"
        );
        let counted = served.ok("/v1/messages/count_tokens", &request);
        assert_eq!(counted["input_tokens"], served.last_request().prompt.len());
    }
}

#[test]
fn histories_that_an_agent_cannot_mend_are_accepted() {
    let served = serve(say(""));
    let body = r#"{"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "lost",
        "content": [{"type": "text", "text": "cut \ud83c, whole \ud83c\udf0a, \\ud83c"}, {"type": "image"}]}]}]}"#;
    assert_eq!(served.send("POST", MESSAGES, &[], &format!("\u{FEFF}{body}")).status(), 200);
    let prompt = served.last_prompt();
    assert!(
        prompt.contains("cut \u{FFFD}, whole 🌊, \\ud83c\n\n[A part that is not text"),
        "{prompt}"
    );
}

#[test]
fn rarer_forms_of_history_and_tools_reach_the_prompt() {
    let served = serve(say(""));
    let function = json!({"name": "ls", "arguments": "{}"});
    let tools = json!([{"type": "function", "name": "ls", "function": {"name": "ls"}}]);
    let text = json!([{"type": "text", "text": "C"}]);
    let blocks = json!([
        {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}},
        {"type": "search_result", "title": "U", "source": "S", "content": text},
    ]);
    for (path, message, expected) in [
        (CHAT, json!({"role": "assistant", "function_call": function}), "invoke name=\"ls\""),
        (CHAT, json!({"role": "assistant", "content": null, "refusal": "No."}), "</think>No."),
        (CHAT, json!({"role": "system", "tools": tools}), "{\"name\": \"ls\"}"),
        (MESSAGES, json!({"role": "user", "content": blocks}), "T\n\nD\n\nU\n\nS\n\nC"),
        (RESPONSES, json!({"type": "additional_tools", "tools": tools}), "{\"name\": \"ls\"}"),
        (
            RESPONSES,
            json!({"type": "current_time_reminder", "current_time": "noon"}),
            "reminder｜>noon",
        ),
    ] {
        let field = if path == RESPONSES { "input" } else { "messages" };
        served.ok(path, &json!({field: [message, {"role": "user", "content": "Q"}]}));
        assert!(served.last_prompt().contains(expected), "{}", served.last_prompt());
    }
}

#[test]
fn a_request_overrides_the_servers_thinking_default() {
    let mut settings = Settings::new("tiny");
    settings.thinking.enabled = Some(true);
    let served = Setup { settings, ..Setup::default() }.serve(|_| say(""));
    for (path, extra, thinks) in [
        (CHAT, json!({}), true),
        (CHAT, json!({"reasoning_effort": "NONE"}), false),
        (
            CHAT,
            json!({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": false}}),
            false,
        ),
        (
            MESSAGES,
            json!({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}),
            false,
        ),
        (RESPONSES, json!({"reasoning": {"effort": "none"}}), false),
        (CHAT, json!({"reasoning": {"enabled": false}}), false),
        (MESSAGES, json!({"thinking": {"type": "between_tools"}}), false),
        (
            MESSAGES,
            json!({"chat_template_kwargs": {"thinking": false}, "output_config": {"effort": "max"}}),
            false,
        ),
    ] {
        served.ok(path, &ask(path, extra.clone()));
        assert_eq!(served.last_prompt().ends_with("<think>"), thinks, "{extra}");
    }
}

#[test]
fn options_reach_the_generator() {
    let served = serve(say(""));
    let extra = json!({
        "temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "seed": u64::MAX, "n": 2, "top_logprobs": 3,
        "frequency_penalty": 1, "presence_penalty": -1, "repetition_penalty": 1.5, "logit_bias": {"9": -100},
        "max_completion_tokens": 20.0, "min_tokens": 2, "stop_token_ids": [5], "ignore_eos": true,
        "priority": -3, "cache_salt": "tenant", "rid": "job", "unknown": {"field": 1}, "lora_path": null,
    });
    served.send("POST", CHAT, &[("x-session-affinity", "a")], &ask(CHAT, extra).to_string());
    served.send("POST", CHAT, &[("x-session-affinity", "b")], &ask(CHAT, json!({})).to_string());
    let [first, second, plain] = &served.requests()[..] else { panic!("three were expected") };
    let sampling = SamplingParams {
        temperature: 0.5,
        top_k: 7,
        top_p: 0.25,
        min_p: 0.125,
        seed: u64::MAX,
        top_logprobs: 3,
    };
    assert_eq!(
        (first.sampling, second.sampling),
        (sampling, SamplingParams { seed: 0, ..sampling })
    );
    let logit_bias = vec![(9, -100.0)];
    assert_eq!(
        first.penalties,
        Penalties { frequency: 1.0, presence: -1.0, repetition: 1.5, logit_bias }
    );
    assert_eq!(
        (first.max_new_tokens, first.min_new_tokens, &first.stop_tokens[..]),
        (20, 2, &[5][..])
    );
    assert_eq!((first.priority, &*first.cache_salt, &*second.id), (-3, "tenant", "job_1"));
    assert!(first.client == second.client && first.client != plain.client);
    assert_eq!(
        (plain.prompt.len() as u32 + plain.max_new_tokens, &plain.stop_tokens[..]),
        (8192, &[1][..])
    );
}

#[test]
fn a_bad_value_gets_a_400_that_names_it_and_disturbs_nobody() {
    let served = serve(Act::Stall("a".into()));
    let _healthy = served.lines(CHAT, &ask(CHAT, json!({})));
    let function = |function: Value| json!({"tools": [{"type": "function", "function": function}]});
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    let big_schema = json!({"title": "x".repeat(300_000)});
    for (path, extra, field) in [
        (CHAT, json!({"top_logprobs": 1_000_000}), "top_logprobs"),
        (CHAT, json!({"logit_bias": {"384": 1}}), "logit_bias"),
        (CHAT, json!({"logit_bias": {"3": 1e300}}), "logit_bias.3"),
        (CHAT, json!({"temperature": 1e300}), "temperature"),
        (CHAT, json!({"temperature": "NaN"}), "temperature"),
        (CHAT, json!({"n": 129}), "n"),
        (CHAT, json!({"max_tokens": 2, "min_tokens": 3}), "min_tokens"),
        (CHAT, json!({"stop": ["a", 1]}), "stop[1]"),
        (CHAT, json!({"rid": "a\nforged line"}), "rid"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": [{"role": "robot"}]}), "messages[0].role"),
        (CHAT, json!({"messages": image}), "messages[0].content[0].type"),
        (CHAT, json!({"lora_path": "x"}), "lora_path"),
        (CHAT, json!({"guided_json": "{"}), "guided_json"),
        (RESPONSES, json!({"include": ["message.output_text.logprobs"]}), "include[0]"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice"),
        (
            CHAT,
            json!({"tool_choice": {"type": "function", "function": {"name": "f"}}}),
            "tool_choice",
        ),
        (CHAT, function(json!({"name": "a\"b"})), "tools[0].function.name"),
        (CHAT, function(json!({"name": "f", "parameters": big_schema})), "tools[0].function"),
        (CHAT, json!({"regex": "("}), "regex"),
        (CHAT, json!({"regex": "a", "ebnf": "root ::= \"a\""}), "ebnf"),
        (
            CHAT,
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}),
            "response_format.json_schema.schema",
        ),
        (COMPLETIONS, json!({"prompt": [[1], [384]]}), "prompt[1]"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 9], "n": 128}), "n"),
        (COMPLETIONS, json!({"best_of": 2}), "best_of"),
        (GENERATE, json!({"text": null, "input_ids": []}), "input_ids"),
        (GENERATE, json!({"logprob_start_len": 99}), "logprob_start_len"),
        (GENERATE, json!({"sampling_params": {"top_p": 2}}), "sampling_params.top_p"),
        (GENERATE, json!({"sampling_params": [{}, {}]}), "sampling_params"),
        (
            MESSAGES,
            json!({"tools": [{"type": "web_search_20250305", "name": "w"}]}),
            "tools[0].type",
        ),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
    ] {
        let reply = served.post(path, &ask(path, extra));
        let message = reply.body()["error"]["message"].as_str().unwrap_or_default();
        assert!(
            reply.status() == 400 && message.starts_with(&format!("`{field}` ")),
            "{field}: {message}"
        );
    }
    assert_eq!((served.requests().len(), served.causes().len()), (1, 0));
}

#[test]
fn each_dialect_signals_overflow_as_its_agent_expects() {
    let served = Setup { context_tokens: 20, ..Setup::default() }.serve(|_| say(""));
    let long = json!([{"role": "user", "content": "~".repeat(30)}]);
    let chat = served.post(CHAT, &json!({"messages": long}));
    assert_eq!((chat.status().as_u16(), &chat.body()["code"]), (400, &json!(400)));
    assert_eq!(chat.body()["error"]["code"], "context_length_exceeded");
    assert!(
        chat.body()["message"].as_str().unwrap().contains("maximum context length is 20 tokens")
    );

    let error = json!({"type": "invalid_request_error", "message": "prompt is too long: 35 tokens > 20 maximum"});
    let messages = served.post(MESSAGES, &json!({"messages": long}));
    assert_eq!(*messages.body(), json!({"type": "error", "error": error}));

    let last = served.events(RESPONSES, &json!({"input": long})).last().unwrap();
    assert_eq!(last["type"], "response.failed");
    assert_eq!(last["response"]["error"]["code"], "context_length_exceeded");

    // A budget that does not fit is an overflow for Chat, as in SGLang. Claude Code's is cut to fit.
    assert_eq!(served.post(CHAT, &ask(CHAT, json!({"max_tokens": 20}))).status(), 400);
    served.ok(MESSAGES, &ask(MESSAGES, json!({"max_tokens": 32_000})));
    let request = served.last_request();
    assert_eq!(request.prompt.len() as u32 + request.max_new_tokens, 20);
}

#[test]
fn auto_truncation_cuts_the_prompt_and_the_budget() {
    let settings = Settings { auto_truncate: true, ..Settings::new("tiny") };
    let served = Setup { settings, context_tokens: 20, ..Setup::default() }.serve(|_| say(""));
    served.ok(COMPLETIONS, &json!({"prompt": vec![7; 30], "max_tokens": 99}));
    assert_eq!((served.last_request().prompt.len(), served.last_request().max_new_tokens), (19, 1));
}

#[test]
fn a_run_that_cannot_be_cut_is_an_overflow_or_else_is_refused_as_such() {
    let body = json!({"prompt": "~".repeat((1 << 20) + 1)});
    for (context_tokens, cause) in [(20, "maximum context length"), (1 << 21, "without a break")] {
        let served = Setup { context_tokens, ..Setup::default() }.serve(|_| say(""));
        let reply = served.post(COMPLETIONS, &body);
        assert_eq!(reply.status(), 400);
        assert!(reply.body()["message"].as_str().unwrap().contains(cause), "{}", reply.body());
    }
}

#[test]
fn overload_is_a_503_with_retry_after_even_for_a_stream() {
    let retry_after = Some(Duration::from_millis(2500));
    let served =
        serve(Act::Refuse(Ending { retry_after, ..Ending::new(Cause::Overloaded, "full") }));
    for path in [CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE] {
        let reply = served.post(path, &ask(path, json!({"stream": true})));
        assert_eq!(reply.status(), 503);
        assert_eq!(
            [&reply.headers()["retry-after"], &reply.headers()["retry-after-ms"]],
            ["3", "2500"]
        );
        let kind = if path == MESSAGES { "overloaded_error" } else { "server_error" };
        assert_eq!(
            [&reply.body()["error"]["type"], &reply.body()["error"]["message"]],
            [kind, "full"]
        );
    }
}

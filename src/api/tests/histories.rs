//! Nothing in an earlier turn is refused, in any dialect.

use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::{conversation::content::LEFT_OUT, fuzz::requests},
    text::fixtures::{HERMES_TOKENS, tiny, with_template},
};

const DIALECTS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

fn body(path: &str, messages: &[Value]) -> Value {
    json!({if path == RESPONSES { "input" } else { "messages" }: messages, "thinking": true,
        "chat_template_kwargs": {"drop_thinking": false}})
}

/// The prompt for `messages`, or the field that is refused.
fn prompt(path: &str, messages: &[Value]) -> Result<String, Value> {
    let asked = requests(path, body(path, messages).to_string().as_bytes());
    let asked = asked.map_err(|mut error| error["param"].take())?;
    Ok(tiny().tokenizer.decode(&asked[0].prompt, false))
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

fn image(path: &str) -> Value {
    match path {
        CHAT => json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        MESSAGES => json!({"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        _ => json!({"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
    }
}

fn call_and_result(path: &str) -> [Value; 2] {
    match path {
        CHAT => [
            json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}),
            json!({"role": "tool", "tool_call_id": "1", "content": "r"}),
        ],
        MESSAGES => [
            assistant(json!([{"type": "tool_use", "id": "1", "name": "f", "input": {}}])),
            user(json!([{"type": "tool_result", "tool_use_id": "1", "content": "r"}])),
        ],
        _ => [
            json!({"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": "1", "output": "r"}),
        ],
    }
}

#[test]
fn media_is_refused_only_in_the_users_own_newest_message() {
    let others =
        [json!({"type": "input_audio"}), json!({"type": "file"}), json!({"type": "document"})];
    for path in DIALECTS {
        let field = if path == RESPONSES { "input" } else { "messages" };
        for media in others.iter().cloned().chain([image(path)]) {
            let shown = user(json!([{"type": "text", "text": "Look"}, media]));
            let reminder = json!({"role": "system", "content": "S"});
            for newest in [vec![shown.clone()], vec![shown.clone(), reminder]] {
                assert_eq!(
                    prompt(path, &newest),
                    Err(json!(format!("{field}[0].content[1].type")))
                );
            }
            let [call, result] = call_and_result(path);
            for history in [
                vec![shown.clone(), assistant("A"), user("Q")],
                vec![shown.clone(), user("Never mind")],
                vec![shown.clone(), call.clone(), result.clone()],
                vec![user("Q"), call, result, shown],
            ] {
                let first = prompt(path, &history).unwrap();
                assert!(first.contains(&format!("Look\n\n{LEFT_OUT}")), "{first}");
                let longer = [history, vec![assistant("A"), user("More")]].concat();
                assert!(prompt(path, &longer).unwrap().starts_with(&first));
            }
        }
    }
    let prefilled = [user(json!([image(MESSAGES)])), assistant("It shows")];
    assert_eq!(prompt(MESSAGES, &prefilled), Err(json!("messages[0].content[0].type")));
}

#[test]
fn what_can_be_read_of_an_unknown_part_or_item_reaches_the_model() {
    let blob = "A".repeat(300);
    let found = json!([{"type": "web_search_result", "title": "T", "encrypted_content": "x"}]);
    let parts = json!([
        {"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."},
    ]);
    let cut_call = json!({"function": {"name": "f", "arguments": "{\"a\": \"b"}});
    for (path, message, expected) in [
        (CHAT, assistant(json!([{"type": "reasoning", "reasoning": "R"}, "A"])), "R</think>A"),
        (CHAT, assistant(json!([{"type": "thinking", "thinking": [{"text": "R"}]}])), "R</think>"),
        (CHAT, assistant(json!([{"type": "tool_use", "name": "f"}])), "invoke name=\"f\""),
        (CHAT, json!({"role": "assistant", "tool_calls": [cut_call]}), ">{\"a\": \"b</"),
        (
            CHAT,
            json!({"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "f", "input": "i"}}]}),
            "name=\"input\" string=\"true\">i<",
        ),
        (CHAT, json!({"role": "model", "content": "A"}), "</think>A"),
        (CHAT, json!({"role": "critic", "content": 7}), "<｜User｜>7"),
        (CHAT, user(json!([{"type": "new", "text": "kept"}])), "<｜User｜>kept"),
        (
            MESSAGES,
            assistant(
                json!([{"type": "web_search_tool_result", "content": found, "cache_control": {}}]),
            ),
            r#"[web_search_tool_result: {"content":[{"type":"web_search_result","title":"T"}]}]"#,
        ),
        (
            MESSAGES,
            assistant(json!([{"type": "compaction", "content": "So far"}])),
            "</think>So far",
        ),
        (
            MESSAGES,
            json!({"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]}),
            r#"[tool_addition: {"tool":{"name":"f"}}]"#,
        ),
        (
            RESPONSES,
            json!({"type": "agent_message", "content": parts}),
            "<｜User｜>Task:\n\nCount.",
        ),
        (
            RESPONSES,
            json!({"type": "compaction", "encrypted_content": blob}),
            "<｜User｜>[compaction]",
        ),
        (
            RESPONSES,
            json!({"type": "image_generation_call", "id": "ig_1", "result": blob}),
            r#"</think>[image_generation_call: {"result":"…"}]"#,
        ),
        (
            RESPONSES,
            json!({"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}}),
            "invoke name=\"shell\">\n<｜DSML｜parameter name=\"action\"",
        ),
        (
            RESPONSES,
            json!({"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "o"}]}),
            r#"<tool_result>{"stdout":"o"}</tool_result>"#,
        ),
    ] {
        let prompt = prompt(path, &[message, user("Q")]).unwrap();
        assert!(prompt.contains(expected), "{expected} is not in {prompt}");
    }
}

#[test]
fn any_value_anywhere_in_an_earlier_turn_is_accepted() {
    let odd_values =
        json!([null, true, 1.5, "", "x", [], [null, [1]], {}, {"type": []}, {"type": "x"}]);
    for path in DIALECTS {
        let thought = json!({"type": "reasoning", "summary": [{"text": "R"}]});
        let mut history = vec![user(json!([image(path), {"type": "text", "text": "Q"}]))];
        history.extend(call_and_result(path));
        history.push(if path == RESPONSES { thought } else { assistant(json!([thought])) });
        let (history, mut places) = (Value::from(history), Vec::new());
        super::bodies::pointers(&history, "", &mut places);
        for place in &places {
            for odd in odd_values.as_array().unwrap() {
                let mut history = history.clone();
                *history.pointer_mut(place).unwrap() = odd.clone();
                let messages = [history.as_array().unwrap().clone(), vec![user("Next")]].concat();
                assert!(prompt(path, &messages).is_ok(), "{path} {history}");
            }
        }
    }
}

#[test]
fn tools_on_a_message_are_refused_only_on_the_newest() {
    let with = |tools| json!({"role": "system", "content": "S", "tools": tools});
    let mixed = with(json!([{"type": "web_search"}, {"function": {"name": "ls"}}]));
    assert_eq!(prompt(CHAT, &[user("Q"), mixed.clone()]), Err(json!("messages[1].tools[0].type")));
    assert!(prompt(CHAT, &[mixed, user("Q")]).unwrap().contains(r#"{"name": "ls"}"#));
    assert!(prompt(CHAT, &[with(json!("web")), user("Q")]).is_ok());
}

#[test]
fn an_empty_last_message_does_not_continue_the_assistants() {
    let prompt = prompt(MESSAGES, &[user("Q"), assistant("A"), user(json!([]))]).unwrap();
    assert!(prompt.ends_with("<｜User｜><｜Assistant｜><think>"), "{prompt}");
}

#[test]
fn tools_that_the_history_offers_and_withdraws_can_be_called_or_not() {
    let function =
        |name| json!({"type": "function", "name": name, "parameters": {"type": "object"}});
    let update = |tools| json!({"type": "configuration_update", "tools": tools});
    let responses = json!({"tools": [function("old")], "input": [
        {"type": "additional_tools", "tools": [function("new"), function("old"), function("b<d")]},
        update(json!({"remove": [{"type": "function", "name": "old"}]})),
        user("Q"),
    ]});
    let definition = json!({"type": "tool_definition", "definition": {"name": "new"}});
    let changes = json!([
        {"type": "tool_addition", "tool": definition}, {"type": "tool_removal", "tool": {"name": "old"}},
    ]);
    let messages = json!({
        "tools": [{"name": "old"}], "messages": [user("Q"), {"role": "system", "content": changes}],
    });
    for (name, status) in [("new", 200), ("old", 400)] {
        // A script that leaves the grammar fails its request.
        let served = serve(say(&crate::text::fixtures::dsml(&[(name, &[])])));
        assert_eq!(served.post(RESPONSES, &responses).status(), status, "{name}");
        assert_eq!(served.post(MESSAGES, &messages).status(), status, "{name}");
    }
}

#[test]
fn a_shape_that_the_template_rejects_is_reshaped_without_losing_a_word() {
    let alternating = |system: &str| {
        format!(
            "{{% set ns = namespace(last='assistant') %}}{{% for m in messages %}}\
             {{% if m.role == 'system' %}}{{% if {system} %}}{{{{ raise_exception('system') }}}}{{% endif %}}\
             {{% elif m.role == ns.last or not m.content %}}{{{{ raise_exception('order') }}}}\
             {{% else %}}{{% set ns.last = m.role %}}{{% endif %}}{{{{ m.role }}}}({{{{ m.content }}}}){{% endfor %}}"
        )
    };
    let system = |text| json!({"role": "system", "content": text});
    let [call, result] = call_and_result(CHAT);
    let history = [
        system("S1"),
        system("S2"),
        assistant("Hi"),
        assistant("A"),
        user("Q1"),
        system("S3"),
        result,
        assistant(""),
        user("Q2"),
        call,
        user("Q3"),
    ];
    for (template, start) in [
        (alternating("not loop.first"), "system(S1\n\nS2)user(…)"),
        (alternating("true"), "user(S1\n\nS2)"),
    ] {
        let served =
            Setup { text: with_template(&template, &[]), ..Setup::default() }.serve(|_| say(""));
        served.ok(CHAT, &json!({"messages": history}));
        let prompt = served.last_prompt();
        let middle =
            "assistant(Hi\n\nA)user(Q1\n\nS3\n\n[The result of a tool:]\nr)assistant(…)user(Q2)";
        assert!(prompt.starts_with(&format!("{start}{middle}assistant(<tool_call>")), "{prompt}");
        assert!(
            prompt.contains("[This call has no result.]") && prompt.ends_with("Q3)"),
            "{prompt}"
        );
        let longer = [&history[..], &[assistant("B"), user("Q4")]].concat();
        served.ok(CHAT, &json!({"messages": longer}));
        assert_eq!(served.last_prompt(), format!("{prompt}assistant(B)user(Q4)"));
    }
}

#[test]
fn a_template_gets_each_messages_name_as_text() {
    let template = "{# <tool_call> #}{{ tools[0].function.name if tools }}{% for m in messages %}\
        [{{ m.name }}:{{ m.content }}]{% endfor %}";
    let text = with_template(template, HERMES_TOKENS);
    let think = text.tokenizer.id("<think>").unwrap();
    let served = Setup { text, ..Setup::default() }.serve(|_| say(""));
    let calls =
        ["1", "2"].map(|id| json!({"id": id, "function": {"name": "f", "arguments": "{}"}}));
    let messages = json!([
        {"role": "system", "content": "S", "name": "rules"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A", "name": "bob"},
        {"role": "user", "content": "R", "name": "<think>"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": "two", "name": "second"},
        {"role": "tool", "tool_call_id": "1", "content": "one", "name": "first"},
    ]);
    served.ok(CHAT, &json!({"messages": messages}));
    let prompt = served.last_prompt();
    assert!(prompt.starts_with("[rules:S][:Q][bob:A][<think>:R][:"), "{prompt}");
    assert!(prompt.ends_with("[first:one][second:two]"), "{prompt}");
    assert!(!served.last_request().prompt.contains(&think));
}

#[test]
fn a_strict_schema_that_cannot_be_enforced_is_refused_unless_the_history_brings_it() {
    let list = json!({"type": "array", "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"a": list}});
    let tools = json!([{"type": "function", "name": "f", "strict": true, "parameters": schema}]);
    let text = json!({"format": {"type": "json_schema", "strict": true, "schema": schema}});
    for (name, value) in [("tools", tools), ("text", text)] {
        let outcome =
            |body: Value| crate::api::fuzz::requests(RESPONSES, body.to_string().as_bytes());
        assert!(outcome(json!({"input": [user("Q")], name: value})).is_err(), "{name}");
        let update = json!({"type": "configuration_update", name: value});
        assert!(outcome(json!({"input": [update, user("Q")]})).unwrap()[0].grammar.is_some());
    }
}

#[test]
fn a_tool_of_the_history_stays_strict_beside_one_that_gives_way() {
    let tool = |name, strict, value| {
        let schema = json!({"type": "object", "properties": {"a": value}});
        json!({"type": "function", "name": name, "strict": strict, "parameters": schema})
    };
    let rules = |first_is_strict, second_is_strict| {
        let first = tool("f", first_is_strict, json!({"type": "array", "uniqueItems": true}));
        let tools = [first, tool("g", second_is_strict, json!({"enum": ["only"]}))];
        let body = json!({"input": [{"type": "configuration_update", "tools": tools}, user("Q")]});
        let requests = crate::api::fuzz::requests(RESPONSES, body.to_string().as_bytes());
        requests.unwrap().remove(0).grammar.unwrap().lark
    };
    assert_eq!(rules(true, true), rules(false, true));
    assert_ne!(rules(true, true), rules(false, false));
}

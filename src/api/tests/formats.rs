//! Schemas in each dialect: what `strict` changes, and that a value reaches the client as written.

use serde_json::{Value, json};

use super::fixture::{CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, ask, say, serve};
use crate::text::fixtures::dsml;

/// Each way to ask for an answer under `schema`, and whether it is strict.
fn requests(schema: &Value) -> Vec<(&'static str, Value, bool)> {
    let nested = |strict| json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}});
    let flat = |strict| json!({"type": "json_schema", "schema": schema, "strict": strict});
    let sglang = json!({"json_schema": schema.to_string()});
    vec![
        (CHAT, json!({"response_format": nested(true)}), true),
        (CHAT, json!({"response_format": nested(false)}), false),
        (CHAT, json!({"response_format": {"type": "json_object", "schema": schema}}), false),
        (COMPLETIONS, json!({"response_format": nested(true)}), true),
        (COMPLETIONS, sglang.clone(), false),
        (RESPONSES, json!({"text": {"format": flat(true)}}), true),
        (RESPONSES, json!({"text": {"format": flat(false)}}), false),
        (
            MESSAGES,
            json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
            true,
        ),
        (GENERATE, json!({"sampling_params": sglang}), false),
    ]
}

#[test]
fn a_schema_is_enforced_in_every_dialect() {
    let schema = json!({"type": "object", "properties": {"a": {"minimum": 0}}, "required": ["a"]});
    for (answer, is_valid) in [(r#"{"b":[],"a":1e-5}"#, true), (r#"{"a":-1}"#, false)] {
        let served = serve(say(answer));
        for (path, fields, _) in requests(&schema) {
            let reply = served.post(path, &ask(path, fields));
            assert_eq!(reply.status() == 200, is_valid, "{path}: {}", reply.body());
        }
    }
}

#[test]
fn only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced() {
    let served = serve(say("[1]"));
    for (path, fields, is_strict) in requests(&json!({"type": "array", "uniqueItems": true})) {
        let reply = served.post(path, &ask(path, fields));
        assert_eq!(reply.status(), if is_strict { 400 } else { 200 }, "{path}: {}", reply.body());
        let reason = "schema` cannot be enforced: `uniqueItems`: it is not supported";
        assert_eq!(reply.body().to_string().contains(reason), is_strict, "{}", reply.body());
    }
}

#[test]
fn a_whole_messages_reply_keeps_numbers_that_no_double_holds() {
    let numbers = "[123456789012345678901234567890, 0.1000000000000000000001, 1e400]";
    let served = serve(say(&dsml(&[("f", &[("n", false, numbers)])])));
    let tools = json!([{"name": "f", "input_schema": {"type": "object"}}]);
    // serde_json cannot read the last of them, so the reply comes back as its text.
    let reply = served.ok(MESSAGES, &ask(MESSAGES, json!({"tools": tools, "max_tokens": 500})));
    let input = format!(r#""input":{{"n": {numbers}}}"#);
    assert!(reply.as_str().unwrap().contains(&input), "{reply}");
}

//! Bodies as people and other programs write them, and mutations of them.

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::{
        fuzz::{REQUEST, bodies, requests},
        routes::OPENAPI,
    },
    request::Request,
};

/// The user's own JSON, in which a null or a capital has a meaning.
const VERBATIM: [&str; 5] = ["parameters", "input_schema", "schema", "input", "logit_bias"];

/// What `body` asks of the model, without what is drawn at random.
fn asked(path: &str, body: impl AsRef<[u8]>) -> Vec<Request> {
    let mut asked = requests(path, body.as_ref()).unwrap();
    for request in &mut asked {
        (request.id, request.sampling.seed) = Default::default();
        request.grammar.iter_mut().for_each(|grammar| grammar.family = None);
    }
    asked
}

/// `body` after `change` has seen each of the API's own objects in it.
fn changed(body: &Value, change: &impl Fn(&mut serde_json::Map<String, Value>)) -> Value {
    match body {
        Value::Array(items) => items.iter().map(|item| changed(item, change)).collect(),
        Value::Object(fields) => {
            let mut fields = fields.clone();
            for (name, value) in &mut fields {
                if !VERBATIM.contains(&name.as_str()) || value.is_array() {
                    *value = changed(value, change);
                }
            }
            change(&mut fields);
            fields.into()
        }
        other => other.clone(),
    }
}

#[test]
fn a_byte_order_mark_crlf_capitals_and_nulls_change_nothing() {
    let words = ["type", "role", "tool_choice", "reasoning_effort", "effort", "mode", "syntax"];
    // Every field's name is among the strings of the description.
    let names: Vec<_> = OPENAPI.split('"').skip(1).step_by(2).collect();
    for (path, body) in bodies() {
        let saved = format!("\u{FEFF}{body:#}\n").replace('\n', "\r\n");
        let capitals = changed(&body, &|fields| {
            for word in words.iter().chain(&["truncation"]) {
                if let Some(Value::String(text)) = fields.get_mut(*word) {
                    text.make_ascii_uppercase();
                }
            }
        });
        let nulls = changed(&body, &|fields| {
            names.iter().for_each(|name| _ = fields.entry(*name).or_insert(Value::Null));
            // To SGLang, null here means no limit.
            fields.shift_remove("max_new_tokens");
        });
        let clean = asked(path, body.to_string());
        for variant in [saved, capitals.to_string(), nulls.to_string()] {
            assert_eq!(asked(path, variant), clean, "{path}");
        }
    }
}

#[test]
fn a_body_in_another_encoding_is_told_so() {
    let utf16: Vec<u8> = "\u{FEFF}{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [&utf16[..], b"{\"prompt\": \"caf\xE9\"}"] {
        let error = requests(COMPLETIONS, body).unwrap_err();
        assert!(error["message"].as_str().unwrap().contains("UTF-8"), "{error}");
    }
    assert!(requests("/flush_cache", "\u{FEFF}\r\n".as_bytes()).is_ok());
}

#[test]
fn a_small_body_cannot_ask_for_much_memory() {
    let call = json!({"function": {"name": "f", "arguments": "[],".repeat(1 << 19)}});
    let nested = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    let error = requests(CHAT, nested.to_string().as_bytes()).unwrap_err();
    assert_eq!(error["code"], "request_too_large");

    let served = Setup { context_tokens: 1 << 19, ..Setup::default() }.serve(|_| say(""));
    for (extra, field) in [
        (json!({"prompt": vec![3; 300_000], "n": 128}), "n"),
        (json!({"cache_salt": "s".repeat(1025)}), "cache_salt"),
    ] {
        assert_eq!(served.post(COMPLETIONS, &ask(COMPLETIONS, extra)).body()["param"], field);
    }
}

#[test]
fn mutated_bytes_are_refused_or_can_be_run() {
    REQUEST.check_mutations(400);
}

/// Adds the JSON pointer of everything inside `value`, which lies `at` one.
pub fn pointers(value: &Value, at: &str, found: &mut Vec<String>) {
    let items = value.as_array().into_iter().flatten().enumerate();
    let items = items.map(|(index, item)| (index.to_string(), item));
    let fields = value.as_object().into_iter().flatten().map(|(name, field)| (name.clone(), field));
    for (step, inner) in items.chain(fields) {
        let pointer = format!("{at}/{step}");
        pointers(inner, &pointer, found);
        found.push(pointer);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Most mutations of bytes only break the JSON. These reach the readers behind it.
    #[test]
    fn any_value_in_any_field_is_refused_or_can_be_run(sample: Index, place: Index, odd: Index) {
        let odd_values = json!([null, true, 0, -1, 1e300, u64::MAX, "", "\"<", "#", [], [[]], [null], {}, {"type": []}]);
        let (path, mut body) = sample.get(&bodies()).clone();
        let mut places = Vec::new();
        pointers(&body, "", &mut places);
        *body.pointer_mut(&places[place.index(places.len())]).unwrap() = odd.get(odd_values.as_array().unwrap()).clone();
        (REQUEST.run)(format!("{path} {body}").as_bytes());
    }
}

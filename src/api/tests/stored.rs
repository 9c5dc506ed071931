//! Responses that are stored, named again, retrieved and deleted.

use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::Guards,
    config::{HttpConfig, Secret},
    request::Cause,
    text::fixtures::dsml,
};

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn url(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

#[test]
fn naming_a_response_or_its_items_gives_the_prompt_of_resending_them() {
    let served = serve(say(&format!("R</think>A{}", dsml(&[("f", &[])]))));
    let with = |mut request: Value| {
        request["tools"] = json!([{"type": "function", "name": "f"}]);
        request["reasoning"] = json!({"effort": "low"});
        request
    };
    let request = with(json!({"input": "Q", "instructions": "Not inherited."}));
    let streamed = served.events(RESPONSES, &request).last().unwrap()["response"].take();
    for first in [served.ok(RESPONSES, &request), streamed] {
        assert_eq!(first["store"], true);
        assert_eq!(*served.send("GET", &url(&first), &[], "").body(), first);
        let output = first["output"].as_array().unwrap();
        let result =
            json!({"type": "function_call_output", "call_id": output[2]["call_id"], "output": "r"});
        let between = |items: Vec<Value>| {
            with(json!({"input": ([vec![user("Q")], items, vec![result.clone()]].concat())}))
        };
        served.ok(RESPONSES, &between(output.clone()));
        let expected = served.last_prompt();
        assert!(expected.contains("<think>R</think>A") && expected.contains("<tool_result>r<"));

        for kind in [json!("item_reference"), Value::Null] {
            let references = output.iter().map(|item| json!({"type": kind, "id": item["id"]}));
            served.ok(RESPONSES, &between(references.collect()));
            assert_eq!(served.last_prompt(), expected);
        }
        let chained = with(json!({"previous_response_id": first["id"], "input": [result]}));
        let second = served.ok(RESPONSES, &chained);
        assert_eq!(
            (served.last_prompt(), &second["previous_response_id"]),
            (expected.clone(), &first["id"])
        );
        let counted = served.ok("/v1/responses/input_tokens", &chained);
        assert_eq!(counted["input_tokens"], second["usage"]["input_tokens"]);

        assert_eq!(served.send("DELETE", &url(&first), &[], "").body()["deleted"], true);
        served.ok(RESPONSES, &with(json!({"previous_response_id": second["id"], "input": "More"})));
        assert!(served.last_prompt().starts_with(&format!("{expected}R</think>A")));
    }
}

#[test]
fn a_response_that_was_deleted_or_never_stored_gets_an_error_that_names_store_false() {
    let served = serve(say("A"));
    let deleted = served.ok(RESPONSES, &ask(RESPONSES, json!({})));
    assert_eq!(served.send("DELETE", &url(&deleted), &[], "").status(), 200);
    let unstored = served.ok(RESPONSES, &ask(RESPONSES, json!({"store": false})));
    assert_eq!(unstored["store"], false);
    for response in [deleted, unstored] {
        let reference = json!({"type": "item_reference", "id": response["output"][0]["id"]});
        for (reply, status) in [
            (served.send("GET", &url(&response), &[], ""), 404),
            (served.send("DELETE", &url(&response), &[], ""), 404),
            (served.post(RESPONSES, &json!({"previous_response_id": response["id"]})), 400),
            (served.post(RESPONSES, &json!({"input": [reference, user("Q")]})), 400),
        ] {
            let message = reply.body()["error"]["message"].as_str().unwrap();
            assert!(reply.status() == status && message.contains("`store: false`"), "{message}");
        }
    }
}

#[test]
fn a_response_exists_only_for_the_key_that_made_it() {
    let http = HttpConfig { api_key: Some(Secret::new("a\nb")), ..HttpConfig::default() };
    let guards = Guards::new(&http).unwrap();
    let served = Setup { guards, ..Setup::default() }.serve(|_| say("A"));
    let send = |key, method, path: &str, body: Value| {
        served.send(method, path, &[("x-api-key", key)], &body.to_string())
    };
    let made = send("a", "POST", RESPONSES, json!({"input": "Q", "rid": "same"})).into_body();
    let reference = json!({"input": [{"id": made["output"][0]["id"]}]});
    let statuses = |key| {
        let replies = [
            send(key, "POST", RESPONSES, json!({"previous_response_id": "same"})),
            send(key, "POST", RESPONSES, reference.clone()),
            send(key, "GET", &url(&made), Value::Null),
            send(key, "DELETE", &url(&made), Value::Null),
        ];
        replies.map(|reply| reply.status().as_u16())
    };
    assert_eq!(statuses("b"), [400, 400, 404, 404]);
    assert_eq!(send("b", "POST", RESPONSES, json!({"input": "Q", "rid": "same"})).status(), 200);
    assert_eq!(statuses("a"), [200; 4]);
}

#[test]
fn what_a_stream_sent_before_it_broke_off_can_be_named() {
    for (act, status) in [
        (Act::Stall("~".into()), "cancelled"),
        (Act::Fail("~".into(), Cause::DeviceFault), "failed"),
    ] {
        let served = Setup::default().serve(move |request| match &*request.id {
            "first" => act.clone(),
            _ => say(""),
        });
        let mut events = served.events(RESPONSES, &ask(RESPONSES, json!({"rid": "first"})));
        let delta = events.find(|event| event["delta"] == "~").unwrap();
        if status == "failed" {
            assert_eq!(events.by_ref().last().unwrap()["type"], "response.failed");
        }
        drop(events);
        let stored = || served.send("GET", "/v1/responses/first", &[], "").into_body();
        eventually(|| stored()["status"] == status);
        let reference = json!({"type": "item_reference", "id": delta["item_id"]});
        served.ok(RESPONSES, &json!({"input": [user("Q"), reference, user("Go on")]}));
        assert!(served.last_prompt().contains("</think>~<｜end"), "{}", served.last_prompt());
    }
}

#[test]
fn a_short_request_cannot_recall_without_bound() {
    let served = serve(say(&"~".repeat(1000)));
    let id = served.ok(RESPONSES, &ask(RESPONSES, json!({})))["output"][0]["id"].take();
    let reply = served.post(RESPONSES, &json!({"input": vec![json!({"id": id}); 25_000]}));
    assert_eq!(reply.status(), 413);
}

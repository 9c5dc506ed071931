//! SGLang's own routes.

use serde_json::{Value, json};

use super::fixture::*;
use crate::{api::Settings, request::Cause};

#[test]
fn generate_reports_logprobs_from_the_start_that_was_asked_for() {
    let served = serve(say("!"));
    let request = json!({
        "input_ids": [8, 16, 24], "return_logprob": true, "logprob_start_len": 1, "top_logprobs_num": 1, "rid": "r",
    });
    let mut reply = served.ok(GENERATE, &request);
    assert!(reply["meta_info"].as_object_mut().unwrap().remove("e2e_latency").unwrap().is_f64());
    let meta = json!({
        "id": "r", "prompt_tokens": 3, "completion_tokens": 2, "cached_tokens": 3,
        "finish_reason": {"type": "stop", "matched": 1}, "weight_version": "default",
        "input_token_logprobs": [[null, 16, null], [-3.0, 24, null]],
        "input_top_logprobs": [null, [[-3.0, 24, null]]],
        "output_token_logprobs": [[-0.375, 3, null], [-0.125, 1, null]],
        "output_top_logprobs": [[[-0.375, 3, null]], [[-0.125, 1, null]]],
    });
    assert_eq!(reply, json!({"text": "!", "output_ids": [3, 1], "meta_info": meta}));
    assert_eq!(served.last_request().max_new_tokens, 128);
}

#[test]
fn a_batch_takes_parameters_for_each_prompt() {
    let served = serve(say("123"));
    let params = json!([{"max_new_tokens": 1}, {"n": 2, "skip_special_tokens": false, "no_stop_trim": true}]);
    let request = json!({"text": ["a", "b"], "sampling_params": params, "rid": ["x", "y"]});
    let replies = served.ok(GENERATE, &request);
    let summary = |reply: &Value| json!([reply["meta_info"]["id"], reply["text"]]);
    let all = "123<｜end▁of▁sentence｜>";
    let summaries: Value = replies.as_array().unwrap().iter().map(summary).collect();
    assert_eq!(summaries, json!([["x", "1"], ["y_0", all], ["y_1", all]]));
    assert_eq!(replies[0]["meta_info"]["finish_reason"], json!({"type": "length", "length": 1}));
    let last = served.events(GENERATE, &request).filter(|event| event["index"] == 2).last();
    assert_eq!(summary(&last.unwrap()), summaries[2]);
}

#[test]
fn generate_streams_everything_so_far_unless_it_is_incremental() {
    for (incremental_output, texts) in
        [(false, ["1", "12", "12", "12"]), (true, ["1", "2", "", ""])]
    {
        let settings = Settings { incremental_output, ..Settings::new("tiny") };
        let served = Setup { settings, ..Setup::default() }.serve(|_| say("12"));
        let events = served.events(GENERATE, &ask(GENERATE, json!({})));
        assert_eq!(events.map(|mut event| event["text"].take()).collect::<Vec<_>>(), texts);
    }
}

#[test]
fn abort_ends_only_the_named_request_and_the_cache_flushes_once_none_is_left() {
    let served = serve(Act::Stall("a".into()));
    let named =
        served.events(GENERATE, &ask(GENERATE, json!({"rid": "job", "sampling_params": {"n": 2}})));
    let other = served.events(CHAT, &ask(CHAT, json!({"rid": "job2"})));
    served.ok("/abort_request", &json!({"rid": "nobody"}));
    served.ok("/abort_request", &json!({"rid": "job"}));
    assert_eq!(named.last().unwrap()["meta_info"]["finish_reason"]["type"], "abort");
    assert_eq!(served.causes(), [Cause::Aborted; 2]);
    let busy = served.send("POST", "/flush_cache?timeout=0.1", &[], "");
    assert_eq!(
        (busy.status().as_u16(), busy.body()),
        (400, &json!("Cache not flushed: 1 active\n"))
    );

    let message = served.events(MESSAGES, &ask(MESSAGES, json!({})));
    served.ok("/abort_request", &json!({"abort_all": true}));
    assert_eq!(message.last().unwrap()["error"]["type"], "api_error");
    assert_eq!(other.last().unwrap()["choices"][0]["finish_reason"], "abort");
    assert_eq!(*served.send("GET", "/flush_cache", &[], "").body(), "Cache flushed.\n");
}

#[test]
fn tokenize_and_detokenize_take_one_item_or_a_list() {
    let served = serve(say(""));
    let one = served.ok("/v1/tokenize", &json!({"prompt": "!<think>"}));
    assert_eq!(one, json!({"tokens": [3, 373], "count": 2, "max_model_len": 8192}));
    let many = served.ok("/tokenize", &json!({"prompt": ["!", ""]}));
    assert_eq!((&many["tokens"], &many["count"]), (&json!([[3], []]), &json!([1, 0])));
    assert_eq!(served.ok("/v1/detokenize", &json!({"tokens": [0, 3]}))["text"], "!");
    assert_eq!(served.ok("/detokenize", &json!({"tokens": [[3], []]}))["text"], json!(["!", ""]));
    assert_eq!(served.post("/tokenize", &ask(CHAT, json!({"prompt": "a"}))).status(), 400);
}

#[test]
fn load_is_reported_in_all_three_forms() {
    let served = serve(say(""));
    let get = |path| served.send("GET", path, &[], "").into_body();
    assert_eq!(
        get("/get_load"),
        json!([{"dp_rank": 0, "num_reqs": 3, "num_waiting_reqs": 1, "num_tokens": 300}])
    );
    assert_eq!(get("/v1/loads?include=core")["loads"][0]["token_usage"], 0.25);
    let text = get("/v1/loads?format=prometheus");
    assert!(
        text.as_str().unwrap().contains("\nsglang_num_running_reqs{dp_rank=\"0\"} 2\n"),
        "{text}"
    );
}

#[test]
fn each_choice_of_a_batch_has_its_own_seed_and_name_and_the_batchs_name_aborts_them_all() {
    let served = serve(Act::Stall("a".into()));
    let events = served.events(COMPLETIONS, &json!({"prompt": ["a", "a"], "n": 2, "rid": "job"}));
    let requests = served.requests();
    let names: Vec<_> = requests.iter().map(|request| &request.id).collect();
    assert_eq!(names, ["job_0_0", "job_0_1", "job_1_0", "job_1_1"]);
    assert_ne!(requests[0].sampling.seed, requests[2].sampling.seed);
    served.ok("/abort_request", &json!({"rid": "job"}));
    assert_eq!(events.filter(|event| event["choices"][0]["finish_reason"] == "abort").count(), 4);
}

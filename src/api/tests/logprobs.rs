//! Logprobs: their offsets, vLLM's form of them, and what bounds their memory.

use serde_json::{Value, json};

use super::fixture::*;
use crate::text::fixtures::{tiny, tokens};

const BOS: &str = "<｜begin▁of▁sentence｜>";

#[test]
fn offsets_index_the_text_whole_and_streamed() {
    let ids = |text: &str| json!(tokens(&tiny().tokenizer, text));
    let (with_bos, spelled) = (format!("{BOS}12"), BOS.chars().count());
    let mut broken = tokens(&tiny().tokenizer, "中1");
    broken.remove(2);
    for (prompt, output, extra, text, offsets) in [
        (ids(&with_bos), "", json!({}), "12", vec![0, 0, 1]),
        (json!(with_bos), "", json!({}), &with_bos, vec![0, spelled, spelled + 1]),
        (ids(&with_bos), "", json!({"skip_special_tokens": false}), &with_bos, vec![0, 21, 22]),
        (json!("1"), &with_bos, json!({}), "112", vec![0, 1, 1, 2]),
        (json!("中"), "中1", json!({}), "中中1", vec![0, 0, 0, 1, 1, 1, 2]),
        (json!(broken), "", json!({}), "\u{FFFD}1", vec![0, 0, 1]),
        (json!("1"), "23456", json!({"stop": "345"}), "12", vec![0, 1, 2, 2, 2]),
        (json!("1"), "2346", json!({"stop": "345"}), "12346", vec![0, 1, 2, 3, 4]),
        (json!("123"), "4", json!({"truncate_prompt_tokens": 2}), "234", vec![0, 1, 2]),
    ] {
        let served = serve(say(output));
        let mut request = ask(COMPLETIONS, extra);
        (request["prompt"], request["echo"], request["logprobs"]) = (prompt, true.into(), 0.into());
        let whole = served.ok(COMPLETIONS, &request);
        for replies in [vec![whole], served.events(COMPLETIONS, &request).collect()] {
            let choices = || replies.iter().map(|reply| &reply["choices"][0]);
            assert_eq!(choices().map(|c| c["text"].as_str().unwrap()).collect::<String>(), text);
            let found = choices().flat_map(|c| c["logprobs"]["text_offset"].as_array().unwrap());
            assert_eq!(found.cloned().collect::<Value>(), json!(offsets), "{request}");
        }
    }
}

#[test]
fn a_token_that_the_tokenizer_adds_has_no_place_in_the_echo_and_can_be_left_out() {
    let dir = tempfile::tempdir().unwrap();
    let tiny_dir = crate::text::fixtures::tiny_dir();
    let file = std::fs::read_to_string(tiny_dir.join("tokenizer.json")).unwrap();
    let mut file: Value = serde_json::from_str(&file).unwrap();
    let frame = json!([
        {"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
    ]);
    file["post_processor"] = json!({
        "type": "TemplateProcessing", "single": frame, "pair": frame,
        "special_tokens": {BOS: {"id": BOS, "ids": [0], "tokens": [BOS]}},
    });
    std::fs::write(dir.path().join("tokenizer.json"), file.to_string()).unwrap();
    let text = crate::text::ModelText::load(&tiny_dir, dir.path(), None).unwrap();
    let served = Setup { text, ..Setup::default() }.serve(|_| say("3"));
    for (adds, offsets) in [(true, json!([0, 0, 1, 2])), (false, json!([0, 1, 2]))] {
        let request =
            json!({"prompt": "12", "echo": true, "logprobs": 0, "add_special_tokens": adds});
        let choice = served.ok(COMPLETIONS, &request)["choices"][0].take();
        assert_eq!(
            (&choice["text"], &choice["logprobs"]["text_offset"]),
            (&json!("123"), &offsets)
        );
    }
}

#[test]
fn prompt_logprobs_have_vllms_form_and_their_own_number_of_alternatives() {
    let served = serve(say("!"));
    let request = json!({
        "prompt": [3, 4], "prompt_logprobs": 2, "logprobs": 0, "return_tokens_as_token_ids": true,
    });
    let choice = served.ok(COMPLETIONS, &request)["choices"][0].take();
    let second = json!({
        "4": {"logprob": -0.5, "rank": 1, "decoded_token": "\""},
        "5": {"logprob": -1.5, "rank": 2, "decoded_token": "#"},
    });
    assert_eq!(choice["prompt_logprobs"], json!([null, second]));
    assert_eq!(choice["logprobs"]["top_logprobs"], json!([{"token_id:3": -0.375}]));

    let reply = served.ok(CHAT, &ask(CHAT, json!({"prompt_logprobs": 0})));
    assert_eq!(reply["prompt_logprobs"].as_array().unwrap().len(), reply["usage"]["prompt_tokens"]);
    assert_eq!(reply["choices"][0]["logprobs"], Value::Null);
}

#[test]
fn a_whole_reply_scores_each_prompt_once_for_all_its_choices() {
    let served = serve(say(""));
    let prompts = json!([vec![8; 2000], [16, 24]]);
    let completions = json!({"prompt": prompts, "n": 2, "echo": true, "logprobs": 1});
    let generate = json!({
        "input_ids": prompts, "sampling_params": {"n": 2}, "return_logprob": true, "logprob_start_len": 0,
    });
    let completions = served.ok(COMPLETIONS, &completions)["choices"].take();
    let generate = served.ok(GENERATE, &generate);
    for (index, tokens, last) in [(0, 2000, -1.0), (1, 2000, -1.0), (2, 2, -3.0), (3, 2, -3.0)] {
        assert_eq!(completions[index]["logprobs"]["token_logprobs"][tokens - 1], last);
        assert_eq!(generate[index]["meta_info"]["input_token_logprobs"][tokens - 1][0], last);
    }
    let scores: Vec<_> = served.requests().iter().map(|r| r.score_prompt_from.is_some()).collect();
    assert_eq!(scores, [true, false].repeat(4));
}

#[test]
fn prompt_logprobs_beyond_the_limit_are_refused_before_any_work() {
    let served = serve(say(""));
    let (prompt, batch) = (vec![3; 4000], vec![vec![3; 1000]; 4]);
    let scored = json!({"return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": 32});
    let mut generate = ask(GENERATE, scored);
    (generate["text"], generate["input_ids"]) = (Value::Null, json!(batch));
    generate["sampling_params"] = json!(vec![json!({"n": 128}); 4]);
    for (path, request, field) in [
        (COMPLETIONS, json!({"prompt": prompt, "n": 128, "echo": true, "logprobs": 32}), "echo"),
        (COMPLETIONS, json!({"prompt": batch, "n": 128, "prompt_logprobs": 32}), "prompt_logprobs"),
        (GENERATE, generate, "logprob_start_len"),
    ] {
        let reply = served.post(path, &request);
        assert_eq!((reply.status().as_u16(), &reply.body()["param"]), (400, &json!(field)));
        assert!(reply.body()["message"].as_str().unwrap().contains("134217728 bytes"));
    }
    assert!(served.requests().is_empty());
}

#[test]
fn a_stream_that_repeats_much_has_fewer_events_and_loses_nothing() {
    let output = "~".repeat(30);
    let request = json!({
        "input_ids": vec![3; 8000], "return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": 4,
    });
    let served = serve(say(&output));
    let events = served.events(GENERATE, &request);
    let texts: Vec<_> = events.map(|event| event["text"].as_str().unwrap().len()).collect();
    assert_eq!(texts, [1, 11, 21, 30, 30]);
}

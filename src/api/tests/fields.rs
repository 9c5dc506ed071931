//! Other servers' fields: each is honoured, refused by name, or asks for nothing.

use serde_json::{Value, json};

use super::fixture::*;
use crate::{
    api::fuzz::requests,
    text::fixtures::{load_generic, tiny, tokens, with_template},
};

const ALL: [&str; 5] = [CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE];
const BOS: &str = "<｜begin▁of▁sentence｜>";

/// The least request with `fields` where the route takes its sampling fields.
fn sampling(path: &str, fields: Value) -> Value {
    ask(path, if path == GENERATE { json!({"sampling_params": fields}) } else { fields })
}

fn refusal(path: &str, body: &Value) -> String {
    let error = requests(path, body.to_string().as_bytes()).expect_err(&body.to_string());
    error["message"].as_str().unwrap().into()
}

#[test]
fn a_field_that_weir_lacks_is_refused_by_name_on_every_route_unless_it_is_neutral() {
    let fields = [
        ("bad_words", json!(["a"]), json!([])),
        ("use_beam_search", json!(true), json!(false)),
        ("length_penalty", json!(2), json!(1.0)),
        ("logprob_token_ids", json!([3]), json!(null)),
        ("vllm_xargs", json!({"a": 1}), json!({})),
        ("best_of", json!(2), json!(1)),
        ("beam_width", json!(4), json!(1)),
        ("watermark", json!({"key": 1}), json!(null)),
        ("typical_p", json!(0.9), json!(1)),
        ("mirostat", json!(2), json!(0)),
        ("dry_multiplier", json!(0.8), json!(0.0)),
        ("xtc_probability", json!(0.5), json!(0)),
        ("top_n_sigma", json!(1), json!(-1)),
        ("n_probs", json!(3), json!(0)),
        ("lora", json!([{"id": 0, "scale": 1}]), json!([])),
        ("samplers", json!(["temperature", "top_k", "top_p", "min_p"]), json!("edskypmxt")),
    ];
    for path in ALL {
        for (name, asking, _) in &fields {
            let message = refusal(path, &sampling(path, json!({*name: asking})));
            assert!(message.contains(&format!("{name}` is not supported")), "{path}: {message}");
        }
        let mut neutral: Value = fields.iter().map(|(name, _, v)| (*name, v.clone())).collect();
        for (name, value) in [("mirostat_tau", 5), ("repeat_last_n", 64), ("repeat_penalty", 1)] {
            neutral[name] = value.into();
        }
        assert!(requests(path, sampling(path, neutral).to_string().as_bytes()).is_ok(), "{path}");
    }
}

#[test]
fn an_option_that_one_route_lacks_says_that_it_is_not_supported() {
    for (path, extra, field) in [
        (RESPONSES, json!({"top_logprobs": 2}), "top_logprobs"),
        (RESPONSES, json!({"n": 2}), "n"),
        (RESPONSES, json!({"truncation": "auto"}), "truncation"),
        (RESPONSES, json!({"prompt_logprobs": 0}), "prompt_logprobs"),
        (RESPONSES, json!({"include_reasoning": false}), "include_reasoning"),
        (RESPONSES, json!({"input": [{"type": "compaction_trigger"}]}), "input[0].type"),
        (MESSAGES, json!({"n": 2}), "n"),
        (MESSAGES, json!({"thread": {"type": "create"}}), "thread"),
        (CHAT, json!({"echo": true}), "echo"),
        (CHAT, json!({"chat_template": "{{ 1 }}"}), "chat_template"),
        (CHAT, json!({"documents": [{"text": "a"}]}), "documents"),
        (CHAT, json!({"add_special_tokens": true}), "add_special_tokens"),
        (CHAT, json!({"prompt_logprobs": 1, "stream": true}), "prompt_logprobs"),
        (CHAT, json!({"repeat_penalty": 1.1, "repeat_last_n": 64}), "repeat_last_n"),
        (COMPLETIONS, json!({"thinking_token_budget": 5}), "thinking_token_budget"),
        (COMPLETIONS, json!({"allowed_token_ids": [3], "regex": "a"}), "allowed_token_ids"),
    ] {
        let message = refusal(path, &ask(path, extra));
        assert!(message.starts_with(&format!("`{field}` is not supported")), "{message}");
    }
}

#[test]
fn another_servers_name_for_a_field_asks_for_the_same() {
    let asked = |path, fields: &Value| {
        let mut asked =
            requests(path, sampling(path, fields.clone()).to_string().as_bytes()).unwrap();
        for request in &mut asked {
            (request.id, request.sampling.seed) = Default::default();
            request.grammar.iter_mut().for_each(|grammar| grammar.family = None);
        }
        asked
    };
    let (schema, gbnf) = (json!({"type": "integer"}), "root ::= \"a\"");
    for (theirs, ours) in [
        (json!({"n_predict": 7}), json!({"max_tokens": 7})),
        (json!({"repeat_penalty": 1.5}), json!({"repetition_penalty": 1.5})),
        (json!({"grammar": gbnf}), json!({"ebnf": gbnf})),
        (json!({"guided_grammar": gbnf}), json!({"ebnf": gbnf})),
        (json!({"guided_regex": "a+"}), json!({"regex": "a+"})),
        (json!({"structured_outputs": {"regex": "a+"}}), json!({"regex": "a+"})),
        (json!({"structured_outputs": {"json": schema}}), json!({"json_schema": schema})),
    ] {
        for path in ALL {
            assert_eq!(asked(path, &theirs), asked(path, &ours), "{path} {theirs}");
            assert_ne!(asked(path, &theirs), asked(path, &json!({})), "{path} {theirs}");
        }
    }
    let budget = json!({"thinking": {"type": "enabled", "budget_tokens": 5}});
    let theirs = json!({"enable_thinking": true, "thinking_token_budget": 5});
    assert_eq!(asked(CHAT, &theirs), asked(CHAT, &budget));
    let unlimited = &asked(COMPLETIONS, &json!({"max_tokens": -1}))[0];
    assert_eq!(unlimited.prompt.len() as u32 + unlimited.max_new_tokens, 8192);
}

#[test]
fn a_seed_of_minus_one_is_a_random_one() {
    let body = ask(CHAT, json!({"seed": -1})).to_string();
    let seed = || requests(CHAT, body.as_bytes()).unwrap()[0].sampling.seed;
    assert_ne!(seed(), seed());
}

#[test]
fn a_list_of_choices_or_of_tokens_bars_all_else() {
    let ids = tokens(&tiny().tokenizer, "1.");
    for (extra, allowed, barred) in [
        (json!({"guided_choice": ["1.", "(2"]}), "(2", "12"),
        (json!({"structured_outputs": {"choice": ["1.", "(2"]}}), "1.", "1"),
        (json!({"allowed_token_ids": ids, "max_tokens": 3}), "1.1", "121"),
    ] {
        // A script that leaves the grammar fails its request.
        let status =
            |text| serve(say(text)).post(COMPLETIONS, &ask(COMPLETIONS, extra.clone())).status();
        assert_eq!([status(allowed), status(barred)], [200, 400], "{extra}");
    }
}

#[test]
fn a_prompt_is_cut_on_the_side_that_is_asked_for() {
    let served = Setup { context_tokens: 5, ..Setup::default() }.serve(|_| say(""));
    for (tokens, side, kept) in
        [(2, None, &[7, 8][..]), (2, Some("right"), &[3, 4]), (-1, Some("left"), &[6, 7, 8])]
    {
        served.ok(
            COMPLETIONS,
            &json!({
                "prompt": [3, 4, 5, 6, 7, 8], "max_tokens": 2,
                "truncate_prompt_tokens": tokens, "truncation_side": side,
            }),
        );
        assert_eq!(served.last_request().prompt, kept);
    }
}

#[test]
fn a_prompt_can_end_without_the_assistants_header() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}\
                    {% if add_generation_prompt %}<｜Assistant｜>{% endif %}";
    let (v4, jinja) =
        (Setup::default(), Setup { text: with_template(template, &[]), ..Setup::default() });
    for (setup, prompt) in [(v4, format!("{BOS}<｜User｜>Hello")), (jinja, "Hello".into())] {
        let served = setup.serve(|_| say("a"));
        let request = ask(CHAT, json!({"add_generation_prompt": false, "thinking": true}));
        assert_eq!(served.ok(CHAT, &request)["choices"][0]["message"]["content"], "a");
        assert_eq!(served.last_prompt(), prompt);
        assert_eq!(served.ok("/tokenize", &request)["tokens"], json!(served.last_request().prompt));
    }
}

#[test]
fn reasoning_can_be_left_out_or_left_in_the_content() {
    let served =
        Setup { text: load_generic(), ..Setup::default() }.serve(|_| say("<think>~</think>b"));
    for (extra, content) in [
        (json!({"include_reasoning": false}), "b"),
        (json!({"reasoning_format": "none"}), "<think>~</think>b"),
    ] {
        let message = served.ok(CHAT, &ask(CHAT, extra.clone()))["choices"][0]["message"].take();
        assert_eq!(
            [&message["content"], &message["reasoning_content"]],
            [&json!(content), &Value::Null]
        );
        assert!(served.lines(CHAT, &ask(CHAT, extra)).all(|line| !line.contains("reasoning")));
    }
}

#[test]
fn a_stop_string_sees_a_special_token_that_it_spells_and_no_other() {
    let served = serve(say(&format!("1{BOS}{BOS}23")));
    let (twice, before, after) = (BOS.repeat(2), format!("1{BOS}"), format!("{BOS}2"));
    for (stop, keeps_stop, text, stopped) in [
        (BOS, false, "1", true),
        (&twice, false, "1", true),
        (&before, false, "", true),
        (&after, false, "1", true),
        (&after, true, "12", true),
        (&format!("{BOS}4"), false, "123", false),
        ("12", false, "", true),
        ("sentence", false, "123", false),
    ] {
        let extra = json!({"stop": stop, "include_stop_str_in_output": keeps_stop});
        for (path, whole, delta) in [
            (COMPLETIONS, "/choices/0/text", "/choices/0/text"),
            (CHAT, "/choices/0/message/content", "/choices/0/delta/content"),
        ] {
            let request = ask(path, extra.clone());
            let reply = served.ok(path, &request);
            assert_eq!(reply.pointer(whole).unwrap(), text, "{stop}");
            assert_eq!(reply["choices"][0]["matched_stop"] == stop, stopped, "{stop}");
            let added = |event: Value| event.pointer(delta)?.as_str().map(String::from);
            assert_eq!(served.events(path, &request).filter_map(added).collect::<String>(), text);
        }
    }
}

#[test]
fn a_field_of_another_dialect_is_honoured_or_refused() {
    for path in [MESSAGES, RESPONSES] {
        let body = ask(path, json!({"response_format": {"type": "json_object"}}));
        assert!(refusal(path, &body).contains("`response_format` is not supported"));
    }
    let request =
        |path, fields| requests(path, ask(path, fields).to_string().as_bytes()).unwrap().remove(0);
    let flat = request(RESPONSES, json!({"reasoning_effort": "max"})).prompt;
    assert_eq!(flat, request(RESPONSES, json!({"reasoning": {"effort": "max"}})).prompt);
    assert_ne!(flat, request(RESPONSES, json!({})).prompt);
    let bounded = request(CHAT, json!({"reasoning": {"enabled": true, "max_tokens": 7}}));
    assert_eq!(bounded.grammar.unwrap().prose.unwrap().reasoning.unwrap().budget, Some(7));
}

//! DeepSeek's encoding vectors, sent to the API and tokenised with the real tokenizer.

use std::path::Path;

use serde_json::{Value, json};

use super::fixture::{Served, Setup, say};
use crate::{
    testing::deepseek::{chat_vectors, flash_configs, flash_dir},
    text::{
        ModelText,
        fixtures::{flash, tokens},
    },
};

/// Their expected prompts record behaviour that a server should not copy.
const NOT_COPIED: [&str; 3] = ["late_system", "system_last", "two_systems"];

fn serve(real_dir: &Path, config: &Path) -> Served {
    let model = tempfile::tempdir().unwrap();
    std::fs::copy(config, model.path().join("config.json")).unwrap();
    let text = ModelText::load(model.path(), real_dir, None).unwrap();
    Setup { text, ..Setup::default() }.serve(|_| say(""))
}

/// The request for a case. DeepSeek's script takes on messages what the API takes beside them.
fn request(case: &Value) -> Value {
    let messages = case["messages"].as_array().unwrap();
    let (first, last) = (&messages[0], &messages[messages.len() - 1]);
    let format = &first["response_format"];
    json!({
        "messages": messages,
        "tools": case.get("tools").unwrap_or(&first["tools"]),
        "response_format": format.is_object().then(|| json!({"type": "json_schema", "json_schema": {"schema": format}})),
        "continue_final_message": last["wo_eos"],
        "reasoning_effort": case["reasoning_effort"],
        "chat_template_kwargs": {
            "thinking": case["thinking_mode"] != "chat",
            "drop_thinking": case["drop_thinking"],
        },
    })
}

#[test]
fn prompts_equal_deepseeks_for_both_releases() {
    let (Some(dir), Some(real_dir), Some(configs), Some(flash)) =
        (chat_vectors(), flash_dir(), flash_configs(), flash())
    else {
        return;
    };
    let read = |name: &str| std::fs::read_to_string(dir.join(name)).unwrap();
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let mut cases: Vec<_> = read("encode-cases.jsonl").lines().map(parse).collect();
    cases.retain(|case| !NOT_COPIED.iter().any(|name| case["name"] == *name));
    // Vectors 3 and 4 use the script's `developer` role and its tasks, which no API offers. The other
    // two end with the assistant's answer, so the prompt goes on to a new header.
    for number in [1, 2] {
        let input = parse(&read(&format!("test_input_{number}.json")));
        let mut case = if input.is_array() { json!({"messages": input}) } else { input };
        case["prompt"] =
            (read(&format!("test_output_{number}.txt")) + "<｜Assistant｜><think>").into();
        cases.push(case);
    }
    assert_eq!(cases.len(), 22);

    for (config, field) in configs.iter().zip(["prompt", "prompt_0731"]) {
        let served = serve(&real_dir, config);
        for case in &cases {
            let expected = case.get(field).unwrap_or(&case["prompt"]).as_str().unwrap();
            let ids = served.ok("/tokenize", &request(case))["tokens"].take();
            let text =
                served.ok("/detokenize", &json!({"tokens": ids, "skip_special_tokens": false}));
            assert_eq!(text["text"], expected, "{} for {config:?}", case["name"]);
            let given_ids = case.get("ids").filter(|_| case["prompt"] == expected).cloned();
            assert_eq!(ids, given_ids.unwrap_or_else(|| json!(tokens(&flash.tokenizer, expected))));
        }
    }
}

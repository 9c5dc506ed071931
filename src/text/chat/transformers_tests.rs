//! Templates against what transformers made of them, which `tests/oracle/templates.py` recorded.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use super::*;
use crate::text::{
    fixtures::{HERMES_TOKENS, hermes, tiny_dir, with_template},
    tokenizer::{Kind, Source},
};

const RECORDED: &str = include_str!("../../../tests/data/templates.jsonl");

fn recorded() -> (Value, Vec<Value>) {
    let mut lines = RECORDED.lines().map(|line| serde_json::from_str(line).unwrap());
    (lines.next().unwrap(), lines.collect())
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn message(message: &Value) -> Message {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let call = |call: &Value| Call {
        id: text(&call["id"]),
        name: text(&call["function"]["name"]),
        arguments: call["function"]["arguments"].to_string(),
    };
    let content = text(&message["content"]);
    match message["role"].as_str().unwrap() {
        "system" => Message::System(content),
        "user" => Message::User(content),
        "tool" => Message::ToolResult { call_id: text(&message["tool_call_id"]), content },
        _ => Message::Assistant(Turn {
            reasoning: text(&message["reasoning_content"]),
            content,
            calls: list(&message["tool_calls"]).map(call).collect(),
        }),
    }
}

fn load(template: &Value, mut settings: Value) -> anyhow::Result<Jinja> {
    settings["chat_template"] = template.clone();
    Ok(Jinja::load(&tiny_dir(), &settings, None, &hermes().tokenizer)?.unwrap())
}

/// The text that the model reads, and the control tokens in it.
fn read(template: &Jinja, chat: &Chat) -> Result<(String, Vec<String>), String> {
    let tokenizer = &hermes().tokenizer;
    let ids =
        tokenizer.encode(&template.render(chat, tokenizer)?.text, Source::Template, usize::MAX);
    let ids = ids.unwrap();
    let controls = ids.iter().filter(|&&id| tokenizer.kind(id) != Kind::Text);
    Ok((
        tokenizer.decode(&ids, false),
        controls.map(|&id| tokenizer.decode(&[id], false)).collect(),
    ))
}

fn asking(texts: &[&str]) -> Chat {
    Chat {
        messages: texts.iter().map(|&text| Message::User(text.into())).collect(),
        ..Chat::default()
    }
}

#[test]
fn templates_render_as_in_transformers_and_only_their_own_text_is_a_control_token() {
    let (shared, cases) = recorded();
    let mut differences = Vec::new();
    for case in &cases {
        let input = |name| case.get(name).unwrap_or(&shared[name]);
        let tool = |tool: &Value| Tool { definition: tool["function"].clone(), ..Tool::default() };
        let chat = Chat {
            messages: list(input("messages")).map(message).collect(),
            tools: list(&case["tools"]).map(tool).collect(),
            variables: input("variables").as_object().unwrap().clone(),
            continue_last: case["continues"] == true,
            ..Chat::default()
        };
        let template = load(&case["template"], shared["tokens"].clone());
        let got = template.map_err(|error| format!("{error:#}")).and_then(|t| read(&t, &chat));
        let controls = list(&case["controls"]).map(|token| token.as_str().unwrap().to_owned());
        let expected = case["text"].as_str().map(|text| (text.to_owned(), controls.collect()));
        if got.as_ref().ok() != expected.as_ref() {
            differences.push(format!("{}\n  {got:?}\n  {expected:?}", case["template"]));
        }
    }
    assert!(cases.len() > 90 && differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn the_time_is_written_as_python_writes_it() {
    let (shared, _) = recorded();
    let time = shared["time"].as_str().unwrap().parse().unwrap();
    for (pattern, expected) in shared["times"].as_object().unwrap() {
        assert_eq!(template::strftime(pattern, time).unwrap(), *expected);
    }
}

#[test]
#[ignore = "full run"]
fn the_recorded_renderings_are_what_transformers_gives() {
    let python = std::env::var("WEIR_ORACLE_PYTHON");
    let Some(python) = crate::testing::or_skip(python) else { return };
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracle/templates.py");
    let output = Command::new(python).arg(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8(output.stdout).unwrap(), RECORDED);
}

#[test]
fn a_template_that_cannot_render_is_refused_with_its_cause() {
    let under = |condition, body| format!("a\n{{% if {condition} %}}{body}{{% endif %}}");
    let later = |body| under("messages | length > 2", body);
    for (template, cause) in [
        (later("{{ today() }}"), "unknown function `today` (line 2 of"),
        (later("{{ 1 | fromjson }}"), "unknown filter `fromjson` (line 2 of"),
        (later("{% filter shout %}{% endfilter %}"), "unknown filter `shout` (line 2 of"),
        (later("{{ messages | map('shout') }}"), "unknown filter `shout`"),
        (later("{{ 1 is prime }}"), "unknown test `prime`"),
        (later("{{ messages | selectattr('role', 'like', 'u') }}"), "unknown test `like`"),
        (later("{{ messages[0].content.trim() }}"), "unknown method `trim`"),
        (later("{{ messages.append(1) }}"), "`append` changes a value"),
        (later("{% include 'other' %}"), "`include` is not supported"),
        (under("enable_thinking", "{{ 1 | shout }}"), "unknown filter `shout`"),
        (under("tools", "<tool_call>{{ 1 | shout }}"), "unknown filter `shout`"),
        (under("false", "{% generation %}"), "syntax error"),
        ("{{ messages[0].content + 1 }}".into(), "cannot add a string and an integer"),
        ("{{ messages[0].parts.text }}".into(), "'parts' is undefined"),
        ("{{ bos_token + 'a' }}".into(), "'bos_token' is undefined"),
        ("{{ raise_exception('unfinished') }}".into(), "unfinished"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recurses too deeply"),
    ] {
        let error = format!("{:#}", load(&template.into(), json!({})).err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn what_is_unsupported_does_no_harm_in_a_branch_that_is_not_taken() {
    // Weir cannot read this template's calls, so it never gives it tools.
    let default = "{% if tools %}{{ tools.append(1) }}{% endif %}{{ messages[0].content }}\
        {% if extra is string %}{{ extra | from_json }}{% endif %}";
    let templates = json!({"default": default, "tool_use": "{{ today() }}"});
    let template = load(&templates, json!({})).unwrap();
    let mut chat = asking(&["a"]);
    assert_eq!(read(&template, &chat).unwrap().0, "a");
    chat.variables.insert("extra".into(), "{}".into());
    assert!(read(&template, &chat).unwrap_err().starts_with("unknown filter `from_json`"));
}

#[test]
fn a_template_that_refuses_only_some_input_loads() {
    let mut chat = asking(&["a", "b", "c", "d"]);
    chat.variables.insert("style".into(), json!({"name": "d"}));
    for (template, refusal) in [
        ("{{ 'd' if messages[3] else raise_exception('four, please') }}", "four, please"),
        ("{{ messages[3].content }}", "3 is undefined"),
        ("{{ style.name }}", "'style' is undefined"),
    ] {
        let template = load(&template.into(), json!({})).unwrap();
        assert_eq!(read(&template, &chat).unwrap().0, "d");
        let error = read(&template, &asking(&["a"])).unwrap_err();
        assert!(error.starts_with(refusal), "{error}");
    }
}

#[test]
fn a_count_or_a_text_from_the_client_cannot_exhaust_memory() {
    let mut chat = asking(&["a"]);
    chat.variables.insert("n".into(), json!(1u64 << 40));
    chat.variables.insert("s".into(), ",".repeat((1 << 20) + 1).into());
    chat.variables.insert("many".into(), ",".repeat(1 << 16).into());
    let repeats = ["'a' * n", "[1] * n", "range(n)", "1 | tojson(indent=n)", "'a'.center(n)"];
    for expression in
        repeats.into_iter().chain(["s | list", "s.split(',')", "many.replace(',', s)"])
    {
        let template = load(&format!("{{{{ {expression} if n }}}}").into(), json!({})).unwrap();
        assert!(read(&template, &chat).unwrap_err().contains("is longer than"), "{expression}");
    }
}

#[test]
fn a_variable_that_is_written_for_each_message_cannot_exhaust_memory() {
    let mut chat = asking(&["a"; 200]);
    chat.variables.insert("eos_token".into(), "e".repeat(1 << 20).into());
    let template = load(&"{% for m in messages %}{{ eos_token }}{% endfor %}".into(), json!({}));
    assert_eq!(read(&template.unwrap(), &chat).unwrap_err(), "a text is longer than 128 MiB");
}

#[test]
fn a_prompt_grows_in_place_and_other_quadratic_work_is_bounded() {
    let chat = asking(&["a".repeat(1000).as_str(); 10_000]);
    let render = |step: &str| {
        let template = format!(
            "{{% set ns = namespace(out='') %}}{{% for m in messages %}}{step}\
             {{% set ns.out = ns.out ~ m.content ~ '.' %}}{{% set ns.out = ns.out + ';' %}}\
             {{% endfor %}}{{{{ ns.out | length }}}}"
        );
        read(&load(&template.into(), json!({})).unwrap(), &chat).map(|(text, _)| text)
    };
    assert_eq!(render("").unwrap(), "10020000");
    let error = render("{% if ns.out and ns.out and ns.out %}{% endif %}").unwrap_err();
    assert!(error.starts_with("the conversation is too long for the template"), "{error}");
}

#[test]
fn a_reply_begins_in_reasoning_only_if_the_template_opened_it() {
    let model =
        with_template("{{ messages[0].content }}{{ '<think>' if thinking }}", HERMES_TOKENS);
    for thinks in [false, true] {
        let chat = Chat { thinking: Some(thinks), ..asking(&["<think>"]) };
        let prompt = model.chat.as_ref().unwrap().render(&chat, &model.tokenizer).unwrap();
        assert_eq!(prompt.in_reasoning, thinks);
    }
}

#[test]
fn templates_and_tokens_are_found_in_each_file_that_transformers_saves_them_in() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name, text: &str| fs::write(dir.path().join(name), text).unwrap();
    let settings = json!({
        "chat_template": "overridden", "pad_token": "p", "sep_token": {"content": "s"},
        "extra_special_tokens": {"image": "i"},
    });
    write("special_tokens_map.json", r#"{"pad_token": {"content": "P"}}"#);
    write("chat_template.jinja", "\u{FEFF}{{ pad_token + sep_token + image }}\r\n");
    fs::create_dir(dir.path().join("additional_chat_templates")).unwrap();
    write(
        "additional_chat_templates/tool_use.jinja",
        "{# <tool_call> #}{{ tools[0].function.name }}",
    );

    let template = Jinja::load(dir.path(), &settings, None, &hermes().tokenizer).unwrap().unwrap();
    let render = |chat| read(&template, &chat).unwrap().0;
    assert_eq!(render(asking(&["a"])), "Psi");
    let tool = Tool { definition: json!({"name": "f"}), ..Tool::default() };
    assert_eq!(render(Chat { tools: vec![tool], ..asking(&["a"]) }), "f");
}

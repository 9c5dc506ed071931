use proptest::prelude::*;
use serde_json::{Value, json};

use super::{fuzz::parse, *};
use crate::text::{
    DSML, END_THINK, ModelText,
    fixtures::{
        GRANITE_TOKENS, dsml, flash, generic, granite, hermes, hermes_call, tiny, tokens,
        with_template,
    },
};

fn reading(in_reasoning: bool, stops: &[&str]) -> Reading {
    let stops = stops.iter().filter_map(|stop| StopString::new(stop)).collect();
    Reading {
        markup: tiny().markup(),
        in_reasoning,
        parses_calls: true,
        stops,
        ..Reading::default()
    }
}

fn parts(output: &str) -> Result<Vec<Part>, Malformed> {
    parse(output, &reading(false, &[]), || true).map(|(parts, _)| parts)
}

fn text(text: &str) -> Part {
    Part { kind: PartKind::Text, text: text.into() }
}

fn call(name: &str, arguments: &str) -> Part {
    Part { kind: PartKind::Call { name: name.into(), complete: true }, text: arguments.into() }
}

fn fragments(pieces: &[&'static str], most: usize) -> impl Strategy<Value = String> + use<> {
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..most).prop_map(|p| p.concat())
}

const AWKWARD: &[&str] = &[
    "2>&1", "<", "</", "/", ">", "\"", "\\", "\n", "\n\n", "a", "b", " ", "中", "🌊", "[", "{", "1",
];

fn any_output() -> impl Strategy<Value = String> {
    let markup = [
        END_THINK,
        DSML,
        "\n\n<｜DSML｜tool_calls>\n",
        "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n",
        "<｜DSML｜parameter name=\"a\" string=\"true\">",
        "<｜DSML｜parameter name=\"b\" string=\"false\">",
        "</｜DSML｜parameter>\n",
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ];
    fragments(&[AWKWARD, &markup].concat(), 16)
}

proptest! {
    #[test]
    fn every_split_of_any_output_gives_one_result(
        output in any_output(),
        cuts in prop::collection::vec(any::<bool>(), 1..20),
        in_reasoning: bool,
    ) {
        let reading = reading(in_reasoning, &["ab", "b ", " a\n", "🌊🌊"]);
        let unsplit = parse(&output, &reading, || false);
        let mut cuts = cuts.iter().cycle();
        prop_assert_eq!(&parse(&output, &reading, || *cuts.next().unwrap()), &unsplit);
        prop_assert_eq!(&parse(&output, &reading, || true), &unsplit);
    }

    #[test]
    fn arguments_arrive_verbatim_under_every_split(
        command in fragments(AWKWARD, 12),
        nested in prop::collection::vec(prop::collection::vec(fragments(AWKWARD, 4), 0..4), 0..4),
        cuts in prop::collection::vec(any::<bool>(), 1..20),
    ) {
        let list = json!(nested).to_string();
        let output = "ok".to_owned() + &dsml(&[("bash", &[("c", true, &command), ("l", false, &list)])]);
        let mut cuts = cuts.iter().cycle();
        let (parts, _) = parse(&output, &reading(false, &[]), || *cuts.next().unwrap()).unwrap();
        let arguments = format!("{{\"c\": {}, \"l\": {list}}}", json!(command));
        prop_assert_eq!(parts, [text("ok"), call("bash", &arguments)]);
    }
}

#[test]
fn deepseeks_parse_cases_give_its_messages() {
    let (Some(dir), Some(flash)) = (crate::testing::deepseek::chat_vectors(), flash()) else {
        return;
    };
    let cases = std::fs::read_to_string(dir.join("parse-cases.jsonl")).unwrap();
    let f = |arguments| call("f", arguments);
    let reasoning = || Part { kind: PartKind::Reasoning, text: "r".into() };
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let markup = flash.markup();
        let reading = Reading { markup, ..reading(case["thinking_mode"] == "thinking", &[]) };
        let mut reader = Reader::new(flash.tokenizer.clone(), &reading);
        for token in tokens(&flash.tokenizer, case["text"].as_str().unwrap()) {
            reader.push(token).unwrap();
        }
        reader.finish().unwrap();
        // DeepSeek's parser rejects these, or passes on what is not JSON. A server must do better.
        let expected = match case["name"].as_str().unwrap() {
            "value_not_json" => vec![f(r#"{"a": "oops"}"#)],
            "duplicate_parameter" => vec![f(r#"{"a": "1", "a": "1"}"#)],
            "cut_in_reasoning" => vec![reasoning()],
            "cut_in_content" => vec![text("c")],
            "call_inside_reasoning" => vec![reasoning(), f(r#"{"a": "1"}"#)],
            "text_after_calls" => vec![f(r#"{"a": "1"}"#), text("x")],
            _ => message_parts(&case["message"]),
        };
        assert_eq!(reader.parts(), expected, "{}", case["name"]);
    }
}

fn message_parts(message: &Value) -> Vec<Part> {
    let string = |value: &Value| value.as_str().unwrap().to_owned();
    let prose = [(PartKind::Reasoning, "reasoning_content"), (PartKind::Text, "content")];
    let prose = prose.into_iter().map(|(kind, field)| Part { kind, text: string(&message[field]) });
    let calls = message["tool_calls"].as_array().unwrap().iter().map(|call| &call["function"]);
    let calls = calls.map(|f| call(&string(&f["name"]), &string(&f["arguments"])));
    prose.filter(|part| !part.text.is_empty()).chain(calls).collect()
}

#[test]
fn a_malformed_call_never_becomes_an_empty_one() {
    let good = dsml(&[("f", &[("a", true, "x y")])]);
    let unmarked =
        good.replace("<｜DSML｜parameter", "<parameter").replace("</｜DSML｜par", "</par");
    assert_eq!(parts(&unmarked), Err(Malformed));
    assert_eq!(
        parts(&good.replace(" string=\"true\"", "")),
        Ok(vec![call("f", r#"{"a": "x y"}"#)])
    );
    assert_eq!(parts(&dsml(&[("f", &[("a", false, "[1,")])])), Err(Malformed));
    let no_call = good.replace("invoke name", "invoke tool");
    assert_eq!(parts(&no_call), Ok(vec![text(&no_call)]));
}

#[test]
fn a_call_that_is_cut_off_is_never_valid_json() {
    let output = dsml(&[("bash", &[("command", true, "rm -r /tmp/x"), ("n", false, "[12]")])]);
    let complete_at = output.find("invoke>\n</").unwrap() + "invoke>".len();
    for end in (0..complete_at).filter(|&end| output.is_char_boundary(end)) {
        for part in parts(&output[..end]).unwrap().iter().filter(|part| part.kind != PartKind::Text)
        {
            assert_eq!(part.kind, PartKind::Call { name: "bash".into(), complete: false });
            assert!(serde_json::from_str::<Value>(&part.text).is_err(), "{}", part.text);
        }
    }
}

#[test]
fn markup_that_is_spelled_in_ordinary_tokens_is_text() {
    let tokenizer = &tiny().tokenizer;
    let spelled = "</think></｜DSML｜parameter>";
    let output = dsml(&[("write", &[("text", true, &tokenizer.quote(spelled))])]);
    let mut reader = Reader::new(tokenizer.clone(), &reading(false, &[]));
    for token in tokenizer.encode(&output, crate::text::tokenizer::Source::Template, 999).unwrap() {
        reader.push(token).unwrap();
    }
    assert_eq!(reader.parts(), [call("write", &format!("{{\"text\": \"{spelled}\"}}"))]);
}

#[test]
fn the_earliest_stop_ends_the_answer_and_none_ends_reasoning_or_a_call() {
    let stopped = |output: &str, reading: &Reading| parse(output, reading, || false).unwrap();
    let (parts, stop) = stopped("one two three", &reading(false, &["three", "two"]));
    assert_eq!((parts, stop), (vec![text("one ")], Some("two".into())));
    let keeping = Reading { keeps_stop: true, ..reading(false, &["two"]) };
    assert_eq!(stopped("one two three", &keeping).0, [text("one two")]);
    let output = "two</think>one tw".to_owned() + &dsml(&[("f", &[("a", true, "two")])]);
    let (parts, stop) = stopped(&output, &reading(true, &["two", "\n"]));
    assert_eq!((&parts[1..], stop), (&[text("one tw"), call("f", r#"{"a": "two"}"#)][..], None));
}

#[test]
fn hermes_calls_are_read_whole_or_not_at_all() {
    let reading = Reading { markup: hermes().markup(), ..reading(false, &[]) };
    let parts = |output: &str| parse(output, &reading, || true).map(|(parts, _)| parts);
    let arguments = r#"{"s": "}\"\\\u00e9{", "o": {"l": [1]}}"#;
    let (first, second) = (hermes_call("f{", arguments), hermes_call("g", "{}"));
    assert_eq!(
        parts(&format!("So:\n{first}\n{second}")),
        Ok(vec![text("So:"), call("f{", arguments), call("g", "{}")])
    );
    for end in 0..first.len() - "}\n</tool_call>".len() {
        for part in parts(&first[..end]).unwrap().iter().filter(|part| part.kind != PartKind::Text)
        {
            assert_eq!(part.kind, PartKind::Call { name: "f{".into(), complete: false });
            // No addition ends inside an escape.
            assert!(!part.text.ends_with("}\\") && !part.text.ends_with("\\u00"), "{}", part.text);
        }
    }
    for no_call in [hermes_call("f", "1"), second.replace("name", "tool")] {
        assert_eq!(parts(&no_call), Ok(vec![text(&no_call)]));
    }
    assert_eq!(parts(&hermes_call("f", "{\"a\": oops}")), Err(Malformed));
}

/// The parts of `output`, which are the same whether it comes in the model's tokens or in any others.
fn parts_for(model: &ModelText, output: &str) -> Result<Vec<Part>, Malformed> {
    let reading = Reading { markup: model.markup(), ..reading(false, &[]) };
    let mut reader = Reader::new(model.tokenizer.clone(), &reading);
    let read = tokens(&model.tokenizer, output).into_iter().try_for_each(|id| reader.push(id));
    let parts = read.and_then(|()| reader.finish()).map(|()| reader.parts().to_vec());
    for cuts in [false, true] {
        assert_eq!(parse(output, &reading, || cuts).map(|(parts, _)| parts), parts, "{output}");
    }
    parts
}

fn thought(text: &str) -> Part {
    Part { kind: PartKind::Reasoning, text: text.into() }
}

#[test]
fn a_list_of_calls_is_read_after_any_opener_with_its_keys_in_any_order() {
    let list = "[{\"arguments\": {\"s\": \"]}, \", \"l\":[1 ,2]}, \"name\": \"f\"},\n  \
                {\n \"name\":\"g\",\"arguments\":{ }\n}]";
    for opener in ["<tool_call>", "<|tool_call|>", "\n<tool_call> "] {
        assert_eq!(
            parts_for(granite(), &format!("So <b>:{opener}{list}")),
            Ok(vec![text("So <b>:"), call("f", r#"{"s": "]}, ", "l": [1, 2]}"#), call("g", "{}")])
        );
    }
    let mentions = "a <tool_call>, <tool_call>[] <tool_call>[{\"arguments\": {}}] <tool_call>";
    assert_eq!(
        parts_for(granite(), &format!("{mentions}<tool_call>{list}")).unwrap()[..2],
        [text(mentions), call("f", r#"{"s": "]}, ", "l": [1, 2]}"#)]
    );
    assert_eq!(parts_for(granite(), "a <tool_c"), Ok(vec![text("a <tool_c")]));
    // Until its name comes, a call cannot be given out.
    assert_eq!(parts_for(granite(), "<tool_call>[{\"arguments\": {\"a\": 1}, \"na"), Ok(vec![]));
    let broken = list.replace("\"name\":\"g\"", "\"tool\":\"g\"");
    assert_eq!(parts_for(granite(), &format!("<tool_call>{broken}")), Err(Malformed));
}

#[test]
fn no_addition_to_a_call_ends_between_the_escapes_of_one_character() {
    let output = r#"<tool_call>[{"name": "f", "arguments": {"s": "a\ud83c\udf0a"#;
    let arguments =
        |cut| parts_for(generic(), &output[..output.len() - cut]).unwrap().remove(0).text;
    assert_eq!([6, 1, 0].map(arguments), [r#"{"s": "a"#, r#"{"s": "a"#, r#"{"s": "a\ud83c\udf0a"#]);
}

#[test]
fn a_model_may_begin_its_own_reasoning_and_its_padding_is_dropped() {
    let f = hermes_call("f", "{}");
    for (output, expected) in [
        ("<think>\na\n\nb\n</think>\n\nc\n".into(), vec![thought("a\n\nb"), text("c\n")]),
        ("<think>\n\n</think>\n\nc".into(), vec![text("c")]),
        (format!("<think>\na\n</think>\n\n{f}"), vec![thought("a"), call("f", "{}")]),
        ("\nc<think>a</think>".into(), vec![text("\nc<think>a</think>")]),
    ] {
        assert_eq!(parts_for(hermes(), &output), Ok(expected));
    }
    let list = r#"<tool_call>[{"name": "f", "arguments": {}}]"#;
    assert_eq!(
        parts_for(generic(), &format!("<think>{list}</think>{list}")),
        Ok(vec![thought(list), call("f", "{}")])
    );
}

#[test]
fn reasoning_that_is_marked_by_ordinary_text_is_separated() {
    let template = "{# Here is my thought process: Here is my response: #}";
    let in_words = &with_template(template, GRANITE_TOKENS);
    for (model, output, expected) in [
        (
            granite(),
            "<think>a </b></think>\n<response>c</response>d</response>",
            vec![thought("a </b>"), text("c</response>d")],
        ),
        (granite(), "<think>a</think>c</response>", vec![thought("a"), text("c</response>")]),
        (granite(), " <thin", vec![text(" <thin")]),
        (granite(), "c <think>a</think>", vec![text("c <think>a</think>")]),
        (
            in_words,
            "Here is my thought process:\nHere a\n\nHere is my response: c",
            vec![thought("Here a"), text("c")],
        ),
        (in_words, "Here is c", vec![text("Here is c")]),
    ] {
        assert_eq!(parts_for(model, output), Ok(expected));
    }
}

const LIST: &str = r#"<tool_call>[{"name": "f", "arguments": {}}]"#;

fn parts_with(reading: &Reading, output: &str) -> Vec<Part> {
    let [whole, split] = [false, true].map(|cuts| parse(output, reading, || cuts).unwrap().0);
    assert_eq!(whole, split);
    whole
}

#[test]
fn a_call_that_is_drafted_in_shown_reasoning_stays_text() {
    let markup = generic().markup();
    let reading = Reading { markup, shows_reasoning: true, ..reading(false, &[]) };
    let reasoning = format!("<think>\n{LIST}\n</think>");
    assert_eq!(
        parts_with(&reading, &format!("{reasoning}{LIST}")),
        [text(&reasoning), call("f", "{}")]
    );
}

#[test]
fn a_call_in_reasoning_that_text_marks_is_made_since_the_grammar_forces_it() {
    assert_eq!(
        parts_for(granite(), &format!("<think>I will use {LIST}")),
        Ok(vec![thought("I will use "), call("f", "{}")])
    );
}

#[test]
fn an_answer_with_a_format_may_quote_the_opener_of_calls() {
    let reading = Reading { markup: granite().markup(), has_format: true, ..reading(false, &[]) };
    let answer = r#"{"s": "<tool_call>[{"}"#;
    assert_eq!(parts_with(&reading, answer), [text(answer)]);
    assert_eq!(parts_with(&reading, LIST), [call("f", "{}")]);
}

#[test]
fn a_calls_values_arrive_as_they_were_written() {
    let string = r#""a  </think>  <response><tool_call>[{\"b\":1}] \/\u00E9""#;
    let arguments =
        format!(r#"{{"z": 123456789012345678901234567890, "a": [1E-05, -0.0], "s": {string}}}"#);
    let list = format!(r#"<think>I use <tool_call>[{{"name": "f", "arguments": {arguments}}}]"#);
    assert_eq!(parts_for(granite(), &list), Ok(vec![thought("I use "), call("f", &arguments)]));

    let parameters =
        [("z", false, "1e400"), ("y", true, " [1,2]\n"), ("x", false, "[\n  1.10\n] ")];
    let arguments = "{\"z\": 1e400, \"y\": \" [1,2]\\n\", \"x\": [\n  1.10\n] }";
    assert_eq!(parts(&dsml(&[("f", &parameters)])), Ok(vec![call("f", arguments)]));
}

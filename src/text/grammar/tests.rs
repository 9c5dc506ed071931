use serde_json::{Value, json};

use super::*;
use crate::text::{
    ModelText,
    fixtures::{Parameter, dsml, flash, tiny, tokens},
};

fn allowed_ids(constraint: &mut Constraint) -> Vec<u32> {
    let mask = constraint.allowed().unwrap();
    assert_eq!(mask.len(), 10);
    (0..320).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

#[test]
fn masks_follow_the_grammar_to_its_end_token() {
    let grammar = Grammar { lark: "start: /[ab]c/".into() };
    let mut constraint = Grammars::over_bytes(320, 300).compile(&grammar).unwrap();
    assert_eq!(allowed_ids(&mut constraint), [97, 98]);
    constraint.advance(98).unwrap();
    assert_eq!(allowed_ids(&mut constraint), [99]);
    constraint.advance(99).unwrap();
    assert_eq!(allowed_ids(&mut constraint), [300]);
    constraint.advance(300).unwrap();
    assert!(constraint.advance(97).is_err());
}

#[test]
fn a_broken_grammar_fails_to_compile() {
    let grammar = Grammar { lark: "start: missing".into() };
    let error = Grammars::over_bytes(320, 300).compile(&grammar).err().unwrap();
    assert!(error.contains("missing"), "{error}");
    let endless = Grammar { lark: "start: more\nmore: more".into() };
    assert!(Grammars::over_bytes(320, 300).compile(&endless).is_err());
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), definition: json!({"parameters": parameters}), strict: false }
}

fn reply<'a>(text: &ModelText, tools: &'a [Tool], choice: &'a ToolChoice) -> Reply<'a> {
    let markup = text.chat.as_ref().unwrap().markup();
    Reply { format: None, tools, choice, parallel_calls: true, in_reasoning: false, markup }
}

/// Whether the masks let the model write `output` and then stop.
fn allows(text: &ModelText, reply: &Reply, output: &str) -> bool {
    let grammar = reply.grammar(&text.grammars).unwrap().unwrap();
    let mut constraint = text.grammars.compile(&grammar).unwrap();
    tokens(&text.tokenizer, output).iter().chain(&text.end_tokens).all(|&id| {
        let allowed = constraint.allowed().unwrap()[id as usize / 32] >> (id % 32) & 1 == 1;
        allowed && constraint.advance(id).map(|()| true).unwrap()
    })
}

/// Whether a tool with this schema may be called with `parameters`.
fn takes(schema: &Value, parameters: &[Parameter]) -> bool {
    let tools = [tool("f", schema.clone())];
    allows(tiny(), &reply(tiny(), &tools, &ToolChoice::Auto), &dsml(&[("f", parameters)]))
}

#[test]
fn the_real_tokenizers_own_split_of_a_reply_is_allowed() {
    let Some(flash) = flash() else { return };
    let properties = json!({"path": {"type": "string"}, "mode": {"enum": ["w", "a"]}, "lines": {
        "type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}},
    }});
    let tools = [tool("write_file", json!({"properties": properties})), tool("now", Value::Null)];
    let write: &[Parameter] = &[
        ("lines", false, r#"[{"n": 1}, {"n": 2}]"#),
        ("path", true, "a \"b\" 🌊\n2>&1;"),
        ("mode", true, "w"),
    ];
    let calls = dsml(&[("write_file", write), ("now", &[])]);
    let auto = Reply { in_reasoning: true, ..reply(flash, &tools, &ToolChoice::Auto) };
    assert!(allows(flash, &auto, &format!("Hm.</think>I will:{calls}")));
    assert!(allows(
        flash,
        &Reply { choice: &ToolChoice::Required, ..auto },
        &format!("Hm.</think>{calls}")
    ));
}

#[test]
fn parameters_come_in_any_order_once_each_and_the_required_ones_must() {
    let string = json!({"type": "string"});
    let schema =
        json!({"properties": {"a": string, "b": string, "c": string}, "required": ["c", "b"]});
    for (names, allowed) in [
        ("bc", true),
        ("cab", true),
        ("cba", true),
        ("ab", false),
        ("", false),
        ("bcb", false),
        ("bcd", false),
    ] {
        let parameters: Vec<_> = (0..names.len()).map(|at| (&names[at..=at], true, "x")).collect();
        assert_eq!(takes(&schema, &parameters), allowed, "{names}");
    }
}

#[test]
fn values_must_fit_their_schemas() {
    type Values<'a> = &'a [(bool, &'a str)];
    let cases: &[(Value, Values, Values)] = &[
        (json!({"type": "string"}), &[(true, ""), (true, "</\"\n")], &[(false, "1")]),
        (json!({"type": "integer", "minimum": 3}), &[(false, "30")], &[(false, "2"), (true, "30")]),
        (
            json!({"enum": ["a\"b", 1]}),
            &[(true, "a\"b"), (false, "1")],
            &[(true, "a"), (false, "2")],
        ),
        (
            json!({"type": "string", "minLength": 2, "maxLength": 3}),
            &[(true, "中中中")],
            &[(true, "a"), (true, "abcd")],
        ),
        (json!({"type": "string", "pattern": "^a/\\d+$"}), &[(true, "a/12")], &[(true, "a/1x")]),
        (json!({"type": "string", "pattern": "b"}), &[(true, "abc")], &[(true, "ac")]),
        (json!({"type": ["string", "null"]}), &[(true, "x"), (false, "null")], &[(false, "1")]),
        (
            json!({"anyOf": [{"const": "x"}, {"type": "boolean"}]}),
            &[(true, "x"), (false, "true")],
            &[(true, "y")],
        ),
        (json!({"$ref": "#/$defs/colour"}), &[(true, "red")], &[(true, "blue")]),
        (
            json!({"type": "array", "items": {"$ref": "#/$defs/colour"}}),
            &[(false, r#"["red", "red"]"#)],
            &[(false, "[1]")],
        ),
        (json!({"$ref": "#"}), &[(false, r#"{"a": {}}"#)], &[(false, r#"{"a": 1}"#), (true, "x")]),
        (json!({}), &[(true, "x"), (false, r#"{"k":[1]}"#)], &[(false, "oops")]),
    ];
    for (value, good, bad) in cases {
        let schema = json!({"type": "object", "properties": {"a": value}, "$defs": {"colour": {"enum": ["red"]}}});
        for (values, allowed) in [(good, true), (bad, false)] {
            for &(raw, text) in *values {
                assert_eq!(takes(&schema, &[("a", raw, text)]), allowed, "{text} for {value}");
            }
        }
    }
}

#[test]
fn undeclared_parameters_need_an_open_schema() {
    let extra = [("x", false, "1"), ("y", false, "2")];
    assert!(takes(&json!({"type": "object"}), &extra));
    assert!(!takes(&json!({"type": "object", "properties": {}}), &extra));
    let open = json!({"properties": {"x": {"type": "string"}}, "additionalProperties": {"type": "integer"}});
    assert!(takes(&open, &[("xx", false, "1"), ("x", true, "s"), ("y", false, "2")]));
    assert!(!takes(&open, &extra));
}

#[test]
fn a_schema_that_cannot_be_enforced_is_relaxed_unless_it_is_strict() {
    let lookahead = json!({"type": "string", "pattern": "^(?!x)"});
    let schema = json!({"properties": {"a": lookahead, "n": {"type": "integer"}}});
    assert!(takes(&schema, &[("a", true, "x"), ("n", false, "1")]));
    assert!(!takes(&schema, &[("n", false, "true")]));
    for schema in [schema, json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]})] {
        let tools = [Tool { strict: true, ..tool("picky", schema) }];
        let fault = reply(tiny(), &tools, &ToolChoice::Auto).grammar(&tiny().grammars).unwrap_err();
        assert!(matches!(&fault, Fault::Tools(why) if why.contains("picky")), "{fault:?}");
    }
}

#[test]
fn tool_choice_decides_between_prose_and_calls() {
    let tools = [tool("f", Value::Null), tool("g", Value::Null)];
    let outputs =
        ["prose".into(), dsml(&[("f", &[])]), dsml(&[("g", &[])]), dsml(&[("f", &[]), ("f", &[])])];
    let only_f = |required| ToolChoice::Among { names: vec!["f".into()], required };
    for (choice, parallel_calls, expected) in [
        (ToolChoice::Auto, true, [true, true, true, true]),
        (ToolChoice::Auto, false, [true, true, true, false]),
        (ToolChoice::None, true, [true, false, false, false]),
        (ToolChoice::Required, true, [false, true, true, true]),
        (only_f(true), true, [false, true, false, true]),
        (only_f(false), true, [true, true, false, true]),
    ] {
        let reply = Reply { parallel_calls, ..reply(tiny(), &tools, &choice) };
        assert_eq!(
            outputs.each_ref().map(|output| allows(tiny(), &reply, output)),
            expected,
            "{choice:?}"
        );
    }
}

#[test]
fn a_parameter_without_its_marker_or_attribute_cannot_be_written() {
    let tools = [tool("f", json!({"properties": {"a": {"type": "string"}}}))];
    let good = dsml(&[("f", &[("a", true, "x")])]);
    for bad in
        [good.replace("<｜DSML｜parameter", "<parameter"), good.replace(" string=\"true\"", "")]
    {
        assert!(!allows(tiny(), &reply(tiny(), &tools, &ToolChoice::Auto), &bad), "{bad}");
    }
}

#[test]
fn formats_constrain_the_answer_but_not_the_reasoning() {
    let list = "root ::= \"[\" (item (\",\" item)*)? \"]\" # a list\nitem ::= word | root |\n  \"\\x41\"{2,3}\n\
                word ::= [a-c^\\-/]+ sign\nsign ::= | \"!\"";
    let schema =
        json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let padded = format!("{{{}\"n\": 1}}", "\n".repeat(3));
    for (format, good, bad) in [
        (Format::JsonObject, r#"{"a": [1]}"#, "[1]"),
        (Format::JsonSchema(schema.clone()), "{\n  \"n\": 1\n}", "{}"),
        (Format::JsonSchema(schema), r#"{"n":1}"#, &padded),
        (Format::Regex(r"^(yes|no)/\d$".into()), "no/1", "no/x"),
        (Format::Ebnf(list.into()), "[a^-/!,[AAA,[]],b]", "[d]"),
    ] {
        let reply = Reply {
            format: Some(&format),
            in_reasoning: true,
            ..reply(tiny(), &[], &ToolChoice::Auto)
        };
        assert!(allows(tiny(), &reply, &format!("any 🌊</think>{good}")), "{good}");
        assert!(!allows(tiny(), &reply, &format!("</think>{bad}")), "{bad}");
    }
}

#[test]
fn a_broken_format_is_reported_as_the_formats_fault() {
    let tools = [tool("f", Value::Null)];
    let deep = format!("root ::= {}\"a\"{}", "(".repeat(50_000), ")".repeat(50_000));
    for format in [
        Format::Regex("(".into()),
        Format::Regex("(".repeat(50_000) + &")".repeat(50_000)),
        Format::Ebnf("root ::= other".into()),
        Format::Ebnf("root ::= \"a".into()),
        Format::Ebnf(deep),
        Format::Regex("a?".repeat(100_000)),
        Format::JsonSchema(json!({"items": {"pattern": "a?".repeat(100_000)}})),
        Format::JsonSchema(
            json!({"required": (0..24_000).map(|n: u32| n.to_string()).collect::<Value>()}),
        ),
        Format::JsonSchema(json!({"type": "text"})),
        Format::JsonSchema(json!({"$ref": "other.json"})),
    ] {
        let reply = Reply { format: Some(&format), ..reply(tiny(), &tools, &ToolChoice::Auto) };
        assert!(matches!(reply.grammar(&tiny().grammars), Err(Fault::Format(_))));
    }
}

/// Such chains overflow an ordinary thread's stack, which aborts the process.
#[test]
fn the_longest_chains_that_the_api_lets_in_compile_or_are_refused() {
    let rules: String = (0..16_000).map(|n| format!("r{n}::=r{}\n", n + 1)).collect();
    let link = |n: u32| (n.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", n + 1)}}));
    let mut links: Value = (0..6000).map(link).collect();
    links["6000"] = json!({"type": "null"});
    let properties: Value = (0..1024).map(|n: u32| (n.to_string(), json!({}))).collect();
    for (format, output) in [
        (Format::Ebnf(format!("root ::= r0\n{rules}r16000 ::= \"a\"")), "a"),
        (Format::JsonSchema(json!({"$ref": "#/$defs/0", "$defs": links})), "[[]]"),
        (Format::JsonSchema(json!({"properties": properties})), r#"{"9":1}"#),
    ] {
        let reply = Reply { format: Some(&format), ..reply(tiny(), &[], &ToolChoice::Auto) };
        match reply.grammar(&tiny().grammars) {
            Ok(_) => assert!(allows(tiny(), &reply, output), "{output}"),
            Err(fault) => assert!(format!("{fault:?}").contains("too large"), "{fault:?}"),
        }
    }
}

#[test]
fn references_cannot_multiply_a_tools_grammar_without_bound() {
    let union = json!({"anyOf": vec![json!({"$ref": "#/$defs/union"}); 30]});
    let tools = |count: u32| {
        let parameter = |n: u32| (n.to_string(), json!({"items": {"$ref": "#/$defs/union"}}));
        let mut properties: Value = (0..count).map(parameter).collect();
        properties["self"] = union.clone();
        [tool("f", json!({"properties": properties, "$defs": {"union": union}}))]
    };
    let grammar = |count| reply(tiny(), &tools(count), &ToolChoice::Auto).grammar(&tiny().grammars);
    assert!(grammar(1).is_ok());
    assert!(matches!(grammar(1000), Err(Fault::Tools(why)) if why.contains("too large")));
}

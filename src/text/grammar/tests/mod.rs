mod gbnf;
mod properties;
mod sharing;
mod validator;
mod values;

use serde_json::{Value, json};

use super::*;
use crate::text::{
    ModelText,
    fixtures::{Parameter, dsml, flash, generic, granite, hermes, hermes_call, tiny, tokens},
};

fn allowed_ids(constraint: &mut Constraint) -> Vec<u32> {
    let mask = constraint.allowed().unwrap().unwrap();
    assert_eq!(mask.len(), 10);
    (0..320).filter(|&id| has(&mask, id)).collect()
}

#[test]
fn masks_follow_the_grammar_to_its_end_token() {
    let grammar = Grammar::from_lark("start: /[ab]c/");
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
    let grammar = Grammar::from_lark("start: missing");
    let error = Grammars::over_bytes(320, 300).compile(&grammar).err().unwrap();
    assert!(error.contains("missing"), "{error}");
    let endless = Grammar::from_lark("start: more\nmore: more");
    assert!(Grammars::over_bytes(320, 300).compile(&endless).is_err());
}

/// A strict tool.
fn tool(name: &str, parameters: Value) -> Tool {
    Tool { strict: true, ..loose_tool(name, parameters) }
}

fn loose_tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), definition: json!({"parameters": parameters}), ..Tool::default() }
}

/// The constraint on a reply of the tiny model that has only a format, or why there is none.
fn constraint_for(format: &Format) -> Result<Constraint, String> {
    let reply = Reply { format: Some(format), ..Reply::default() };
    match reply.grammar(&tiny().grammars) {
        Ok(grammar) => Ok(tiny().grammars.compile(&grammar.unwrap()).unwrap()),
        Err(Fault::Format(why)) => Err(why),
        Err(fault) => panic!("{fault:?}"),
    }
}

fn has(mask: &[u32], id: u32) -> bool {
    mask[id as usize / 32] >> (id % 32) & 1 == 1
}

fn reply<'a>(text: &ModelText, tools: &'a [Tool], choice: &'a ToolChoice) -> Reply<'a> {
    Reply { tools, choice, markup: text.markup(), ..Reply::default() }
}

/// Whether the masks let the model write `output` and then stop.
fn allows(text: &ModelText, reply: &Reply, output: &str) -> bool {
    let grammar = reply.grammar(&text.grammars).unwrap().unwrap();
    follows(text, text.grammars.compile(&grammar).unwrap(), output)
}

fn follows(text: &ModelText, mut constraint: Constraint, output: &str) -> bool {
    tokens(&text.tokenizer, output).iter().chain(&text.end_tokens).all(|&id| {
        let allowed = constraint.allowed().unwrap().is_none_or(|mask| has(&mask, id));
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
        ("dbc", true),
    ] {
        let parameters: Vec<_> = (0..names.len()).map(|at| (&names[at..=at], true, "x")).collect();
        assert_eq!(takes(&schema, &parameters), allowed, "{names}");
    }
}

#[test]
fn values_must_fit_their_schemas() {
    type Values<'a> = &'a [(bool, &'a str)];
    let cases: &[(Value, Values, Values)] = &[
        (
            json!({"type": "string"}),
            &[(true, ""), (true, "</\"\n"), (false, "\"a\"")],
            &[(false, "1")],
        ),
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
        (
            json!({"$ref": "#/$defs/colour"}),
            &[(true, "red")],
            &[(true, "blue"), (false, "\"red\"")],
        ),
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
fn undeclared_parameters_are_barred_only_where_the_schema_bars_them() {
    let extra = [("x", false, "1"), ("y", false, "2")];
    assert!(takes(&json!({"type": "object", "properties": {"z": {}}}), &extra));
    assert!(!takes(&json!({"properties": {"x": {}}, "additionalProperties": false}), &extra));
    let open = json!({"properties": {"x": {"type": "string"}}, "additionalProperties": {"type": "integer"}});
    assert!(takes(&open, &[("xx", false, "1"), ("x", true, "s"), ("y", false, "2")]));
    assert!(!takes(&open, &extra));
}

#[test]
fn a_tool_that_is_not_strict_is_held_only_to_its_names_and_to_json() {
    let properties = json!({"n": {"type": "integer", "uniqueItems": true}, "\"": {"$ref": "#/no"}});
    let open = json!({"properties": properties, "required": ["n"]});
    let closed = json!({"properties": properties, "additionalProperties": false});
    let tools = [loose_tool("open", open), loose_tool("closed", closed)];
    for (name, key, value, allowed) in [
        ("open", "n", r#"{"b": 1e-05, "a": ["\u00e9\/"]}"#, true),
        ("open", "other", "1", true),
        ("open", "n", "{a}", false),
        ("closed", "n", "[\n  1.5\n]", true),
        ("closed", "other", "1", false),
        ("unknown", "n", "1", false),
    ] {
        let json = hermes_call(name, &format!(r#"{{"{key}": {value}}}"#));
        for (model, call) in [(tiny(), dsml(&[(name, &[(key, false, value)])])), (hermes(), json)] {
            let reply = reply(model, &tools, &ToolChoice::Auto);
            assert_eq!(allows(model, &reply, &call), allowed, "{call}");
        }
    }
}

#[test]
fn a_strict_tool_that_cannot_be_enforced_is_refused_by_name() {
    let tools = [tool("f", json!({"properties": {"a": {"uniqueItems": true}}}))];
    for model in [tiny(), hermes()] {
        let fault = reply(model, &tools, &ToolChoice::Auto).grammar(&model.grammars).unwrap_err();
        let reason = "the schema of `f`: `uniqueItems`: it is not supported";
        assert!(matches!(&fault, Fault::Tools(why) if why == reason), "{fault:?}");
    }
}

#[test]
fn tool_choice_decides_between_prose_and_calls() {
    let tools = [tool("f", Value::Null), tool("g", Value::Null)];
    let outputs =
        ["prose".into(), dsml(&[("f", &[])]), dsml(&[("g", &[])]), dsml(&[("f", &[]), ("f", &[])])];
    let only_f = |required| ToolChoice::Among { names: ["f".to_owned()].into(), required };
    for (choice, parallel_calls, expected) in [
        (ToolChoice::Auto, true, [true, true, true, true]),
        (ToolChoice::Auto, false, [true, true, true, false]),
        (ToolChoice::None, true, [true, false, false, false]),
        (ToolChoice::Required, true, [false, true, true, true]),
        (ToolChoice::Named("f".into()), true, [false, true, false, false]),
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
    let padded = format!("{{{}\"n\": 1}}", "\n".repeat(9));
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
        Format::StrictJsonSchema(json!({"items": {"pattern": "a?".repeat(100_000)}})),
        Format::StrictJsonSchema(
            json!({"required": (0..24_000).map(|n: u32| n.to_string()).collect::<Value>()}),
        ),
        Format::JsonSchema(json!({"type": "text"})),
        Format::JsonSchema(json!({"type": "integer", "minimum": 0.2, "maximum": 0.8})),
        Format::Regex("(?=a)b".into()),
        Format::JsonSchema(json!({"$ref": "#/$defs/missing"})),
    ] {
        let reply = Reply { format: Some(&format), ..reply(tiny(), &tools, &ToolChoice::Auto) };
        assert!(matches!(reply.grammar(&tiny().grammars), Err(Fault::Format(_))));
    }
}

/// Such chains overflow an ordinary thread's stack, which aborts the process.
#[test]
fn the_longest_chains_that_the_api_lets_in_compile() {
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
        assert!(allows(tiny(), &reply, output), "{output}");
    }
}

#[test]
fn a_definition_is_written_once_however_often_it_is_used() {
    let words: Value = (0..2000).map(|n: u32| format!("word{n}")).collect();
    let size = |uses: u32| {
        let parameter = |n: u32| (n.to_string(), json!({"$ref": "#/$defs/word"}));
        let properties: Value = (0..uses).map(parameter).collect();
        let tools =
            [tool("f", json!({"properties": properties, "$defs": {"word": {"enum": words}}}))];
        let grammar = reply(tiny(), &tools, &ToolChoice::Auto).grammar(&tiny().grammars);
        grammar.unwrap().unwrap().lark.matches("word1999").count()
    };
    assert_eq!([size(1), size(100)], [1, 1]);
}

#[test]
fn the_work_on_all_of_a_replys_patterns_is_bounded_together() {
    let tools = (0..8).map(|n| {
        tool(
            &format!("f{n}"),
            json!({"properties": {"a": {
                "pattern": format!("^{n}{}", "(ab)".repeat(1500)),
            }}}),
        )
    });
    let tools: Vec<_> = tools.collect();
    let fault = reply(tiny(), &tools, &ToolChoice::Auto).grammar(&tiny().grammars).unwrap_err();
    assert!(matches!(&fault, Fault::Tools(why) if why.ends_with("too complex")), "{fault:?}");
}

#[test]
fn free_text_follows_its_tools_grammar() {
    let patch = "start: \"begin\" LF line+ \"end\" LF?\r\nline: (\"+\" | \"-\") /(.*)/ LF -> edit\r\n\
                 %import common.LF // {";
    let lark = |rules: &str| InputGrammar::Lark(rules.into());
    let cases: [(_, &[&str], &[&str]); 4] = [
        (
            lark(patch),
            &["begin\n+a </b>\n-\nend", "begin\n+🌊\nend\n"],
            &["begin\nend", "begin\n+a\n"],
        ),
        (lark("start: \"> \" /.*/"), &["> any"], &["any"]),
        (InputGrammar::Regex(r"^\d+ .*$".into()), &["12 a</"], &["a 12"]),
        (lark("start: undefined"), &["any"], &[]),
    ];
    for (grammar, good, bad) in cases {
        let schema = json!({"properties": {"input": {"type": "string"}}, "required": ["input"]});
        let tools = [Tool { input: Some(grammar), ..loose_tool("f", schema) }];
        let reply = reply(tiny(), &tools, &ToolChoice::Auto);
        for (inputs, allowed) in [(good, true), (bad, false)] {
            for input in inputs {
                let output = dsml(&[("f", &[("input", true, input)])]);
                assert_eq!(allows(tiny(), &reply, &output), allowed, "{input}");
            }
        }
    }
}

#[test]
fn a_tool_that_takes_text_has_just_that_parameter_in_any_markup() {
    let text_tool = |name, input| Tool { input: Some(input), ..loose_tool(name, json!({})) };
    let digits = InputGrammar::Regex(r"\d+".into());
    let tools = [text_tool("free", InputGrammar::Free), text_tool("digits", digits)];
    for (name, key, text, allowed) in [
        ("free", "input", "a", true),
        ("free", "text", "a", false),
        ("digits", "input", "12", true),
        ("digits", "input", "a", false),
    ] {
        let json = hermes_call(name, &json!({key: text}).to_string());
        for (model, call) in [(tiny(), dsml(&[(name, &[(key, true, text)])])), (hermes(), json)] {
            let reply = reply(model, &tools, &ToolChoice::Auto);
            assert_eq!(allows(model, &reply, &call), allowed, "{call}");
        }
    }
}

#[test]
fn reasoning_must_end_within_its_budget_and_nothing_after_it_counts() {
    let tools = [tool("f", Value::Null)];
    let (call, format) = (dsml(&[("f", &[])]), Format::Regex("~+".into()));
    let free = Reply { in_reasoning: true, ..reply(tiny(), &[], &ToolChoice::Auto) };
    let free = Reply { reasoning_budget: Some(4), ..free };
    for (reply, answer) in [
        (Reply { tools: &tools, ..free }, &*call),
        (Reply { format: Some(&format), ..free }, "~~~~~~"),
        (free, "~~~~~~"),
    ] {
        let thoughts = ["", "~~~", "~~~~"];
        let allowed =
            thoughts.map(|text| allows(tiny(), &reply, &format!("{text}</think>{answer}")));
        assert_eq!(allowed, [true, true, false], "{answer}");
    }
}

#[test]
fn hermes_calls_must_name_a_tool_and_fit_its_schema() {
    let schema = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let tools = [tool("f", schema), tool("g", Value::Null)];
    let (f, g) = (hermes_call("f", r#"{"n": 1}"#), hermes_call("g", "{}"));
    for (choice, output, allowed) in [
        (ToolChoice::Auto, "prose".into(), true),
        (ToolChoice::Auto, format!("So:\n{f}\n{g}"), true),
        (ToolChoice::Auto, hermes_call("f", "{}"), false),
        (ToolChoice::Auto, hermes_call("g", r#"{"m": 1}"#), false),
        (ToolChoice::Auto, hermes_call("h", "{}"), false),
        (ToolChoice::Required, g.clone(), true),
        (ToolChoice::Required, "prose".into(), false),
        (ToolChoice::None, g.clone(), false),
    ] {
        assert_eq!(
            allows(hermes(), &reply(hermes(), &tools, &choice), &output),
            allowed,
            "{output}"
        );
    }
}

#[test]
fn tool_choice_decides_between_prose_and_calls_in_json() {
    let tools = [tool("f", Value::Null), tool("g", Value::Null)];
    let hermes_calls: fn(&[&str]) -> String =
        |names| names.iter().map(|name| hermes_call(name, "{}")).collect::<Vec<_>>().join("\n");
    let list: fn(&[&str]) -> String = |names| {
        let calls = names.iter().map(|name| json!({"name": name, "arguments": {}}));
        format!("<tool_call>{}", calls.collect::<Value>())
    };
    for (model, calls) in [(hermes(), hermes_calls), (granite(), list), (generic(), list)] {
        let outputs =
            ["prose".into(), calls(&["f"]), calls(&["g"]), calls(&["f", "f"]), calls(&["h"])];
        for (choice, parallel_calls, expected) in [
            (ToolChoice::Auto, true, [true, true, true, true, false]),
            (ToolChoice::Auto, false, [true, true, true, false, false]),
            (ToolChoice::Required, true, [false, true, true, true, false]),
            (ToolChoice::Named("f".into()), true, [false, true, false, false, false]),
        ] {
            let reply = Reply { parallel_calls, ..reply(model, &tools, &choice) };
            let allowed = outputs.each_ref().map(|output| allows(model, &reply, output));
            assert_eq!(allowed, expected, "{choice:?} for {}", outputs[1]);
        }
    }
}

#[test]
fn granites_calls_may_be_written_in_any_order_and_spacing() {
    let point = json!({"type": "object", "required": ["y", "x"], "properties": {
        "y": {"type": "number"}, "x": {"type": "integer"},
        "next": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    }});
    let path = json!({"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1});
    let properties = json!({"s": {"type": "string"}, "path": path, "any": {"type": "object"}});
    let tools = [
        tool("f", json!({"properties": properties, "required": ["s"], "$defs": {"point": point}})),
        tool("g", json!({"properties": {"s": {"type": "integer"}, "n": {"type": "integer"}}})),
        tool("open", json!({"type": "object"})),
    ];
    let point = json!({"next": {"x": 1, "next": null, "y": 2}, "x": 10, "y": 0.5});
    let full = json!({"any": {"k": [1, {}]}, "path": [point, point], "s": "é"});
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let reply = reply(granite(), &tools, &choice);
        for (name, arguments, allowed) in [
            ("f", full.clone(), true),
            ("open", full.clone(), true),
            ("g", json!({"n": 1, "s": 2}), true),
            ("g", json!({}), true),
            ("g", json!({"s": "a"}), false),
            ("f", json!({}), false),
            ("f", json!({"n": 1, "s": "a"}), true),
            ("f", json!({"s": "a", "path": []}), false),
            ("f", json!({"s": "a", "path": [{"x": 1}]}), false),
            ("f", json!({"s": "a", "path": [{"x": 0.5, "y": 1}]}), false),
        ] {
            let late = json!([{"arguments": arguments, "name": name}]);
            let early = json!([{"name": name, "arguments": arguments}]);
            let spaced = deepseek_recipe_core::json::stringify_python_style(&late);
            for output in [
                format!("<tool_call>{}", spaced.replace('é', r"\u00e9\ud83c\udf0a")),
                format!("<tool_call>\n{late:#}"),
                format!("<|tool_call|>{early}"),
            ] {
                assert_eq!(allows(granite(), &reply, &output), allowed, "{output}");
            }
        }
        for bad in [r#"{"s": 1, "s": 1}"#, r#"{"s": 1,}"#, "{         \"s\": 1}"] {
            let output = format!(r#"<tool_call>[{{"name": "g", "arguments": {bad}}}]"#);
            assert!(!allows(granite(), &reply, &output), "{bad}");
        }
    }
}

#[test]
fn the_most_tools_that_the_api_lets_in_can_be_called_in_a_list() {
    for (count, call) in [
        (170, r#"{"arguments": {"4": 1, "0": 2}, "name": "f169"}"#),
        (512, r#"{"name": "f511", "arguments": {"4": 1, "0": 2}}"#),
    ] {
        let properties: Value =
            (0..5).map(|n| (n.to_string(), json!({"type": "integer"}))).collect();
        let tool = |n| tool(&format!("f{n}"), json!({"properties": properties}));
        let tools: Vec<_> = (0..count).map(tool).collect();
        let reply = reply(granite(), &tools, &ToolChoice::Auto);
        assert!(allows(granite(), &reply, &format!("<tool_call>[{call}]")), "{count}");
    }
}

#[test]
fn a_list_of_calls_is_constrained_after_a_blank_line() {
    let tools = [tool("f", Value::Null)];
    let reply = reply(granite(), &tools, &ToolChoice::Auto);
    let call = |name| format!("<tool_call>\n\n[{{\"name\": \"{name}\", \"arguments\": {{}}}}]");
    assert_eq!(["f", "g"].map(|name| allows(granite(), &reply, &call(name))), [true, false]);
}

#[test]
fn a_text_ends_the_prose_wherever_the_tokens_divide_it() {
    const WORDS: [&str; 9] = ["<", "a <c", "all", ">", ">[", ">.", "[", "]", "x"];
    let bytes = |id: u32| match id as usize {
        at @ ..9 => WORDS[at].into(),
        at @ 9..12 => ["c", "a", "l"][at - 9].into(),
        _ => b"\xFFend".to_vec(),
    };
    let grammars = Grammars::over(bytes, 13, &[12]);
    let until_texts = vec!["<call>".into()];
    let prose = crate::request::Prose { until: None, until_texts, barred: vec![], reasoning: None };
    let grammar =
        Grammar { prose: Some(prose), ..Grammar::from_lark(r#"start: "<call>" "[" "]""#) };
    for (written, next) in [
        (&[1, 2][..], None),
        (&[1, 2, 3], Some(6)),
        (&[8, 1, 2, 4], Some(7)),
        (&[1, 2, 5], None),
        (&[1, 2, 5, 0, 0, 9, 2, 4], Some(7)),
    ] {
        let mut constraint = grammars.compile(&grammar).unwrap();
        written.iter().for_each(|&id| constraint.advance(id).unwrap());
        assert_eq!(constraint.allowed().unwrap(), next.map(|id| vec![1 << id]), "{written:?}");
    }
}

#[test]
fn a_model_that_begins_its_own_reasoning_is_constrained_only_after_it() {
    let (tools, format) = ([tool("f", Value::Null)], Format::Regex("~+".into()));
    let free = Reply { reasoning_budget: Some(4), ..reply(hermes(), &[], &ToolChoice::Auto) };
    for (reply, answer, is_free) in [
        (Reply { format: Some(&format), ..free }, "~~~~~~".into(), false),
        (
            Reply { tools: &tools, choice: &ToolChoice::Required, ..free },
            hermes_call("f", "{}"),
            false,
        ),
        (free, "~~~~~~".into(), true),
    ] {
        for (output, allowed) in [
            (answer.clone(), true),
            (format!("<think>\n~\n</think>\n\n{answer}"), true),
            (format!("<think>~~~~</think>{answer}"), false),
            (format!("</think>{answer}"), is_free),
            ("<think></think>other".into(), is_free),
            ("other".into(), is_free),
        ] {
            assert_eq!(allows(hermes(), &reply, &output), allowed, "{output}");
        }
    }
    let auto = reply(generic(), &tools, &ToolChoice::Auto);
    assert!(allows(generic(), &auto, "<think>Use <tool_call> or not?</think>No."));
    assert!(!allows(generic(), &auto, "<think></think>Use <tool_call> or not?"));
}

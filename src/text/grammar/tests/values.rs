//! What single keywords and patterns allow.

use serde_json::{Value, json};

use super::*;

fn assert_judges(format: Format, good: &[&str], bad: &[&str]) {
    let constraint = constraint_for(&format).unwrap_or_else(|why| panic!("{why} for {format:?}"));
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts {
            assert_eq!(
                follows(tiny(), constraint.clone(), text),
                expected,
                "{text} for {format:?}"
            );
        }
    }
}

/// For a strict schema. The texts are between ` | `s.
fn assert_exact(schema: Value, good: &str, bad: &str) {
    let [good, bad] = [good, bad].map(|texts| Vec::from_iter(texts.split(" | ")));
    assert_judges(Format::StrictJsonSchema(schema), &good, &bad);
}

/// For a strict schema of strings, whose values are between spaces.
fn assert_strings(schema: Value, good: &str, bad: &str) {
    let quoted = |texts: &str| Vec::from_iter(texts.split(' ').map(|text| json!(text).to_string()));
    assert_exact(schema, &quoted(good).join(" | "), &quoted(bad).join(" | "));
}

#[test]
fn keys_come_in_any_order_at_any_depth() {
    let range = json!({"properties": {"end": {"type": "integer"}, "start": {"type": "integer"}}});
    let schema = json!({"properties": {"v": range}, "required": ["v"]});
    assert!(takes(&schema, &[("v", false, r#"{"start": 2, "end": 9}"#)]));
    let good = r#"{"w": 0, "v": {"start": 2, "step": [], "end": 9}}"#;
    let bad = [r#"{"v": {"\u0065nd": "9"}}"#, r#"{"v": {"end": 1, "end": 1}}"#, "{}"];
    assert_judges(Format::JsonSchema(schema), &[good], &bad);
}

#[test]
fn a_number_is_judged_by_its_value_however_it_is_spelled() {
    let number = |mut schema: Value, good, bad| {
        schema.as_object_mut().unwrap().entry("type").or_insert("number".into());
        assert_exact(schema, good, bad);
    };
    number(
        json!({"minimum": 0}),
        "1e-05 | 1E+2 | -0.0 | 0e9 | 5e-324",
        "-1e-05 | 01 | 1. | .5 | 1e999",
    );
    number(
        json!({"exclusiveMinimum": 0, "maximum": 1}),
        "1.000 | 100e-2 | 0.001e3",
        "0 | 1.0001 | 0.11e1",
    );
    number(
        json!({"minimum": -2.5e-7, "exclusiveMaximum": 1e21}),
        "-25e-8 | 999999999999999999999",
        "-0.00000026 | 1e21",
    );
    number(json!({"minimum": 1, "exclusiveMinimum": true}), "1.01", "1 | 1e0");
    number(
        json!({"type": "integer"}),
        "123456789012345678901234567890 | 1.0 | 1.5e3 | 10e-1",
        "1.5 | 15e-1 | 1e-1",
    );
    number(
        json!({"type": "integer", "maximum": 9_007_199_254_740_991_u64}),
        "9007199254740991",
        "9007199254740992",
    );
    number(
        json!({"multipleOf": 0.01}),
        "19.99 | 1.990 | 1999e-2 | -7",
        "0.001 | 1.999e1000 | 19.991",
    );
    number(json!({"multipleOf": 7}), "1001 | 1.001e3 | 7e9 | -14.0", "1000 | 0.7 | 1e9");
    number(json!({"multipleOf": 60}), "3600 | 3e2 | 1.2e2", "30 | 6 | 1e3");
    number(
        json!({"multipleOf": 64, "minimum": -64, "exclusiveMaximum": 4096}),
        "-64 | 0 | 4.032e3",
        "32 | 4096 | -128",
    );
    let listed = json!({"items": {"enum": [0.1, 250, -3]}});
    assert_exact(listed, "[1e-1, 2.5E2, 250.0, -3]", "[25] | [3] | [0.11] | [0]");
}

#[test]
fn a_number_that_can_gain_no_digit_must_end() {
    let [zeros, exponent] = [format!("3.{}", "0".repeat(21)), "3e00000".into()];
    assert_exact(
        json!({"type": "integer", "maximum": 5}),
        "3.00 | 3e00",
        &format!("{zeros} | {exponent}"),
    );
    assert_exact(json!({"items": {"const": 3}}), "[3.00]", &format!("[{zeros}] | [{exponent}]"));
    for (only, longer) in [("4", "4.0"), ("0", "0.0"), ("-0.025", "-0.0250"), ("3000", "3000.0")] {
        assert_exact(json!({"const": only.parse::<Value>().unwrap()}), only, longer);
    }
}

#[test]
fn an_answer_that_is_one_of_several_numbers_is_not_cut_short_at_another() {
    assert_exact(json!({"enum": [1, 100, 1e-5]}), "1 | 1e2 | 1e-05 | 0.00001", "10 | 1e1");
    assert_exact(json!({"anyOf": [{"const": 1}, {"const": 100}]}), "1 | 1e2", "10");
}

#[test]
fn a_number_too_long_to_divide_is_barred_only_with_strict() {
    let (multiple, other) = ("7".repeat(30), format!("{}8", "7".repeat(29)));
    let schema = json!({"multipleOf": 7});
    assert_judges(Format::JsonSchema(json!({"not": schema})), &[&other, "8"], &["7"]);
    assert_judges(Format::JsonSchema(schema.clone()), &[&multiple, "14"], &["8"]);
    assert_exact(schema, "14", &other);
}

#[test]
fn work_that_would_take_minutes_is_refused() {
    let mut arrays = vec![json!({"prefixItems": vec![true; 1024]})];
    arrays.extend(vec![json!({"items": {"title": ""}}); 8000]);
    for format in [
        Format::StrictJsonSchema(json!({"type": "array", "allOf": arrays})),
        Format::Regex(format!("(?i){}", "[ -\u{10ffff}]".repeat(20_000))),
    ] {
        assert_eq!(constraint_for(&format).err().unwrap(), limits::TOO_COMPLEX);
    }
    assert_judges(Format::Regex("(?i)[a-c]x".into()), &["Bx", "aX"], &["dx"]);
}

#[test]
fn a_pattern_is_searched_for_with_its_anchors_and_lookaheads() {
    let zod_email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let pydantic_decimal = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";
    for (pattern, good, bad) in [
        (r"^src/|\.md$", "src/main.rs README.md", "main.rs a/src/b"),
        (r"(^|/)lib($|\.)", "lib a/lib.rs", "glib libs"),
        (r"^[\w-.]+[[&&]\/$", "a-b.[/ a&/", "é[/"),
        (r"^[^]\p{Lu}\u00e9$", "\nÉé", "aeé"),
        (r"^(?=.*\d)(?=.*[A-Z]).{4,}$", "abC1", "abc1 C1"),
        (zod_email, "a.b@c.de", ".a@c.de a..b@c.de"),
        (pydantic_decimal, "-1.50 .5", "-. 1e3"),
    ] {
        assert_strings(json!({"type": "string", "pattern": pattern}), good, bad);
        let schema = json!({"properties": {"v": {"pattern": pattern}}});
        assert!(good.split(' ').all(|text| takes(&schema, &[("v", true, text)])), "{pattern}");
        assert!(!bad.split(' ').any(|text| takes(&schema, &[("v", true, text)])), "{pattern}");
    }
}

#[test]
fn a_value_may_hold_the_tokens_that_mark_reasoning() {
    let (tools, text) = ([loose_tool("f", json!({}))], "a.split('</think>')");
    assert!(tokens(&tiny().tokenizer, text).contains(&tiny().markup().end_think.unwrap()));
    let json = hermes_call("f", &json!({"code": text}).to_string());
    for (model, call) in [(tiny(), dsml(&[("f", &[("code", true, text)])])), (hermes(), json)] {
        let reply = Reply { in_reasoning: true, ..reply(model, &tools, &ToolChoice::Required) };
        assert!(allows(model, &reply, &format!("Hm.</think>{call}")), "{call}");
    }
}

#[test]
fn a_length_counts_code_points_under_any_escapes() {
    let good = r#""🌊a" | "\ud83c\uDF0A\/" | "\n\u0000""#;
    assert_exact(
        json!({"minLength": 2, "maxLength": 2}),
        good,
        r#""\ud83c\udf0a" | "\ud83ca" | "abc""#,
    );
}

#[test]
fn the_standards_formats_are_enforced_and_others_say_nothing() {
    for (format, good, bad) in [
        ("date", "2024-02-29 2000-02-29 2031-12-31", "2023-02-29 1900-02-29 2031-04-31 soon"),
        ("date-time", "2031-05-06T07:08:09.5+01:00 1998-12-31t23:59:60Z", "2031-05-06T07:08:09"),
        ("time", "07:08:09Z", "24:00:00Z 07:08:60Z"),
        ("duration", "P1Y2DT3S P2W PT0.5S", "P PT P1DT 1D"),
        ("email", "a.b+c@d-e.fg \"a..b\"@[127.0.0.1]", "a..b@c a@-b a"),
        ("hostname", "a-1.b", "-a a_b a..b"),
        ("ipv4", "255.0.10.199", "256.0.0.1 01.0.0.1"),
        (
            "ipv6",
            ":: 1::8 1:2:3:4:5:6:7:: ::ffff:1.2.3.4",
            "1::2::3 1:2:3:4:5:6:7 1:2:3:4::5:6:7:8",
        ),
        ("uri", "https://u@[::1]:80/a%20b?c=/d#e urn:a:b file:///a", "/a a:%2 http://a/é"),
        ("uri-reference", "../a?b //c a:b", "\\a"),
        ("uuid", "123e4567-E89B-12d3-a456-426614174000", "123e4567"),
    ] {
        assert_strings(json!({"format": format}), good, bad);
    }
    assert_exact(json!({"type": "string", "format": "path"}), r#""any""#, "1");
}

#[test]
fn one_of_allows_what_fits_exactly_one_branch() {
    let overlapping = json!({"oneOf": [{"enum": [3]}, {"enum": [3, 4]}]});
    assert_judges(Format::JsonSchema(overlapping), &["4"], &["3"]);
    assert_exact(
        json!({"oneOf": [{"type": "integer"}, {"minimum": 2}]}),
        "1 | 2.5 | null",
        "2 | 1.5",
    );
    // A recursive union with a tag, as pydantic writes it.
    let variant = |tag: &str, field: Value| {
        json!({"type": "object", "additionalProperties": false, "required": ["of", "tag"],
               "properties": {"of": field, "tag": {"const": tag, "type": "string", "title": "Tag"}}})
    };
    let union = json!({"oneOf": [{"$ref": "#/$defs/Not"}, {"$ref": "#/$defs/Leaf%20A"}]});
    let definitions =
        json!({"Not": variant("not", union.clone()), "Leaf A": variant("leaf", json!({}))});
    let schema =
        json!({"allOf": [union], "discriminator": {"propertyName": "tag"}, "$defs": definitions});
    assert_exact(
        schema,
        r#"{"of": {"tag": "leaf", "of": 1}, "tag": "not"}"#,
        r#"{"of": 1, "tag": "not"}"#,
    );
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_left_out_or_with_strict_is_named() {
    for (keyword, given, value) in [
        ("uniqueItems", json!(true), "[1, 2]"),
        ("contains", json!({"const": 1}), "[2, 1]"),
        ("pattern", json!(r"(a)\1"), r#""aa""#),
        ("pattern", json!(r"\bcat\b"), r#""a cat""#),
        ("$ref", json!("other.json"), "1"),
        ("format", json!("iri"), r#""é:""#),
        ("multipleOf", json!(1237), "2474"),
        ("minProperties", json!(2), r#"{"a": 1, "b": 2}"#),
    ] {
        let schema = json!({"properties": {"v": {keyword: given}, "n": {"type": "null"}}});
        let good = format!(r#"{{"v": {value}}}"#);
        assert_judges(Format::JsonSchema(schema.clone()), &[&good], &[r#"{"n": 1}"#]);
        let why = constraint_for(&Format::StrictJsonSchema(schema)).err().unwrap();
        assert!(why.starts_with(&format!("`{keyword}`")), "{why}");
    }
    let record =
        json!({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}});
    assert_exact(record, r#"{"": 1, "k": 2e0}"#, r#"{"k": "1"}"#);
}

#[test]
fn members_are_counted() {
    let schema =
        json!({"properties": {"a": {}}, "required": ["r"], "minProperties": 2, "maxProperties": 3});
    let good = r#"{"a":0,"r":0} | {"x":0,"a":0,"r":0}"#;
    assert_exact(schema, good, r#"{"r":0} | {"x":0,"y":0,"r":0,"a":0}"#);
}

#[test]
fn a_model_that_invents_keys_is_led_to_the_required_ones_only_with_strict() {
    let object = |strays: u32| {
        let strays: String = (0..strays).map(|n| format!(r#""k{n}": 0, "#)).collect();
        format!(r#"{{{strays}"a": 0, {strays}"z": 0}}"#)
    };
    assert_exact(json!({"required": ["a"]}), &object(8), &object(9));
    assert_judges(Format::JsonSchema(json!({"required": ["a"]})), &[&object(40)], &["{}"]);
    let open = json!({"required": ["a"], "additionalProperties": true});
    assert_judges(Format::StrictJsonSchema(open), &[&object(40)], &[]);
}

#[test]
fn an_object_with_many_keys_is_taken_in_any_order_unless_strict_requires_them_all() {
    let names = || (0..100).map(|n| format!("k{n}"));
    let object =
        |names: Vec<String>| Value::from_iter(names.into_iter().map(|name| (name, 0))).to_string();
    let (forward, backward) = (object(names().collect()), object(names().rev().collect()));
    let properties = Value::from_iter(names().map(|name| (name, json!({"const": 0}))));
    let mut schema =
        json!({"properties": properties, "additionalProperties": false, "required": ["k99"]});
    assert_exact(schema.clone(), &backward, r#"{"k98": 0} | {"k99": 0, "k98": 1}"#);
    schema["required"] = names().collect();
    assert_exact(schema.clone(), &forward, r#"{"k0": 0}"#);
    assert_judges(Format::JsonSchema(schema), &[&forward, &backward], &[]);
}

#[test]
fn a_count_of_words_works_to_its_last_word_with_a_real_vocabulary() {
    let Some(flash) = flash() else { return };
    let pattern = r"(\w{1,20} ?){1,100}";
    let words = |count: usize| "Internationalization of a word2 ".repeat(count / 4);
    let in_schema = Format::StrictJsonSchema(json!({"pattern": format!("^{pattern}$")}));
    for (format, quote) in [(Format::Regex(pattern.into()), ""), (in_schema, "\"")] {
        let reply = Reply { format: Some(&format), ..Reply::default() };
        assert!(allows(flash, &reply, &format!("{quote}{}{quote}", words(100))));
    }
    let (full, over) = ("x".repeat(2000), "x".repeat(2001));
    assert_judges(Format::Regex(pattern.into()), &[&full], &[&over, &(words(100) + "a"), "a  b"]);
}

#[test]
fn a_pattern_whose_masks_would_fail_is_refused_at_once() {
    for pattern in [r"(\w{1,20}[ ,]?\w{0,9}){2,100}", r"((a|aa){1,90}a?){3,90}"] {
        let why = constraint_for(&Format::Regex(pattern.into())).err().unwrap();
        assert_eq!(why, "its repetitions can match one text in too many ways");
    }
}

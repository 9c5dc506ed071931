//! Seeded schemas and values, judged by [the validator](super::validator).

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{
    validator::{PATTERNS, equal, is_valid},
    *,
};
use crate::text::{
    CallMarkup,
    output::{Reader, Reading},
};

const KEYS: [&str; 4] = ["a", "b", "ab", "é/"];
const STRINGS: [&str; 10] =
    ["a</think>", "", "a", "b", "ab", "ca/", "é", "🌊🌊", "\"\\\n", "[1]</"];
const NUMBERS: [f64; 12] = [-20.0, -1.5, -1.0, 0.0, 0.03125, 0.5, 1.0, 2.0, 3.0, 7.5, 15.0, 1200.0];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}

fn several<T: FromIterator<I>, I>(rng: &mut Rng, mut one: impl FnMut(&mut Rng) -> I) -> T {
    (0..rng.usize(1..4)).map(|_| one(rng)).collect()
}

fn value(rng: &mut Rng, depth: u32) -> Value {
    match rng.u8(..if depth == 0 { 7 } else { 12 }) {
        0 => [Value::Null, true.into(), false.into(), json!([]), json!({})][rng.usize(..5)].clone(),
        1..4 => pick(rng, &NUMBERS).into(),
        4..7 => pick(rng, &STRINGS).into(),
        7..9 => several(rng, |rng| value(rng, depth - 1)),
        _ => several(rng, |rng| (pick(rng, &KEYS), value(rng, depth - 1))),
    }
}

fn schema(rng: &mut Rng, depth: u32) -> Value {
    const KEYWORDS: [&str; 5] = [
        "type enum const",
        "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        "minLength maxLength pattern",
        "minItems maxItems prefixItems items items contains",
        "properties properties properties required required additionalProperties patternProperties \
         propertyNames minProperties maxProperties dependentRequired dependentSchemas",
    ];
    let (group, kind) =
        [(0, ""), (1, "number"), (1, "integer"), (2, "string"), (3, "array"), (4, "object")]
            [rng.usize(..if depth == 0 { 4 } else { 7 }).min(5)];
    let mut keys: Vec<_> = KEYWORDS[group].split(' ').collect();
    rng.shuffle(&mut keys);
    keys.truncate(rng.usize(1..=group.max(1)));
    if depth > 0 && rng.u8(..3) == 0 {
        keys.push(pick(rng, &["not", "allOf", "anyOf", "oneOf", "oneOf", "if"]));
    }
    let inner = |rng: &mut Rng| match rng.u8(..8) {
        0 => rng.bool().into(),
        _ => schema(rng, depth - 1),
    };
    let names = |rng: &mut Rng| several::<Value, _>(rng, |rng| pick(rng, &KEYS));
    let mut keywords = Map::new();
    keywords.extend((group > 0 && rng.u8(..4) > 0).then(|| ("type".into(), kind.into())));
    for key in keys {
        let given = match key {
            "type" => several(rng, |rng| pick(rng, &TYPES)),
            "enum" => several(rng, |rng| value(rng, 1)),
            "const" => value(rng, 1),
            "multipleOf" => pick(rng, &[0.25, 0.5, 2.0, 3.0, 7.5, 100.0]).into(),
            _ if key.ends_with("imum") => pick(rng, &NUMBERS).into(),
            _ if key.starts_with("min") || key.starts_with("max") => rng.u8(..4).into(),
            "pattern" => pick(rng, &PATTERNS).0.into(),
            "required" => names(rng),
            "dependentRequired" => json!({pick(rng, &KEYS): names(rng)}),
            "items" if rng.u8(..4) == 0 => json!({"$ref": "#"}),
            "additionalProperties" if rng.bool() => false.into(),
            "properties" | "dependentSchemas" => several(rng, |rng| (pick(rng, &KEYS), inner(rng))),
            "patternProperties" => several(rng, |rng| (pick(rng, &PATTERNS).0, inner(rng))),
            "prefixItems" | "allOf" | "anyOf" | "oneOf" => several(rng, inner),
            _ => inner(rng),
        };
        keywords.insert(key.into(), given);
        if key == "if" {
            keywords.extend(["then", "else"].map(|key| (key.into(), inner(rng))));
        }
    }
    keywords.into()
}

/// `value` with any order of keys, whitespace, escapes and exponents.
fn spell(value: &Value, rng: &mut Rng) -> String {
    let gap = |rng: &mut Rng| pick(rng, &["", "", " ", "\r\n\t", "\n\n            "]);
    let list = |items: Vec<String>, rng: &mut Rng| {
        let items: Vec<_> =
            items.iter().map(|it| format!("{}{it}{}", gap(rng), gap(rng))).collect();
        items.join(",")
    };
    match value {
        Value::Number(number) => {
            let plain = number.as_f64().unwrap().to_string();
            let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
            let digits: i64 = format!("{whole}{fraction}").parse().unwrap();
            match rng.u8(..5) {
                0 => format!("{:e}", number.as_f64().unwrap()),
                1 => format!("{}E-0{}", digits * 10, fraction.len() + 1),
                2 => format!("{whole}.{fraction}00e+0"),
                _ => plain,
            }
        }
        Value::String(text) => spell_string(text, true, rng),
        Value::Array(items) => {
            format!("[{}]", list(items.iter().map(|item| spell(item, rng)).collect(), rng))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| {
                let key = spell_string(key, false, rng);
                format!("{key}{}:{}{}", gap(rng), gap(rng), spell(value, rng))
            });
            let mut members: Vec<_> = members.collect();
            rng.shuffle(&mut members);
            format!("{{{}}}", list(members, rng))
        }
        word => word.to_string(),
    }
}

fn spell_string(text: &str, escapes_letters: bool, rng: &mut Rng) -> String {
    let spelled = text.chars().map(|c| match rng.u8(..4) {
        0 if c == '/' => r"\/".into(),
        case @ 0..2 if escapes_letters || !c.is_ascii() => {
            let unit = |unit: &u16| {
                [format!(r"\u{unit:04x}"), format!(r"\u{unit:04X}")][case as usize].clone()
            };
            c.encode_utf16(&mut [0; 2]).iter().map(unit).collect()
        }
        _ => {
            let quoted = json!(c).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        }
    });
    format!("\"{}\"", spelled.collect::<String>())
}

/// The tokens of a random walk through the masks that ends soon enough. It must never get stuck.
fn walk(model: &ModelText, mut constraint: Constraint, rng: &mut Rng) -> Option<Vec<u32>> {
    let mut written = Vec::new();
    while written.len() < 400 {
        let mask = constraint.allowed().unwrap().unwrap();
        let allowed: Vec<_> = (0..model.tokenizer.vocab()).filter(|&id| has(&mask, id)).collect();
        let is_preferred = |id: &&u32| match model.tokenizer.bytes(**id) {
            [byte] => b"\"{}[]<,:/abc015".contains(byte),
            _ => model.markup().calls.and_then(CallMarkup::opener) == Some(**id),
        };
        let preferred: Vec<_> = allowed.iter().filter(is_preferred).copied().collect();
        let is_free = preferred.is_empty() || rng.u8(..4) == 0;
        let id = pick(rng, if is_free { &allowed } else { &preferred });
        if model.end_tokens.contains(&id) {
            return Some(written);
        }
        constraint.advance(id).unwrap();
        written.push(id);
    }
    None
}

/// What a client gets for `tokens`: the answer, or the arguments of the call.
fn read(model: &ModelText, tokens: &[u32]) -> String {
    let reading = Reading {
        markup: model.markup(),
        parses_calls: true,
        has_format: true,
        ..Reading::default()
    };
    let mut reader = Reader::new(model.tokenizer.clone(), &reading);
    tokens.iter().for_each(|&id| reader.push(id).unwrap());
    reader.finish().unwrap();
    let [part] = reader.parts() else { panic!("{:?}", reader.parts()) };
    part.text.clone()
}

/// Whether a double holds every number in `text` as it is written, so that the validator can judge it.
fn has_only_short_numbers(text: &str) -> bool {
    let numbers = text.split(|c: char| !c.is_ascii_digit() && !".eE+-".contains(c));
    numbers
        .filter_map(|number| Some((number, number.parse::<f64>().ok()?.abs())))
        .all(|(text, size)| text.len() < 14 && (size == 0.0 || (1e-6..1e12).contains(&size)))
}

/// Where a schema is used.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    LooseFormat,
    StrictFormat,
    Dsml,
    Hermes,
    Granite,
}

impl Use {
    fn model(self) -> &'static ModelText {
        match self {
            Self::Hermes => hermes(),
            Self::Granite => granite(),
            _ => tiny(),
        }
    }

    fn is_format(self) -> bool {
        matches!(self, Self::LooseFormat | Self::StrictFormat)
    }

    fn constraint(self, schema: &Value) -> Result<Constraint, String> {
        match self {
            Self::LooseFormat => constraint_for(&Format::JsonSchema(schema.clone())),
            Self::StrictFormat => constraint_for(&Format::StrictJsonSchema(schema.clone())),
            _ => {
                let (tools, choice) = ([tool("f", schema.clone())], ToolChoice::Named("f".into()));
                let markup = self.model().markup().without_reasoning_start();
                let reply = Reply { markup, ..reply(self.model(), &tools, &choice) };
                let grammar =
                    reply.grammar(&self.model().grammars).map_err(|f| format!("{f:?}"))?;
                self.model().grammars.compile(&grammar.unwrap())
            }
        }
    }

    fn output(self, value: &Value, rng: &mut Rng) -> String {
        match self {
            // A listed number that is the whole answer has only this spelling.
            _ if let Some(number) = value.as_f64() => number.to_string(),
            Self::LooseFormat | Self::StrictFormat => spell(value, rng),
            Self::Hermes => hermes_call("f", &spell(value, rng)),
            Self::Granite => {
                format!(r#"<tool_call>[{{"arguments": {}, "name": "f"}}]"#, spell(value, rng))
            }
            Self::Dsml => {
                let texts = value.as_object().unwrap().iter().map(|(key, value)| match value {
                    Value::String(text) => (key, true, text.clone()),
                    _ => (key, false, spell(value, rng)),
                });
                let texts: Vec<_> = texts.collect();
                let mut parameters: Vec<_> =
                    texts.iter().map(|(key, raw, text)| (key.as_str(), *raw, &**text)).collect();
                rng.shuffle(&mut parameters);
                dsml(&[("f", &parameters)])
            }
        }
    }
}

/// How many valid values were taken, invalid ones barred, and walks judged.
fn check(seed: u64) -> [usize; 3] {
    let rng = &mut Rng::with_seed(seed);
    let usage =
        pick(rng, &[Use::LooseFormat, Use::StrictFormat, Use::Dsml, Use::Hermes, Use::Granite]);
    let (model, mut schema) = (usage.model(), schema(rng, 2));
    let mut values: Vec<_> = (0..24).map(|_| value(rng, 2)).collect();
    if !usage.is_format() && schema["type"] != "object" {
        schema =
            json!({"properties": {"a": schema}, "required": ["a"], "additionalProperties": false});
        values = values.into_iter().map(|value| json!({"a": value})).collect();
    }
    values.retain(|value| usage.is_format() || value.is_object());
    let context = format!("seed {seed}, {usage:?}, {schema}");
    let constraint = match usage.constraint(&schema) {
        Ok(constraint) => constraint,
        Err(why) if why.contains("it allows no") => {
            let valid = values.iter().find(|value| is_valid(&schema, &schema, value));
            assert_eq!(valid, None, "{context}");
            return [0; 3];
        }
        Err(why) => {
            assert_ne!(usage, Use::LooseFormat, "{why} for {context}");
            return [0; 3];
        }
    };
    let [mut taken, mut barred, mut walked] = [0; 3];
    for tokens in Vec::from_iter((0..6).filter_map(|_| walk(model, constraint.clone(), rng))) {
        let text = read(model, &tokens);
        assert!(
            serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(),
            "{text} for {context}"
        );
        if usage != Use::LooseFormat && has_only_short_numbers(&text) {
            let value = serde_json::from_str(&text).unwrap();
            assert!(is_valid(&schema, &schema, &value), "{text} for {context}");
            walked += 1;
        }
    }
    for value in values {
        let output = usage.output(&value, rng);
        let is_taken = follows(model, constraint.clone(), &output);
        if is_valid(&schema, &schema, &value) {
            assert!(is_taken, "{output} is barred for {context}");
            let received = read(model, &tokens(&model.tokenizer, &output));
            assert!(
                equal(&serde_json::from_str(&received).unwrap(), &value),
                "{output}: {received}"
            );
            taken += 1;
        } else if usage != Use::LooseFormat {
            assert!(!is_taken, "{output} is taken for {context}");
            barred += 1;
        }
    }
    [taken, barred, walked]
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    let least = 2 * seeds.clone().count();
    let totals =
        seeds.map(check).fold([0; 3], |sum, counts| [0, 1, 2].map(|at| sum[at] + counts[at]));
    assert!(totals.iter().all(|&total| total >= least), "{totals:?}");
}

#[test]
fn valid_values_are_taken_whole_and_a_strict_schema_allows_no_others() {
    check_seeds(0..100);
}

#[test]
#[ignore = "full run"]
fn valid_values_are_taken_whole_for_many_more_schemas() {
    check_seeds(100..3000);
}

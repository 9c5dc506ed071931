//! Jinja's filters for strings and numbers, but for those that lay out web pages.

use std::{cmp::Ordering, sync::Arc};

use super::{
    Error, Result, Text, Value, format, lists, methods, operators, print,
    text::is_space,
    value::{Args, Kind, UNDEFINED},
};

pub type Filter = fn(&Value, Args) -> Result<Value>;

pub fn find(name: &str) -> Result<Filter> {
    Ok(match name {
        "default" | "d" => |value, args| {
            let is_given = !args.positional.is_empty();
            let [default, if_false] = args.bind(["default_value", "boolean"])?;
            Ok(match value.is_undefined() || (if_false.is_true() && !value.is_true()) {
                true if default.is_undefined() && !is_given => "".into(),
                true => default,
                false => value.clone(),
            })
        },
        "attr" => |value, args| {
            let [name] = args.bind(["name"])?;
            operators::found(value, &name, operators::own_attribute(value, &name))
        },

        "string" => |value, _| Ok(Value::Str(value.to_text())),
        "tojson" => print::to_json,
        "safe" => |value, _| Ok(markup(value, true).into()),
        "escape" | "e" => |value, _| Ok(value.to_text().escaped().into()),
        "forceescape" => |value, _| Ok(markup(value, false).escaped().into()),
        "trim" => |value, args| method("strip", value, args),
        "upper" => |value, args| method("upper", value, args),
        "lower" => |value, args| method("lower", value, args),
        "capitalize" => |value, args| method("capitalize", value, args),
        "center" => |value, args| method("center", value, args),
        "replace" => |value, args| method("replace", value, args),
        "title" => |value, _| {
            let begins_word =
                |before: Option<char>, _| before.is_none_or(|c| is_space(c) || "-({[<".contains(c));
            Ok(methods::recase(&value.to_text(), begins_word))
        },
        "format" => |value, args| {
            let values = match args.named.is_empty() {
                true => Value::Seq(Kind::Tuple, args.positional.into()),
                false => args.named.into(),
            };
            format::percent(&value.to_text(), &values)
        },
        "indent" => indent,
        "truncate" => truncate,
        "wordcount" => |value, _| {
            let text = value.to_text();
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            Ok(words.filter(|word| !word.is_empty()).count().into())
        },

        "int" => int,
        "float" => |value, args| {
            let [default] = args.bind(["default"])?;
            Ok(number(value)?.map(Value::Float).unwrap_or(or(default, Value::Float(0.0))))
        },
        "abs" => |value, _| match value.order(&Value::Int(0))? {
            Some(Ordering::Less) => operators::negate(value),
            _ => Ok(value.clone()),
        },
        "round" => round,
        _ => {
            return lists::find(name)
                .ok_or_else(|| Error::unsupported(format!("unknown filter `{name}`")));
        }
    })
}

/// An argument, or its default if it was left out.
pub fn or(argument: Value, default: Value) -> Value {
    if argument.is_undefined() { default } else { argument }
}

/// Applies the string's method of this name to the text of any value.
fn method(name: &str, value: &Value, args: Args) -> Result<Value> {
    methods::of_string(name).expect("strings have this method")(&value.to_text(), args)
}

fn markup(value: &Value, is_markup: bool) -> Text {
    let mut text = Arc::unwrap_or_clone(value.to_text());
    text.is_markup = is_markup;
    text
}

fn indent(value: &Value, args: Args) -> Result<Value> {
    let [width, first, blank] = args.bind(["width", "first", "blank"])?;
    let indent = print::indentation(&or(width, Value::Int(4)))?;
    let (mut text, mut out) = (value.text()?.clone(), Text::default());
    text.push_str("\n");
    for (index, line) in methods::lines(&text, false).enumerate() {
        out.push_str(if index == 0 { "" } else { "\n" });
        if if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() } {
            out.push(&indent);
        }
        out.push_part(&text, line);
    }
    Ok(out.into())
}

fn truncate(value: &Value, args: Args) -> Result<Value> {
    let [length, cuts_words, end, leeway] = args.bind(["length", "killwords", "end", "leeway"])?;
    let (text, length, end) =
        (value.to_text(), length.int_or(255)?, or(end, "...".into()).to_text());
    if text.chars().count() as i128 <= length.saturating_add(leeway.int_or(5)?) {
        return Ok(value.clone());
    }
    let stop = Value::Int(length.saturating_sub(end.chars().count() as i128));
    let start = operators::substring(&text, &UNDEFINED, &stop)?;
    let words = start.rsplit_once(' ').filter(|_| !cuts_words.is_true());
    let mut short = text.part(words.map_or(start, |(words, _)| words));
    short.push(&end);
    Ok(short.into())
}

/// Python's `float`, unless that would fail.
fn number(value: &Value) -> Result<Option<f64>> {
    match value {
        Value::Undefined(_) => Err(value.is_not("a number")),
        Value::Str(text) => Ok(text.trim().replace('_', "").parse().ok()),
        _ => Ok(value.as_float()),
    }
}

fn int(value: &Value, args: Args) -> Result<Value> {
    let [default, base] = args.bind(["default", "base"])?;
    let base = base.int_or(10)?.clamp(2, 36) as u32;
    let exact = match value {
        Value::Str(text) => {
            let prefix = match base {
                2 => "0b",
                8 => "0o",
                16 => "0x",
                _ => "",
            };
            i128::from_str_radix(&text.trim().to_lowercase().replacen(prefix, "", 1), base).ok()
        }
        _ => value.as_int(),
    };
    let truncated = number(value)?.filter(|float| float.is_finite()).map(|float| float as i128);
    Ok(exact.or(truncated).map(Value::Int).unwrap_or(or(default, Value::Int(0))))
}

fn round(value: &Value, args: Args) -> Result<Value> {
    let [digits, method] = args.bind(["precision", "method"])?;
    let float = value.as_float().ok_or_else(|| value.is_not("a number"))?;
    let digits = digits.int_or(0)?.clamp(-300, 300) as i32;
    let scale = 10f64.powi(digits);
    let rounded = match (method.optional_str()?, usize::try_from(digits)) {
        (Some("ceil"), _) => return Ok(Value::Float((float * scale).ceil() / scale)),
        (Some("floor"), _) => return Ok(Value::Float((float * scale).floor() / scale)),
        // Scaling would round once more than Python does.
        (_, Ok(digits)) => format!("{float:.digits$}").parse().unwrap_or(float),
        (_, Err(_)) => (float / 10f64.powi(-digits)).round_ties_even() * 10f64.powi(-digits),
    };
    Ok(if value.as_int().is_some() { Value::Int(rounded as i128) } else { Value::Float(rounded) })
}

//! Python's `%` and `str.format`. minijinja formats the numbers.

use minijinja::formatting::{FormatStyle, format};

use super::{
    Author, Error, Result, Text, Value, lists, operators,
    value::{Args, Kind},
};

pub fn percent(pattern: &Text, values: &Value) -> Result<Value> {
    let mut positional = match values {
        Value::Seq(Kind::Tuple, items) => items.iter(),
        single => std::slice::from_ref(single).iter(),
    };
    let (mut out, mut rest) = (Text::default(), &**pattern);
    while let Some((before, field)) = rest.split_once('%') {
        out.push_part(pattern, before);
        let (name, field) = match field.strip_prefix('(').and_then(|field| field.split_once(')')) {
            Some((name, field)) => (Some(name), field),
            None => (None, field),
        };
        let end =
            field.find(|c: char| c.is_ascii_alphabetic() || c == '%').ok_or_else(bad_pattern)?;
        let (flags, conversion) = (&field[..end], &field[end..=end]);
        rest = &field[end + 1..];
        let value = match name {
            _ if conversion == "%" => {
                out.push_part(pattern, conversion);
                continue;
            }
            Some(name) => operators::item(values, &name.into())?,
            None => positional.next().ok_or_else(too_few)?.clone(),
        };
        let field = format!("%{flags}{conversion}");
        // A string is aligned to the right unless the flags say otherwise.
        let spec = flags.strip_prefix('-').map_or_else(|| format!(" >{flags}"), String::from);
        out.push(&match (conversion, &value) {
            ("s", _) => padded(&value.to_text(), &spec, pattern.author())?,
            ("r", _) => padded(&value.repr(), &spec, pattern.author())?,
            ("d" | "i", Value::Float(float)) => {
                number(FormatStyle::Printf, &field, &Value::Int(*float as i128))?
            }
            _ => number(FormatStyle::Printf, &field, &value)?,
        });
    }
    out.push_part(pattern, rest);
    Ok(out.into())
}

pub fn braces(pattern: &Text, args: Args) -> Result<Value> {
    let (mut out, mut rest, mut automatic) = (Text::default(), &**pattern, 0..);
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = (&rest[at..=at], &rest[at + 1..]);
        out.push_part(pattern, &rest[..at]);
        if let Some(after) = after.strip_prefix(brace) {
            out.push_part(pattern, brace);
            rest = after;
            continue;
        }
        let field;
        (field, rest) = after.split_once('}').filter(|_| brace == "{").ok_or_else(bad_pattern)?;
        let (field, spec) = field.split_once(':').unwrap_or((field, ""));
        let (field, conversion) = field.split_once('!').unwrap_or((field, ""));
        let (name, path) = field.split_at(field.find(['.', '[']).unwrap_or(field.len()));
        let value = match if name.is_empty() { automatic.next() } else { name.parse().ok() } {
            Some(index) => <[_]>::get::<usize>(&args.positional, index),
            None => args.named.get(&Value::from(name)),
        };
        let path = path.replace('[', ".").replace(']', "");
        let value = lists::follow(value.ok_or_else(too_few)?, path.split('.').skip(1))?;
        let value = match conversion {
            "" => value,
            "s" => Value::Str(value.to_text()),
            "r" => value.repr().into(),
            _ => return Err(bad_pattern()),
        };
        out.push(&match value.as_float().filter(|_| !spec.is_empty()) {
            Some(_) => number(FormatStyle::StrFormat, &format!("{{:{spec}}}"), &value)?,
            None => padded(&value.to_text(), spec, pattern.author())?,
        });
    }
    out.push_part(pattern, rest);
    Ok(out.into())
}

/// Formats a string by `[[fill]align][width][.precision][s]`, which `author` wrote.
fn padded(text: &Text, spec: &str, author: Author) -> Result<Text> {
    let spec = spec.strip_suffix('s').unwrap_or(spec);
    let (fill, align, sizes) = match spec.rfind(['<', '>', '^']) {
        Some(at) => (&spec[..at], &spec[at..=at], &spec[at + 1..]),
        None => ("", "<", spec),
    };
    let (width, precision) = sizes.split_once('.').unwrap_or((sizes, ""));
    let size = |digits: &str| match digits {
        "" => Ok(Value::None),
        _ => digits.parse().map(Value::Int).map_err(|_| bad_pattern()),
    };
    let shown = text.part(operators::substring(text, &Value::None, &size(precision)?)?);
    let fill = Text::new(if fill.is_empty() { " " } else { fill }, author);
    shown.padded(size(width)?.int_or(0)?, &fill, |padding| match align {
        "<" => 0,
        ">" => padding,
        _ => padding / 2,
    })
}

/// Only digits can be part of a control token, since a fill or `%c` can make any character.
fn number(style: FormatStyle, field: &str, value: &Value) -> Result<Text> {
    let value = match (value.as_int(), value.as_float()) {
        (Some(integer), _) => minijinja::Value::from(integer),
        (_, Some(float)) => float.into(),
        _ => return Err(value.is_not("a number")),
    };
    let text = format(style, field, &[value])?;
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit()) && !field.contains('c');
    Ok(Text::new(&text, if is_digits { Author::Template } else { Author::Client }))
}

fn bad_pattern() -> Error {
    Error::new("a format string is not valid")
}

fn too_few() -> Error {
    Error::new("a format string lacks an argument")
}

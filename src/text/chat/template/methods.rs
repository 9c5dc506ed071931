//! The methods of Python's strings, lists and dicts that Jinja's immutable sandbox allows.

use std::sync::Arc;

use super::{
    Author, Dict, Error, Result, Text, Value, format, functions, operators,
    text::{bounded, is_space},
    value::{Args, Kind},
};

type Method<T> = fn(&T, Args) -> Result<Value>;

/// Those of `loop` and of a cycler.
const OF_OBJECTS: [&str; 4] = ["cycle", "changed", "next", "reset"];
const MUTATING: [&str; 11] = [
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
];

/// Fails unless some kind of value has this method.
pub fn check(name: &str) -> Result<()> {
    let is_known = of_string(name).is_some() || of_list(name).is_some() || of_dict(name).is_some();
    if MUTATING.contains(&name) {
        Err(Error::unsupported(format!(
            "the method `{name}` changes a value, which transformers forbids"
        )))
    } else if is_known || OF_OBJECTS.contains(&name) {
        Ok(())
    } else {
        Err(Error::unsupported(format!("unknown method `{name}`")))
    }
}

pub fn bound(owner: &Value, name: &str) -> Option<Value> {
    fn bind<T: ?Sized + Send + Sync + 'static>(owner: &Arc<T>, method: Method<T>) -> Value {
        let owner = owner.clone();
        Value::function(move |_, args| method(&owner, args))
    }
    match owner {
        Value::Str(text) => of_string(name).map(|method| bind(text, method)),
        Value::Seq(_, items) => of_list(name).map(|method| bind(items, method)),
        Value::Dict(dict) => of_dict(name).map(|method| bind(dict, method)),
        _ => None,
    }
}

fn of_dict(name: &str) -> Option<Method<Dict>> {
    Some(match name {
        "keys" => |dict, _| Ok(Value::Seq(Kind::View("keys"), dict.keys().cloned().collect())),
        "values" => {
            |dict, _| Ok(Value::Seq(Kind::View("values"), dict.values().cloned().collect()))
        }
        "items" => |dict, _| Ok(Value::Seq(Kind::View("items"), entries(dict))),
        "copy" => |dict, _| Ok(dict.clone().into()),
        "get" => |dict, mut args| {
            args.positional.resize(args.positional.len().max(2), Value::None);
            let [key, default] = args.bind(["key", "default"])?;
            Ok(dict.get(&key).cloned().unwrap_or(default))
        },
        _ => return None,
    })
}

pub fn entries(dict: &Dict) -> Arc<[Value]> {
    dict.iter().map(|(key, value)| Value::tuple([key.clone(), value.clone()])).collect()
}

fn of_list(name: &str) -> Option<Method<[Value]>> {
    Some(match name {
        "copy" => |items, _| Ok(items.iter().cloned().collect()),
        "count" => |items, args| {
            let [sought] = args.bind(["value"])?;
            Ok(items.iter().filter(|item| **item == sought).count().into())
        },
        "index" => |items, args| {
            let [sought] = args.bind(["value"])?;
            let at = items.iter().position(|item| *item == sought);
            at.map(Value::from).ok_or_else(|| Error::of_input("a value is not in the list"))
        },
        _ => return None,
    })
}

pub fn of_string(name: &str) -> Option<Method<Text>> {
    Some(match name {
        "strip" => |text, args| strip(text, args, true, true),
        "lstrip" => |text, args| strip(text, args, true, false),
        "rstrip" => |text, args| strip(text, args, false, true),
        "removeprefix" => |text, args| {
            let [prefix] = args.bind(["prefix"])?;
            Ok(text.part(text.strip_prefix(&**prefix.text()?).unwrap_or(text)).into())
        },
        "removesuffix" => |text, args| {
            let [suffix] = args.bind(["suffix"])?;
            Ok(text.part(text.strip_suffix(&**suffix.text()?).unwrap_or(text)).into())
        },
        "split" => |text, args| split(text, args, false),
        "rsplit" => |text, args| split(text, args, true),
        "splitlines" => |text, args| {
            let [keeps_ends] = args.bind(["keepends"])?;
            let lines = bounded(lines(text, keeps_ends.is_true()))?;
            Ok(lines.into_iter().map(|line| text.part(line).into()).collect())
        },
        "partition" => |text, args| partition(text, args, false),
        "rpartition" => |text, args| partition(text, args, true),
        "replace" => replace,
        "join" => |separator, args| {
            let [items] = args.bind(["iterable"])?;
            Ok(join(separator, &items.items()?))
        },
        "format" => format::braces,
        "format_map" => |text, args| {
            let [fields] = args.bind(["mapping"])?;
            format::braces(text, Args { named: functions::pairs(&fields)?, ..Args::default() })
        },
        "startswith" => |text, args| has_affix(text, args, |part, affix| part.starts_with(affix)),
        "endswith" => |text, args| has_affix(text, args, |part, affix| part.ends_with(affix)),
        "find" => |text, args| Ok(position(text, args, false)?.map_or(Value::Int(-1), Value::from)),
        "rfind" => |text, args| Ok(position(text, args, true)?.map_or(Value::Int(-1), Value::from)),
        "index" => |text, args| position(text, args, false)?.map(Value::from).ok_or_else(not_found),
        "rindex" => |text, args| position(text, args, true)?.map(Value::from).ok_or_else(not_found),
        "count" => |text, args| {
            let (part, sought) = searched(text, args)?;
            Ok(part.matches(&**sought.text()?).count().into())
        },
        "upper" => |text, _| Ok(text.map(str::to_uppercase).into()),
        "lower" => |text, _| Ok(text.map(str::to_lowercase).into()),
        "casefold" => |text, _| {
            Ok(text
                .map(|run| run.to_uppercase().chars().flat_map(char::to_lowercase).collect())
                .into())
        },
        "swapcase" => |text, _| Ok(recase(text, |_, c| c.is_lowercase())),
        "capitalize" => |text, _| Ok(recase(text, |before, _| before.is_none())),
        "title" => |text, _| Ok(recase(text, |before, _| !before.is_some_and(is_cased))),
        "ljust" => |text, args| pad(text, args, |_, _| 0),
        "rjust" => |text, args| pad(text, args, |padding, _| padding),
        "center" => {
            |text, args| pad(text, args, |padding, width| padding / 2 + (padding & width & 1))
        }
        "zfill" => |text, args| {
            let [width] = args.bind(["width"])?;
            let zeros = width.int()?.saturating_sub(text.chars().count() as i128);
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            let mut filled = text.part(sign);
            filled.push(&Text::new("0", Author::Template).repeated(zeros)?).push_part(text, digits);
            Ok(filled.into())
        },
        "islower" => |text, _| Ok(is_lower(text).into()),
        "isupper" => |text, _| Ok(is_upper(text).into()),
        "isascii" => |text, _| Ok(text.is_ascii().into()),
        "isspace" => |text, _| consists_of(text, is_space),
        "isalpha" => |text, _| consists_of(text, char::is_alphabetic),
        "isalnum" => |text, _| consists_of(text, char::is_alphanumeric),
        "isdigit" | "isdecimal" | "isnumeric" => |text, _| consists_of(text, char::is_numeric),
        _ => return None,
    })
}

fn strip(text: &Text, args: Args, start: bool, end: bool) -> Result<Value> {
    let [chars] = args.bind(["chars"])?;
    Ok(text.strip(chars.optional_str()?, start, end).into())
}

fn split(text: &Text, args: Args, from_end: bool) -> Result<Value> {
    let [separator, most] = args.bind(["sep", "maxsplit"])?;
    let most = usize::try_from(most.int_or(-1)?).map_or(usize::MAX, |most| most.saturating_add(1));
    let mut parts = match separator.optional_str()? {
        Some("") => return Err(Error::new("a separator cannot be empty")),
        Some(separator) if from_end => bounded(text.rsplitn(most, separator))?,
        Some(separator) => bounded(text.splitn(most, separator))?,
        None => bounded(words(text, most, from_end))?,
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(|part| text.part(part).into()).collect())
}

/// At most `most` words, the last of which is all that is left.
fn words(mut rest: &str, most: usize, from_end: bool) -> impl Iterator<Item = &str> {
    (1..=most).map_while(move |count| {
        let trimmed = if from_end {
            rest.trim_end_matches(is_space)
        } else {
            rest.trim_start_matches(is_space)
        };
        let split = match from_end {
            _ if count == most => None,
            true => trimmed.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => trimmed.split_once(is_space),
        };
        let word;
        (word, rest) = split.unwrap_or((trimmed, ""));
        (!word.is_empty()).then_some(word)
    })
}

pub fn lines(mut rest: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    let ends_line =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let end = rest.find(ends_line).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") {
            end + 2
        } else {
            rest.ceil_char_boundary(end + 1)
        };
        let line = (next > 0).then(|| &rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
        line
    })
}

fn partition(text: &Text, args: Args, from_end: bool) -> Result<Value> {
    let [separator] = args.bind(["sep"])?;
    let sought = &**separator.text()?;
    let (start, end) = match if from_end { text.rfind(sought) } else { text.find(sought) } {
        Some(at) => (at, at + sought.len()),
        None if from_end => (0, 0),
        None => (text.len(), text.len()),
    };
    Ok(Value::tuple([&text[..start], &text[start..end], &text[end..]].map(|p| text.part(p).into())))
}

fn replace(text: &Text, args: Args) -> Result<Value> {
    let [old, new, most] = args.bind(["old", "new", "count"])?;
    let most = usize::try_from(most.int_or(-1)?).unwrap_or(usize::MAX);
    let (old, new, mut out, mut copied) = (old.to_text(), new.to_text(), Text::default(), 0);
    for (at, found) in text.match_indices(&**old).take(most) {
        out.push_part(text, &text[copied..at]).push(&new);
        copied = at + found.len();
    }
    out.push_part(text, &text[copied..]);
    Ok(out.into())
}

pub fn join(separator: &Text, items: &[Value]) -> Value {
    let mut out = Text::default();
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(separator);
        }
        out.push(&item.to_text());
    }
    out.into()
}

/// The part of `text` that a method's `start` and `end` select, and what is sought in it.
fn searched(text: &Text, args: Args) -> Result<(&str, Value)> {
    let [sought, start, end] = args.bind(["sub", "start", "end"])?;
    Ok((operators::substring(text, &start, &end)?, sought))
}

fn has_affix(text: &Text, args: Args, has: fn(&str, &str) -> bool) -> Result<Value> {
    let (part, affixes) = searched(text, args)?;
    let Value::Seq(_, affixes) = affixes else { return Ok(has(part, affixes.text()?).into()) };
    Ok(affixes.iter().any(|affix| has(part, &affix.to_text())).into())
}

fn position(text: &Text, args: Args, from_end: bool) -> Result<Option<usize>> {
    let (part, sought) = searched(text, args)?;
    let (sought, start) = (&**sought.text()?, part.as_ptr().addr() - text.as_ptr().addr());
    let at = if from_end { part.rfind(sought) } else { part.find(sought) };
    Ok(at.map(|at| text[..start + at].chars().count()))
}

fn not_found() -> Error {
    Error::of_input("a substring is not found")
}

/// Raises the characters that `is_raised` picks, given the one before, and lowers the others.
pub fn recase(text: &Text, is_raised: fn(Option<char>, char) -> bool) -> Value {
    let mut before = None;
    let mut recase = |c: char| match is_raised(before.replace(c), c) {
        true => c.to_uppercase().to_string(),
        false => c.to_lowercase().to_string(),
    };
    text.map(|run| run.chars().map(&mut recase).collect()).into()
}

/// `on_left` is given the padding and the width.
fn pad(text: &Text, args: Args, on_left: fn(i128, i128) -> i128) -> Result<Value> {
    let [width, fill] = args.bind(["width", "fillchar"])?;
    let (width, fill) = (width.int_or(80)?, fill.given().unwrap_or(&" ".into()).to_text());
    Ok(text.padded(width, &fill, |padding| on_left(padding, width))?.into())
}

fn consists_of(text: &str, class: fn(char) -> bool) -> Result<Value> {
    Ok((!text.is_empty() && text.chars().all(class)).into())
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

pub fn is_lower(text: &str) -> bool {
    text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)
}

pub fn is_upper(text: &str) -> bool {
    text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)
}

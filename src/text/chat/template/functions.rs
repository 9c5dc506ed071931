//! The functions that every template has.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};

use super::{
    Dict, Error, Result, Text, Value, operators,
    value::{Args, Object},
};

/// As in Jinja's sandbox.
const MAX_RANGE: usize = 100_000;

pub fn find(name: &str) -> Option<Value> {
    let function: fn(Args) -> Result<Value> = match name {
        "raise_exception" => {
            return Some(Value::function(|context, args| {
                let [message] = args.bind(["message"])?;
                Err(Error::new(&**message.to_text()).blaming_input(context.has_branched))
            }));
        }
        "strftime_now" => strftime_now,
        "range" => range,
        "dict" => |args| Ok(dict(args)?.into()),
        "namespace" => {
            |args| Ok(Value::Object(Arc::new(Object::Namespace(Mutex::new(dict(args)?)))))
        }
        "cycler" => cycler,
        "joiner" => joiner,
        _ => return None,
    };
    Some(Value::function(move |_, args| function(args)))
}

/// The local time, as Python's `datetime.now().strftime` writes it.
fn strftime_now(args: Args) -> Result<Value> {
    let [pattern] = args.bind(["format"])?;
    let pattern = pattern.text()?;
    let text = strftime(pattern, jiff::ZonedDateTime::now().datetime())?;
    Ok(Text::new(&text, pattern.author()).into())
}

pub fn strftime(pattern: &str, time: jiff::civil::DateTime) -> Result<String> {
    // Python's time has microseconds and no zone.
    let pythons = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let pattern = pattern.split("%%").map(pythons).collect::<Vec<_>>().join("%%");
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(time).to_string_with_config(&config, pattern).map_err(Error::new)
}

fn range(args: Args) -> Result<Value> {
    let (start, stop, step) = match args.bind(["start", "stop", "step"])? {
        [stop, Value::Undefined(_), _] => (0, stop.int()?, 1),
        [start, stop, step] => (start.int()?, stop.int()?, step.int_or(1)?),
    };
    let numbers: Vec<_> = operators::steps(start, stop, step)?.take(MAX_RANGE + 1).collect();
    if numbers.len() > MAX_RANGE {
        return Err(Error::new(format!("a range is longer than {MAX_RANGE}")));
    }
    Ok(numbers.into_iter().map(Value::Int).collect())
}

fn dict(mut args: Args) -> Result<Dict> {
    let named = std::mem::take(&mut args.named);
    let [first] = args.bind(["pairs"])?;
    Ok(pairs(&first)?.into_iter().chain(named).collect())
}

/// Python's `dict(value)`.
pub fn pairs(value: &Value) -> Result<Dict> {
    if let Value::Dict(dict) = value {
        return Ok(Dict::clone(dict));
    }
    let pair = |pair: &Value| match &*pair.items()? {
        [key, value] => Ok((key.clone(), value.clone())),
        _ => Err(pair.is_not("a pair")),
    };
    value.items()?.iter().map(pair).collect()
}

fn cycler(args: Args) -> Result<Value> {
    let (items, count) = (Arc::<[Value]>::from(args.positional), Arc::new(AtomicUsize::new(0)));
    if items.is_empty() {
        return Err(Error::new("nothing to cycle through"));
    }
    let get = move |name: &str| {
        let (items, count) = (items.clone(), count.clone());
        Some(match name {
            "current" => items[count.load(Relaxed) % items.len()].clone(),
            "next" => Value::function(move |_, _| {
                Ok(items[count.fetch_add(1, Relaxed) % items.len()].clone())
            }),
            "reset" => Value::function(move |_, _| {
                count.store(0, Relaxed);
                Ok(Value::None)
            }),
            _ => return None,
        })
    };
    Ok(Value::Object(Arc::new(Object::Computed(Box::new(get), None))))
}

fn joiner(args: Args) -> Result<Value> {
    let [separator] = args.bind(["sep"])?;
    let separator = separator.given().cloned().unwrap_or_else(|| ", ".into());
    let is_used = AtomicBool::new(false);
    Ok(Value::function(move |_, _| {
        Ok(if is_used.swap(true, Relaxed) { separator.clone() } else { "".into() })
    }))
}

//! Python's operators, and Jinja's look-up of attributes and items.

use std::{cmp::Ordering, sync::Arc};

use minijinja::machinery::ast::CompareOpKind;

use super::{
    Error, Result, Text, Value, format, methods,
    scope::Context,
    text::{bounded, repetitions},
    value::{Args, Kind, Missing, Object, lock},
};

pub type Binary = fn(&Value, &Value) -> Result<Value>;

/// `owner.name`, in which a method comes before an item of the same name.
pub fn attribute(owner: &Value, name: &Value) -> Result<Value> {
    found(owner, name, own_attribute(owner, name).or_else(|| own_item(owner, name)))
}

/// `owner[key]`, in which the item comes first.
pub fn item(owner: &Value, key: &Value) -> Result<Value> {
    found(owner, key, own_item(owner, key).or_else(|| own_attribute(owner, key)))
}

pub fn found(owner: &Value, key: &Value, value: Option<Value>) -> Result<Value> {
    if owner.is_undefined() {
        return Err(owner.is_not("a container"));
    }
    Ok(value.unwrap_or_else(|| Value::Undefined(Missing::Item(Arc::new(key.clone())))))
}

pub fn own_attribute(owner: &Value, name: &Value) -> Option<Value> {
    let Value::Str(spelling) = name else { return None };
    match owner {
        Value::Object(object) => match &**object {
            Object::Namespace(fields) => lock(fields).get(name).cloned(),
            Object::Computed(get, _) => get(spelling),
        },
        Value::Seq(Kind::Group, pair) => ["grouper", "list"]
            .iter()
            .position(|part| *part == &***spelling)
            .map(|at| pair[at].clone()),
        _ => methods::bound(owner, spelling),
    }
}

fn own_item(owner: &Value, key: &Value) -> Option<Value> {
    if let Value::Dict(dict) = owner {
        return dict.get(key).cloned();
    }
    fn nth<T>(mut items: impl DoubleEndedIterator<Item = T>, index: i128) -> Option<T> {
        match usize::try_from(index) {
            Ok(index) => items.nth(index),
            Err(_) => items.nth_back(usize::try_from(!index).ok()?),
        }
    }
    match owner {
        Value::Str(text) => nth(text.letters(), key.as_int()?).map(|c| text.part(c).into()),
        Value::Seq(_, items) => nth(items.iter(), key.as_int()?).cloned(),
        _ => None,
    }
}

pub fn slice(whole: &Value, start: &Value, stop: &Value, step: &Value) -> Result<Value> {
    let step = step.int_or(1)?;
    match whole {
        Value::Str(text) if step == 1 => Ok(text.part(substring(text, start, stop)?).into()),
        Value::Str(text) => {
            let (letters, mut part) = (bounded(text.letters())?, Text::default());
            for at in indices(letters.len(), start, stop, step)? {
                part.push_part(text, letters[at]);
            }
            Ok(part.into())
        }
        Value::Seq(kind, items) => {
            let chosen = indices(items.len(), start, stop, step)?.map(|at| items[at].clone());
            Ok(Value::Seq(*kind, chosen.collect()))
        }
        _ => Err(whole.is_not("a string or a list")),
    }
}

/// `string[start:stop]`, in characters.
pub fn substring<'a>(string: &'a str, start: &Value, stop: &Value) -> Result<&'a str> {
    let offset = |index: i128| {
        let mut offsets = string.char_indices().map(|(at, _)| at);
        match usize::try_from(index) {
            _ if index >= string.len() as i128 => string.len(),
            Ok(index) => offsets.nth(index).unwrap_or(string.len()),
            Err(_) => usize::try_from(!index).ok().and_then(|n| offsets.nth_back(n)).unwrap_or(0),
        }
    };
    let (start, stop) = (offset(start.int_or(0)?), offset(stop.int_or(i128::MAX)?));
    Ok(&string[start..stop.max(start)])
}

fn indices(
    length: usize,
    start: &Value,
    stop: &Value,
    step: i128,
) -> Result<impl Iterator<Item = usize> + use<>> {
    let length = length as i128;
    let (first, end) = if step > 0 { (0, length) } else { (length - 1, -1) };
    let place = |index: &Value, default| -> Result<i128> {
        let Some(index) = index.given().map(Value::int).transpose()? else { return Ok(default) };
        Ok(if index < 0 { index + length } else { index }.clamp(first.min(end), first.max(end)))
    };
    Ok(steps(place(start, first)?, place(stop, end)?, step)?.map(|at| at as usize))
}

/// Python's `range`.
pub fn steps(start: i128, stop: i128, step: i128) -> Result<impl Iterator<Item = i128>> {
    if step == 0 {
        return Err(Error::new("a step cannot be zero"));
    }
    let all = std::iter::successors(Some(start), move |at| at.checked_add(step));
    Ok(all.take_while(move |&at| if step > 0 { at < stop } else { at > stop }))
}

pub fn call(context: &mut Context, callee: &Value, args: Args) -> Result<Value> {
    match callee {
        Value::Function(function) => function(context, args),
        Value::Object(object) if let Object::Computed(_, Some(function)) = &**object => {
            function(context, args)
        }
        _ => Err(callee.is_not("callable")),
    }
}

pub fn comparison(kind: CompareOpKind) -> Binary {
    match kind {
        CompareOpKind::Eq => |a, b| Ok((a == b).into()),
        CompareOpKind::Ne => |a, b| Ok((a != b).into()),
        CompareOpKind::Lt => |a, b| Ok(a.order(b)?.is_some_and(Ordering::is_lt).into()),
        CompareOpKind::Lte => |a, b| Ok(a.order(b)?.is_some_and(Ordering::is_le).into()),
        CompareOpKind::Gt => |a, b| Ok(a.order(b)?.is_some_and(Ordering::is_gt).into()),
        CompareOpKind::Gte => |a, b| Ok(a.order(b)?.is_some_and(Ordering::is_ge).into()),
        CompareOpKind::In => |a, b| Ok(contains(b, a)?.into()),
        CompareOpKind::NotIn => |a, b| Ok((!contains(b, a)?).into()),
    }
}

fn contains(container: &Value, sought: &Value) -> Result<bool> {
    Ok(match container {
        Value::Str(text) => text.contains(&**sought.text()?),
        Value::Dict(dict) => dict.contains_key(sought),
        _ => container.items()?.contains(sought),
    })
}

pub fn concatenate(a: &Value, b: &Value) -> Result<Value> {
    let mut both = Text::default();
    both.push(&a.to_text()).push(&b.to_text());
    Ok(both.into())
}

pub fn add(a: &Value, b: &Value) -> Result<Value> {
    match (a, b) {
        (Value::Str(a), Value::Str(b)) if a.is_markup || b.is_markup => {
            let mut both = a.escaped();
            both.push(&b.escaped());
            Ok(both.into())
        }
        (Value::Str(_), Value::Str(_)) => concatenate(a, b),
        (Value::Seq(kind, a), Value::Seq(_, b)) => {
            Ok(Value::Seq(*kind, a.iter().chain(b.iter()).cloned().collect()))
        }
        _ => arithmetic("add", a, b, i128::checked_add, |a, b| a + b),
    }
}

pub fn subtract(a: &Value, b: &Value) -> Result<Value> {
    arithmetic("subtract", a, b, i128::checked_sub, |a, b| a - b)
}

pub fn negate(a: &Value) -> Result<Value> {
    arithmetic("multiply", a, &Value::Int(-1), i128::checked_mul, |a, b| a * b)
}

pub fn multiply(a: &Value, b: &Value) -> Result<Value> {
    match (a, b) {
        (Value::Str(text), count) | (count, Value::Str(text)) => {
            Ok(text.repeated(count.int()?)?.into())
        }
        (Value::Seq(kind, items), count) | (count, Value::Seq(kind, items)) => {
            let copies = std::iter::repeat_n(items.iter(), repetitions(items.len(), count.int()?)?);
            Ok(Value::Seq(*kind, copies.flatten().cloned().collect()))
        }
        _ => arithmetic("multiply", a, b, i128::checked_mul, |a, b| a * b),
    }
}

pub fn divide(a: &Value, b: &Value) -> Result<Value> {
    let (x, y) = a.as_float().zip(divisor(b)?.as_float()).ok_or_else(|| a.mismatch("divide", b))?;
    Ok(Value::Float(x / y))
}

pub fn floor_divide(a: &Value, b: &Value) -> Result<Value> {
    let floor = |a: i128, b| a.checked_sub(modulo(a, b)?)?.checked_div(b);
    arithmetic("divide", a, divisor(b)?, floor, |a, b| ((a - float_modulo(a, b)) / b).round())
}

pub fn remainder(a: &Value, b: &Value) -> Result<Value> {
    match a {
        Value::Str(pattern) => format::percent(pattern, b),
        _ => arithmetic("divide", a, divisor(b)?, modulo, float_modulo),
    }
}

pub fn power(a: &Value, b: &Value) -> Result<Value> {
    let b = if let Value::Int(negative @ ..0) = *b { &Value::Float(negative as f64) } else { b };
    arithmetic("raise", a, b, |a, b| a.checked_pow(b.try_into().ok()?), f64::powf)
}

/// The remainder takes the sign of the divisor.
fn modulo(a: i128, b: i128) -> Option<i128> {
    a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
}

fn float_modulo(a: f64, b: f64) -> f64 {
    let rest = a % b;
    (if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }).copysign(b)
}

fn divisor(value: &Value) -> Result<&Value> {
    if value.as_float() == Some(0.0) { Err(Error::new("division by zero")) } else { Ok(value) }
}

fn arithmetic(
    verb: &str,
    a: &Value,
    b: &Value,
    of_integers: fn(i128, i128) -> Option<i128>,
    of_floats: fn(f64, f64) -> f64,
) -> Result<Value> {
    if let Some((a, b)) = a.as_int().zip(b.as_int()) {
        return of_integers(a, b).map(Value::Int).ok_or_else(|| Error::new("an integer overflows"));
    }
    let (x, y) = a.as_float().zip(b.as_float()).ok_or_else(|| a.mismatch(verb, b))?;
    Ok(Value::Float(of_floats(x, y)))
}

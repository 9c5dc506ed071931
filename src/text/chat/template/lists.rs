//! Jinja's filters for lists and dicts.

use std::{cmp::Ordering, sync::Arc};

use super::{
    Dict, Result, Value,
    filters::{self, Filter, or},
    methods, operators, predicates,
    text::repetitions,
    value::{Args, Kind, UNDEFINED},
};

pub fn find(name: &str) -> Option<Filter> {
    Some(match name {
        "length" | "count" => |value, _| match value {
            Value::Str(text) => Ok(text.chars().count().into()),
            Value::Dict(dict) => Ok(dict.len().into()),
            _ => Ok(value.items()?.len().into()),
        },
        "list" => |value, _| Ok(Value::Seq(Kind::List, value.items()?)),
        "first" => |value, _| end(value, 0),
        "last" => |value, _| end(value, -1),
        "reverse" => |value, _| match value {
            Value::Str(_) => operators::slice(value, &UNDEFINED, &UNDEFINED, &Value::Int(-1)),
            _ => Ok(generator(value.items()?.iter().rev().cloned().collect())),
        },
        "items" => |value, _| Ok(Value::Seq(Kind::Generator, entries(value)?)),
        "join" => |value, args| {
            let [separator, path] = args.bind(["d", "attribute"])?;
            Ok(methods::join(&separator.to_text(), &each(value, |item| field(item, &path))?))
        },
        "sum" => |value, args| {
            let [path, start] = args.bind(["attribute", "start"])?;
            let add = |sum, item: &Value| operators::add(&sum, &field(item, &path)?);
            value.items()?.iter().try_fold(or(start, Value::Int(0)), add)
        },
        "map" => map,
        "select" => |value, args| select(value, args, false, true),
        "reject" => |value, args| select(value, args, false, false),
        "selectattr" => |value, args| select(value, args, true, true),
        "rejectattr" => |value, args| select(value, args, true, false),
        "unique" => |value, args| {
            let [by_case, path] = args.bind(["case_sensitive", "attribute"])?;
            let mut seen = Dict::new();
            kept(value, |item| Ok(seen.insert(key(item, &path, &by_case)?, Value::None).is_none()))
        },
        "sort" => |value, args| {
            let [reverse, by_case, path] = args.bind(["reverse", "case_sensitive", "attribute"])?;
            let paths = match &path {
                Value::Str(paths) => paths.split(',').map(Value::from).collect(),
                _ => vec![path],
            };
            let keys = |item: &Value| paths.iter().map(|path| key(item, path, &by_case)).collect();
            Ok(sorted(&value.items()?, reverse.is_true(), keys)?.into_iter().collect())
        },
        "dictsort" => |value, args| {
            let [by_case, by, reverse] = args.bind(["case_sensitive", "by", "reverse"])?;
            let column = Value::Int((by.optional_str()? == Some("value")).into());
            let key = |entry: &Value| key(entry, &column, &by_case);
            Ok(sorted(&entries(value)?, reverse.is_true(), key)?.into_iter().collect())
        },
        "min" => |value, args| extreme(value, args, false),
        "max" => |value, args| extreme(value, args, true),
        "groupby" => group_by,
        "batch" => batch,
        "slice" => columns,
        _ => return None,
    })
}

fn end(value: &Value, index: i128) -> Result<Value> {
    match value {
        Value::Str(_) => operators::item(value, &Value::Int(index)),
        _ => operators::item(&Value::Seq(Kind::List, value.items()?), &Value::Int(index)),
    }
}

fn generator(items: Vec<Value>) -> Value {
    Value::Seq(Kind::Generator, items.into())
}

fn entries(value: &Value) -> Result<Arc<[Value]>> {
    match value {
        Value::Dict(dict) => Ok(methods::entries(dict)),
        Value::Undefined(_) => Ok(Arc::default()),
        _ => Err(value.is_not("a dict")),
    }
}

fn each(value: &Value, apply: impl FnMut(&Value) -> Result<Value>) -> Result<Vec<Value>> {
    value.items()?.iter().map(apply).collect()
}

fn kept(value: &Value, mut keeps: impl FnMut(&Value) -> Result<bool>) -> Result<Value> {
    let mut kept = Vec::new();
    for item in value.items()?.iter() {
        kept.extend(keeps(item)?.then(|| item.clone()));
    }
    Ok(generator(kept))
}

/// Looks up each part of a path in turn. A number is an index.
pub fn follow<'a>(value: &Value, mut path: impl Iterator<Item = &'a str>) -> Result<Value> {
    path.try_fold(value.clone(), |owner, part| {
        operators::item(&owner, &part.parse().map_or_else(|_| part.into(), Value::Int))
    })
}

/// What a filter's `attribute` argument, such as `function.name`, picks from `item`.
fn field(item: &Value, path: &Value) -> Result<Value> {
    match path.given() {
        None => Ok(item.clone()),
        Some(Value::Str(path)) => follow(item, path.split('.')),
        Some(index) => operators::item(item, index),
    }
}

/// What `item` is compared by.
fn key(item: &Value, path: &Value, by_case: &Value) -> Result<Value> {
    Ok(match field(item, path)? {
        Value::Str(text) if !by_case.is_true() => text.map(str::to_lowercase).into(),
        other => other,
    })
}

fn first_argument(args: &mut Args) -> Value {
    if args.positional.is_empty() { UNDEFINED } else { args.positional.remove(0) }
}

fn map(value: &Value, mut args: Args) -> Result<Value> {
    if let Some(name) = first_argument(&mut args).optional_str()? {
        let filter = filters::find(name)?;
        return each(value, |item| filter(item, args.clone())).map(generator);
    }
    let [path, default] = args.bind(["attribute", "default"])?;
    let pick = |item: &Value| match default.given() {
        Some(default) => Ok(or(field(item, &path).unwrap_or(UNDEFINED), default.clone())),
        None => field(item, &path),
    };
    each(value, pick).map(generator)
}

fn select(value: &Value, mut args: Args, by_field: bool, wanted: bool) -> Result<Value> {
    let path = if by_field { first_argument(&mut args) } else { UNDEFINED };
    let test = first_argument(&mut args).optional_str()?.map(predicates::find).transpose()?;
    kept(value, |item| {
        let tested = field(item, &path)?;
        Ok(test.map_or(Ok(tested.is_true()), |test| test(&tested, args.clone()))? == wanted)
    })
}

/// A stable sort, as Python's is in either direction.
pub fn sorted(
    items: &[Value],
    reverse: bool,
    key: impl Fn(&Value) -> Result<Value>,
) -> Result<Vec<Value>> {
    // `sort_by` may panic if a comparison fails, so the keys are merged here.
    fn merged(mut left: Vec<(Value, Value)>, after: Ordering) -> Result<Vec<(Value, Value)>> {
        if left.len() < 2 {
            return Ok(left);
        }
        let right = merged(left.split_off(left.len() / 2), after)?;
        let (mut all, mut left) = (Vec::new(), merged(left, after)?.into_iter().peekable());
        for item in right {
            while let Some((key, _)) = left.peek()
                && key.order(&item.0)? != Some(after)
            {
                all.extend(left.next());
            }
            all.push(item);
        }
        Ok(all.into_iter().chain(left).collect())
    }
    let keyed = items.iter().map(|item| Ok((key(item)?, item.clone()))).collect::<Result<_>>()?;
    let after = if reverse { Ordering::Less } else { Ordering::Greater };
    Ok(merged(keyed, after)?.into_iter().map(|(_, item)| item).collect())
}

fn extreme(value: &Value, args: Args, is_greatest: bool) -> Result<Value> {
    let [by_case, path] = args.bind(["case_sensitive", "attribute"])?;
    let items = sorted(&value.items()?, is_greatest, |item| key(item, &path, &by_case))?;
    Ok(items.into_iter().next().unwrap_or(UNDEFINED))
}

fn group_by(value: &Value, args: Args) -> Result<Value> {
    let [path, default, by_case] = args.bind(["attribute", "default", "case_sensitive"])?;
    let label = |item: &Value| field(item, &path).map(|label| or(label, default.clone()));
    let key = |item: &Value| key(&label(item)?, &UNDEFINED, &by_case);
    let items = sorted(&value.items()?, false, key)?;
    let group = |group: &[Value]| {
        Ok(Value::Seq(Kind::Group, Arc::new([label(&group[0])?, group.iter().cloned().collect()])))
    };
    items.chunk_by(|a, b| key(a).ok() == key(b).ok()).map(group).collect()
}

/// The count and the filler of `batch` and of `slice`.
fn layout(args: Args, count: &str) -> Result<(usize, Value)> {
    let [count, filler] = args.bind([count, "fill_with"])?;
    match repetitions(1, count.int()?)? {
        0 => Err(count.is_not("a count above zero")),
        count => Ok((count, filler)),
    }
}

fn filled(items: &[Value], length: usize, filler: &Value) -> Value {
    items.iter().chain(filler.given().into_iter().cycle()).take(length).cloned().collect()
}

fn batch(value: &Value, args: Args) -> Result<Value> {
    let (length, filler) = layout(args, "linecount")?;
    Ok(generator(value.items()?.chunks(length).map(|row| filled(row, length, &filler)).collect()))
}

fn columns(value: &Value, args: Args) -> Result<Value> {
    let ((count, filler), items) = (layout(args, "slices")?, value.items()?);
    let (length, longer) = (items.len() / count, items.len() % count);
    let start = |column: usize| column * length + column.min(longer);
    let column = |at| filled(&items[start(at)..start(at + 1)], length + 1, &filler);
    Ok(generator((0..count).map(column).collect()))
}

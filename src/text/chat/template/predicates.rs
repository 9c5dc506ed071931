//! Jinja's tests, which follow `is`.

use std::sync::Arc;

use minijinja::machinery::ast::CompareOpKind;

use super::{
    Error, Result, Value, filters, methods, operators,
    value::{Args, Kind},
};

type Predicate = fn(&Value, Args) -> Result<bool>;

pub fn find(name: &str) -> Result<Predicate> {
    Ok(match name {
        "defined" => |value, _| Ok(!value.is_undefined()),
        "undefined" => |value, _| Ok(value.is_undefined()),
        "none" => |value, _| Ok(matches!(value, Value::None)),
        "true" => |value, _| Ok(matches!(value, Value::Bool(true))),
        "false" => |value, _| Ok(matches!(value, Value::Bool(false))),
        "boolean" => |value, _| Ok(matches!(value, Value::Bool(_))),
        "integer" => |value, _| Ok(matches!(value, Value::Int(_))),
        "float" => |value, _| Ok(matches!(value, Value::Float(_))),
        "number" => |value, _| Ok(value.as_float().is_some()),
        "string" => |value, _| Ok(matches!(value, Value::Str(_))),
        "escaped" => |value, _| Ok(matches!(value, Value::Str(text) if text.is_markup)),
        "mapping" => |value, _| Ok(matches!(value, Value::Dict(_))),
        "callable" => |value, _| Ok(matches!(value, Value::Function(_) | Value::Undefined(_))),
        "iterable" => |value, _| Ok(is_sequence(value) || matches!(value, Value::Seq(..))),
        "sequence" => |value, _| Ok(is_sequence(value)),
        "lower" => |value, _| Ok(methods::is_lower(&value.to_text())),
        "upper" => |value, _| Ok(methods::is_upper(&value.to_text())),
        "filter" => |value, _| Ok(filters::find(&value.to_text()).is_ok()),
        "test" => |value, _| Ok(find(&value.to_text()).is_ok()),
        "even" => |value, _| Ok(operators::remainder(value, &Value::Int(2))? == Value::Int(0)),
        "odd" => |value, _| Ok(operators::remainder(value, &Value::Int(2))? == Value::Int(1)),
        "divisibleby" => {
            |value, args| Ok(operators::remainder(value, &other(args)?)? == Value::Int(0))
        }
        "sameas" => |value, args| Ok(is_same(value, &other(args)?)),
        "eq" | "equalto" | "==" => |value, args| compare(CompareOpKind::Eq, value, args),
        "ne" | "!=" => |value, args| compare(CompareOpKind::Ne, value, args),
        "lt" | "lessthan" | "<" => |value, args| compare(CompareOpKind::Lt, value, args),
        "le" | "<=" => |value, args| compare(CompareOpKind::Lte, value, args),
        "gt" | "greaterthan" | ">" => |value, args| compare(CompareOpKind::Gt, value, args),
        "ge" | ">=" => |value, args| compare(CompareOpKind::Gte, value, args),
        "in" => |value, args| compare(CompareOpKind::In, value, args),
        _ => return Err(Error::unsupported(format!("unknown test `{name}`"))),
    })
}

fn other(args: Args) -> Result<Value> {
    args.bind(["other"]).map(|[other]| other)
}

fn compare(kind: CompareOpKind, value: &Value, args: Args) -> Result<bool> {
    Ok(operators::comparison(kind)(value, &other(args)?)?.is_true())
}

/// Whatever has a length and items.
fn is_sequence(value: &Value) -> bool {
    use Value::{Dict, Seq, Str, Undefined};
    matches!(value, Str(_) | Seq(Kind::List | Kind::Tuple, _) | Dict(_) | Undefined(_))
}

fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Seq(_, a), Value::Seq(_, b)) => Arc::ptr_eq(a, b),
        (Value::Dict(a), Value::Dict(b)) => Arc::ptr_eq(a, b),
        _ => std::mem::discriminant(a) == std::mem::discriminant(b) && a == b,
    }
}

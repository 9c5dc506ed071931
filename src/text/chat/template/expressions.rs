//! Compiles expressions, and resolves the filters, tests, functions and methods that they name.

use std::sync::Arc;

use minijinja::machinery::ast::{self, BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::{
    Dict, Error, Result, Value, filters, functions, methods, operators, predicates,
    scope::Context,
    statements::Assignment,
    value::{Args, Kind, UNDEFINED},
};

pub type Expression = Box<dyn Fn(&mut Context) -> Result<Value> + Send + Sync>;
type Arguments = Box<dyn Fn(&mut Context) -> Result<Args> + Send + Sync>;

pub fn expression(source: &Expr) -> Expression {
    let (line, inner) = (source.span().start_line, uncharged(source).unwrap_or_else(failing));
    Box::new(move |context| {
        let value = context.deeper(&inner).and_then(|value| context.charge(value));
        value.map_err(|error| error.at(line))
    })
}

/// As in Jinja, what is unknown is an error only once it is reached.
pub fn failing(error: Error) -> Expression {
    Box::new(move |_| Err(error.clone()))
}

/// The value for `{% set ns.text = ns.text + more %}`, by which some templates build the whole prompt.
/// Once the operands are known, `release` frees the old value, so that it can grow without a copy.
pub fn accumulation(mut source: &Expr, release: Assignment) -> Expression {
    let (line, mut terms) = (source.span().start_line, Vec::new());
    while let Expr::BinOp(sum) = source {
        let apply: operators::Binary = match sum.op {
            BinOpKind::Add => operators::add,
            BinOpKind::Concat => operators::concatenate,
            _ => break,
        };
        terms.insert(0, (apply, expression(&sum.right)));
        source = &sum.left;
    }
    let first = uncharged(source).unwrap_or_else(failing);
    let accumulate = move |context: &mut Context| {
        let mut total = first(context)?;
        let values = terms.iter().map(|(_, term)| term(context)).collect::<Result<Vec<_>>>()?;
        release(context, UNDEFINED)?;
        for ((apply, _), value) in terms.iter().zip(values) {
            if let (Value::Str(text), Value::Str(more)) = (&mut total, &value)
                && !(text.is_markup || more.is_markup)
                && let Some(text) = Arc::get_mut(text)
            {
                text.push(more).check_size()?;
            } else {
                total = context.charge(apply(&total, &value)?)?;
            }
        }
        Ok(total)
    };
    Box::new(move |context| accumulate(context).map_err(|error: Error| error.at(line)))
}

fn uncharged(source: &Expr) -> Result<Expression> {
    Ok(match source {
        Expr::Const(literal) => constant(literal_value(&literal.value)?),
        Expr::Var(variable) => {
            let (name, global) = (Arc::new(variable.id.into()), functions::find(variable.id));
            Box::new(move |context| match (context.get(&name), &global) {
                (Value::Undefined(_), Some(global)) => Ok(global.clone()),
                (value, _) => Ok(value),
            })
        }
        Expr::List(list) => sequence(Kind::List, &list.items),
        Expr::Tuple(tuple) => sequence(Kind::Tuple, &tuple.items),
        Expr::Map(map) => {
            let (keys, values) = (expressions(&map.keys), expressions(&map.values));
            Box::new(move |context| {
                let pairs = keys.iter().zip(&values).map(|(k, v)| Ok((k(context)?, v(context)?)));
                Ok(pairs.collect::<Result<Dict>>()?.into())
            })
        }
        Expr::GetAttr(field) => {
            let (owner, name) = (expression(&field.expr), Value::from(field.name));
            Box::new(move |context| operators::attribute(&owner(context)?, &name))
        }
        Expr::GetItem(item) => binary(&item.expr, operators::item, &item.subscript_expr),
        Expr::Slice(slice) => {
            let whole = expression(&slice.expr);
            let (start, stop) = (optional(&slice.start), optional(&slice.stop));
            let step = optional(&slice.step);
            Box::new(move |c| operators::slice(&whole(c)?, &start(c)?, &stop(c)?, &step(c)?))
        }
        Expr::UnaryOp(unary) => {
            let operand = expression(&unary.expr);
            match unary.op {
                UnaryOpKind::Not => Box::new(move |c| Ok((!operand(c)?.is_true()).into())),
                UnaryOpKind::Neg => Box::new(move |c| operators::negate(&operand(c)?)),
            }
        }
        Expr::BinOp(source) => operation(source),
        Expr::Compare(chain) => comparisons(chain),
        Expr::IfExpr(choice) => {
            let condition = expression(&choice.test_expr);
            let yes = expression(&choice.true_expr);
            let no = optional(&choice.false_expr);
            Box::new(move |context| {
                let value = condition(context)?;
                if context.holds(&value) { yes(context) } else { no(context) }
            })
        }
        Expr::Filter(source) => filter(source, optional(&source.expr))?,
        Expr::Test(test) => {
            let (predicate, input) = (predicates::find(test.name)?, expression(&test.expr));
            let args = arguments(&test.args);
            Box::new(move |context| Ok(predicate(&input(context)?, args(context)?)?.into()))
        }
        Expr::Call(source) => {
            let (callee, args) = call(source);
            Box::new(move |context| {
                let (callee, args) = (callee(context)?, args(context)?);
                operators::call(context, &callee, args)
            })
        }
    })
}

fn expressions(sources: &[Expr]) -> Vec<Expression> {
    sources.iter().map(expression).collect()
}

fn optional(source: &Option<Expr>) -> Expression {
    source.as_ref().map_or_else(|| constant(UNDEFINED), expression)
}

fn sequence(kind: Kind, items: &[Expr]) -> Expression {
    let items = expressions(items);
    Box::new(move |context| {
        Ok(Value::Seq(kind, items.iter().map(|item| item(context)).collect::<Result<_>>()?))
    })
}

fn binary(left: &Expr, apply: operators::Binary, right: &Expr) -> Expression {
    let (left, right) = (expression(left), expression(right));
    Box::new(move |context| apply(&left(context)?, &right(context)?))
}

fn operation(source: &ast::BinOp) -> Expression {
    let apply = match source.op {
        BinOpKind::ScAnd | BinOpKind::ScOr => {
            let decisive = matches!(source.op, BinOpKind::ScOr);
            let (left, right) = (expression(&source.left), expression(&source.right));
            return Box::new(move |context| {
                let left = left(context)?;
                if context.holds(&left) == decisive { Ok(left) } else { right(context) }
            });
        }
        BinOpKind::Add => operators::add,
        BinOpKind::Sub => operators::subtract,
        BinOpKind::Mul => operators::multiply,
        BinOpKind::Div => operators::divide,
        BinOpKind::FloorDiv => operators::floor_divide,
        BinOpKind::Rem => operators::remainder,
        BinOpKind::Pow => operators::power,
        BinOpKind::Concat => operators::concatenate,
        BinOpKind::Eq => operators::comparison(CompareOpKind::Eq),
        BinOpKind::Ne => operators::comparison(CompareOpKind::Ne),
        BinOpKind::Lt => operators::comparison(CompareOpKind::Lt),
        BinOpKind::Lte => operators::comparison(CompareOpKind::Lte),
        BinOpKind::Gt => operators::comparison(CompareOpKind::Gt),
        BinOpKind::Gte => operators::comparison(CompareOpKind::Gte),
        BinOpKind::In => operators::comparison(CompareOpKind::In),
    };
    binary(&source.left, apply, &source.right)
}

/// `a < b < c`.
fn comparisons(chain: &ast::Compare) -> Expression {
    let (first, mut links) = (expression(&chain.expr), Vec::new());
    for link in &chain.ops {
        links.push((operators::comparison(link.op), expression(&link.expr)));
    }
    Box::new(move |context| {
        let mut left = first(context)?;
        for (compare, right) in &links {
            let right = right(context)?;
            if !compare(&left, &right)?.is_true() {
                return Ok(false.into());
            }
            left = right;
        }
        Ok(true.into())
    })
}

pub fn filter(source: &ast::Filter, input: Expression) -> Result<Expression> {
    let (filter, args) = (filters::find(source.name)?, arguments(&source.args));
    let reads_items = !matches!(source.name, "length" | "count" | "first" | "last" | "default");
    Ok(Box::new(move |context| {
        let input = input(context)?;
        if let (Value::Seq(_, items), true) = (&input, reads_items) {
            context.spend(items.len())?;
        }
        filter(&input, args(context)?)
    }))
}

pub fn call(source: &ast::Call) -> (Expression, Arguments) {
    let unknown = match &source.expr {
        Expr::Var(name) => Some(Error::unsupported(format!("unknown function `{}`", name.id))),
        Expr::GetAttr(field) => methods::check(field.name).err(),
        _ => None,
    };
    let callee = expression(&source.expr);
    let callee: Expression = Box::new(move |context| match (callee(context)?, &unknown) {
        (Value::Undefined(_), Some(unknown)) => Err(unknown.clone()),
        (callee, _) => Ok(callee),
    });
    (callee, arguments(&source.args))
}

fn arguments(sources: &[CallArg]) -> Arguments {
    type Pass = Box<dyn Fn(&mut Args, Value) -> Result<()> + Send + Sync>;
    let mut arguments = Vec::new();
    for source in sources {
        let (value, pass): (_, Pass) = match source {
            CallArg::Pos(value) => (
                value,
                Box::new(|args, value| {
                    args.positional.push(value);
                    Ok(())
                }),
            ),
            CallArg::PosSplat(list) => (
                list,
                Box::new(|args, list| {
                    list.items().map(|items| args.positional.extend_from_slice(&items))
                }),
            ),
            CallArg::Kwarg(name, value) => {
                let name = Value::from(*name);
                (
                    value,
                    Box::new(move |args, value| {
                        args.named.insert(name.clone(), value);
                        Ok(())
                    }),
                )
            }
            CallArg::KwargSplat(dict) => (
                dict,
                Box::new(|args, dict| {
                    functions::pairs(&dict).map(|pairs| args.named.extend(pairs))
                }),
            ),
        };
        arguments.push((expression(value), pass));
    }
    Box::new(move |context| {
        let mut args = Args::default();
        arguments.iter().try_for_each(|(value, pass)| pass(&mut args, value(context)?))?;
        Ok(args)
    })
}

fn constant(value: Value) -> Expression {
    Box::new(move |_| Ok(value.clone()))
}

fn literal_value(literal: &minijinja::Value) -> Result<Value> {
    use minijinja::value::ValueKind;
    Ok(match (literal.kind(), literal.as_str()) {
        (_, Some(string)) => string.into(),
        (ValueKind::Bool, _) => literal.is_true().into(),
        (ValueKind::Number, _) if literal.is_integer() => Value::Int(literal.clone().try_into()?),
        (ValueKind::Number, _) => Value::Float(literal.clone().try_into()?),
        _ => Value::None,
    })
}

//! Compiles expressions, and resolves the filters, tests, functions and methods that they name.

use std::sync::Arc;

use minijinja::machinery::ast::{self, BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::{
    Callee, Compiler, Dict, Error, Result, Value, filters, functions, methods, operators,
    predicates,
    scope::Context,
    value::{Args, Kind, UNDEFINED},
};

pub type Expression = Box<dyn Fn(&mut Context) -> Result<Value> + Send + Sync>;
type Arguments = Box<dyn Fn(&mut Context) -> Result<Args> + Send + Sync>;

impl Compiler {
    pub fn expression(&mut self, source: &Expr) -> Result<Expression> {
        let line = source.span().start_line;
        let inner = self.unlocated(source).map_err(|error| error.at(line))?;
        Ok(Box::new(move |context| context.deeper(&inner).map_err(|error| error.at(line))))
    }

    fn unlocated(&mut self, source: &Expr) -> Result<Expression> {
        Ok(match source {
            Expr::Const(literal) => constant(literal_value(&literal.value)?),
            Expr::Var(variable) => {
                let (name, global) = (Arc::new(variable.id.into()), functions::find(variable.id));
                Box::new(move |context| match (context.get(&name), &global) {
                    (Value::Undefined(_), Some(global)) => Ok(global.clone()),
                    (value, _) => Ok(value),
                })
            }
            Expr::List(list) => self.sequence(Kind::List, &list.items)?,
            Expr::Tuple(tuple) => self.sequence(Kind::Tuple, &tuple.items)?,
            Expr::Map(map) => {
                let (keys, values) = (self.expressions(&map.keys)?, self.expressions(&map.values)?);
                Box::new(move |context| {
                    let pairs =
                        keys.iter().zip(&values).map(|(k, v)| Ok((k(context)?, v(context)?)));
                    Ok(pairs.collect::<Result<Dict>>()?.into())
                })
            }
            Expr::GetAttr(field) => {
                let (owner, name) = (self.expression(&field.expr)?, Value::from(field.name));
                Box::new(move |context| operators::attribute(&owner(context)?, &name))
            }
            Expr::GetItem(item) => {
                self.binary(&item.expr, operators::item, &item.subscript_expr)?
            }
            Expr::Slice(slice) => {
                let whole = self.expression(&slice.expr)?;
                let (start, stop) = (self.optional(&slice.start)?, self.optional(&slice.stop)?);
                let step = self.optional(&slice.step)?;
                Box::new(move |c| operators::slice(&whole(c)?, &start(c)?, &stop(c)?, &step(c)?))
            }
            Expr::UnaryOp(unary) => {
                let operand = self.expression(&unary.expr)?;
                match unary.op {
                    UnaryOpKind::Not => Box::new(move |c| Ok((!operand(c)?.is_true()).into())),
                    UnaryOpKind::Neg => Box::new(move |c| operators::negate(&operand(c)?)),
                }
            }
            Expr::BinOp(binary) => self.operation(binary)?,
            Expr::Compare(chain) => self.comparisons(chain)?,
            Expr::IfExpr(choice) => {
                let condition = self.expression(&choice.test_expr)?;
                let yes = self.expression(&choice.true_expr)?;
                let no = self.optional(&choice.false_expr)?;
                Box::new(move |context| {
                    let value = condition(context)?;
                    if context.holds(&value) { yes(context) } else { no(context) }
                })
            }
            Expr::Filter(filter) => {
                let input = self.optional(&filter.expr)?;
                self.filter(filter, input)?
            }
            Expr::Test(test) => {
                if matches!(test.name, "defined" | "undefined") {
                    self.provided.extend(callee(&test.expr));
                }
                let (predicate, input) =
                    (predicates::find(test.name)?, self.expression(&test.expr)?);
                let args = self.arguments(&test.args)?;
                Box::new(move |context| Ok(predicate(&input(context)?, args(context)?)?.into()))
            }
            Expr::Call(call) => {
                let (callee, args) = self.call(call)?;
                Box::new(move |context| {
                    let (callee, args) = (callee(context)?, args(context)?);
                    operators::call(context, &callee, args)
                })
            }
        })
    }

    fn expressions(&mut self, sources: &[Expr]) -> Result<Vec<Expression>> {
        sources.iter().map(|source| self.expression(source)).collect()
    }

    fn optional(&mut self, source: &Option<Expr>) -> Result<Expression> {
        source.as_ref().map_or_else(|| Ok(constant(UNDEFINED)), |source| self.expression(source))
    }

    fn sequence(&mut self, kind: Kind, items: &[Expr]) -> Result<Expression> {
        let items = self.expressions(items)?;
        Ok(Box::new(move |context| {
            Ok(Value::Seq(kind, items.iter().map(|item| item(context)).collect::<Result<_>>()?))
        }))
    }

    fn binary(
        &mut self,
        left: &Expr,
        apply: operators::Binary,
        right: &Expr,
    ) -> Result<Expression> {
        let (left, right) = (self.expression(left)?, self.expression(right)?);
        Ok(Box::new(move |context| apply(&left(context)?, &right(context)?)))
    }

    fn operation(&mut self, source: &ast::BinOp) -> Result<Expression> {
        let apply = match source.op {
            BinOpKind::ScAnd | BinOpKind::ScOr => {
                let decisive = matches!(source.op, BinOpKind::ScOr);
                let (left, right) =
                    (self.expression(&source.left)?, self.expression(&source.right)?);
                return Ok(Box::new(move |context| {
                    let left = left(context)?;
                    if context.holds(&left) == decisive { Ok(left) } else { right(context) }
                }));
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
        self.binary(&source.left, apply, &source.right)
    }

    /// `a < b < c`.
    fn comparisons(&mut self, chain: &ast::Compare) -> Result<Expression> {
        let (first, mut links) = (self.expression(&chain.expr)?, Vec::new());
        for link in &chain.ops {
            links.push((operators::comparison(link.op), self.expression(&link.expr)?));
        }
        Ok(Box::new(move |context| {
            let mut left = first(context)?;
            for (compare, right) in &links {
                let right = right(context)?;
                if !compare(&left, &right)?.is_true() {
                    return Ok(false.into());
                }
                left = right;
            }
            Ok(true.into())
        }))
    }

    pub fn filter(&mut self, source: &ast::Filter, input: Expression) -> Result<Expression> {
        let literal = |at: usize| match source.args.get(at) {
            Some(CallArg::Pos(Expr::Const(name))) => name.value.as_str(),
            _ => None,
        };
        // These take the name of another filter or of a test.
        match source.name {
            "map" => _ = literal(0).map(filters::find).transpose()?,
            "select" | "reject" => _ = literal(0).map(predicates::find).transpose()?,
            "selectattr" | "rejectattr" => _ = literal(1).map(predicates::find).transpose()?,
            _ => {}
        }
        let (filter, args) = (filters::find(source.name)?, self.arguments(&source.args)?);
        Ok(Box::new(move |context| filter(&input(context)?, args(context)?)))
    }

    pub fn call(&mut self, call: &ast::Call) -> Result<(Expression, Arguments)> {
        if let Some(callee) = callee(&call.expr) {
            let error = match &callee {
                Callee::Function(name) if functions::find(name).is_some() => None,
                Callee::Function(name) => Some(Error::new(format!("unknown function `{name}`"))),
                Callee::Method(name) => methods::check(name).err(),
            };
            self.unknown.extend(error.map(|error| (callee, error.at(call.expr.span().start_line))));
        }
        Ok((self.expression(&call.expr)?, self.arguments(&call.args)?))
    }

    fn arguments(&mut self, sources: &[CallArg]) -> Result<Arguments> {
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
            arguments.push((self.expression(value)?, pass));
        }
        Ok(Box::new(move |context| {
            let mut args = Args::default();
            arguments.iter().try_for_each(|(value, pass)| pass(&mut args, value(context)?))?;
            Ok(args)
        }))
    }
}

fn callee(source: &Expr) -> Option<Callee> {
    match source {
        Expr::Var(variable) => Some(Callee::Function(variable.id.into())),
        Expr::GetAttr(field) => Some(Callee::Method(field.name.into())),
        _ => None,
    }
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

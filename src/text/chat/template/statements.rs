//! Compiles statements, which write text and bind names.

use std::sync::{Arc, Mutex};

use minijinja::machinery::ast::{self, Expr, Stmt};

use super::{
    Error, Result, Text, Value,
    expressions::{Expression, accumulation, call, expression, failing, filter},
    operators,
    scope::Context,
    value::{Args, Function, Kind, Object, UNDEFINED, lock},
};

pub type Statement = Box<dyn Fn(&mut Context, &mut Text) -> Result<Flow> + Send + Sync>;
pub type Assignment = Box<dyn Fn(&mut Context, Value) -> Result<()> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Next,
    Continue,
    Break,
}

pub fn statement(source: &Stmt) -> Statement {
    let unsupported = |tag, line| {
        write(failing(Error::unsupported(format!("`{tag}` is not supported")).at(line)))
    };
    match source {
        Stmt::Template(template) => block(&template.children),
        Stmt::Block(source) => scoped(&source.body),
        Stmt::AutoEscape(tag) if matches!(&tag.enabled, Expr::Const(on) if !on.value.is_true()) => {
            scoped(&tag.body)
        }
        Stmt::EmitRaw(raw) => {
            let raw = raw.raw.to_owned();
            Box::new(move |_, out| {
                out.push_str(&raw).check_size()?;
                Ok(Flow::Next)
            })
        }
        Stmt::EmitExpr(emit) => write(expression(&emit.expr)),
        Stmt::IfCond(branch) => {
            let condition = expression(&branch.expr);
            let (yes, no) = (block(&branch.true_body), block(&branch.false_body));
            Box::new(move |context, out| {
                let value = condition(context)?;
                if context.holds(&value) { yes(context, out) } else { no(context, out) }
            })
        }
        Stmt::ForLoop(source) => for_loop(source),
        Stmt::Continue(_) => Box::new(|_, _| Ok(Flow::Continue)),
        Stmt::Break(_) => Box::new(|_, _| Ok(Flow::Break)),
        Stmt::Set(set)
            if matches!((&set.target, &set.expr), (Expr::GetAttr(_), Expr::BinOp(_))) =>
        {
            bind(assignment(&set.target), accumulation(&set.expr, assignment(&set.target)))
        }
        Stmt::Set(set) => bind(assignment(&set.target), expression(&set.expr)),
        Stmt::SetBlock(set) => {
            bind(assignment(&set.target), capture(&set.body, set.filter.as_ref()))
        }
        Stmt::FilterBlock(tag) => write(capture(&tag.body, Some(&tag.filter))),
        Stmt::WithBlock(with) => {
            let mut bindings = Vec::new();
            for (target, value) in &with.assignments {
                bindings.push((assignment(target), expression(value)));
            }
            let body = block(&with.body);
            Box::new(move |context, out| {
                let values = bindings.iter().map(|(_, value)| value(context));
                let values = values.collect::<Result<Vec<_>>>()?;
                context.nested(|context| {
                    for ((assign, _), value) in bindings.iter().zip(values) {
                        assign(context, value)?;
                    }
                    body(context, out)
                })
            })
        }
        Stmt::Macro(source) => bind(variable(source.name), macro_value(source)),
        Stmt::CallBlock(tag) => {
            let (callee, args) = call(&tag.call);
            let caller = macro_value(&tag.macro_decl);
            write(Box::new(move |context| {
                let (callee, mut args) = (callee(context)?, args(context)?);
                args.named.insert("caller".into(), caller(context)?);
                operators::call(context, &callee, args)
            }))
        }
        // transformers has no other templates to load, and does not enable `do`.
        Stmt::Import(tag) => unsupported("import", tag.span().start_line),
        Stmt::FromImport(tag) => unsupported("from", tag.span().start_line),
        Stmt::Extends(tag) => unsupported("extends", tag.span().start_line),
        Stmt::Include(tag) => unsupported("include", tag.span().start_line),
        Stmt::Do(tag) => unsupported("do", tag.span().start_line),
        Stmt::AutoEscape(tag) => unsupported("autoescape", tag.span().start_line),
    }
}

fn scoped(statements: &[Stmt]) -> Statement {
    let body = block(statements);
    Box::new(move |context, out| context.nested(|context| body(context, out)))
}

fn block(statements: &[Stmt]) -> Statement {
    let statements: Vec<_> = statements.iter().map(statement).collect();
    Box::new(move |context, out| {
        context.deeper(|context| {
            for statement in &statements {
                match statement(context, out)? {
                    Flow::Next => {}
                    jump => return Ok(jump),
                }
            }
            Ok(Flow::Next)
        })
    })
}

/// The text that `body` writes, passed through `filters`.
fn capture(body: &[Stmt], filters: Option<&Expr>) -> Expression {
    if let Some(Expr::Filter(last)) = filters {
        let filtered = filter(last, capture(body, last.expr.as_ref()));
        return filtered.unwrap_or_else(|error| failing(error.at(last.span().start_line)));
    }
    let body = scoped(body);
    Box::new(move |context| written(|out| body(context, out)))
}

fn variable(name: &str) -> Assignment {
    let name = Arc::new(name.into());
    Box::new(move |context, value| {
        context.set(&name, value);
        Ok(())
    })
}

fn assignment(target: &Expr) -> Assignment {
    let line = target.span().start_line;
    match target {
        Expr::Var(name) => variable(name.id),
        Expr::GetAttr(field) => {
            let (owner, name) = (expression(&field.expr), Value::from(field.name));
            Box::new(move |context, value| {
                let owner = owner(context)?;
                if let Value::Object(object) = &owner
                    && let Object::Namespace(fields) = &**object
                {
                    lock(fields).insert(name.clone(), value);
                    return Ok(());
                }
                Err(owner.is_not("a namespace").at(line))
            })
        }
        Expr::List(list) => {
            let targets: Vec<_> = list.items.iter().map(assignment).collect();
            Box::new(move |context, value| {
                let items = value.items()?;
                if items.len() != targets.len() {
                    let (values, names) = (items.len(), targets.len());
                    let message = format!("cannot unpack {values} values into {names} names");
                    return Err(Error::of_input(message).at(line));
                }
                let mut pairs = targets.iter().zip(items.iter());
                pairs.try_for_each(|(assign, item)| assign(context, item.clone()))
            })
        }
        _ => Box::new(move |_, _| Err(Error::new("only a name can be assigned to").at(line))),
    }
}

fn for_loop(source: &ast::ForLoop) -> Statement {
    let items = expression(&source.iter);
    let looped = Arc::new(Loop {
        line: source.iter.span().start_line,
        assign: assignment(&source.target),
        condition: source.filter_expr.as_ref().map(expression),
        body: block(&source.body),
        otherwise: block(&source.else_body),
        name: Arc::new("loop".into()),
    });
    Box::new(move |context, out| {
        let items = items(context)?;
        looped.run(context, &items, 0, out)
    })
}

/// An expression that makes the macro, closed over the scope in which it stands.
fn macro_value(source: &ast::Macro) -> Expression {
    let mut parameters = Vec::new();
    for (index, name) in source.args.iter().enumerate() {
        let Expr::Var(name) = name else { return failing(Error::new("a parameter has no name")) };
        let default = (index + source.defaults.len()).checked_sub(source.args.len());
        let default = default.map(|at| expression(&source.defaults[at]));
        parameters.push((Value::from(name.id), variable(name.id), default));
    }
    let extras = ["caller", "varargs", "kwargs"].map(variable);
    let made = Arc::new(Macro { parameters, extras, body: block(&source.body) });
    Box::new(move |context| {
        let (made, scope) = (made.clone(), context.scope());
        Ok(Value::function(move |context, args| {
            context.inside(scope, |context| made.run(context, args))
        }))
    })
}

fn write(value: Expression) -> Statement {
    Box::new(move |context, out| {
        out.push(&value(context)?.to_text()).check_size()?;
        Ok(Flow::Next)
    })
}

fn bind(assign: Assignment, value: Expression) -> Statement {
    Box::new(move |context, _| {
        let value = value(context)?;
        assign(context, value).map(|()| Flow::Next)
    })
}

fn written(write: impl FnOnce(&mut Text) -> Result<Flow>) -> Result<Value> {
    let mut text = Text::default();
    match write(&mut text)? {
        Flow::Next => Ok(text.into()),
        _ => Err(Error::new("`break` and `continue` cannot leave a `set` or `filter` block")),
    }
}

struct Macro {
    /// Each one's name, its binding and its default.
    parameters: Vec<(Value, Assignment, Option<Expression>)>,
    extras: [Assignment; 3],
    body: Statement,
}

impl Macro {
    fn run(&self, context: &mut Context, args: Args) -> Result<Value> {
        let (mut positional, mut named) = (args.positional.into_iter(), args.named);
        for (name, assign, default) in &self.parameters {
            let value = match (positional.next().or_else(|| named.shift_remove(name)), default) {
                (Some(value), _) => value,
                (None, Some(default)) => default(context)?,
                (None, None) => UNDEFINED,
            };
            assign(context, value)?;
        }
        let [caller, varargs, kwargs] = &self.extras;
        named
            .shift_remove(&Value::from("caller"))
            .map_or(Ok(()), |value| caller(context, value))?;
        varargs(context, Value::Seq(Kind::Tuple, positional.collect()))?;
        kwargs(context, named.into())?;
        written(|out| (self.body)(context, out))
    }
}

struct Loop {
    line: u16,
    assign: Assignment,
    condition: Option<Expression>,
    body: Statement,
    otherwise: Statement,
    name: Arc<Value>,
}

impl Loop {
    fn run(
        self: &Arc<Self>,
        context: &mut Context,
        over: &Value,
        depth: usize,
        out: &mut Text,
    ) -> Result<Flow> {
        let items = self.chosen(context, over.items().map_err(|error| error.at(self.line))?)?;
        let (this, scope) = (self.clone(), context.scope());
        let recurse: Function = Arc::new(move |context, args| {
            let [over] = args.bind(["iterable"])?;
            context.inside(scope, |context| written(|out| this.run(context, &over, depth + 1, out)))
        });
        let last_seen = Mutex::new(None);
        let changed = Value::function(move |_, args| {
            let last = lock(&last_seen).replace(args.positional.clone());
            Ok((last != Some(args.positional)).into())
        });
        // In Jinja, `else` runs unless some turn reached the end of the body.
        let mut is_done = false;
        for (index, item) in items.iter().enumerate() {
            let turn = Turn { items: items.clone(), index, depth, changed: changed.clone() };
            let state =
                Object::Computed(Box::new(move |name| turn.get(name)), Some(recurse.clone()));
            let flow = context.nested(|context| {
                (self.assign)(context, item.clone())?;
                context.set(&self.name, Value::Object(Arc::new(state)));
                (self.body)(context, out)
            })?;
            match flow {
                Flow::Next => is_done = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
        }
        if is_done { Ok(Flow::Next) } else { context.nested(|c| (self.otherwise)(c, out)) }
    }

    fn chosen(&self, context: &mut Context, items: Arc<[Value]>) -> Result<Arc<[Value]>> {
        let Some(condition) = &self.condition else { return Ok(items) };
        let mut chosen = Vec::new();
        for item in items.iter() {
            let value = context.nested(|context| {
                (self.assign)(context, item.clone()).and_then(|()| condition(context))
            })?;
            chosen.extend(context.holds(&value).then(|| item.clone()));
        }
        Ok(chosen.into())
    }
}

/// The variable `loop`.
struct Turn {
    items: Arc<[Value]>,
    index: usize,
    depth: usize,
    changed: Value,
}

impl Turn {
    fn get(&self, name: &str) -> Option<Value> {
        let (index, length) = (self.index, self.items.len());
        Some(match name {
            "index" => (index + 1).into(),
            "index0" => index.into(),
            "revindex" => (length - index).into(),
            "revindex0" => (length - index - 1).into(),
            "first" => (index == 0).into(),
            "last" => (index + 1 == length).into(),
            "length" => length.into(),
            "depth" => (self.depth + 1).into(),
            "depth0" => self.depth.into(),
            "previtem" => self.items.get(index.checked_sub(1)?)?.clone(),
            "nextitem" => self.items.get(index + 1)?.clone(),
            "changed" => self.changed.clone(),
            "cycle" => Value::function(move |_, args| {
                let at = index.checked_rem(args.positional.len());
                Ok(args.positional[at.ok_or_else(|| Error::new("nothing to cycle through"))?]
                    .clone())
            }),
            _ => return None,
        })
    }
}

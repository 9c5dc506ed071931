//! The grammar of a whole reply: reasoning, then an answer or tool calls.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::{Grammars, dsml, ebnf, limits};
use crate::{request::Grammar, text::Markup};

/// What the answer must look like.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    JsonObject,
    JsonSchema(Value),
    Regex(String),
    /// In the GBNF dialect, starting at the rule `root`.
    Ebnf(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    /// What the model is shown: `name`, `description` and `parameters`, a JSON schema.
    pub definition: Value,
    /// A schema that cannot be enforced in full is an error, instead of being enforced in part.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// Only these tools may be called, and with `required` one of them must be.
    Among {
        names: Vec<String>,
        required: bool,
    },
}

/// Everything that constrains one reply.
pub struct Reply<'a> {
    pub format: Option<&'a Format>,
    pub tools: &'a [Tool],
    pub choice: &'a ToolChoice,
    pub parallel_calls: bool,
    pub in_reasoning: bool,
    /// Needed for tools and for reasoning.
    pub markup: Option<Markup>,
}

/// The part of a [`Reply`] that cannot be enforced, and why.
#[derive(Debug)]
pub enum Fault {
    Format(String),
    Tools(String),
}

impl Reply<'_> {
    /// The grammar, known to compile, or `None` if the reply is free.
    pub fn grammar(&self, grammars: &Grammars) -> Result<Option<Grammar>, Fault> {
        if self.format.is_none() && self.tools.is_empty() {
            return Ok(None);
        }
        let checked = |lark: String| {
            let grammar = Grammar { lark };
            grammars.compile(&grammar).map(|_| grammar)
        };
        let answer = self.format.map(answer_rules).transpose().map_err(Fault::Format)?;
        let answer = answer.unwrap_or_default();
        let frame = self.frame(&grammars.end_tokens) + &answer;
        let Some(markup) = self.markup.filter(|_| self.callable().next().is_some()) else {
            return checked(frame).map(Some).map_err(Fault::Format);
        };
        let rules = |tools: &[&Tool], accepts: dsml::Accepts| {
            dsml::rules(tools, markup.dsml, self.parallel_calls, accepts).map_err(Fault::Tools)
        };
        let tools: Vec<_> = self.callable().collect();
        if let Ok(grammar) = checked(frame.clone() + &rules(&tools, &|_| true)?) {
            return Ok(Some(grammar));
        }

        // Something does not compile. Trying the parts one by one finds it, at a higher cost.
        if self.format.is_some() {
            checked(format!("start: answer\n{answer}")).map_err(Fault::Format)?;
        }
        for tool in tools.iter().filter(|tool| tool.strict) {
            checked(format!("start: calls\n{}", rules(&[tool], &|_| true)?))
                .map_err(|error| Fault::Tools(format!("the schema of `{}`: {error}", tool.name)))?;
        }
        let compiles = |value: &str| checked(format!("start: value\n{value}")).is_ok();
        checked(frame + &rules(&tools, &compiles)?).map(Some).map_err(Fault::Tools)
    }

    fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match self.choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Among { names, .. } => names.contains(&tool.name),
        })
    }

    /// The `start` rule, over `answer` and `calls`. Free text is matched token by token, so it stays
    /// exactly as free as without a grammar.
    fn frame(&self, end_tokens: &[u32]) -> String {
        let Some(Markup { end_think, dsml }) = self.markup else {
            return "start: answer\n".into();
        };
        let ends: String = end_tokens.iter().map(|id| format!(",{id}")).collect();
        let may_call = self.callable().next().is_some();
        let must_call =
            matches!(self.choice, ToolChoice::Required | ToolChoice::Among { required: true, .. });
        if self.format.is_none() && !must_call {
            let calls = if may_call { "calls?" } else { "" };
            return format!("start: free* {calls}\nfree: <[^{dsml}{ends}]>\n");
        }
        let body = match (may_call, must_call) {
            (true, true) => r#""\n\n<" calls"#,
            (true, false) => r#"(answer | "\n\n<" calls)"#,
            (false, _) => "answer",
        };
        if self.in_reasoning {
            format!(
                "start: thought* <[{end_think}]> {body}\nthought: <[^{end_think},{dsml}{ends}]>\n"
            )
        } else {
            format!("start: {body}\n")
        }
    }
}

/// Rules that define `answer`.
fn answer_rules(format: &Format) -> Result<String, String> {
    // Whitespace is bounded, or a model that is unsure of the next field pads for ever.
    let options = json!({"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "coerce_one_of": true});
    Ok(match format {
        Format::JsonObject => {
            format!("answer: {}\n", json_rule(&json!({"type": "object"}), options))
        }
        Format::JsonSchema(schema) => {
            limits::check_schema(schema)?;
            format!("answer: {}\n", json_rule(schema, options))
        }
        Format::Regex(regex) => {
            limits::check_pattern(regex)?;
            format!("answer: /(?:{})/\n", regex_to_lark(regex, "dw"))
        }
        Format::Ebnf(source) => ebnf::to_lark(source, "answer")?,
    })
}

/// A rule's body that matches JSON by `schema`, compiled with llguidance's `options`.
pub(super) fn json_rule(schema: &Value, options: Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

//! The grammar of a whole reply: reasoning, then an answer or tool calls.

use std::collections::BTreeSet;

use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use super::{
    Compiles, Grammars, dsml, ebnf, json_calls, json_rule,
    limits::{self, Limits},
};
use crate::{
    request::{Grammar, Prose, Reasoning},
    text::{CallMarkup, Markup},
};

/// What the answer must look like.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    JsonObject,
    JsonSchema(Value),
    Regex(String),
    /// In the GBNF dialect, starting at the rule `root`.
    Ebnf(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    /// What the model is shown: `name`, `description` and `parameters`, a JSON schema.
    pub definition: Value,
    /// A schema that cannot be enforced in full is an error, instead of being enforced in part.
    pub strict: bool,
    /// What the text must follow, for a tool whose one parameter is free text.
    pub input: Option<InputGrammar>,
}

impl Tool {
    fn check(&self, limits: &mut Limits) -> Result<(), String> {
        if let Some(InputGrammar::Regex(source) | InputGrammar::Lark(source)) = &self.input {
            limits.check_pattern(source)?;
        }
        limits.check_schema(&self.definition["parameters"])
    }

    fn fault(&self, why: &str) -> Fault {
        Fault::Tools(format!("the schema of `{}`: {why}", self.name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputGrammar {
    Regex(String),
    Lark(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// Exactly one call, of this tool.
    Named(String),
    /// Only these tools may be called, and with `required` one of them must be.
    Among {
        names: BTreeSet<String>,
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
    /// The most tokens of reasoning, with the one that ends it.
    pub reasoning_budget: Option<u32>,
    pub markup: Markup,
}

/// The part of a [`Reply`] that cannot be enforced, and why.
#[derive(Debug)]
pub enum Fault {
    Format(String),
    Tools(String),
}

impl Default for Reply<'_> {
    /// A free reply.
    fn default() -> Self {
        Self {
            format: None,
            tools: &[],
            choice: &ToolChoice::Auto,
            parallel_calls: true,
            in_reasoning: false,
            reasoning_budget: None,
            markup: Markup::default(),
        }
    }
}

impl Reply<'_> {
    /// The grammar, known to compile, or `None` if the reply is free.
    pub fn grammar(&self, grammars: &Grammars) -> Result<Option<Grammar>, Fault> {
        let prose = self.prose(&grammars.end_tokens);
        let mut limits = Limits::default();
        let answer = self.format.map(|format| answer_rules(format, &mut limits));
        let answer = answer.transpose().map_err(Fault::Format)?;
        for tool in self.callable() {
            tool.check(&mut limits).map_err(|why| tool.fault(&why))?;
        }
        let lark = match (self.calls(), answer) {
            (Some(calls), answer) => self.with_calls(calls, answer.as_deref(), grammars)?,
            (None, Some(answer)) => {
                let lark = self.start_rule() + &answer;
                grammars.matcher(&lark).map_err(Fault::Format)?;
                lark
            }
            (None, None) if prose.is_none() => return Ok(None),
            (None, None) => String::new(),
        };
        Ok(Some(Grammar { prose, lark }))
    }

    fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match self.choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::Among { names, .. } => names.contains(&tool.name),
        })
    }

    /// How calls are written, if there may be any.
    fn calls(&self) -> Option<CallMarkup> {
        self.markup.calls.filter(|_| self.callable().next().is_some())
    }

    fn must_call(&self) -> bool {
        matches!(
            self.choice,
            ToolChoice::Required | ToolChoice::Named(_) | ToolChoice::Among { required: true, .. }
        )
    }

    /// Whether the answer is prose, like the reasoning.
    fn answers_freely(&self) -> bool {
        self.format.is_none() && !self.must_call()
    }

    /// The reasoning that the reply begins with, or may begin with.
    fn reasoning(&self) -> Option<Reasoning> {
        let start = if self.in_reasoning { None } else { Some(self.markup.think?) };
        Some(Reasoning { start, end: self.markup.end_think?, budget: self.reasoning_budget })
    }

    /// What comes before the `start` rule, if that needs to be watched.
    fn prose(&self, end_tokens: &[u32]) -> Option<Prose> {
        let (opener, reasoning) =
            (self.markup.calls.and_then(CallMarkup::opener), self.reasoning());
        if !self.answers_freely() {
            let barred = end_tokens.iter().copied().chain(opener).collect();
            let until = Some(reasoning?.end);
            return Some(Prose { until, until_texts: Vec::new(), barred, reasoning });
        }
        // A model may open a call with its token without closing its reasoning.
        if let Some(calls) = self.calls() {
            let until_texts = calls.text_openers().iter().map(|&text| text.into()).collect();
            return Some(Prose { until: opener, until_texts, barred: Vec::new(), reasoning });
        }
        let barred = Vec::from_iter(opener.filter(|_| !self.tools.is_empty()));
        let is_watched = !barred.is_empty() || reasoning.is_some_and(|r| r.budget.is_some());
        is_watched.then(|| Prose { until: None, until_texts: Vec::new(), barred, reasoning })
    }

    /// The `start` rule, over `answer` and `calls`.
    fn start_rule(&self) -> String {
        if self.answers_freely() {
            return "start: calls\n".into();
        }
        let calls = self.calls().map(|calls| match calls {
            CallMarkup::Dsml(_) => r#""\n\n<" calls"#,
            _ => "calls",
        });
        let answer = (self.format.is_some() && !self.must_call()).then_some("answer");
        let forms: Vec<_> = answer.into_iter().chain(calls).collect();
        let end_think = self.reasoning().map(|Reasoning { start, end, .. }| {
            let padding = if self.markup.pads_reasoning { r"/\n{1,2}/?" } else { "" };
            format!("(<[{end}]> {padding}){}", if start.is_some() { "?" } else { "" })
        });
        format!("start: {} ({})\n", end_think.unwrap_or_default(), forms.join(" | "))
    }

    /// All the rules, for a reply that may have calls.
    fn with_calls(
        &self,
        calls: CallMarkup,
        answer: Option<&str>,
        grammars: &Grammars,
    ) -> Result<String, Fault> {
        let name_may_follow = matches!(calls, CallMarkup::Granite(_)) && self.has_few_parameters();
        let tool_rules = |tool: &Tool, id: &str, compiles: Option<Compiles>| match calls {
            CallMarkup::Dsml(dsml) => dsml::tool_rules(tool, id, dsml, compiles),
            _ => json_calls::tool_rules(tool, id, name_may_follow, compiles),
        };
        let exact = self.rules(calls, answer, |tool, id| tool_rules(tool, id, None))?;
        let strictness: Vec<_> = self.callable().map(|tool| tool.strict).collect();
        let key = format!("{strictness:?}{exact}");
        if let Some(relaxed) = grammars.relaxed.get(&key, String::clone) {
            return Ok(relaxed);
        }
        let Err(failure) = grammars.matcher(&exact) else { return Ok(exact) };

        // Trying the parts one by one finds those that do not compile.
        if let Some(answer) = answer {
            grammars.build_matcher(&format!("start: answer\n{answer}")).map_err(Fault::Format)?;
        }
        let compiles = |lark: &str| grammars.build_matcher(lark).is_ok();
        let relaxed = self.rules(calls, answer, |tool, id| {
            let rules = tool_rules(tool, id, None)?;
            match grammars.build_matcher(&format!("start: {id}\n{rules}")) {
                Ok(_) => Ok(rules),
                Err(why) if tool.strict => Err(why),
                Err(_) => tool_rules(tool, id, Some(&compiles)),
            }
        })?;
        if relaxed == exact {
            return Err(Fault::Tools(failure));
        }
        grammars.matcher(&relaxed).map_err(Fault::Tools)?;
        grammars.relaxed.insert(&key, relaxed.clone());
        Ok(relaxed)
    }

    /// Until a call has a name, the parser holds the parameters of every tool.
    fn has_few_parameters(&self) -> bool {
        let properties = |tool: &Tool| {
            tool.definition["parameters"]["properties"].as_object().map_or(0, Map::len)
        };
        self.callable().map(|tool| 1 + properties(tool)).sum::<usize>() <= limits::MAX_MEMBERS
    }

    /// Joins the rules, of which `write` gives those that define a name as a call of a tool.
    fn rules(
        &self,
        calls: CallMarkup,
        answer: Option<&str>,
        write: impl Fn(&Tool, &str) -> Result<String, String>,
    ) -> Result<String, Fault> {
        let mut rules = self.start_rule() + answer.unwrap_or_default();
        let parallel = self.parallel_calls && !matches!(self.choice, ToolChoice::Named(_));
        rules += &match calls {
            CallMarkup::Dsml(dsml) => dsml::block_rules(dsml, parallel),
            CallMarkup::Hermes { open, close } => json_calls::hermes_rules(open, close, parallel),
            CallMarkup::Granite(_) | CallMarkup::Generic(_) => {
                json_calls::list_rules(calls.opener(), calls.text_openers(), parallel)
            }
        };
        let mut ids = Vec::new();
        for (index, tool) in self.callable().enumerate() {
            let fault = |why: String| tool.fault(&why);
            ids.push(format!("tool{index}"));
            rules += &write(tool, &ids[index]).map_err(fault)?;
            limits::check_rules(&rules).map_err(fault)?;
        }
        Ok(format!("{rules}tool: {}\n", ids.join(" | ")))
    }
}

/// Rules that define `answer`.
fn answer_rules(format: &Format, limits: &mut Limits) -> Result<String, String> {
    // Whitespace is bounded, or a model that is unsure of the next field pads for ever.
    let options = json!({"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "coerce_one_of": true});
    Ok(match format {
        Format::JsonObject => {
            format!("answer: {}\n", json_rule(&json!({"type": "object"}), options))
        }
        Format::JsonSchema(schema) => {
            limits.check_schema(schema)?;
            format!("answer: {}\n", json_rule(schema, options))
        }
        Format::Regex(regex) => {
            limits.check_pattern(regex)?;
            format!("answer: /(?:{})/\n", regex_to_lark(regex, "dw"))
        }
        Format::Ebnf(source) => ebnf::to_lark(source, "answer", limits)?,
    })
}

//! DeepSeek-V4's chat format, which has no template:
//!
//! ```text
//! BOS effort system tools USER question ASSISTANT <think> reasoning </think> answer calls EOS USER …
//! ```
//!
//! It follows the encoder that ships with the weights, except that leading system messages are
//! joined by a blank line and a later one joins the user's turn where it stands. Moving that one to
//! the front, as DeepSeek's crates do, would change the prefix of every turn before it.

use anyhow::Context;
use deepseek_recipe_core::json::stringify_python_style;
use serde_json::Value;

use super::{
    Call, Chat, Effort, Message, Prompt, Turn, instructions::Instructions, results_in_order,
};
use crate::text::{
    CallMarkup, DSML, END_THINK, Markup, THINK, grammar::Format, tokenizer::Tokenizer,
};

pub(super) const BOS: &str = "<｜begin▁of▁sentence｜>";
const EOS: &str = "<｜end▁of▁sentence｜>";
const USER: &str = "<｜User｜>";
pub(super) const ASSISTANT: &str = "<｜Assistant｜>";
const REMINDER: &str = "<｜latest_reminder｜>";

/// The releases differ in what each effort is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Original,
    /// DeepSeek-V4-Flash-0731.
    July,
}

pub struct V4 {
    pub(super) markup: Markup,
    release: Release,
    texts: Instructions,
}

impl V4 {
    pub fn new(tokenizer: &Tokenizer, release: Release) -> anyhow::Result<Self> {
        let id = |text| {
            tokenizer.id(text).with_context(|| format!("the tokenizer lacks DeepSeek-V4's {text}"))
        };
        for text in [BOS, EOS, USER, ASSISTANT, REMINDER, THINK] {
            id(text)?;
        }
        let markup = Markup {
            end_think: Some(id(END_THINK)?),
            calls: Some(CallMarkup::Dsml(id(DSML)?)),
            ..Markup::default()
        };
        let texts = Instructions::extract().context("deepseek-recipe renders an unknown format")?;
        Ok(Self { markup, release, texts })
    }

    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Prompt {
        let mut out = Writer { text: BOS.to_owned(), tokenizer };
        let systems = chat.messages.iter().take_while(|m| matches!(m, Message::System(_))).count();
        let (systems, messages) = chat.messages.split_at(systems);
        self.write_preamble(chat, systems, &mut out);

        let keeps_reasoning = !chat.tools.is_empty()
            || chat.variables.get("drop_thinking") == Some(&Value::Bool(false));
        let last_input = messages.iter().rposition(is_input);
        let open_turn = chat.open_turn();
        let mut calls: &[Call] = &[];
        let mut seen = 0;
        for run in messages.chunk_by(|a, b| is_input(a) && is_input(b)) {
            match &run[0] {
                Message::Reminder(text) => out.markup(REMINDER).text(text),
                Message::Assistant(turn) => {
                    let reasons =
                        chat.asks_to_think() && (keeps_reasoning || last_input < Some(seen));
                    let is_open = open_turn.is_some() && seen + 1 == messages.len();
                    calls = &turn.calls;
                    out.turn(turn, reasons, is_open)
                }
                _ => out.inputs(run, calls),
            };
            seen += run.len();
        }
        if chat.adds_generation_prompt() {
            out.markup(ASSISTANT).markup(if chat.asks_to_think() { THINK } else { END_THINK });
        }
        Prompt {
            text: out.text,
            in_reasoning: chat.asks_to_think()
                && open_turn.map_or(chat.adds_generation_prompt(), only_reasons),
            markup: self.markup,
        }
    }

    fn write_preamble(&self, chat: &Chat, systems: &[Message], out: &mut Writer) {
        let texts = &self.texts;
        out.markup(match (self.release, chat.effort) {
            _ if !chat.asks_to_think() => "",
            (Release::Original, Effort::Max) | (Release::July, Effort::High) => &texts.effort,
            (Release::July, Effort::Max) => &texts.more_effort,
            (Release::Original, Effort::High) | (_, Effort::Low) => "",
        });
        let systems = systems.iter().filter_map(|message| match message {
            Message::System(text) if !text.is_empty() => Some(text.as_str()),
            _ => None,
        });
        out.text(&systems.collect::<Vec<_>>().join("\n\n"));
        if !chat.tools.is_empty() {
            let tools: Vec<_> =
                chat.tools.iter().map(|tool| stringify_python_style(&tool.definition)).collect();
            out.markup(&texts.before_tools).text(&tools.join("\n")).markup(&texts.after_tools);
        }
        match &chat.format {
            Some(Format::JsonSchema(schema) | Format::StrictJsonSchema(schema)) => {
                out.markup(&texts.before_schema).text(&stringify_python_style(schema));
            }
            Some(Format::JsonObject) => _ = out.markup(&texts.json_object),
            Some(Format::Regex(_) | Format::Ebnf(_)) | None => {}
        }
    }
}

/// Whether the message belongs in a user's turn.
fn is_input(message: &Message) -> bool {
    matches!(message, Message::System(_) | Message::User(_) | Message::ToolResult { .. })
}

fn only_reasons(turn: &Turn) -> bool {
    turn.content.is_empty() && turn.calls.is_empty()
}

struct Writer<'a> {
    text: String,
    tokenizer: &'a Tokenizer,
}

impl Writer<'_> {
    /// Writes the format's own text, in which control tokens count.
    fn markup(&mut self, markup: &str) -> &mut Self {
        self.text.push_str(markup);
        self
    }

    /// Writes the client's text, in which they do not.
    fn text(&mut self, text: &str) -> &mut Self {
        self.text.push_str(&self.tokenizer.quote(text));
        self
    }

    /// Writes one user turn, which may hold the results of `calls`.
    fn inputs(&mut self, run: &[Message], calls: &[Call]) -> &mut Self {
        let mut results = results_in_order(run, calls).into_iter();
        for (index, message) in run.iter().enumerate() {
            self.markup(if index == 0 { USER } else { "\n\n" });
            if let Message::System(text) | Message::User(text) = message {
                self.text(text);
            } else if let Some((_, content)) = results.next() {
                self.markup("<tool_result>").text(content).markup("</tool_result>");
            }
        }
        self
    }

    fn turn(&mut self, turn: &Turn, reasons: bool, is_open: bool) -> &mut Self {
        self.markup(ASSISTANT);
        if reasons {
            self.markup(THINK).text(&turn.reasoning);
            if is_open && only_reasons(turn) {
                return self;
            }
        }
        self.markup(END_THINK).text(&turn.content);
        if !turn.calls.is_empty() {
            self.markup(&format!("\n\n<{DSML}tool_calls>\n"));
            turn.calls.iter().for_each(|call| self.call(call));
            self.markup(&format!("</{DSML}tool_calls>"));
        }
        self.markup(if is_open { "" } else { EOS })
    }

    fn call(&mut self, call: &Call) {
        let arguments = call.parameters();
        self.markup(&format!("<{DSML}invoke name=\"")).text(&call.name).markup("\">\n");
        for (name, value) in &arguments {
            self.markup(&format!("<{DSML}parameter name=\"")).text(name);
            match value {
                Value::String(text) => self.markup("\" string=\"true\">").text(text),
                other => self.markup("\" string=\"false\">").text(&stringify_python_style(other)),
            };
            self.markup(&format!("</{DSML}parameter>\n"));
        }
        self.markup(if arguments.is_empty() { "\n" } else { "" });
        self.markup(&format!("</{DSML}invoke>\n"));
    }
}

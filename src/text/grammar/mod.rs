//! Constrained decoding through llguidance. [`Grammars`] compiles a request's grammar, and the
//! resulting [`Constraint`] says before each token which ones may come.
//! [`Reply`] writes the grammar for a request's tools and response format.

mod constraint;
mod dsml;
mod ebnf;
mod json_calls;
mod limits;
mod recent;
mod reply;
mod schema;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use self::recent::Recent;
pub use self::{
    constraint::Constraint,
    reply::{Fault, Format, InputGrammar, Reply, Tool, ToolChoice},
};
use super::tokenizer::Tokenizer;
use crate::request::Grammar;

/// The grammar compiler for one vocabulary.
pub struct Grammars {
    token_bytes: Box<dyn Fn(u32) -> Vec<u8> + Send + Sync>,
    vocab: u32,
    end_tokens: Vec<u32>,
    /// Built on first use, which takes a fraction of a second for a large vocabulary.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// An agent sends the same tools on every turn.
    compiled: Recent<Matcher>,
    /// What [`Reply`] has used in place of rules that do not compile.
    relaxed: Recent<String>,
}

impl Grammars {
    /// `vocab` is the model's, which may exceed the tokenizer's. Any of `end_tokens` ends a match.
    pub fn new(tokenizer: Arc<Tokenizer>, vocab: u32, end_tokens: &[u32]) -> Self {
        Self::over(move |id| tokenizer.grammar_bytes(id), vocab, end_tokens)
    }

    /// A vocabulary in which each id below 255, other than `end_token`, is the byte of that value.
    #[cfg(test)]
    pub fn over_bytes(vocab: u32, end_token: u32) -> Self {
        let token_bytes = move |id| match id {
            0..255 if id != end_token => vec![id as u8],
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
        };
        Self::over(token_bytes, vocab, &[end_token])
    }

    fn over(
        token_bytes: impl Fn(u32) -> Vec<u8> + Send + Sync + 'static,
        vocab: u32,
        end_tokens: &[u32],
    ) -> Self {
        Self {
            token_bytes: Box::new(token_bytes),
            vocab,
            end_tokens: end_tokens.to_vec(),
            factory: OnceLock::new(),
            compiled: Recent::default(),
            relaxed: Recent::default(),
        }
    }

    /// Takes milliseconds for tools that are new, so it is best kept off a thread that streams.
    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint, String> {
        let is_endless = grammar
            .prose
            .as_ref()
            .is_some_and(|prose| prose.until.is_none() && prose.until_texts.is_empty());
        let matcher = if is_endless { None } else { Some(self.matcher(&grammar.lark)?) };
        Constraint::new(grammar.prose.clone(), matcher, self.vocab)
    }

    /// A matcher of its own, from the cache if `lark` has been seen lately.
    fn matcher(&self, lark: &str) -> Result<Matcher, String> {
        // A plain clone would share its lexer, with that lexer's lock and limits.
        if let Some(known) = self.compiled.get(lark, Matcher::deep_clone) {
            return Ok(known);
        }
        let matcher = self.build_matcher(lark)?;
        self.compiled.insert(lark, matcher.deep_clone());
        Ok(matcher)
    }

    fn build_matcher(&self, lark: &str) -> Result<Matcher, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        limits::on_deep_stack(|| {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(lark.into()));
            let mut matcher = Matcher::new(Ok(parser.map_err(first_line)?));
            // A grammar that nothing can satisfy fails only when its first mask is computed.
            matcher
                .compute_mask_or_eos()
                .map_err(|error| format!("no output can begin: {}", first_line(error)))?;
            Ok(matcher)
        })
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        if self.end_tokens.is_empty() || self.end_tokens.iter().any(|&id| id >= self.vocab) {
            return Err("the model has no end-of-text token, so no grammar can end".into());
        }
        let tokens: Vec<_> = (0..self.vocab).map(&self.token_bytes).collect();
        let trie = TokTrie::from(&TokRxInfo::new(self.vocab, self.end_tokens[0]), &tokens);
        let env: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&env).map_err(first_line)?;
        // Verbose errors quote the output so far, which must stay out of logs.
        factory.quiet().limits_mut().verbose_errors = false;
        factory.limits_mut().max_items_in_row = limits::MAX_PARSER_ITEMS;
        Ok(factory)
    }
}

/// Says whether a grammar compiles.
type Compiles<'a> = &'a dyn Fn(&str) -> bool;

/// Lark's string literals are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A rule's body that matches JSON by `schema`, compiled with llguidance's `options`.
fn json_rule(schema: &Value, options: Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

/// The later lines of llguidance's errors quote the grammar. Its advice is on settings that no client
/// can change.
fn first_line(error: impl ToString) -> String {
    let error = error.to_string();
    let line = error.lines().next().unwrap_or_default();
    match line.split_once("; either increase") {
        Some((failure, _)) => format!("it is too complex ({failure})"),
        None => line.into(),
    }
}

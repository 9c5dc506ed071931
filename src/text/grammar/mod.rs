//! Constrained decoding through llguidance. [`Grammars`] compiles a request's grammar, and the
//! resulting [`Constraint`] says before each token which ones may come.
//! [`Reply`] writes the grammar for a request's tools and response format.

mod dsml;
mod ebnf;
mod limits;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};

pub use self::reply::{Fault, Format, Reply, Tool, ToolChoice};
use super::tokenizer::Tokenizer;
use crate::request::Grammar;

/// The grammar compiler for one vocabulary.
pub struct Grammars {
    token_bytes: Box<dyn Fn(u32) -> Vec<u8> + Send + Sync>,
    vocab: u32,
    end_tokens: Vec<u32>,
    /// Built on first use, which takes a fraction of a second for a large vocabulary.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    /// `vocab` is the model's, which may exceed the tokenizer's. Any of `end_tokens` ends a match.
    pub fn new(tokenizer: Arc<Tokenizer>, vocab: u32, end_tokens: &[u32]) -> Self {
        Self {
            token_bytes: Box::new(move |id| tokenizer.grammar_bytes(id)),
            vocab,
            end_tokens: end_tokens.to_vec(),
            factory: OnceLock::new(),
        }
    }

    /// A vocabulary in which each id below 255, other than `end_token`, is the byte of that value.
    #[cfg(test)]
    pub fn over_bytes(vocab: u32, end_token: u32) -> Self {
        let token_bytes = move |id| match id {
            0..255 if id != end_token => vec![id as u8],
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
        };
        let end_tokens = vec![end_token];
        Self { token_bytes: Box::new(token_bytes), vocab, end_tokens, factory: OnceLock::new() }
    }

    /// Takes milliseconds for an agent's tools, so it is best kept off a thread that streams.
    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        limits::on_deep_stack(|| {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(grammar.lark.clone()));
            let mut matcher = Matcher::new(Ok(parser.map_err(first_line)?));
            // A grammar that nothing can satisfy shows it only here.
            matcher
                .compute_mask_or_eos()
                .map_err(|error| format!("no output can begin: {}", first_line(error)))?;
            Ok(Constraint { matcher, mask_words: self.vocab.div_ceil(32) as usize })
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

/// One sequence's place in its grammar. After an error, every call fails.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    mask_words: usize,
}

impl Constraint {
    /// Bit `id % 32` of word `id / 32` is set if token `id` may come next. Once the grammar is
    /// complete, only the end-of-text tokens may.
    pub fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(first_line)?.as_slice().to_vec();
        mask.resize(self.mask_words, 0);
        Ok(mask)
    }

    /// Moves past `token`, which must have been allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        if self.matcher.is_stopped() && !self.matcher.is_error() {
            let env = self.matcher.tok_env().map_err(first_line)?;
            let ends = env.tok_trie().eos_tokens().contains(&token);
            return if ends {
                Ok(())
            } else {
                Err("a token follows the end of the grammar".into())
            };
        }
        self.matcher.consume_token(token).map_err(first_line)
    }
}

/// The later lines of llguidance's errors quote the grammar.
fn first_line(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

//! The three forms of logprobs: Chat's, Completions' and vLLM's `prompt_logprobs`.

use std::{iter, sync::Arc};

use serde_json::{Map, Value, json};

use crate::{
    api::{call::Call, error::ApiError, lazy::Json, options::Options, tokens::Tokens},
    request::Token,
    text::tokenizer::Tokenizer,
};

#[derive(Clone)]
pub struct Speller {
    tokenizer: Arc<Tokenizer>,
    /// How many alternatives to give.
    top: usize,
    /// A token is spelled as `token_id:ID`.
    by_id: bool,
}

/// A token in Completions' form.
#[derive(Clone)]
pub struct Placed {
    /// The index of its first character in the choice's text.
    pub offset: usize,
    pub token: Token,
    /// A prompt's first token is not.
    pub is_scored: bool,
}

impl Speller {
    /// vLLM's fields that are read here.
    pub const FIELDS: &[&str] = &["prompt_logprobs", "return_tokens_as_token_ids"];

    /// `top` is `None` if the output's logprobs are not wanted.
    pub fn for_output(
        call: &Call,
        options: &mut Options,
        top: Option<usize>,
    ) -> Result<Option<Self>, ApiError> {
        let by_id = call.body.get("return_tokens_as_token_ids").is_set()?;
        Ok(top.map(|top| {
            options.report_logprobs();
            Self { tokenizer: call.service.text.tokenizer.clone(), top, by_id }
        }))
    }

    pub fn for_prompt(call: &Call, options: &mut Options) -> Result<Option<Self>, ApiError> {
        let field = call.body.get("prompt_logprobs");
        match options.read_top_logprobs(&field)? {
            // vLLM takes 0 as off in a stream, which has no place for them.
            Some(0) if options.stream => Ok(None),
            Some(_) if options.stream => Err(field.invalid("is not supported in a stream")),
            top => {
                let tokenizer = call.service.text.tokenizer.clone();
                Ok(top.map(|top| Self { tokenizer, top, by_id: false }))
            }
        }
    }

    pub fn chat(&self, tokens: impl Iterator<Item = Token> + Send + 'static) -> Json {
        let speller = self.clone();
        let content = tokens.map(move |token| {
            let entry = |&(id, logprob): &(u32, f32)| {
                let (token, bytes) = (speller.text(id), speller.tokenizer.bytes(id));
                json!({"token": token, "logprob": logprob, "bytes": bytes})
            };
            let mut spelled = entry(&(token.id, token.logprob));
            spelled["top_logprobs"] = token.top.iter().take(speller.top).map(entry).collect();
            spelled
        });
        Json::from(json!({"content": null, "refusal": null})).with("content", Json::list(content))
    }

    pub fn completion(
        &self,
        tokens: impl Iterator<Item = Placed> + Clone + Send + 'static,
    ) -> Json {
        let column = |cell: fn(&Self, Placed) -> Value| {
            let speller = self.clone();
            Json::list(tokens.clone().map(move |placed| cell(&speller, placed)))
        };
        let top = |speller: &Self, placed: Placed| {
            let mut spelled = Map::new();
            for (id, logprob) in speller.candidates(&placed.token) {
                spelled.entry(speller.text(id)).or_insert(logprob.into());
            }
            placed.is_scored.then_some(spelled).into()
        };
        Json::from(json!({}))
            .with("tokens", column(|speller, placed| speller.text(placed.token.id).into()))
            .with("token_logprobs", column(|_, at| at.is_scored.then_some(at.token.logprob).into()))
            .with("top_logprobs", column(top))
            .with("text_offset", column(|_, placed| placed.offset.into()))
    }

    /// For each of the prompt's tokens, its candidates by id. A token's rank is known only if it is
    /// among the likeliest.
    pub fn prompt(&self, scored: &Arc<Tokens>) -> Json {
        let speller = self.clone();
        let positions = scored.range(0..scored.len()).map(move |token| {
            let entry = |(id, logprob): (u32, f32)| {
                let rank = token.top.iter().position(|top| top.0 == id).map(|index| index + 1);
                let text = String::from_utf8_lossy(speller.tokenizer.bytes(id));
                (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": text}))
            };
            // Clients take the first key as the token itself.
            let own = iter::once((token.id, token.logprob));
            Value::Object(own.chain(speller.candidates(&token)).map(entry).collect())
        });
        Json::list(iter::once(Value::Null).chain(positions))
    }

    /// The likeliest tokens, and then the token itself, which OpenAI adds if it is not among them.
    fn candidates<'a>(&self, token: &'a Token) -> impl Iterator<Item = (u32, f32)> + use<'a> {
        token.top.iter().copied().take(self.top).chain([(token.id, token.logprob)])
    }

    /// A token on its own. Bytes that are part of a character are spelled as OpenAI spells them.
    fn text(&self, id: u32) -> String {
        let bytes = self.tokenizer.bytes(id);
        match str::from_utf8(bytes) {
            _ if self.by_id => format!("token_id:{id}"),
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", bytes.escape_ascii()),
        }
    }
}

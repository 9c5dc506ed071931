//! Finds reasoning that is marked by ordinary text, and passes it on as if tokens had marked it.

use std::mem;

use super::{
    Malformed,
    parser::{Parser, Piece, overlap},
};
use crate::text::Phrases;

pub struct PhraseReader {
    phrases: &'static Phrases,
    place: Place,
    /// The tail of the text, which may be the start of a phrase.
    held: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
    /// The reply does not use the phrases, or no more of them.
    Plain,
}

impl PhraseReader {
    pub fn new(phrases: &'static Phrases) -> Self {
        Self { phrases, place: Place::Start, held: String::new() }
    }

    pub fn push(&mut self, text: &str, parser: &mut Parser) -> Result<(), Malformed> {
        let Phrases { think, end_think, answer, end_answer } = *self.phrases;
        let text = mem::take(&mut self.held) + text;
        let mut rest = text.as_str();
        let kept_bytes = loop {
            let next = rest.trim_start();
            (self.place, rest) = match self.place {
                Place::Start => match next.strip_prefix(think) {
                    Some(after) => {
                        parser.push(Piece::Think)?;
                        (Place::BeforeReasoning, after)
                    }
                    None if think.starts_with(next) => break rest.len(),
                    None => (Place::Plain, rest),
                },
                Place::BeforeReasoning | Place::BeforeAnswer if next.is_empty() => return Ok(()),
                Place::BeforeReasoning => (Place::Reasoning, next),
                Place::Reasoning => match rest.split_once(end_think) {
                    Some((reasoning, after)) => {
                        parser.push(Piece::Text(reasoning))?;
                        // In a call that the reasoning has run into, the phrase is part of a value.
                        if parser.in_block() {
                            (Place::Plain, &rest[reasoning.len()..])
                        } else {
                            parser.push(Piece::EndThink)?;
                            (Place::BeforeAnswer, after)
                        }
                    }
                    None => break overlap(rest, end_think),
                },
                Place::BeforeAnswer => match next.strip_prefix(answer) {
                    Some(after) => (Place::Answer, after),
                    None if answer.starts_with(next) => {
                        self.held = next.into();
                        return Ok(());
                    }
                    None => (Place::Plain, next),
                },
                Place::Answer => break overlap(rest, end_answer),
                Place::Plain => break 0,
            };
        };
        let (settled, kept) = rest.split_at(rest.len() - kept_bytes);
        self.held = kept.into();
        parser.push(Piece::Text(settled))
    }

    /// Gives out what was held back, unless it is the phrase that ends the answer.
    pub fn flush(&mut self, parser: &mut Parser) -> Result<(), Malformed> {
        let held = mem::take(&mut self.held);
        let is_markup = self.place == Place::Answer && held == self.phrases.end_answer;
        parser.push(Piece::Text(if is_markup { "" } else { &held }))
    }
}

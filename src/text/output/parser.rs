//! Divides output into reasoning, answer and the block of tool calls.
//!
//! Only the control tokens themselves are markup. The same characters in ordinary tokens are text,
//! as they are in a prompt, so the model can write a file that mentions them.

use std::mem;

use serde::de::IgnoredAny;

use super::{Malformed, Part, PartKind, Reading, dsml, hermes, stops::Stops};
use crate::text::{CLOSE_CALL, CallMarkup, DSML, END_THINK, OPEN_CALL};

#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Text(&'a str),
    EndThink,
    Dsml,
    OpenCall,
    CloseCall,
}

impl<'a> Piece<'a> {
    pub fn spelling(self) -> &'a str {
        match self {
            Self::Text(text) => text,
            Self::EndThink => END_THINK,
            Self::Dsml => DSML,
            Self::OpenCall => OPEN_CALL,
            Self::CloseCall => CLOSE_CALL,
        }
    }
}

/// Markup that holds tool calls.
enum Block {
    Dsml(dsml::Block),
    Hermes(hermes::Block),
}

/// What a piece did to a [`Block`].
pub enum Progress {
    Inside,
    /// The block is over, and this text is not part of it.
    Left(String),
    /// It was no block, and this is all its text.
    Rejected(String),
}

impl Block {
    fn push(&mut self, piece: Piece, parts: &mut Vec<Part>) -> Result<Progress, Malformed> {
        match self {
            Self::Dsml(block) => block.push(piece, parts),
            Self::Hermes(block) => block.push(piece, parts),
        }
    }
}

pub struct Parser {
    parts: Vec<Part>,
    in_reasoning: bool,
    parses_calls: bool,
    /// The texts before a block's first control token that belong to the block, the longest first.
    leads: &'static [&'static str],
    /// The tail of the prose, which may lead into a block.
    held: String,
    block: Option<Block>,
    stops: Stops,
}

impl Parser {
    pub fn new(reading: &Reading) -> Self {
        Self {
            parts: Vec::new(),
            in_reasoning: reading.in_reasoning,
            parses_calls: reading.parses_calls,
            leads: match reading.markup.calls {
                Some(CallMarkup::Dsml(_)) => &["\n\n<", "\n<", "<"],
                Some(CallMarkup::Hermes { .. }) => &["\n"],
                None => &[],
            },
            held: String::new(),
            block: None,
            stops: Stops::new(reading.stops.clone(), reading.keeps_stop),
        }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn in_reasoning(&self) -> bool {
        self.in_reasoning
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stops.matched()
    }

    pub fn push(&mut self, piece: Piece) -> Result<(), Malformed> {
        if self.stop_string().is_some() {
            return Ok(());
        }
        match (&mut self.block, piece) {
            (Some(block), _) => match block.push(piece, &mut self.parts)? {
                Progress::Inside => {}
                Progress::Left(text) => self.leave_block(&text),
                Progress::Rejected(text) => {
                    // The rest of its tags would each look like the start of a block.
                    self.parses_calls = false;
                    self.leave_block(&text);
                }
            },
            (None, Piece::EndThink) if self.in_reasoning => {
                self.release(0);
                self.in_reasoning = false;
            }
            // A model that calls a tool without closing its reasoning still means the call.
            (None, Piece::Dsml | Piece::OpenCall) if self.parses_calls => {
                let lead = self.leads.iter().find(|lead| self.held.ends_with(**lead));
                self.release(lead.map_or(0, |lead| lead.len()));
                let lead = mem::take(&mut self.held);
                self.block = Some(match piece {
                    Piece::Dsml => Block::Dsml(dsml::Block::new(lead)),
                    _ => Block::Hermes(hermes::Block::new(lead)),
                });
                self.flush_stops();
                self.in_reasoning = false;
            }
            (None, _) => self.prose(piece.spelling()),
        }
        Ok(())
    }

    /// A block that is cut off is dropped up to its first call, and leaves a later one incomplete.
    pub fn finish(&mut self) {
        self.release(0);
        self.flush_stops();
    }

    fn leave_block(&mut self, text: &str) {
        self.block = None;
        self.prose(text);
    }

    fn prose(&mut self, text: &str) {
        self.held.push_str(text);
        let leads = self.leads.iter().filter(|_| self.parses_calls);
        self.release(leads.map(|lead| overlap(&self.held, lead)).max().unwrap_or(0));
    }

    /// Gives out all but the last `kept_bytes` of the held prose.
    fn release(&mut self, kept_bytes: usize) {
        let kept = self.held.split_off(self.held.len() - kept_bytes);
        let text = mem::replace(&mut self.held, kept);
        if self.in_reasoning {
            self.append(PartKind::Reasoning, &text);
        } else if self.stop_string().is_none() {
            let text = self.stops.push(&text);
            self.append(PartKind::Text, &text);
        }
    }

    fn flush_stops(&mut self) {
        let text = self.stops.flush();
        self.append(PartKind::Text, &text);
    }

    fn append(&mut self, kind: PartKind, text: &str) {
        match self.parts.last_mut() {
            _ if text.is_empty() => {}
            Some(last) if last.kind == kind => last.text.push_str(text),
            _ => self.parts.push(Part { kind, text: text.into() }),
        }
    }
}

/// The arguments of the call that is open.
pub fn open_arguments(parts: &mut [Part]) -> &mut String {
    &mut parts.last_mut().expect("arguments are read only inside a call").text
}

/// Closes the arguments of the call that is open.
pub fn complete_call(parts: &mut [Part]) {
    if let Some(Part { kind: PartKind::Call { complete, .. }, text }) = parts.last_mut() {
        text.push('}');
        *complete = true;
    }
}

pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// The length of the longest end of `text` that is a start of `pattern`.
pub fn overlap(text: &str, pattern: &str) -> usize {
    let longest = text.len().min(pattern.len());
    (1..=longest).rfind(|&len| text.as_bytes().ends_with(&pattern.as_bytes()[..len])).unwrap_or(0)
}

//! Divides output into reasoning, answer and the block of tool calls.
//!
//! Only the control tokens themselves are markup. The same characters in ordinary tokens are text,
//! as they are in a prompt, so the model can write a file that mentions them.

use std::mem;

use super::{
    Malformed, Part, PartKind, Reading,
    calls::{Block, Progress},
    stops::{Stops, overlap},
};
use crate::text::{DSML, END_THINK};

/// The text before the first `｜DSML｜` of a block, which belongs to the block.
const BLOCK_LEADS: [&str; 3] = ["\n\n<", "\n<", "<"];

#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Text(&'a str),
    EndThink,
    Dsml,
}

impl<'a> Piece<'a> {
    pub fn spelling(self) -> &'a str {
        match self {
            Self::Text(text) => text,
            Self::EndThink => END_THINK,
            Self::Dsml => DSML,
        }
    }
}

pub struct Parser {
    parts: Vec<Part>,
    in_reasoning: bool,
    parses_calls: bool,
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
            (None, Piece::Dsml) if self.parses_calls => {
                let lead = BLOCK_LEADS.iter().find(|lead| self.held.ends_with(**lead));
                self.release(lead.map_or(0, |lead| lead.len()));
                self.block = Some(Block::new(mem::take(&mut self.held)));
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
        let leads = BLOCK_LEADS.iter().filter(|_| self.parses_calls);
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

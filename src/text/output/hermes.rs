//! Reads one Hermes-style call, from after its `<tool_call>` to its `</tool_call>`.
//!
//! As with DSML, markup that cannot be read goes back to being text until the call has begun, and
//! is an error afterwards.

use std::mem;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Malformed, Part,
    parser::{Piece, Progress, complete_call, is_json, open_arguments},
};
use crate::text::{CLOSE_CALL, OPEN_CALL};

pub struct Block {
    /// The text before the call's object, in case it proves to be no call.
    lead: String,
    /// The object up to its arguments, and then any unfinished escape in them.
    held: String,
    json: Scanner,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Head,
    Arguments,
    Tail,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Head {
    name: String,
    #[serde(rename = "arguments")]
    _arguments: IgnoredAny,
}

impl Block {
    /// `lead` is the text before the `<tool_call>`.
    pub fn new(lead: String) -> Self {
        let (lead, json) = (lead + OPEN_CALL, Scanner::default());
        Self { lead, held: String::new(), json, place: Place::Head }
    }

    pub fn push(&mut self, piece: Piece, parts: &mut Vec<Part>) -> Result<Progress, Malformed> {
        if let Piece::CloseCall = piece {
            return match self.place {
                Place::Head => Ok(self.reject(CLOSE_CALL)),
                Place::Arguments => Err(Malformed),
                Place::Tail => Ok(Progress::Left(String::new())),
            };
        }
        let mut text = piece.spelling().chars();
        while let Some(c) = text.next() {
            self.json.push(c);
            self.held.push(c);
            match (self.place, self.json.depth) {
                (Place::Head, 2) => {
                    let Ok(Head { name, .. }) = serde_json::from_str(&format!("{}}}}}", self.held))
                    else {
                        return Ok(self.reject(text.as_str()));
                    };
                    parts.push(Part::open_call(name));
                    self.held.clear();
                    self.place = Place::Arguments;
                }
                (Place::Head, _) => {}
                (Place::Arguments, 1) => {
                    if !is_json(&format!("{}}}", open_arguments(parts))) {
                        return Err(Malformed);
                    }
                    complete_call(parts);
                    self.place = Place::Tail;
                }
                (Place::Arguments, _) if self.json.escape_left > 0 => {}
                (Place::Arguments, _) => open_arguments(parts).extend(self.held.drain(..)),
                (Place::Tail, _) if c == '}' || c.is_whitespace() => {}
                (Place::Tail, _) => return Err(Malformed),
            }
        }
        Ok(Progress::Inside)
    }

    fn reject(&mut self, rest: &str) -> Progress {
        Progress::Rejected(mem::take(&mut self.lead) + &self.held + rest)
    }
}

/// Follows the objects, strings and escapes of JSON.
#[derive(Default)]
struct Scanner {
    depth: isize,
    in_string: bool,
    /// The characters that an escape still lacks, as far as is known.
    escape_left: u8,
    after_backslash: bool,
}

impl Scanner {
    fn push(&mut self, c: char) {
        let after_backslash = mem::take(&mut self.after_backslash);
        match c {
            'u' if after_backslash => self.escape_left = 4,
            _ if self.escape_left > 0 => self.escape_left -= 1,
            '\\' if self.in_string => (self.escape_left, self.after_backslash) = (1, true),
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth -= 1,
            _ => {}
        }
    }
}

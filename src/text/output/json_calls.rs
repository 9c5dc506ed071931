//! Reads tool calls that are written as JSON, from after their opener: one object up to its
//! `</tool_call>`, or a list of them.
//!
//! As with DSML, markup that cannot be read goes back to being text until a call has begun, and is an
//! error afterwards. A call begins once its name is known, so arguments that come first are held back.

use std::mem;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Malformed, Part,
    parser::{Piece, Progress, complete_call, is_json, open_arguments},
};

pub struct Block {
    is_list: bool,
    place: Place,
    /// Everything since the opener, until a call has begun.
    unclaimed: Option<String>,
    call: Call,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    BeforeList,
    BeforeCall,
    InCall,
    AfterCall,
    AfterList,
}

impl Block {
    pub fn new(is_list: bool) -> Self {
        let place = if is_list { Place::BeforeList } else { Place::BeforeCall };
        Self { is_list, place, unclaimed: Some(String::new()), call: Call::default() }
    }

    pub fn push(&mut self, piece: Piece, parts: &mut Vec<Part>) -> Result<Progress, Malformed> {
        if let Piece::CloseCall = piece {
            return match self.unclaimed.take() {
                Some(text) => Ok(Progress::Rejected(text + piece.spelling())),
                None if self.call.has_arguments => Ok(Progress::Left(String::new())),
                None => Err(Malformed),
            };
        }
        let mut text = piece.spelling().chars();
        while let Some(c) = text.next() {
            self.unclaimed.iter_mut().for_each(|unclaimed| unclaimed.push(c));
            if self.read(c, parts).is_err() {
                let unclaimed = self.unclaimed.take().ok_or(Malformed)?;
                return Ok(Progress::Rejected(unclaimed + text.as_str()));
            }
            if self.call.has_begun {
                self.unclaimed = None;
            }
            if self.place == Place::AfterList {
                return Ok(Progress::Left(text.as_str().into()));
            }
        }
        Ok(Progress::Inside)
    }

    fn read(&mut self, c: char, parts: &mut Vec<Part>) -> Result<(), Malformed> {
        self.place = match (self.place, c) {
            (Place::InCall, _) if self.call.push(c, parts)? => Place::AfterCall,
            (Place::InCall, _) => Place::InCall,
            (Place::BeforeList, '[') => Place::BeforeCall,
            (Place::BeforeCall, '{') => {
                self.call = Call::default();
                self.call.push(c, parts)?;
                Place::InCall
            }
            (Place::AfterCall, ',') if self.is_list => Place::BeforeCall,
            (Place::AfterCall, ']') if self.is_list => Place::AfterList,
            (place, _) if c.is_whitespace() => place,
            _ => return Err(Malformed),
        };
        Ok(())
    }
}

/// One call's object.
#[derive(Default)]
struct Call {
    written: String,
    json: Scanner,
    /// What has not been given out of the arguments, without their braces. They are spaced as Python
    /// spaces JSON, which is how a template will show them to the model again.
    arguments: String,
    has_begun: bool,
    has_arguments: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    name: Option<String>,
    #[serde(rename = "arguments")]
    _arguments: IgnoredAny,
}

impl Call {
    /// Says whether `c` ends the object.
    fn push(&mut self, c: char, parts: &mut Vec<Part>) -> Result<bool, Malformed> {
        let depth_before = self.json.depth;
        self.json.push(c);
        self.written.push(c);
        match (depth_before, self.json.depth) {
            (1, 2) if self.has_arguments => return Err(Malformed),
            (1, 2) => {
                if let Some(name) = self.name("}}")? {
                    parts.push(Part::open_call(name));
                    self.has_begun = true;
                }
            }
            (2, 1) if !is_json(&format!("{}}}", self.written)) => return Err(Malformed),
            (2, 1) => {
                self.has_arguments = true;
                if self.has_begun {
                    complete_call(parts);
                }
            }
            (2.., _) => self.push_argument(c, parts),
            (_, 0) => {
                let name = self.name("")?.filter(|_| self.has_arguments).ok_or(Malformed)?;
                if !mem::replace(&mut self.has_begun, true) {
                    parts.push(Part::open_call(name));
                    open_arguments(parts).push_str(&self.arguments);
                    complete_call(parts);
                }
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }

    fn push_argument(&mut self, c: char, parts: &mut [Part]) {
        match c {
            _ if self.json.in_string => self.arguments.push(c),
            ',' | ':' => self.arguments.extend([c, ' ']),
            _ if c.is_whitespace() => {}
            _ => self.arguments.push(c),
        }
        if self.has_begun && self.json.escape_left == 0 && !ends_in_high_surrogate(&self.arguments)
        {
            open_arguments(parts).extend(self.arguments.drain(..));
        }
    }

    /// The name so far. It is an error if `closing` does not make the object a call.
    fn name(&self, closing: &str) -> Result<Option<String>, Malformed> {
        let fields = serde_json::from_str::<Fields>(&format!("{}{closing}", self.written));
        Ok(fields.map_err(|_| Malformed)?.name)
    }
}

/// Whether `text` ends with the first of the two escapes that spell one character.
fn ends_in_high_surrogate(text: &str) -> bool {
    let escape = text.get(text.len().saturating_sub(6)..).and_then(|end| end.strip_prefix("\\u"));
    let unit = escape.and_then(|digits| u16::from_str_radix(digits, 16).ok());
    unit.is_some_and(|unit| (0xD800..0xDC00).contains(&unit))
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

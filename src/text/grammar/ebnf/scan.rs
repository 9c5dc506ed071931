//! Cuts GBNF into its names, terminals and operators.

use std::{iter::Peekable, str::Chars};

use regex_syntax::hir::ClassUnicode;

use crate::text::grammar::{limits::MAX_COUNT, terms::class_of};

pub enum Item {
    Name(String),
    Defines,
    Text(String),
    Class(ClassUnicode),
    Open,
    Close,
    Bar,
    Repeat(u32, Option<u32>),
}

/// A character, and whether it was written as an escape.
type Written = (char, bool);

pub fn scan(source: &str) -> Result<Vec<Item>, String> {
    let is_name = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    let text = |written: Vec<Written>| written.into_iter().map(|(c, _)| c).collect::<String>();
    let mut chars = crate::bom::strip(source).chars().peekable();
    let mut items = Vec::new();
    while let Some(c) = chars.next() {
        items.push(match c {
            '#' => {
                chars.find(|&c| c == '\n');
                continue;
            }
            c if c.is_whitespace() => continue,
            ':' if chars.next() == Some(':') && chars.next() == Some('=') => Item::Defines,
            '"' => Item::Text(text(enclosed(&mut chars, '"')?)),
            '[' => Item::Class(class(&enclosed(&mut chars, ']')?)?),
            '{' => repetition(&text(enclosed(&mut chars, '}')?))
                .ok_or("a repetition must look like `{2,5}`")?,
            '.' => Item::Class(class_of(&[('\0', char::MAX)])),
            '(' => Item::Open,
            ')' => Item::Close,
            '|' => Item::Bar,
            '*' => Item::Repeat(0, None),
            '+' => Item::Repeat(1, None),
            '?' => Item::Repeat(0, Some(1)),
            c if is_name(&c) => {
                let rest = std::iter::from_fn(|| chars.next_if(is_name));
                Item::Name([c].into_iter().chain(rest).collect())
            }
            c => return Err(format!("unexpected {c:?}")),
        });
    }
    Ok(items)
}

fn class(written: &[Written]) -> Result<ClassUnicode, String> {
    let negated = written.strip_prefix(&[('^', false)]);
    let (mut rest, mut ranges) = (negated.unwrap_or(written), Vec::new());
    loop {
        let range;
        (range, rest) = match rest {
            [(first, _), ('-', false), (last, _), ..] if first > last => {
                return Err(format!("the range from {first:?} to {last:?} runs backwards"));
            }
            [(first, _), ('-', false), (last, _), rest @ ..] => ((*first, *last), rest),
            [(only, _), rest @ ..] => ((*only, *only), rest),
            [] => break,
        };
        ranges.push(range);
    }
    let mut class = class_of(&ranges);
    if negated.is_some() {
        class.negate();
    }
    Ok(class)
}

fn repetition(bounds: &str) -> Option<Item> {
    let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
    let bound = |text: &str| match text.trim() {
        "" if bounds.contains(',') => Some(None),
        digits => digits.parse().ok().filter(|&bound| bound <= MAX_COUNT).map(Some),
    };
    let (min, max) = (bound(min)?.unwrap_or(0), bound(max)?);
    max.is_none_or(|max| min <= max).then_some(Item::Repeat(min, max))
}

/// Reads up to `close`.
fn enclosed(chars: &mut Peekable<Chars>, close: char) -> Result<Vec<Written>, String> {
    let mut written = Vec::new();
    loop {
        written.push(
            match chars.next().ok_or_else(|| format!("a closing `{close}` is missing"))? {
                c if c == close => return Ok(written),
                '\\' => (escape(chars).ok_or("an escape is not valid")?, true),
                c => (c, false),
            },
        );
    }
}

fn escape(chars: &mut Peekable<Chars>) -> Option<char> {
    let digits = match chars.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return (!other.is_alphanumeric()).then_some(other),
    };
    char::from_u32(u32::from_str_radix(&chars.take(digits).collect::<String>(), 16).ok()?)
}

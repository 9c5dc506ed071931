//! Translates GBNF, the dialect of SGLang's `ebnf` field, into llguidance's Lark.

use std::{collections::HashMap, iter::Peekable, str::Chars};

use super::{
    limits::{Limits, OPERATORS},
    literal,
};

#[derive(PartialEq)]
enum Item {
    Name(String),
    Defines,
    /// Something that is already in Lark's spelling: a terminal, a bracket or an operator.
    Lark(String),
}

type Rules<'a> = Vec<(&'a str, &'a [Item])>;

/// Lark rules that define `start` as the grammar's `root`.
///
/// A rule that reaches no recursion becomes a terminal, which llguidance matches far faster.
pub fn to_lark(source: &str, start: &str, limits: &mut Limits) -> Result<String, String> {
    let items = scan(source)?;
    let rules = split_rules(&items)?;
    let regular = regular_rules(&rules);
    let indices: HashMap<_, _> = rules.iter().enumerate().map(|(i, rule)| (rule.0, i)).collect();
    let rename = |name: &str| match indices.get(name) {
        Some(index) if regular.contains_key(name) => Ok(format!("EBNF{index}")),
        Some(index) => Ok(format!("ebnf{index}")),
        None => Err(format!("the rule `{name}` is not defined")),
    };
    let mut lark = format!("{start}: {}\n", rename("root")?);
    for (name, body) in &rules {
        let mut words = vec![format!("{}:", rename(name)?)];
        for item in body.iter().chain([&Item::Lark("\n".into())]) {
            let word = match item {
                Item::Name(name) => rename(name)?,
                Item::Lark(word) => word.clone(),
                Item::Defines => return Err("`::=` must follow the name of a rule".into()),
            };
            let opened = words.len() == 1 || matches!(words[words.len() - 1].as_str(), "(" | "|");
            if opened && matches!(word.as_str(), ")" | "|" | "\n") {
                words.push(literal(""));
            }
            words.push(word);
        }
        limits.check_operators(words.iter().filter(|word| word.starts_with(OPERATORS)).count())?;
        lark += &words.join(" ");
    }
    Ok(lark)
}

fn split_rules(items: &[Item]) -> Result<Rules<'_>, String> {
    let mut rules = Vec::new();
    let mut rest = items;
    while !rest.is_empty() {
        let [Item::Name(name), Item::Defines, tail @ ..] = rest else {
            return Err("a rule must begin with `name ::=`".into());
        };
        let next = tail.windows(2).position(|pair| matches!(pair, [Item::Name(_), Item::Defines]));
        let body;
        (body, rest) = tail.split_at(next.unwrap_or(tail.len()));
        rules.push((name.as_str(), body));
    }
    Ok(rules)
}

/// The rules that use only other such rules, with their sizes once those are expanded. Large ones
/// are left out, because the cost of a terminal grows with the square of its size.
fn regular_rules<'a>(rules: &Rules<'a>) -> HashMap<&'a str, usize> {
    const MAX_DEPTH: usize = 16;
    const MAX_ITEMS: usize = 4096;
    (0..MAX_DEPTH).fold(HashMap::new(), |known, _| {
        let size = |item: &Item| match item {
            Item::Name(name) => known.get(name.as_str()).map(|size| size + 1),
            _ => Some(1),
        };
        let sized = |(name, body): &(&'a str, &[Item])| {
            Some((*name, body.iter().map(size).sum::<Option<usize>>()?))
        };
        rules.iter().filter_map(sized).filter(|(_, size)| *size <= MAX_ITEMS).collect()
    })
}

fn scan(source: &str) -> Result<Vec<Item>, String> {
    let is_name = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    let mut chars = source.chars().peekable();
    let mut items = Vec::new();
    while let Some(c) = chars.next() {
        items.push(match c {
            '#' => {
                chars.find(|&c| c == '\n');
                continue;
            }
            c if c.is_whitespace() => continue,
            ':' if chars.next() == Some(':') && chars.next() == Some('=') => Item::Defines,
            '"' => Item::Lark(literal(&enclosed(&mut chars, '"', |c, _| c.into())?)),
            '[' => {
                let class = enclosed(&mut chars, ']', |c, escaped| match c {
                    '^' | '-' if !escaped => c.into(),
                    _ => format!("\\x{{{:x}}}", c as u32),
                })?;
                Item::Lark(format!("/[{class}]/"))
            }
            '{' => {
                let bounds = enclosed(&mut chars, '}', |c, _| c.into())?;
                if !bounds.chars().all(|c| c.is_ascii_digit() || matches!(c, ',' | ' ')) {
                    return Err("a repetition must look like `{2,5}`".into());
                }
                Item::Lark(format!("{{{bounds}}}"))
            }
            '.' => Item::Lark("/(?s:.)/".into()),
            '(' | ')' | '|' | '*' | '+' | '?' => Item::Lark(c.into()),
            c if is_name(&c) => {
                let rest = std::iter::from_fn(|| chars.next_if(is_name));
                Item::Name([c].into_iter().chain(rest).collect())
            }
            c => return Err(format!("unexpected {c:?}")),
        });
    }
    Ok(items)
}

/// Reads up to `close`. `spell` gets each character, and whether it was written as an escape.
fn enclosed(
    chars: &mut Peekable<Chars>,
    close: char,
    spell: impl Fn(char, bool) -> String,
) -> Result<String, String> {
    let mut text = String::new();
    loop {
        match chars.next().ok_or_else(|| format!("a closing `{close}` is missing"))? {
            c if c == close => return Ok(text),
            '\\' => text += &spell(escape(chars).ok_or("an escape is not valid")?, true),
            c => text += &spell(c, false),
        }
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

//! Translates GBNF, the dialect of SGLang's `ebnf` field, into llguidance's Lark.

mod lexemes;
mod order;
mod scan;

use std::{collections::HashMap, iter::Peekable, slice::Iter};

use self::{
    lexemes::{Lexemes, Symbol},
    scan::{Item, scan},
};
use super::{
    rules::{Rules, literal, repeated},
    terms::{Node, Term, Terms},
};

type Items<'a> = Peekable<Iter<'a, Item>>;

/// Defines the rules of `source`, and returns the one for its `root`.
pub fn define(source: &str, rules: &mut Rules) -> Result<String, String> {
    let items = scan(source)?;
    let sources = split_rules(&items)?;
    let mut numbers = HashMap::new();
    for (number, (name, _)) in sources.iter().enumerate() {
        if numbers.insert(*name, number).is_some() {
            return Err(format!("the rule `{name}` is defined twice"));
        }
    }
    let lexemes = Lexemes::new(&mut rules.terms, sources.len());
    let mut reader = Reader { sources: &sources, numbers, mentions: HashMap::new(), lexemes };
    let root = reader.rule("root")?;
    sources.iter().try_for_each(|(name, _)| reader.rule(name).map(drop))?;
    let symbols = reader.lexemes.divide(root, |rule| sources[rule].0)?;

    let mention = |number: usize, rules: &mut Rules| match symbols[number] {
        Symbol::Lexeme(term) => rules.lexeme(term),
        _ => format!("ebnf{number}"),
    };
    for (number, symbol) in symbols.iter().enumerate() {
        let parts: Vec<_> = symbol.parts().iter().map(|&part| mention(part, rules)).collect();
        let alternatives = match *symbol {
            Symbol::Lexeme(_) => continue,
            Symbol::Sequence(_) if parts.is_empty() => vec![literal("")],
            Symbol::Sequence(_) => vec![parts.join(" ")],
            Symbol::Either(_) => parts,
            Symbol::Repeat(_, min, max) => vec![repeated(&parts[0], min, max)],
        };
        rules.define(&format!("ebnf{number}"), &alternatives);
    }
    Ok(mention(0, rules))
}

fn split_rules(items: &[Item]) -> Result<Vec<(&str, &[Item])>, String> {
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

/// Reads rules into terms.
struct Reader<'a, 't> {
    sources: &'a [(&'a str, &'a [Item])],
    numbers: HashMap<&'a str, usize>,
    /// What stands for each rule that has been begun.
    mentions: HashMap<usize, Term>,
    lexemes: Lexemes<'t>,
}

impl Reader<'_, '_> {
    fn terms(&mut self) -> &mut Terms {
        self.lexemes.terms
    }

    /// A rule that reaches no recursion stands for itself, since llguidance's lexer is far faster
    /// than its parser.
    fn rule(&mut self, name: &str) -> Result<Term, String> {
        let number =
            *self.numbers.get(name).ok_or_else(|| format!("the rule `{name}` is not defined"))?;
        if let Some(&known) = self.mentions.get(&number) {
            return Ok(known);
        }
        let by_number = self.terms().add(Node::Rule(number));
        self.mentions.insert(number, by_number);
        let items = self.sources[number].1;
        let is_operator = |item: &&Item| matches!(item, Item::Open | Item::Repeat(..));
        self.terms().fuel.spend_on_operators(items.iter().filter(is_operator).count())?;
        let mut items = items.iter().peekable();
        let written = self.alternatives(&mut items)?;
        if items.next().is_some() {
            return Err(format!("the rule `{name}` has a `)` too many"));
        }
        let body = match self.tail_calls(written, by_number) {
            (Term::NOTHING, _) => written,
            (_, Term::NOTHING) => return Err(format!("the rule `{name}` can never end")),
            (again, last) => {
                let parts = [self.terms().repeat(again, 0, None), last];
                self.terms().sequence(&parts)
            }
        };
        self.lexemes.bodies[number] = body;
        let mention = if self.lexemes.may_be_lexeme(body) { body } else { by_number };
        self.mentions.insert(number, mention);
        Ok(mention)
    }

    /// Divides `term` into what comes before `rule` where that ends it, and the rest. A rule that ends
    /// in itself is a repetition, and as a recursion it would cost the parser more with every step.
    fn tail_calls(&mut self, term: Term, rule: Term) -> (Term, Term) {
        let (before, branches) = match &*self.terms().node(term) {
            _ if term == rule => return (Term::EMPTY, Term::NOTHING),
            _ if self.lexemes.may_be_lexeme(term) => return (Term::NOTHING, term),
            Node::Either(branches) => (Term::EMPTY, branches.clone()),
            &Node::Repeat(part, 0, Some(1)) => (Term::EMPTY, vec![part, Term::EMPTY]),
            Node::Sequence(parts) if let Some((last, before)) = parts.split_last() => {
                (self.terms().sequence(before), vec![*last])
            }
            _ => return (Term::NOTHING, term),
        };
        let (again, last): (Vec<_>, Vec<_>) =
            branches.into_iter().map(|branch| self.tail_calls(branch, rule)).unzip();
        let divided = [again, last].map(|branches| {
            let parts = [before, self.terms().either(&branches)];
            self.terms().sequence(&parts)
        });
        if divided[0] == Term::NOTHING { (Term::NOTHING, term) } else { divided.into() }
    }

    fn alternatives(&mut self, items: &mut Items) -> Result<Term, String> {
        let (mut branches, mut parts) = (Vec::new(), Vec::new());
        while let Some(item) = items.next_if(|item| !matches!(item, Item::Close)) {
            let part = match item {
                Item::Name(name) => self.rule(name)?,
                Item::Text(text) => self.terms().text(text),
                Item::Class(class) => self.terms().class(class),
                Item::Open => {
                    let group = self.alternatives(items)?;
                    items.next().ok_or("a closing `)` is missing")?;
                    group
                }
                &Item::Repeat(min, max) => {
                    let part = parts.pop().ok_or("a repetition has nothing to repeat")?;
                    self.terms().repeat(part, min, max)
                }
                Item::Bar => {
                    branches.push(self.terms().sequence(&std::mem::take(&mut parts)));
                    continue;
                }
                Item::Defines | Item::Close => {
                    return Err("`::=` must follow the name of a rule".into());
                }
            };
            parts.push(part);
        }
        branches.push(self.terms().sequence(&parts));
        Ok(self.terms().either(&branches))
    }
}

//! Divides a grammar between llguidance's lexer and its parser, without changing what it means.
//!
//! GBNF has no lexer. llguidance's goes on for as long as any lexeme that may come can, so in
//! `[a-z]+ "s"` the first would take the `s` and never end. Single characters are always safe, and
//! slow. So every regular part begins as one lexeme, and is split into its own parts only if it could
//! run on past a place where the parser needs a lexeme to end.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::order::{Order, Places};
use crate::text::grammar::terms::{Node, Term, Terms, class_of};

/// The cost of a lexeme grows with the square of its size.
const MAX_LEXEME_SIZE: usize = 4096;

/// With no proof of safety after this much work, every lexeme is split into characters.
const PROOF_FUEL: u64 = 3_000_000;

/// A part of the grammar, whose own parts are numbers of symbols. The root is the first. Each place
/// where a lexeme is used has a symbol of its own.
pub enum Symbol {
    Lexeme(Term),
    Sequence(Vec<usize>),
    Either(Vec<usize>),
    Repeat(usize, u32, Option<u32>),
}

impl Symbol {
    pub fn parts(&self) -> &[usize] {
        match self {
            Self::Lexeme(_) => &[],
            Self::Sequence(parts) | Self::Either(parts) => parts,
            Self::Repeat(part, ..) => std::slice::from_ref(part),
        }
    }
}

/// A bit for each ASCII character. The last also stands for all others: the lexer reads bytes, so it
/// cannot tell apart two characters that begin alike.
type Initials = u128;

#[derive(Clone, Copy)]
struct Facts {
    may_be_empty: bool,
    initials: Initials,
    /// With its parts expanded.
    size: usize,
}

pub struct Lexemes<'t> {
    pub terms: &'t mut Terms,
    /// For each rule.
    pub bodies: Vec<Term>,
    facts: HashMap<Term, Facts>,
    split: HashSet<Term>,
}

impl<'t> Lexemes<'t> {
    pub fn new(terms: &'t mut Terms, rules: usize) -> Self {
        let bodies = vec![Term::NOTHING; rules];
        Self { terms, bodies, facts: HashMap::new(), split: HashSet::new() }
    }

    pub fn may_be_lexeme(&mut self, term: Term) -> bool {
        self.facts(term).size <= MAX_LEXEME_SIZE
    }

    pub fn divide<'n>(
        &mut self,
        root: Term,
        name: impl Fn(usize) -> &'n str,
    ) -> Result<Vec<Symbol>, String> {
        if root == Term::NOTHING {
            return Err("it matches no text".into());
        }
        let deadline = self.terms.fuel.spent + PROOF_FUEL;
        loop {
            let (mut symbols, mut numbers) = (Vec::new(), HashMap::new());
            self.add_symbol(root, &mut symbols, &mut numbers);
            let can_end = self.fixpoint(&symbols, |_, term| term != Term::NOTHING)?;
            let endless = numbers.iter().filter_map(|(&term, &at)| match *self.terms.node(term) {
                Node::Rule(rule) if !can_end[at] => Some(rule),
                _ => None,
            });
            if let Some(rule) = endless.max() {
                return Err(format!("the rule `{}` can never end", name(rule)));
            }
            let lexemes = symbols.iter().filter_map(|symbol| match symbol {
                Symbol::Lexeme(term) => Some(*term),
                _ => None,
            });
            let lexemes: BTreeSet<_> = lexemes.filter(|&it| !self.is_character(it)).collect();
            let may_be_empty =
                self.fixpoint(&symbols, |this, term| this.facts(term).may_be_empty)?;
            let order = Order::new(&symbols, may_be_empty);
            let too_long = self.overrunning(order, deadline).unwrap_or_else(|| lexemes.clone());
            self.terms.fuel.check()?;
            if too_long.is_empty() {
                lexemes.into_iter().try_for_each(|term| self.terms.check_ambiguity(term))?;
                return Ok(symbols);
            }
            self.split.extend(too_long);
        }
    }

    fn add_symbol(
        &mut self,
        term: Term,
        symbols: &mut Vec<Symbol>,
        numbers: &mut HashMap<Term, usize>,
    ) -> usize {
        if let Some(&known) = numbers.get(&term) {
            return known;
        }
        let number = symbols.len();
        symbols.push(Symbol::Lexeme(term));
        if term != Term::EMPTY && self.may_be_lexeme(term) && !self.split.contains(&term) {
            return number;
        }
        numbers.insert(term, number);
        let node = self.terms.node(term);
        let parts = match &*node {
            Node::Rule(rule) => vec![self.bodies[*rule]],
            Node::Listed(words) if words.len() > 1 => {
                words.iter().map(|word| self.terms.text(word)).collect()
            }
            Node::Listed(words) => {
                let chars = words.iter().flat_map(|word| word.chars());
                chars.map(|c| self.terms.class(&class_of(&[(c, c)]))).collect()
            }
            node => node.parts(),
        };
        let parts: Vec<_> =
            parts.into_iter().map(|part| self.add_symbol(part, symbols, numbers)).collect();
        symbols[number] = match *node {
            Node::Repeat(_, min, max) => Symbol::Repeat(parts[0], min, max),
            Node::Either(_) => Symbol::Either(parts),
            Node::Listed(ref words) if words.len() > 1 => Symbol::Either(parts),
            _ => Symbol::Sequence(parts),
        };
        number
    }

    /// Says of each symbol whether it can be written with only the lexemes that pass `test`.
    fn fixpoint(
        &mut self,
        symbols: &[Symbol],
        test: impl Fn(&mut Self, Term) -> bool,
    ) -> Result<Vec<bool>, String> {
        let (mut holds, mut has_changed) = (vec![false; symbols.len()], true);
        while std::mem::take(&mut has_changed) {
            for (number, symbol) in symbols.iter().enumerate().rev() {
                let holds_now = match *symbol {
                    Symbol::Lexeme(term) => test(self, term),
                    Symbol::Sequence(ref parts) => parts.iter().all(|&part| holds[part]),
                    Symbol::Either(ref parts) => parts.iter().any(|&part| holds[part]),
                    Symbol::Repeat(part, min, _) => min == 0 || holds[part],
                };
                has_changed |= std::mem::replace(&mut holds[number], holds_now) != holds_now;
            }
            self.terms.fuel.spend(symbols.len());
            self.terms.fuel.check()?;
        }
        Ok(holds)
    }

    /// The lexemes that could run on where they or others must end, or `None` at the `deadline`.
    /// It visits every set of lexemes that the parser might expect at once.
    fn overrunning(&mut self, mut order: Order, deadline: u64) -> Option<BTreeSet<Term>> {
        let (mut too_long, mut verdicts) = (BTreeSet::new(), HashMap::new());
        let mut unvisited = vec![order.beginnings(&[0], self.terms)];
        let mut seen = HashSet::new();
        while let Some(expected) = unvisited.pop() {
            for &(place, ending) in &expected {
                self.terms.fuel.spend(expected.len());
                if self.terms.fuel.spent > deadline || self.terms.fuel.check().is_err() {
                    return None;
                }
                let mut next = Places::clone(&order.followers(place, self.terms));
                let initials = next.iter().fold(0, |all, &(_, it)| all | self.facts(it).initials);
                for &(rivals_place, rival) in &expected {
                    if self.facts(ending).initials & self.facts(rival).initials == 0 {
                        continue;
                    }
                    let &mut (overruns, may_tie) = verdicts
                        .entry((ending, initials, rival))
                        .or_insert_with(|| self.compare(ending, initials, rival));
                    too_long.extend(overruns.then_some(rival));
                    if may_tie {
                        let more = order.followers(rivals_place, self.terms);
                        self.terms.fuel.spend(more.len());
                        next.extend(more.iter());
                    }
                }
                if seen.insert(next.clone()) {
                    unvisited.push(next);
                }
            }
        }
        Some(too_long)
    }

    /// Whether `rival` can match a text of `ending` and then one of `next`, and whether it can match
    /// just such a text.
    fn compare(&mut self, ending: Term, next: Initials, rival: Term) -> (bool, bool) {
        let ending = self.terms.all_except(&[ending], Term::EMPTY);
        let range = |bit: u8| (bit.into(), if bit == 127 { char::MAX } else { bit.into() });
        let next: Vec<_> = (0..128).filter(|bit| next >> bit & 1 == 1).map(range).collect();
        let longer = [ending, self.terms.class(&class_of(&next)), Term::ANY];
        let longer = self.terms.sequence(&longer);
        let is_character = self.is_character(rival);
        let mut may_match = |texts| {
            let both = self.terms.all(&[texts, rival]);
            self.terms.is_empty(both) != Some(true)
        };
        (!is_character && may_match(longer), may_match(ending))
    }

    fn is_character(&self, term: Term) -> bool {
        match &*self.terms.node(term) {
            Node::Listed(words) => words.iter().all(|word| word.chars().nth(1).is_none()),
            node => matches!(node, Node::Class(_)),
        }
    }

    fn facts(&mut self, term: Term) -> Facts {
        if let Some(&known) = self.facts.get(&term) {
            return known;
        }
        let node = self.terms.node(term);
        let parts: Vec<_> = node.parts().into_iter().map(|part| self.facts(part)).collect();
        let union = |parts: &[Facts]| parts.iter().fold(0, |all, part| all | part.initials);
        let bits = |first: char, last: char| {
            let [first, last] = [first, last].map(|c| u32::from(c).min(127));
            Initials::MAX << first & Initials::MAX >> (127 - last)
        };
        let (may_be_empty, initials) = match &*node {
            Node::Listed(words) => {
                let initials = words.iter().filter_map(|word| word.chars().next());
                (words.contains(""), initials.fold(0, |all, c| all | bits(c, c)))
            }
            Node::Class(ranges) => (false, ranges.iter().fold(0, |all, r| all | bits(r.0, r.1))),
            Node::Sequence(_) => match parts.iter().position(|part| !part.may_be_empty) {
                Some(solid) => (false, union(&parts[..=solid])),
                None => (true, union(&parts)),
            },
            Node::Repeat(_, 0, _) => (true, union(&parts)),
            _ => (parts.iter().any(|part| part.may_be_empty), union(&parts)),
        };
        let own_size = match &*node {
            Node::Rule(_) => usize::MAX,
            // A sequence holds a copy of each literal in it.
            Node::Listed(words) => 1 + words.iter().map(String::len).max().unwrap_or(0) / 64,
            _ => 1,
        };
        let size = parts.iter().fold(own_size, |size, part| size.saturating_add(part.size));
        *self.facts.entry(term).or_insert(Facts { may_be_empty, initials, size })
    }
}

//! Which of a grammar's lexemes may come first, and which may follow each.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    rc::Rc,
};

use super::lexemes::Symbol;
use crate::text::grammar::terms::{Term, Terms};

/// Lexemes, each with the number of its symbol.
pub type Places = BTreeSet<(usize, Term)>;

pub struct Order<'a> {
    symbols: &'a [Symbol],
    may_be_empty: Vec<bool>,
    /// For each symbol, those that it is a part of, with its place among their parts.
    users: Vec<Vec<(usize, usize)>>,
    followers: HashMap<usize, Rc<Places>>,
}

impl<'a> Order<'a> {
    pub fn new(symbols: &'a [Symbol], may_be_empty: Vec<bool>) -> Self {
        let mut users = vec![Vec::new(); symbols.len()];
        for (user, symbol) in symbols.iter().enumerate() {
            symbol.parts().iter().enumerate().for_each(|(at, &part)| users[part].push((user, at)));
        }
        Self { symbols, may_be_empty, users, followers: HashMap::new() }
    }

    /// The lexemes that any of `symbols` may begin with. The work is charged to `terms`.
    pub fn beginnings(&self, symbols: &[usize], terms: &mut Terms) -> Places {
        let (mut places, mut seen, mut unvisited) =
            (Places::new(), HashSet::new(), symbols.to_vec());
        while let Some(number) = unvisited.pop() {
            terms.fuel.spend(1);
            match &self.symbols[number] {
                _ if !seen.insert(number) => {}
                Symbol::Lexeme(term) => _ = places.insert((number, *term)),
                Symbol::Sequence(parts) => unvisited.extend(self.leading(parts)),
                symbol => unvisited.extend(symbol.parts()),
            }
        }
        places
    }

    pub fn followers(&mut self, symbol: usize, terms: &mut Terms) -> Rc<Places> {
        if let Some(known) = self.followers.get(&symbol) {
            return known.clone();
        }
        let (mut next, mut seen, mut ended) = (Vec::new(), HashSet::new(), vec![symbol]);
        while let Some(part) = ended.pop() {
            terms.fuel.spend(self.users[part].len());
            for &(user, at) in &self.users[part] {
                let later = match &self.symbols[user] {
                    Symbol::Sequence(parts) => self.leading(&parts[at + 1..]),
                    Symbol::Repeat(_, _, max) if *max != Some(1) => {
                        next.push(part);
                        &[]
                    }
                    _ => &[],
                };
                next.extend(later);
                if later.iter().all(|&part| self.may_be_empty[part]) && seen.insert(user) {
                    ended.push(user);
                }
            }
        }
        let followers = Rc::new(self.beginnings(&next, terms));
        self.followers.insert(symbol, followers.clone());
        followers
    }

    /// The parts of a sequence up to and with the first that cannot be empty.
    fn leading<'p>(&self, parts: &'p [usize]) -> &'p [usize] {
        parts.iter().position(|&part| !self.may_be_empty[part]).map_or(parts, |at| &parts[..=at])
    }
}

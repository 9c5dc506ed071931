//! Sets of texts, as regular expressions with intersection and complement.
//!
//! Patterns, schemas and GBNF rules are all read into [`Terms`], which stores each distinct term once.
//! That lets a term be combined with others, tested for emptiness and spelled as JSON before it
//! becomes one of llguidance's terminals.

mod automaton;
mod pattern;
mod spelling;

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

pub use self::spelling::{Escapes, digit_range};
use super::limits::Fuel;

/// A term's parts always come before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub(super) usize);

impl Term {
    pub const NOTHING: Self = Self(0);
    /// Only the empty text.
    pub const EMPTY: Self = Self(1);
    /// Any one code point.
    pub const CHAR: Self = Self(2);
    pub const ANY: Self = Self(3);
}

pub type Words = BTreeSet<String>;

#[derive(PartialEq, Eq, Hash)]
pub enum Node {
    Listed(Words),
    /// Sorted ranges of code points.
    Class(Vec<(char, char)>),
    /// Text that needs no further spelling, such as a number's. It matches something, and has no `/`.
    Regex(String),
    Sequence(Vec<Term>),
    /// derivre panics at two branches that are one text cut into different literals. Following each
    /// branch with the empty text makes it join them.
    Either(Vec<Term>),
    /// In all of the first, which are at least one, and not in the second.
    All(Vec<Term>, Term),
    Repeat(Term, u32, Option<u32>),
    /// A GBNF rule that is not regular, by its number.
    Rule(usize),
}

impl Node {
    pub fn parts(&self) -> Vec<Term> {
        match self {
            Self::Sequence(parts) | Self::Either(parts) => parts.clone(),
            Self::All(parts, except) => [parts, &[*except][..]].concat(),
            Self::Repeat(part, ..) => vec![*part],
            _ => Vec::new(),
        }
    }
}

pub struct Terms {
    pub fuel: Fuel,
    nodes: Vec<Rc<Node>>,
    ids: HashMap<Rc<Node>, Term>,
    /// Only a term with an intersection in it can be empty without being [`Term::NOTHING`].
    may_be_empty: Vec<bool>,
    emptiness: HashMap<Term, Option<bool>>,
    remembered: HashMap<String, Result<Term, String>>,
    spellings: HashMap<(Term, Escapes), Term>,
}

impl Terms {
    pub fn new(fuel: Fuel) -> Self {
        let mut terms = Self {
            fuel,
            nodes: Vec::new(),
            ids: HashMap::new(),
            may_be_empty: Vec::new(),
            emptiness: HashMap::new(),
            remembered: HashMap::new(),
            spellings: HashMap::new(),
        };
        terms.listed(Words::new());
        terms.text("");
        terms.add(Node::Class(vec![('\0', char::MAX)]));
        terms.add(Node::Repeat(Term::CHAR, 0, None));
        terms
    }

    pub fn node(&self, term: Term) -> Rc<Node> {
        self.nodes[term.0].clone()
    }

    pub fn is_listed(&self, term: Term) -> bool {
        matches!(*self.nodes[term.0], Node::Listed(_))
    }

    /// `terms` and all that they are made of, each after its parts.
    pub fn with_parts(&self, terms: &[Term]) -> BTreeSet<Term> {
        let (mut found, mut unvisited) = (BTreeSet::new(), terms.to_vec());
        while let Some(term) = unvisited.pop() {
            if found.insert(term) {
                unvisited.extend(self.nodes[term.0].parts());
            }
        }
        found
    }

    pub fn add(&mut self, node: Node) -> Term {
        let parts = node.parts();
        self.fuel.spend(match &node {
            Node::Listed(words) => 2 + words.iter().map(|word| 1 + word.len() / 8).sum::<usize>(),
            Node::Class(ranges) => 2 + ranges.len(),
            Node::Regex(regex) => 2 + regex.len() / 2,
            _ => 2 + parts.len(),
        });
        if let Some(&known) = self.ids.get(&node) {
            return known;
        }
        let may_be_empty =
            matches!(node, Node::All(..)) || parts.iter().any(|part| self.may_be_empty[part.0]);
        let (term, node) = (Term(self.nodes.len()), Rc::new(node));
        self.may_be_empty.push(may_be_empty);
        self.nodes.push(node.clone());
        self.ids.insert(node, term);
        term
    }

    /// Calls `make` once for each `key`. Tools repeat the same few patterns and numbers.
    pub fn remembered(
        &mut self,
        key: String,
        make: impl FnOnce(&mut Self) -> Result<Term, String>,
    ) -> Result<Term, String> {
        if let Some(known) = self.remembered.get(&key) {
            return known.clone();
        }
        let made = make(self);
        self.remembered.insert(key, made.clone());
        made
    }

    pub fn listed(&mut self, words: Words) -> Term {
        self.add(Node::Listed(words))
    }

    pub fn text(&mut self, text: &str) -> Term {
        self.listed([text.to_owned()].into())
    }

    pub fn regex(&mut self, regex: impl Into<String>) -> Term {
        self.add(Node::Regex(regex.into()))
    }

    pub fn class(&mut self, class: &ClassUnicode) -> Term {
        match class.ranges() {
            [] => Term::NOTHING,
            ranges => self.add(Node::Class(ranges.iter().map(|r| (r.start(), r.end())).collect())),
        }
    }

    pub fn sequence(&mut self, parts: &[Term]) -> Term {
        let parts: Vec<_> = parts.iter().copied().filter(|&part| part != Term::EMPTY).collect();
        match parts[..] {
            _ if parts.contains(&Term::NOTHING) => Term::NOTHING,
            [] => Term::EMPTY,
            [only] => only,
            _ => self.add(Node::Sequence(parts)),
        }
    }

    pub fn either(&mut self, branches: &[Term]) -> Term {
        let branches: BTreeSet<_> = branches.iter().filter(|&&b| b != Term::NOTHING).collect();
        match branches.first() {
            None => return Term::NOTHING,
            Some(&&only) if branches.len() == 1 => return only,
            _ => {}
        }
        let flattened = branches.into_iter().flat_map(|&branch| match &*self.nodes[branch.0] {
            Node::Either(inner) => inner.clone(),
            _ => vec![branch],
        });
        let (mut words, mut ranges, mut others) = (Words::new(), Vec::new(), Vec::new());
        for branch in flattened.collect::<BTreeSet<_>>() {
            match &*self.nodes[branch.0] {
                Node::Listed(listed) => words.extend(listed.iter().cloned()),
                Node::Class(class) => ranges.extend(class),
                _ => others.push(branch),
            }
        }
        // derivre panics at a character that is both in a class and a branch of its own.
        if !ranges.is_empty() {
            words.retain(|word| word.parse().map(|c: char| ranges.push((c, c))).is_err());
            others.push(self.class(&class_of(&ranges)));
        }
        if !words.is_empty() {
            others.push(self.listed(words));
        }
        if let [only] = others[..] { only } else { self.add(Node::Either(others)) }
    }

    pub fn repeat(&mut self, part: Term, min: u32, max: Option<u32>) -> Term {
        match (part, min, max) {
            _ if max.is_some_and(|max| max < min) => Term::NOTHING,
            (Term::EMPTY, ..) | (_, _, Some(0)) | (Term::NOTHING, 0, _) => Term::EMPTY,
            (Term::NOTHING, ..) | (_, 1, Some(1)) => part,
            (_, 0 | 1, Some(max @ 2..)) if let Some(full) = self.unsplittable(part) => {
                let before = self.repeat(full, 0, Some(max - 1));
                let some = self.sequence(&[before, part]);
                self.repeat(some, min, Some(1))
            }
            (_, 0 | 1, None) => {
                let part = self.unrepeated(part);
                self.add(Node::Repeat(part, min, max))
            }
            _ => self.add(Node::Repeat(part, min, max)),
        }
    }

    /// `(a+ | b)*` is `(a | b)*`, which matches each text in one way. This gives what is to be repeated.
    fn unrepeated(&mut self, term: Term) -> Term {
        match &*self.node(term) {
            &Node::Repeat(part, 1, None) => part,
            &Node::Repeat(part, 0, None) => self.either(&[part, Term::EMPTY]),
            Node::Either(branches) => {
                let branches: Vec<_> = branches.iter().map(|&it| self.unrepeated(it)).collect();
                self.either(&branches)
            }
            _ => term,
        }
    }

    /// `(\w{1,20} ?){1,100}`, the usual way to count words, can divide a word anywhere, and a matcher
    /// has to follow every division. For such a `group`, this is the part of it that ends only when
    /// it is full or at a separator. No text needs another division.
    fn unsplittable(&mut self, group: Term) -> Option<Term> {
        let Node::Sequence(parts) = &*self.node(group) else { return None };
        let &[word, gap] = &parts[..] else { return None };
        let (&Node::Repeat(letter, 1, longest), &Node::Repeat(separator, 0, most)) =
            (&*self.node(word), &*self.node(gap))
        else {
            return None;
        };
        let separators = self.repeat(separator, 1, most);
        let separated = self.sequence(&[word, separators]);
        let full = longest.map_or(Term::NOTHING, |n| self.repeat(letter, n, Some(n)));
        Some(self.either(&[separated, full]))
    }

    /// The texts that `term` does not have.
    pub fn not(&mut self, term: Term) -> Term {
        match &*self.node(term) {
            Node::All(parts, except) if parts[..] == [Term::ANY] => *except,
            _ => self.all_except(&[], term),
        }
    }

    pub fn all(&mut self, parts: &[Term]) -> Term {
        self.all_except(parts, Term::NOTHING)
    }

    pub fn all_except(&mut self, parts: &[Term], except: Term) -> Term {
        let (mut unread, mut parts, mut excepted) = (parts.to_vec(), Vec::new(), vec![except]);
        let (mut shortest, mut longest) = (0, None);
        while let Some(part) = unread.pop() {
            match &*self.nodes[part.0] {
                Node::All(inner, except) => {
                    unread.extend(inner);
                    excepted.push(*except);
                }
                // llguidance skips most of the vocabulary only in a plain repetition.
                &Node::Repeat(Term::CHAR, min, max) => {
                    (shortest, longest) = (min.max(shortest), max.into_iter().chain(longest).min());
                }
                _ => parts.push(part),
            }
        }
        let (length, except) = (self.repeat(Term::CHAR, shortest, longest), self.either(&excepted));
        if length != Term::ANY || parts.is_empty() {
            parts.push(length);
        }
        parts.sort_unstable();
        parts.dedup();
        match parts[..] {
            _ if except == Term::ANY || parts.contains(&except) => return Term::NOTHING,
            [only] if except == Term::NOTHING => return only,
            _ => {}
        }
        for &part in &parts {
            if let Node::Listed(words) = &*self.node(part) {
                let kept = self.among_all(words, &parts, except);
                return self.listed(kept);
            }
        }
        self.add(Node::All(parts, except))
    }

    /// `term` between two texts. An exception stays outermost, where llguidance can see past it.
    pub fn enclosed(&mut self, before: &str, term: Term, after: &str) -> Term {
        if let Node::All(parts, except) = &*self.node(term) {
            let parts = parts.iter().map(|&part| self.enclosed(before, part, after)).collect();
            let except = self.enclosed(before, *except, after);
            return self.add(Node::All(parts, except));
        }
        let parts = [self.text(before), term, self.text(after)];
        self.sequence(&parts)
    }
}

pub fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

/// A regular expression for one character in `ranges`.
pub fn class_regex(ranges: &[(char, char)]) -> String {
    let range = |&(first, last): &(char, char)| {
        format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last))
    };
    format!("[{}]", ranges.iter().map(range).collect::<String>())
}

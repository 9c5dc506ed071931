//! Answers questions about a term by running it in derivre, the engine of llguidance's lexer.

use std::collections::{BTreeSet, HashMap, HashSet};

use llguidance::derivre::{
    AlphabetInfo, ExprRef, RegexAst, RegexBuilder,
    raw::{DerivCache, ExprSet, RelevanceCache},
};

use super::{Node, Term, Terms, Words, class_regex};

/// The fuel for one search for a text in a term.
const SEARCH_FUEL: u64 = 300_000;

/// A mask takes up to a few thousand steps that are new, so one step may cost only this much.
const MAX_STEP_COST: u64 = 500;

/// How far a term is followed in search of a costly step, and with how many characters.
const PROBE_STEPS: usize = 256;
const PROBE_CHARS: usize = 64;

struct Automaton {
    start: ExprRef,
    exprs: ExprSet,
    derivatives: DerivCache,
}

impl Automaton {
    fn after(&mut self, state: ExprRef, text: &str) -> ExprRef {
        text.bytes().fold(state, |at, byte| self.derivatives.derivative(&mut self.exprs, at, byte))
    }
}

impl Terms {
    /// `None` if it costs too much to tell.
    pub fn is_empty(&mut self, term: Term) -> Option<bool> {
        let is_all_but_some_words = matches!(&*self.node(term), Node::All(parts, except)
            if parts[..] == [Term::ANY] && self.is_listed(*except));
        if !self.may_be_empty[term.0] || is_all_but_some_words {
            return Some(term == Term::NOTHING);
        }
        if let Some(&known) = self.emptiness.get(&term) {
            return known;
        }
        let is_empty = self.run(term, |Automaton { start, exprs, .. }| {
            let has_text = RelevanceCache::new().is_non_empty_limited(exprs, *start, SEARCH_FUEL);
            has_text.ok().map(|has_text| !has_text)
        });
        *self.emptiness.entry(term).or_insert(is_empty.flatten())
    }

    /// Those of `words` that `term` has.
    pub fn among(&mut self, words: &Words, term: Term) -> Words {
        self.fuel.spend(1 + words.len());
        match &*self.node(term) {
            _ if term == Term::ANY || words.is_empty() => words.clone(),
            Node::Listed(listed) => words & listed,
            Node::All(parts, except) => self.among_all(words, parts, *except),
            _ => {
                let kept = self.run(term, |automaton| {
                    let mut matches = |word: &str| {
                        let end = automaton.after(automaton.start, word);
                        automaton.exprs.is_nullable(end)
                    };
                    words.iter().filter(|word| matches(word)).cloned().collect()
                });
                kept.unwrap_or_default()
            }
        }
    }

    pub(super) fn among_all(&mut self, words: &Words, parts: &[Term], except: Term) -> Words {
        let kept = words - &self.among(words, except);
        parts.iter().fold(kept, |kept, &part| self.among(&kept, part))
    }

    /// Fails for a term that matches one text in so many ways that its masks would run out of fuel.
    /// It walks through the term, always by the character that leaves the most of those ways open.
    pub fn check_ambiguity(&mut self, term: Term) -> Result<(), String> {
        let mut chars = BTreeSet::new();
        for part in self.with_parts(&[term]) {
            match &*self.node(part) {
                Node::Class(ranges) => chars.extend([ranges[0].0, ranges[ranges.len() - 1].1]),
                Node::Listed(words) => chars.extend(words.iter().flat_map(|word| word.chars())),
                _ => {}
            }
        }
        let chars: Vec<_> = chars.into_iter().take(PROBE_CHARS).map(String::from).collect();
        let is_cheap = self.run(term, |automaton| {
            let (mut state, mut seen) = (automaton.start, HashSet::from([ExprRef::NO_MATCH]));
            // A wide choice makes a few steps costly, and ambiguity makes most of them so.
            let mut excess = 0;
            for _ in 0..PROBE_STEPS {
                seen.insert(state);
                let (mut next, mut costliest) = (Vec::new(), 0);
                for text in &chars {
                    let cost = automaton.exprs.cost();
                    next.push(automaton.after(state, text));
                    costliest = costliest.max(automaton.exprs.cost() - cost);
                }
                excess += costliest.saturating_sub(MAX_STEP_COST);
                if excess > 16 * MAX_STEP_COST {
                    return false;
                }
                next.retain(|state| !seen.contains(state));
                match next.into_iter().max_by_key(|&state| automaton.exprs.get_weight(state)) {
                    Some(heaviest) => state = heaviest,
                    None => break,
                }
            }
            true
        });
        self.fuel.check()?;
        match is_cheap {
            Some(true) => Ok(()),
            _ => Err("its repetitions can match one text in too many ways".into()),
        }
    }

    /// `None` once the fuel has run out.
    fn run<T>(&mut self, term: Term, work: impl FnOnce(&mut Automaton) -> T) -> Option<T> {
        let (mut builder, mut built) = (RegexBuilder::new(), HashMap::new());
        for part in self.with_parts(&[term]) {
            let cost = builder.exprset().cost();
            let ast = ast(&self.node(part), |part| RegexAst::ExprRef(built[&part]));
            built.insert(part, builder.mk(&ast).ok()?);
            self.fuel.spend(10 + (builder.exprset().cost() - cost) as usize);
            self.fuel.check().ok()?;
        }
        let cost = builder.exprset().cost();
        // This also stops the simplifications that are meant only for building, as the lexer does.
        let (_, exprs, starts) =
            AlphabetInfo::from_exprset(builder.into_exprset(), &[built[&term]]);
        let (start, derivatives) = (starts[0], DerivCache::new());
        let mut automaton = Automaton { start, exprs, derivatives };
        let result = work(&mut automaton);
        // derivre counts next to nothing for a long literal.
        self.fuel
            .spend((automaton.exprs.cost() - cost) as usize + automaton.exprs.num_bytes() / 16);
        Some(result)
    }
}

fn ast(node: &Node, built: impl Fn(Term) -> RegexAst) -> RegexAst {
    let each = |parts: &[Term]| parts.iter().copied().map(&built).collect::<Vec<_>>();
    match node {
        Node::Listed(words) => RegexAst::Or(words.iter().cloned().map(RegexAst::Literal).collect()),
        Node::Class(ranges) => RegexAst::Regex(class_regex(ranges)),
        Node::Regex(regex) => RegexAst::Regex(regex.clone()),
        Node::Sequence(parts) => RegexAst::Concat(each(parts)),
        Node::Either(parts) => {
            let joined = |part| RegexAst::Concat(vec![part, RegexAst::EmptyString]);
            RegexAst::Or(each(parts).into_iter().map(joined).collect())
        }
        Node::All(parts, except) => {
            RegexAst::And([each(parts), vec![RegexAst::Not(built(*except).into())]].concat())
        }
        &Node::Repeat(part, min, max) => {
            RegexAst::Repeat(built(part).into(), min, max.unwrap_or(u32::MAX))
        }
        Node::Rule(_) => unreachable!("only regular terms are run"),
    }
}

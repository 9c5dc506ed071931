//! GBNF means what it says, wherever a greedy lexer would read it differently.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

#[test]
fn a_repetition_leaves_what_must_follow_it() {
    let source = "root ::= word \"s\" | \"(\" root \")\"\nword ::= [a-z]+";
    let constraint = constraint_for(&Format::Ebnf(source.into())).unwrap();
    let texts = ["cats", "((ss))", "cat", "(s)"];
    assert_eq!(
        texts.map(|text| follows(tiny(), constraint.clone(), text)),
        [true, true, false, false]
    );
}

#[test]
fn branches_may_spell_one_text_in_different_ways() {
    let source = r#"root ::= "a" "b" | "ab" | "a" [b] | [é中] | "中" | "中文""#;
    let constraint = constraint_for(&Format::Ebnf(source.into())).unwrap();
    assert!(["ab", "中", "中文"].iter().all(|text| follows(tiny(), constraint.clone(), text)));
}

#[test]
fn a_long_text_is_written_once_however_often_it_is_used() {
    let source = format!("root ::= {}\ntext ::= \"{}\"", "text ".repeat(100), "xy".repeat(5000));
    let reply = Reply { format: Some(&Format::Ebnf(source.clone())), ..Reply::default() };
    assert!(reply.grammar(&tiny().grammars).unwrap().unwrap().lark.len() < 2 * source.len());
}

#[test]
fn a_rule_that_can_never_end_is_refused() {
    let source = "root ::= \"a\" | \"b\" more\nmore ::= \"c\" more";
    let why = constraint_for(&Format::Ebnf(source.into())).err().unwrap();
    assert_eq!(why, "the rule `more` can never end");
}

/// A lexeme for each character would make a mask in a string many times slower.
#[test]
fn a_part_that_cannot_run_on_stays_one_lexeme() {
    let source = r#"root ::= string | "[" space (root ("," space root)*)? "]" space
        string ::= "\"" [^"]* "\"" space
        space ::= " "*"#;
    let reply = Reply { format: Some(&Format::Ebnf(source.into())), ..Reply::default() };
    let lark = reply.grammar(&tiny().grammars).unwrap().unwrap().lark;
    let repetitions = lark.lines().filter(|line| line.starts_with("ebnf") && line.ends_with('*'));
    assert_eq!(repetitions.count(), 1, "{lark}");
}

/// The last two begin with the same byte.
const ALPHABET: [&str; 4] = ["a", "b", "é", "è"];
const MAX_CHARS: usize = 4;
const RULES: [&str; 3] = ["root", "x", "y"];

type Texts = BTreeSet<String>;

/// An expression, and its short texts given those of each rule.
fn expression(rng: &mut Rng, depth: u32, rules: &[Texts]) -> (String, Texts) {
    let joined = |a: &Texts, b: &Texts| -> Texts {
        let pairs = a.iter().flat_map(|a| b.iter().map(move |b| format!("{a}{b}")));
        pairs.filter(|text| text.chars().count() <= MAX_CHARS).collect()
    };
    let letters = Vec::from_iter((0..rng.u8(1..3)).map(|_| ALPHABET[rng.usize(..4)].to_owned()));
    let choice = rng.u8(if depth == 0 { 0..3 } else { 1..8 });
    if choice < 3 {
        let (word, rule) = (letters.concat(), rng.usize(..RULES.len()));
        return match choice {
            0 => (format!("[{word}]"), letters.into_iter().collect()),
            1 => (format!("\"{word}\""), [word].into()),
            _ => (RULES[rule].into(), rules[rule].clone()),
        };
    }
    let [(a, firsts), (b, seconds)] = [(); 2].map(|()| expression(rng, depth - 1, rules));
    match choice {
        3 | 4 => (format!("{a} {b}"), joined(&firsts, &seconds)),
        5 => (format!("({a} | {b})"), &firsts | &seconds),
        _ => {
            let (operator, min, max) =
                [("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{1,2}", 1, 2)][rng.usize(..4)];
            let powers = std::iter::successors(Some([String::new()].into()), |texts| {
                Some(joined(texts, &firsts))
            });
            (format!("({a}){operator}"), powers.take(max + 1).skip(min).flatten().collect())
        }
    }
}

/// A grammar and its short texts, which are found by rereading it until they stop growing.
fn grammar(seed: u64) -> (String, Texts) {
    let mut texts = vec![Texts::new(); RULES.len()];
    loop {
        let rng = &mut Rng::with_seed(seed);
        let rules = RULES.map(|name| {
            let [(a, firsts), (b, seconds)] = [3, 1].map(|depth| expression(rng, depth, &texts));
            (format!("{name} ::= {a} | {b}\n"), &firsts | &seconds)
        });
        let (source, grown): (String, Vec<_>) = rules.into_iter().unzip();
        if grown == texts {
            return (source, texts.swap_remove(0));
        }
        texts = grown;
    }
}

/// Adds the short texts that begin with `text` and that the masks allow.
fn explore(mut constraint: Constraint, text: String, found: &mut Texts) {
    if has(&constraint.allowed().unwrap().unwrap(), 300) {
        found.insert(text.clone());
    }
    for letter in ALPHABET.iter().filter(|_| text.chars().count() < MAX_CHARS) {
        let mut next = constraint.clone();
        let mut takes = |id| has(&next.allowed().unwrap().unwrap(), id) && next.advance(id).is_ok();
        if letter.bytes().all(|byte| takes(byte.into())) {
            explore(next, format!("{text}{letter}"), found);
        }
    }
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    let (grammars, mut checked) = (Grammars::over_bytes(320, 300), 0);
    for (source, texts) in seeds.clone().map(grammar) {
        let reply = Reply { format: Some(&Format::Ebnf(source.clone())), ..Reply::default() };
        match reply.grammar(&grammars) {
            Ok(grammar) => {
                let (grammar, mut found) = (grammar.unwrap(), Texts::new());
                explore(grammars.compile(&grammar).unwrap(), String::new(), &mut found);
                assert_eq!(&found ^ &texts, Texts::new(), "{source}\n{}", grammar.lark);
                checked += 1;
            }
            Err(fault) => {
                assert!(format!("{fault:?}").contains("never end"), "{fault:?}: {source}")
            }
        }
    }
    assert!(checked >= seeds.count() * 3 / 4, "{checked}");
}

#[test]
fn seeded_grammars_allow_exactly_their_texts() {
    check_seeds(0..60);
}

#[test]
#[ignore = "full run"]
fn many_more_grammars_allow_exactly_their_texts() {
    check_seeds(60..2000);
}

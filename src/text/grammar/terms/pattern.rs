//! Reads a regular expression into a term, with its anchors and lookaheads.

use regex_syntax::hir::{Capture, Class, Hir, HirKind, Look};

use super::{Term, Terms};
use crate::text::grammar::limits::{MAX_COUNT, OPERATORS};

/// regex-syntax has no lookaheads, so they reach it as groups whose names begin with these.
const AHEAD: &str = "__ahead";
const NOT_AHEAD: &str = "__not_ahead";

/// To ignore case, regex-syntax visits every code point of a class.
const FOLDING_FUEL: usize = 50_000;

impl Terms {
    /// The texts that match `pattern` from start to end.
    pub fn matching(&mut self, pattern: &str) -> Result<Term, String> {
        self.remembered(format!("matching {pattern}"), |terms| terms.read_pattern(pattern, false))
    }

    /// The texts that have a match of `pattern`, a JSON schema's, anywhere in them.
    pub fn containing(&mut self, pattern: &str) -> Result<Term, String> {
        self.remembered(format!("containing {pattern}"), |terms| terms.read_pattern(pattern, true))
    }

    fn read_pattern(&mut self, pattern: &str, is_schemas: bool) -> Result<Term, String> {
        let properties = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        let operators = pattern.matches(OPERATORS).count() - pattern.matches(r"\x{").count();
        self.fuel.spend_on_operators(operators.max(properties))?;
        let mut flags = pattern.split("(?").skip(1).filter_map(|it| it.split([':', ')']).next());
        if flags.any(|flags| {
            flags.contains('i') && flags.chars().all(|c| c.is_alphabetic() || c == '-')
        }) {
            self.fuel.spend(FOLDING_FUEL.saturating_mul(properties + pattern.matches('[').count()));
            self.fuel.check()?;
        }
        let hir = regex_syntax::parse(&in_rust_syntax(pattern, is_schemas)).map_err(|error| {
            let error = error.to_string();
            error.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })?;
        let term = if is_schemas {
            let at_start = self.followed_by(&hir, Term::ANY, Some(true))?;
            match self.followed_by(&hir, Term::ANY, Some(false))? {
                anywhere if anywhere == at_start => self.sequence(&[Term::ANY, anywhere]),
                later => {
                    let later = self.sequence(&[Term::CHAR, Term::ANY, later]);
                    self.either(&[at_start, later])
                }
            }
        } else {
            self.followed_by(&hir, Term::EMPTY, Some(true))?
        };
        self.check_ambiguity(term)?;
        Ok(term)
    }

    /// A match of `hir`, and then `rest` up to the end of the text. An assertion is a condition on
    /// `rest`, or on whether the match is `at_start` of the text, which is `None` where both can be.
    fn followed_by(
        &mut self,
        hir: &Hir,
        rest: Term,
        mut at_start: Option<bool>,
    ) -> Result<Term, String> {
        Ok(match hir.kind() {
            _ if !has_assertion(hir) => {
                let matched = self.plain(hir)?;
                self.sequence(&[matched, rest])
            }
            HirKind::Look(Look::Start) if at_start == Some(true) => rest,
            HirKind::Look(Look::Start) if at_start == Some(false) => Term::NOTHING,
            HirKind::Look(Look::End) => self.all(&[Term::EMPTY, rest]),
            HirKind::Capture(group) => match lookahead(group) {
                Some(must_match) => {
                    let ahead = self.followed_by(&group.sub, Term::ANY, at_start)?;
                    let ahead = if must_match { ahead } else { self.not(ahead) };
                    self.all(&[ahead, rest])
                }
                None => self.followed_by(&group.sub, rest, at_start)?,
            },
            HirKind::Alternation(branches) => {
                let branches = branches.iter().map(|hir| self.followed_by(hir, rest, at_start));
                let branches = branches.collect::<Result<Vec<_>, _>>()?;
                self.either(&branches)
            }
            HirKind::Repetition(optional) if optional.max == Some(1) => {
                let once = self.followed_by(&optional.sub, rest, at_start)?;
                self.either(&[once, if optional.min == 0 { rest } else { once }])
            }
            HirKind::Concat(items) => {
                let mut placed = Vec::new();
                for item in items {
                    placed.push((item, at_start));
                    at_start = match item.kind() {
                        HirKind::Look(_) => at_start,
                        HirKind::Capture(group) if lookahead(group).is_some() => at_start,
                        _ if !has_assertion(item) && item.properties().minimum_len() != Some(0) => {
                            Some(false)
                        }
                        _ => at_start.filter(|&at_start| !at_start),
                    };
                }
                let mut placed = placed.into_iter().rev();
                placed.try_fold(rest, |rest, (item, at)| self.followed_by(item, rest, at))?
            }
            HirKind::Repetition(_) => {
                return Err("an anchor or a lookahead cannot be repeated".into());
            }
            HirKind::Look(Look::Start) => return Err("`^` cannot follow an optional part".into()),
            _ => return Err("word and line boundaries are not supported".into()),
        })
    }

    /// For an expression without assertions.
    fn plain(&mut self, hir: &Hir) -> Result<Term, String> {
        const NOT_TEXT: &str = "it matches bytes that are not text";
        let parts = hir.kind().subs().iter().map(|part| self.plain(part));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        Ok(match hir.kind() {
            HirKind::Literal(bytes) => self.text(str::from_utf8(&bytes.0).or(Err(NOT_TEXT))?),
            HirKind::Class(Class::Unicode(class)) => self.class(class),
            HirKind::Class(Class::Bytes(class)) => {
                self.class(&class.to_unicode_class().ok_or(NOT_TEXT)?)
            }
            HirKind::Repetition(times) => {
                let max = times.max.filter(|&max| max < MAX_COUNT);
                self.repeat(parts[0], times.min.min(MAX_COUNT), max)
            }
            HirKind::Alternation(_) => self.either(&parts),
            _ => self.sequence(&parts),
        })
    }
}

/// If `group` is a lookahead, whether it must match.
fn lookahead(group: &Capture) -> Option<bool> {
    let name = group.name.as_deref()?;
    (name.starts_with(AHEAD) || name.starts_with(NOT_AHEAD)).then(|| name.starts_with(AHEAD))
}

fn has_assertion(hir: &Hir) -> bool {
    match hir.kind() {
        HirKind::Look(_) => true,
        HirKind::Capture(group) if lookahead(group).is_some() => true,
        kind => kind.subs().iter().any(has_assertion),
    }
}

/// `\d` and `\w` are ASCII. A schema's pattern is ECMAScript's, in which classes do not nest.
fn in_rust_syntax(pattern: &str, is_schemas: bool) -> String {
    let (mut out, mut rest, mut class_depth) = (String::new(), pattern, 0);
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        let mut takes = |prefix| rest.strip_prefix(prefix).map(|after| rest = after).is_some();
        let in_schemas_class = is_schemas && class_depth > 0;
        match c {
            '\\' if class_depth > 0 && takes("b") => out += r"\x08",
            '\\' => {
                let Some(escaped) = rest.chars().next() else { return out + r"\" };
                rest = &rest[escaped.len_utf8()..];
                match escaped {
                    'd' => out += "[0-9]",
                    'D' => out += "[^0-9]",
                    'w' => out += "[0-9A-Z_a-z]",
                    'W' => out += "[^0-9A-Z_a-z]",
                    'Z' => out += r"\z",
                    '0' if !rest.starts_with(|c: char| c.is_ascii_digit()) => out += r"\x00",
                    _ if escaped.is_ascii_alphanumeric() => out.extend([c, escaped]),
                    _ => out += &format!(r"\x{{{:x}}}", u32::from(escaped)),
                }
                // A class is no end of a range.
                if class_depth > 0 && "dDwWsS".contains(escaped) && rest.starts_with('-') {
                    out.push('\\');
                    out.push('-');
                    rest = &rest[1..];
                }
            }
            '[' | '&' | '~' if in_schemas_class => out.extend(['\\', c]),
            '-' if in_schemas_class && out.ends_with('-') => out += r"\-",
            '[' if is_schemas && takes("^]") => out += "(?s:.)",
            '[' if is_schemas && takes("]") => out += "[a&&b]",
            '[' => {
                out += if takes("^") { "[^" } else { "[" };
                out += if takes("]") { r"\]" } else { "" };
                class_depth += 1;
            }
            ']' if class_depth > 0 => {
                out.push(c);
                class_depth -= 1;
            }
            '(' if class_depth == 0 && takes("?=") => out += &format!("(?P<{AHEAD}{}>", out.len()),
            '(' if class_depth == 0 && takes("?!") => {
                out += &format!("(?P<{NOT_AHEAD}{}>", out.len());
            }
            _ => out.push(c),
        }
    }
    out
}

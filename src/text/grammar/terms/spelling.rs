//! The ways in which JSON spells a string.

use super::{Node, Term, Terms, class_of};

/// Which characters of a listed word may be written as escapes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Escapes {
    All,
    /// All but ASCII letters, digits and `_-. `, which no encoder escapes.
    Usual,
    /// Only as encoders write a whole word: with no escapes that it can do without, or as ASCII, or as
    /// ASCII with `\/`.
    Whole,
}

const SHORT_ESCAPES: [(char, &str); 8] = [
    ('"', r"\x22"),
    ('\\', r"\x5c"),
    ('/', r"\x2f"),
    ('\x08', "b"),
    ('\x0c', "f"),
    ('\n', "n"),
    ('\r', "r"),
    ('\t', "t"),
];

impl Terms {
    /// The JSON strings, with their quotes, whose values are in `term`.
    pub fn json_string(&mut self, term: Term, escapes: Escapes) -> Term {
        let spelled = self.spelled(term, escapes);
        self.enclosed("\"", spelled, "\"")
    }

    fn spelled(&mut self, term: Term, escapes: Escapes) -> Term {
        if let Some(&known) = self.spellings.get(&(term, escapes)) {
            return known;
        }
        let node = self.node(term);
        let mut each = |parts: &[Term]| -> Vec<_> {
            parts.iter().map(|&part| self.spelled(part, escapes)).collect()
        };
        let spelled = match &*node {
            Node::Listed(words) if escapes == Escapes::Whole => {
                self.listed(words.iter().flat_map(|word| whole_spellings(word)).collect())
            }
            Node::Listed(words) => {
                let words: Vec<_> = words.iter().map(|word| self.word(word, escapes)).collect();
                self.either(&words)
            }
            Node::Class(ranges) => self.character(ranges),
            Node::Sequence(parts) => {
                let parts = each(parts);
                self.sequence(&parts)
            }
            Node::Either(parts) => {
                let parts = each(parts);
                self.either(&parts)
            }
            // What is excepted must not get in under another spelling.
            Node::All(parts, except) => {
                let node = Node::All(each(parts), self.spelled(*except, Escapes::All));
                self.add(node)
            }
            &Node::Repeat(part, min, max) => {
                let part = self.spelled(part, escapes);
                self.repeat(part, min, max)
            }
            Node::Regex(_) | Node::Rule(_) => unreachable!("no string's value is described so"),
        };
        self.spellings.insert((term, escapes), spelled);
        spelled
    }

    fn word(&mut self, mut word: &str, escapes: Escapes) -> Term {
        let may_be_escaped =
            |c: char| escapes == Escapes::All || !(c.is_ascii_alphanumeric() || "_-. ".contains(c));
        let mut parts = Vec::new();
        while let Some((at, c)) = word.char_indices().find(|&(_, c)| may_be_escaped(c)) {
            let class = self.add(Node::Class(vec![(c, c)]));
            parts.extend([self.text(&word[..at]), self.spelled(class, Escapes::All)]);
            word = &word[at + c.len_utf8()..];
        }
        parts.push(self.text(word));
        self.sequence(&parts)
    }

    /// One character of `ranges`: itself, an escape, or the two escapes of a surrogate pair.
    fn character(&mut self, ranges: &[(char, char)]) -> Term {
        let mut unescaped = class_of(ranges);
        unescaped.difference(&class_of(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]));
        let has = |c: char| ranges.iter().any(|&(first, last)| (first..=last).contains(&c));
        let short = SHORT_ESCAPES.iter().filter(|(c, _)| has(*c));
        let mut escapes: Vec<_> = short.map(|(_, letter)| (*letter).to_owned()).collect();
        let unit = |first, last| format!("u{}", digit_range(first, last, 4, 16));
        for &(first, last) in ranges {
            let within = |from: u32, to: u32| {
                Some((from.max(first.into()), to.min(last.into()))).filter(|(from, to)| from <= to)
            };
            let single = [within(0, 0xD7FF), within(0xE000, 0xFFFF)].into_iter().flatten();
            escapes.extend(single.map(|(first, last)| unit(first, last)));
            let paired = within(0x1_0000, 0x10_FFFF).into_iter();
            for [high, low] in paired.flat_map(|(a, b)| blocks(a - 0x1_0000, b - 0x1_0000, 0x400)) {
                let high = unit(0xD800 + high.0, 0xD800 + high.1);
                escapes.push(format!(r"{high}\x5c{}", unit(0xDC00 + low.0, 0xDC00 + low.1)));
            }
        }
        let forms = [self.class(&unescaped), self.regex(format!(r"\x5c({})", escapes.join("|")))];
        self.either(&forms)
    }
}

fn whole_spellings(word: &str) -> [String; 3] {
    let quoted = serde_json::Value::from(word).to_string();
    let plain = &quoted[1..quoted.len() - 1];
    let unit = |unit: u16| match u8::try_from(unit) {
        Ok(ascii @ ..0x80) => char::from(ascii).into(),
        _ => format!(r"\u{unit:04x}"),
    };
    let ascii: String = plain.encode_utf16().map(unit).collect();
    [plain.into(), ascii.replace('/', r"\/"), ascii]
}

/// Divides `first..=last` into ranges of quotients by `size`, each with its range of remainders.
fn blocks(first: u32, last: u32, size: u32) -> Vec<[(u32, u32); 2]> {
    let (head, tail) = (first / size, last / size);
    if head == tail {
        return vec![[(head, head), (first % size, last % size)]];
    }
    let (from, to) = (first.div_ceil(size), (last + 1) / size - 1);
    let blocks = [
        (head < from, [(head, head), (first % size, size - 1)]),
        (from <= to, [(from, to), (0, size - 1)]),
        (to < tail, [(tail, tail), (0, last % size)]),
    ];
    blocks.into_iter().filter_map(|(is_needed, block)| is_needed.then_some(block)).collect()
}

/// A regular expression for the numbers `first..=last`, written with `width` digits in either case.
pub fn digit_range(first: u32, last: u32, width: u32, radix: u32) -> String {
    if width == 0 {
        return String::new();
    }
    let branch = |[leading, rest]: [(u32, u32); 2]| {
        let digits: String =
            (leading.0..=leading.1).filter_map(|digit| char::from_digit(digit, radix)).collect();
        let capitals = digits.replace(char::is_numeric, "").to_uppercase();
        let class = match digits + &capitals {
            one if one.len() == 1 => one,
            several => format!("[{}]", several.replace("0123456789", "0-9")),
        };
        class + &digit_range(rest.0, rest.1, width - 1, radix)
    };
    let branches: Vec<_> =
        blocks(first, last, radix.pow(width - 1)).into_iter().map(branch).collect();
    if let [only] = &branches[..] { only.clone() } else { format!("({})", branches.join("|")) }
}

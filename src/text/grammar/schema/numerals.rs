//! Terms for the spellings of positive numbers: `1500`, `1500.0`, `1.5e3` and `15E+02` are one value.
//!
//! Each term tests one thing about the value. [`magnitudes`] also checks the syntax, and the others
//! are meant to be intersected with it.

use std::{
    collections::{BTreeMap, HashMap},
    ops::RangeInclusive,
};

use crate::text::grammar::terms::{Term, Terms, digit_range};

/// Before an exponent, there are at most this many digits on either side of the point. No regular
/// expression could weigh any number of them against the exponent.
const WINDOW: i32 = 20;

/// The magnitudes of doubles. An exponent stays within them, or a client would read zero or infinity.
const DOUBLES: RangeInclusive<i32> = -323..=309;

const MAX_EXPONENT: i32 = 999;
const ANY_EXPONENT: &str = "([eE][-+]?[0-9]+)?";
const SHORT_EXPONENT: &str = "([eE][-+]?[0-9]{1,4})?";

/// A test for a divisor has a term for each digit and each remainder that it must tell apart. This
/// many digits hold any 64-bit integer.
pub const MAX_DIVIDED_DIGITS: i32 = 20;
const MAX_REMAINDERS: usize = 64;
const MAX_DIVISOR: u64 = 1024;

pub fn any_number(terms: &mut Terms) -> Term {
    terms.regex(format!(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?{ANY_EXPONENT}"))
}

pub fn zero(terms: &mut Terms) -> Term {
    terms.regex(format!(r"-?0(\.0{{1,{WINDOW}}})?{SHORT_EXPONENT}"))
}

/// The spellings without a long run of zeros after `last_place`. Where no other digit may come, a
/// model that wants one would write zeros for ever.
pub fn ending_soon(terms: &mut Terms, last_place: i32) -> Term {
    let places = WINDOW - last_place.min(0);
    terms.regex(format!(r"[0-9]+(\.[0-9]{{1,{places}}})?{SHORT_EXPONENT}"))
}

/// The numbers whose [magnitude](super::decimal::Decimal) is from `low` to `high`.
pub fn magnitudes(terms: &mut Terms, low: Option<i32>, high: Option<i32>) -> Term {
    if low.zip(high).is_some_and(|(low, high)| low > high) {
        return Term::NOTHING;
    }
    let times = |min: i32, max: Option<i32>| {
        format!("{{{},{}}}", min.max(0), max.map(|max| max.to_string()).unwrap_or_default())
    };
    let mut forms = Vec::new();
    if high.is_none_or(|high| high > 0) {
        let more = times(low.unwrap_or(1) - 1, high.map(|high| high - 1));
        forms.push(terms.regex(format!(r"[1-9][0-9]{more}(\.[0-9]+)?")));
    }
    if low.is_none_or(|low| low <= 0) {
        let zeros = times(-high.unwrap_or(0), low.map(|low| -low));
        forms.push(terms.regex(format!(r"0\.0{zeros}[1-9][0-9]*")));
    }
    let (low, high) = (low.unwrap_or(*DOUBLES.start()), high.unwrap_or(*DOUBLES.end()));
    let fraction = format!(r"(\.[0-9]{{1,{WINDOW}}})?");
    forms.push(counted(terms, "[1-9]", "[0-9]", |more| {
        (fraction.clone(), low - 1 - more..=high - 1 - more)
    }));
    forms.push(counted(terms, r"0\.", "0", |zeros| {
        (format!("[1-9][0-9]{{0,{}}}", WINDOW - 1 - zeros), low + zeros..=high + zeros)
    }));
    terms.either(&forms)
}

/// The numbers that are multiples of ten to the power of `place`.
pub fn round_to(terms: &mut Terms, place: i32) -> Term {
    let plain = match place {
        0.. => format!(r"[0-9]*[1-9]0{{{place},}}(\.0+)?"),
        _ => format!(r"[0-9]+(\.[0-9]{{1,{}}}0*)?", -place),
    };
    let forms = [
        terms.regex(plain),
        counted(terms, "[0-9]*[1-9]", "0", |zeros| {
            (r"(\.0+)?".into(), place - zeros..=MAX_EXPONENT)
        }),
        counted(terms, r"[0-9]+\.", "[0-9]", |before| {
            ("[1-9]0*".into(), place + before + 1..=MAX_EXPONENT)
        }),
    ];
    terms.either(&forms)
}

/// `start`, then `digit` some times. For that count, `ending` gives the rest of the mantissa and the
/// exponents that may follow. The terms nest, so that the lexer follows one count at a time.
fn counted(
    terms: &mut Terms,
    start: &str,
    digit: &str,
    ending: impl Fn(i32) -> (String, RangeInclusive<i32>),
) -> Term {
    let (start, digit) = (terms.regex(start), terms.regex(digit));
    let rest = (0..WINDOW).rev().fold(Term::NOTHING, |longer, count| {
        let (mantissa, range) = ending(count);
        let ending = [terms.regex(mantissa), exponents(terms, range)];
        let forms = [terms.sequence(&ending), terms.sequence(&[digit, longer])];
        terms.either(&forms)
    });
    terms.sequence(&[start, rest])
}

fn exponents(terms: &mut Terms, range: RangeInclusive<i32>) -> Term {
    let (low, high) = range.into_inner();
    let mut forms = Vec::new();
    for (sign, low, high) in [(r"\+?", low, high), ("-", -high, -low)] {
        let widths = [(1, 0, 9), (2, 10, 99), (3, 100, MAX_EXPONENT)].into_iter();
        let digits = widths.filter_map(|(width, least, most)| {
            let (first, last) = (low.max(least), high.min(most));
            (first <= last).then(|| digit_range(first as u32, last as u32, width, 10))
        });
        let digits: Vec<_> = digits.collect();
        if !digits.is_empty() {
            forms.push(terms.regex(format!("{sign}0*({})", digits.join("|"))));
        }
    }
    let parts = [terms.regex("[eE]"), terms.either(&forms)];
    terms.sequence(&parts)
}

/// The numbers whose digits, from the first that is not zero, match `regex`.
fn significant(terms: &mut Terms, regex: &str) -> Term {
    terms.regex(format!("[0.]*({regex}){ANY_EXPONENT}"))
}

/// The numbers whose significant digits are one of `listed`.
pub fn digits_among(terms: &mut Terms, listed: &[&str]) -> Term {
    let spelled = |digits: &&str| digits.chars().map(|d| format!(r"{d}\.?")).collect::<String>();
    let listed: Vec<_> = listed.iter().map(spelled).collect();
    significant(terms, &format!("({})[0.]*", listed.join("|")))
}

pub fn digits_up_to(terms: &mut Terms, count: i32) -> Term {
    match count {
        ..=0 => Term::NOTHING,
        _ => significant(terms, &format!(r"[1-9]\.?([0-9]\.?){{0,{}}}[0.]*", count - 1)),
    }
}

pub fn digits_over(terms: &mut Terms, count: i32) -> Term {
    significant(terms, &format!(r"[1-9]\.?([0-9]\.?){{{},}}[1-9][0.]*", count - 1))
}

/// The numbers that, at one magnitude, are more than `digits`, or equal with `inclusive`.
pub fn digits_above(terms: &mut Terms, digits: &str, inclusive: bool) -> Term {
    let end = if inclusive { "[0-9.]*" } else { "[0.]*[1-9][0-9.]*" };
    let regex = digits.bytes().rev().fold(end.to_owned(), |rest, digit| match digit - b'0' {
        9 => format!(r"9\.?({rest})"),
        digit => format!(r"{digit}\.?({rest})|[{}-9][0-9.]*", digit + 1),
    });
    significant(terms, &regex)
}

/// The numbers with up to `count` significant digits which, as an integer, are a multiple of `divisor`.
pub fn digits_divisible(terms: &mut Terms, divisor: u64, count: i32) -> Term {
    let states = remainder_states(divisor);
    let zeros = terms.regex(format!("[0.]*{ANY_EXPONENT}"));
    // For each state, what may follow with so many digits left. Each pass allows one more.
    let mut rests = vec![Term::NOTHING; states.len()];
    for left in 1..=count {
        let mut longer = HashMap::new();
        for (remainder, &state) in states.iter().enumerate() {
            longer.entry(state).or_insert_with(|| {
                let mut digits = BTreeMap::<_, String>::new();
                for (digit, text) in ('0'..='9').enumerate().skip(usize::from(left == count)) {
                    let next = (10 * remainder + digit) % states.len();
                    let end = if next == 0 && digit > 0 { zeros } else { Term::NOTHING };
                    digits.entry(terms.either(&[rests[next], end])).or_default().push(text);
                }
                let forms = digits.into_iter().map(|(rest, digits)| {
                    let parts = [terms.regex(format!(r"[{digits}]\.?")), rest];
                    terms.sequence(&parts)
                });
                let forms: Vec<_> = forms.collect();
                terms.either(&forms)
            });
        }
        rests = states.iter().map(|state| longer[state]).collect();
    }
    let parts = [terms.regex("[0.]*"), rests[0]];
    terms.sequence(&parts)
}

pub fn can_divide_by(divisor: u64) -> bool {
    divisor <= MAX_DIVISOR && remainder_states(divisor).iter().all(|&state| state < MAX_REMAINDERS)
}

/// A state for each remainder. Two share one if no digits after them can tell them apart.
fn remainder_states(divisor: u64) -> Vec<usize> {
    let divisor = divisor as usize;
    let mut states: Vec<_> = (0..divisor).map(|remainder| remainder.min(1)).collect();
    loop {
        let mut known = HashMap::new();
        let refine = |remainder: usize| {
            let next: [_; 10] = std::array::from_fn(|d| states[(10 * remainder + d) % divisor]);
            let count = known.len();
            *known.entry((states[remainder], next)).or_insert(count)
        };
        let refined: Vec<_> = (0..divisor).map(refine).collect();
        if refined == states {
            return states;
        }
        states = refined;
    }
}

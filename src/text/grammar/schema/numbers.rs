//! A set of numbers, as a schema's keywords describe it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{decimal::Decimal, numerals};
use crate::text::grammar::terms::{Term, Terms};

/// Up to this many multiples are cheaper to list than to test for.
const MAX_LISTED_MULTIPLES: u64 = 2000;

/// The default has every number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Numbers {
    pub low: Option<Bound>,
    pub high: Option<Bound>,
    /// Each step, and whether a number must be a multiple of it or must not be.
    pub steps: BTreeSet<(Step, bool)>,
    pub listed: Option<Rc<BTreeSet<Decimal>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bound {
    pub value: Decimal,
    pub inclusive: bool,
}

/// The number `factor` times ten to the power of `place`. Ten does not divide the factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Step {
    factor: u64,
    place: i32,
}

impl Step {
    pub const ONE: Self = Self { factor: 1, place: 0 };

    /// `None` for a step that cannot be enforced.
    pub fn new(step: &Decimal) -> Option<Self> {
        let factor = step.digits.parse().ok().filter(|&factor| numerals::can_divide_by(factor))?;
        (!step.is_negative).then_some(Self { factor, place: step.last_place() })
    }

    fn divides(self, number: &Decimal) -> bool {
        let zeros = (self.place..number.last_place()).map(|_| b'0');
        let next =
            |remainder: u64, digit: u8| (10 * remainder + u64::from(digit - b'0')) % self.factor;
        number.is_zero()
            || (number.last_place() >= self.place
                && number.digits.bytes().chain(zeros).fold(0, next) == 0)
    }

    /// Whether every multiple of this step is one of `other`.
    fn implies(self, other: Self) -> bool {
        Decimal::parse(&format!("{}e{}", self.factor, self.place))
            .is_some_and(|it| other.divides(&it))
    }

    /// Those of up to this `magnitude`. Each zero after a number's significant digits supplies a two
    /// or a five of the factor. Unless `is_exact`, a number that is too long to divide passes.
    fn multiples(self, magnitude: Option<i32>, is_exact: bool, terms: &mut Terms) -> Term {
        let (mut step, mut forms) = (self, Vec::new());
        loop {
            let mut tests = vec![numerals::round_to(terms, step.place)];
            if step.factor > 1 {
                let digits = magnitude.map_or(i32::MAX, |most| most - step.place);
                let divided = digits.min(numerals::MAX_DIVIDED_DIGITS);
                let mut passing = vec![numerals::digits_divisible(terms, step.factor, divided)];
                if !is_exact && digits > divided {
                    passing.push(numerals::digits_over(terms, divided));
                }
                tests.push(terms.either(&passing));
            }
            forms.push(terms.all(&tests));
            match [2, 5].into_iter().find(|&prime| step.factor.is_multiple_of(prime)) {
                Some(prime) => step = Self { factor: step.factor / prime, place: step.place + 1 },
                None => return terms.either(&forms),
            }
        }
    }
}

impl Numbers {
    pub fn with_step(step: Step, is_multiple: bool) -> Self {
        Self { steps: [(step, is_multiple)].into(), ..Self::default() }
    }

    /// `None` if it is plain that no number is in both.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let lows = self.low.iter().chain(&other.low);
        let highs = self.high.iter().chain(&other.high);
        let mut both = Self {
            low: lows.max_by_key(|bound| (&bound.value, !bound.inclusive)).cloned(),
            high: highs.min_by_key(|bound| (&bound.value, bound.inclusive)).cloned(),
            steps: &self.steps | &other.steps,
            listed: None,
        };
        let wanted: Vec<_> = both.steps.iter().filter(|(_, wanted)| *wanted).map(|s| s.0).collect();
        let is_implied = |step| wanted.iter().any(|by| by.implies(step));
        if both.steps.iter().any(|&(step, is_wanted)| !is_wanted && is_implied(step)) {
            return None;
        }
        both.steps.retain(|&(step, _)| !wanted.iter().any(|&by| by != step && by.implies(step)));
        if let Some(listed) = self.listed.as_ref().or(other.listed.as_ref()) {
            let kept = listed.iter().filter(|number| self.has(number) && other.has(number));
            let kept: BTreeSet<_> = kept.cloned().collect();
            both = Self { listed: Some(kept.into()), ..Self::default() };
        }
        let is_empty = both.listed.as_ref().is_some_and(|listed| listed.is_empty())
            || both.low.as_ref().zip(both.high.as_ref()).is_some_and(|(low, high)| {
                low.value > high.value
                    || (low.value == high.value && !(low.inclusive && high.inclusive))
            });
        (!is_empty).then_some(both)
    }

    fn has(&self, number: &Decimal) -> bool {
        let is_at = |bound: &Bound| bound.inclusive && bound.value == *number;
        self.low.as_ref().is_none_or(|low| low.value < *number || is_at(low))
            && self.high.as_ref().is_none_or(|high| *number < high.value || is_at(high))
            && self.steps.iter().all(|(step, wanted)| step.divides(number) == *wanted)
            && self.listed.as_ref().is_none_or(|listed| listed.contains(number))
    }

    /// Every spelling of every number in the set. One that is too long to be checked is left out
    /// with `strict`, and let in without.
    pub fn term(&self, strict: bool, terms: &mut Terms) -> Term {
        if *self == Self::default() {
            return numerals::any_number(terms);
        }
        if let Some(listed) = self.few_multiples() {
            return Self { listed: Some(listed.into()), ..Self::default() }.term(strict, terms);
        }
        let negated = |bound: &Bound| Bound { value: bound.value.negated(), ..*bound };
        let mirrored = Self {
            low: self.high.as_ref().map(negated),
            high: self.low.as_ref().map(negated),
            steps: self.steps.clone(),
            listed: self.listed.as_ref().map(|l| Rc::new(l.iter().map(Decimal::negated).collect())),
        };
        let negative = [terms.text("-"), mirrored.positive(strict, terms)];
        let mut forms = vec![self.positive(strict, terms), terms.sequence(&negative)];
        forms.extend(self.has(&Decimal::default()).then(|| numerals::zero(terms)));
        terms.either(&forms)
    }

    fn few_multiples(&self) -> Option<BTreeSet<Decimal>> {
        let (step, _) = self.steps.iter().find(|(step, wanted)| *wanted && step.factor > 1)?;
        let factor = step.factor as i64;
        let steps_to =
            |bound: &Option<Bound>| Some(bound.as_ref()?.value.units(step.place)? / factor);
        let (first, last) = (steps_to(&self.low)?, steps_to(&self.high)?);
        let multiple = |steps| Decimal::parse(&format!("{}e{}", steps * factor, step.place));
        let multiples = (first..=last).filter_map(multiple).filter(|number| self.has(number));
        (last.abs_diff(first) <= MAX_LISTED_MULTIPLES).then(|| multiples.collect())
    }

    fn positive(&self, strict: bool, terms: &mut Terms) -> Term {
        let is_positive = |number: &Decimal| *number > Decimal::default();
        if let Some(listed) = &self.listed {
            let mut by_magnitude = BTreeMap::<_, Vec<_>>::new();
            for number in listed.iter().filter(|number| is_positive(number)) {
                by_magnitude.entry(number.magnitude).or_default().push(&*number.digits);
            }
            let forms = by_magnitude.into_iter().map(|(at, digits)| {
                let longest = digits.iter().map(|digits| digits.len() as i32).max().unwrap_or(0);
                let tests = [
                    numerals::magnitudes(terms, Some(at), Some(at)),
                    numerals::digits_among(terms, &digits),
                    numerals::ending_soon(terms, at - longest),
                ];
                terms.all(&tests)
            });
            let forms: Vec<_> = forms.collect();
            return terms.either(&forms);
        }
        if self.high.as_ref().is_some_and(|high| !is_positive(&high.value)) {
            return Term::NOTHING;
        }
        let low = self.low.as_ref().filter(|low| is_positive(&low.value));
        // Digits decide only at a bound's own magnitude.
        let (first, last) =
            (low.map(|low| low.value.magnitude), self.high.as_ref().map(|h| h.value.magnitude));
        let mut forms = vec![self.sized(terms, first.map(|at| at + 1), last.map(|at| at - 1))];
        for at in BTreeSet::from_iter(first.into_iter().chain(last)) {
            let mut tests = vec![self.sized(terms, Some(at), Some(at))];
            if let Some(Bound { value, inclusive }) = low.filter(|_| first == Some(at)) {
                tests.push(numerals::digits_above(terms, &value.digits, *inclusive));
            }
            let high = self.high.as_ref().filter(|_| last == Some(at));
            let too_high = high.map_or(Term::NOTHING, |high| {
                numerals::digits_above(terms, &high.value.digits, !high.inclusive)
            });
            forms.push(terms.all_except(&tests, too_high));
        }
        let (mut tests, mut barred) = (vec![terms.either(&forms)], Vec::new());
        for &(step, wanted) in &self.steps {
            let multiples = step.multiples(last, strict || !wanted, terms);
            if wanted { &mut tests } else { &mut barred }.push(multiples);
            if wanted {
                tests.push(numerals::ending_soon(terms, step.place));
            } else if strict && step.factor > 1 {
                tests.push(numerals::digits_up_to(terms, numerals::MAX_DIVIDED_DIGITS));
            }
        }
        let barred = terms.either(&barred);
        terms.all_except(&tests, barred)
    }

    /// The numbers of these magnitudes. A step also limits their digits, and saying so lets the lexer
    /// bar a digit at once, instead of trying every exponent after it.
    fn sized(&self, terms: &mut Terms, low: Option<i32>, high: Option<i32>) -> Term {
        let place = self.steps.iter().filter(|(_, wanted)| *wanted).map(|(s, _)| s.place).max();
        let mut tests = vec![numerals::magnitudes(terms, low, high)];
        tests.extend(high.zip(place).map(|(high, at)| numerals::digits_up_to(terms, high - at)));
        terms.all(&tests)
    }
}

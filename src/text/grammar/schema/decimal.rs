//! Exact decimal numbers, for a schema's bounds, steps and constants.

use std::cmp::Ordering;

use serde_json::Value;

/// The number `0.digits` times ten to the power of `magnitude`. The default is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Decimal {
    pub is_negative: bool,
    pub magnitude: i32,
    /// Without a zero at either end.
    pub digits: String,
}

impl Decimal {
    pub fn new(value: &Value) -> Option<Self> {
        Self::parse(&value.as_number()?.to_string())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = format!("{whole}{fraction}");
        let digits = digits.trim_start_matches(['-', '0']);
        if digits.is_empty() {
            return Some(Self::default());
        }
        Some(Self {
            is_negative: text.starts_with('-'),
            magnitude: exponent.parse::<i32>().ok()? + digits.len() as i32 - fraction.len() as i32,
            digits: digits.trim_end_matches('0').into(),
        })
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub fn negated(&self) -> Self {
        Self { is_negative: !self.is_negative && !self.is_zero(), ..self.clone() }
    }

    /// How many whole units of ten to the power of `place` there are, if that fits.
    pub fn units(&self, place: i32) -> Option<i64> {
        let length = usize::try_from(self.magnitude - place).unwrap_or(0);
        let units: i64 = format!("0{:0<length$.length$}", self.digits).parse().ok()?;
        Some(if self.is_negative { -units } else { units })
    }

    /// The shortest spelling without an exponent.
    pub fn plain(&self) -> String {
        let (sign, digits) = (if self.is_negative { "-" } else { "" }, &self.digits);
        let places = self.magnitude.unsigned_abs() as usize;
        match digits.split_at_checked(places) {
            _ if self.is_zero() => "0".into(),
            _ if self.magnitude <= 0 => format!("{sign}0.{}{digits}", "0".repeat(places)),
            Some((whole, fraction)) if !fraction.is_empty() => format!("{sign}{whole}.{fraction}"),
            _ => format!("{sign}{digits:0<places$}"),
        }
    }

    /// The power of ten that the last digit stands for.
    pub fn last_place(&self) -> i32 {
        self.magnitude - self.digits.len() as i32
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let size = |number: &Self| (!number.is_zero(), number.magnitude);
        let by_size = size(self).cmp(&size(other)).then_with(|| self.digits.cmp(&other.digits));
        let by_value = if self.is_negative { by_size.reverse() } else { by_size };
        other.is_negative.cmp(&self.is_negative).then(by_value)
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

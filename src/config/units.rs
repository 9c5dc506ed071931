//! Sizes and times. A number without a unit is in the unit that its setting names.

use std::time::Duration;

use serde_json::Value;

use super::value::{Parsed, Scalar, non_negative};

pub const MEGABYTE: f64 = 1e6;
pub const GIGABYTE: f64 = 1e9;

const DAY: Duration = Duration::from_secs(86_400);
const MILLISECOND: Duration = Duration::from_millis(1);

impl Scalar for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(seconds(text)?)
    }

    fn show(&self) -> Value {
        if *self == Self::MAX { "inf".into() } else { self.as_secs_f64().show() }
    }
}

/// A timeout or an interval.
pub fn seconds(text: &str) -> Parsed<Duration> {
    let time = duration(text).filter(|time| (MILLISECOND..=DAY).contains(time));
    time.ok_or("expected seconds from 0.001 to 86400, or a time such as 500ms or 5m")
}

/// A wait that may be left out.
pub fn seconds_or_zero(text: &str) -> Parsed<Duration> {
    let time = duration(text).filter(|&time| time <= DAY);
    time.ok_or("expected seconds from 0 to 86400, or a time such as 500ms or 5m")
}

/// A limit that `inf` turns off.
pub fn seconds_or_inf(text: &str) -> Parsed<Duration> {
    let time = duration(text).filter(|time| !time.is_zero());
    time.ok_or("expected seconds above 0, a time such as 500ms or 5m, or inf")
}

fn duration(text: &str) -> Option<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        Ok(_) => None,
        // To humantime, `5M` would be five months.
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    }
}

pub fn bytes(text: &str) -> Parsed<u32> {
    let bytes = size(text, 1.0).and_then(|bytes| u32::try_from(bytes as u64).ok());
    bytes.ok_or("expected bytes, or a size such as 64MiB, below 4GiB")
}

pub fn megabytes(text: &str) -> Parsed<f64> {
    size(text, MEGABYTE).ok_or("expected megabytes, or a size such as 500MB or 2GiB")
}

pub fn gigabytes(text: &str) -> Parsed<f64> {
    size(text, GIGABYTE).ok_or("expected gigabytes, or a size such as 300GB or 1.5TiB")
}

/// In units of `unit` bytes.
fn size(text: &str, unit: f64) -> Option<f64> {
    let bytes = parse_size::Config::new().with_default_factor(unit as u64).parse_size(text);
    non_negative(text).ok().or(bytes.ok().map(|bytes| bytes as f64 / unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_in_its_flags_unit_unless_it_names_one() {
        for text in ["300", "300.0", "300GB", "300 gb", "300G", "0.3TB", "300_000MB"] {
            assert_eq!(gigabytes(text), Ok(300.0), "{text}");
        }
        assert_eq!((gigabytes("1GiB"), megabytes("2GB")), (Ok(1.073741824), Ok(2000.0)));
        assert_eq!((bytes("32MiB"), bytes("1000")), (Ok(32 << 20), Ok(1000)));
        for text in ["", "-1", "GB", "1,5GB", "300GBs", "inf", "nan", "99EB"] {
            assert!(gigabytes(text).is_err(), "{text}");
        }
        assert!(bytes("4GiB").is_err());
    }

    #[test]
    fn a_time_is_in_seconds_unless_it_names_a_unit() {
        for text in ["300", "300s", "5m", "5M", "5 min", "300000ms"] {
            assert_eq!(seconds(text), Ok(Duration::from_secs(300)), "{text}");
        }
        for text in ["", "0", "-1", "inf", "nan", "2d", "soon"] {
            assert!(seconds(text).is_err(), "{text}");
        }
        assert_eq!(seconds_or_zero("0"), Ok(Duration::ZERO));
        assert_eq!(seconds_or_inf("inf"), Ok(Duration::MAX));
    }
}

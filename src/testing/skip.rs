//! What a test does when the machine lacks its device or data.

use std::fmt::Display;

/// Outside CI the test is skipped, and says so. In CI it fails.
pub fn lacking<T>(what: impl Display) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "CI lacks {what}");
    eprintln!("skipped, for want of {what}");
    None
}

pub fn or_skip<T>(needed: Result<T, impl Display>) -> Option<T> {
    needed.map_or_else(|error| lacking(format!("what it needs: {error}")), Some)
}

//! Where Weir keeps its files unless told otherwise, by the XDG base directory rules.

use std::env;
use std::path::PathBuf;

/// For what can be made again.
pub fn cache() -> Option<PathBuf> {
    within("XDG_CACHE_HOME", ".cache")
}

/// For records.
pub fn state() -> Option<PathBuf> {
    within("XDG_STATE_HOME", ".local/state")
}

fn within(variable: &str, under_home: &str) -> Option<PathBuf> {
    let chosen = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(under_home)))?.join("weir"))
}

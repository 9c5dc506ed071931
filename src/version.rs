//! Which build this is.

/// The commit that `build.rs` has found, or `unknown`.
pub const COMMIT: &str = match option_env!("WEIR_COMMIT") {
    Some(commit) => commit,
    None => "unknown",
};

/// What `--version` prints after the program's name.
pub fn with_commit() -> String {
    format!("{} (commit {COMMIT})", env!("CARGO_PKG_VERSION"))
}

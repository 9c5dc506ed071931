//! Where Weir keeps its files unless told otherwise, by the XDG base directory rules, and how it
//! keeps them private.

use std::fs::{DirBuilder, Metadata, OpenOptions};
use std::path::{Path, PathBuf};
use std::{env, io};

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

/// Creates a folder, and any above it, for this user alone.
pub fn create_private(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Options that create a file, if it is missing, for this user alone.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true);
    options
}

#[cfg(unix)]
pub fn is_own(about: &Metadata) -> bool {
    // SAFETY: `geteuid` takes nothing and cannot fail.
    std::os::unix::fs::MetadataExt::uid(about) == unsafe { libc::geteuid() }
}

/// A user's profile is private by default.
#[cfg(not(unix))]
pub fn is_own(_: &Metadata) -> bool {
    true
}

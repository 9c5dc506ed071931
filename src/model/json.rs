//! Reading a model's JSON files.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

/// Reads a file that may start with a byte-order mark. Errors name the file and the field.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes =
        super::files::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| path.display().to_string())
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    refuse_lfs_pointer(bytes)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    typed(&serde_json::from_slice(bytes).context("not valid JSON")?)
}

/// Reads a type out of a value. Errors name the field.
pub fn typed<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))
}

pub(super) fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

//! JSON files as people save them, with errors that name the field.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    refuse_lfs_pointer(bytes)?;
    let text = str::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    typed(&serde_json::from_str(crate::bom::strip(text)).context("not valid JSON")?)
}

/// Reads a type out of a value. Errors name the field.
pub fn typed<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))
}

pub fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

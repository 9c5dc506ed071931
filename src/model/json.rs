//! Reading a model's JSON files.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Reads a file that may start with a byte-order mark. Errors name the file and the field.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes =
        super::files::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| path.display().to_string())
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    refuse_lfs_pointer(bytes)?;
    let text = str::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    typed(&serde_json::from_str(crate::bom::strip(text)).context("not valid JSON")?)
}

/// Reads a type out of a value. Errors name the field.
pub fn typed<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))
}

/// A field such as `eos_token_id`.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a token's id, or a list of them")]
pub enum TokenIds {
    One(i64),
    Several(Vec<i64>),
}

impl TokenIds {
    /// A negative id stands for no token.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let ids = match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Several(ids) => ids,
        };
        ids.iter().filter_map(|&id| id.try_into().ok())
    }
}

pub(super) fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

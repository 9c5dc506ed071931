//! Reading a model's JSON files.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::json::parse;

/// Reads a file that may start with a byte-order mark. Errors name the file and the field.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes =
        super::files::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| path.display().to_string())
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

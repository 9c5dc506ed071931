//! The keys file. A key may have been pasted anywhere in it, so its errors give a line's number and
//! quote nothing.

use std::{collections::BTreeMap, num::NonZeroU64, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use toml::Spanned;

use super::{Digest, Key, quota::Limits};

const VERSION: u32 = 1;
const MAX_NAME_BYTES: usize = 64;
const NAME_RULE: &str = "a name has 1 to 64 letters, digits, `-`, `_`, `.` and `@`";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    keys: Option<BTreeMap<Spanned<String>, Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table such as [keys.alice]")]
struct Entry {
    key: Option<String>,
    sha256: Option<String>,
    #[serde(default)]
    admin: bool,
    #[serde(alias = "max_priority")]
    max_priority: Option<i32>,
    #[serde(alias = "max_concurrent_requests")]
    max_concurrent_requests: Option<NonZeroU64>,
    #[serde(alias = "tokens_per_minute")]
    tokens_per_minute: Option<NonZeroU64>,
    #[serde(alias = "cache_group")]
    cache_group: Option<String>,
}

/// Each key has the cache scope that it takes among several.
pub fn read(path: &Path) -> anyhow::Result<Vec<(Digest, Key)>> {
    let text = String::from_utf8(std::fs::read(path)?).ok().context("it is not UTF-8 text")?;
    let text = crate::bom::strip(&text);
    let line = |offset: usize| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let file: File = toml::from_str(text).map_err(|error: toml::de::Error| {
        let line = line(error.span().map_or(0, |span| span.start));
        anyhow!("line {line}: {}", without_quotes(error.message()))
    })?;
    let version = file.version.unwrap_or(VERSION);
    ensure!(version == VERSION, "it is of version {version}, and this Weir reads {VERSION}");
    // An editor that is still saving leaves the file empty. `[keys]` alone revokes them all.
    let entries = file.keys.context("it has no key: `weir key NAME` makes an entry")?;
    let (mut keys, mut seen) = (Vec::new(), BTreeMap::new());
    for (name, entry) in entries {
        let start = name.span().start;
        let (digest, key) =
            entry.into_key(name.into_inner()).with_context(|| format!("line {}", line(start)))?;
        if let Some(other) = seen.insert(digest.0, start) {
            bail!("the entries at lines {} and {} have the same key", line(other), line(start));
        }
        keys.push((digest, key));
    }
    Ok(keys)
}

/// The parser's message without what it has found, which comes between its first words and what
/// it expected.
fn without_quotes(message: &str) -> String {
    let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
    let kind = found.split(['`', '"', ':']).next().unwrap_or_default().trim();
    if expected.is_empty() { kind.into() } else { format!("{kind}, expected {expected}") }
}

impl Entry {
    fn into_key(self, name: String) -> anyhow::Result<(Digest, Key)> {
        ensure!(is_name(&name) && self.cache_group.as_deref().is_none_or(is_name), NAME_RULE);
        let digest = match (self.key.as_deref().map(str::trim), self.sha256) {
            (Some(""), None) => bail!("`key` is empty"),
            (Some(secret), None) => Digest::of(secret),
            (None, Some(hex)) => from_hex(hex.trim()).context("`sha256` must be 64 hex digits")?,
            _ => bail!("an entry takes exactly one of `key` and `sha256`"),
        };
        let key = Key {
            cache_scope: self.cache_group.map_or(format!("key {name}"), |g| format!("group {g}")),
            name,
            is_admin: self.admin,
            max_priority: self.max_priority,
            limits: Limits {
                concurrent_requests: self.max_concurrent_requests.map(u64::from),
                tokens_per_minute: self.tokens_per_minute.map(u64::from),
            },
            ..Key::default()
        };
        Ok((digest, key))
    }
}

/// Names reach labels, tables and logs, where these characters need no escape.
fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.chars().all(|c| c.is_alphanumeric() || "-_.@".contains(c))
}

/// BLAKE3's type reads and writes any 32 bytes as hex.
fn from_hex(hex: &str) -> Option<Digest> {
    blake3::Hash::from_hex(hex).ok().map(|bytes| Digest(bytes.into()))
}

/// A new key for `name`, and the text to append to a keys file for it.
pub fn new_entry(name: &str) -> anyhow::Result<(String, String)> {
    ensure!(is_name(name), NAME_RULE);
    let secret = super::generate();
    let hex = blake3::Hash::from(Digest::of(&secret).0).to_hex();
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let quote = if is_bare { "" } else { "\"" };
    Ok((secret, format!("\n[keys.{quote}{name}{quote}]\nsha256 = \"{hex}\"\n")))
}

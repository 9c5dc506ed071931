//! The serialised form of a config: one flat table whose keys are the flags' names, which is also
//! the form of the file of `--config`.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use super::{Field, Kind, Section};

/// The table's `version`, which is also that of a table without one.
pub const VERSION: &str = "1";

/// A value in the table. Unlike a JSON value, it can be TOML's `inf`.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Written {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(String),
    List(Vec<Written>),
    Other(Value),
}

impl From<Value> for Written {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self::Text(text),
            Value::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            other => Self::Other(other),
        }
    }
}

impl Written {
    /// The values as they would be typed after a flag. A table becomes JSON.
    pub fn into_texts(self) -> Vec<String> {
        match self {
            Self::Signed(number) => vec![number.to_string()],
            Self::Unsigned(number) => vec![number.to_string()],
            Self::Float(number) => vec![number.to_string()],
            Self::Text(text) => vec![text],
            Self::List(items) => items.into_iter().flat_map(Self::into_texts).collect(),
            Self::Other(Value::Null) => Vec::new(),
            Self::Other(other) => vec![other.to_string()],
        }
    }
}

/// Checks a table's version, and returns its values by the names of their settings. Each of `known`
/// is a name and its aliases, and `owner` says in an error what they are the settings of.
pub fn by_name(
    table: BTreeMap<String, Written>,
    known: &[Vec<&str>],
    owner: &str,
) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
    let mut values = BTreeMap::new();
    for (key, value) in table {
        let (spelling, texts) = (key.to_lowercase().replace('_', "-"), value.into_texts());
        if spelling == "version" {
            let version = texts.concat();
            ensure!(
                version == VERSION,
                "it is of version {version}, and this Weir reads {VERSION}"
            );
            continue;
        }
        let spellings = known.iter().find(|spellings| spellings.contains(&&*spelling));
        let name = spellings.with_context(|| format!("`{key}` is not a setting of {owner}"))?[0];
        ensure!(values.insert(name.to_owned(), texts).is_none(), "`{name}` is set twice");
    }
    Ok(values)
}

/// An empty key is a secret that failed to load, not a wish for an open server.
pub fn is_set(text: &str, kind: Kind) -> bool {
    !text.is_empty() || kind == Kind::Secret
}

/// No shell has read these paths, so `~/` would otherwise name a folder called `~`.
pub fn with_home(path: &str) -> String {
    let expanded = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    expanded.map_or_else(|| path.into(), |path| path.display().to_string())
}

/// The table of the settings whose values are `wanted`.
fn table<S: Section>(config: &S, wanted: impl Fn(&Field<S>, &Value) -> bool) -> Value {
    let values = S::fields().into_iter().map(|setting| (setting.get(config), setting));
    let kept = values.filter(|(value, setting)| wanted(setting, value));
    kept.map(|(value, setting)| (setting.about.name, value)).collect()
}

/// The table of the settings that are not defaults. A later release can read it even if it has
/// dropped a setting or changed a default.
pub fn without_defaults<S: Section>(config: &S) -> Value {
    let usual = S::default();
    table(config, |setting, value| *value != setting.get(&usual))
}

pub fn serialize<S: Section, To: Serializer>(config: &S, to: To) -> Result<To::Ok, To::Error> {
    table(config, |_, value| !value.is_null()).serialize(to)
}

pub fn deserialize<'de, S: Section, D: Deserializer<'de>>(from: D) -> Result<S, D::Error> {
    let (settings, mut config) = (S::fields(), S::default());
    let known: Vec<_> = settings.iter().map(|setting| setting.about.spellings()).collect();
    let values = by_name(BTreeMap::deserialize(from)?, &known, "Weir").map_err(Error::custom)?;
    for setting in &settings {
        let kind = setting.about.kind;
        let texts = values.get(&setting.about.name).into_iter().flatten();
        let expand =
            |text: &String| if kind == Kind::Path { with_home(text) } else { text.clone() };
        let texts: Vec<_> = texts.map(expand).collect();
        if texts.iter().any(|text| is_set(text, kind)) {
            setting.set(&mut config, &texts).map_err(Error::custom)?;
        }
    }
    Ok(config)
}

macro_rules! impl_serde {
    ($section:ident) => {
        impl serde::Serialize for $section {
            fn serialize<To: serde::Serializer>(&self, to: To) -> Result<To::Ok, To::Error> {
                $crate::config::written::serialize(self, to)
            }
        }

        impl<'de> serde::Deserialize<'de> for $section {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::config::written::deserialize(from)
            }
        }
    };
}

pub(super) use impl_serde;

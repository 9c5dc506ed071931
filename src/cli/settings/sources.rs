//! Settings that are not on the command line: variables, and the TOML file of `--config`.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value;

use super::{CONFIG, FILE_VERSION, flag, is_given, is_secret, spellings};
use crate::cli::sglang;

/// By the name of their flag.
pub type Found = BTreeMap<String, Sourced>;

pub struct Sourced {
    values: Vec<String>,
    /// A variable's name or a file's path.
    pub origin: String,
}

/// What variables, or else the file, say about the flags that are not `given`.
pub fn find(command: &Command, given: &ArgMatches) -> anyhow::Result<Found> {
    let mut found: Found = command.get_arguments().filter_map(from_variable).collect();
    let named = found.get(CONFIG).map(|file| PathBuf::from(with_home(&file.values[0])));
    if let Some(path) = given.get_one::<PathBuf>(CONFIG).cloned().or(named) {
        let origin = path.display().to_string();
        let from_file =
            read_file(command, &path).with_context(|| format!("cannot use {origin}"))?;
        for (name, values) in from_file {
            found.entry(name).or_insert(Sourced { values, origin: origin.clone() });
        }
    }
    found.retain(|name, _| flag(command, name).is_some_and(|arg| !is_given(arg, given)));
    Ok(found)
}

fn from_variable(arg: &Arg) -> Option<(String, Sourced)> {
    let name = arg.get_long()?;
    let own = spellings(arg).map(|name| format!("WEIR_{}", name.to_uppercase().replace('-', "_")));
    let set = own.filter_map(|variable| Some((env::var(&variable).ok()?, variable)));
    // A file of variables that was saved on Windows leaves a carriage return in each.
    let (value, origin) = set
        .chain(sglang::variable_for(name))
        .map(|(value, variable)| (value.trim().to_owned(), variable))
        .find(|(value, _)| is_set(name, value))?;
    Some((name.into(), Sourced { values: vec![value], origin }))
}

/// An empty key is a secret that failed to load, not a wish for an open server.
fn is_set(name: &str, value: &str) -> bool {
    !value.is_empty() || is_secret(name)
}

fn read_file(command: &Command, path: &Path) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
    let mut settings = BTreeMap::new();
    for (key, value) in read_table(path)? {
        let spelling = key.to_lowercase().replace('_', "-");
        let values = texts(value)?;
        if spelling == "version" {
            let version = values.concat();
            ensure!(
                version == FILE_VERSION,
                "it is of version {version}, and this Weir reads {FILE_VERSION}"
            );
            continue;
        }
        let name = flag(command, &spelling).and_then(Arg::get_long).filter(|&name| name != CONFIG);
        let name = name.with_context(|| {
            format!("`{key}` is not a setting of `weir {}`", command.get_name())
        })?;
        ensure!(settings.insert(name.to_owned(), values).is_none(), "`{name}` is set twice");
    }
    settings.retain(|name, values| values.iter().any(|value| is_set(name, value)));
    Ok(settings)
}

fn read_table(path: &Path) -> anyhow::Result<toml::Table> {
    let text = String::from_utf8(std::fs::read(path)?).ok().context("it is not UTF-8 text")?;
    let text = crate::bom::strip(&text);
    // The parser's own report quotes the line, which may hold a key.
    text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("line {line} is not TOML, such as name = \"value\": {}", error.message())
    })
}

/// As they would be typed after a flag. A table becomes JSON.
fn texts(value: toml::Value) -> anyhow::Result<Vec<String>> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    Ok(match value {
        // JSON has no `inf`.
        toml::Value::Float(number) => vec![number.to_string()],
        other => match serde_json::to_value(other)? {
            Value::Array(items) => items.into_iter().map(text).collect(),
            one => vec![text(one)],
        },
    })
}

impl Sourced {
    /// What would say the same about `arg` on the command line.
    pub fn arguments(&self, arg: &Arg) -> anyhow::Result<Vec<OsString>> {
        let (name, Self { values, origin }) = (arg.get_long().unwrap_or_default(), self);
        let is_list = matches!(arg.get_action(), ArgAction::Append);
        ensure!(is_list || values.len() == 1, "`{name}` in {origin} takes one value");
        if arg.get_action().takes_values() {
            let mut kinds = arg.get_value_names().into_iter().flatten();
            let is_path = kinds.any(|kind| ["PATH", "DIR", "FILE"].contains(&kind.as_str()));
            let typed = |value: &String| if is_path { with_home(value) } else { value.clone() };
            return Ok(values.iter().map(|v| format!("--{name}={}", typed(v)).into()).collect());
        }
        match values[0].to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(vec![format!("--{name}").into()]),
            "0" | "false" | "no" | "off" => Ok(Vec::new()),
            _ => bail!("`{name}` in {origin} must be true or false"),
        }
    }
}

/// No shell has read these paths, so `~/` would otherwise name a folder called `~`.
fn with_home(path: &str) -> String {
    let expanded = path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    expanded.map_or_else(|| path.into(), |path| path.display().to_string())
}

//! Where settings come from. For a subcommand that has `--config`, each flag is taken from the first
//! of: the command line, its `WEIR_*` variable, SGLang's variable for it, the TOML file, its default.
//!
//! Variables and the file become further arguments, so one parser checks them all.

use std::{
    any::TypeId,
    collections::BTreeMap,
    ffi::OsString,
    fmt::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::{
    Arg, ArgAction, ArgMatches, Command,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};
use serde_json::{Map, Value};

use super::sglang;

const CONFIG: &str = "config";

/// The effective value of every flag of the subcommand that was chosen.
#[derive(Default)]
pub struct Settings(pub Vec<Setting>);

pub struct Setting {
    /// The flag's name, without the dashes in front.
    pub name: String,
    /// Null if it has no value.
    pub value: Value,
    /// `None` for a default.
    pub origin: Option<String>,
    /// One of SGLang's flags that Weir only recognises.
    pub foreign: bool,
}

/// Values that did not come from the command line, with their origin, by flag.
type Found = BTreeMap<String, (Vec<String>, String)>;

impl Settings {
    pub fn parse(command: Command, mut args: Vec<OsString>) -> anyhow::Result<(ArgMatches, Self)> {
        let chosen = args.get(1).and_then(|name| command.find_subcommand(name));
        let Some(name) = chosen.filter(|sub| flag(sub, CONFIG).is_some()).map(Command::get_name)
        else {
            return Ok((command.try_get_matches_from(args)?, Self::default()));
        };
        let name = name.to_owned();
        let command = command.mut_subcommand(&name, read_like_argparse);
        let sub = command.find_subcommand(&name).context("the subcommand has gone")?.clone();

        let lenient = sub.clone().mut_args(|arg| arg.required(false));
        // The full parse below reports any fault, with the true usage.
        let found = match lenient.try_get_matches_from(&args[1..]) {
            Ok(given) => find_elsewhere(&sub, &given)?,
            Err(_) => Found::new(),
        };
        for (name, (values, origin)) in &found {
            args.splice(2..2, arguments(&sub, name, values, origin)?);
        }
        let matches = command.try_get_matches_from(args).map_err(|error| blame(error, &found))?;
        let chosen = matches.subcommand_matches(&name).context("the subcommand has gone")?;
        let settings = sub.get_arguments().filter_map(|arg| Setting::read(arg, chosen, &found));
        let settings = Self(settings.collect());
        Ok((matches, settings))
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.name == name)
    }

    /// Writes [`Settings::to_toml`] to standard output.
    pub fn print(&self) -> anyhow::Result<()> {
        Ok(std::io::Write::write_all(&mut std::io::stdout(), self.to_toml().as_bytes())?)
    }

    /// Weir's own flags by their snake_case names, without secrets.
    pub fn public(&self) -> Map<String, Value> {
        let shown = self.0.iter().filter(|setting| !setting.foreign && !setting.is_secret());
        shown.map(|setting| (setting.name.replace('-', "_"), setting.value.clone())).collect()
    }

    /// The same as a file for `--config`, with the origin of each value that is not a default.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        for setting in
            self.0.iter().filter(|s| !s.foreign && ![CONFIG, "dry-run"].contains(&&*s.name))
        {
            let Setting { name, value, origin, .. } = setting;
            _ = match origin {
                _ if value.is_null() => writeln!(text, "# {name} is not set"),
                _ if setting.is_secret() => writeln!(text, "# {name} is set"),
                Some(origin) => {
                    writeln!(text, "{name} = {value}  # from {}", origin.escape_debug())
                }
                None => writeln!(text, "{name} = {value}"),
            };
        }
        text
    }
}

impl Setting {
    fn read(arg: &Arg, matches: &ArgMatches, found: &Found) -> Option<Self> {
        let (name, id) = (arg.get_long()?, arg.get_id().as_str());
        let parsed_type = arg.get_value_parser().type_id();
        let is_text =
            parsed_type == TypeId::of::<String>() || parsed_type == TypeId::of::<PathBuf>();
        let mut values = matches.get_raw(id).into_iter().flatten().map(|raw| {
            let raw = raw.to_string_lossy();
            let plain =
                raw.parse().ok().filter(|value: &Value| value.is_number() || value.is_boolean());
            plain.filter(|_| !is_text).unwrap_or_else(|| raw.into())
        });
        let value = match arg.get_action() {
            ArgAction::Append => values.collect(),
            _ => values.next().unwrap_or_default(),
        };
        let origin = match found.get(name) {
            Some((_, origin)) => Some(origin.clone()),
            None => is_given(arg, matches).then(|| "the command line".into()),
        };
        Some(Self { name: name.into(), value, origin, foreign: arg.is_hide_set() })
    }

    fn is_secret(&self) -> bool {
        self.name.ends_with("api-key") || self.name.ends_with("secret")
    }
}

/// SGLang's scripts rely on Python's argparse: a prefix names a flag, and the last value wins.
fn read_like_argparse(command: Command) -> Command {
    command.infer_long_args(true).args_override_self(true).mut_args(|arg| {
        let takes_values = arg.get_action().takes_values();
        arg.ignore_case(takes_values).allow_negative_numbers(takes_values)
    })
}

fn flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| spellings(arg).any(|spelling| spelling == name))
}

fn spellings(arg: &Arg) -> impl Iterator<Item = &str> {
    arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default())
}

fn is_given(arg: &Arg, matches: &ArgMatches) -> bool {
    matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
}

fn find_elsewhere(command: &Command, given: &ArgMatches) -> anyhow::Result<Found> {
    let mut found = Found::new();
    for arg in command.get_arguments() {
        let Some(name) = arg.get_long() else { continue };
        let own =
            spellings(arg).map(|name| format!("WEIR_{}", name.to_uppercase().replace('-', "_")));
        let set = own.filter_map(|variable| Some((std::env::var(&variable).ok()?, variable)));
        if let Some((value, variable)) = set.chain(sglang::variable_for(name)).next() {
            // An empty key is a secret that failed to load, not a wish for an open server.
            if !value.is_empty() || name.ends_with("api-key") {
                found.insert(name.into(), (vec![value], variable));
            }
        }
    }
    let named = found.get(CONFIG).map(|(values, _)| PathBuf::from(&values[0]));
    if let Some(path) = given.get_one::<PathBuf>(CONFIG).cloned().or(named) {
        let from_file = read_file(command, &path);
        for (name, values) in from_file.with_context(|| format!("cannot use {}", path.display()))? {
            found.entry(name).or_insert((values, path.display().to_string()));
        }
    }
    found.retain(|name, _| flag(command, name).is_some_and(|arg| !is_given(arg, given)));
    Ok(found)
}

fn read_file(command: &Command, path: &Path) -> anyhow::Result<Vec<(String, Vec<String>)>> {
    let text = std::fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{FEFF}');
    // The parser's own report quotes the line, which may hold a key.
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow::anyhow!("line {line} is not TOML: {}", error.message())
    })?;
    let text_of = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let mut settings = Vec::new();
    for (key, value) in table {
        let arg = flag(command, &key.replace('_', "-")).and_then(Arg::get_long);
        let name = arg
            .filter(|&name| name != CONFIG)
            .with_context(|| format!("`{key}` is not a setting"))?;
        let values = match value {
            toml::Value::Float(number) => vec![number.to_string()],
            other => match serde_json::to_value(other)? {
                Value::Array(items) => items.into_iter().map(text_of).collect(),
                one => vec![text_of(one)],
            },
        };
        settings.push((name.into(), values));
    }
    Ok(settings)
}

fn arguments(
    command: &Command,
    name: &str,
    values: &[String],
    origin: &str,
) -> anyhow::Result<Vec<OsString>> {
    let action = flag(command, name).map(Arg::get_action);
    let is_list = matches!(action, Some(ArgAction::Append));
    ensure!(is_list || values.len() == 1, "`{name}` in {origin} takes one value");
    if action.is_some_and(ArgAction::takes_values) {
        return Ok(values.iter().map(|value| format!("--{name}={value}").into()).collect());
    }
    match values[0].to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(vec![format!("--{name}").into()]),
        "0" | "false" | "no" | "off" => Ok(Vec::new()),
        _ => bail!("`{name}` in {origin} must be true or false"),
    }
}

/// Says where a bad value came from, if it is not on the command line for the user to see.
fn blame(error: clap::Error, found: &Found) -> anyhow::Error {
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let name = culprit.trim_start_matches('-').split([' ', '[']).next().unwrap_or_default();
    match (error.kind(), found.get(name)) {
        (ErrorKind::InvalidValue | ErrorKind::ValueValidation, Some((_, origin))) => {
            let report = error.to_string();
            let report =
                report.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            anyhow::anyhow!("{origin}: {}", report.split_whitespace().collect::<Vec<_>>().join(" "))
        }
        _ => error.into(),
    }
}

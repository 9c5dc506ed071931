//! Where settings come from. For a subcommand that has `--config`, each flag is taken from the first
//! of: the command line, its `WEIR_*` variable, SGLang's variable for it, the TOML file, its default.
//!
//! Variables and the file become further arguments, so one parser checks them all.

mod sources;

use std::{
    any::Any,
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::{
    Arg, ArgAction, ArgMatches, Command,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};
use serde_json::{Map, Value};

use self::sources::Found;
use super::sglang;

const CONFIG: &str = "config";
/// The file's `version`, which is also that of a file without one.
const FILE_VERSION: &str = "1";
/// These say how to run this once, so they have no place in a file.
const NOT_PRINTED: [&str; 3] = [CONFIG, "dry-run", "supervised"];

/// The effective value of every flag of the subcommand that was chosen.
#[derive(Clone, Default)]
pub struct Settings(pub Vec<Setting>);

#[derive(Clone)]
pub struct Setting {
    /// The flag's name, without the dashes in front.
    pub name: String,
    /// However it was spelt: a choice by its name, a size or a time as a number in the flag's unit.
    /// Null if it has no value.
    pub value: Value,
    /// `None` for a default.
    pub origin: Option<String>,
    /// One of SGLang's flags that Weir only recognises.
    pub foreign: bool,
}

impl Settings {
    pub fn parse(command: Command, mut args: Vec<OsString>) -> anyhow::Result<(ArgMatches, Self)> {
        let chosen = args.get(1).and_then(|name| command.find_subcommand(name));
        let Some(sub) = chosen.filter(|sub| flag(sub, CONFIG).is_some()).cloned() else {
            return Ok((command.try_get_matches_from(args)?, Self::default()));
        };
        let lenient = sub.clone().mut_args(|arg| arg.required(false));
        // The full parse below reports any fault, with the true usage.
        let found = match lenient.try_get_matches_from(&args[1..]) {
            Ok(given) => sources::find(&sub, &given)?,
            Err(_) => Found::new(),
        };
        for arg in sub.get_arguments() {
            if let Some(sourced) = arg.get_long().and_then(|name| found.get(name)) {
                args.splice(2..2, sourced.arguments(arg)?);
            }
        }
        let matches = command.try_get_matches_from(args).map_err(|error| blame(error, &found))?;
        let (_, chosen) = matches.subcommand().context("the subcommand has gone")?;
        let settings = sub.get_arguments().filter_map(|arg| Setting::read(arg, chosen, &found));
        let settings = Self(settings.collect());
        Ok((matches, settings))
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.name == name)
    }

    /// Weir's own flags by their snake_case names, without secrets.
    pub fn public(&self) -> Map<String, Value> {
        let shown = self.0.iter().filter(|setting| !setting.foreign && !is_secret(&setting.name));
        shown.map(|setting| (setting.name.replace('-', "_"), setting.value.clone())).collect()
    }

    /// Writes a file for `--config` to standard output. Defaults are comments in it, since `weir up`
    /// chooses some settings by itself only while they are not given.
    pub fn print(&self) -> anyhow::Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "version = {FILE_VERSION}")?;
        for setting in self.0.iter().filter(|s| !s.foreign && !NOT_PRINTED.contains(&&*s.name)) {
            let Setting { name, value, origin, .. } = setting;
            match origin {
                _ if value.is_null() => writeln!(out, "# {name} is not set"),
                _ if is_secret(name) => writeln!(out, "# {name} is set"),
                Some(origin) => writeln!(out, "{name} = {value}  # from {}", origin.escape_debug()),
                None => writeln!(out, "# {name} = {value}"),
            }?;
        }
        Ok(())
    }
}

impl Setting {
    fn read(arg: &Arg, matches: &ArgMatches, found: &Found) -> Option<Self> {
        let name = arg.get_long()?;
        let origin = match found.get(name) {
            Some(sourced) => Some(sourced.origin.clone()),
            None => is_given(arg, matches).then(|| "the command line".into()),
        };
        let (value, foreign) = (value_of(arg, matches), sglang::is_foreign(arg));
        Some(Self { name: name.into(), value, origin, foreign })
    }
}

fn value_of(arg: &Arg, matches: &ArgMatches) -> Value {
    fn parsed<T: Any + Clone + Send + Sync>(arg: &Arg, matches: &ArgMatches) -> Option<T> {
        matches.try_get_one(arg.get_id().as_str()).ok()?.cloned()
    }
    let time = parsed::<Duration>(arg, matches).filter(|&time| time < Duration::MAX);
    let number = time.map(|time| time.as_secs_f64()).or(parsed(arg, matches));
    if let Some(number) = number.or(parsed::<u32>(arg, matches).map(f64::from)) {
        // Without a fraction, it is written as a whole number.
        return number.to_string().parse().unwrap_or_default();
    }
    let is_text =
        parsed::<String>(arg, matches).is_some() || parsed::<PathBuf>(arg, matches).is_some();
    let choices = arg.get_possible_values();
    let mut values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten().map(|raw| {
        let raw = raw.to_string_lossy();
        let choice = choices.iter().find(|choice| choice.matches(&raw, true));
        let text = choice.map_or(&*raw, |choice| choice.get_name());
        let plain =
            text.parse().ok().filter(|value: &Value| value.is_number() || value.is_boolean());
        plain.filter(|_| !is_text).unwrap_or_else(|| text.into())
    });
    match arg.get_action() {
        ArgAction::Append => values.collect(),
        _ => values.next().unwrap_or_default(),
    }
}

fn is_secret(name: &str) -> bool {
    name.ends_with("api-key") || name.ends_with("secret")
}

fn flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| spellings(arg).any(|spelling| spelling == name))
}

/// A flag's name, and then its aliases.
pub fn spellings(arg: &Arg) -> impl Iterator<Item = &str> {
    arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default())
}

fn is_given(arg: &Arg, matches: &ArgMatches) -> bool {
    matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
}

/// Says where a bad value came from, if it is not on the command line for the user to see.
fn blame(error: clap::Error, found: &Found) -> anyhow::Error {
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let name = culprit.trim_start_matches('-').split([' ', '[']).next().unwrap_or_default();
    match (error.kind(), found.get(name)) {
        (ErrorKind::InvalidValue | ErrorKind::ValueValidation, Some(sourced)) => {
            let report = error.to_string();
            let report =
                report.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            let words: Vec<_> = report.split_whitespace().collect();
            anyhow!("{}: {}", sourced.origin, words.join(" "))
        }
        _ => error.into(),
    }
}

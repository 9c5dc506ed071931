//! Where a server's settings come from. Each is taken from the first of: the command line, its
//! `WEIR_*` variable, SGLang's variable for it, the TOML file of `--config`, and its default.

use std::{
    collections::BTreeMap,
    env,
    io::{self, Write},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, error::ErrorKind};

use super::{
    flags::{self, Flags},
    sglang,
};
use crate::config::{
    Kind, PublicValues, Section, Written,
    value::switch,
    written::{self, is_set, with_home},
};

const CONFIG: &str = "config";
const DRY_RUN: &str = "dry-run";

/// The command line of a server whose config is a `C`.
pub struct ServerFlags<C> {
    given: BTreeMap<String, Vec<String>>,
    file: Option<PathBuf>,
    config: PhantomData<C>,
}

/// A config, and what else its sources have said.
pub struct Sourced<C> {
    pub config: C,
    pub is_dry_run: bool,
    /// Those of SGLang's flags that are set.
    pub foreign: Vec<sglang::Given>,
    /// Where each setting that is not a default came from, by its name.
    origins: BTreeMap<String, String>,
    file: Option<String>,
}

/// A setting's values, and a variable's name or a file's path.
struct Found {
    texts: Vec<String>,
    origin: String,
}

impl<C: Section> Args for ServerFlags<C> {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new(CONFIG).long(CONFIG).value_name("FILE");
        let dry_run = Arg::new(DRY_RUN).long(DRY_RUN).action(ArgAction::SetTrue);
        Flags::<C>::augment_args(
            command.args([
                (file.value_parser(clap::value_parser!(PathBuf)))
                    .help("A TOML file of settings, named as the flags are"),
                dry_run.help("Print the effective settings and exit, without loading anything"),
            ]),
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<C> FromArgMatches for ServerFlags<C> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let file = matches.get_one::<PathBuf>(CONFIG).cloned();
        Ok(Self { given: flags::given(matches), file, config: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl<C: Section> ServerFlags<C> {
    /// Reads the variables and the file as they are now. `foreign` are the flags of SGLang's that
    /// `weir COMMAND` recognises.
    pub fn load(&self, command: &str, foreign: Vec<sglang::Flag>) -> anyhow::Result<Sourced<C>> {
        let fields = C::fields();
        let known = fields.iter().map(|field| field.about.spellings());
        let known = known.chain(foreign.iter().map(|flag| flag.spellings.clone()));
        let file = self.read_file(command, &known.chain([vec![DRY_RUN]]).collect::<Vec<_>>())?;
        let find = |spellings: &[&str], kind| self.find(spellings, kind, file.as_ref());

        let (mut config, mut origins) = (C::default(), BTreeMap::new());
        for field in &fields {
            let (about, name) = (&field.about, &field.about.name);
            let Some(Found { texts, origin }) = find(&about.spellings(), about.kind)? else {
                ensure!(!about.is_required, missing(name, about.placeholder));
                continue;
            };
            let is_list = about.list_values.is_some();
            ensure!(is_list || texts.len() == 1, "`{name}` in {origin} takes one value");
            field.set(&mut config, &texts).context(origin.clone())?;
            origins.insert(name.clone(), origin);
        }
        let is_on = |found: &Found| found.texts.iter().all(|text| switch(text) == Some(true));
        let mut given = Vec::new();
        for flag in foreign {
            let kind = if flag.takes_values() { Kind::Plain } else { Kind::Switch };
            let found = find(&flag.spellings, kind)?;
            if let Some(mut found) = found.filter(|found| flag.takes_values() || is_on(found)) {
                let value = found.texts.pop().filter(|_| flag.takes_values());
                given.push(sglang::Given { flag, value });
            }
        }
        let is_dry_run = find(&[DRY_RUN], Kind::Switch)?.as_ref().is_some_and(is_on);
        Ok(Sourced {
            config,
            is_dry_run,
            foreign: given,
            origins,
            file: file.map(|file| file.origin),
        })
    }

    fn find(
        &self,
        spellings: &[&str],
        kind: Kind,
        file: Option<&File>,
    ) -> anyhow::Result<Option<Found>> {
        let name = spellings[0];
        if let Some(texts) = self.given.get(name) {
            return Ok(Some(Found { texts: texts.clone(), origin: "the command line".into() }));
        }
        let in_file = || {
            let File { values, origin } = file?;
            let texts = values.get(name).filter(|texts| texts.iter().any(|t| is_set(t, kind)))?;
            Some(Found { texts: texts.clone(), origin: origin.clone() })
        };
        let Some(Found { mut texts, origin }) = from_variable(spellings, kind).or_else(in_file)
        else {
            return Ok(None);
        };
        match kind {
            Kind::Path => texts.iter_mut().for_each(|path| *path = with_home(path)),
            Kind::Switch => ensure!(
                texts.iter().all(|text| switch(text).is_some()),
                "`{name}` in {origin} must be true or false"
            ),
            _ => {}
        }
        Ok(Some(Found { texts, origin }))
    }

    fn read_file(&self, command: &str, known: &[Vec<&str>]) -> anyhow::Result<Option<File>> {
        let named = || Some(with_home(&from_variable(&[CONFIG], Kind::Path)?.texts[0]).into());
        let Some(path) = self.file.clone().or_else(named) else { return Ok(None) };
        let (origin, owner) = (path.display().to_string(), format!("`weir {command}`"));
        let values = read_table(&path).and_then(|table| written::by_name(table, known, &owner));
        Ok(Some(File { values: values.with_context(|| format!("cannot use {origin}"))?, origin }))
    }
}

impl<C: Section> Sourced<C> {
    /// The config's, with the file that it was read from.
    pub fn public_values(&self) -> PublicValues {
        let mut values = self.config.public_values();
        values.insert(CONFIG.into(), self.file.clone().into());
        values.insert("dry_run".into(), self.is_dry_run.into());
        values
    }

    /// Writes a file for `--config` to standard output. Defaults are comments in it, since `weir up`
    /// chooses some settings by itself only while they are not given.
    pub fn print(&self) -> anyhow::Result<()> {
        let mut out = io::stdout().lock();
        writeln!(out, "version = {}", written::VERSION)?;
        for field in C::fields() {
            let (name, value) = (&field.about.name, field.effective(&self.config));
            match self.origins.get(name) {
                _ if value.is_null() => writeln!(out, "# {name} is not set"),
                _ if field.about.kind == Kind::Secret => writeln!(out, "# {name} is set"),
                Some(origin) => writeln!(out, "{name} = {value}  # from {}", origin.escape_debug()),
                None => writeln!(out, "# {name} = {value}"),
            }?;
        }
        Ok(())
    }
}

struct File {
    /// By the names of their settings.
    values: BTreeMap<String, Vec<String>>,
    origin: String,
}

/// Clap cannot require a flag for which a variable or the file may stand.
fn missing(name: &str, placeholder: &str) -> clap::Error {
    let message = format!(
        "the following required arguments were not provided:\n  --{name} <{placeholder}>\n\n\
         For more information, try '--help'.\n"
    );
    clap::Error::raw(ErrorKind::MissingRequiredArgument, message)
}

fn from_variable(spellings: &[&str], kind: Kind) -> Option<Found> {
    let own =
        spellings.iter().map(|name| format!("WEIR_{}", name.to_uppercase().replace('-', "_")));
    let set = own.filter_map(|variable| Some((env::var(&variable).ok()?, variable)));
    // A file of variables that was saved on Windows leaves a carriage return in each.
    let (text, origin) = set
        .chain(sglang::variable_for(spellings[0]))
        .map(|(text, variable)| (text.trim().to_owned(), variable))
        .find(|(text, _)| is_set(text, kind))?;
    Some(Found { texts: vec![text], origin })
}

fn read_table(path: &Path) -> anyhow::Result<BTreeMap<String, Written>> {
    let text = String::from_utf8(std::fs::read(path)?).ok().context("it is not UTF-8 text")?;
    let text = crate::bom::strip(&text);
    // The parser's own report quotes the line, which may hold a key.
    toml::from_str(text).map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        // So does its report of a number that is too large.
        let message = error.message();
        let message = message.split_once(": integer `").map_or(message, |(kind, _)| kind);
        anyhow!("line {line} is not TOML, such as name = \"value\": {message}")
    })
}

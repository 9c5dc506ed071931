//! The flags of a config's sections, made from the declarations of their fields.

use std::{collections::BTreeMap, ops::Deref};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches, ValueHint,
    builder::{PossibleValue, PossibleValuesParser},
    error::ErrorKind,
    parser::ValueSource,
};
use serde_json::Value;

use crate::config::{Field, Kind, Section, Written};

/// A section that is filled from the command line alone.
#[derive(Clone, Debug)]
pub struct Flags<S>(pub S);

impl<S> Deref for Flags<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: Section> Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(S::fields().into_iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S: Section> FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let mut flags = Self(S::default());
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        let given = given(matches);
        for field in S::fields() {
            let set = given.get(&field.about.name).map(|texts| field.set(&mut self.0, texts));
            set.transpose().map_err(|why| Error::raw(ErrorKind::ValueValidation, why))?;
        }
        Ok(())
    }
}

/// The values of each flag that is on the command line, by its id. A switch has `true`.
pub fn given(matches: &ArgMatches) -> BTreeMap<String, Vec<String>> {
    let ids = matches.ids().map(|id| id.as_str());
    let typed = ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
    let texts = |id| matches.get_raw(id).into_iter().flatten().map(|raw| raw.display().to_string());
    typed.map(|id| (id.into(), texts(id).collect())).collect()
}

/// Its id is the setting's name. Clap checks each value, so that a bad one is a usage error.
fn flag<S: Section>(field: Field<S>) -> Arg {
    let about = &field.about;
    let mut arg = Arg::new(&about.name)
        .long(&about.name)
        .aliases(&about.aliases)
        .visible_aliases(about.short_name)
        .help(about.help)
        .help_heading(about.heading);
    if about.kind == Kind::Switch {
        return arg.action(ArgAction::SetTrue);
    }
    arg = match about.list_values {
        Some(most) => arg.action(ArgAction::Append).num_args(1..=most).value_delimiter(','),
        None if about.repeats => arg.action(ArgAction::Append),
        None => arg.action(ArgAction::Set),
    };
    let default: Value = field.effective(&S::default());
    let default = Written::from(default).into_texts().pop().filter(|_| !about.is_required);
    arg = arg.value_name(about.placeholder).default_values(default).allow_negative_numbers(true);
    if about.kind == Kind::Path {
        arg = arg.value_hint(ValueHint::AnyPath);
    }
    if let Kind::Choice(choices) = about.kind {
        let choice =
            |names: &&'static [&'static str]| PossibleValue::new(names[0]).aliases(&names[1..]);
        return arg.value_parser(PossibleValuesParser::new(choices.iter().map(choice)));
    }
    let field = std::sync::Arc::new(field);
    arg.value_parser(move |text: &str| {
        let checked = field.set(&mut S::default(), &[text.into()]);
        checked.map(|()| text.to_owned()).map_err(|invalid| invalid.why)
    })
}

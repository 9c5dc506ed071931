//! The file of `weir bench parity`, version 1: JSON, with each prompt and what the reference said.
//!
//! Prompts are stored, not seeds, so that a file outlives any change to the text that Weir makes.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::loadgen::target::{Reply, Route};

const FORMAT: &str = "weir-parity";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: String,
    version: u32,
    pub model: String,
    pub route: Route,
    pub output_tokens: u32,
    pub top_logprobs: u32,
    pub groups: Vec<Group>,
}

/// The probes of one length.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pub length: u32,
    pub probes: Vec<Probe>,
}

#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub prompt: String,
    /// The number that the prompt hides.
    pub answer: String,
    pub reply: Reply,
}

impl Group {
    /// How many of its numbers the recorded server repeated.
    pub fn recalled(&self) -> usize {
        self.probes.iter().filter(|probe| probe.is_recalled_by(&probe.reply)).count()
    }
}

impl Probe {
    pub fn is_recalled_by(&self, reply: &Reply) -> bool {
        reply.text.contains(&self.answer)
    }
}

impl Record {
    pub fn new(model: String, route: Route, output_tokens: u32, top_logprobs: u32) -> Self {
        let (format, groups) = (FORMAT.into(), Vec::new());
        Self { format, version: VERSION, model, route, output_tokens, top_logprobs, groups }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let json: Value = crate::json::parse(bytes)?;
        ensure!(json["format"] == FORMAT, "`weir bench parity record` did not write it");
        let version = &json["version"];
        ensure!(*version == VERSION, "it is of version {version}, and this Weir reads {VERSION}");
        let record: Self = crate::json::typed(&json)?;
        // Any server would pass a comparison with an empty record.
        let is_sound = |group: &Group| {
            !group.probes.is_empty() && group.probes.iter().all(|probe| has_logprobs(&probe.reply))
        };
        ensure!(
            !record.groups.is_empty() && record.groups.iter().all(is_sound),
            "it has no probes, or one without logprobs"
        );
        Ok(record)
    }
}

pub fn has_logprobs(reply: &Reply) -> bool {
    !reply.positions.is_empty() && reply.positions.iter().all(|position| !position.top.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str =
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/stored/parity-v1.json"));

    #[test]
    fn a_file_of_version_1_is_read_and_written_back_the_same() {
        let record = Record::parse(FIXTURE.as_bytes()).unwrap();
        let fixture: Value = serde_json::from_str(FIXTURE).unwrap();
        let probe = &record.groups[0].probes[0];
        assert_eq!((record.groups[0].length, &*probe.answer), (64, "18644"));
        assert_eq!((&*probe.reply.text, probe.reply.usage.prompt_tokens), (" 18644.", 73));
        assert_eq!(probe.reply.positions[0].top[1].0, " the");
        assert!((probe.reply.positions[0].top[1].1 + 4.734119).abs() < 1e-6);
        assert_eq!(serde_json::to_value(record).unwrap(), fixture);
        assert!(Record::parse(format!("\u{FEFF}{FIXTURE}\r\n").as_bytes()).is_ok());
    }

    #[test]
    fn a_file_that_is_newer_foreign_cut_or_empty_is_refused_with_the_reason() {
        let why = |text: &str| Record::parse(text.as_bytes()).err().unwrap().to_string();
        let with = |field: &str, value: Value| {
            let mut json: Value = serde_json::from_str(FIXTURE).unwrap();
            json[field] = value;
            why(&json.to_string())
        };
        assert!(with("version", 2.into()).contains("of version 2"));
        assert!(with("format", Value::Null).contains("did not write it"));
        assert!(with("groups", Value::Array(Vec::new())).contains("no probes"));
        assert!(with("route", 5.into()).starts_with("route"));
        assert!(why(&FIXTURE[..100]).contains("not valid JSON"));
    }
}

//! What a worker tells a router about its model's text, so that a router needs no model path and
//! renders a prompt exactly as the worker would.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::flags::ModelFlags;
use crate::text::ModelText;

const TEMPLATE: &str = "chat_template.jinja";
/// The file of `--chat-template`, which unlike the checkpoint's own overrides a built-in format.
const CHOSEN_TEMPLATE: &str = "chosen_template.jinja";
const MODEL_FILES: [&str; 2] = ["config.json", "generation_config.json"];
const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", TEMPLATE];

/// Where a model's files are.
pub struct Sources {
    pub model_dir: PathBuf,
    pub tokenizer_dir: PathBuf,
    pub template: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub flags: ModelFlags,
    files: BTreeMap<String, String>,
}

impl Sources {
    pub fn load_text(&self) -> anyhow::Result<ModelText> {
        ModelText::load(&self.model_dir, &self.tokenizer_dir, self.template.as_deref())
    }

    fn files(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let model = MODEL_FILES.map(|name| (name, self.model_dir.join(name)));
        let tokenizer = TOKENIZER_FILES.map(|name| (name, self.tokenizer_dir.join(name)));
        model
            .into_iter()
            .chain(tokenizer)
            .chain(self.template.clone().map(|t| (CHOSEN_TEMPLATE, t)))
    }
}

impl Description {
    pub fn encode(flags: &ModelFlags, sources: &Sources) -> anyhow::Result<Vec<u8>> {
        let mut files = BTreeMap::new();
        for (name, path) in sources.files().filter(|(_, path)| path.exists()) {
            let text = fs::read_to_string(&path);
            files.insert(name.into(), text.with_context(|| path.display().to_string())?);
        }
        Ok(rmp_serde::to_vec_named(&Self { flags: flags.clone(), files })?)
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(rmp_serde::from_slice(bytes)?)
    }

    pub fn load_text(&self) -> anyhow::Result<ModelText> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder: see TMPDIR")?;
        let dir = folder.path();
        let template = self.files.contains_key(CHOSEN_TEMPLATE).then(|| dir.join(CHOSEN_TEMPLATE));
        let sources = Sources { model_dir: dir.into(), tokenizer_dir: dir.into(), template };
        for (name, path) in sources.files() {
            self.files.get(name).map(|text| fs::write(path, text)).transpose()?;
        }
        sources.load_text()
    }
}

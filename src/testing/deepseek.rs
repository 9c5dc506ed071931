//! DeepSeek's own files, from `../shared/data` beside the checkout, or else from the hub.
//!
//! Where a function gives `None`, it has recorded a skip for the calling test.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use super::{lacking, or_skip};
use crate::hub::{self, Needs};

/// A download is tried once in a process, and its failure is every caller's reason to skip.
type Download = LazyLock<Result<PathBuf, String>>;

static FLASH: Download = LazyLock::new(|| download("deepseek-ai/DeepSeek-V4-Flash", Needs::Text));
static FLASH_0731: Download =
    LazyLock::new(|| download("deepseek-ai/DeepSeek-V4-Flash-0731", Needs::Config));

fn download(repo: &str, needs: Needs) -> Result<PathBuf, String> {
    hub::resolve(repo, None, needs).map_err(|error| format!("{error:#}"))
}

fn local(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(name);
    path.exists().then_some(path)
}

/// A folder with the config and the tokenizer of DeepSeek-V4-Flash.
pub fn flash_dir() -> Option<PathBuf> {
    local("deepseek-v4-flash").or_else(|| or_skip(FLASH.clone()))
}

/// The config files of the first release, which has MTP, and of the 0731 release, which has DSpark.
pub fn flash_configs() -> Option<[PathBuf; 2]> {
    let first = flash_dir()?.join("config.json");
    let downloaded = || Some(or_skip(FLASH_0731.clone())?.join("config.json"));
    Some([first, local("deepseek-v4-flash/config-0731.json").or_else(downloaded)?])
}

/// A folder of inputs to DeepSeek's chat encoder and parser, with their outputs. The hub has only a few.
pub fn chat_vectors() -> Option<PathBuf> {
    local("chat-vectors").or_else(|| lacking("../shared/data/chat-vectors"))
}

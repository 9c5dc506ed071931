//! Real clients against a scripted model: runs `tests/clients/scripted.py`, which says more.

use std::{path::Path, process::Command};

use super::fixture::{Act, Setup};
use crate::{request::Request, text::fixtures::tiny};

/// Follows the last `script-HEX` in the prompt, a JSON list of replies: the first to begin with, and
/// the next after each tool result. A request without tools gets the last.
fn follow_script(request: &Request) -> Act {
    let prompt = tiny().tokenizer.decode(&request.prompt, false);
    let Some((_, rest)) = prompt.rsplit_once("script-") else { return Act::Say("Hello.".into()) };
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let script: Vec<u8> = rest.as_bytes().chunks(2).map_while(byte).collect();
    let replies: Vec<String> = serde_json::from_slice(&script).unwrap();
    let turn =
        if request.grammar.is_some() { rest.matches("<tool_result>").count() } else { usize::MAX };
    let thought = if prompt.ends_with("<think>") { "Let me see.</think>" } else { "" };
    Act::Say(format!("{thought}{}", replies[turn.min(replies.len() - 1)]))
}

fn run_clients(selection: &str) {
    let python = std::env::var_os("WEIR_PYTHON").ok_or("WEIR_PYTHON, which tests/run sets");
    let Some(python) = crate::testing::or_skip(python) else { return };
    let served = Setup { context_tokens: 1 << 18, ..Setup::default() }.serve(follow_script);
    let output = Command::new(python)
        .args(["-m", "pytest", "-q", "--tb=short", "-k", selection, "scripted.py"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients"))
        .env("WEIR_SCRIPTED_URL", format!("http://{}", served.address))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[test]
fn the_openai_and_anthropic_sdks_complete_tool_loops() {
    run_clients("sdk");
}

#[test]
fn opencode_edits_a_file() {
    run_clients("opencode");
}

#[test]
#[ignore = "full run"]
fn claude_code_and_codex_edit_a_file() {
    run_clients("claude_code or codex");
}

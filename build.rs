//! Gives the crate the commit that it is built from, as `WEIR_COMMIT`, if that can be found.

use std::{env, fs, path::Path, process::Command};

fn main() {
    // A container's build has the sources without their history.
    let given = env::var("WEIR_BUILD_COMMIT").ok().filter(|commit| !commit.is_empty());
    // With no `rerun-if` line, Cargo runs this again whenever the package changes. That is right for
    // one that Cargo has fetched or packed, whose files it does not watch.
    if !Path::new(".cargo-ok").exists() && !Path::new(".cargo_vcs_info.json").exists() {
        println!("cargo::rerun-if-env-changed=WEIR_BUILD_COMMIT");
        if given.is_none() {
            watch_git();
        }
    }
    if let Some(commit) = given.or_else(from_package).or_else(from_git) {
        println!("cargo::rustc-env=WEIR_COMMIT={}", commit.chars().take(12).collect::<String>());
    }
}

/// `cargo package` writes `{"git": {"sha1": "..."}}`.
fn from_package() -> Option<String> {
    let info = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(info.split_once("\"sha1\"")?.1.split('"').nth(1)?.into())
}

fn from_git() -> Option<String> {
    // Sources without a repository of their own may lie inside an unrelated one.
    if !Path::new(".git").exists() {
        return None;
    }
    git(&["rev-parse", "--verify", "HEAD"])
}

/// Only this worktree's files are watched, so a commit in another one rebuilds nothing. The reflog
/// notices a commit to a branch whose ref is packed. A missing file would always count as changed.
fn watch_git() {
    let branch = git(&["symbolic-ref", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        let path = git(&["rev-parse", "--git-path", name]);
        if let Some(path) = path.filter(|path| Path::new(path).exists()) {
            println!("cargo::rerun-if-changed={path}");
        }
    }
}

fn git(arguments: &[&str]) -> Option<String> {
    // Naming the repository keeps git from searching upwards, or from taking a hook's GIT_DIR.
    let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

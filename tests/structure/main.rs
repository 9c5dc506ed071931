//! The rules of the crate's layout, checked on its source text. Test code is exempt.
//!
//! Each rule is tried on the real tree, and on made-up source that breaks it.

mod imports;
mod kernels;
mod package;
mod source;

use std::path::Path;

use source::{Mention, Source};

/// Whether a mention breaks the rule.
type Rule = fn(&Source, &Mention) -> bool;

const BACKENDS: [&str; 3] = ["cpu", "wgpu", "cuda"];
const DEVICE_CRATES: [&str; 2] = ["wgpu", "cudarc"];
const EFFECTS: [&[&str]; 10] = [
    &["std", "env"],
    &["std", "fs"],
    &["std", "io"],
    &["std", "net"],
    &["std", "process"],
    &["std", "thread"],
    &["sync", "mpsc"],
    &["time", "Instant"],
    &["memmap2"],
    &["tokio"],
];
const EFFECT_NAMES: [&str; 7] =
    ["SystemTime", "Mutex", "RwLock", "Condvar", "println", "eprintln", "dbg"];

impl Mention {
    fn layer(&self) -> &str {
        self.module.first().map_or("", String::as_str)
    }

    fn names(&self, segments: &[&str]) -> bool {
        self.path.windows(segments.len()).any(|window| window == segments)
    }

    fn starts_in(&self, roots: &[&str]) -> bool {
        self.path.len() > 1 && roots.contains(&self.path[0].as_str())
    }
}

impl Source {
    fn is_below(&self, layer: &str, other: &str) -> bool {
        let depth = |name| self.layers.iter().position(|layer| layer == name);
        depth(other).is_some() && depth(layer) > depth(other)
    }

    fn breaches(&self, rule: Rule) -> Vec<String> {
        let breaches = self.mentions.iter().filter(|mention| rule(self, mention));
        breaches.map(|mention| format!("{}: {}", mention.place, mention.path.join("::"))).collect()
    }
}

fn imports_upwards(source: &Source, mention: &Mention) -> bool {
    mention.starts_in(&["crate"]) && source.is_below(mention.layer(), &mention.path[1])
}

fn has_effects_in_the_scheduler(_: &Source, mention: &Mention) -> bool {
    mention.layer() == "scheduler"
        && (EFFECTS.iter().any(|path| mention.names(path))
            || EFFECT_NAMES.iter().any(|name| mention.names(&[name])))
}

fn names_tokio_below_transport(source: &Source, mention: &Mention) -> bool {
    source.is_below(mention.layer(), "transport") && mention.path[0].starts_with("tokio")
}

fn names_a_concrete_backend(_: &Source, mention: &Mention) -> bool {
    let names_one = BACKENDS.iter().any(|backend| mention.names(&["backend", backend]));
    match mention.layer() {
        "cli" | "worker" | "browser" => false,
        // A re-export from the module's root would let every other layer name a backend unseen.
        "backend" => mention.module.len() == 1 && (names_one || mention.starts_in(&BACKENDS)),
        _ => names_one || mention.starts_in(&DEVICE_CRATES),
    }
}

fn names_clap_outside_cli(_: &Source, mention: &Mention) -> bool {
    mention.layer() != "cli" && mention.starts_in(&["clap", "clap_complete"])
}

fn imports_the_worker_into_the_router(_: &Source, mention: &Mention) -> bool {
    mention.layer() == "router" && mention.names(&["crate", "worker"])
}

/// The strings from the scheduler down that spell a flag. `Setting` names one for them.
fn flags_in_low_layers(source: &Source) -> Vec<String> {
    let is_flag = |word: &str| {
        let name = word.strip_prefix("--");
        name.is_some_and(|name| name.starts_with(|c: char| c.is_ascii_lowercase()))
    };
    let found = source.strings_where(|layer, text| {
        source.is_below(layer, "transport") && text.split([' ', '(', '`']).any(is_flag)
    });
    // The CUDA backend's are the options of NVIDIA's compiler and of Docker.
    let exempt = ["setting.rs", "cuda/nvrtc.rs", "cuda/compiler.rs", "cuda/driver.rs"];
    let is_exempt = |line: &String| exempt.iter().any(|file| line.contains(&format!("/{file}: ")));
    found.into_iter().filter(|line| !is_exempt(line)).collect()
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn assert_holds(rule: Rule) {
    let source = Source::read(&repository().join("src"));
    for layer in ["cli", "transport", "scheduler", "backend"] {
        assert!(
            source.layers.iter().any(|name| name == layer),
            "the rules need `mod {layer};` in src/lib.rs"
        );
    }
    let breaches = source.breaches(rule);
    assert!(breaches.is_empty(), "the rule is broken at\n{}", breaches.join("\n"));
}

/// Checks the rule's verdict on each `(file, text, is a breach)`, alone in a crate with the usual layers.
#[track_caller]
fn assert_verdicts(rule: Rule, cases: &[(&str, &str, bool)]) {
    let lib = "mod cli; #[cfg(unix)] mod worker; mod transport; mod scheduler; mod runner; mod backend; mod ops; pub use cli::main;";
    for &(file, text, is_breach) in cases {
        let source = Source::parse(&[
            ("lib.rs", lib),
            ("ops/mod.rs", "#[cfg(test)] pub mod tests;"),
            (file, text),
        ]);
        assert_eq!(!source.breaches(rule).is_empty(), is_breach, "{file}: {text}");
    }
}

#[test]
fn imports_point_down_the_list_in_lib_rs() {
    assert_holds(imports_upwards);
}

#[test]
fn an_upward_import_is_noticed_however_it_is_written() {
    assert_verdicts(
        imports_upwards,
        &[
            ("ops/row.rs", "use crate::scheduler::Scheduler;", true),
            ("runner.rs", "use crate::{ops::Op, worker::{self, Engine}};", true),
            ("ops/row.rs", "fn f() { format!(\"{}\", super::super::cli::name()); }", true),
            ("ops/row.rs", "mod inner { use super::super::super::cli::*; }", true),
            ("ops/row.rs", "#[cfg(test)] use a::b; use crate::cli;", true),
            ("ops/row.rs", "struct S { #[cfg(test)] a: Map<u8, u8>, b: crate::cli::Flags }", true),
            ("ops/row.rs", "mod inner { use super::super::cli; }", false),
            ("scheduler/mod.rs", "use crate::{ops::Op, scheduler::tree};", false),
            (
                "ops/row.rs",
                "/// See [`crate::cli`].\nconst S: &str = \"crate::cli\"; // crate::cli",
                false,
            ),
            ("ops/row.rs", "#[cfg(test)] mod tests { use crate::cli; }", false),
            ("ops/tests/helpers.rs", "use crate::cli;", false),
        ],
    );
}

#[test]
fn the_scheduler_names_no_io_clock_or_lock() {
    assert_holds(has_effects_in_the_scheduler);
}

#[test]
fn io_a_clock_or_a_lock_in_the_scheduler_is_noticed() {
    assert_verdicts(
        has_effects_in_the_scheduler,
        &[
            ("scheduler/tree.rs", "use std::{fmt, fs};", true),
            ("scheduler/tree.rs", "use std::time::{Duration, Instant};", true),
            ("scheduler/tree.rs", "use std::sync::*; struct S(Mutex<u8>);", true),
            ("scheduler/tree.rs", "#[tokio::main] fn f() {}", true),
            ("scheduler/tree.rs", "use std::{sync::Arc, time::Duration};", false),
            ("worker/mod.rs", "use std::time::Instant;", false),
        ],
    );
}

#[test]
fn nothing_below_transport_names_tokio() {
    assert_holds(names_tokio_below_transport);
}

#[test]
fn tokio_below_transport_is_noticed() {
    assert_verdicts(
        names_tokio_below_transport,
        &[
            ("runner/mod.rs", "fn f() { tokio::spawn(g()); }", true),
            ("worker/mod.rs", "fn f() { tokio::spawn(g()); }", false),
        ],
    );
}

#[test]
fn only_cli_the_worker_and_the_browser_name_a_concrete_backend() {
    assert_holds(names_a_concrete_backend);
}

#[test]
fn a_concrete_backend_elsewhere_is_noticed() {
    assert_verdicts(
        names_a_concrete_backend,
        &[
            ("runner/mod.rs", "use crate::backend::{Backend, cuda::Cuda};", true),
            ("scheduler/mod.rs", "use crate::backend; type B = backend::cpu::Cpu;", true),
            ("runner/mod.rs", "fn f(device: wgpu::Device) {}", true),
            ("backend/mod.rs", "pub mod cpu; pub use cpu::Cpu;", true),
            ("backend/mod.rs", "pub mod cpu;", false),
            ("backend/cases/mod.rs", "use super::cpu::Cpu;", false),
            ("cli/selftest.rs", "use crate::backend::cuda::Cuda;", false),
            ("worker/backends.rs", "use crate::backend::cuda::Cuda;", false),
        ],
    );
}

#[test]
fn only_cli_names_clap() {
    assert_holds(names_clap_outside_cli);
    assert_verdicts(
        names_clap_outside_cli,
        &[
            ("backend/mod.rs", "#[cfg_attr(unix, derive(clap::ValueEnum))] enum E {}", true),
            ("cli/mod.rs", "use clap::Args;", false),
        ],
    );
}

#[test]
fn the_router_never_imports_the_worker() {
    assert_holds(imports_the_worker_into_the_router);
    assert_verdicts(
        imports_the_worker_into_the_router,
        &[
            ("router/mod.rs", "use crate::{rpc, worker::Engine};", true),
            ("cli/mod.rs", "use crate::worker::Engine;", false),
        ],
    );
}

#[test]
fn no_string_from_the_scheduler_down_spells_a_flag() {
    assert_eq!(flags_in_low_layers(&Source::read(&repository().join("src"))), [""; 0]);
}

#[test]
fn a_flag_in_a_low_layer_is_noticed() {
    let count = |file, text| {
        let lib = "mod cli; mod transport; mod scheduler; mod runner;";
        flags_in_low_layers(&Source::parse(&[("lib.rs", lib), (file, text)])).len()
    };
    assert_eq!(count("scheduler/mod.rs", r#"const S: &str = "full (--max-queued-tokens)";"#), 1);
    assert_eq!(count("runner/mod.rs", r#"const S: &str = "models--owner -- or ---";"#), 0);
    assert_eq!(count("cli/mod.rs", r#"const S: &str = "--port";"#), 0);
}

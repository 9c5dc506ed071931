//! Imports that must not exist, beyond those that the order of the layers forbids.

use std::fs;

use super::{
    assert_holds, assert_verdicts, repository,
    source::{Mention, Source},
};

/// The table imports every handler, and only the HTTP server imports the table.
fn names_the_route_table(_: &Source, mention: &Mention) -> bool {
    let may = mention.module.get(1).is_some_and(|module| module == "http" || module == "routes");
    mention.layer() == "api" && !may && mention.names(&["api", "routes"])
}

fn ties_loadgen_to_weir(_: &Source, mention: &Mention) -> bool {
    let is_plumbing = || ["loadgen", "https", "json"].contains(&mention.path[1].as_str());
    mention.layer() == "loadgen"
        && (mention.starts_in(&["clap"]) || mention.starts_in(&["crate"]) && !is_plumbing())
}

#[test]
fn a_dialect_knows_nothing_of_the_route_table() {
    assert_holds(names_the_route_table);
    assert_verdicts(
        names_the_route_table,
        &[
            ("api/openai/mod.rs", "use super::{error::ApiError, routes::Access};", true),
            ("api/sglang/info.rs", "use crate::api::routes;", true),
            ("api/openai/mod.rs", "use super::call::Call;", false),
            ("api/http/guards.rs", "use crate::api::routes::Access;", false),
        ],
    );
}

#[test]
fn loadgen_needs_no_engine_and_no_command_line() {
    assert_holds(ties_loadgen_to_weir);
    assert_verdicts(
        ties_loadgen_to_weir,
        &[
            ("loadgen/load.rs", "use crate::model::json;", true),
            ("loadgen/load.rs", "use clap::Args;", true),
            ("loadgen/load.rs", "use super::target::Target; use crate::https;", false),
        ],
    );
}

/// This reads text, since [`Source`] leaves out the code of tests and fuzz targets.
#[test]
fn the_fuzz_targets_are_all_listed_in_fuzz_and_no_module_imports_the_list() {
    let list = fs::read_to_string(repository().join("fuzz/targets.rs")).unwrap();
    let (mut files, mut targets) = (Vec::new(), 0);
    super::source::read_files(&repository().join("src"), "", &mut files);
    for (file, text) in files {
        assert!(file == "lib.rs" || !text.contains("fuzz_targets"), "{file} imports the list");
        assert!(!file.starts_with("fuzz/") || !text.contains("crate::"), "{file} imports a layer");
        if !text.contains("fuzz::Target") {
            continue;
        }
        let declared = text.lines().filter_map(|line| line.trim().strip_prefix("pub const "));
        for (name, _) in declared.filter_map(|line| line.split_once(": Target = ")) {
            assert!(list.contains(&format!("::{name},")), "the list lacks {name} of {file}");
            targets += 1;
        }
    }
    assert_eq!(list.matches("::fuzz::").count(), targets + 1, "one for each target, and a `use`");
}

//! The crate's archive and the container's context hold every file that the build embeds.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{repository, source::Source};

/// The top folders of the repository that are named in files which embed others. A macro may put a
/// path together, so each string of such a file is tried, from its folder and from the root.
fn embedded_folders(source: &Source) -> BTreeSet<String> {
    let root = repository().canonicalize().unwrap();
    let is_embedding = |name: &str| ["include_str", "include_bytes"].contains(&name);
    let embeds = source.mentions.iter().filter(|mention| is_embedding(&mention.path[0]));
    let files: BTreeSet<_> =
        embeds.filter_map(|m| m.place.strip_prefix("src/")?.split(':').next()).collect();
    let strings = source.strings.iter().filter(|(file, _)| files.contains(file.as_str()));
    let paths = strings.flat_map(|(file, text)| {
        let from_file = root.join("src").join(file).with_file_name("").join(text);
        [from_file, root.join(text.trim_start_matches('/'))]
    });
    let top = |path: &Path| Some(path.strip_prefix(&root).ok()?.iter().next()?.to_str()?.into());
    paths.filter_map(|path| top(&path.canonicalize().ok()?)).collect()
}

#[test]
fn the_package_and_the_image_hold_all_that_is_embedded() {
    let read = |file| fs::read_to_string(repository().join(file)).unwrap();
    let manifest: toml::Table = read("Cargo.toml").parse().unwrap();
    let packaged = manifest["package"]["include"].as_array().unwrap();
    let context = read("deploy/Containerfile.dockerignore");
    let folders = embedded_folders(&Source::read(&repository().join("src")));
    assert!(folders.contains("cuda") && folders.contains("shaders"), "found only {folders:?}");
    for folder in folders {
        assert!(packaged.contains(&format!("/{folder}").into()), "Cargo.toml leaves out {folder}");
        assert!(
            context.lines().any(|line| line == format!("!{folder}")),
            "the image lacks {folder}"
        );
    }
}

#[test]
fn a_file_that_only_a_test_embeds_is_not_needed() {
    let embed = r#"const A: &str = include_str!("../docs/README.md");"#;
    let folders = |text: &str| Vec::from_iter(embedded_folders(&Source::parse(&[("a.rs", text)])));
    assert_eq!(folders(embed), ["docs"]);
    assert_eq!(folders(&format!("#[cfg(test)] mod tests {{ {embed} }}")), [""; 0]);
}

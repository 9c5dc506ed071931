//! Finds NVIDIA's optional libraries where distributions, toolkits and pip put them.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::backend::{DeviceError, Result};

/// Loads the first of `names` that the system's loader or one of the usual folders has. It returns
/// the library's path too, which is a bare name if the loader found it.
pub fn find(names: &[String]) -> Option<(Library, PathBuf)> {
    let folders = folders();
    let mut paths = names.iter().flat_map(|name| folders.iter().map(move |dir| dir.join(name)));
    paths.find_map(|path| Some((load(&path)?, path)))
}

pub fn load(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, from folders that the user controls.
    unsafe { Library::new(path) }.ok()
}

/// # Safety
/// `F` must be the function's type, and may be called only while `library` is loaded.
pub unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| DeviceError(format!("the library lacks {name}")))
}

fn folders() -> Vec<PathBuf> {
    let from_env = |name| env::var_os(name).map(PathBuf::from);
    let mut toolkits: Vec<_> =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(from_env).collect();
    toolkits.extend(children(Path::new("/usr/local"), "cuda"));
    toolkits.push("/opt/cuda".into());

    let mut pythons: Vec<_> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(from_env).collect();
    toolkits.extend(pythons.clone());
    pythons.extend(env::home_dir().map(|home| home.join(".local")));
    // The prefix of each `bin` on the path covers the system's Python and any other in use.
    let path = env::var_os("PATH").unwrap_or_default();
    pythons.extend(env::split_paths(&path).filter_map(|bin| Some(bin.parent()?.to_owned())));
    toolkits.extend(pythons.iter().filter(|prefix| prefix.is_absolute()).flat_map(|p| wheels(p)));

    let libraries = toolkits.iter().flat_map(|root| [root.join("lib64"), root.join("lib")]);
    [PathBuf::new()].into_iter().chain(libraries.filter(|folder| folder.is_dir())).collect()
}

/// The folders of NVIDIA's wheels under a Python prefix.
fn wheels(prefix: &Path) -> Vec<PathBuf> {
    let versions = ["lib", "lib64"].map(|lib| children(&prefix.join(lib), "python3")).concat();
    let sites = versions.iter().flat_map(|v| [v.join("site-packages"), v.join("dist-packages")]);
    sites.flat_map(|site| children(&site.join("nvidia"), "")).collect()
}

/// The entries of `folder` whose names start with `prefix`, latest version first.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_found_in_both_of_pips_layouts() {
        let prefix = tempfile::tempdir().unwrap();
        let expected = [
            "lib/python3.12/site-packages/nvidia/cu13",
            "lib/python3.11/dist-packages/nvidia/cuda_nvrtc",
        ]
        .map(|folder| prefix.path().join(folder));
        expected.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        assert_eq!(wheels(prefix.path()), expected);
    }
}

//! Where a model's files are read from: the file system or, in a browser, what the page has
//! mounted.

use std::io::{Error, Result};
use std::path::Path;

#[cfg(not(target_arch = "wasm32"))]
pub use self::stored::{exists, open, read};

#[cfg(target_arch = "wasm32")]
pub use self::mounted::{exists, mount, read, take};

pub fn read_to_string(path: &Path) -> Result<String> {
    String::from_utf8(read(path)?).map_err(|_| Error::other("it is not UTF-8 text"))
}

/// Whether joining `name` to a folder stays inside that folder, on every platform.
pub fn is_contained(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c == ':' || c.is_control())
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

#[cfg(not(target_arch = "wasm32"))]
mod stored {
    use std::fs::File;
    use std::io::{Error, ErrorKind, Read, Result};
    use std::path::Path;

    /// A broken link counts, so that it is reported and not taken for a file that the model lacks.
    pub fn exists(path: &Path) -> bool {
        path.symlink_metadata().is_ok()
    }

    /// A hub's snapshot holds only links, which break when it is copied or mounted on its own.
    pub fn open(path: &Path) -> Result<File> {
        File::open(path).map_err(|error| match path.read_link() {
            Ok(target) if error.kind() == ErrorKind::NotFound => Error::other(format!(
                "it is a link to {}, which is missing; mount the whole hub cache, or copy with cp -rL",
                target.display()
            )),
            _ => error,
        })
    }

    /// Reads a file other than weights.
    pub fn read(path: &Path) -> Result<Vec<u8>> {
        /// The largest tokenizers take about half of this.
        const MAX_BYTES: u64 = 64 << 20;
        let mut bytes = Vec::new();
        if open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
            return Err(Error::other(format!("it is over {} MiB", MAX_BYTES >> 20)));
        }
        Ok(bytes)
    }
}

#[cfg(target_arch = "wasm32")]
mod mounted {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::io::{ErrorKind, Result};
    use std::path::{Path, PathBuf};

    thread_local! {
        static FILES: RefCell<BTreeMap<PathBuf, Vec<u8>>> = RefCell::default();
    }

    pub fn mount(path: PathBuf, bytes: Vec<u8>) {
        FILES.with_borrow_mut(|files| files.insert(path, bytes));
    }

    pub fn exists(path: &Path) -> bool {
        FILES.with_borrow(|files| files.contains_key(path))
    }

    pub fn read(path: &Path) -> Result<Vec<u8>> {
        FILES.with_borrow(|files| files.get(path).cloned()).ok_or(ErrorKind::NotFound.into())
    }

    /// Unmounts a file and returns it. Weights are too large to copy within 4 GiB of addresses.
    pub fn take(path: &Path) -> Result<Vec<u8>> {
        FILES.with_borrow_mut(|files| files.remove(path)).ok_or(ErrorKind::NotFound.into())
    }
}

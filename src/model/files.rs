//! Where a model's files are read from: the file system or, in a browser, what the page has mounted.

#[cfg(not(target_arch = "wasm32"))]
pub use std::fs::{read, read_to_string};

#[cfg(target_arch = "wasm32")]
pub use self::mounted::{exists, mount, read, read_to_string, take};

#[cfg(not(target_arch = "wasm32"))]
pub fn exists(path: &std::path::Path) -> bool {
    path.exists()
}

#[cfg(target_arch = "wasm32")]
mod mounted {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::io::{Error, ErrorKind, Result};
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

    pub fn read_to_string(path: &Path) -> Result<String> {
        String::from_utf8(read(path)?).map_err(Error::other)
    }

    /// Unmounts a file and returns it. Weights are too large to copy within 4 GiB of addresses.
    pub fn take(path: &Path) -> Result<Vec<u8>> {
        FILES.with_borrow_mut(|files| files.remove(path)).ok_or(ErrorKind::NotFound.into())
    }
}

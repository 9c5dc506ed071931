//! One model's part of the Hugging Face cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               a file's content; ETAG.incomplete while it arrives
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to its blob
//! models--OWNER--NAME/refs/REVISION            the commit that a branch or tag last named
//! .locks/models--OWNER--NAME/ETAG.lock         held with flock by whoever writes that blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

pub struct Cache {
    root: PathBuf,
    model: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let folder = format!("models--{}", repo.replace('/', "--"));
        Self {
            root: root.to_owned(),
            model: root.join(&folder),
            locks: root.join(".locks").join(folder),
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.model.join("blobs").join(etag)
    }

    pub fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// The commit that `revision` is, or that it named when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Result<String> {
        if is_commit(revision) {
            return Ok(revision.to_owned());
        }
        let stored = fs::read_to_string(self.model.join("refs").join(revision)).unwrap_or_default();
        Some(stored.trim().to_owned()).filter(|commit| is_commit(commit)).with_context(|| {
            format!("{} has no finished download of {revision:?}", self.root.display())
        })
    }

    /// Writes nothing if the revision names that commit already, so a complete cache may be read-only.
    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).is_ok_and(|stored| stored == commit) {
            return Ok(());
        }
        let path = self.model.join("refs").join(revision);
        create_parent(&path)
            .and_then(|()| fs::write(&path, commit))
            .map_err(|error| self.write_error(&error))
    }

    /// Waits for the right to write a blob, which lasts until the returned file is dropped.
    pub fn lock_blob(&self, etag: &str) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        create_parent(&self.blob(etag))?;
        let file = File::options().append(true).create(true).open(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another download, which holds {}", path.display());
                file.lock()?;
            }
            // Some network file systems have no locks. A download is safe without one.
            Err(TryLockError::Error(error)) => {
                tracing::debug!("cannot lock {}: {error}", path.display());
            }
        }
        Ok(file)
    }

    /// Makes a finished blob appear in a snapshot.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        if path.exists() {
            return Ok(());
        }
        if path.is_symlink() {
            fs::remove_file(&path)?;
        }
        create_parent(&path)?;
        #[cfg(unix)]
        {
            let up = "../".repeat(name.split('/').count() + 1);
            if std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path).is_ok()
                || path.exists()
            {
                return Ok(());
            }
        }
        // Where there are no symbolic links, huggingface_hub also keeps the content in the snapshot.
        fs::rename(self.blob(etag), &path)
    }

    /// Refuses a download of `bytes` that the disk is known to have no room for.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        match self.root.ancestors().find_map(free_bytes) {
            Some(free) if free < bytes => Err(anyhow!(
                "the download needs {} but the disk of {} has {} free; make room, or set HF_HOME to another disk",
                indicatif::DecimalBytes(bytes),
                self.root.display(),
                indicatif::DecimalBytes(free)
            )),
            _ => Ok(()),
        }
    }

    /// One line that says why the cache could not be written, and what to do about it.
    pub fn write_error(&self, error: &io::Error) -> anyhow::Error {
        let root = self.root.display();
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                anyhow!(
                    "the disk of the model cache {root} is full; make room, and the download will resume"
                )
            }
            _ => anyhow!(
                "cannot write to the model cache {root}: {error}; set HF_HOME to a writable folder"
            ),
        }
    }
}

pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// `None` if unknown. Some network file systems report a size of zero.
#[cfg(target_os = "linux")]
fn free_bytes(path: &Path) -> Option<u64> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
    let mut stats = std::mem::MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: `path` ends in NUL, and `stats` is read only after the call reports that it filled it in.
    let stats = unsafe {
        (libc::statvfs(path.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init())
    }?;
    (stats.f_blocks > 0).then(|| stats.f_bavail.saturating_mul(stats.f_frsize))
}

#[cfg(not(target_os = "linux"))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}

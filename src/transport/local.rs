//! How one user's processes on one host trust each other without flags: a private folder holds a
//! generated secret, and a locked file for each address at which one of their workers listens.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;

use super::{Address, Secret};
use crate::folders;

/// Both names carry the version of their format.
const SECRET_FILE: &str = "secret-v1";
const WORKERS_FOLDER: &str = "workers-v1";

/// An unlocked file of this age was left by a worker that was killed.
const STALE_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

/// A worker's address counts as the user's own while this, and so its process, lives.
pub struct Announcement {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be. Fails if other users could look into it.
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let opened = folders::create_private(&path.join(WORKERS_FOLDER));
        (opened.and_then(|()| check_private(&path)))
            .with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self(path))
    }

    /// The first process to ask generates it.
    pub fn secret(&self) -> anyhow::Result<Secret> {
        let path = self.0.join(SECRET_FILE);
        let read = || {
            let (mut file, mut text) = (open_locked(&path)?, String::new());
            if file.read_to_string(&mut text)? == 0 {
                text = Secret::generate();
                file.write_all(text.as_bytes())?;
            }
            Secret::new(&text)
        };
        read().with_context(|| format!("cannot use the secret in {}", path.display()))
    }

    pub fn announce(&self, address: &Address) -> io::Result<Announcement> {
        for entry in fs::read_dir(self.0.join(WORKERS_FOLDER))?.flatten() {
            let age = entry.metadata().and_then(|about| about.modified()).map(|at| at.elapsed());
            if matches!(age, Ok(Ok(age)) if age > STALE_AFTER) && !is_locked(&entry.path()) {
                _ = fs::remove_file(entry.path());
            }
        }
        let path = self.worker_file(address);
        Ok(Announcement { _lock: open_locked(&path)?, path })
    }

    pub(super) fn has_worker_at(&self, address: &Address) -> bool {
        is_locked(&self.worker_file(address))
    }

    fn worker_file(&self, address: &Address) -> PathBuf {
        self.0.join(WORKERS_FOLDER).join(address.to_string().replace(':', "+"))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

fn open_locked(path: &Path) -> io::Result<File> {
    let file = folders::private_file().read(true).append(true).open(path)?;
    file.lock()?;
    Ok(file)
}

fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[cfg(unix)]
fn check_private(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let about = fs::metadata(path)?;
    if !folders::is_own(&about) || about.mode() & 0o077 != 0 {
        return Err(io::Error::other("it must belong to this user, with mode 700"));
    }
    Ok(())
}

/// On Windows, a user's profile folder is private by default.
#[cfg(not(unix))]
fn check_private(_: &Path) -> io::Result<()> {
    Ok(())
}

//! The disk tier's format, version 1.
//!
//! ```text
//! DIR/v1-FINGERPRINT-N/      one model's entries, for the worker that holds its lock
//!     lock
//!     order                  MAGIC, then the file names, coldest first; written at shutdown
//!     ab/abcd….page          MAGIC, a BLAKE3 hash of the file's name and the bytes, the bytes
//!     ab/abcd….snapshot
//! ```
//!
//! A file appears by being renamed into place and is checked whenever it is read, so a crash at
//! any point leaves at worst a miss, and nothing needs to be synced.

use std::{
    cmp::Reverse,
    collections::HashSet,
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
};

use crate::{
    executor::Layout,
    serve::cache::{EntryName, Kind, PageKey},
};

const VERSION: u32 = 1;
const MAGIC: &str = "weir-kv1\n";

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    /// The size of each [`Kind`].
    item_bytes: [u64; 2],
}

impl Folder {
    /// Takes the first of this model's folders in `dir` that no other worker has. It is this
    /// worker's until the returned file is closed.
    pub fn claim(dir: &Path, layout: &Layout) -> io::Result<(Self, File)> {
        let model = blake3::Hash::from(layout.fingerprint).to_hex();
        let mut number = 0;
        loop {
            let path = dir.join(format!("v{VERSION}-{}-{number}", &model[..16]));
            create_private_dir(&path)?;
            check_ownership(&path)?;
            let lock = create_private_file(&path.join("lock"))?;
            let item_bytes = [layout.page_bytes, layout.snapshot_bytes];
            match lock.try_lock() {
                Ok(()) => return Ok((Self { path, item_bytes }, lock)),
                Err(TryLockError::WouldBlock) => number += 1,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn path_of(&self, name: EntryName) -> PathBuf {
        let file = file_name(name);
        self.path.join(&file[..2]).join(file)
    }

    /// Every entry, coldest first.
    pub fn list(&self) -> io::Result<Vec<EntryName>> {
        let mut present = HashSet::new();
        // What cannot be listed is a miss like any other damage.
        for shard in fs::read_dir(&self.path)?.flatten().flat_map(|dir| fs::read_dir(dir.path())) {
            present
                .extend(shard.flatten().filter_map(|file| parse_name(file.file_name().to_str()?)));
        }
        let order = fs::read_to_string(self.path.join("order")).unwrap_or_default();
        let ordered = order.strip_prefix(MAGIC).unwrap_or_default().lines().filter_map(parse_name);
        let mut entries: Vec<_> = ordered.filter(|name| present.remove(name)).collect();
        // The rest were written since the last clean stop. A prefix is written from its start and
        // must be evicted from its end, so among them the latest goes first.
        let known = entries.len();
        entries.extend(present);
        let written = |name| fs::metadata(self.path_of(name)).and_then(|file| file.modified()).ok();
        entries[known..].sort_by_cached_key(|&name| Reverse(written(name)));
        Ok(entries)
    }

    pub fn read(&self, name: EntryName) -> io::Result<Vec<u8>> {
        let path = self.path_of(name);
        let mut header = [0; MAGIC.len() + blake3::OUT_LEN];
        let mut bytes = vec![0; self.item_bytes[name.kind as usize] as usize];
        let result = File::open(&path).and_then(|mut file| {
            file.read_exact(&mut header)?;
            file.read_exact(&mut bytes)?;
            if header[..] == header_of(name, &bytes) {
                Ok(bytes)
            } else {
                Err(io::Error::new(ErrorKind::InvalidData, "wrong checksum or version"))
            }
        });
        result.map_err(|error| about(&path, &error))
    }

    pub fn write(&self, name: EntryName, bytes: &[u8]) -> io::Result<()> {
        self.replace(&self.path_of(name), &header_of(name, bytes), bytes)
    }

    /// A file that cannot be removed is found again at the next start.
    pub fn remove(&self, name: EntryName) {
        drop(fs::remove_file(self.path_of(name)));
    }

    pub fn save_order(&self, order: &[EntryName]) -> io::Result<()> {
        let lines: String = order.iter().map(|&name| file_name(name) + "\n").collect();
        self.replace(&self.path.join("order"), MAGIC.as_bytes(), lines.as_bytes())
    }

    /// One thread writes, so one temporary name will do, and a crash leaves at most one behind.
    fn replace(&self, path: &Path, header: &[u8], body: &[u8]) -> io::Result<()> {
        let partial = self.path.join("partial");
        let attempt = || {
            create_private_dir(path.parent().unwrap_or(&self.path))?;
            let mut file = create_private_file(&partial)?;
            file.write_all(header)?;
            file.write_all(body)?;
            fs::rename(&partial, path)
        };
        attempt().map_err(|error| {
            drop(fs::remove_file(&partial));
            about(path, &error)
        })
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn header_of(name: EntryName, bytes: &[u8]) -> Vec<u8> {
    let hash = blake3::Hasher::new().update(file_name(name).as_bytes()).update(bytes).finalize();
    [MAGIC.as_bytes(), hash.as_bytes()].concat()
}

fn extension(kind: Kind) -> &'static str {
    match kind {
        Kind::Page => "page",
        Kind::Snapshot => "snapshot",
    }
}

fn file_name(name: EntryName) -> String {
    format!("{}.{}", blake3::Hash::from(name.key.0), extension(name.kind))
}

fn parse_name(file: &str) -> Option<EntryName> {
    let (key, suffix) = file.split_once('.')?;
    let kind = Kind::ALL.into_iter().find(|&kind| extension(kind) == suffix)?;
    Some(EntryName { key: PageKey(blake3::Hash::from_hex(key).ok()?.into()), kind })
}

fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true).open(path)
}

/// Entries reveal prompts and decide outputs, so no other user may read or plant one.
#[cfg(unix)]
fn check_ownership(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    // SAFETY: `geteuid` takes nothing and cannot fail.
    if fs::symlink_metadata(path)?.uid() != unsafe { libc::geteuid() } {
        return Err(io::Error::other(format!("{} belongs to another user", path.display())));
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))
}

#[cfg(not(unix))]
fn check_ownership(_: &Path) -> io::Result<()> {
    Ok(())
}

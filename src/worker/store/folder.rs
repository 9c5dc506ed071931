//! The disk tier's folders. [`entry`] has the format of their files.
//!
//! ```text
//! DIR/v2-FINGERPRINT-N/      one model's entries, for the worker that holds its lock
//!     lock
//!     order                  written at shutdown
//!     ab/abcd….page
//!     ab/abcd….snapshot
//! ```
//!
//! A file appears by being renamed into place and is checked whenever it is read, so a crash at
//! any point leaves at worst a miss, and nothing needs to be synced.
//!
//! The model's [folders of version 1](super::former) are opened with its own. Entries there are
//! read and evicted like any others, and no more are written there.

use std::{
    cmp::Reverse,
    collections::HashSet,
    fs::{self, File, TryLockError},
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
};

use super::{
    entry,
    former::{self, Former},
};
use crate::{executor::Layout, folders, scheduler::prefix_cache::EntryName};

const PREFIX: &str = "v2-";
const FINGERPRINT_DIGITS: usize = 16;

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    /// The folders of version 1, each with its fingerprint.
    former: Vec<(PathBuf, [u8; 32])>,
    /// The size of each [`Kind`](crate::scheduler::prefix_cache::Kind).
    item_bytes: [u64; 2],
}

impl Folder {
    /// Takes the first of this model's folders in `dir` that no other worker has, and the former
    /// ones of the same number. They are this worker's until the returned files are closed.
    pub fn claim(dir: &Path, layout: &Layout, former: &Former) -> io::Result<(Self, Vec<File>)> {
        let path_of = |prefix: &str, fingerprint: [u8; 32], number: u32| {
            let model = blake3::Hash::from(fingerprint).to_hex();
            dir.join(format!("{prefix}{}-{number}", &model[..FINGERPRINT_DIGITS]))
        };
        let mut number = 0;
        let (path, mut locks) = loop {
            let path = path_of(PREFIX, layout.fingerprint, number);
            folders::create_private(&path)?;
            match lock(&path)? {
                Some(lock) => break (path, vec![lock]),
                None => number += 1,
            }
        };
        let mut opened = Vec::new();
        for &fingerprint in &former.fingerprints {
            let path = path_of(former::PREFIX, fingerprint, number);
            let Some(lock) = (if path.is_dir() { lock(&path)? } else { None }) else { continue };
            let mut entries = names_in(&path)?.map(|name| file_in(&path, name)).peekable();
            if entries.peek().is_none() {
                drop(fs::remove_dir_all(&path));
            } else if former.migrate(&path, entries, layout.fingerprint)? {
                opened.push((path, fingerprint));
                locks.push(lock);
            } else {
                let path = path.display();
                tracing::warn!("{path} is not used: a weight file has changed since it was made");
            }
        }
        let item_bytes = [layout.page_bytes, layout.snapshot_bytes];
        Ok((Self { path, former: opened, item_bytes }, locks))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn former_fingerprints(&self) -> Vec<[u8; 32]> {
        self.former.iter().map(|&(_, fingerprint)| fingerprint).collect()
    }

    fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.path].into_iter().chain(self.former.iter().map(|(path, _)| path)).map(Path::new)
    }

    /// The folders beside this one that were made for other weights or cache formats.
    pub fn of_other_models(&self) -> Vec<PathBuf> {
        let neighbours = self.path.parent().and_then(|dir| fs::read_dir(dir).ok());
        let paths = neighbours.into_iter().flatten().flatten().map(|entry| entry.path());
        let is_other = |model: &str| self.paths().all(|own| model_of(own) != Some(model));
        paths.filter(|path| model_of(path).is_some_and(is_other)).collect()
    }

    /// Where an entry is written.
    fn path_of(&self, name: EntryName) -> PathBuf {
        file_in(&self.path, name)
    }

    /// Where an entry that has been written is.
    fn locate(&self, name: EntryName) -> PathBuf {
        let mut former = self.former.iter().map(|(former, _)| file_in(former, name));
        former.find(|path| path.exists()).unwrap_or_else(|| self.path_of(name))
    }

    /// Every entry, coldest first.
    pub fn list(&self) -> io::Result<Vec<EntryName>> {
        let mut present = HashSet::new();
        for folder in self.paths() {
            present.extend(names_in(folder)?);
        }
        // The order that was saved last has the warmest entries, and the last word on each.
        let mut orders: Vec<_> = self.paths().flat_map(|at| File::open(at.join("order"))).collect();
        orders.sort_by_cached_key(|file| Reverse(file.metadata().and_then(|m| m.modified()).ok()));
        let mut entries = Vec::new();
        for order in orders {
            let ordered = entry::read_order(BufReader::new(order));
            entries.splice(..0, ordered.filter(|name| present.remove(name)));
        }
        // The rest were written since the last clean stop. A prefix is written from its start and
        // must be evicted from its end, so among them the latest goes first.
        let known = entries.len();
        entries.extend(present);
        let written = |name| fs::metadata(self.locate(name)).and_then(|file| file.modified()).ok();
        entries[known..].sort_by_cached_key(|&name| Reverse(written(name)));
        Ok(entries)
    }

    pub fn read(&self, name: EntryName) -> io::Result<Vec<u8>> {
        let (path, size) = (self.locate(name), self.item_bytes[name.kind as usize] as usize);
        let bytes = File::open(&path).and_then(|file| entry::read(file, name, size));
        bytes.map_err(|error| about(&path, &error))
    }

    pub fn write(&self, name: EntryName, bytes: &[u8]) -> io::Result<()> {
        self.replace(&self.path_of(name), &[&entry::header(name, bytes), bytes])
    }

    /// A file that cannot be removed is found again at the next start.
    pub fn remove(&self, name: EntryName) {
        drop(fs::remove_file(self.locate(name)));
    }

    pub fn save_order(&self, order: &[EntryName]) -> io::Result<()> {
        self.replace(&self.path.join("order"), &[entry::encode_order(order).as_bytes()])
    }

    /// One thread writes, so one temporary name will do, and a crash leaves at most one behind.
    fn replace(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        let partial = self.path.join("partial");
        let attempt = || {
            folders::create_private(path.parent().unwrap_or(&self.path))?;
            let mut file = create_private_file(&partial)?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
            fs::rename(&partial, path)
        };
        attempt().map_err(|error| {
            drop(fs::remove_file(&partial));
            about(path, &error)
        })
    }
}

/// `None` if another worker has the folder.
fn lock(folder: &Path) -> io::Result<Option<File>> {
    make_private(folder)?;
    let lock = create_private_file(&folder.join("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn file_in(folder: &Path, name: EntryName) -> PathBuf {
    let file = entry::file_name(name);
    folder.join(&file[..2]).join(file)
}

/// What cannot be listed is a miss like any other damage.
fn names_in(folder: &Path) -> io::Result<impl Iterator<Item = EntryName> + use<>> {
    let shards = fs::read_dir(folder)?.flatten().flat_map(|dir| fs::read_dir(dir.path()));
    let names = shards.flatten().flatten().flat_map(|file| file.file_name().into_string());
    Ok(names.filter_map(|name| entry::parse_name(&name)))
}

/// The fingerprint in a folder's name, if [`Folder::claim`] could have made it.
fn model_of(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    let rest = name.strip_prefix(PREFIX).or(name.strip_prefix(former::PREFIX))?;
    let (model, number) = rest.split_once('-')?;
    let is_hash = model.len() == FINGERPRINT_DIGITS && u64::from_str_radix(model, 16).is_ok();
    (is_hash && number.parse::<u32>().is_ok()).then_some(model)
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn create_private_file(path: &Path) -> io::Result<File> {
    folders::private_file().write(true).truncate(true).open(path)
}

/// Entries reveal prompts and decide outputs, so no other user may read or plant one.
fn make_private(path: &Path) -> io::Result<()> {
    if !folders::is_own(&fs::symlink_metadata(path)?) {
        return Err(io::Error::other(format!("{} belongs to another user", path.display())));
    }
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::scheduler::{
        Config, Scheduler,
        prefix_cache::{CacheConfig, KeyChain, Kind},
    };

    fn claim(dir: &Path, fingerprint: u8) -> (Folder, Vec<File>) {
        let layout =
            Layout { fingerprint: [fingerprint; 32], ..crate::simulator::toy::layout(64, 4, 16) };
        Folder::claim(dir, &layout, &Former::default()).unwrap()
    }

    #[test]
    fn other_models_folders_are_named_and_the_same_models_are_not() {
        let dir = tempfile::tempdir().unwrap();
        let [own, _same_model, other] = [1, 1, 2].map(|model| claim(dir.path(), model));
        fs::create_dir(dir.path().join("v1-of-my-notes")).unwrap();
        assert_eq!(own.0.of_other_models(), [other.0.path]);
    }

    #[test]
    fn an_order_of_the_first_format_is_still_read() {
        let sample = "tests/data/disk-cache/v1-80dd924614fab279-0/order";
        let file = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(sample)).unwrap();
        let order: Vec<_> = entry::read_order(&file[..]).map(|it| (it.key.0[0], it.kind)).collect();
        assert_eq!(order, [(0xba, Kind::Page), (0xba, Kind::Snapshot)]);
    }

    /// Prints the times that `docs/guide/performance.md` gives.
    #[test]
    #[ignore = "full run"]
    fn a_large_folder_is_adopted_whole_after_a_crash_and_after_a_stop() {
        for pages in [20_000, 200_000] {
            let dir = tempfile::tempdir().unwrap();
            let (folder, mut chain) = (claim(dir.path(), 1).0, KeyChain::new(&[0; 32], "", 1));
            chain.extend(&vec![0; pages]);
            let names = chain.keys().iter().map(|&key| EntryName { key, kind: Kind::Page });
            let names: Vec<_> = names.collect();
            for path in names.iter().map(|&name| folder.path_of(name)) {
                fs::create_dir_all(path.parent().unwrap()).and(File::create(path)).unwrap();
            }
            let adopt = |after: &str| {
                let cache = CacheConfig { disk_bytes: 1 << 40, ..CacheConfig::default() };
                let config = Config { cache, ..Config::default() };
                let mut scheduler =
                    Scheduler::new(crate::simulator::toy::layout(64, 4, 16), &config);
                let started = Instant::now();
                scheduler.cache_mut().adopt_disk_entries(folder.list().unwrap());
                println!("{pages} entries after {after}: {:.2?}", started.elapsed());
                scheduler.cache().disk_entries().collect::<Vec<_>>()
            };
            assert_eq!(adopt("a crash").len(), pages);
            folder.save_order(&names).unwrap();
            assert!(adopt("a stop") == names);
        }
    }
}

//! The SHA-256 of each of a checkpoint's files, for its fingerprint.
//!
//! That is the hash that a hub gives, so a download needs no hashing and a copy of it has the same
//! fingerprint. Other files are hashed while the model loads, and remembered by their stamps.

mod records;
mod stamp;
#[cfg(all(test, unix))]
mod tests;

use std::fs::Metadata;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use ring::digest;

pub use self::records::Records;
use self::stamp::Stamp;
use crate::hub::Receipt;
use crate::model::FileHash;
use crate::model::checkpoint::{INDEX, OpenFile};
use crate::progress;

/// A file's hash cannot be divided between threads. This many outrun most storage, and stay within
/// a few shards of the loader, so that both find in the page cache what the other has read.
const THREADS: usize = 8;
/// It stays in a core's cache between the read and the hash.
const BUFFER_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Origin {
    Record,
    Hub,
    /// `is_settled` is [`Stamp::is_settled`] when the reading began.
    Bytes {
        is_settled: bool,
    },
}

/// Runs `load`, and meanwhile finds the hash of each file. Fails if a file has changed since it was
/// opened, because the devices may then hold other weights than the hashes stand for.
pub fn beside<T>(
    files: &[&OpenFile],
    records: Option<&Records>,
    load: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<FileHash>)> {
    let (loaded, found) = find_beside(files, records, load)?;
    let (mut hashed_bytes, mut unwritten) = (0, None);
    for (file, &(hash, origin)) in files.iter().zip(&found) {
        check_unchanged(file, hash)?;
        if matches!(origin, Origin::Bytes { .. }) {
            hashed_bytes += file.opened.len();
        }
        // The hub's hash is kept too, since the next revision's link will not vouch for it.
        if matches!(origin, Origin::Hub | Origin::Bytes { is_settled: true })
            && let Some((records, stamp)) = records.zip(Stamp::of(&file.opened))
            && let Err(error) = records.put(&stamp, hash)
        {
            unwritten = Some(format!("{}: {error}", records.dir.display()));
        }
    }
    if hashed_bytes > 0 {
        let size = crate::units::gigabytes(hashed_bytes);
        let unkept = unwritten.map(|why| format!(", as every start will, because of {why}"));
        tracing::info!("hashed {size} of weights{}", unkept.unwrap_or_default());
    }
    Ok((loaded, found.into_iter().map(|(hash, _)| hash).collect()))
}

fn find_beside<T>(
    files: &[&OpenFile],
    records: Option<&Records>,
    load: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<(FileHash, Origin)>)> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(files.len().clamp(1, THREADS.min(cores)));
    let pool = pool.thread_name(|_| "weir-hash".into()).build()?;
    let (cancelled, mut found) = (AtomicBool::new(false), Vec::new());
    found.resize_with(files.len(), || None);
    let loaded = pool.in_place_scope(|scope| {
        // The bridge takes the files in order, as the loader does.
        let files = files.iter().zip(&mut found).par_bridge();
        scope.spawn(|_| files.for_each(|(file, it)| *it = Some(find(file, records, &cancelled))));
        let loaded = load().inspect_err(|_| cancelled.store(true, Relaxed));
        progress::begin("hashing the weights");
        loaded
    })?;
    Ok((loaded, found.into_iter().flatten().collect::<Result<_>>()?))
}

fn find(
    file: &OpenFile,
    records: Option<&Records>,
    cancelled: &AtomicBool,
) -> Result<(FileHash, Origin)> {
    let stamp = Stamp::of(&file.opened);
    if let Some(stamp) = &stamp {
        if let Some(hash) = records.and_then(|records| records.get(stamp)) {
            return Ok((hash, Origin::Record));
        }
        let vouch = |it: Receipt| it.hash_if_untouched(stamp.written(), stamp.changed());
        if let Some(hash) = Receipt::of(&file.path).and_then(vouch) {
            return Ok((hash, Origin::Hub));
        }
    }
    let is_settled = stamp.is_some_and(|stamp| stamp.is_settled(SystemTime::now()));
    Ok((hash_bytes(file, cancelled)?, Origin::Bytes { is_settled }))
}

fn hash_bytes(file: &OpenFile, cancelled: &AtomicBool) -> Result<FileHash> {
    let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; BUFFER_BYTES]);
    let mut read = |mut file: &std::fs::File| -> io::Result<()> {
        file.rewind()?;
        while let count @ 1.. = file.read(&mut buffer)? {
            if cancelled.load(Relaxed) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            hash.update(&buffer[..count]);
            progress::advance();
        }
        Ok(())
    };
    read(&file.file).with_context(|| format!("cannot read {}", file.path.display()))?;
    Ok(hash.finish().as_ref().try_into()?)
}

fn check_unchanged(file: &OpenFile, hash: FileHash) -> Result<()> {
    let path = file.path.display();
    let now = file.file.metadata().with_context(|| format!("cannot read {path}"))?;
    let contents = |about: &Metadata| (about.len(), about.modified().ok());
    // The ctime alone also moves with a new owner, mode or link, which do no harm.
    let is_same = contents(&now) == contents(&file.opened)
        && (Stamp::of(&now) == Stamp::of(&file.opened)
            || hash_bytes(file, &AtomicBool::new(false))? == hash);
    ensure!(is_same, "{path} changed while it was being loaded; start again once it is complete");
    Ok(())
}

/// The latest time at which the checkpoint in `dir` may have got the bytes that its `files` have.
pub fn last_change(dir: &Path, files: &[&OpenFile]) -> SystemTime {
    let of = |about: &Metadata| {
        let written = about.modified().unwrap_or_else(|_| SystemTime::now());
        Stamp::of(about).map_or(written, |stamp| stamp.changed().max(written))
    };
    // A link or the index may have been turned to an older file. A hub's link is made anew for
    // every revision.
    let links = files.iter().filter(|file| Receipt::of_link(&file.path).is_none());
    let names = links.flat_map(|file| file.path.symlink_metadata());
    let names = names.chain(dir.join(INDEX).metadata()).map(|about| of(&about));
    files.iter().map(|file| of(&file.opened)).chain(names).max().unwrap_or(SystemTime::UNIX_EPOCH)
}

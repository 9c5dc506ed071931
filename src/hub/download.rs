//! Brings files into a snapshot: several at once, resumed after any interruption, and verified.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rayon::prelude::*;
use ring::digest;

use super::cache::{Cache, is_hex};
use super::client::{Client, HubError, RemoteFile};
use super::progress::Progress;

const PARALLEL_FILES: usize = 8;
const BUFFER_BYTES: usize = 1 << 20;

/// Downloads those of `names` that the snapshot of `commit` lacks.
pub fn files(client: &Client, cache: &Cache, commit: &str, names: &[&str]) -> Result<()> {
    let folder = cache.snapshot(commit);
    let absent: Vec<&str> =
        names.iter().copied().filter(|name| !folder.join(name).exists()).collect();
    if absent.is_empty() {
        return Ok(());
    }
    let threads =
        rayon::ThreadPoolBuilder::new().num_threads(absent.len().min(PARALLEL_FILES)).build()?;
    threads.install(|| {
        let describe = |name: &&str| client.retry(|| Ok(client.describe(commit, name)?));
        let files: Vec<RemoteFile> = absent.par_iter().map(describe).collect::<Result<_>>()?;
        let bytes =
            files.iter().fold(0, |sum, file| bytes_to_fetch(cache, file).saturating_add(sum));
        cache.check_room(bytes)?;
        let progress = Progress::new(client.repo(), bytes, client.settings().show_bar);
        files
            .iter()
            .par_bridge()
            .try_for_each(|file| Download { client, cache, file, progress: &progress }.run())
    })
}

fn bytes_to_fetch(cache: &Cache, file: &RemoteFile) -> u64 {
    let stored = fs::metadata(cache.blob(&file.etag))
        .or_else(|_| fs::metadata(cache.partial_blob(&file.etag)));
    file.bytes.saturating_sub(stored.map_or(0, |stored| stored.len()))
}

struct Download<'a> {
    client: &'a Client<'a>,
    cache: &'a Cache,
    file: &'a RemoteFile,
    progress: &'a Progress,
}

impl Download<'_> {
    fn run(&self) -> Result<()> {
        let RemoteFile { name, commit, etag, .. } = self.file;
        let _lock = self.on_disk(self.cache.lock_blob(etag))?;
        if !self.cache.blob(etag).exists() {
            self.fetch_blob()?;
        }
        self.on_disk(self.cache.link(commit, name, etag))
    }

    fn fetch_blob(&self) -> Result<()> {
        let path = self.cache.partial_blob(&self.file.etag);
        let mut partial = self.on_disk(Partial::open(&path))?;
        loop {
            let resumed = partial.bytes > 0;
            while partial.bytes < self.file.bytes {
                self.client.retry(|| self.advance(&mut partial))?;
            }
            let Some(fault) = partial.mismatch(self.file) else { break };
            self.on_disk(partial.clear())?;
            // A partial file from an earlier run may be what was corrupt, so that case is retried once.
            if !resumed {
                bail!(
                    "{} of {} arrived damaged and was discarded: {fault}",
                    self.file.name,
                    self.client.repo()
                );
            }
        }
        if !self.on_disk(partial.finish(&self.cache.blob(&self.file.etag)))? {
            let (name, repo) = (&self.file.name, self.client.repo());
            bail!(
                "another process restarted the download of {name} of {repo}; start again to resume"
            );
        }
        Ok(())
    }

    /// Makes one request. It counts as a success if it resumed and gained anything, so that a long
    /// download survives any number of dropped connections.
    fn advance(&self, partial: &mut Partial) -> Result<()> {
        let before = partial.bytes;
        let (start, body) = self.client.read(self.file, before)?;
        if start < before {
            self.on_disk(partial.clear())?;
        }
        // One byte more than is due shows an overlong body without storing it.
        let mut body = body.take((self.file.bytes - start).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        let cause = loop {
            match body.read(&mut buffer) {
                Ok(0) => break "the reply ended early".to_owned(),
                Ok(count) => {
                    self.on_disk(partial.append(&buffer[..count]))?;
                    self.progress.add(count as u64);
                }
                Err(error) => break error.to_string(),
            }
        };
        if partial.bytes >= self.file.bytes || start == before && partial.bytes > before {
            return Ok(());
        }
        let (name, repo) = (&self.file.name, self.client.repo());
        Err(HubError::Unreachable(format!("the download of {name} of {repo} stopped ({cause})"))
            .into())
    }

    fn on_disk<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| self.cache.write_error(&error))
    }
}

/// An unfinished blob, with the length and hash of what it holds so far.
///
/// On Lustre, GPFS and some NFS mounts a lock succeeds for every host, so several processes may
/// share the file. Each therefore writes at its own offset, where all write the same bytes, and none
/// truncates it.
struct Partial {
    path: PathBuf,
    file: File,
    bytes: u64,
    hash: digest::Context,
}

impl Partial {
    fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let bytes = file.metadata()?.len();
        let mut hash = digest::Context::new(&digest::SHA256);
        let (mut stored, mut buffer) = ((&file).take(bytes), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = stored.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        Ok(Self { path: path.into(), file, bytes, hash })
    }

    fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.file.write_all(data)?;
        self.hash.update(data);
        self.bytes += data.len() as u64;
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        unless_gone(fs::remove_file(&self.path))?;
        Self::open(&self.path).map(|fresh| *self = fresh)
    }

    /// Makes the complete file the blob, and returns whether there now is one. Another process may
    /// have done so already, or have put a new, shorter file at the path.
    fn finish(&self, blob: &Path) -> io::Result<bool> {
        self.file.sync_all()?;
        if fs::metadata(&self.path).is_ok_and(|file| file.len() == self.bytes) {
            unless_gone(fs::rename(&self.path, blob))?;
        }
        Ok(blob.exists())
    }

    /// How the content differs from what the hub described, if it does.
    fn mismatch(&self, expected: &RemoteFile) -> Option<String> {
        if self.bytes != expected.bytes {
            return Some(format!("it is not {} bytes long", expected.bytes));
        }
        let hash = hex(self.hash.clone().finish().as_ref());
        (is_hex(&expected.etag, 64) && !hash.eq_ignore_ascii_case(&expected.etag))
            .then(|| format!("its SHA-256 is {hash}, not {}", expected.etag))
    }
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_without_a_lock_make_a_whole_blob_or_none() {
        let dir = tempfile::tempdir().unwrap();
        let (path, blob) = (dir.path().join("blob.incomplete"), dir.path().join("blob"));
        let two_writers = || {
            let mut first = Partial::open(&path).unwrap();
            first.append(b"01").unwrap();
            let mut second = Partial::open(&path).unwrap();
            second.append(b"23").unwrap();
            (first, second)
        };

        let (mut first, mut second) = two_writers();
        first.append(b"2345").unwrap();
        assert!(first.finish(&blob).unwrap());
        second.append(b"45").unwrap();
        assert!(second.finish(&blob).unwrap());
        assert_eq!(fs::read(&blob).unwrap(), b"012345");

        fs::remove_file(&blob).unwrap();
        let (mut first, mut second) = two_writers();
        second.clear().unwrap();
        second.append(b"0").unwrap();
        first.append(b"2345").unwrap();
        assert!(!first.finish(&blob).unwrap());
        second.append(b"12345").unwrap();
        assert!(second.finish(&blob).unwrap());
        assert_eq!(fs::read(&blob).unwrap(), b"012345");
    }
}

//! Brings files into a snapshot: several at once, resumed after any interruption, and verified.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use anyhow::{Result, bail};
use aws_lc_rs::digest;
use rayon::prelude::*;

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
            // What an earlier run left may have been at fault, so that case gets one fresh attempt.
            if !resumed {
                bail!(
                    "{} of {} arrived damaged and was discarded: {fault}",
                    self.file.name,
                    self.client.repo()
                );
            }
        }
        self.on_disk(
            partial
                .file
                .sync_all()
                .and_then(|()| fs::rename(&path, self.cache.blob(&self.file.etag))),
        )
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
        Err(HubError::Unavailable(format!("the download of {name} of {repo} stopped ({cause})"))
            .into())
    }

    fn on_disk<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| self.cache.write_error(&error))
    }
}

/// An unfinished blob, with the length and hash of what it holds so far.
struct Partial {
    file: File,
    bytes: u64,
    hash: digest::Context,
}

impl Partial {
    fn open(path: &std::path::Path) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let bytes = file.metadata()?.len();
        let mut hash = digest::Context::new(&digest::SHA256);
        let (mut stored, mut buffer) = ((&file).take(bytes), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = stored.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        Ok(Self { file, bytes, hash })
    }

    fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.file.write_all(data)?;
        self.hash.update(data);
        self.bytes += data.len() as u64;
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.bytes = 0;
        self.hash = digest::Context::new(&digest::SHA256);
        self.file.set_len(0)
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

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

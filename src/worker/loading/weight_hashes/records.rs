//! The hashes that earlier starts worked out, version 1.
//!
//! ```text
//! weight-hashes-v1/DEVICE-INODE.json    the file's stamp and its SHA-256
//! ```
//!
//! They are disposable. A record that is damaged, or that cannot be written, costs one hashing.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::stamp::Stamp;
use crate::folders;
use crate::model::{FileHash, json};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    stamp: Stamp,
    sha256: String,
    /// Of `sha256`, since a wrong hash would keep this worker from its cache and its peers.
    crc32: u32,
}

pub struct Records {
    pub dir: PathBuf,
}

impl Records {
    pub fn usual() -> Option<Self> {
        Some(Self { dir: folders::cache()?.join(format!("weight-hashes-v{VERSION}")) })
    }

    pub fn path_of(&self, stamp: &Stamp) -> PathBuf {
        self.dir.join(format!("{}-{}.json", stamp.device, stamp.inode))
    }

    pub fn get(&self, stamp: &Stamp) -> Option<FileHash> {
        let record: Record = json::read(&self.path_of(stamp)).ok()?;
        let is_intact = record.crc32 == crc32fast::hash(record.sha256.as_bytes());
        let hash = blake3::Hash::from_hex(record.sha256).ok()?;
        (is_intact && record.version == VERSION && record.stamp == *stamp).then(|| hash.into())
    }

    /// Workers that start together each rename a whole record into place.
    pub fn put(&self, stamp: &Stamp, hash: FileHash) -> io::Result<()> {
        let sha256 = blake3::Hash::from(hash).to_string();
        let crc32 = crc32fast::hash(sha256.as_bytes());
        let record = Record { version: VERSION, stamp: *stamp, sha256, crc32 };
        folders::create_private(&self.dir)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(&serde_json::to_vec(&record)?)?;
        file.persist(self.path_of(stamp))?;
        Ok(())
    }
}

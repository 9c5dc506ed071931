//! The variants that tuning found faster on this kind of GPU, and the file that keeps them.
//!
//! The file is a cache. It is named for the GPU and the kernels' sources, so a new release starts
//! from its own defaults, and one that cannot be read is ignored.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::compiler::{cache_folder, sources_hash, store};
use crate::backend::{Choices, DeviceError, Result, TuningLock};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning(pub Choices);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    device: String,
    variants: Tuning,
}

impl Tuning {
    pub fn load(device: &str) -> Self {
        let Some(bytes) = path(device).and_then(|path| fs::read(path).ok()) else {
            return Self::default();
        };
        Self::parse(&bytes).unwrap_or_else(|| {
            tracing::warn!("ignoring a damaged tuning file");
            Self::default()
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let stored: Stored = serde_json::from_slice(bytes).ok()?;
        (stored.version == VERSION).then_some(stored.variants)
    }

    /// `None` while another process holds the lock. The kernel frees it if its holder dies.
    pub fn try_lock(device: &str) -> Option<TuningLock> {
        let open = |path: PathBuf| {
            fs::create_dir_all(path.parent()?).ok()?;
            File::create(path.with_extension("lock")).ok()
        };
        let file = path(device).and_then(open);
        match file.as_ref().map(File::try_lock) {
            Some(Err(TryLockError::WouldBlock)) => None,
            _ => Some(TuningLock { _file: file }),
        }
    }

    pub fn save(&self, device: &str) -> Result<()> {
        let path = path(device)
            .ok_or(DeviceError("there is no cache folder to keep the tuning in".into()))?;
        let stored = Stored { version: VERSION, device: device.into(), variants: self.clone() };
        let written = serde_json::to_vec_pretty(&stored)
            .map_err(Into::into)
            .and_then(|text| store(&path, &text));
        written.map_err(|error| DeviceError(format!("cannot write {}: {error}", path.display())))
    }
}

fn path(device: &str) -> Option<PathBuf> {
    let name = blake3::keyed_hash(sources_hash().as_bytes(), device.as_bytes()).to_hex();
    Some(cache_folder()?.join(format!("tuning-{}.json", &name[..16])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_tuning_of_version_1_is_read_and_one_of_another_is_not() {
        let stored = include_str!("../../../tests/data/stored/tuning-v1.json");
        let tuning = Tuning::parse(stored.as_bytes()).unwrap();
        let variant = &tuning.0["project 32 x 4096 x 1536, 6291456 bytes"];
        assert!(variant.starts_with("Tiling { tokens: 32, tiles: 1,") && tuning.0.len() == 1);
        assert!(Tuning::parse(stored.replacen(": 1,", ": 2,", 1).as_bytes()).is_none());
    }
}

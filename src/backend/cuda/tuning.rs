//! The variants that a tuning run found faster on this kind of card, and the file that keeps them.
//!
//! The file is a cache. It is named for the card and the kernels' sources, so a new release starts
//! from its own defaults, and one that cannot be read is ignored.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::compiler::{cache_folder, sources_hash, store};
use crate::backend::{DeviceError, Result};

const VERSION: u32 = 1;

/// The name of a variant for each *site*, which is an op at one shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning(pub BTreeMap<String, String>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    device: String,
    variants: Tuning,
}

impl Tuning {
    pub fn load(device: &str) -> Self {
        let Some(bytes) = path(device).and_then(|path| std::fs::read(path).ok()) else {
            return Self::default();
        };
        match serde_json::from_slice(&bytes) {
            Ok(Stored { version: VERSION, variants, .. }) => variants,
            _ => {
                tracing::warn!(
                    "ignoring a damaged tuning file; `weir bench step --tune` makes another"
                );
                Self::default()
            }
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

//! The folders of version 1, which the first release wrote.
//!
//! Their files have the present format, but their fingerprint covered only a sample of the weights.
//! So a folder that has the right name may hold the state of weights that have since been edited.
//! It is served only if no weight file has changed since the folder was made. The file `migrated`
//! then names the present fingerprint, and decides from there on, whatever happens to the times.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub const PREFIX: &str = "v1-";

/// What identifies the running model's folders of version 1.
#[derive(Clone, Debug, Default)]
pub struct Former {
    pub fingerprints: Vec<[u8; 32]>,
    /// `None` if those fingerprints cover every byte of the weights, as they do in a small model.
    pub weights_changed: Option<SystemTime>,
}

impl Former {
    /// Whether it is worth sampling the weights.
    pub fn may_be_in(dir: &Path) -> bool {
        let mut names = fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.file_name());
        names.any(|name| name.to_str().is_some_and(|name| name.starts_with(PREFIX)))
    }

    /// Whether the entries of a `folder` that this worker has locked are those of the model with
    /// the `present` fingerprint. If they are not, nothing in it changes.
    pub(super) fn migrate(
        &self,
        folder: &Path,
        entries: impl Iterator<Item = PathBuf>,
        present: [u8; 32],
    ) -> io::Result<bool> {
        let Some(weights_changed) = self.weights_changed else { return Ok(true) };
        let (marker, present) = (folder.join("migrated"), blake3::Hash::from(present));
        let marked = fs::read(&marker).ok().and_then(|hex| blake3::Hash::from_hex(hex).ok());
        if let Some(marked) = marked {
            return Ok(marked == present);
        }
        // The folder's birth also counts, since a worker went on writing entries for the weights
        // that it had loaded, and evicted the first. A copied folder is younger than its entries.
        let born = fs::metadata(folder)?.created().ok();
        let written = entries.flat_map(|entry| fs::metadata(entry)?.modified());
        if written.chain(born).any(|made| made <= weights_changed) {
            return Ok(false);
        }
        // Without the marker, as on a full disk, the next start goes by the times again.
        drop(fs::write(marker, present.to_string()));
        Ok(true)
    }
}

//! What a download leaves behind that tells a file's hash.
//!
//! ```text
//! snapshots/COMMIT/FILE -> ../../blobs/SHA256     in the cache
//! .cache/huggingface/download/FILE.metadata       from `hf download --local-dir`: the commit,
//!                                                 the SHA-256 and a time, a line each
//! ```
//!
//! Neither changes when the file does, so a receipt counts only if the times agree with it.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::model::{FileHash, files};

/// More than a download takes from its last write to its receipt.
const FINISHING: Duration = Duration::from_secs(60);

pub struct Receipt {
    hash: FileHash,
    made: SystemTime,
}

impl Receipt {
    pub fn of(file: &Path) -> Option<Self> {
        // A link in a download's place leads to another file than the one that was downloaded.
        if file.is_symlink() { Self::of_link(file) } else { Self::of_local_download(file) }
    }

    /// Only for a file of the cache.
    pub fn of_link(file: &Path) -> Option<Self> {
        let blob = file.read_link().ok().filter(|it| it.with_file_name("").ends_with("blobs"))?;
        Self::new(blob.file_name()?.to_str()?, file)
    }

    fn of_local_download(file: &Path) -> Option<Self> {
        let name = format!(".cache/huggingface/download/{}.metadata", file.file_name()?.to_str()?);
        let path = file.with_file_name(name);
        Self::new(files::read_to_string(&path).ok()?.lines().nth(1)?, &path)
    }

    fn new(hex: &str, receipt: &Path) -> Option<Self> {
        let made = fs::symlink_metadata(receipt).ok()?.modified().ok()?;
        Some(Self { hash: blake3::Hash::from_hex(hex).ok()?.into(), made })
    }

    /// The hash, if a file with this mtime and ctime is as its download left it: written, then
    /// renamed into place, then given this receipt, and not touched since.
    ///
    /// A later edit has a later ctime, whatever it does to the mtime. A receipt that is later still,
    /// as that of a new revision or of a copied cache is, follows a write instead of a rename, or
    /// comes too long after it.
    pub fn hash_if_untouched(&self, written: SystemTime, changed: SystemTime) -> Option<FileHash> {
        let is_prompt = self.made.duration_since(written).is_ok_and(|delay| delay < FINISHING);
        (written < changed && changed <= self.made && is_prompt).then_some(self.hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_times_of_a_download_keep_the_hubs_hash() {
        let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        for (what, [written, changed, made], is_kept) in [
            ("a download", [1000, 1200, 1201], true),
            ("a download, within one tick of its rename", [1000, 1200, 1200], true),
            ("an edit", [5000, 5000, 1201], false),
            ("an edit that restores the mtime", [1000, 5000, 1201], false),
            ("an edit in the tick of the download", [1200, 1200, 1200], false),
            ("an edit, then a new revision's link", [5000, 5000, 6000], false),
            ("a replacement, then a new revision's link", [5000, 5001, 900_000], false),
            ("cp -r of an edited cache", [9000, 9000, 9100], false),
            ("cp -a of an edited cache", [5000, 9000, 1201], false),
        ] {
            let receipt = Receipt { hash: [7; 32], made: at(made) };
            let hash = receipt.hash_if_untouched(at(written), at(changed));
            assert_eq!(hash, is_kept.then_some([7; 32]), "{what}");
        }
    }
}

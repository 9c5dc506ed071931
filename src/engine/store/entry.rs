//! The disk tier's files, version 1.
//!
//! ```text
//! KEY.page, KEY.snapshot    MAGIC, a BLAKE3 hash of the file's name and the bytes, the bytes
//! order                     MAGIC, then a line for each entry's name, coldest first
//! ```
//!
//! No file states a length: an entry has the size that the model gives its kind.

use std::io::{self, BufRead, ErrorKind, Read};

use crate::serve::cache::{EntryName, Kind, PageKey};

const MAGIC: &str = "weir-kv1\n";
/// More than any line of the order.
const MAX_LINE_BYTES: u64 = 128;

pub fn header(name: EntryName, bytes: &[u8]) -> Vec<u8> {
    let hash = blake3::Hasher::new().update(file_name(name).as_bytes()).update(bytes).finalize();
    [MAGIC.as_bytes(), hash.as_bytes()].concat()
}

pub fn read(mut file: impl Read, name: EntryName, size: usize) -> io::Result<Vec<u8>> {
    let (mut stored, mut bytes) = ([0; MAGIC.len() + blake3::OUT_LEN], vec![0; size]);
    file.read_exact(&mut stored)?;
    file.read_exact(&mut bytes)?;
    if stored[..] != header(name, &bytes) {
        return Err(io::Error::new(ErrorKind::InvalidData, "wrong checksum or version"));
    }
    Ok(bytes)
}

pub fn encode_order(order: &[EntryName]) -> String {
    order.iter().fold(MAGIC.to_owned(), |text, &name| text + &file_name(name) + "\n")
}

/// Ends at the first line that is not a name.
pub fn read_order(mut file: impl BufRead) -> impl Iterator<Item = EntryName> {
    let mut next_line = move || {
        let mut line = String::new();
        file.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).ok().map(|_| line)
    };
    let is_known = next_line().is_some_and(|line| line == MAGIC);
    std::iter::from_fn(move || parse_name(next_line().filter(|_| is_known)?.strip_suffix('\n')?))
}

fn extension(kind: Kind) -> &'static str {
    match kind {
        Kind::Page => "page",
        Kind::Snapshot => "snapshot",
    }
}

pub fn file_name(name: EntryName) -> String {
    format!("{}.{}", blake3::Hash::from(name.key.0), extension(name.kind))
}

/// Takes only what [`file_name`] gives: another spelling would name a file that is never removed.
pub fn parse_name(file: &str) -> Option<EntryName> {
    let (key, suffix) = file.split_once('.').filter(|_| !file.contains(char::is_uppercase))?;
    let kind = Kind::ALL.into_iter().find(|&kind| extension(kind) == suffix)?;
    Some(EntryName { key: PageKey(blake3::Hash::from_hex(key).ok()?.into()), kind })
}

#[cfg(any(test, fuzzing))]
pub mod fuzz {
    use super::*;
    use crate::fuzz::Target;

    const NAME: EntryName = EntryName { key: PageKey([0xab; 32]), kind: Kind::Page };
    const OTHER: EntryName = EntryName { kind: Kind::Snapshot, ..NAME };
    const BYTES: &[u8] = b"the state of a page";

    /// Only the bytes that were written are read, and only under their own name. What is read of an
    /// order is its start, as it would be written.
    pub const DISK_CACHE: Target = Target {
        name: "disk-cache",
        run: |file| {
            let [own, other] = [NAME, OTHER].map(|name| read(file, name, BYTES.len()).ok());
            // libFuzzer learns hashes from comparisons, and so can make other valid entries.
            if file.starts_with(&header(NAME, BYTES)) {
                let is_intact = file.starts_with(&sample_entry());
                assert_eq!((own, other), (is_intact.then(|| BYTES.into()), None));
            } else {
                assert_ne!(own.as_deref(), Some(BYTES));
            }
            let order: Vec<_> = read_order(file).collect();
            assert!(order.is_empty() || file.starts_with(encode_order(&order).as_bytes()));
        },
        samples: || vec![sample_entry(), encode_order(&[NAME, OTHER]).into()],
    };

    fn sample_entry() -> Vec<u8> {
        [&header(NAME, BYTES), BYTES].concat()
    }

    #[test]
    fn a_damaged_file_gives_nothing_that_was_not_written() {
        DISK_CACHE.check_mutations(2000);
    }

    #[test]
    fn a_file_without_end_is_read_only_as_far_as_it_makes_sense() {
        let order = encode_order(&[NAME, OTHER]);
        let endless = io::BufReader::new(order.as_bytes().chain(io::repeat(b'a')));
        assert_eq!(read_order(endless).collect::<Vec<_>>(), [NAME, OTHER]);
        assert!(read(io::repeat(0xff), NAME, BYTES.len()).is_err());
    }
}

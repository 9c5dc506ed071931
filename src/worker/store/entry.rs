//! The disk tier's files, version 1.
//!
//! ```text
//! KEY.page, KEY.snapshot    MAGIC, a BLAKE3 hash of the file's name and the bytes, the bytes
//! order                     MAGIC, then a line for each entry's name, coldest first
//! ```
//!
//! No file states a length: an entry has the size that the model gives its kind. A snapshot is
//! longer if its writer ran the drafter.

use std::io::{self, BufRead, ErrorKind, Read};

use crate::{
    executor::MAX_DRAFTER_STATE_BYTES,
    scheduler::prefix_cache::{EntryName, Kind, PageKey},
};

const MAGIC: &str = "weir-kv1\n";
/// More than any line of the order.
const MAX_LINE_BYTES: u64 = 128;

fn checksum(name: EntryName, bytes: &[u8]) -> blake3::Hasher {
    let mut hasher = blake3::Hasher::new();
    hasher.update(file_name(name).as_bytes()).update(bytes);
    hasher
}

fn header_of(checksum: &blake3::Hasher) -> Vec<u8> {
    [MAGIC.as_bytes(), checksum.finalize().as_bytes()].concat()
}

pub fn header(name: EntryName, bytes: &[u8]) -> Vec<u8> {
    header_of(&checksum(name, bytes))
}

/// Returns `size` bytes. A snapshot is checked as it was written, then cut or padded with zeros.
pub fn read(mut file: impl Read, name: EntryName, size: usize) -> io::Result<Vec<u8>> {
    let (mut stored, mut bytes) = ([0; MAGIC.len() + blake3::OUT_LEN], Vec::with_capacity(size));
    file.read_exact(&mut stored)?;
    file.by_ref().take(size as u64).read_to_end(&mut bytes)?;
    let mut checksum = checksum(name, &bytes);
    if name.kind == Kind::Snapshot && stored[..] != header_of(&checksum) {
        checksum.update_reader(file.take(MAX_DRAFTER_STATE_BYTES))?;
    }
    if stored[..] != header_of(&checksum) || (name.kind == Kind::Page && bytes.len() < size) {
        return Err(io::Error::new(ErrorKind::InvalidData, "wrong checksum, size or version"));
    }
    bytes.resize(size, 0);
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
        for name in [NAME, OTHER] {
            assert!(read(io::repeat(0xff), name, BYTES.len()).is_err());
        }
    }

    #[test]
    fn a_snapshot_is_cut_or_padded_only_if_all_of_it_is_intact_and_a_page_never_is() {
        let file = |name| [&header(name, b"trunk+mtp")[..], b"trunk+mtp"].concat();
        let (page, mut snapshot) = (file(NAME), file(OTHER));
        assert_eq!(read(&snapshot[..], OTHER, 5).unwrap(), b"trunk");
        assert_eq!(read(&snapshot[..], OTHER, 11).unwrap(), b"trunk+mtp\0\0");
        snapshot.pop();
        for size in [5, 8, 11] {
            assert!(
                read(&snapshot[..], OTHER, size).is_err() && read(&page[..], NAME, size).is_err()
            );
        }
    }
}

use std::fs::{self, File, FileTimes};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::*;

/// Of a million times `a`, from the standard's examples.
const SHA256: &str = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";
const HASHED: Origin = Origin::Bytes { is_settled: true };

struct Rig {
    dir: TempDir,
    records: Records,
}

impl Rig {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { records: Records { dir: dir.path().join("records") }, dir }
    }

    fn write(&self, name: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, [b'a'; 1_000_000]).unwrap();
        path
    }

    /// Writes a file as a download does, whose last write is a moment before its rename.
    fn download(&self, name: &str) -> PathBuf {
        let (partial, path) =
            (self.write(&format!("{name}.incomplete")), self.dir.path().join(name));
        set_mtime(&partial, SystemTime::now() - Duration::from_secs(1));
        fs::rename(partial, &path).unwrap();
        path
    }

    /// One start, once the file has settled. Returns its hash, and where that came from.
    fn start(&self, path: &Path) -> (String, Origin) {
        let file = OpenFile::new(path).unwrap();
        while !Stamp::of(&file.opened).unwrap().is_settled(SystemTime::now()) {
            thread::sleep(Duration::from_millis(10));
        }
        let (_, origin) = find(&file, Some(&self.records), &false.into()).unwrap();
        let ((), hashes) = beside(&[&file], Some(&self.records), || Ok(())).unwrap();
        (blake3::Hash::from(hashes[0]).to_string(), origin)
    }

    #[track_caller]
    fn assert_is_hashed_anew_after_an_edit(&self, path: &Path) {
        edit(path, true);
        let (hash, origin) = self.start(path);
        assert!(hash != SHA256 && origin == HASHED, "{hash} from {origin:?}");
    }
}

fn set_mtime(path: &Path, time: SystemTime) {
    File::open(path).unwrap().set_times(FileTimes::new().set_modified(time)).unwrap();
}

/// Changes one byte in place.
fn edit(path: &Path, keeps_mtime: bool) {
    let mtime = fs::metadata(path).unwrap().modified().unwrap();
    File::options().write(true).open(path).unwrap().write_all_at(b"b", 77).unwrap();
    set_mtime(path, if keeps_mtime { mtime } else { mtime + Duration::from_secs(5) });
}

#[test]
fn a_file_is_hashed_once_and_again_after_an_edit_that_keeps_its_size_and_mtime() {
    let rig = Rig::new();
    let path = rig.write("model.safetensors");
    assert_eq!(rig.start(&path), (SHA256.into(), HASHED));
    assert_eq!(rig.start(&path), (SHA256.into(), Origin::Record));
    rig.assert_is_hashed_anew_after_an_edit(&path);
}

#[test]
fn a_download_has_the_hash_of_its_copy_without_being_read_until_it_is_edited() {
    let rig = Rig::new();
    rig.download(&format!("blobs/{SHA256}"));
    let link = rig.dir.path().join("snapshots/commit/model.safetensors");
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    symlink(format!("../../blobs/{SHA256}"), &link).unwrap();

    let local = rig.download("local/model.safetensors");
    let receipt = rig.write("local/.cache/huggingface/download/model.safetensors.metadata");
    fs::write(receipt, format!("commit\n{SHA256}\n1700000000.5\n")).unwrap();
    for path in [link, local] {
        assert_eq!(rig.start(&path), (SHA256.into(), Origin::Hub));
        assert_eq!(rig.start(&path), (SHA256.into(), Origin::Record));
        rig.assert_is_hashed_anew_after_an_edit(&path);
    }
}

#[test]
fn a_link_to_another_download_does_not_get_the_hash_of_the_file_that_it_replaced() {
    let rig = Rig::new();
    let other = rig.download("other/model.safetensors");
    let receipt = rig.write("local/.cache/huggingface/download/model.safetensors.metadata");
    fs::write(receipt, format!("commit\n{}\n1700000000.5\n", "0".repeat(64))).unwrap();
    let link = rig.dir.path().join("local/model.safetensors");
    symlink(other, &link).unwrap();
    assert_eq!(rig.start(&link), (SHA256.into(), HASHED));
}

#[test]
fn a_new_index_is_a_change_of_the_weights() {
    let rig = Rig::new();
    let shard = OpenFile::new(&rig.write("shard.safetensors")).unwrap();
    let later = SystemTime::now() + Duration::from_secs(100);
    assert!(last_change(rig.dir.path(), &[&shard]) < later);
    let index = rig.write(INDEX);
    set_mtime(&index, later);
    let written = fs::metadata(index).unwrap().modified().unwrap();
    assert_eq!(last_change(rig.dir.path(), &[&shard]), written);
}

#[test]
fn records_that_are_damaged_or_cannot_be_written_only_cost_a_hashing() {
    let mut rig = Rig::new();
    let path = rig.write("model.safetensors");
    rig.start(&path);
    let record = rig.records.path_of(&Stamp::of(&fs::metadata(&path).unwrap()).unwrap());
    let good = fs::read_to_string(&record).unwrap();
    for damaged in [&good[..40], &good.replace("cdc7", "cdc8"), &good.replace("n\":1", "n\":2")] {
        fs::write(&record, damaged).unwrap();
        assert_eq!(rig.start(&path), (SHA256.into(), HASHED));
    }
    rig.records.dir = path.join("below a file");
    assert_eq!([rig.start(&path), rig.start(&path)], [(); 2].map(|()| (SHA256.into(), HASHED)));
}

#[test]
fn a_record_of_version_1_is_read() {
    let (mtime, ctime) = (Duration::new(1_700_000_000, 5), Duration::new(1_700_000_001, 6));
    let (rig, stamp) = (Rig::new(), Stamp { device: 1, inode: 2, size: 1_000_000, mtime, ctime });
    let sample =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/stored/weight-hash-v1.json");
    fs::copy(sample, rig.write("records/1-2.json")).unwrap();
    assert_eq!(blake3::Hash::from(rig.records.get(&stamp).unwrap()).to_string(), SHA256);
}

#[test]
fn a_file_that_could_change_within_its_timestamp_is_not_remembered() {
    let settled = |nanos, age_millis| {
        let time = Duration::new(100, nanos);
        let stamp = Stamp { device: 0, inode: 0, size: 0, mtime: time, ctime: time };
        stamp.is_settled(stamp.changed() + Duration::from_millis(age_millis))
    };
    assert_eq!([settled(1, 10), settled(1, 100)], [false, true]);
    assert_eq!([settled(0, 1999), settled(0, 4000)], [false, true]);
}

#[test]
fn a_file_that_changes_while_it_loads_fails_the_start_but_a_new_mode_does_not() {
    let rig = Rig::new();
    let during = |change: &dyn Fn(&Path)| {
        let path = rig.write("model.safetensors");
        rig.start(&path);
        let load = || {
            change(&path);
            Ok(())
        };
        beside(&[&OpenFile::new(&path).unwrap()], Some(&rig.records), load).map(drop)
    };
    for keeps_mtime in [false, true] {
        let error = during(&|path| edit(path, keeps_mtime)).unwrap_err().to_string();
        assert!(error.contains("model.safetensors changed while it was being loaded"), "{error}");
    }
    during(&|path| fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap()).unwrap();
}

#[test]
fn a_failed_load_does_not_wait_for_the_hash() {
    // A file without an end.
    let endless = OpenFile::new(Path::new("/dev/zero")).unwrap();
    let failed = beside(&[&endless], None, || -> Result<()> { anyhow::bail!("no room") });
    assert_eq!(failed.unwrap_err().to_string(), "no room");
}

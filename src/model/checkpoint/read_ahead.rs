//! Brings a checkpoint into the page cache ahead of the code that uses it.
//!
//! The loader reads mapped files, a page fault at a time, which on network storage leaves most of
//! the bandwidth unused. It takes the tensors in the order in which it checked them, so they can be
//! read ahead in batches, each in the order of the files, by several threads.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::{Checkpoint, Entry};
use crate::progress;

/// One read. It is a stripe or more of a parallel file system.
const READ_BYTES: usize = 8 << 20;
/// The threads for large reads, which bandwidth limits, and for small ones, which latency does.
const STREAMING_THREADS: usize = 8;
const SAMPLING_THREADS: usize = 32;
/// The batches that are in memory at once: two that the loader has left, its own, and the next.
const BATCHES_IN_WINDOW: usize = 4;

/// Bytes of the file with this index.
pub(super) type Extent = (usize, Range<usize>);

struct Batch {
    /// The turn of its last tensor, which may continue in the next batch.
    last_turn: usize,
    reads: Vec<Extent>,
}

impl Checkpoint {
    /// Runs `load`, and meanwhile reads ahead of it in the tensors that have been asked for so far.
    /// About `window_bytes` of the page cache are needed, however large the checkpoint is.
    pub fn read_ahead_of<T>(&self, window_bytes: usize, load: impl FnOnce() -> T) -> T {
        /// This also runs when `load` panics.
        struct SetOnDrop<'a>(&'a AtomicBool);
        impl Drop for SetOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let batches = self.batches((window_bytes / BATCHES_IN_WINDOW).max(1));
        let finished = AtomicBool::new(false);
        self.furthest_turn.store(0, Relaxed);
        thread::scope(|scope| {
            let _finished = SetOnDrop(&finished);
            // Without this thread, loading is only slower.
            let reader = thread::Builder::new().name("read-ahead".into());
            _ = reader.spawn_scoped(scope, || self.follow_loader(&batches, &finished));
            load()
        })
    }

    /// Reads many small extents side by side.
    pub(super) fn fetch_samples(&self, samples: &[Extent]) {
        self.fetch(samples, SAMPLING_THREADS, &AtomicBool::new(false));
    }

    fn follow_loader(&self, batches: &[Batch], finished: &AtomicBool) {
        // The batch of the rank that is furthest on. The others find their bytes in memory.
        let loader = || {
            let turn = self.furthest_turn.load(Relaxed);
            batches.partition_point(|batch| batch.last_turn < turn)
        };
        for (index, batch) in batches.iter().enumerate() {
            while loader() + 1 < index && !finished.load(Relaxed) {
                thread::sleep(Duration::from_millis(1));
            }
            if finished.load(Relaxed) {
                return;
            }
            if let Some(left) = index.checked_sub(BATCHES_IN_WINDOW) {
                let release = |(file, bytes): &Extent| self.files[*file].1.release(bytes.clone());
                batches[left].reads.iter().for_each(release);
            }
            if loader() <= index {
                self.fetch(&batch.reads, STREAMING_THREADS, finished);
            }
        }
    }

    /// Starts the reads in order, on up to `threads` threads.
    fn fetch(&self, reads: &[Extent], threads: usize, cancelled: &AtomicBool) {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut buffer = Vec::new();
            while let Some((file, bytes)) = reads.get(next.fetch_add(1, Relaxed))
                && !cancelled.load(Relaxed)
            {
                for part in parts(bytes.clone(), READ_BYTES) {
                    self.files[*file].1.fetch(part, &mut buffer);
                    progress::advance();
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads.min(reads.len()) {
                _ = thread::Builder::new().name("read-ahead".into()).spawn_scoped(scope, work);
            }
            work();
        });
    }

    fn batches(&self, batch_bytes: usize) -> Vec<Batch> {
        let with_turn =
            |entry: &'_ Entry| (entry.turn.load(Relaxed), entry.file, entry.bytes.clone());
        let mut wanted: Vec<_> = self.tensors.values().map(with_turn).collect();
        wanted.retain(|&(turn, ..)| turn != super::NO_TURN);
        wanted.sort_by_key(|&(turn, ..)| turn);
        let (mut batches, mut room) = (Vec::<Batch>::new(), 0);
        for (turn, file, mut bytes) in wanted {
            while !bytes.is_empty() {
                if room == 0 {
                    batches.push(Batch { last_turn: turn, reads: Vec::new() });
                    room = batch_bytes;
                }
                let (batch, taken) =
                    (batches.last_mut().expect("there is one"), room.min(bytes.len()));
                batch.last_turn = turn;
                batch.reads.push((file, bytes.start..bytes.start + taken));
                (bytes.start, room) = (bytes.start + taken, room - taken);
            }
        }
        for batch in &mut batches {
            batch.reads = in_file_order(std::mem::take(&mut batch.reads));
        }
        batches
    }
}

/// The same bytes, with neighbours joined and then cut into reads.
fn in_file_order(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_by_key(|(file, bytes)| (*file, bytes.start));
    extents.dedup_by(|(file, bytes), (last_file, last)| {
        let is_next = file == last_file && bytes.start == last.end;
        if is_next {
            last.end = bytes.end;
        }
        is_next
    });
    let reads = |(file, bytes)| parts(bytes, READ_BYTES).map(move |part| (file, part));
    extents.into_iter().flat_map(reads).collect()
}

fn parts(bytes: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = bytes.end;
    bytes.step_by(most).map(move |start| start..end.min(start + most))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::{Arc, Condvar, Mutex};

    use super::*;
    use crate::backend::tally;
    use crate::model::checkpoint::{Bytes, Contents};
    use crate::model::{Config, Shard, Source, declare};
    use crate::runner::tests::harness::{rounded, tiny as tiny_folder};

    #[derive(Default)]
    struct Log {
        fetched: Vec<Extent>,
        released: Vec<Extent>,
        /// No read ends until this many have begun.
        side_by_side: usize,
    }

    type Shared = Arc<(Mutex<Log>, Condvar)>;

    struct Spy {
        file: usize,
        bytes: Vec<u8>,
        log: Shared,
    }

    fn wait_until(log: &Shared, what: &str, is_so: impl Fn(&Log) -> bool) {
        let timeout = Duration::from_secs(120);
        let waited = log.1.wait_timeout_while(log.0.lock().unwrap(), timeout, |log| !is_so(log));
        assert!(!waited.unwrap().1.timed_out(), "gave up waiting until {what}");
    }

    impl AsRef<[u8]> for Spy {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    impl Contents for Spy {
        fn fetch(&self, bytes: Range<usize>, _: &mut Vec<u8>) {
            self.log.0.lock().unwrap().fetched.push((self.file, bytes));
            self.log.1.notify_all();
            wait_until(&self.log, "reads overlap", |log| log.fetched.len() >= log.side_by_side);
        }

        fn release(&self, bytes: Range<usize>) {
            self.log.0.lock().unwrap().released.push((self.file, bytes));
        }
    }

    fn tiny() -> Checkpoint {
        Checkpoint::open(&tiny_folder()).unwrap()
    }

    fn spied_on() -> (Checkpoint, Shared) {
        let log = Shared::default();
        let spy = |(file, (name, bytes)): (usize, (String, Bytes))| {
            let spy = Spy { file, bytes: (*bytes).as_ref().to_vec(), log: log.clone() };
            (name, Box::new(spy) as Bytes)
        };
        let files = tiny().files.into_iter().enumerate().map(spy).collect();
        (Checkpoint::new("spied on".into(), files).unwrap(), log)
    }

    fn total(extents: &[Extent]) -> usize {
        extents.iter().map(|(_, bytes)| bytes.len()).sum()
    }

    #[test]
    fn each_wanted_tensor_is_read_once_before_its_turn_and_within_the_window() {
        const WINDOW: usize = 2 << 20;
        let (checkpoint, log) = spied_on();
        let names = checkpoint.tensors.keys().filter(|name| !name.starts_with("mtp."));
        // Against the order of the files.
        let names: Vec<_> = names.rev().collect();
        let size = |name: &&String| checkpoint.tensor(name).unwrap().bytes.len();
        let sizes: Vec<_> = names.iter().map(size).collect();
        let wanted: usize = sizes.iter().sum();
        assert!(wanted > 2 * WINDOW && sizes.iter().all(|&size| size <= WINDOW / 4));

        checkpoint.read_ahead_of(WINDOW, || {
            for name in names {
                let Entry { file, bytes, .. } = &checkpoint.tensors[name];
                wait_until(&log, &format!("{name} is being read"), |log| {
                    log.fetched.iter().any(|(f, read)| f == file && read.contains(&bytes.start))
                });
                checkpoint.tensor(name).unwrap();
                wait_until(&log, &format!("all of {name} is read"), |log| {
                    log.fetched.iter().any(|(f, read)| f == file && read.contains(&(bytes.end - 1)))
                });
                let log = log.0.lock().unwrap();
                assert!(total(&log.fetched) - total(&log.released) <= WINDOW);
                let is_in_use = |(f, gone): &Extent| f == file && gone.contains(&bytes.start);
                assert!(!log.released.iter().any(is_in_use), "{name} was released too soon");
            }
            wait_until(&log, "all is read", |log| total(&log.fetched) >= wanted);
        });
        let log = log.0.lock().unwrap();
        assert_eq!(total(&log.fetched), wanted);
        assert!(log.fetched.len() < sizes.len() / 2, "neighbouring tensors are read together");
    }

    /// This relies on the loader asking for each tensor again when it copies it.
    #[test]
    fn reading_keeps_pace_with_the_real_loader() {
        // As on a real host, a batch holds the largest tensor.
        const WINDOW: usize = BATCHES_IN_WINDOW * (640 << 10);
        let (checkpoint, log) = spied_on();
        let source = Source::Checkpoint(checkpoint);
        let (config, mut device) =
            (Config::read(&tiny_folder()).unwrap(), tally::open("", 1 << 30));
        let shard = Shard { rank: 0, ranks: 1, layers: 0..config.layers() };
        let build = rounded().build(&config, device.caps(), shard).unwrap();
        let uploads = declare(&config, &source, &build, &mut *device).unwrap().uploads;
        let (loaded, Source::Checkpoint(checkpoint)) = (AtomicUsize::new(0), &source) else {
            panic!()
        };
        let small_bytes = (uploads.weight_bytes() - uploads.bytes()) as usize;
        let batches = checkpoint.batches(WINDOW / BATCHES_IN_WINDOW);
        let progress = |bytes: u64| {
            // A batch that the loader overtakes is not read, so it lets the next one arrive.
            let turn = checkpoint.furthest_turn.load(Relaxed);
            let passed = batches.partition_point(|batch| batch.last_turn < turn);
            let due = batches.iter().take(passed + 2).map(|batch| total(&batch.reads)).sum();
            wait_until(&log, "the next batch is read", |log| total(&log.fetched) >= due);
            let loaded = loaded.fetch_add(bytes as usize, Relaxed) + bytes as usize;
            let fetched = total(&log.0.lock().unwrap().fetched);
            assert!((loaded..=loaded + small_bytes + WINDOW).contains(&fetched), "{loaded}");
        };
        checkpoint.read_ahead_of(WINDOW, || uploads.run(&source, &mut *device, &progress)).unwrap();
        assert!(loaded.into_inner() > 3 * WINDOW, "the model must take several windows");
    }

    #[test]
    fn a_tensor_that_was_looked_at_before_a_worker_is_sized_is_still_read_in_its_turn() {
        let source = Source::Checkpoint(tiny());
        let Source::Checkpoint(checkpoint) = &source else { panic!() };
        checkpoint.tensor("head.weight").unwrap();
        let (config, devices) =
            (Config::read(&tiny_folder()).unwrap(), vec![tally::open("", 1 << 32)]);
        crate::runner::RunnerBuilder::for_devices(&config, &source, &rounded(), devices).unwrap();
        let turn = |name: &str| checkpoint.tensors[name].turn.load(Relaxed);
        assert!(turn("embed.weight") < turn("head.weight"));
    }

    #[test]
    fn a_batch_is_read_in_the_order_of_the_files() {
        let extents = vec![(1, 0..5), (0, 9..READ_BYTES + 9), (0, 0..4), (0, 6..9)];
        let reads =
            [(0, 0..4), (0, 6..READ_BYTES + 6), (0, READ_BYTES + 6..READ_BYTES + 9), (1, 0..5)];
        assert_eq!(in_file_order(extents), reads);
    }

    #[test]
    fn the_former_fingerprints_samples_are_read_side_by_side() {
        let (checkpoint, log) = spied_on();
        log.0.lock().unwrap().side_by_side = SAMPLING_THREADS;
        checkpoint.sample_into(&mut [blake3::Hasher::new()]);
        let fetched = &log.0.lock().unwrap().fetched;
        let starts: BTreeSet<_> = fetched.iter().map(|(file, bytes)| (file, bytes.start)).collect();
        assert_eq!(starts.len(), checkpoint.tensors.len());
    }

    #[test]
    fn mapped_bytes_are_the_same_after_they_are_released() {
        let checkpoint = tiny();
        let file = &checkpoint.files[0].1;
        let before = (**file).as_ref().to_vec();
        let mut buffer = Vec::new();
        file.fetch(3..before.len(), &mut buffer);
        file.release(3..before.len());
        assert!((**file).as_ref() == before && (cfg!(not(unix)) || buffer == before[3..]));
    }
}

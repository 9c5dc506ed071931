//! The disk tier's threads: several read, and one writes and removes, in order.

mod entry;
mod folder;
mod former;

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use futures_channel::mpsc::UnboundedSender;

#[cfg(fuzzing)]
pub use self::entry::fuzz;
use self::folder::Folder;
pub use self::former::Former;
use super::driver::Command;
use crate::{
    executor::Layout,
    scheduler::prefix_cache::{Bytes, DiskDone, DiskOp, EntryName},
};

/// Enough to keep an NVMe drive busy while checksums are worked out.
const READERS: usize = 4;

enum Change {
    Write(EntryName, Bytes),
    Remove(EntryName),
    /// The last change. Its channel closes when the folder has been unlocked.
    Close(Vec<EntryName>, mpsc::Sender<()>),
}

pub struct Store {
    reads: mpsc::Sender<(u64, EntryName)>,
    changes: mpsc::Sender<Change>,
    /// The former fingerprints that some entries were stored under.
    pub former_fingerprints: Vec<[u8; 32]>,
}

impl Store {
    /// Also returns the entries that are there already, coldest first.
    pub fn open(
        dir: &Path,
        layout: &Layout,
        former: &Former,
        driver: UnboundedSender<Command>,
    ) -> io::Result<(Self, Vec<EntryName>)> {
        let (folder, locks) = Folder::claim(dir, layout, former)?;
        let (entries, former_fingerprints) = (folder.list()?, folder.former_fingerprints());
        tracing::info!("disk cache: {} entries in {}", entries.len(), folder.path().display());
        for path in folder.of_other_models() {
            let path = path.display();
            tracing::info!("{path} is another model's disk cache; delete it if that is not served");
        }
        // A driver that has stopped wants no more news.
        let report = move |done| drop(driver.unbounded_send(Command::Disk(done)));

        let (reads, inbox) = mpsc::channel();
        let inbox = Arc::new(Mutex::new(inbox));
        for _ in 0..READERS {
            let (folder, inbox, report) = (folder.clone(), inbox.clone(), report.clone());
            let next = move || inbox.lock().ok()?.recv().ok();
            thread::Builder::new().name("weir-disk-read".into()).spawn(move || {
                while let Some((id, name)) = next() {
                    let warn = |error: &_| tracing::warn!("a disk cache entry is a miss: {error}");
                    report(DiskDone::Read { id, bytes: folder.read(name).inspect_err(warn).ok() });
                }
            })?;
        }

        let (changes, inbox) = mpsc::channel();
        thread::Builder::new().name("weir-disk-write".into()).spawn(move || {
            let closed = apply_changes(&folder, &inbox, report);
            drop((locks, closed));
        })?;
        Ok((Self { reads, changes, former_fingerprints }, entries))
    }

    /// The threads outlive the store, so sending cannot fail.
    pub fn start(&self, op: DiskOp) {
        match op {
            DiskOp::Read { id, name } => drop(self.reads.send((id, name))),
            DiskOp::Write { name, bytes } => drop(self.changes.send(Change::Write(name, bytes))),
            DiskOp::Remove(name) => drop(self.changes.send(Change::Remove(name))),
        }
    }

    /// Saves the eviction order, coldest first, after the changes that have been started.
    pub fn close(self, order: Vec<EntryName>, timeout: Duration) {
        let (closed, wait) = mpsc::channel();
        drop(self.changes.send(Change::Close(order, closed)));
        if wait.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("the disk cache did not close in {timeout:?}");
        }
    }
}

fn apply_changes(
    folder: &Folder,
    inbox: &mpsc::Receiver<Change>,
    report: impl Fn(DiskDone),
) -> Option<mpsc::Sender<()>> {
    let mut failing = false;
    loop {
        let (result, closed) = match inbox.recv().ok()? {
            Change::Write(name, bytes) => {
                let result = folder.write(name, &bytes);
                // Freed first, because the report gives its bytes back to the budget.
                drop(bytes);
                report(DiskDone::Written { name, succeeded: result.is_ok() });
                (result, None)
            }
            Change::Remove(name) => {
                folder.remove(name);
                continue;
            }
            Change::Close(order, closed) => (folder.save_order(&order), Some(closed)),
        };
        match &result {
            Err(error) if !failing => tracing::warn!("the disk cache has stopped writing: {error}"),
            Ok(()) if failing => tracing::info!("the disk cache is writing again"),
            _ => {}
        }
        failing = result.is_err();
        if closed.is_some() {
            return closed;
        }
    }
}

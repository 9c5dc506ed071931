//! The disk tier's files, in memory. An operation finishes only when told to.

use std::collections::{BTreeMap, VecDeque};

use crate::scheduler::prefix_cache::{Bytes, DiskDone, DiskOp, EntryName};

#[derive(Default)]
pub struct Disk {
    pub files: BTreeMap<EntryName, Bytes>,
    /// No read finishes while this is set.
    pub hung: bool,
    /// Every write fails while this is set.
    pub full: bool,
    reads: VecDeque<(u64, EntryName)>,
    changes: VecDeque<DiskOp>,
}

impl Disk {
    pub(super) fn start(&mut self, op: DiskOp) {
        match op {
            DiskOp::Read { id, name } => self.reads.push_back((id, name)),
            change => self.changes.push_back(change),
        }
    }

    /// Finishes the read that is at `index` among those in flight.
    pub fn finish_read(&mut self, index: usize) -> Option<DiskDone> {
        let (id, name) = if self.hung { None } else { self.reads.remove(index) }?;
        Some(DiskDone::Read { id, bytes: self.files.get(&name).map(|bytes| bytes.to_vec()) })
    }

    /// Does the removals before the next write, and that write.
    pub fn finish_write(&mut self) -> Option<DiskDone> {
        loop {
            match self.changes.pop_front()? {
                DiskOp::Remove(name) => drop(self.files.remove(&name)),
                DiskOp::Write { name, bytes } => {
                    self.files.extend((!self.full).then_some((name, bytes)));
                    return Some(DiskDone::Written { name, succeeded: !self.full });
                }
                DiskOp::Read { .. } => unreachable!("reads have their own queue"),
            }
        }
    }
}

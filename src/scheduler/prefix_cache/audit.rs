//! A check, for the simulation, that every page, snapshot and byte has exactly one owner.

use super::{Kind, Lease, PrefixCache, tree::Life};
use crate::executor::{Layout, SnapshotId};

impl PrefixCache {
    pub fn audit<'a>(
        &self,
        layout: &Layout,
        leases: impl Iterator<Item = &'a Lease>,
        snapshots_being_taken: impl Iterator<Item = SnapshotId>,
    ) {
        let mut private = [Vec::new(), snapshots_being_taken.map(|id| id.0).collect()];
        let mut pins = vec![0; 2 * self.tree.ids().len()];
        for lease in leases {
            lease.pinned().for_each(|item| pins[item.index()] += 1);
            lease.private().for_each(|(kind, id)| private[kind as usize].push(id));
        }
        for (id, item) in self.tree.items() {
            assert_eq!(item.pins, pins[id.index()], "pins and leases disagree");
            assert!(item.transit.is_none() || item.device.is_some(), "a copy lost its memory");
            assert!(self.tree[id.node()].life != Life::Free || !item.has_copy());
        }
        let [pages, snapshots] = private;
        self.device.audit(&self.tree, Kind::Page, layout.pages, pages);
        self.device.audit(&self.tree, Kind::Snapshot, layout.snapshots, snapshots);
        self.copies.audit();
        self.host.audit(&self.tree);
        self.disk.audit(&self.tree);
    }
}

//! Disk entries that were stored under [`Layout::former_fingerprint`].
//!
//! Keys are hashes chained from a fingerprint, so such an entry's present key can be worked out only
//! from its tokens. Until a request brings those, it is an ordinary disk entry that no lookup finds
//! and that is evicted in its turn. The request then moves it to the node of its present key. Its
//! file keeps the former name.
//!
//! [`Layout::former_fingerprint`]: crate::executor::Layout::former_fingerprint

use std::mem::take;

use super::{
    Cache, KeyChain, Kind, PageKey,
    tree::{ItemId, OnDisk},
};

impl Cache {
    /// Says that some of the adopted disk entries have keys chained from this fingerprint.
    pub fn expect_former_entries(&mut self, fingerprint: [u8; 32]) {
        self.former_fingerprint = Some(fingerprint);
    }

    /// Makes the former entries of a sequence's prefix findable by its `keys`.
    pub fn rekey_former_entries(&mut self, salt: &str, tokens: &[u32], keys: &[PageKey]) {
        let Some(fingerprint) = self.former_fingerprint else { return };
        let (mut chain, mut found) = (KeyChain::new(&fingerprint, salt, self.page_tokens), vec![]);
        for (index, key) in keys.iter().enumerate() {
            chain.extend(&tokens[..(index + 1) * self.page_tokens as usize]);
            match self.tree.get(&chain.keys()[index]) {
                Some(former) => found.push((former, *key)),
                None if self.tree.get(key).is_none() => break,
                None => {}
            }
        }
        // Last page first, since a prefix must be evicted from its end.
        for (former, key) in found.into_iter().rev() {
            let node = self.tree.get_or_insert(None, key);
            Kind::ALL
                .into_iter()
                .for_each(|kind| self.move_file(former.item(kind), node.item(kind)));
            self.settle(former);
        }
    }

    fn move_file(&mut self, from: ItemId, to: ItemId) {
        if self.tree[from].disk == OnDisk::No || self.tree[to].disk != OnDisk::No {
            return self.drop_disk_copy(from);
        }
        self.disk.former_keys.insert(to.index(), self.tree[from.node()].key);
        self.disk.order.remove(from);
        self.tree[to].disk = take(&mut self.tree[from].disk);
        if self.tree[to].pins == 0 {
            self.disk.order.touch(to, self.tree[to].class);
        }
    }
}

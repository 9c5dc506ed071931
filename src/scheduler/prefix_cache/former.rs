//! Disk entries that were stored under a fingerprint of Weir's first release.
//!
//! Keys are hashes chained from a fingerprint, so such an entry's present key can be worked out only
//! from its tokens. Until a request brings those, it is an ordinary disk entry that no lookup finds
//! and that is evicted in its turn. The request then moves it to the node of its present key. Its
//! file keeps the former name.

use super::{
    KeyChain, PageKey,
    tree::{NodeId, Tree},
};

pub struct FormerKeys {
    pub fingerprint: [u8; 32],
    pub page_tokens: u32,
}

impl FormerKeys {
    /// The nodes that hold a sequence's prefix under former keys, each with its key from `keys`.
    pub fn find(
        &self,
        tree: &Tree,
        salt: &str,
        tokens: &[u32],
        keys: &[PageKey],
    ) -> Vec<(NodeId, PageKey)> {
        let mut chain = KeyChain::new(&self.fingerprint, salt, self.page_tokens);
        let mut found = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            chain.extend(&tokens[..(index + 1) * self.page_tokens as usize]);
            match tree.get(&chain.keys()[index]) {
                Some(former) => found.push((former, *key)),
                None if tree.get(key).is_none() => break,
                None => {}
            }
        }
        found
    }
}

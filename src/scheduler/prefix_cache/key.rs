//! The names of pages. A key covers every token up to its page's end, so keys form a tree.

use std::hash::{Hash, Hasher};

/// A collision-resistant hash of the model's fingerprint, the cache salt and a whole number of
/// pages of tokens. The disk tier stores these, so a change here is a change of its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageKey(pub [u8; 32]);

impl Hash for PageKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0[24..]);
    }
}

/// The keys of one sequence's full pages.
pub struct KeyChain {
    root: PageKey,
    page_tokens: usize,
    keys: Vec<PageKey>,
}

impl KeyChain {
    pub fn new(fingerprint: &[u8; 32], salt: &str, page_tokens: u32) -> Self {
        let root = blake3::Hasher::new_derive_key("weir prefix cache root v1")
            .update(fingerprint)
            .update(salt.as_bytes())
            .finalize();
        Self { root: PageKey(root.into()), page_tokens: page_tokens as usize, keys: Vec::new() }
    }

    /// Names the full pages of `tokens` that have no key yet.
    pub fn extend(&mut self, tokens: &[u32]) {
        for page in tokens[self.keys.len() * self.page_tokens..].chunks_exact(self.page_tokens) {
            let parent = self.keys.last().unwrap_or(&self.root);
            self.keys
                .push(PageKey(blake3::keyed_hash(&parent.0, bytemuck::cast_slice(page)).into()));
        }
    }

    pub fn keys(&self) -> &[PageKey] {
        &self.keys
    }
}

/// How many leading pages two sequences share.
pub fn common_pages(left: &[PageKey], right: &[PageKey]) -> usize {
    let (mut shared, mut unshared) = (0, left.len().min(right.len()));
    while shared < unshared {
        let middle = shared.midpoint(unshared);
        if left[middle] == right[middle] {
            shared = middle + 1;
        } else {
            unshared = middle;
        }
    }
    shared
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(fingerprint: u8, salt: &str, tokens: &[u32]) -> Vec<PageKey> {
        let mut chain = KeyChain::new(&[fingerprint; 32], salt, 2);
        chain.extend(&tokens[..3]);
        chain.extend(tokens);
        chain.keys
    }

    #[test]
    fn a_key_depends_on_every_earlier_token_the_salt_and_the_model() {
        let tokens = [1, 2, 3, 4, 5, 6, 7];
        let base = keys(0, "", &tokens);
        assert_eq!(base.len(), 3);
        assert_eq!(common_pages(&base, &keys(0, "", &tokens[..5])), 2);
        let forked = keys(0, "", &[1, 2, 9, 4, 5, 6]);
        assert_eq!(common_pages(&base, &forked), 1);
        assert_ne!(base[2], forked[2]);
        assert_eq!(common_pages(&base, &keys(0, "tenant", &tokens)), 0);
        assert_eq!(common_pages(&base, &keys(1, "", &tokens)), 0);
    }
}
